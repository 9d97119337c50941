"""The register tile that every product runs on: some rows by some vectors of accumulators."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torchkiln.common.cpus import Cpu
from torchkiln.lowering.emit.arithmetic import Arithmetic, Value
from torchkiln.lowering.ir import dtypes
from torchkiln.lowering.ir.index import Size, ceildiv, estimate, fixed, smaller
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.routine import Private, Routine
from torchkiln.lowering.ir.scalar import Scalar, const, fma, node
from torchkiln.lowering.ir.tensor import Tensor
from torchkiln.lowering.kernels.parts.packing import panel_starts

UNROLL = 4
LINE = 64  # bytes
FIRST_CACHE = 24 << 10  # bytes that a kernel may count on

Left = Callable[[int, Size], Scalar]  # of a tile's row, and a step of the sum
Right = Callable[[Size, Size], Scalar]  # of a step, and a column
Ahead = Callable[[Size, int], None]  # may prefetch, given the first of some steps and their number


@dataclass(frozen=True)
class Tile:
    height: int
    width: int
    lanes: int

    @property
    def offsets(self) -> list[int]:
        """Where each vector of a row starts. The last may overlap the one before."""
        return panel_starts(self.width, self.lanes)


def choose_tile(cpu: Cpu, columns: Size, widest: int = 64) -> Tile:
    """The tile that wastes least on `columns`. It ignores the rows, so that all users of a weight pack it alike."""

    def time(shape: tuple[int, int]) -> float:
        rows, vectors = shape
        place, covered = cpu.tiles.index(shape), ceildiv(estimate(columns), vectors * cpu.lanes) * vectors
        if len(cpu.costs.tiles) == len(cpu.tiles):
            return covered * cpu.costs.tiles[place]
        loads_per_fma = (rows + vectors) / (rows * vectors)
        return covered * max(1.0, 1.25 * loads_per_fma) * (1 + 0.02 * place)

    rows, vectors = min((shape for shape in cpu.tiles if shape[1] * cpu.lanes <= widest), key=time)
    width = min(vectors * cpu.lanes, columns) if isinstance(columns, int) else vectors * cpu.lanes
    return Tile(rows, width, min(cpu.lanes, 1 << (width.bit_length() - 1)))


def prefetch(routine: Routine, buffer: Tensor, address: Size, locality: int = 2, to_write: bool = False) -> None:
    routine.prefetch(buffer.stored(address), locality, to_write)


def prefetch_share(
    routine: Routine, buffer: Tensor, start: Size, step: Size, steps: int, total: Size, pace: int
) -> None:
    """Of `total` steps that each fetch `pace` elements from `start` on, does `steps`. Several streams come faster."""
    streams = ceildiv(steps * pace * buffer.dtype.bytes, LINE)
    for stream in range(streams):
        prefetch(routine, buffer, start + (stream * total + step) * ceildiv(pace, streams))


def unrolled_loop(routine: Routine, count: Size, body: Callable[[Size, int], None], unroll: int = UNROLL) -> None:
    """Calls `body(first, steps)` for runs of steps that together cover range(count)."""
    if isinstance(count, int) and count < 2 * unroll:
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
    routine: Routine,
    rows: Size,
    height: int,
    run: Callable[[Size, list[Size]], None],
    first: Size = 0,
    count: Size | None = None,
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
        low, taller = divmod(rows, fixed(tiles))
        if taller and tiles * (low + 1) < 1.012 * rows:  # an overlap costs less than a second copy of the code
            run(turn, [smaller(tile * (low + 1), rows - low - 1) + row for row in range(low + 1)])
            return
        with routine.when(taller > 0 and tile < taller):
            if taller:
                run(turn, [tile * (low + 1) + row for row in range(low + 1)])
        with routine.otherwise():
            run(turn, [tile * low + taller + row for row in range(low)])


@dataclass(frozen=True)
class _AcrossLanes:
    combiner: Opcode
    dtype: dtypes.DType

    def __call__(self, math: Arithmetic, value: Value) -> Value:
        return math.combine_lanes(self.combiner, value, self.dtype)


def across_lanes(combiner: Opcode, value: Scalar) -> Scalar:
    """A vector's lanes combined to one value."""
    return node(Opcode.INTRINSIC, value.dtype, (value,), detail=_AcrossLanes(combiner, value.dtype))


@dataclass(frozen=True)
class _Interleaved:
    """Takes `piece` lanes from two vectors in turn, out of one `half` of each `span` of lanes."""

    half: int
    piece: int
    span: int

    def __call__(self, math: Arithmetic, first: Value, second: Value) -> Value:
        starts = range(self.half * self.span // 2, (self.half + 1) * self.span // 2, self.piece)
        places = itertools.product(range(0, first.lanes, self.span), starts, (0, first.lanes), range(self.piece))
        return math.shuffle(first, second, [*map(sum, places)])


def transposed_pieces(vectors: Sequence[Scalar], piece: int) -> Sequence[Scalar]:
    """Transposes each square of as many pieces, of `piece` lanes, as there are vectors."""
    halves = [_Interleaved(half, piece, piece * len(vectors)) for half in (0, 1)]
    for _ in range(len(vectors).bit_length() - 1):
        pairs = zip(vectors, vectors[len(vectors) // 2 :])
        vectors = [node(Opcode.INTRINSIC, a.dtype, (a, b), detail=half) for a, b in pairs for half in halves]
    return vectors


def transposed(vectors: Sequence[Scalar]) -> Sequence[Scalar]:
    """A square of as many vectors as each has lanes, which is a power of two.

    Shuffles within 128 bits are the cheapest, so small squares are turned first, and then change places.
    """
    side = min(16 // vectors[0].dtype.bytes, len(vectors))
    small = [transposed_pieces(vectors[start : start + side], 1) for start in range(0, len(vectors), side)]
    columns = [transposed_pieces(rows, side) for rows in zip(*small, strict=True)]
    return [vector for rows in zip(*columns, strict=True) for vector in rows]


class Accumulators:
    """A tile's running sums, inside `routine.lanes(tile.lanes) as lane`. LLVM keeps these cells in registers."""

    def __init__(
        self, routine: Routine, lane: Size, tile: Tile, rows: int, start: Callable[[int, Size], Scalar] | None = None
    ) -> None:
        self.routine, self.lane, self.tile, self.rows = routine, lane, tile, rows
        self.places = [(row, offset + lane) for row in range(rows) for offset in tile.offsets]
        starts = [start(*place) if start else const(0, dtypes.float32) for place in self.places]
        self.cells = [Private([tile.lanes], value.dtype) for value in starts]
        self.set(starts)

    def get(self) -> list[Scalar]:
        return [self.routine.read(cell, self.lane) for cell in self.cells]

    def set(self, values: Sequence[Scalar]) -> None:
        for cell, value in zip(self.cells, values, strict=True):
            self.routine.write(cell, [self.lane], value)

    def each(self, use: Callable[[int, Size, Scalar], None]) -> None:
        """Calls `use(row, column, value)` for each vector."""
        for place, value in zip(self.places, self.get(), strict=True):
            use(*place, value)

    def finish(self, use: Callable[[Size, Size, Scalar], None], unrolled: bool) -> None:
        """As `each`, but unless `unrolled`, in a loop over a copy in memory, which writes a long `use` once."""
        if unrolled:
            return self.each(use)
        routine, values, width = self.routine, self.get(), self.tile.width
        copy = Private([self.rows * width], values[0].dtype)
        for (row, column), value in zip(self.places, values, strict=True):
            routine.write(copy, [row * width + column], value)
        with routine.loop(self.rows) as number:
            for column in (offset + self.lane for offset in self.tile.offsets):
                use(number, column, routine.read(copy, number * width + column))

    def add_products(
        self,
        count: Size,
        left: Left,
        right: Right,
        ahead: Ahead | None = None,
        multiply_add: Callable[[Scalar, Scalar, Scalar], Scalar] = fma,
        unroll: int | None = None,
    ) -> None:
        """Adds `left(row, k) * right(k, column)` for k in range(count)."""
        routine, columns = self.routine, [offset + self.lane for offset in self.tile.offsets]

        def run(first: Size, steps: int) -> None:
            if ahead:
                ahead(first, steps)
            totals = self.get()
            for k in (first + step for step in range(steps)):
                vectors = [routine.bind(right(k, column)) for column in columns]
                for row in range(self.rows):
                    factor = left(row, k)
                    for cell, vector in enumerate(vectors, row * len(vectors)):
                        totals[cell] = routine.bind(multiply_add(factor, vector, totals[cell]))
            self.set(totals)

        unrolled_loop(routine, count, run, unroll or (UNROLL if len(self.cells) <= 16 else UNROLL // 2))
