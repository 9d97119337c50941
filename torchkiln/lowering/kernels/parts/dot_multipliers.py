"""Multipliers for instructions that take words of factors: a short dot product, or two rows by two columns."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

from torchkiln.common.cpus import Cpu
from torchkiln.lowering.ir.dtypes import int32
from torchkiln.lowering.ir.index import Size, Var, estimate, stride_of
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.routine import Action, Routine, Statement
from torchkiln.lowering.ir.scalar import Scalar, const, node
from torchkiln.lowering.ir.tensor import tensor_of
from torchkiln.lowering.kernels.parts.multiplier import Multiplier, Problem
from torchkiln.lowering.kernels.parts.tiles import (
    Accumulators,
    Ahead,
    Left,
    Right,
    Tile,
    choose_tile,
    transposed_pieces,
    unrolled_loop,
)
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


class _DotMultiplier(_WordMultiplier):
    def __init__(self, problem: Problem, cpu: Cpu, dot: dots.Dot) -> None:
        super().__init__(problem, cpu, dot)
        self.dot = replace(dot, flips=problem.left.dtype not in (int32, dot.left))
        self.chunk_unit = 1 + dot.takes_two_steps

    def multiply_add(self, left: Scalar, right: Scalar, total: Scalar) -> Scalar:
        return node(Opcode.INTRINSIC, total.dtype, (self.word(left), right, total), detail=self.dot)


class _LaneMultiplier(_DotMultiplier):
    """Loads a vector of each row's words at once. Broadcasting each from memory would take a turn of a multiplier."""

    def add_products(self, totals: Accumulators, count: Size, left: Left, right: Right, ahead: Ahead) -> None:
        routine, dot, lanes = totals.routine, replace(self.dot, flips=False), totals.tile.lanes
        with routine.loop(count // lanes) as turn, routine.lanes(lanes * dot.group) as part:
            ahead(turn * lanes, lanes)
            rows, sums = [], totals.get()
            for first in (left(row, turn * lanes) for row in range(totals.rows)):
                parts = tensor_of(first).stored(first.sizes[0] + part)
                parts = parts ^ 0x80 if self.dot.flips else parts
                rows.append(routine.bind(node(Opcode.INTRINSIC, int32, (parts,), detail=dots.AsWords(lanes))))
            for step in range(lanes):
                vectors = [routine.bind(right(turn * lanes + step, at + totals.lane)) for at in totals.tile.offsets]
                for cell, (words, vector) in enumerate(itertools.product(rows, vectors)):
                    word = node(Opcode.INTRINSIC, int32, (words,), detail=dots.Repeated(step))
                    summed = node(Opcode.INTRINSIC, sums[cell].dtype, (word, vector, sums[cell]), detail=dot)
                    sums[cell] = pinned(routine, self.cpu, summed)
            totals.set(sums)
        if (rest := count % lanes) != 0:
            done = count - rest
            totals.add_products(
                rest, lambda row, k: left(row, done + k), lambda k, at: right(done + k, at), None, self.multiply_add, 1
            )


class _TwoStepMultiplier(_DotMultiplier):
    """For `dots.TwoSteps`. Every count of steps is even."""

    def add_products(self, totals: Accumulators, count: Size, left: Left, right: Right, ahead: Ahead) -> None:
        routine, columns = totals.routine, [offset + totals.lane for offset in totals.tile.offsets]

        def run(first: Size, pairs: int) -> None:
            ahead(2 * first, 2 * pairs)
            sums = totals.get()
            for steps in ((2 * (first + pair), 2 * (first + pair) + 1) for pair in range(pairs)):
                vectors = [[routine.bind(right(k, column)) for k in steps] for column in columns]
                for cell, (row, weights) in enumerate(itertools.product(range(totals.rows), vectors)):
                    operands = *(self.word(left(row, k)) for k in steps), *weights, sums[cell]
                    summed = node(Opcode.INTRINSIC, int32, operands, detail=dots.TwoSteps(self.dot))
                    sums[cell] = pinned(routine, self.cpu, summed)
            totals.set(sums)

        unrolled_loop(routine, count // 2, run, 4 if len(totals.cells) <= 8 else 2)


class _Squares(Accumulators):
    """Each cell holds two rows by two columns, and `get` and `set` convert from and to vectors of one row."""

    def __init__(self, routine: Routine, lane: Size, tile: Tile, rows: int, zero: Scalar) -> None:
        super().__init__(routine, lane, tile, rows + rows % 2, lambda *_: zero)
        self.rows, self.places = rows, self.places[: rows * len(tile.offsets)]

    def _turned(self, values: Sequence[Scalar]) -> list[Scalar]:
        """The conversion, which is the same in both directions."""
        turned, vectors = list(values), len(self.tile.offsets)
        for upper in (cell for cell in range(len(values)) if cell // vectors % 2 == 0):
            turned[upper], turned[upper + vectors] = transposed_pieces([values[upper], values[upper + vectors]], 2)
        return turned

    def get(self) -> list[Scalar]:
        return self._turned(super().get())[: len(self.places)]

    def set(self, values: Sequence[Scalar]) -> None:
        if all(value.op is Opcode.CONST for value in values):
            super().set([values[0]] * len(self.cells))
        else:
            super().set(self._turned([*values, *values[: len(self.cells) - len(values)]]))


class _MatrixMultiplier(_WordMultiplier):
    def __init__(self, problem: Problem, cpu: Cpu, dot: dots.MatrixDot) -> None:
        super().__init__(problem, cpu, dot)
        self.dot = dot

    def accumulators(self, routine: Routine, lane: Size, rows: int) -> Accumulators:
        return _Squares(routine, lane, self.problem.tile, rows, const(0, self.problem.output.element.dtype))

    def add_products(self, totals: Accumulators, count: Size, left: Left, right: Right, ahead: Ahead) -> None:
        routine, offsets = totals.routine, totals.tile.offsets

        def run(first: Size, steps: int) -> None:
            ahead(first, steps)
            squares = Accumulators.get(totals)  # as they lie
            for k in (first + step for step in range(steps)):
                words = [routine.bind(self.word(left(row, k))) for row in range(totals.rows)]
                pairs = list(zip(words[::2], [*words[1::2], words[-1]]))
                for vector, offset in enumerate(offsets):
                    weights = routine.bind(right(k, offset + totals.lane))
                    for row in range(2 * len(pairs)):
                        cell, dot = row * len(offsets) + vector, replace(self.dot, half=row % 2)
                        operands = *pairs[row // 2], weights, squares[cell]
                        summed = node(Opcode.INTRINSIC, squares[cell].dtype, operands, detail=dot)
                        squares[cell] = pinned(routine, self.cpu, summed)
            Accumulators.set(totals, squares)

        unrolled_loop(routine, count, run, 2)


def multiplier_for(problem: Problem, cpu: Cpu, dot: dots.AnyDot) -> Multiplier:
    if isinstance(dot, dots.MatrixDot):
        return _MatrixMultiplier(problem, cpu, dot)
    if dot.takes_two_steps:
        return _TwoStepMultiplier(problem, cpu, dot)
    innermost = (problem.depth or [Var(1)])[-1]
    in_a_row = problem.left.dtype is not int32 and stride_of(problem.left.sizes[0], innermost) == dot.group
    from_lanes = dot.picks_a_lane and in_a_row and problem.tile.lanes == cpu.lanes <= estimate(innermost.extent)
    return (_LaneMultiplier if from_lanes else _DotMultiplier)(problem, cpu, dot)
