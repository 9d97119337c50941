"""The register tile that every product runs on: some rows by some vectors of accumulators."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torchkiln.lowering.graph import dtypes
from torchkiln.lowering.graph.index import Size, ceildiv, estimate, smaller
from torchkiln.lowering.graph.routine import Private, Routine, Statement
from torchkiln.lowering.graph.scalar import Scalar, const, fma, node
from torchkiln.lowering.graph.tensor import Tensor
from torchkiln.lowering.tuned.machine import Machine

UNROLL = 4
LINE = 64  # bytes


@dataclass(frozen=True)
class Tile:
    height: int
    width: int


def choose_tile(machine: Machine, columns: Size) -> Tile:
    """The tile that wastes least on `columns`. It ignores the rows, so that all users of a weight pack it alike."""

    def time(shape: tuple[int, int]) -> float:
        rows, vectors = shape
        loads_per_fma = (rows + vectors) / (rows * vectors)
        covered = ceildiv(estimate(columns), vectors * machine.lanes) * vectors
        return covered * max(1.0, 1.25 * loads_per_fma) * (1 + 0.02 * machine.tiles.index(shape))

    rows, vectors = min(machine.tiles, key=time)
    width = vectors * machine.lanes
    return Tile(rows, min(width, columns) if isinstance(columns, int) else width)


def prefetch(routine: Routine, buffer: Tensor, address: Size, locality: int = 2) -> None:
    routine.add(Statement("prefetch", (buffer.stored(address), const(locality, dtypes.int32))))


def unrolled_loop(routine: Routine, count: Size, body: Callable[[Size, int], None], unroll: int = UNROLL) -> None:
    """Calls `body(first, steps)` for runs of steps that together cover range(count)."""
    if isinstance(count, int) and count <= 2 * unroll:
        body(0, count)
        return
    with routine.loop(count // unroll) as block:
        body(block * unroll, unroll)
    rest = count % unroll
    if not isinstance(rest, int):
        with routine.loop(rest) as step:
            body(count - rest + step, 1)
    elif rest:
        body(count - rest, rest)


def each_tile(
    routine: Routine, rows: Size, height: int, run: Callable[[Size, list[Size]], None], first: Size = 0, count: Size = None
) -> None:
    """Calls `run(turn, rows_of_the_tile)` for the tiles that cover range(rows), or for `count` of them from `first`.

    Where `rows` is fixed, heights differ by one so that no tile is mostly empty. Otherwise the last row is repeated.
    """
    tiles = ceildiv(rows, height)
    with routine.loop(tiles if count is None else count) as turn:
        tile = first + turn
        if not isinstance(rows, int):
            run(turn, [smaller(tile * height + row, rows - 1) for row in range(height)])
            return
        low, taller = divmod(rows, tiles)
        with routine.when(taller > 0 and tile < taller):
            if taller:
                run(turn, [tile * (low + 1) + row for row in range(low + 1)])
        with routine.otherwise():
            run(turn, [tile * low + taller + row for row in range(low)])


def _any_lane(math: Any, value: Any) -> Any:
    return math.combine_lanes("max", value, dtypes.bool_)


def any_lane(condition: Scalar) -> Scalar:
    return node("intrinsic", dtypes.bool_, (condition,), detail=_any_lane)


class Accumulators:
    """One vector for each row. They are private memory here, which LLVM keeps in registers."""

    def __init__(self, routine: Routine, lane: Size, starts: Sequence[Scalar], width: int) -> None:
        self.routine, self.lane = routine, lane
        self.cells = [Private([width], start.dtype) for start in starts]
        self.set(starts)

    def get(self) -> list[Scalar]:
        return [self.routine.read(cell, self.lane) for cell in self.cells]

    def set(self, values: Sequence[Scalar]) -> None:
        for cell, value in zip(self.cells, values, strict=True):
            self.routine.write(cell, [self.lane], value)

    def each(self, use: Callable[[Size, Scalar], None], unrolled: bool) -> None:
        """Calls `use(row, value)`: written out for each row, or in a loop over a copy in memory."""
        routine, values, width = self.routine, self.get(), self.cells[0].numel
        if unrolled:
            for row, value in enumerate(values):
                use(row, value)
            return
        copy = Private([len(values) * width], values[0].dtype)
        for row, value in enumerate(values):
            routine.write(copy, [row * width + self.lane], value)
        with routine.loop(len(values)) as row:
            use(row, routine.read(copy, row * width + self.lane))

    def add_products(
        self,
        count: Size,
        left: Callable[[int, Size], Scalar],
        right: Callable[[Size], Scalar],
        ahead: Callable[[Size, int], None] | None = None,
    ) -> None:
        """Adds `left(row, k) * right(k)` for k in range(count). `ahead(first, steps)` may prefetch."""
        routine = self.routine

        def run(first: Size, steps: int) -> None:
            if ahead:
                ahead(first, steps)
            totals = self.get()
            for step in range(steps):
                vector = routine.bind(right(first + step))
                totals = [routine.bind(fma(left(row, first + step), vector, t)) for row, t in enumerate(totals)]
            self.set(totals)

        unrolled_loop(routine, count, run)
