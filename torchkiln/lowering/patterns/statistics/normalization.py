"""Softmax and the norms."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from torchkiln.lowering.functions.exponential import exp, log
from torchkiln.lowering.functions.floats import sqrt
from torchkiln.lowering.ir.attention import Softmax
from torchkiln.lowering.ir.backend import is_portable, may_flush_subnormals
from torchkiln.lowering.ir.dtypes import DType, float32
from torchkiln.lowering.ir.forms import SoftmaxAlong, compute_as
from torchkiln.lowering.ir.index import Size, product
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.scalar import Scalar, fma, reduce, scalar, where
from torchkiln.lowering.ir.tensor import Computed, Tensor, cast, compute, kept
from torchkiln.lowering.patterns.reducing import ReducedAxes, squared_magnitude
from torchkiln.lowering.registry import Op, pattern


@pattern("aten._softmax", "aten._safe_softmax", "aten._log_softmax")
def softmax(op: Op, x: Tensor, axis: int, *_: Any) -> Tensor:
    if 0 in x.shape:
        return x  # eager then accepts integers too
    over, x = ReducedAxes(x.shape, axis), cast(x, op.dtype)
    peak = over.reduce(Opcode.MAX, op.dtype, x.at)
    grown = compute(x.shape, peak.dtype, lambda *at: exp(x.at(*at) - peak.at(*at)))
    total = over.reduce(Opcode.ADD, op.dtype, grown.at)
    if op.packet == "aten._log_softmax":
        offset = over.map(log, total)
        return compute(x.shape, op.dtype, lambda *at: x.at(*at) - peak.at(*at) - offset.at(*at))
    scale = over.map(lambda value: 1 / value, total)

    def share(*at: Size) -> Scalar:
        return grown.at(*at) * scale.at(*at)

    is_safe, is_named = op.packet == "aten._safe_softmax", may_flush_subnormals() and x.rank and peak.dtype is float32
    share_at = compute_as(SoftmaxAlong(x, axis % x.rank), x.shape, float32, share).at if is_named else share

    def element(*at: Size) -> Scalar:
        return where(peak.at(*at).eq(-math.inf), 0, share_at(*at)) if is_safe else share_at(*at)

    plain = compute(x.shape, op.dtype, element)
    if is_portable():
        return plain
    return Softmax(plain, x, is_safe) if over.axes == [x.rank - 1] and isinstance(plain, Computed) else plain


def _affine(value: Scalar, weight: Tensor | None, bias: Tensor | None, at: Sequence[Size]) -> Scalar:
    scale, shift = (None if t is None else t.broadcast_at(*at).to(value.dtype) for t in (weight, bias))
    if scale is None:
        return value if shift is None else value + shift
    return value * scale if shift is None else fma(value, scale, shift)


def _inverse_deviation(variance: Scalar, epsilon: Any) -> Scalar:
    return 1 / sqrt(variance + scalar(epsilon, variance.dtype))


def _standardized(x: Tensor, over: ReducedAxes, epsilon: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """x with mean 0 and variance 1; the mean, the reciprocal of the deviation, and the sum of squares."""
    mean, squares = over.moments(x)
    scale = over.map(lambda total: _inverse_deviation(total / scalar(over.count, total.dtype), epsilon), squares)
    return compute(x.shape, mean.dtype, lambda *at: (x.at(*at) - mean.at(*at)) * scale.at(*at)), mean, scale, squares


@pattern("aten.native_layer_norm")
def layer_norm(op: Op, x: Tensor, shape: list[Size], weight: Any, bias: Any, epsilon: Any) -> list[Tensor]:
    over = ReducedAxes(x.shape, range(x.rank - len(shape), x.rank))
    unit, mean, scale, _ = _standardized(x, over, epsilon)
    if over.count == 0:
        mean = compute(mean.shape, mean.dtype, lambda *_: 0)
    return [compute(x.shape, op.dtype, lambda *at: _affine(unit.at(*at), weight, bias, at)), mean, scale]


def _per_channel(unit: Tensor, dtype: DType, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    return compute(unit.shape, dtype, lambda *at: _affine(unit.at(*at), weight, bias, at[1:2]))


@pattern("aten.native_group_norm")
def group_norm(op: Op, x: Tensor, weight: Any, bias: Any, *arguments: Any) -> list[Tensor]:
    *_, groups, epsilon = arguments
    pixels, size = ReducedAxes(x.shape, range(2, x.rank)), x.shape[1] // groups
    dtype, count = x.dtype.arithmetic, product(x.shape[2:]) * size

    def mean_of(term: Callable[..., Scalar]) -> Tensor:
        """Over each channel's pixels first, which makes vectors whether channels or pixels lie side by side."""
        sums = pixels.reduce(Opcode.ADD, dtype, term) if x.rank > 2 else compute(x.shape, dtype, term)

        def element(n: Size, group: Size) -> Scalar:
            total = reduce(Opcode.ADD, [size], lambda c: sums.at(n, group * size + c, *[0] * (x.rank - 2)))
            return total / scalar(count, dtype)

        return compute(op.shapes[1], dtype, element)

    def by_channel(statistic: Tensor) -> Tensor:
        return kept(compute(x.shape[:2], dtype, lambda n, c: statistic.at(n, c // size)))

    mean = mean_of(x.at)
    centres = by_channel(mean)
    variance = mean_of(lambda *at: squared_magnitude(x.at(*at) - centres.at(*at[:2])))
    scale = compute(mean.shape, dtype, lambda *at: _inverse_deviation(variance.at(*at), epsilon))
    scales = by_channel(scale)
    unit = compute(x.shape, dtype, lambda *at: (x.at(*at) - centres.at(*at[:2])) * scales.at(*at[:2]))
    return [_per_channel(unit, op.dtype, weight, bias), mean, scale]


@pattern("aten._native_batch_norm_legit_no_training")
def frozen_batch_norm(op: Op, x: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, *rest: Any) -> Any:
    dtype = x.dtype.arithmetic
    scale = compute(
        mean.shape, dtype, lambda c: _affine(_inverse_deviation(variance.at(c).to(dtype), rest[-1]), weight, None, [c])
    )
    shift = compute(mean.shape, dtype, lambda c: _affine(-mean.at(c).to(dtype) * scale.at(c), None, bias, [c]))
    unused = [compute(shape, dtype, lambda *_: 0) for shape in op.shapes[1:3]]
    return [compute(x.shape, op.dtype, lambda *at: x.at(*at) * scale.at(at[1]) + shift.at(at[1])), *unused]


@pattern("aten._native_batch_norm_legit_functional", "aten._native_batch_norm_legit.no_stats")
def batch_norm(op: Op, x: Tensor, weight: Any, bias: Any, *arguments: Any) -> list[Tensor]:
    *running, training, momentum, epsilon = arguments
    if not training:
        return [*frozen_batch_norm(op, x, weight, bias, running[0], running[1], epsilon), *running]
    over = ReducedAxes(x.shape, [0, *range(2, x.rank)])
    unit, mean, scale, squares = _standardized(x, over, epsilon)
    unbiased = over.map(lambda total: total / scalar(over.count - 1, total.dtype), squares)
    mean, scale, unbiased = (over.result(statistic, x.shape[1:2]) for statistic in (mean, scale, unbiased))
    rate = scalar(momentum, mean.dtype)

    def updated(old: Tensor, new: Tensor) -> Tensor:
        return compute(old.shape, old.dtype, lambda c: rate * new.at(c) + (1 - rate) * old.at(c).to(rate.dtype))

    return [_per_channel(unit, op.dtype, weight, bias), mean, scale, *map(updated, running, (mean, unbiased))]
