"""Products of int4 or int8 weights with activations that are rounded to bytes, a scale for each run of 32.

A worker computes and rounds a block of rows into its own memory, a norm before them included. It then reads the weights
as one stream, unpacks a run at a time into registers, and takes every row of the block through it. So one row, which
waits for memory, and many, which wait for arithmetic, run the same code. The weights are packed alike for every CPU.
In a mixture of experts, each stretch of rows that have the same expert goes through that expert's stream.
"""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from torchkiln.common.cpus import Cpu
from torchkiln.lowering.ir.dtypes import DType, float32, int8, int32, int64
from torchkiln.lowering.ir.index import Size, Var, ceildiv, fixed, named, product, smaller, unflatten
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.quantized import RUN, RoundedProduct
from torchkiln.lowering.ir.repeats import built_once
from torchkiln.lowering.ir.rewrite import substitute
from torchkiln.lowering.ir.routine import Action, Private, Routine, Statement
from torchkiln.lowering.ir.scalar import Scalar, fma, node, scalar, where
from torchkiln.lowering.ir.steps import Buffer, Layout
from torchkiln.lowering.ir.tensor import Constant, Node
from torchkiln.lowering.kernels.interface import KernelContext, MatchedKernel
from torchkiln.lowering.kernels.parts import reductions
from torchkiln.lowering.kernels.parts.output import Output
from torchkiln.lowering.kernels.parts.packing import narrowest, pack_panels
from torchkiln.lowering.kernels.parts.run_tiles import STRIP, TILE_ROWS, WORDS, Rows, RunOfWeights, multiply_run
from torchkiln.lowering.kernels.parts.tiles import LINE, across_lanes, prefetch
from torchkiln.lowering.targets.dots import AsWords
from torchkiln.lowering.targets.run_dots import RunDot

_SCRATCH = 192 << 10  # bytes of rounded rows
DEEPEST = _SCRATCH // 8  # leaves room for a few rows
_MOST_ROWS = 32  # more share the unpacking of weights, and fewer stay in the first cache
_AHEAD = 4096  # bytes of weights that are asked for before they are needed
_ROUNDING = float(3 << 22)  # adding it to a small float32 leaves the nearest integer in the low bits


@dataclass(frozen=True)
class _InStrips(Layout):
    """8-bit codes as they lie in the packed weights. `order` names their axes of columns and of depth."""

    columns: int
    lowest: int
    dtype: DType

    def at(self, position: Sequence[Size]) -> Scalar:
        (column, k), (_, runs, words, _) = (position[axis] for axis in self.order), self.buffer.dims
        strip = column // STRIP
        row = (strip * runs + k // RUN) * words + k % RUN // 4
        word = self.buffer.stored(row * STRIP + column - smaller(strip * STRIP, self.columns - STRIP))
        return ((word >> scalar(k % 4 * 8, int32)) + self.lowest).to(self.dtype)

    @property
    def is_row_major(self) -> bool:
        return False


@contextlib.contextmanager
def _each_stretch(routine: Routine, count: Size, value: Callable[[Size], Scalar]) -> Iterator[tuple[Size, Size, Size]]:
    """Loops over the stretches of `count` rows that share a `value`, and gives that, a first row and a height."""
    cursor = Private([1], int64)

    def end() -> Size:
        return routine.read(cursor, 0).as_index()

    def continues() -> Scalar:
        row = end()
        return (row < count) & value(smaller(row, count - 1)).eq(shared)

    routine.write(cursor, [0], 0)
    with routine.loop_while(lambda: end() < count):
        first = end()
        shared = routine.bind(value(first))
        with routine.loop_while(continues):
            routine.write(cursor, [0], end() + 1)
        yield shared.as_index(), first, end() - first


class RoundedGemm(MatchedKernel):
    def __init__(self, source: RoundedProduct, dot: RunDot) -> None:
        self.source, self.dot, self.bits = source, dot, dot.bits
        self.reads_often, self.reads_once = [] if source.expert is None else [source.expert], [source.left]
        self.row_axes = frozenset(source.axes[:-1])
        self.columns, self.runs = fixed(source.shape[-1]), fixed(source.depth[0].extent) // RUN
        self.experts = source.matrices[0].codes.shape[:-3]  # their number, if the weights are a stack
        self.steady_offset = source.matrices[0].steady_offset

    @classmethod
    def match(cls, node: Node, cpu: Cpu) -> RoundedGemm | None:
        if isinstance(node, RoundedProduct) and (dot := RunDot.of(cpu, node.matrices[0].bits)):
            return cls(node, dot)
        return None

    def packed_weights(self, context: KernelContext) -> tuple[Constant, Callable[[], Layout | None]] | None:
        matrix, *others = self.source.matrices
        if others or matrix.source is None or self.bits != 8:
            return None
        table, order = matrix.source
        return table, lambda: _InStrips(self._weights(context), order, self.columns, matrix.lowest, table.dtype)

    def _tables(self) -> np.ndarray:
        """Each run's scale and offset: as f16 if that holds them exactly, and none if they are steady."""
        if self.steady_offset is not None:
            return np.empty((*self.experts, self.columns, self.runs, 0), np.float32)
        return narrowest(np.concatenate([np.stack([each.scales, each.offsets], -1) for each in self.source.matrices]))

    def _weights(self, context: KernelContext) -> Buffer:
        """[strip, run, word, column]. After a run's words come all its columns' scales, and then their offsets.

        With 4 bits, the high halves of a word's bytes are 16 steps after the low.
        """
        matrices, tables = self.source.matrices, self._tables()
        words = self.bits + tables.shape[-1] * tables.itemsize // 4
        shape = [fixed(product(self.experts)) * ceildiv(self.columns, STRIP), self.runs, words, STRIP]

        def packed() -> np.ndarray:
            codes = np.concatenate([each.codes.view(np.uint8) - np.uint8(each.lowest % 256) for each in matrices])
            if self.bits == 4:
                codes = codes[..., : RUN // 2] | codes[..., RUN // 2 :] << 4
            parts = [np.ascontiguousarray(codes).view(np.int32), *([tables] if tables.size else [])]
            panels = (pack_panels(part, len(self.experts), STRIP).reshape(*shape[:2], -1) for part in parts)
            return np.concatenate([each.view(np.int32) for each in panels], -1).reshape(shape)

        return context.once(
            (*(each.key for each in matrices), hashlib.sha256(tables.tobytes()).digest()),
            lambda: Buffer(shape, int32, packed),
        )

    def build(self, context: KernelContext, output: Output) -> None:
        source, self.cpu, self.weights = self.source, context.cpu, self._weights(context)
        if self.steady_offset is not None:
            scales = Constant(np.concatenate([each.scales[..., 0] for each in source.matrices]))
            stacked = [] if source.expert is None else [source.expert.as_index()]
            output = output.after(output.element * context.addressed(scales.at(*stacked, source.position[-1])))
        left, expert = (
            context.addressed(source.left),
            None if source.expert is None else context.addressed(source.expert),
        )
        ingredients = source.axes, source.depth, left, expert, output, self.weights, self.dot, self.steady_offset
        routine = built_once(lambda: self._loops(left, expert, output), *ingredients)
        flops, kind = 2 * source.numel * self.runs * RUN, f"matmul, int{self.bits} weights"
        step = context.dispatch(
            routine, [output.buffer], kind, flops, "int8", cycles=self.weights.numel // product(self.experts)
        )
        step.touches_a_part = source.expert is not None

    def _loops(self, left: Scalar, expert: Scalar | None, output: Output) -> Routine:
        source = self.source
        rows, most = product(source.shape[:-1]), min(_SCRATCH // (self.runs * (RUN + 8)), _MOST_ROWS)
        most -= most % TILE_ROWS
        blocks = named(ceildiv(rows, most))
        self.codes, self.factors = Private([most * self.runs * WORDS], int32), Private([most * self.runs * 2], float32)
        self.sums = Private([most * STRIP], float32)
        routine = Routine([blocks, strips := ceildiv(self.columns, STRIP)])
        block, strip = routine.position
        first, end = (routine.index(n * ceildiv(rows, TILE_ROWS) // blocks * TILE_ROWS) for n in (block, block + 1))
        count = routine.index(smaller(end, rows) - first)

        def position(row: Size) -> dict[Var, Size]:
            return dict(zip(source.axes, map(routine.index, unflatten(first + row, source.shape[:-1]))))

        def multiply(start: Size, first_row: Size, height: Size) -> None:
            with routine.loop(self.runs) as run:
                words = start + run * self.weights.dims[2] * STRIP
                self._multiply(routine, words, run * count + first_row, first_row, height)

        strip_words = self.weights.numel // self.weights.dims[0]
        with routine.when((routine.turn.index < 1) | (strip < 1)):
            if source.expert is None:
                with routine.loop(_AHEAD // LINE) as line:
                    prefetch(routine, self.weights, strip * strip_words + line * (LINE // 4))
            with routine.loop(count) as row:
                self._round(routine, substitute(left, position(row)), row, count)
        with routine.loop(count) as row, routine.lanes(STRIP) as lane:
            routine.write(self.sums, [row * STRIP + lane], 0)
        if expert is None:
            multiply(strip * strip_words, 0, count)
        else:
            with _each_stretch(routine, count, lambda row: substitute(expert, position(row))) as (chosen, row, height):
                multiply(routine.index((chosen * strips + strip) * strip_words), row, height)
        with routine.loop(count) as row:
            at, lanes = position(row), min(2 * self.cpu.lanes, STRIP)
            with routine.loop(STRIP // lanes) as part, routine.lanes(lanes) as lane:
                at[source.axes[-1]] = smaller(strip * STRIP, self.columns - STRIP) + part * lanes + lane
                output.write(routine, at, routine.read(self.sums, row * STRIP + part * lanes + lane))
        return routine

    def _round(self, routine: Routine, left: Scalar, row: Size, count: Size) -> None:
        """Leaves a row's codes, and for each run its scale and the sum of its rounded values."""
        (left,) = reductions.accelerated(reductions.in_memory_order([left]), self.cpu.lanes, self.source.depth[0])
        routine.add(Statement(Action.HOIST, (left,)))
        with routine.loop(self.runs) as run, routine.lanes(RUN) as step, routine.lanes(WORDS) as word:
            values = routine.bind(substitute(left, {self.source.depth[0]: run * RUN + step}))
            # As integers, NaN is the largest, and so reaches the result through the scale.
            top = routine.bind(across_lanes(Opcode.MAX, abs(values).bitcast(int32)).bitcast(float32))
            shifted = routine.bind(fma(values, where(top > 1e-35, self.dot.largest / top, 0.0), _ROUNDING))
            slot, scale = run * count + row, top * (1 / self.dot.largest)
            codes = node(Opcode.INTRINSIC, int32, (shifted.bitcast(int32).to(int8),), detail=AsWords(WORDS))
            routine.write(self.codes, [slot * WORDS + word], codes)
            routine.write(self.factors, [2 * slot], scale)
            routine.write(self.factors, [2 * slot + 1], across_lanes(Opcode.ADD, shifted - _ROUNDING) * scale)

    def _multiply(self, routine: Routine, start: Size, slots: Size, first_row: Size, count: Size) -> None:
        """Adds one run to the sums of `count` rows, whose codes and factors lie from `slots` on."""
        for offset in range(0, fixed(self.weights.dims[2]) * STRIP, LINE // 4):
            prefetch(routine, self.weights, start + offset + _AHEAD // 4)
        run = RunOfWeights(self.weights, start, self.dot, self.steady_offset)
        multiply_run(routine, self.cpu, run, Rows(self.codes, self.factors, self.sums, slots, first_row), count)
