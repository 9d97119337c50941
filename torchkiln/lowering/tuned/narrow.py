"""Products of int8 or bf16 factors, which the dot-product instructions take in 32-bit words."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from torchkiln.lowering.ir.dtypes import BY_NAME, DType, bfloat16, float32, int8, int32, uint8, uint32
from torchkiln.lowering.ir.index import Size, Var, ceildiv, estimate, product, smaller
from torchkiln.lowering.ir.known import axes_of, precomputed
from torchkiln.lowering.ir.products import Contraction, Window
from torchkiln.lowering.ir.quantized import FEW_CHANNELS, IntegerProduct
from torchkiln.lowering.ir.rewrite import substitute
from torchkiln.lowering.ir.routine import Routine, Statement
from torchkiln.lowering.ir.scalar import Scalar, const, guard, loop_variables, node, reduction
from torchkiln.lowering.ir.steps import Buffer
from torchkiln.lowering.ir.tensor import Constant, Node
from torchkiln.lowering.tuned import dots
from torchkiln.lowering.tuned.arrangement import Arrangement, has_columns, kind_of, with_element
from torchkiln.lowering.tuned.axes import Nest
from torchkiln.lowering.tuned.machine import Machine
from torchkiln.lowering.tuned.multiplier import Multiplier, Problem, extents
from torchkiln.lowering.tuned.output import Output
from torchkiln.lowering.tuned.packing import constant_view, pack_panels
from torchkiln.lowering.tuned.reductions import distance
from torchkiln.lowering.tuned.requantizing import shortened
from torchkiln.lowering.tuned.tiles import choose_tile

if TYPE_CHECKING:
    from torchkiln.lowering.tuned.planner import TunedPlanner


class _DotMultiplier(Multiplier):
    """The problem's `left` reads a whole word, or else its first part."""

    def __init__(self, problem: Problem, machine: Machine, dot: dots.Dot) -> None:
        super().__init__(problem, machine)
        self.dot, self.parts = replace(dot, flips=problem.left.dtype not in (int32, dot.left)), Var(dot.group)

    def routine(self) -> Routine:
        routine = super().routine()
        routine.body[:] = [Statement("lanes", (), (routine.body[:],), self.parts)]
        return routine

    def right(self, address: Size) -> Scalar:
        return self.problem.panels.stored(address)

    def multiply_add(self, left: Scalar, right: Scalar, total: Scalar) -> Scalar:
        if left.dtype is not int32:
            parts = left.detail.stored(left.sizes[0] + self.parts.index)
            left = node("intrinsic", int32, (parts,), detail=dots.joined)
        return node("intrinsic", total.dtype, (left, right, total), detail=self.dot)


def _word_of(parts: Sequence[Scalar], word: DType) -> Scalar:
    bits = parts[0].dtype.bits
    placed = (part.bitcast(BY_NAME[f"uint{bits}"]).to(uint32) << place * bits for place, part in enumerate(parts))
    return functools.reduce(operator.or_, placed).to(word)


def _stored_as(value: Scalar, dtype: DType) -> Scalar:
    """A byte of the other signedness moves by 128."""
    return (value ^ 0x80).bitcast(dtype) if {value.dtype, dtype} == {int8, uint8} else value.to(dtype)


class _DotGemm:
    """The left operand is read in place if its words lie ready in memory, and is otherwise staged in a copy."""

    arithmetic: str

    def __init__(self, source: Contraction, left: Scalar | None, right: Scalar, padding: Scalar) -> None:
        self.product, self.left, self.right, self.padding = source, left, right, padding
        window = source.window
        self.reads_often = [window.image.stored(*loop_variables(window.image.shape)[1]) if window else left]
        self.reads_once = [right, padding]

    @staticmethod
    def _fits(source: Contraction, right: Scalar) -> bool:
        static = isinstance(product(extents(source.depth)) * source.shape[source.column], int)
        if not static or not source.depth or not has_columns(source):
            return False
        rows = product(axis.extent for axis in source.axes if axis not in right.variables)
        return estimate(rows) > 2 or constant_view(right, axes_of(right)) is not None

    def _dot(self, machine: Machine, weights: np.ndarray | None) -> dots.Dot:
        raise NotImplementedError

    def _output(self, planner: TunedPlanner, output: Output, right: Scalar, dot: dots.Dot) -> Output:
        return output

    def _window_position(self, window: Window) -> tuple[Size, Size, list[Size], Var]:
        """The image, the group and the padded pixel that a term reads, and its channel in that group."""
        (batch, output, *pixel), remaining = self.product.position, iter(self.product.depth)
        *taps, channel = (
            Var(1) if n == 1 else next(remaining) for n in (*window.filters.shape[2:], window.filters.shape[1])
        )
        steps = [0 if tap.extent == 1 else tap.index for tap in taps]
        source = [at * s + k * d for at, k, s, d in zip(pixel, steps, window.stride, window.dilation, strict=True)]
        return batch, output // (window.filters.shape[0] // window.groups), source, channel

    def _staged(
        self, planner: TunedPlanner, shape: Sequence[Size], dtype: DType, element: Callable[..., Scalar]
    ) -> Callable[[Sequence[Size]], Scalar]:
        """A copy, which products of one operand share."""
        same = [planner.once(("axis", place, size), functools.partial(Var, size)) for place, size in enumerate(shape)]
        key = "staged", id(planner.steps), *same, planner.addressed(element(*(axis.index for axis in same)))
        # The steps are kept so that no later block has their id.
        return planner.once(key, lambda: (planner.temporary(shape, dtype, element, "stage"), planner.steps))[0].at

    def _image_words(self, planner: TunedPlanner, window: Window, dot: dots.Dot, word: Size) -> Scalar:
        batch, group, source, _ = self._window_position(window)
        image, inputs, taps = window.image, window.filters.shape[1], window.filters.shape[2:]
        geometry = zip(self.product.shape[2:], taps, window.stride, window.dilation, strict=True)
        needed = [(pixels - 1) * stride + (size - 1) * dilation + 1 for pixels, size, stride, dilation in geometry]
        pads = any(window.padding) or window.overhangs

        def element(number: Size, pixel: Sequence[Size], which: Size, channel: Size) -> Scalar:
            pixel = [index - before for index, before in zip(pixel, window.padding, strict=True)]
            inside: Any = channel < inputs
            for index, size in zip(pixel, image.shape[2:] if pads else (), strict=False):
                inside = inside & (index >= 0) & (index < size)
            filler = substitute(self.padding, {self.product.axes[0]: number}).to(image.dtype)
            value = image.stored(number, which * inputs + channel, *pixel)
            return guard(inside, _stored_as(value, dot.left), _stored_as(filler, dot.left))

        if not pads and inputs % dot.group == 0:
            channel = Var(inputs)
            direct = planner.addressed(image.stored(batch, group * inputs + channel.index, *source))
            if self._lies_ready(direct, channel, dot):
                return substitute(direct, {channel: word * dot.group})
        words = ceildiv(inputs, dot.group)
        if image.shape[1] < FEW_CHANNELS:

            def whole(number: Size, which: Size, place: Size, *pixel: Size) -> Scalar:
                return _word_of([element(number, pixel, which, place * dot.group + i) for i in range(dot.group)], int32)

            planes = self._staged(planner, [image.shape[0], window.groups, words, *needed], int32, whole)
            return planes([batch, group, word, *source])
        shape = [image.shape[0], *needed, window.groups, words * dot.group]
        copy = self._staged(planner, shape, dot.left, lambda number, *at: element(number, at[:-2], *at[-2:]))
        return copy([batch, *source, group, word * dot.group])

    def _matrix_words(self, planner: TunedPlanner, summed: Var, dot: dots.Dot, word: Size) -> Scalar:
        assert self.left is not None
        left, direct = self.left, planner.addressed(self.left)
        if summed.extent % dot.group == 0 and self._lies_ready(direct, summed, dot):
            return substitute(direct, {summed: word * dot.group})
        others = [axis for axis in axes_of(left) if axis is not summed]

        def element(*at: Size) -> Scalar:
            value = _stored_as(substitute(left, dict(zip([*others, summed], at, strict=True))), dot.left)
            return guard(at[-1] < summed.extent, value, const(0, dot.left))

        copy = self._staged(
            planner, [*extents(others), ceildiv(summed.extent, dot.group) * dot.group], dot.left, element
        )
        return copy([*(axis.index for axis in others), word * dot.group])

    @staticmethod
    def _lies_ready(load: Scalar, summed: Var, dot: dots.Dot) -> bool:
        is_of_kind = load.dtype is dot.left or {load.dtype, dot.left} == {int8, uint8}
        return load.op == "load" and is_of_kind and distance(load, summed) == 1

    def build(self, planner: TunedPlanner, output: Output) -> None:
        source, window, right = self.product, self.product.window, planner.resolved(self.right)
        summed = self._window_position(window)[3] if window else source.depth[-1]
        known = constant_view(right, [*(axis for axis in axes_of(right) if axis is not summed), summed])
        dot = self._dot(planner.machine, known and known[1])
        (words,), (word,) = loop_variables([ceildiv(summed.extent, dot.group)])
        left = (
            self._image_words(planner, window, dot, word) if window else self._matrix_words(planner, summed, dot, word)
        )
        output = self._output(planner, output, right, dot)
        axes = Arrangement(source, left, [right], output)
        depth = [axis for axis in (*source.depth, words) if axis is not summed and axis.extent != 1]
        depth.sort(key=lambda axis: -distance(axes.left, axis))
        tile = choose_tile(planner.machine, axes.column.extent)
        panels = self._panels(planner, axes, depth, (summed, words), dot, tile.width)
        merged = Nest(depth, [axes.left]).merge()
        problem = Problem(axes.batch, axes.rows, axes.column, merged.axes, merged.values[0], panels, tile, axes.output)
        routine = _DotMultiplier(problem, planner.machine, dot).routine()
        flops = 2 * source.numel * product(extents(source.depth))
        planner.dispatch(routine, [output.buffer], kind_of(source), flops, self.arithmetic)

    def _panels(
        self,
        planner: TunedPlanner,
        axes: Arrangement,
        depth: list[Var],
        split: tuple[Var, Var],
        dot: dots.Dot,
        width: int,
    ) -> Buffer:
        (right,), (summed, words), columns = axes.rights, split, axes.column.extent
        shape = [*extents(axes.batch), ceildiv(columns, width), *extents(depth), width]
        plain = [*axes.batch, axes.column, *(axis for axis in depth if axis is not words)]
        if found := constant_view(right, [*plain, summed]):
            key, view = found
            place = len(axes.batch) + 1 + depth.index(words) if words in depth else None

            def packed() -> np.ndarray:
                padded = np.zeros((*view.shape[:-1], words.extent * dot.group), dot.weight.numpy)
                padded[..., : summed.extent] = view
                joined = padded.view(dot.word.numpy)
                return pack_panels(
                    joined[..., 0] if place is None else np.moveaxis(joined, -1, place), len(axes.batch), width
                )

            return planner.once((key, width, place, dot.weight, dot.word), lambda: Buffer(shape, dot.word, packed))

        def element(*at: Size) -> Scalar:
            count = len(axes.batch)
            column = smaller(at[count] * width, columns - width) + at[-1]
            position = dict(
                zip([*axes.batch, axes.column, *depth], [*at[:count], column, *at[count + 1 : -1]], strict=True)
            )
            steps = [position.get(words, 0) * dot.group + part for part in range(dot.group)]
            values = (
                substitute(right, {**position, summed: smaller(k, summed.extent - 1)}).to(dot.weight) for k in steps
            )
            zero = const(0, dot.weight)
            return _word_of(
                [guard(k < summed.extent, value, zero) for k, value in zip(steps, values, strict=True)], dot.word
            )

        return planner.temporary(shape, dot.word, element, "pack").buffer


class IntegerGemm(_DotGemm):
    arithmetic = "int8"

    @classmethod
    def match(cls, node: Node, machine: Machine) -> IntegerGemm | None:
        if isinstance(node, IntegerProduct) and cls._fits(node, node.weights):
            return cls(node, node.codes, node.weights, node.zero)
        return None

    def _dot(self, machine: Machine, weights: np.ndarray | None) -> dots.Dot:
        return dots.integer_dot(machine, weights)

    def _output(self, planner: TunedPlanner, output: Output, right: Scalar, dot: dots.Dot) -> Output:
        """The kernel sums the codes as they are stored; the zero point times the weights' sum comes off afterwards."""
        zero = self.padding + {(int8, uint8): 128, (uint8, int8): -128}.get((self.reads_often[0].dtype, dot.left), 0)  # type: ignore[union-attr]
        if zero is const(0, int32):
            return shortened(output)
        depth = list(self.product.depth)
        kept = [axis for axis in axes_of(right) if axis not in depth]
        position = [axis.index for axis in kept]
        if found := constant_view(right, [*kept, *depth]):
            totals = found[1].sum(tuple(range(-len(depth), 0)), np.int32)
            sums = Constant(np.asarray(totals)).stored(*position)
        else:
            total = reduction("add", depth, extents(depth), right.to(int32))

            def element(*at: Size) -> Scalar:
                return substitute(total, dict(zip(kept, at, strict=True)))

            sums = planner.temporary(extents(kept), int32, element, "sum of weights").at(position)
        correction = precomputed(zero * sums) if zero.op == "const" else zero * sums
        return shortened(with_element(output, output.element - planner.addressed(correction)))


class Bfloat16Gemm(_DotGemm):
    arithmetic = "bfloat16"

    @classmethod
    def match(cls, node: Node, machine: Machine) -> Bfloat16Gemm | None:
        if machine.precision != "bf16" or type(node) is not Contraction or node.dtype is not float32:
            return None
        left = node.left.args[0] if node.left.op == "cast" and node.left.args[0].dtype is bfloat16 else node.left
        return cls(node, left, node.right, const(0, float32)) if cls._fits(node, node.right) else None

    def _dot(self, machine: Machine, weights: np.ndarray | None) -> dots.Dot:
        dot = dots.bfloat16_dot(machine)
        assert dot is not None
        return dot
