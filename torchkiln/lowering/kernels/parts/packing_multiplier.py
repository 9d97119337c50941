"""A product whose right operand changes between calls. Each worker packs a panel into its own cache, and uses it there.

A pass of its own would send the whole matrix through memory twice more. Here it is fetched while the tiles compute.
"""

from __future__ import annotations

from collections.abc import Sequence

from torchkiln.common.cpus import Cpu
from torchkiln.lowering.ir.index import Size, Var, ceildiv, estimate, fixed, larger, named, product, smaller
from torchkiln.lowering.ir.rewrite import Rewriter, loads_in, substitute
from torchkiln.lowering.ir.routine import Private, Routine
from torchkiln.lowering.ir.scalar import Scalar
from torchkiln.lowering.ir.tensor import tensor_of
from torchkiln.lowering.kernels.parts.multiplier import Multiplier, Place, Problem, extents
from torchkiln.lowering.kernels.parts.reductions import distance
from torchkiln.lowering.kernels.parts.tiles import LINE, Tile, prefetch, transposed

_BLOCK_TILES = 64  # Their partial sums and a panel together stay under 256 KiB.
_MOST_BLOCKS = 2  # each packs the whole matrix again
_FEWEST_TASKS = 8


def private_panel(right: Scalar, axes: Sequence[list[Var]], tile: Tile, cpu: Cpu) -> Private | None:
    """Room for a chunk of a panel, if this way is the faster one. `axes` are the batch, rows, column and depth."""
    batch, rows, (column,), depth = axes
    if len(depth) != 1 or not isinstance(column.extent, int) or column.extent < tile.width or tile.width % tile.lanes:
        return None
    blocks = ceildiv(estimate(product(extents(rows))), _BLOCK_TILES * tile.height)
    tasks = estimate(product(extents(batch))) * blocks * ceildiv(column.extent, tile.width)
    if blocks > _MOST_BLOCKS or tasks < _FEWEST_TASKS:
        return None
    count, chunk = depth[0].extent, min(cpu.cache, 1 << 20) * 9 // 64 // (tile.width * right.dtype.bytes)
    if isinstance(count, int):
        chunk = ceildiv(count, ceildiv(count, chunk))
    has_whole_squares = isinstance(count, int) and (count - 1) % chunk + 1 >= tile.lanes
    if distance(right, column) == 1 or (distance(right, depth[0]) == 1 and has_whole_squares):
        return Private([chunk * tile.width], right.dtype)
    return None


class PackingMultiplier(Multiplier):
    """`problem.panels` comes from `private_panel`, and is filled from `source`."""

    def __init__(self, problem: Problem, cpu: Cpu, source: Scalar) -> None:
        super().__init__(problem, cpu)
        self.source, self.is_along_depth = source, distance(source, problem.column) != 1
        self.chunk = fixed(problem.panels.numel) // problem.tile.width
        self.chunks = larger(ceildiv(self.depth, self.chunk), 1)

    def _read_in_streams(self) -> None:
        """The panel is in the cache."""

    def _start(self, at: Place, span: Size) -> Size:
        return 0

    def routine(self) -> Routine:
        """A position is a block of tiles by one panel."""
        problem, tile = self.problem, self.problem.tile
        blocks = ceildiv(self.tiles, _BLOCK_TILES)
        self.block_tiles = named(ceildiv(self.tiles, larger(blocks, 1)))
        routine = Routine([*extents(problem.batch), blocks, self.panels])
        *batch, block, panel = routine.position
        first = block * self.block_tiles
        self.partial = Private([_BLOCK_TILES * tile.height * tile.width], problem.output.element.dtype)
        with routine.loop(self.chunks) as chunk:
            self._pack(routine, Place(batch, panel, chunk, 0, 0))
            following = panel * self.chunks + chunk + 1
            self._next = routine.index(following // self.chunks), routine.index(following % self.chunks)

            def run(turn: Size, rows: list[Size]) -> None:
                self._tile(routine, Place(batch, panel, chunk, turn, turn), rows)

            self._each_tile(routine, run, first, smaller(self.block_tiles, self.tiles - first))
        return routine

    def _in_source(self, at: Place, k: Size, column: Size) -> dict[Var, Size]:
        problem, width = self.problem, self.problem.tile.width
        column += smaller(at.panel * width, problem.column.extent - width)
        batch = dict(zip(problem.batch, at.batch, strict=True))
        return {**batch, problem.depth[0]: at.chunk * self.chunk + k, problem.column: column}

    def _pack(self, routine: Routine, at: Place) -> None:
        panel, width, lanes = self.problem.panels, self.problem.tile.width, self.problem.tile.lanes
        count = smaller(self.chunk, self.depth - at.chunk * self.chunk)

        def element(k: Size, column: Size) -> Scalar:
            return substitute(self.source, self._in_source(at, k, column))

        if not self.is_along_depth:
            with routine.loop(count) as k, routine.lanes(lanes) as lane:
                for start in range(0, width, lanes):
                    routine.write(panel, [k * width + start + lane], element(k, start + lane))
            return
        with routine.loop(width // lanes) as vector, routine.loop(ceildiv(count, lanes)) as square:
            first, offset = routine.index(smaller(square * lanes, count - lanes)), vector * lanes
            with routine.lanes(lanes) as lane:
                columns = [routine.bind(element(first + lane, offset + number)) for number in range(lanes)]
                for number, values in enumerate(transposed(columns)):
                    routine.write(panel, [(first + number) * width + offset + lane], values)

    def _prefetch(self, routine: Routine, at: Place, span: Size, k: Size, steps: int) -> None:
        """The tiles of a block share the fetching of what will be packed next."""
        loads = loads_in([self.source])
        if any(loads_in(load.below) for load in loads) or not loads:  # reading such an address could be out of range
            return
        load = max(loads, key=lambda each: estimate(tensor_of(each).numel))
        width, tiles = self.problem.tile.width, max(estimate(self.block_tiles), 1)
        gap = 1 if self.is_along_depth else LINE // load.dtype.bytes
        runs = ceildiv(width, gap)  # of lines, which the depth steps through
        if runs >= tiles:
            share = ceildiv(runs, tiles)
            places = [(k, (at.turn * share + number) * gap) for number in range(share)] if share <= 2 * steps else []
        else:
            sharers = 1 << (tiles // runs).bit_length() - 1
            places = [((at.turn // runs * span + k) // sharers, at.turn % runs * gap)]
        for place in places:
            moved = Rewriter(self._in_source(Place(at.batch, *self._next, 0, 0), *place))
            prefetch(routine, tensor_of(load), moved.size(load.sizes[0]))
