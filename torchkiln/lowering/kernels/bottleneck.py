"""A convolution and the depthwise one that reads it, as one kernel.

The image between them is the largest in a mobile network. Here it exists only as a band of rows of one panel of
channels, in a worker's own cache.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from torchkiln.common.cpus import Cpu
from torchkiln.lowering.ir.dtypes import float32
from torchkiln.lowering.ir.index import Size, Var, ceildiv, estimate, fixed, flatten, larger, product, smaller
from torchkiln.lowering.ir.products import Epilogue
from torchkiln.lowering.ir.repeats import built_once
from torchkiln.lowering.ir.routine import Private, Routine
from torchkiln.lowering.ir.scalar import Scalar
from torchkiln.lowering.ir.steps import Buffer, Layout
from torchkiln.lowering.ir.tensor import Computed
from torchkiln.lowering.kernels.depthwise import Depthwise
from torchkiln.lowering.kernels.gemm import Gemm
from torchkiln.lowering.kernels.interface import JoinedKernel, Kernel, KernelContext
from torchkiln.lowering.kernels.parts.multiplier import Multiplier
from torchkiln.lowering.kernels.parts.output import Output
from torchkiln.lowering.kernels.parts.tiles import Tile, choose_tile

_BAND = 224 << 10  # bytes
_SHALLOW = 32  # terms of a sum, up to which computing a row twice costs less than its trip through memory
_TASKS = 16


@dataclass(frozen=True)
class _Band(Layout):
    """Some rows of one panel of channels of an image [N, C, H, W], in a worker's own memory."""

    band: Private
    width: int
    start: Var  # the address that the band starts at

    def at(self, position: Sequence[Size]) -> Scalar:
        (batch, channel, *pixel), (images, _, *extent) = position, self.buffer.dims
        return self.band.stored(flatten([batch, *pixel], [images, *extent]) * self.width + channel - self.start.index)


class Bottleneck(JoinedKernel):
    def __init__(self, middle: Computed, expansion: Gemm, depthwise: Depthwise, tile: Tile, height: int) -> None:
        self.middle, self.expansion, self.depthwise, self.tile, self.height = middle, expansion, depthwise, tile, height
        self.reads_often, self.reads_once = depthwise.reads_often, depthwise.reads_once
        self.reach = (height - 1) * depthwise.stride[0] + (depthwise.taps[0] - 1) * depthwise.dilation[0] + 1
        band = Private([smaller(self.reach, depthwise.extent[0]) * depthwise.extent[1] * tile.width], float32)
        self.origin = Var(None)
        self.layout = _Band(Buffer(middle.shape, float32), (0, 2, 3, 1), band, tile.width, self.origin)

    @classmethod
    def join(
        cls, first: Kernel, middle: Computed, epilogue: Epilogue | None, second: Kernel, cpu: Cpu
    ) -> Bottleneck | None:
        if (
            type(first) is not Gemm
            or type(second) is not Depthwise
            or not second.is_plain
            or second.window.image is not middle
        ):
            return None
        source = first.product
        window = first.product.window
        if not window or window.groups != 1 or {source.dtype, middle.dtype} != {float32} or middle.rank != 4:
            return None
        if (epilogue and epilogue.position != source.position) or not all(isinstance(n, int) for n in middle.shape[1:]):
            return None
        if min(map(fixed, middle.shape[2:])) < 2:
            return None
        tile = choose_tile(cpu, second.channels, widest=max(16, 2 * cpu.lanes))
        halo = (second.taps[0] - 1) * second.dilation[0] + 1 - second.stride[0]
        tallest = (_BAND // (4 * tile.width * fixed(second.extent[1])) - halo) // second.stride[0]
        least = (2 if estimate(product(window.filters.shape[1:])) <= _SHALLOW else 4) * halo
        if tallest * second.stride[0] < max(least, 1) and tallest < fixed(second.pixels[0]):
            return None
        bands, others = (
            ceildiv(fixed(second.pixels[0]), tallest),
            estimate(second.batch) * ceildiv(second.channels, tile.width),
        )
        while bands * others < _TASKS and second.extent[0] >= 12 * max(halo, 1) * (bands + 1):
            bands += 1
        return cls(middle, first, second, tile, ceildiv(fixed(second.pixels[0]), bands))

    def build(self, context: KernelContext, output: Output) -> None:
        depthwise, tile = self.depthwise, self.tile
        into_band = context.output(self.middle, self.layout)
        multiplier = Multiplier(self.expansion.problem(context, into_band, tile), context.cpu)
        depthwise.prepare(context)
        ingredients = self.origin, self.height, multiplier, depthwise.outline(), output
        routine, work = built_once(lambda: self._loops(multiplier, output), *ingredients), depthwise.multiply_adds
        kind = f"{self.expansion.kind} + {depthwise.kind}"
        flops = 2 * (multiplier.multiply_adds + work)
        context.dispatch(routine, [output.buffer], kind, flops, cycles=work // context.cpu.lanes)

    def _loops(self, multiplier: Multiplier, output: Output) -> Routine:
        depthwise, tile = self.depthwise, self.tile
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
        return routine
