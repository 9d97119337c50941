"""The loops of a matrix product: rows at any addresses times packed panels, blocked for the caches."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from torchkiln.common.cpus import Cpu
from torchkiln.lowering.ir.index import (
    Size,
    Var,
    ceildiv,
    clamp,
    estimate,
    fixed,
    flatten,
    larger,
    named,
    product,
    smaller,
    stride_of,
    unflatten,
)
from torchkiln.lowering.ir.rewrite import Rewriter, loads_in, replace_all, substitute
from torchkiln.lowering.ir.routine import Private, Routine
from torchkiln.lowering.ir.scalar import Scalar, const, fma
from torchkiln.lowering.ir.tensor import Tensor, tensor_of
from torchkiln.lowering.kernels.parts.axes import Nest
from torchkiln.lowering.kernels.parts.output import Output
from torchkiln.lowering.kernels.parts.reductions import IRREGULAR, distance
from torchkiln.lowering.kernels.parts.tiles import (
    FIRST_CACHE,
    LINE,
    UNROLL,
    Accumulators,
    Ahead,
    Left,
    Right,
    Tile,
    each_tile,
    prefetch,
    prefetch_share,
)
from torchkiln.lowering.targets.registers import free_vector_registers, hidden

# A step is one multiply-add for each of a tile's accumulators.
_TASK = 384  # steps in one position of the routine: fewer share out more evenly, more hide its divisions
_FINDING_ROWS = 16  # what it costs, in steps, to find rows across an image's lines; against that, rows done twice
_SHORT_DEPTH = 32  # steps that are written out: it saves short inner loops, and costs code
_MOST_STREAMS = 8  # a core reads several streams up to 1.7 times as fast as one, and gains nothing from more
_SHORTEST_STREAM = 8 << 10  # bytes; a shorter one ends before the hardware has noticed it
_SETS_SPAN = 4 << 10  # bytes; addresses this far apart share a set of the first cache


def extents(axes: Sequence[Var]) -> list[Size]:
    return [axis.extent for axis in axes]


@dataclass
class Problem:
    """out[batch, rows, column] = the sum over depth of left[batch, rows, depth] * panels[batch, panel, depth, lane]."""

    batch: list[Var]
    rows: list[Var]
    column: Var
    depth: list[Var]
    left: Scalar
    panels: Tensor
    tile: Tile
    output: Output
    parts: int = 1  # if more, the last batch axis counts parts of the panels' depth


class Place(NamedTuple):
    batch: Sequence[Size]
    panel: Size
    chunk: Size
    slot: Size  # the tile's number in its task
    turn: Size  # and in its block


class Multiplier:
    """Builds the routine for a Problem. Other arithmetic overrides `right`, and `multiply_add` or `add_products`."""

    def __init__(self, problem: Problem, cpu: Cpu) -> None:
        self.problem, self.cpu = problem, cpu
        self.rows, self.depth = product(extents(problem.rows)), product(extents(problem.depth))
        self.panels = ceildiv(problem.column.extent, problem.tile.width)
        self.line = self._line()
        self.tiles = ceildiv(self.rows, problem.tile.height)
        if self.line:
            self.tiles = self.rows // self.line * ceildiv(self.line, problem.tile.height)
        self.streams = 1
        self.chunk_unit = 1  # steps of the innermost axis that no chunk may part
        if estimate(self.tiles) == 1 and isinstance(self.depth, int) and problem.depth:
            self._read_in_streams()

    def _read_in_streams(self) -> None:
        """A single tile waits for memory, so it takes turns on several parts of its panel."""
        problem = self.problem
        panel_bytes = estimate(problem.panels.numel) * problem.panels.dtype.bytes // max(estimate(self.panels), 1)
        most = min(panel_bytes // max(estimate(product(extents(problem.batch))), 1) // _SHORTEST_STREAM, _MOST_STREAMS)
        if most > 1 and len(problem.depth) == 1 and self.depth % UNROLL == 0:
            run, step = Var(self.depth // UNROLL), Var(UNROLL)
            left = substitute(problem.left, {problem.depth[0]: run.index * UNROLL + step.index})
            self.problem = problem = replace(problem, depth=[run, step], left=left)
        if most > 1 and len(problem.depth) > 1:
            self.streams = max(count for count in range(1, most + 1) if problem.depth[0].extent % count == 0)

    def _line(self) -> int:
        """The length of an image's lines, if tiles should not cross them; else 0.

        Within a line, rows lie at fixed distances, which saves a division and a register for each.
        """
        problem, height = self.problem, self.problem.tile.height
        if len(problem.rows) < 2 or len(Nest(problem.rows, [problem.left]).merge().axes) < 2:
            return 0
        length = problem.rows[-1].extent
        if not isinstance(length, int) or length < height:
            return 0
        waste = ceildiv(length, height) * height / length - 1
        return length if waste * estimate(self.depth) < _FINDING_ROWS else 0

    def _each_tile(self, routine: Routine, run: Callable[[Size, list[Size]], None], first: Size, count: Size) -> None:
        height = self.problem.tile.height
        if not self.line:
            each_tile(routine, self.rows, height, run, first, count)
            return
        line, start, per_line = Var(self.rows // self.line), Var(self.line - height + 1), ceildiv(self.line, height)
        with routine.loop(count) as turn:
            routine.let(line, (first + turn) // per_line)
            routine.let(start, smaller((first + turn) % per_line * height, self.line - height))
            run(turn, [line.index * self.line + start.index + row for row in range(height)])

    @property
    def multiply_adds(self) -> Size:
        return product(extents(self.problem.batch)) * self.rows * self.problem.column.extent * self.depth

    def right(self, address: Size) -> Scalar:
        return self.problem.panels.stored(address).to(self.problem.output.element.dtype)

    def multiply_add(self, left: Scalar, right: Scalar, total: Scalar) -> Scalar:
        return fma(left, right, total)

    def accumulators(self, routine: Routine, lane: Size, rows: int) -> Accumulators:
        zero = const(0, self.problem.output.element.dtype)
        return Accumulators(routine, lane, self.problem.tile, rows, lambda *_: zero)

    def add_products(self, totals: Accumulators, count: Size, left: Left, right: Right, ahead: Ahead) -> None:
        totals.add_products(count, left, right, ahead, self.multiply_add)

    def _block_tiles(self) -> int:
        """How many tiles of rows stay in a cache while the panels pass by."""
        problem, cache = self.problem, self.cpu.cache
        depth, tiles = estimate(self.depth), max(estimate(self.tiles), 1)
        read = sum(estimate(tensor_of(load).numel) for load in loads_in([problem.left]))
        rows = max(estimate(self.rows * product(extents(problem.batch))), 1)
        tile_bytes = 4 * problem.tile.height * max(min(depth, read // rows), 1)
        weights = depth * estimate(problem.column.extent) * problem.panels.dtype.bytes
        if weights <= cache // 8:
            most = clamp(FIRST_CACHE // (tile_bytes + 4 * problem.tile.height * estimate(problem.column.extent)), 2, 16)
        else:
            most = clamp(cache // 2 // tile_bytes, 24 if weights > cache else 4, 48)
        if self.chunks != 1:  # a task is then a whole block
            most = clamp(tiles * estimate(self.panels) // 24, 6, min(most, 24))
        return ceildiv(tiles, ceildiv(tiles, most)) if isinstance(self.tiles, int) else most

    def routine(self) -> Routine:
        """A position is a few tiles of one panel. Where the depth is long, it passes over them a chunk at a time."""
        problem, tile = self.problem, self.problem.tile
        slowest, *faster = problem.depth or [Var(1)]
        step_bytes = estimate(product(extents(faster))) * tile.width * problem.panels.dtype.bytes
        is_long = estimate(slowest.extent) * step_bytes > self.cpu.cache // 4 and estimate(self.tiles) > 1
        self.chunk = slowest.extent
        if is_long:
            self.chunk = max(self.cpu.cache // 8 // step_bytes, 1)
            if isinstance(slowest.extent, int):
                self.chunk = next(
                    n for n in range(self.chunk, 0, -1) if slowest.extent % n == 0 or n <= self.chunk // 2 + 1
                )
            self.chunk = self.chunk if faster else ceildiv(self.chunk, self.chunk_unit) * self.chunk_unit
        self.chunks = larger(ceildiv(slowest.extent, self.chunk), 1) if is_long else 1
        most = self._block_tiles()
        blocks = ceildiv(self.tiles, most)
        self.block_tiles = most if isinstance(self.tiles, int) else named(ceildiv(self.tiles, larger(blocks, 1)))
        group = most if self.chunks != 1 else clamp(_TASK // max(estimate(self.depth), 1), 1, most)
        group = ceildiv(most, ceildiv(most, group))
        # The groups of a convolution share their rows' cache lines, so they go inside.
        inside = len(problem.batch) == problem.parts == 1 and any(
            distance(problem.left, problem.batch[0]) < distance(problem.left, axis) for axis in problem.rows[-1:]
        )
        outer = [blocks, *extents(problem.batch)] if inside else [*extents(problem.batch), blocks]
        routine = Routine([*outer, self.panels, ceildiv(self.block_tiles, group)])
        *batch, panel, part = routine.position
        block = batch.pop(0 if inside else -1)
        first = block * self.block_tiles + part * group
        count = smaller(smaller(group, self.block_tiles - part * group), self.tiles - first)
        self.partial = Private([group * tile.height * tile.width], problem.output.element.dtype)
        with routine.loop(self.chunks) as chunk:

            def run(turn: Size, rows: list[Size]) -> None:
                self._tile(routine, Place(batch, panel, chunk, turn, part * group + turn), rows)

            self._each_tile(routine, run, first, count)
        return routine

    def run_panel(self, routine: Routine, panel: Size, first: Size, count: Size) -> None:
        """Computes `count` rows from `first`, whole lines of an image, for one panel inside another kernel."""
        self.chunk, self.chunks = (self.problem.depth or [Var(1)])[0].extent, 1
        self.block_tiles, height = self.tiles, min(self.problem.tile.height, fixed(self.problem.rows[-1].extent))

        def run(turn: Size, rows: list[Size]) -> None:
            self._tile(routine, Place([], panel, 0, 0, turn), rows)

        if self.line:
            self._each_tile(routine, run, *(size // self.line * ceildiv(self.line, height) for size in (first, count)))
            return
        first, count = routine.index(first), routine.index(count)
        with routine.loop(ceildiv(count, height)) as turn:
            start = routine.index(first + smaller(turn * height, count - height))
            run(turn, [start + row for row in range(height)])

    def _position(self, at: Place, row: Size) -> dict[Var, Size]:
        indices = [*at.batch, *unflatten(row, extents(self.problem.rows))]
        return dict(zip([*self.problem.batch, *self.problem.rows], indices, strict=True))

    def _tile(self, routine: Routine, at: Place, rows: list[Size]) -> None:
        problem, tile = self.problem, self.problem.tile

        def partial(row: Size, column: Size) -> Size:
            return (at.slot * tile.height + row) * tile.width + column

        lines = itertools.product(rows, range(0, tile.width, LINE // problem.output.place.dtype.bytes))
        places = [{**self._position(at, row), problem.column: at.panel * tile.width + offset} for row, offset in lines]
        problem.output.prefetch(routine, places, problem.column)
        free_vector_registers(routine, self.cpu)
        with routine.lanes(tile.lanes) as lane:
            totals = self.accumulators(routine, lane, len(rows))
            if self.chunks == 1:
                self._multiply(routine, totals, at, rows)
                self._write(routine, totals, at, rows)
                return
            with routine.when(at.chunk > 0):
                totals.set([routine.read(self.partial, partial(*place)) for place in totals.places])
            self._multiply(routine, totals, at, rows)
            with routine.when(at.chunk < self.chunks - 1):
                totals.each(lambda row, column, total: routine.write(self.partial, [partial(row, column)], total))
            with routine.otherwise():
                self._write(routine, totals, at, rows)

    def _start(self, at: Place, span: Size) -> Size:
        """The step of all panels at which a chunk of `span` steps begins."""
        place, sizes = list(at.batch), extents(self.problem.batch)
        before_panel = len(place) - (self.problem.parts > 1)
        place.insert(before_panel, at.panel)
        sizes.insert(before_panel, self.panels)
        return flatten(place, sizes) * self.depth + at.chunk * span

    def _rows_overlap(self) -> bool:
        """Whether neighbouring rows read the same values a few steps apart, as windows on a few channels do."""
        problem = self.problem
        if len(loads_in([problem.left])) != 1 or not problem.rows or not problem.depth:
            return False
        gap, step = (distance(problem.left, axes[-1]) for axes in (problem.rows, problem.depth))
        return 0 < gap < step * min(estimate(problem.depth[-1].extent), 2 * UNROLL) < IRREGULAR

    def _from_hidden_start(self, routine: Routine, left: Scalar) -> Scalar:
        """LLVM would load a value that two rows share once, and keep it in a register that a sum needs."""
        (load,) = loads_in([left])
        start = Rewriter(dict.fromkeys(self.problem.depth, 0)).size(load.sizes[0])
        return replace_all(left, {load: tensor_of(load).stored(load.sizes[0] - start + hidden(routine, start))})

    def _multiply(self, routine: Routine, totals: Accumulators, at: Place, rows: list[Size]) -> None:
        problem, width = self.problem, self.problem.tile.width
        axes = problem.depth or [Var(1)]
        counts = [smaller(self.chunk, axes[0].extent - at.chunk * self.chunk), *extents(axes[1:])]
        span = self.chunk * product(counts[1:])
        start = self._start(at, span)
        lefts = [substitute(problem.left, self._position(at, row)) for row in rows]
        if self._rows_overlap():
            lefts = [self._from_hidden_start(routine, left) for left in lefts]

        def innermost(slow: Sequence[Size]) -> None:
            done = flatten([*slow, 0], extents(axes))

            def left(row: int, k: Size) -> Scalar:
                first, *rest = *slow, k
                return substitute(lefts[row], dict(zip(axes, [at.chunk * self.chunk + first, *rest], strict=True)))

            def ahead(k: Size, steps: int) -> None:
                self._prefetch(routine, at, span, done + k, steps)
                self._prefetch_rows(routine, lefts[0], len(rows), at.chunk * self.chunk, k, steps)

            def right(k: Size, column: Size) -> Scalar:
                return self.right((start + done + k) * width + column)

            self.add_products(totals, counts[-1], left, right, ahead)

        def nest(slow: list[Size]) -> None:
            rest = counts[len(slow) :]
            if len(rest) == 1:
                innermost(slow)
            elif not slow and self.streams > 1:
                with routine.loop(rest[0] // self.streams) as index, routine.loop(self.streams) as stream:
                    nest([stream * (rest[0] // self.streams) + index])
            elif isinstance(steps := product(rest), int) and steps <= _SHORT_DEPTH:
                for index in range(fixed(rest[0])):
                    nest([*slow, index])
            else:
                with routine.loop(rest[0]) as index:
                    nest([*slow, index])

        nest([])

    def _write(self, routine: Routine, totals: Accumulators, at: Place, rows: list[Size]) -> None:
        problem, tile, columns = self.problem, self.problem.tile, self.problem.column.extent
        first, is_whole = at.panel * tile.width, isinstance(columns, int) and columns >= tile.width

        def write(number: Size, offset: Size, total: Scalar) -> None:
            row = rows[number] if isinstance(number, int) else smaller(rows[0] + number, rows[-1])

            def put(column: Size, value: Scalar) -> None:
                problem.output.write(routine, {**self._position(at, row), problem.column: column}, value)

            if is_whole:
                put(smaller(first, columns - tile.width) + offset, total)
                return
            spilled, start = Private([tile.lanes], total.dtype), first + offset - totals.lane
            if isinstance(columns, int):  # fewer than one vector's worth, as two halves that overlap
                routine.write(spilled, [totals.lane], total)
                for half in (0, columns - tile.lanes // 2):
                    with routine.lanes(tile.lanes // 2) as lane:
                        put(half + lane, routine.read(spilled, half + lane))
                return
            with routine.when(start + tile.lanes <= columns):
                put(first + offset, total)
            with routine.otherwise():
                routine.write(spilled, [totals.lane], total)
                with routine.loop(columns - start) as one:
                    put(start + one, routine.read(spilled, one))

        totals.finish(write, unrolled=problem.output.is_light and is_whole)

    def _prefetch_rows(self, routine: Routine, left: Scalar, height: int, first: Size, k: Size, steps: int) -> None:
        """Where rows follow one another in memory, a tile fetches the next tile's, from step `first` on."""
        problem, loads, rows = self.problem, loads_in([left]), self.problem.rows
        if len(loads) != 1 or not rows or len(problem.depth) != 1:
            return
        load, general = loads[0], loads_in([problem.left])[0].sizes[0]
        step, line = stride_of(general, problem.depth[0]), LINE // load.dtype.bytes
        if isinstance(step, int) and step > 0 and stride_of(general, rows[-1]) == step * self.depth:
            ahead = Rewriter({problem.depth[0]: first}).size(load.sizes[0]) + self.depth * height * step
            count = ceildiv(steps * height * step, line)
            # Rows that share a set of the first cache are fetched out of step, or they would evict this tile's.
            do_collide = isinstance(self.chunk, int) and self.depth * step * load.dtype.bytes % _SETS_SPAN == 0
            column = (k + self.chunk // 2) % self.chunk if do_collide else k
            for number in range(count):
                in_turns = ((k // steps * count + number) % height * self.depth + column) * step
                offset = k * height * step + number * line if self.chunks == 1 else in_turns
                prefetch(routine, tensor_of(load), ahead + offset, 3 if self.chunks == 1 else 2)

    def _prefetch(self, routine: Routine, at: Place, span: Size, k: Size, steps: int) -> None:
        """Each tile of a block fetches its share of the next `span` steps, so that memory is read at an even pace."""
        panels, width = self.problem.panels, self.problem.tile.width
        tiles = min(estimate(self.block_tiles), estimate(self.tiles))
        # A single tile reads plain streams, which the hardware fetches faster when left alone.
        if tiles > 1 and estimate(panels.numel) * panels.dtype.bytes > FIRST_CACHE:
            # The next task takes the same part of the next panel.
            skipped = (at.chunk + 1) // self.chunks * (self.problem.parts - 1) * self.depth
            following = (self._start(at, span) + span + skipped) * width
            prefetch_share(routine, panels, following, at.turn * span + k, steps, span * tiles, ceildiv(width, tiles))
