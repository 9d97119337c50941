"""torch.nn.functional.grid_sample, in two and three dimensions."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torchkiln.lowering.functions.floats import at_least, floor, is_nan, round_even
from torchkiln.lowering.ir.dtypes import int32
from torchkiln.lowering.ir.index import Size, clamp
from torchkiln.lowering.ir.scalar import Scalar, minimum, scalar, where
from torchkiln.lowering.ir.tensor import Tensor, compute
from torchkiln.lowering.patterns.images.resizing import Taps, blend, cubic
from torchkiln.lowering.registry import Op, pattern

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


@dataclass(frozen=True)
class GridAxis:
    size: Size
    padding: int
    corners: bool

    def padded(self, at: Scalar) -> Scalar:
        if self.padding == _ZEROS:
            return at
        if self.padding == _REFLECTION:
            margin, span = 0.0 if self.corners else 0.5, scalar(self.size - self.corners, at.dtype)
            distance = abs(at + margin)
            within_lap = distance - floor(distance / (2 * span)) * (2 * span)
            at = minimum(within_lap, 2 * span - within_lap) - margin
        return minimum(at_least(where(is_nan(at), 0, at), 0.0), scalar(self.size - 1, at.dtype))

    def taps(self, coordinate: Scalar, mode: int) -> Taps:
        half = scalar(self.size - self.corners, coordinate.dtype) * 0.5
        at = (coordinate + 1) * half if self.corners else (coordinate + 1) * half - 0.5
        if mode == _CUBIC:
            return [(self.padded(floor(at) + k), cubic(at - floor(at) - k) + (at - at)) for k in range(-1, 3)]
        at = self.padded(at)
        if mode == _NEAREST:
            return [(round_even(at), scalar(1, at.dtype))]
        return [(floor(at), 1 - (at - floor(at))), (floor(at) + 1, at - floor(at))]

    def holds(self, at: Scalar) -> Scalar:
        return (at >= 0) & (at < self.size)

    def index(self, at: Scalar) -> Size:
        return clamp(where(self.holds(at), at, 0).to(int32).as_index(), 0, self.size - 1)


@pattern("aten.grid_sampler_2d", "aten.grid_sampler_3d", "aten._grid_sampler_2d_cpu_fallback")
def grid_sample(op: Op, x: Tensor, grid: Tensor, mode: int, padding: int, corners: bool) -> Tensor:
    axes = [GridAxis(size, padding, corners) for size in x.shape[2:]]

    def element(batch: Size, channel: Size, *point: Size) -> Scalar:
        def read(*pixel: Scalar) -> Scalar:
            inside: Any = True
            for axis, at in zip(axes, pixel, strict=True):
                inside = inside & axis.holds(at)
            return where(inside, x.at(batch, channel, *map(GridAxis.index, axes, pixel)), 0)

        return blend([a.taps(grid.at(batch, *point, len(axes) - 1 - k), mode) for k, a in enumerate(axes)], read)

    return compute(op.shape, x.dtype, element)
