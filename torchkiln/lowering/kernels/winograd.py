"""Convolutions of stride 1 with up to four times fewer multiplications.

Tiles of the image are transformed, multiplied with the transformed filters by one small matrix product for each
position in a tile, and transformed back. The transforms would spread a NaN, an infinity or the rounding error of a
huge value over its whole tile, so the outputs that may be affected are computed again directly.

A larger or 3-d filter is cut into slices of 3x3 taps, which count as more channels. Under a dilation, tiles interleave.
"""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any

from torchkiln.common.cpus import Costs, Cpu
from torchkiln.lowering.ir.dtypes import float32, float64
from torchkiln.lowering.ir.index import Size, ceildiv, estimate, product, smaller, unflatten
from torchkiln.lowering.ir.known import is_frozen
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.products import Contraction
from torchkiln.lowering.ir.repeats import built_once
from torchkiln.lowering.ir.rewrite import loads_in
from torchkiln.lowering.ir.routine import Private, Routine
from torchkiln.lowering.ir.scalar import Scalar, fma, guard, loop_variables, reduce
from torchkiln.lowering.ir.steps import Buffer
from torchkiln.lowering.ir.tensor import Node, Tensor, tensor_of
from torchkiln.lowering.kernels.bases.planar import Planar, window_of
from torchkiln.lowering.kernels.interface import KernelContext
from torchkiln.lowering.kernels.parts.arrangement import kind_of
from torchkiln.lowering.kernels.parts.output import Output
from torchkiln.lowering.kernels.parts.tiles import (
    LINE,
    Accumulators,
    across_lanes,
    choose_tile,
    each_tile,
    prefetch,
    prefetch_share,
)
from torchkiln.lowering.kernels.parts.winograd_transforms import BY_FOUR, BY_TWO, NONE, Transform

_SCRATCH = 224 << 10  # bytes of a worker's own memory
_LEAST_BLOCK, _MOST_BLOCK = 12, 60  # tiles
_LARGE = 64.0**2  # a tile's energy, the sum of its products' squares; below it, rounding errors stay under 1e-4
_DWARFED = 512.0**2  # a pixel whose own energy is this much smaller could lose more than three digits
_AHEAD = 64  # values
_MOST_SLICED = 16 << 20  # transformed values; each slice of a filter needs the whole image transformed again
_FUSED_BLOCKS = 12  # with this many blocks, each workgroup transforms its own input


class Winograd(Planar):
    keeps_exact_zeros = False
    transforms: tuple[Transform, Transform]
    costs: Costs

    @classmethod
    def match(cls, node: Node, cpu: Cpu) -> Winograd | None:
        window = window_of(node, most_axes=3)
        if not window or window.groups != 1 or {*window.stride[-2:]} != {1}:
            return None
        assert isinstance(node, Contraction)
        made = cls(node, window)
        made.costs = cpu.costs
        if min(made.outputs, made.channels) < 16:
            return None
        choices = itertools.product(*((BY_FOUR, BY_TWO) if taps >= 3 else (NONE,) for taps in made.taps))
        made.transforms = min(choices, key=made._time)  # type: ignore[assignment,arg-type]
        weights = made.channels * made.outputs * made.frame_taps * made.taps[0] * made.taps[1]
        direct = weights * max(estimate(made.batch * made.pixels[0] * made.pixels[1]), 4 * cpu.costs.byte_of_weights)
        # Slices lengthen the transformed tiles, which then fall out of the caches that the cost model counts on.
        margin = 0.9 if math.prod(made._slices(made.transforms)) == 1 else 0.6
        return made if made._time(made.transforms) < margin * direct else None

    def __str__(self) -> str:
        return f"Winograd {' by '.join(f'F({each.outputs},3)' for each in self.transforms if each.points)}"

    def _grid(self, transforms: tuple[Transform, Transform]) -> list[Size]:
        axes = zip(self.pixels, transforms, self.dilation, strict=True)
        return [self.batch, *(ceildiv(size, t.outputs * gap) * gap if t.points else size for size, t, gap in axes)]

    def _slices(self, transforms: tuple[Transform, Transform]) -> list[int]:
        return [self.frame_taps, *(ceildiv(taps, t.taps) for taps, t in zip(self.taps, transforms, strict=True))]

    def _time(self, transforms: tuple[Transform, Transform]) -> float:
        batch, rows, columns = map(estimate, self._grid(transforms))
        tiles, positions = batch * rows * columns, transforms[0].size * transforms[1].size
        depth = self.channels * math.prod(self._slices(transforms))
        if depth > self.channels and tiles * positions * depth > _MOST_SLICED:
            return math.inf
        multiplying, reading = tiles, 4 * self.costs.byte_of_weights
        each_weight = max(multiplying, reading) + 0.25 * min(multiplying, reading)
        transforming = tiles * (depth + self.outputs) * self.costs.transformed_value
        if not is_frozen(self.reads_once[0]):
            each_weight += 2 * reading  # they are transformed and written on each call
        return positions * (depth * self.outputs * each_weight + transforming)

    def _choose_block(self, tiles: Size) -> tuple[int, bool]:
        """How many tiles share a pass over the filters, and whether their workgroup transforms its own input."""
        height, product_bytes = self.tile.height, 4 * self.positions * self.tile.width
        own = _SCRATCH // (4 * self.positions * self.pitch + product_bytes) // height * height
        least = ceildiv(_LEAST_BLOCK, height) * height
        if own >= least and estimate(tiles) >= _FUSED_BLOCKS * least:
            return (least if estimate(tiles) < 32 * own else min(own, 2 * least)), True
        most = min(_SCRATCH // product_bytes, _MOST_BLOCK) // height * height
        even = ceildiv(max(estimate(tiles), 1), ceildiv(max(estimate(tiles), 1), most))
        exact = isinstance(tiles, int) and tiles % even == 0
        return (even if exact else max(ceildiv(even, height) * height, least)), False

    def build(self, context: KernelContext, output: Output) -> None:
        self.prepare(context)
        self.context, self.lanes = context, context.cpu.lanes
        self.tile, self.grid = choose_tile(context.cpu, self.outputs, widest=32), self._grid(self.transforms)
        self.positions = self.transforms[0].size * self.transforms[1].size
        self.slices = self._slices(self.transforms)
        self.depth = self.channels * math.prod(self.slices)
        self.pitch = ceildiv(self.depth, 16) * 16 + (self.depth % 256 == 0) * 16  # spreads rows over cache sets
        tiles, panels = product(self.grid), ceildiv(self.outputs, self.tile.width)
        self.weights = self._weights(panels)
        self.block, fused = self._choose_block(tiles)
        # Transformed inputs lie as [block, position, tile, channel], with an odd number of lines to a position.
        self.plane = (self.block * self.pitch // 16 | 1) * 16
        transformed = None if fused else self._transformed_image(tiles)
        ingredients = self.outline(), self.weights, transformed, output
        routine = built_once(lambda: self._loops(transformed, output), *ingredients)
        flops = 2 * tiles * self.positions * self.depth * self.outputs
        context.dispatch(routine, [output.buffer], f"{kind_of(self.product)} winograd", flops)

    def outline(self) -> tuple[Any, ...]:
        axes, position = loop_variables(self.window.filters.shape)
        weight = self.context.addressed(self.window.filters.at(*position))
        return *super().outline(), axes, weight, [each.outputs for each in self.transforms]

    def _loops(self, transformed: Buffer | None, output: Output) -> Routine:
        """Without a `transformed` image, each block transforms its own tiles."""
        tiles, panels, fused = product(self.grid), ceildiv(self.outputs, self.tile.width), transformed is None
        blocks, per_block = ceildiv(tiles, self.block), self.positions * self.plane
        inputs = transformed or Private([per_block], float32)
        routine = Routine([blocks] if fused else [blocks, panels])
        first = routine.position[0] * self.block
        count = smaller(self.block, tiles - first)
        if fused:
            with routine.loop(count) as tile:
                self._transform_input(routine, first + tile, inputs, tile * self.pitch)
        products = Private([self.block * self.positions * self.tile.width], float32)
        with routine.loop(panels if fused else 1) as turn:
            panel = turn if fused else routine.position[1]
            self._multiply(routine, inputs, 0 if fused else routine.position[0] * per_block, count, panel, products)
            with routine.loop(count) as tile:
                self._transform_output(routine, first + tile, panel, products, tile, output)
        return routine

    def _weights(self, panels: int) -> Buffer:
        buffer = Buffer([panels, *(each.size for each in self.transforms), self.depth, self.tile.width], float32)
        ingredients = self.outline(), buffer, is_frozen(self.reads_once[0])
        routine = built_once(lambda: self._transform_filters(buffer), *ingredients)
        self.context.dispatch(routine, [buffer], "winograd filters")
        return buffer

    def _transform_filters(self, buffer: Buffer) -> Routine:
        (down, across), width = self.transforms, self.tile.width
        # Frozen filters are transformed once, at load, where precision is worth more than time.
        wide = float64 if is_frozen(self.reads_once[0]) else float32
        routine = Routine(buffer.dims[:1])
        (panel,) = routine.position
        with routine.loop(self.depth) as k, routine.lanes(width) as lane:
            column, channel = smaller(panel * width, self.outputs - width) + lane, routine.index(k % self.channels)
            frame_tap, top, left = self._first_taps(routine, k // self.channels)

            def tap(i: Size, j: Size) -> Scalar:
                exists = (self.taps[0] % down.taps == 0 or i < self.taps[0]) & (
                    self.taps[1] % across.taps == 0 or j < self.taps[1]
                )
                return guard(exists, self.context.addressed(self.weight(column, channel, i, j, frame_tap)), 0.0)

            rows = [
                across.of_filter([tap(top + i, left + j).to(wide) for j in range(across.taps)])
                for i in range(down.taps)
            ]
            for j, taps in enumerate(zip(*rows, strict=True)):
                for i, value in enumerate(down.of_filter(taps)):
                    place = (panel * down.size + i) * across.size + j
                    routine.write(buffer, [(place * self.depth + k) * width + lane], value)
        return routine

    def _corner(self, routine: Routine, tile: Size) -> list[Size]:
        """A tile's batch, first output row and first output column."""
        batch, row, column = map(routine.index, unflatten(tile, self.grid))
        axes = zip((row, column), self.transforms, self.dilation, strict=True)
        return [batch, *(routine.index(n // gap * gap * t.outputs + n % gap) for n, t, gap in axes)]

    def _first_taps(self, routine: Routine, part: Size) -> list[Size]:
        """Where a slice begins in the filter: in frames, rows and columns."""
        frame, row, column = map(routine.index, unflatten(part, self.slices))
        return [frame, row * self.transforms[0].taps, column * self.transforms[1].taps]

    def _source(self, axis: int, pixel: Size, tap: Size) -> Size:
        return pixel + tap * self.dilation[axis] - self.padding[axis]

    def _transformed_image(self, tiles: Size) -> Buffer:
        buffer = Buffer([ceildiv(tiles, self.block), self.positions, self.plane], float32)

        def loops() -> Routine:
            (tile,) = (routine := Routine([tiles])).position
            start = routine.index(tile // self.block * self.positions * self.plane + tile % self.block * self.pitch)
            self._transform_input(routine, tile, buffer, start)
            return routine

        routine = built_once(loops, self.outline(), buffer)
        self.context.dispatch(routine, [buffer], "winograd input", cycles=buffer.numel // 2)
        return buffer

    def _transform_input(self, routine: Routine, tile: Size, target: Tensor, start: Size) -> None:
        (down, across), lanes = self.transforms, self.lanes
        batch, top, left = self._corner(routine, tile)
        half = Private([self.positions * lanes], float32)
        parts, blocks = math.prod(self.slices), ceildiv(self.channels, lanes)
        with routine.loop(parts) as part, routine.loop(blocks) as block, routine.lanes(lanes) as lane:
            channel = smaller(block * lanes, self.channels - lanes) + lane
            frame_tap, row_tap, column_tap = self._first_taps(routine, part)
            with routine.loop(down.size) as i:
                row = self._source(0, top, row_tap + i)
                places = [(i * across.size + j) * lanes + lane for j in range(across.size)]
                with routine.when(self.has_frame(batch, frame_tap) & self.inside(0, row)):
                    columns = [self._source(1, left, column_tap + j) for j in range(across.size)]
                    pixels = [
                        guard(self.inside(1, x), self.pixel(batch, channel, row, x, frame_tap), 0.0) for x in columns
                    ]
                    for x in columns[-across.outputs :]:
                        (load,) = loads_in([self.pixel(batch, channel - lane, row, x, frame_tap)])
                        prefetch(routine, tensor_of(load), load.sizes[0] + _AHEAD, 3)
                    for place, value in zip(places, across.of_input(pixels), strict=True):
                        routine.write(half, [place], value)
                with routine.otherwise():
                    for place in places:
                        routine.write(half, [place], 0)
            with routine.loop(across.size) as j:
                values = [routine.read(half, (i * across.size + j) * lanes + lane) for i in range(down.size)]
                for i, value in enumerate(down.of_input(values)):
                    place = start + (i * across.size + j) * self.plane + part * self.channels + channel
                    routine.write(target, [place], value)
                    if isinstance(target, Buffer):
                        prefetch(routine, target, place - lane + _AHEAD, 3, to_write=True)

    def _multiply(
        self, routine: Routine, inputs: Tensor, first: Size, count: Size, panel: Size, products: Tensor
    ) -> None:
        width, line = self.tile.width, LINE // 4
        tiles = ceildiv(self.block, self.tile.height)
        with routine.loop(self.positions) as position:
            start = (panel * self.positions + position) * self.depth

            def run(turn: Size, rows: list[Size]) -> None:
                starts = [first + position * self.plane + row * self.pitch for row in rows]

                def ahead(k: Size, steps: int) -> None:
                    later, step = (start + max(self.depth, 128)) * width, turn * self.depth + k
                    prefetch_share(routine, self.weights, later, step, steps, tiles * self.depth, ceildiv(width, tiles))
                    for offset in range(0, steps * len(rows) * isinstance(inputs, Buffer), line):
                        prefetch(routine, inputs, starts[0] + len(rows) * (self.pitch + k) + offset, 3)

                with routine.lanes(self.tile.lanes) as lane:
                    totals = Accumulators(routine, lane, self.tile, len(rows))
                    totals.add_products(
                        self.depth,
                        lambda row, k: routine.read(inputs, starts[row] + k),
                        lambda k, column: self.weights.stored((start + k) * width + column),
                        ahead,
                    )
                    places = [(row * self.positions + position) * width for row in rows]
                    totals.each(lambda row, column, total: routine.write(products, [places[row] + column], total))

            if isinstance(count, int):
                each_tile(routine, count, self.tile.height, run)
                return
            # A block is whole register tiles here. Rows past `count` hold leftovers, and nothing reads their products.
            with routine.loop(ceildiv(count, self.tile.height)) as turn:
                run(turn, [turn * self.tile.height + row for row in range(self.tile.height)])

    def _transform_output(
        self, routine: Routine, tile: Size, panel: Size, products: Tensor, slot: Size, output: Output
    ) -> None:
        (down, across), width, lanes = self.transforms, self.tile.width, self.lanes
        batch, top, left = self._corner(routine, tile)
        row_gap, gap = self.dilation
        half, line = Private([down.outputs * across.size * lanes], float32), Private([across.outputs * lanes], float32)
        with routine.loop(ceildiv(width, lanes)) as block, routine.lanes(lanes) as lane:
            offset = smaller(block * lanes, width - lanes) + lane
            channel = smaller(panel * width, self.outputs - width) + offset
            energies = Private([lanes], float32)
            routine.write(energies, [lane], 0)
            with routine.loop(across.size) as j:
                places = [(slot * self.positions + i * across.size + j) * width + offset for i in range(down.size)]
                column = [routine.read(products, place) for place in places]
                squares = functools.reduce(lambda total, x: fma(x, x, total), column[1:], column[0] * column[0])
                routine.write(energies, [lane], routine.read(energies, lane) + squares)
                for i, value in enumerate(down.of_output(column)):
                    routine.write(half, [(i * across.size + j) * lanes + lane], value)
            energy = routine.read(energies, lane)
            is_suspect = routine.bind(across_lanes(Opcode.MAX, ~(energy < _LARGE)))
            with routine.loop(smaller(down.outputs, ceildiv(self.pixels[0] - top, row_gap))) as row:
                y, next_tile = top + row * row_gap, range(across.outputs, 2 * across.outputs)
                ahead = [self.position(batch, channel - lane, y, left + j * gap) for j in next_tile]
                output.prefetch(routine, ahead, self.product.axes[1])
                values = across.of_output(
                    [routine.read(half, (row * across.size + j) * lanes + lane) for j in range(across.size)]
                )
                for j, value in enumerate(values):
                    routine.write(line, [j * lanes + lane], value)
                columns = smaller(across.outputs, ceildiv(self.pixels[1] - left, gap))
                with routine.when(is_suspect), routine.loop(columns) as j:
                    value = routine.read(line, j * lanes + lane)
                    own = routine.bind(across_lanes(Opcode.FAST_MAX, value * value))
                    with routine.when(across_lanes(Opcode.MAX, ~(energy < own * _DWARFED))):
                        routine.write(line, [j * lanes + lane], self._direct(batch, channel, y, left + j * gap))
                with routine.loop(columns) as j:
                    position = self.position(batch, channel, y, left + j * gap)
                    output.write(routine, position, routine.read(line, j * lanes + lane))

    def _direct(self, batch: Size, output: Size, row: Size, column: Size) -> Scalar:
        def term(frame_tap: Size, i: Size, j: Size, channel: Size) -> Any:
            y, x = self._source(0, row, i), self._source(1, column, j)
            is_inside = self.has_frame(batch, frame_tap) & self.inside(0, y) & self.inside(1, x)
            pixel = guard(is_inside, self.pixel(batch, channel, y, x, frame_tap), 0.0)
            return pixel * self.context.addressed(self.weight(output, channel, i, j, frame_tap))

        return reduce(Opcode.ADD, [self.frame_taps, *self.taps, self.channels], term)
