"""A convolution and the depthwise one that reads it, as one kernel.

The image between them is the largest in a mobile network. Here it exists only as a band of rows of one panel of
channels, in a worker's own cache.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torchkiln.lowering.ir.dtypes import float32
from torchkiln.lowering.ir.index import Size, Var, ceildiv, estimate, flatten, larger, smaller
from torchkiln.lowering.ir.routine import Private, Routine
from torchkiln.lowering.ir.scalar import Scalar
from torchkiln.lowering.ir.tensor import Computed
from torchkiln.lowering.tuned.depthwise import Depthwise
from torchkiln.lowering.tuned.gemm import Gemm
from torchkiln.lowering.tuned.multiplier import Multiplier
from torchkiln.lowering.tuned.output import Output
from torchkiln.lowering.tuned.tiles import Tile, choose_tile

if TYPE_CHECKING:
    from torchkiln.lowering.tuned.planner import TunedPlanner

_BAND = 160 << 10  # bytes
_TASKS = 16


class Bottleneck:
    """Stands in for the depthwise recipe, and for the layout of the image between the two."""

    def __init__(self, middle: Computed, expansion: Gemm, depthwise: Depthwise, tile: Tile, height: int) -> None:
        self.middle, self.expansion, self.depthwise, self.tile, self.height = middle, expansion, depthwise, tile, height
        self.reach = (height - 1) * depthwise.stride[0] + (depthwise.taps[0] - 1) * depthwise.dilation[0] + 1
        self.band = Private([min(self.reach, depthwise.extent[0]) * depthwise.extent[1] * tile.width], float32)
        self.origin = Var(None)  # the address that the band starts at

    @classmethod
    def match(cls, planner: TunedPlanner, middle: Computed) -> Bottleneck | None:
        fusion = planner.fusion
        epilogue = fusion.epilogues.get(middle)
        source = epilogue.product if epilogue else middle
        first: Any = fusion.recipes.get(source)
        second: Any = fusion.recipes.get(fusion.sole_reader(middle) or middle)
        if type(first) is not Gemm or type(second) is not Depthwise or second.window.image is not middle:
            return None
        window = first.product.window
        if not window or window.groups != 1 or {source.dtype, middle.dtype} != {float32} or middle.rank != 4:
            return None
        if (epilogue and epilogue.position != source.position) or not all(isinstance(n, int) for n in middle.shape[1:]):
            return None
        if min(middle.shape[2:]) < 2:
            return None
        tile = choose_tile(planner.machine, second.channels, widest=max(16, 2 * planner.machine.lanes))
        halo = (second.taps[0] - 1) * second.dilation[0] + 1 - second.stride[0]
        tallest = (_BAND // (4 * tile.width * second.extent[1]) - halo) // second.stride[0]
        if tallest * second.stride[0] < max(4 * halo, 1) and tallest < second.pixels[0]:
            return None
        bands, others = (
            ceildiv(second.pixels[0], tallest),
            estimate(second.batch) * ceildiv(second.channels, tile.width),
        )
        while bands * others < _TASKS and second.extent[0] >= 12 * max(halo, 1) * (bands + 1):
            bands += 1
        return cls(middle, first, second, tile, ceildiv(second.pixels[0], bands))

    def at(self, position: Sequence[Size]) -> Scalar:
        batch, channel, row, column = position
        pixel = flatten([batch, row, column], [self.depthwise.batch, *self.depthwise.extent])
        return self.band.stored(pixel * self.tile.width + channel - self.origin.index)

    def build(self, planner: TunedPlanner, output: Output) -> None:
        depthwise, tile = self.depthwise, self.tile
        into_band = Output.of(planner, self.middle, self, planner.fusion.epilogues.get(self.middle))
        multiplier = Multiplier(self.expansion.problem(planner, into_band, tile), planner.machine)
        depthwise.prepare(planner)
        (height, width), outputs = depthwise.extent, depthwise.pixels[0]
        routine = Routine([depthwise.batch, ceildiv(outputs, self.height), multiplier.panels])
        batch, band, panel = routine.position
        reached = band * self.height * depthwise.stride[0] - depthwise.padding[0]
        top, bottom = larger(reached, 0), smaller(reached + self.reach, height)
        first_pixel = (batch * height + top) * width
        first_channel = smaller(panel * tile.width, depthwise.channels - tile.width)
        routine.let(self.origin, first_pixel * tile.width + first_channel)
        multiplier.run_panel(routine, panel, first_pixel, (bottom - top) * width)
        with (
            routine.loop(smaller(self.height, outputs - band * self.height)) as row,
            routine.loop(depthwise.runs) as run,
        ):
            depthwise.run_pixels(routine, output, (batch, band * self.height + row, run), first_channel, tile.width)
        work = depthwise.multiply_adds
        kind = f"{self.expansion.kind} + {depthwise.kind}"
        flops = 2 * (multiplier.multiply_adds + work)
        planner.dispatch(routine, [output.buffer], kind, flops, cycles=work // planner.machine.lanes)
