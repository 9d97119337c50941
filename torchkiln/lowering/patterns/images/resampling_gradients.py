"""Gradients of interpolate and grid_sample: each pixel's gradient goes back along the taps that made the pixel."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

from torchkiln.lowering.functions.floats import floor
from torchkiln.lowering.ir.dtypes import float32, int64
from torchkiln.lowering.ir.index import Size, unflatten
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.routine import Routine
from torchkiln.lowering.ir.scalar import Scalar, reduce, scalar, where
from torchkiln.lowering.ir.tensor import Tensor, compute
from torchkiln.lowering.patterns.images import grid_sampling, resizing
from torchkiln.lowering.patterns.lines import moved, replaced
from torchkiln.lowering.patterns.movement.scatter import scatter_into
from torchkiln.lowering.registry import Op, pattern


def axes_of(op: Op, gradient: Tensor, factors: Sequence[Any], corners: bool = False) -> list[resizing.Axis]:
    usable = [None if isinstance(factor, float) and factor <= 0 else factor for factor in factors]
    return [resizing.Axis(a, op.shape[a], gradient.shape[a], f, corners) for a, f in enumerate(usable, start=2)]


def _spread(gradient: Tensor, axis: resizing.Axis, starts: Tensor, weights: Tensor) -> Tensor:
    """Channels go last, so that the additions run along them."""
    pixels, along = moved(gradient, 1, -1), axis.number - 1
    zeros = compute(replaced(pixels.shape, along, axis.old), gradient.dtype.arithmetic, lambda *_: 0)

    def place(tap: Size, *at: Size) -> list[Size]:
        return replaced(at, along, axis.inside(starts.at(at[along]).as_index() + tap))

    def share(tap: Size, *at: Size) -> Scalar:
        weight = weights.at(at[along], tap)
        return where(weight.eq(0), 0, weight * pixels.at(*at))

    return moved(
        scatter_into(zeros, [weights.shape[1], *pixels.shape], [0, along + 1], place, share, Opcode.ADD), -1, 1
    )


def _gathered(gradient: Tensor, axis: resizing.Axis, factor: int) -> Tensor:
    def element(*at: Size) -> Scalar:
        return reduce(
            Opcode.ADD, [factor], lambda k: gradient.at(*replaced(at, axis.number, at[axis.number] * factor + k))
        )

    return compute(replaced(gradient.shape, axis.number, axis.old), gradient.dtype.arithmetic, element)


def _nearest_sources(axis: resizing.Axis, is_exact: bool) -> Tensor:
    def source(index: Size) -> Scalar:
        found = ((scalar(index, float32) + 0.5 * is_exact) * axis.step(float32)).to(int64)
        for k in () if is_exact else (1, 2):
            found = where(scalar(axis.new).eq(axis.old * k), index // k, found)
        return found

    return compute([axis.new], int64, source)


@pattern(*(f"aten.{name}{n}d_backward" for name in ("upsample_nearest", "_upsample_nearest_exact") for n in (1, 2, 3)))
def nearest_backward(op: Op, gradient: Tensor, _new: Any, _old: Any, *factors: Any) -> Tensor:
    for axis in axes_of(op, gradient, factors):
        if whole := resizing.whole_factor(axis):
            gradient = _gathered(gradient, axis, whole)
        else:
            ones = compute([axis.new, 1], gradient.dtype.arithmetic, lambda *_: 1)
            gradient = _spread(gradient, axis, _nearest_sources(axis, "exact" in op.packet), ones)
    return gradient


@pattern(*(f"aten.upsample_{name}_backward" for name in ("linear1d", "bilinear2d", "trilinear3d", "bicubic2d")))
@pattern(*(f"{name}_backward" for name in resizing.ANTIALIASING))
def interpolate_backward(op: Op, gradient: Tensor, _new: Any, _old: Any, corners: bool, *factors: Any) -> Tensor:
    dtype, antialiasing = op.dtype.arithmetic, resizing.ANTIALIASING.get(op.packet.removesuffix("_backward"))
    if gradient.shape == op.shape:
        return gradient
    for axis in axes_of(op, gradient, factors, corners):
        if antialiasing:
            gradient = _spread(gradient, axis, *resizing.widened_filter(axis, dtype, *antialiasing))
        else:
            gradient = _spread(gradient, axis, *resizing.plain_filter(axis, dtype, "cubic" in op.packet))
    return gradient


def _cubic_slope(distance: Scalar, a: float = -0.75) -> Scalar:
    d = abs(distance)
    slope = where(d < 1, (3 * (a + 2) * d - 2 * (a + 3)) * d, (3 * a * d - 10 * a) * d + 8 * a)
    return where(distance < 0, -slope, slope)


def _slopes(axis: grid_sampling.GridAxis, coordinate: Scalar, mode: int) -> resizing.Taps:
    """The taps with the derivatives of their weights by the coordinate."""
    span, margin = scalar(axis.size - axis.corners, coordinate.dtype), 0.0 if axis.corners else 0.5
    at, rate = (coordinate + 1) * (span * 0.5) - margin, span * 0.5
    if mode == grid_sampling._CUBIC:
        slopes = [_cubic_slope(at - floor(at) - k) * rate for k in range(-1, 3)]
    else:
        if axis.padding == grid_sampling._REFLECTION:
            laps = floor(abs(at + margin) / span)
            rate = where((at + margin < 0) ^ (floor(laps * 0.5) * 2).ne(laps), -rate, rate)
        if axis.padding != grid_sampling._ZEROS:
            rate = where((axis.padded(at) > 0) & (axis.padded(at) < axis.size - 1), rate, 0)
        slopes = [-rate, rate]
    return [(place, slope) for (place, _), slope in zip(axis.taps(coordinate, mode), slopes, strict=True)]


@pattern(*(f"aten.{name}_backward" for name in ("grid_sampler_2d", "grid_sampler_3d", "_grid_sampler_2d_cpu_fallback")))
def grid_sample_backward(op: Op, gradient: Tensor, x: Tensor, grid: Tensor, mode: int, *rest: Any) -> list[Any]:
    axes, channels = [grid_sampling.GridAxis(size, *rest[:2]) for size in x.shape[2:]], x.shape[1]

    def coordinates(at: Sequence[Size]) -> list[Scalar]:
        return [grid.at(*at, len(axes) - 1 - k) for k in range(len(axes))]

    def inside(pixel: Sequence[Scalar]) -> Any:
        return math.prod((axis.holds(at) for axis, at in zip(axes, pixel, strict=True)), start=scalar(True))

    def indices(pixel: Sequence[Scalar]) -> list[Size]:
        return [axis.index(at) for axis, at in zip(axes, pixel, strict=True)]

    def to_grid(*at: Size) -> Any:
        batch, *point, wanted = at
        pairs = list(zip(axes, coordinates(at[:-1]), strict=True))

        def term(channel: Size) -> Scalar:
            def read(*pixel: Scalar) -> Scalar:
                return where(inside(pixel), x.at(batch, channel, *indices(pixel)), 0)

            return gradient.at(batch, channel, *point) * resizing.blend(taps, read)

        taps = []
        for k, (axis, coordinate) in enumerate(pairs):
            both = zip(axis.taps(coordinate, mode), _slopes(axis, coordinate, mode), strict=True)
            is_wanted = scalar(wanted).eq(len(axes) - 1 - k)
            taps.append([(place, where(is_wanted, slope, weight)) for (place, weight), (_, slope) in both])
        return reduce(Opcode.ADD, [channels], term)

    zeros = compute(moved(x, 1, -1).shape, x.dtype.arithmetic, lambda *_: 0)
    with Routine(x.shape[:1]) as routine, routine.loop(math.prod(grid.shape[1:-1])) as offset:
        (batch,), sums = routine.position, routine.output(zeros.shape, zeros.dtype, initial=zeros)
        point = unflatten(offset, grid.shape[1:-1])
        each = [axis.taps(routine.bind(c), mode) for axis, c in zip(axes, coordinates([batch, *point]), strict=True)]
        for combination in itertools.product(*each):
            pixel, weights = zip(*combination, strict=True)
            place = [routine.bind(scalar(i)) for i in indices(pixel)]
            weight = routine.bind(math.prod(weights[1:], start=weights[0]))
            with routine.when(inside(pixel)), routine.loop(channels, independent=True) as c:
                total = routine.read(sums, batch, *place, c) + weight * gradient.at(batch, c, *point)
                routine.write(sums, (batch, *place, c), total)
    is_flat = mode == grid_sampling._NEAREST
    return [moved(sums, -1, 1), compute(grid.shape, grid.dtype, (lambda *_: 0) if is_flat else to_grid)]
