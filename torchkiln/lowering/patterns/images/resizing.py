"""torch.nn.functional.interpolate. Positions are rounded as in eager, since that decides which pixel is read."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchkiln.lowering.functions.floats import at_least, between, floor, trunc
from torchkiln.lowering.functions.trigonometry import sin_and_cos_of_pi_times
from torchkiln.lowering.ir.dtypes import DType, float32, float64, int32, int64, uint8
from torchkiln.lowering.ir.index import Size, ceildiv, clamp, estimate, larger, smaller
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.scalar import Scalar, fma, guard, maximum, minimum, reduce, scalar, where
from torchkiln.lowering.ir.tensor import Tensor, compute, kept
from torchkiln.lowering.patterns.lines import replaced
from torchkiln.lowering.registry import Op, pattern

Taps = Sequence[tuple[Any, Scalar]]  # positions along one axis, each with its weight


@dataclass(frozen=True)
class Axis:
    number: int
    old: Size
    new: Size
    factor: Any  # as the user gave it, or None
    corners: bool

    def step(self, dtype: DType) -> Scalar:
        """How far the source moves for each pixel of the result."""
        if self.corners:
            return where(self.new > 1, scalar(self.old - 1, dtype) / scalar(self.new - 1, dtype), 0)
        if self.factor is None:
            return scalar(self.old, dtype) / scalar(self.new, dtype)
        return scalar(1 / self.factor, dtype)

    def source(self, index: Size, dtype: DType) -> Scalar:
        step, at = self.step(dtype), scalar(index, dtype)
        return step * at if self.corners else fma(step, at + 0.5, -0.5)

    def inside(self, index: Size) -> Size:
        return clamp(index, 0, self.old - 1)


def axes_of(op: Op, x: Tensor, factors: Sequence[Any], corners: bool = False) -> list[Axis]:
    if op.overload == "vec":
        factors = factors[0] or [None] * (x.rank - 2)
    usable = [None if isinstance(factor, float) and factor <= 0 else factor for factor in factors]
    return [Axis(a, x.shape[a], op.shape[a], factor, corners) for a, factor in enumerate(usable, start=2)]


def whole_factor(axis: Axis) -> int | None:
    """k, if the nearest pixel is always at index // k, which needs no gather."""
    if isinstance(axis.old, int) and isinstance(axis.new, int) and axis.old and axis.new % axis.old == 0:
        whole, index = axis.new // axis.old, np.arange(axis.new)
        exact = whole and (index.astype("f") * (np.float32(1) / np.float32(whole)) // 1 == index // whole).all()
        return whole if exact and axis.factor in (None, whole) else None
    return next((k for k in (1, 2, 4, 8) if axis.new == axis.old * k and axis.factor in (None, k)), None)


@pattern(*(f"aten.{name}{rank}d" for name in ("upsample_nearest", "_upsample_nearest_exact") for rank in (1, 2, 3)))
def nearest(op: Op, x: Tensor, _: Any, *factors: Any) -> Tensor:
    axes, exact = axes_of(op, x, factors), "exact" in op.packet
    # Eager's kernel for small images ignores the factor where the size is kept or doubled.
    small = len(axes) == 2 and op.shape[2] + op.shape[3] <= 128

    def source(axis: Axis, index: Size) -> Size:
        if whole := whole_factor(axis):
            return index // whole
        dtype = float64 if x.dtype is float64 else float32
        centre = scalar(index, dtype) + 0.5 if exact else scalar(index, dtype)
        found = (centre * where(small, axis.step(float32).to(dtype), axis.step(dtype))).to(float32).to(int64)
        for k in () if exact or axis.factor is None else (1, 2):
            found = where(scalar(axis.new).eq(axis.old * k) & small, index // k, found)
        return axis.inside(found.as_index())

    return compute(op.shape, x.dtype, lambda *at: x.stored(*at[:2], *(source(a, at[a.number]) for a in axes)))


def cubic(distance: Scalar, a: float = -0.75) -> Scalar:
    """Keys's kernel."""
    d = abs(distance)
    return where(d < 1, ((a + 2) * d - (a + 3)) * d * d + 1, where(d < 2, ((a * d - 5 * a) * d + 8 * a) * d - 4 * a, 0))


def _lanczos(distance: Scalar) -> Scalar:
    waves = sin_and_cos_of_pi_times(distance)[0] * sin_and_cos_of_pi_times(distance / 3)[0]
    return where(distance.eq(0), 1, where(abs(distance) < 3, waves * (3 / math.pi**2) / (distance * distance), 0))


def _taps(axis: Axis, index: Size, dtype: DType, is_cubic: bool) -> Taps:
    if not is_cubic and axis.old == axis.new:
        return [(index, scalar(1, dtype))]
    source = axis.source(index, dtype)
    if not is_cubic:
        source = where(scalar(axis.old).eq(axis.new), scalar(index, dtype), at_least(source, 0.0))
    whole = minimum(floor(source), scalar(axis.old - 1, dtype))
    start, fraction = whole.to(int32).as_index(), between(source - whole, 0.0, 1.0)
    if is_cubic:
        return [(axis.inside(start + k), cubic(fraction - k)) for k in range(-1, 3)]
    return [(axis.inside(start), 1 - fraction), (axis.inside(start + 1), fraction)]


def blend(taps: Sequence[Taps], read: Callable[..., Scalar], position: tuple[Any, ...] = ()) -> Scalar:
    """The weighted sum of `read(*position)` over each combination of the axes' taps."""
    if not taps:
        return read(*position)
    (weight, value), *rest = [(weight, blend(taps[1:], read, (*position, index))) for index, weight in taps[0]]
    total = weight * value
    for weight, value in rest:
        total = fma(weight, value, total)
    return total


@pattern("aten.upsample_linear1d", "aten.upsample_bilinear2d", "aten.upsample_trilinear3d", "aten.upsample_bicubic2d")
def interpolate(op: Op, x: Tensor, _: Any, corners: bool, *factors: Any) -> Tensor:
    axes, is_cubic = axes_of(op, x, factors, corners), "cubic" in op.packet
    if x.dtype is uint8:
        return _separably(x, axes, lambda axis, dtype: plain_filter(axis, dtype, is_cubic))

    def along(chosen: Sequence[Axis], source: Tensor, shape: Sequence[Size]) -> Tensor:
        first, end = chosen[0].number, chosen[-1].number + 1

        def element(*at: Size) -> Scalar:
            taps = [_taps(axis, at[axis.number], x.dtype.arithmetic, is_cubic) for axis in chosen]
            return blend(taps, lambda *pixel: source.at(*at[:first], *pixel, *at[end:]))

        return compute(shape, x.dtype.arithmetic, element)

    *outer, last = axes
    if outer and estimate(outer[0].new) >= 4 * estimate(outer[0].old):  # many rows then share each widened one
        return along(outer, kept(along([last], x, replaced(x.shape, last.number, last.new))), op.shape)
    return along(axes, x, op.shape)


def plain_filter(axis: Axis, dtype: DType, is_cubic: bool) -> tuple[Tensor, Tensor]:
    """For each pixel of the result, its first source and the weights from there on."""

    def weight(index: Size, k: Size) -> Scalar:
        taps = _taps(axis, index, dtype, is_cubic)
        shares = [where(scalar(source).eq(taps[0][0] + k), share, 0) for source, share in taps]
        return list(itertools.accumulate(shares))[-1]

    starts = compute([axis.new], int64, lambda index: _taps(axis, index, dtype, is_cubic)[0][0])
    return starts, compute([axis.new, 4 if is_cubic else 2], dtype, weight)


def widened_filter(axis: Axis, dtype: DType, radius: int, kernel: Callable[..., Scalar]) -> tuple[Tensor, Tensor]:
    """The same for antialiasing, which stretches the kernel over all the pixels that one replaces."""
    step = axis.step(dtype)
    stretch = at_least(step, 1.0)
    if isinstance(axis.factor, float) and not axis.corners:
        widest: Size = math.ceil(1 / axis.factor)
    else:
        widest = ceildiv(axis.old, larger(axis.new - axis.corners, 1))
    count = smaller(2 * radius * widest + 1, axis.old)

    def end(index: Size, side: int) -> Scalar:
        return trunc(step * (scalar(index, dtype) + 0.5) + stretch * (side * radius) + 0.5).to(int64)

    starts = compute([axis.new], int64, lambda index: maximum(end(index, -1), 0))

    def weight(index: Size, k: Size) -> Scalar:
        source = starts.at(index) + k
        distance = (source.to(dtype) - step * (scalar(index, dtype) + 0.5) + 0.5) * (1 / stretch)
        return where(source < minimum(end(index, 1), axis.old), kernel(distance), 0)

    raw = compute([axis.new, count], dtype, weight)
    totals = compute([axis.new], dtype, lambda index: reduce(Opcode.ADD, [count], lambda k: raw.at(index, k)))
    return starts, compute(raw.shape, dtype, lambda i, k: raw.at(i, k) / where(totals.at(i).eq(0), 1, totals.at(i)))


def _fixed_point(weights: Tensor) -> tuple[Tensor, Tensor]:
    """Eager resizes bytes with 16-bit weights. Gives those, and the number of bits after their point."""
    largest = compute((), float64, lambda: reduce(Opcode.MAX, weights.shape, weights.at))

    def fits(k: Size) -> Scalar:
        return (largest.at() * (2 << scalar(k)).to(float64) + 0.5 < 1 << 15).to(int32)

    bits = compute((), int32, lambda: reduce(Opcode.ADD, [22], fits))

    def rounded(*at: Size) -> Scalar:
        scaled = weights.at(*at) * (1 << bits.at()).to(float64)
        return where(scaled < 0, scaled - 0.5, scaled + 0.5)

    return compute(weights.shape, int32, rounded), bits


def _filtered(x: Tensor, axis: Axis, starts: Tensor, weights: Tensor) -> Tensor:
    weights, bits = _fixed_point(weights) if x.dtype is uint8 else (weights, None)

    def element(*at: Size) -> Scalar:
        def term(k: Size) -> Scalar:
            weight, source = weights.at(at[axis.number], k), starts.at(at[axis.number]).as_index() + k
            pixel = x.at(*replaced(at, axis.number, axis.inside(source))).to(weight.dtype)
            return where(weight.eq(0), 0, weight * pixel)  # a NaN beyond the kernel's reach must not spread

        total = reduce(Opcode.ADD, weights.shape[1:], term)
        if bits is not None:
            total = minimum(maximum((total + (1 << (bits.at() - 1))) >> bits.at(), 0), 255)
        return guard(scalar(axis.old).eq(axis.new), x.at(*at).to(total.dtype), total)

    return compute(replaced(x.shape, axis.number, axis.new), x.dtype, element)


def _separably(x: Tensor, axes: Sequence[Axis], filter_: Callable[..., tuple[Tensor, Tensor]]) -> Tensor:
    for axis in reversed(axes):
        if axis.old != axis.new:
            x = _filtered(x, axis, *filter_(axis, float64 if x.dtype is uint8 else x.dtype.arithmetic))
    return x


ANTIALIASING: dict[str, tuple[int, Callable[..., Scalar]]] = {
    "aten._upsample_bilinear2d_aa": (1, lambda distance: at_least(1 - abs(distance), 0.0)),
    "aten._upsample_bicubic2d_aa": (2, lambda distance: cubic(distance, -0.5)),
    "aten._upsample_lanczos2d_aa": (3, _lanczos),
}


@pattern(*ANTIALIASING)
def antialiased(op: Op, x: Tensor, _: Any, corners: bool, *factors: Any) -> Tensor:
    radius, kernel = ANTIALIASING[op.packet]
    return _separably(x, axes_of(op, x, factors, corners), lambda a, dtype: widened_filter(a, dtype, radius, kernel))
