"""Multipliers for instructions that take words of factors: a short dot product, or two rows by two columns."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

from torchkiln.common.cpus import Cpu
from torchkiln.lowering.ir.dtypes import int32
from torchkiln.lowering.ir.index import Size, Var, estimate, stride_of
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.routine import Action, Routine, Statement
from torchkiln.lowering.ir.scalar import Scalar, const, fma, node
from torchkiln.lowering.ir.tensor import tensor_of
from torchkiln.lowering.kernels.parts.multiplier import Multiplier, Problem
from torchkiln.lowering.kernels.parts.tiles import Accumulators, Tile, choose_tile, transposed_pieces, unrolled_loop
from torchkiln.lowering.targets import dots
from torchkiln.lowering.targets.registers import pinned

_MOST_SUMS = 24  # vectors; the other registers hold a pair of rows' words each, and some columns'
_MOST_SUMS_OF_TWO_STEPS = 18  # with more, LLVM spills some of 32 registers


def tile_for(cpu: Cpu, columns: Size, dot: dots.AnyDot) -> Tile:
    if isinstance(dot, dots.MatrixDot):
        tile = choose_tile(cpu, columns)
        return replace(tile, height=min(_MOST_SUMS // len(tile.offsets), 8) // 2 * 2)
    steps = 1 + dot.takes_two_steps
    tile = choose_tile(cpu, columns, widest=cpu.registers // 8 * cpu.lanes if dot.takes_two_steps else 64)
    # Beside the sums, the registers hold a row of weights for each step, and one left word.
    fitting = (cpu.registers - dot.spare_registers - 1) // len(tile.offsets) - steps
    fitting = min(fitting, _MOST_SUMS_OF_TWO_STEPS // len(tile.offsets)) if dot.takes_two_steps else fitting
    return replace(tile, height=min(tile.height, fitting))


def multiplier_for(problem: Problem, cpu: Cpu, dot: dots.AnyDot) -> Multiplier:
    return MatrixMultiplier(problem, cpu, dot) if isinstance(dot, dots.MatrixDot) else DotMultiplier(problem, cpu, dot)


class _Squares(Accumulators):
    """Each cell holds two rows by two columns, and `get` and `set` convert from and to vectors of one row."""

    def __init__(self, owner: MatrixMultiplier, routine: Routine, lane: Size, rows: int) -> None:
        self.owner, self.vectors = owner, len(owner.problem.tile.offsets)
        zero = const(0, owner.problem.output.element.dtype)
        super().__init__(routine, lane, owner.problem.tile, rows + rows % 2, lambda *_: zero)
        self.rows, self.places = rows, self.places[: rows * self.vectors]

    def _turned(self, values: Sequence[Scalar]) -> list[Scalar]:
        """The conversion, which is the same in both directions."""
        turned = list(values)
        for upper in (cell for cell in range(len(values)) if cell // self.vectors % 2 == 0):
            lower = upper + self.vectors
            turned[upper], turned[lower] = transposed_pieces([values[upper], values[lower]], 2)
        return turned

    def get(self) -> list[Scalar]:
        return self._turned(super().get())[: len(self.places)]

    def set(self, values: Sequence[Scalar]) -> None:
        if all(value.op is Opcode.CONST for value in values):
            super().set([values[0]] * len(self.cells))
        else:
            super().set(self._turned([*values, *values[: len(self.cells) - len(values)]]))

    def add_products(
        self,
        count: Size,
        left: Callable[[int, Size], Scalar],
        right: Callable[[Size, Size], Scalar],
        ahead: Callable[[Size, int], None] | None = None,
        multiply_add: Callable[[Scalar, Scalar, Scalar], Scalar] = fma,
        unroll: int | None = None,
    ) -> None:
        routine, owner = self.routine, self.owner

        def run(first: Size, steps: int) -> None:
            if ahead:
                ahead(first, steps)
            totals = Accumulators.get(self)
            for k in (first + step for step in range(steps)):
                words = [routine.bind(owner.word(left(row, k))) for row in range(self.rows)]
                pairs = list(zip(words[::2], [*words[1::2], words[-1]]))
                for vector, offset in enumerate(self.tile.offsets):
                    weights = routine.bind(right(k, offset + self.lane))
                    for row in range(2 * len(pairs)):
                        cell, dot = row * self.vectors + vector, replace(owner.dot, half=row % 2)
                        operands = *pairs[row // 2], weights, totals[cell]
                        summed = node(Opcode.INTRINSIC, totals[cell].dtype, operands, detail=dot)
                        totals[cell] = pinned(routine, owner.cpu, summed)
            Accumulators.set(self, totals)

        unrolled_loop(routine, count, run, 2)


class _FromLanes(Accumulators):
    """Loads a vector of each row's words at once. Broadcasting each from memory would take a turn of a multiplier."""

    def __init__(self, owner: DotMultiplier, routine: Routine, lane: Size, rows: int) -> None:
        zero = const(0, owner.problem.output.element.dtype)
        super().__init__(routine, lane, owner.problem.tile, rows, lambda *_: zero)
        self.owner = owner

    def add_products(
        self,
        count: Size,
        left: Callable[[int, Size], Scalar],
        right: Callable[[Size, Size], Scalar],
        ahead: Callable[[Size, int], None] | None = None,
        multiply_add: Callable[[Scalar, Scalar, Scalar], Scalar] = fma,
        unroll: int | None = None,
    ) -> None:
        routine, dot, lanes = self.routine, replace(self.owner.dot, flips=False), self.tile.lanes
        with routine.loop(count // lanes) as turn, routine.lanes(lanes * dot.group) as part:
            if ahead:
                ahead(turn * lanes, lanes)
            rows, totals = [], self.get()
            for first in (left(row, turn * lanes) for row in range(self.rows)):
                parts = tensor_of(first).stored(first.sizes[0] + part)
                parts = parts ^ 0x80 if self.owner.dot.flips else parts
                rows.append(routine.bind(node(Opcode.INTRINSIC, int32, (parts,), detail=dots.AsWords(lanes))))
            for step in range(lanes):
                vectors = [routine.bind(right(turn * lanes + step, at + self.lane)) for at in self.tile.offsets]
                for cell, (words, vector) in enumerate(itertools.product(rows, vectors)):
                    word = node(Opcode.INTRINSIC, int32, (words,), detail=dots.Repeated(step))
                    summed = node(Opcode.INTRINSIC, totals[cell].dtype, (word, vector, totals[cell]), detail=dot)
                    totals[cell] = pinned(routine, self.owner.cpu, summed)
            self.set(totals)
        if (rest := count % lanes) != 0:
            done = count - rest
            super().add_products(
                rest, lambda row, k: left(row, done + k), lambda k, at: right(done + k, at), None, multiply_add, 1
            )


class _ByTwoSteps(Accumulators):
    """For `dots.TwoSteps`. Every count of steps is even."""

    def __init__(self, owner: DotMultiplier, routine: Routine, lane: Size, rows: int) -> None:
        super().__init__(routine, lane, owner.problem.tile, rows, lambda *_: const(0, int32))
        self.owner = owner

    def add_products(
        self,
        count: Size,
        left: Callable[[int, Size], Scalar],
        right: Callable[[Size, Size], Scalar],
        ahead: Callable[[Size, int], None] | None = None,
        multiply_add: Callable[[Scalar, Scalar, Scalar], Scalar] = fma,
        unroll: int | None = None,
    ) -> None:
        routine, owner = self.routine, self.owner

        def run(first: Size, pairs: int) -> None:
            if ahead:
                ahead(2 * first, 2 * pairs)
            totals = self.get()
            for steps in ((2 * (first + pair), 2 * (first + pair) + 1) for pair in range(pairs)):
                vectors = [[routine.bind(right(k, at + self.lane)) for k in steps] for at in self.tile.offsets]
                for cell, (row, weights) in enumerate(itertools.product(range(self.rows), vectors)):
                    operands = *(owner.word(left(row, k)) for k in steps), *weights, totals[cell]
                    summed = node(Opcode.INTRINSIC, int32, operands, detail=dots.TwoSteps(owner.dot))
                    totals[cell] = pinned(routine, owner.cpu, summed)
            self.set(totals)

        unrolled_loop(routine, count // 2, run, 4 if len(self.cells) <= 8 else 2)


class _WordMultiplier(Multiplier):
    """The problem's `left` reads a whole word, or else its first part."""

    def __init__(self, problem: Problem, cpu: Cpu, dot: dots.AnyDot) -> None:
        super().__init__(problem, cpu)
        self.parts, self.left_word = Var(dot.group), dots.left_word(dot)

    def routine(self) -> Routine:
        routine = super().routine()
        routine.body[:] = [Statement(Action.LANES, (), (routine.body[:],), self.parts)]
        return routine

    def right(self, address: Size) -> Scalar:
        return self.problem.panels.stored(address)

    def word(self, left: Scalar) -> Scalar:
        if left.dtype is self.left_word:
            return left
        parts = tensor_of(left).stored(left.sizes[0] + self.parts.index)
        return node(Opcode.INTRINSIC, self.left_word, (parts,), detail=dots.Joined(self.left_word))


class DotMultiplier(_WordMultiplier):
    def __init__(self, problem: Problem, cpu: Cpu, dot: dots.Dot) -> None:
        super().__init__(problem, cpu, dot)
        self.dot = replace(dot, flips=problem.left.dtype not in (int32, dot.left))
        self.chunk_unit = 1 + dot.takes_two_steps

    def accumulators(self, routine: Routine, lane: Size, rows: int) -> Accumulators:
        problem, dot = self.problem, self.dot
        if dot.takes_two_steps:
            return _ByTwoSteps(self, routine, lane, rows)
        in_a_row = (
            problem.left.dtype is not int32
            and problem.depth
            and stride_of(problem.left.sizes[0], problem.depth[-1]) == dot.group
        )
        if dot.picks_a_lane and in_a_row and problem.tile.lanes == self.cpu.lanes <= estimate(problem.depth[-1].extent):
            return _FromLanes(self, routine, lane, rows)
        return super().accumulators(routine, lane, rows)

    def multiply_add(self, left: Scalar, right: Scalar, total: Scalar) -> Scalar:
        return node(Opcode.INTRINSIC, total.dtype, (self.word(left), right, total), detail=self.dot)


class MatrixMultiplier(_WordMultiplier):
    def __init__(self, problem: Problem, cpu: Cpu, dot: dots.MatrixDot) -> None:
        super().__init__(problem, cpu, dot)
        self.dot = dot

    def accumulators(self, routine: Routine, lane: Size, rows: int) -> Accumulators:
        return _Squares(self, routine, lane, rows)
