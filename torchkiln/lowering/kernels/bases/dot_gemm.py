"""What products of int8 and of bf16 share: factors that the dot-product instructions take in words."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from torchkiln.common.cpus import Cpu
from torchkiln.lowering.ir.dtypes import BY_NAME, DType, int8, uint8, uint32, uint64
from torchkiln.lowering.ir.index import Size, Var, ceildiv, estimate, fixed, product, smaller
from torchkiln.lowering.ir.known import axes_of, is_frozen
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.products import Contraction, Window
from torchkiln.lowering.ir.quantized import FEW_CHANNELS
from torchkiln.lowering.ir.repeats import built_once
from torchkiln.lowering.ir.rewrite import substitute
from torchkiln.lowering.ir.scalar import Scalar, const, guard, loop_variables
from torchkiln.lowering.ir.steps import Buffer
from torchkiln.lowering.kernels.interface import KernelContext, MatchedKernel
from torchkiln.lowering.kernels.parts.arrangement import Arrangement, has_columns, kind_of, shared_columns
from torchkiln.lowering.kernels.parts.axes import Nest
from torchkiln.lowering.kernels.parts.dot_multipliers import multiplier_for, tile_for
from torchkiln.lowering.kernels.parts.multiplier import Problem, extents
from torchkiln.lowering.kernels.parts.output import Output
from torchkiln.lowering.kernels.parts.packing import constant_view, pack_panels
from torchkiln.lowering.kernels.parts.reductions import distance
from torchkiln.lowering.targets import dots


def _word_of(parts: Sequence[Scalar], word: DType) -> Scalar:
    bits, wide = parts[0].dtype.bits, uint64 if word.bits == 64 else uint32
    placed = (part.bitcast(BY_NAME[f"uint{bits}"]).to(wide) << place * bits for place, part in enumerate(parts))
    return functools.reduce(operator.or_, placed).to(word)


def _stored_as(value: Scalar, dtype: DType) -> Scalar:
    """A byte of the other signedness moves by 128."""
    return (value ^ 0x80).bitcast(dtype) if {value.dtype, dtype} == {int8, uint8} else value.to(dtype)


class DotGemm(MatchedKernel):
    """The left operand is read in place if its words lie ready in memory, and is otherwise staged in a copy."""

    arithmetic: str

    def __init__(self, source: Contraction, left: Scalar | None, right: Scalar, padding: Scalar) -> None:
        self.product, self.left, self.right, self.padding = source, left, right, padding
        window = source.window
        read = window.image.stored(*loop_variables(window.image.shape)[1]) if window else left
        assert read is not None
        self.reads_often = [read]
        self.reads_once = [right, padding]

    @staticmethod
    def _fits(source: Contraction, right: Scalar) -> bool:
        static = isinstance(product(extents(source.depth)) * source.shape[source.column], int)
        if not static or not source.depth or not has_columns(source):
            return False
        rows = product(axis.extent for axis in source.axes if axis not in right.variables)
        return estimate(rows) > 2 or is_frozen(right)

    def _dot(self, cpu: Cpu, weights: np.ndarray | None) -> dots.Dot:
        raise NotImplementedError

    def _matrix_dot(self, cpu: Cpu) -> dots.MatrixDot | None:
        raise NotImplementedError

    def _output(self, context: KernelContext, output: Output, right: Scalar, dot: dots.AnyDot) -> Output:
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

    def _image_words(self, context: KernelContext, window: Window, dot: dots.AnyDot, word: Size) -> Scalar:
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
            direct = context.addressed(image.stored(batch, group * inputs + channel.index, *source))
            if self._lies_ready(direct, channel, dot):
                return substitute(direct, {channel: word * dot.group})
        words = ceildiv(inputs, dot.group)
        if image.shape[1] < FEW_CHANNELS:

            def whole(number: Size, which: Size, place: Size, *pixel: Size) -> Scalar:
                return _word_of(
                    [element(number, pixel, which, place * dot.group + i) for i in range(dot.group)],
                    dots.left_word(dot),
                )

            planes = context.temporary(
                [image.shape[0], window.groups, words, *needed], dots.left_word(dot), whole, "stage", shared=True
            ).at
            return planes([batch, group, word, *source])
        shape = [image.shape[0], *needed, window.groups, words * dot.group]
        copy = context.temporary(
            shape, dot.left, lambda number, *at: element(number, at[:-2], *at[-2:]), "stage", shared=True
        ).at
        return copy([batch, *source, group, word * dot.group])

    def _matrix_words(self, context: KernelContext, summed: Var, dot: dots.AnyDot, word: Size) -> Scalar:
        assert self.left is not None
        left, direct = self.left, context.addressed(self.left)
        if summed.extent % dot.group == 0 and self._lies_ready(direct, summed, dot):
            return substitute(direct, {summed: word * dot.group})
        others = [axis for axis in axes_of(left) if axis is not summed]

        def element(*at: Size) -> Scalar:
            value = _stored_as(substitute(left, dict(zip([*others, summed], at, strict=True))), dot.left)
            return guard(at[-1] < summed.extent, value, const(0, dot.left))

        shape = [*extents(others), ceildiv(summed.extent, dot.group) * dot.group]
        copy = context.temporary(shape, dot.left, element, "stage", shared=True).at
        return copy([*(axis.index for axis in others), word * dot.group])

    @staticmethod
    def _lies_ready(load: Scalar, summed: Var, dot: dots.AnyDot) -> bool:
        is_of_kind = load.dtype is dot.left or {load.dtype, dot.left} == {int8, uint8}
        return load.op is Opcode.LOAD and is_of_kind and distance(load, summed) == 1

    def build(self, context: KernelContext, output: Output) -> None:
        source, window, right = self.product, self.product.window, context.resolved(self.right)
        summed = self._window_position(window)[3] if window else source.depth[-1]
        known = constant_view(right, [*(axis for axis in axes_of(right) if axis is not summed), summed])
        fills_a_vector = estimate(shared_columns(source)) >= context.cpu.lanes
        dot = (fills_a_vector and self._matrix_dot(context.cpu)) or self._dot(context.cpu, known and known[1])
        (words,), (word,) = loop_variables([ceildiv(summed.extent, dot.group)])
        left = (
            self._image_words(context, window, dot, word) if window else self._matrix_words(context, summed, dot, word)
        )
        output = self._output(context, output, right, dot)
        axes = Arrangement(source, left, [right], output)
        depth = [axis for axis in (*source.depth, words) if axis is not summed and axis.extent != 1]
        depth.sort(key=lambda axis: -distance(axes.left, axis))
        if isinstance(dot, dots.Dot) and (depth[-1:] != [words] or not fills_a_vector):
            dot = replace(dot, takes_two_steps=False)
        tile = tile_for(context.cpu, axes.column.extent, dot)
        panels = self._panels(context, axes, depth, (summed, words), dot, tile.width)
        merged = Nest(depth, [axes.left]).merge()
        problem = Problem(axes.batch, axes.rows, axes.column, merged.axes, merged.values[0], panels, tile, axes.output)
        multiplier = multiplier_for(problem, context.cpu, dot)
        routine = built_once(multiplier.routine, multiplier)
        flops = 2 * source.numel * product(extents(source.depth))
        context.dispatch(routine, [output.buffer], kind_of(source), flops, self.arithmetic)

    def _panels(
        self,
        context: KernelContext,
        axes: Arrangement,
        depth: list[Var],
        split: tuple[Var, Var],
        dot: dots.AnyDot,
        width: int,
    ) -> Buffer:
        (right,), (summed, words), columns = axes.rights, split, axes.column.extent
        shape = [*extents(axes.batch), ceildiv(columns, width), *extents(depth), width]
        plain = [*axes.batch, axes.column, *(axis for axis in depth if axis is not words)]
        if (found := constant_view(right, [*plain, summed])) and context.packs_now(found, (width, dot)):
            key, view = found
            place = len(axes.batch) + 1 + depth.index(words) if words in depth else None

            def packed() -> np.ndarray:
                padded = np.zeros((*view.shape[:-1], fixed(words.extent) * dot.group), dot.weight.numpy)
                padded[..., : summed.extent] = view
                joined = padded.view(dot.word.numpy)
                return pack_panels(
                    joined[..., 0] if place is None else np.moveaxis(joined, -1, place), len(axes.batch), width
                )

            return context.once((key, width, place, dot.weight, dot.word), lambda: Buffer(shape, dot.word, packed))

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

        return context.temporary(shape, dot.word, element, "pack").buffer
