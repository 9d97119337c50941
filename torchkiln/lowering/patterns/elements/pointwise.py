"""Arithmetic, comparisons and logic on elements."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from torchkiln.lowering.elementwise import element_of, map_elements, pointwise
from torchkiln.lowering.functions import division, floats
from torchkiln.lowering.ir import dtypes
from torchkiln.lowering.ir.index import product
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.program import require
from torchkiln.lowering.ir.scalar import Complex, Scalar, const, convert, maximum, minimum, scalar, where
from torchkiln.lowering.ir.tensor import Tensor, compute
from torchkiln.lowering.registry import Op, pattern


def _scaled(value: Any, alpha: Any) -> Any:
    if isinstance(alpha, (int, float)) and alpha == 1:
        return value
    return value * convert(alpha, value.dtype)


@pointwise("aten.add", operands=2, complex_=True, round_numbers=True)
def add(a: Any, b: Any, alpha: Any = 1) -> Any:
    return a + _scaled(b, alpha)


@pointwise("aten.sub", operands=2, complex_=True, round_numbers=True)
def sub(a: Any, b: Any, alpha: Any = 1) -> Any:
    return a - _scaled(b, alpha)


@pointwise("aten.rsub", operands=2, complex_=True, round_numbers=True)
def rsub(a: Any, b: Any, alpha: Any = 1) -> Any:
    return b - _scaled(a, alpha)


pointwise("aten.mul", complex_=True)(operator.mul)
pointwise("aten.neg", complex_=True)(operator.neg)
pointwise("aten.reciprocal", complex_=True)(lambda x: 1 / x)
pointwise("aten.addcmul", complex_=True)(lambda x, a, b, value: x + value * a * b)
pointwise("aten.addcdiv", complex_=True)(lambda x, a, b, value: x + value * a / b)


def _divide(op: Op, rule: Callable[..., Any], a: Any, b: Any, **options: Any) -> list[Tensor]:
    if op.dtype.is_integer:
        shape = b.shape if isinstance(b, Tensor) else ()
        unused = scalar(product(op.shape)).eq(0)
        require(shape, lambda *at: element_of(b, at, op.dtype).ne(0) | unused, "integer division by zero")
    return map_elements(op, rule, (a, b), **options)


@pattern("aten.div", "aten.true_divide")
def div(op: Op, a: Any, b: Any, rounding: str | None = None) -> list[Tensor]:
    if rounding is None:
        return _divide(op, operator.truediv, a, b, complex_=True)
    if rounding == "floor":
        return _divide(op, division.floor_divide, a, b)
    if op.dtype.is_integer:
        return _divide(op, operator.truediv, a, b)
    by_number = not isinstance(b, Tensor) or b.rank == 0  # only then does eager keep a narrow quotient in f32
    stored = op.dtype.arithmetic if by_number else op.dtype
    return _divide(op, lambda x, y: floats.trunc((x / y).to(stored).to(x.dtype)), a, b)


@pattern("aten.floor_divide")
def floor_divide(op: Op, a: Any, b: Any) -> list[Tensor]:
    return div(op, a, b, "floor")


@pattern("aten.fmod")
def fmod(op: Op, a: Any, b: Any) -> list[Tensor]:
    return _divide(op, division.fmod, a, b, round_numbers=True)


@pattern("aten.remainder")
def remainder(op: Op, a: Any, b: Any) -> list[Tensor]:
    return _divide(op, division.remainder, a, b, round_numbers=True)


pointwise("aten.gcd")(division.gcd)


@pointwise("aten.lcm")
def lcm(a: Scalar, b: Scalar) -> Scalar:
    common = division.gcd(a, b)
    wide = dtypes.int64 if a.dtype.bits == 64 else dtypes.int32  # C widens before it takes the absolute value
    return where(common.eq(0), 0, abs((a / common).to(wide) * b.to(wide)))


for _name in ("lt", "le", "gt", "ge"):
    pointwise(f"aten.{_name}", promote="common", round_numbers=True)(getattr(operator, _name))
pointwise("aten.eq", promote="common", complex_=True, round_numbers=True)(lambda a, b: a.eq(b))
pointwise("aten.ne", promote="common", complex_=True, round_numbers=True)(lambda a, b: a.ne(b))

for _name in ("and", "or", "xor"):
    pointwise(f"aten.bitwise_{_name}", f"aten.logical_{_name}", f"aten.__{_name}__")(getattr(operator, f"__{_name}__"))
pointwise("aten.bitwise_not", "aten.logical_not")(operator.invert)


def _shift_fits(count: Scalar) -> Scalar:
    return (count >= 0) & (count < count.dtype.bits)


@pointwise("aten.bitwise_left_shift", "aten.__lshift__")
def shift_left(x: Scalar, count: Scalar) -> Scalar:
    return where(_shift_fits(count), x << (count & (x.dtype.bits - 1)), 0)


@pointwise("aten.bitwise_right_shift", "aten.__rshift__")
def shift_right(x: Scalar, count: Scalar) -> Scalar:
    shifted = x >> where(_shift_fits(count), count, x.dtype.bits - 1)
    return shifted if x.dtype.kind == "signed" else where(_shift_fits(count), shifted, 0)


@pattern("aten.where.self", "aten.where.ScalarSelf", "aten.where.ScalarOther", "aten.where.Scalar")
def select(op: Op, condition: Tensor, yes: Any, no: Any) -> Tensor:
    def element(*at: Any) -> Any:
        return where(condition.broadcast_at(*at), element_of(yes, at, op.dtype), element_of(no, at, op.dtype))

    return compute(op.shape, op.dtype, element)


@pattern("aten.masked_fill")
def masked_fill(op: Op, x: Tensor, mask: Tensor, value: Any) -> Tensor:
    return select(op, mask, value, x)


def _is_number(bound: Scalar) -> bool:
    return bound.op is Opcode.CONST and bound.dtype.is_float and not np.isnan(bound.number)


@pointwise("aten.maximum", "aten.max.other", "aten.clamp_min")
def at_least(x: Scalar, bound: Scalar) -> Scalar:
    return floats.at_least(x, bound.number) if _is_number(bound) else maximum(x, bound)


@pointwise("aten.minimum", "aten.min.other", "aten.clamp_max")
def at_most(x: Scalar, bound: Scalar) -> Scalar:
    return floats.at_most(x, bound.number) if _is_number(bound) else minimum(x, bound)


@pointwise("aten.clamp", "aten.hardtanh")
def clamp(x: Scalar, low: Scalar | None, high: Scalar | None) -> Scalar:
    x = x if low is None else at_least(x, low)
    return x if high is None else at_most(x, high)


pointwise("aten.fmax")(lambda a, b: where(floats.is_nan(a) | (b > a), b, a))
pointwise("aten.fmin")(lambda a, b: where(floats.is_nan(a) | (b < a), b, a))
pointwise("aten.copysign")(floats.copysign)
pointwise("aten.signbit", promote="common")(floats.sign_bit)


@pointwise("aten.sign")
def sign(x: Scalar) -> Scalar:
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def _rounding(rule: Callable[[Scalar], Scalar]) -> Callable[[Scalar], Scalar]:
    return lambda x: rule(x) if x.dtype.is_float else x


pointwise("aten.floor")(_rounding(floats.floor))
pointwise("aten.ceil")(_rounding(floats.ceil))
pointwise("aten.trunc")(_rounding(floats.trunc))
pointwise("aten.frac")(lambda x: x - floats.trunc(x))


@pointwise("aten.round", operands=1)
def round_(x: Scalar, decimals: int = 0) -> Scalar:
    if not x.dtype.is_float:
        return x
    scale = 10.0 ** abs(decimals)
    if decimals == 0:
        return floats.round_even(x)
    return floats.round_even(x * scale) / scale if decimals > 0 else floats.round_even(x / scale) * scale


def _any_part(test: Callable[[Scalar], Scalar], x: Any) -> Scalar:
    if isinstance(x, Complex):
        return test(x.real) | test(x.imag)
    return test(x) if x.dtype.is_float else const(False, dtypes.bool_)


pointwise("aten.isnan", promote="common", complex_=True)(lambda x: _any_part(floats.is_nan, x))
pointwise("aten.isinf", promote="common", complex_=True)(lambda x: _any_part(floats.is_inf, x))
pointwise("aten.isfinite", promote="common", complex_=True)(
    lambda x: ~_any_part(lambda part: ~floats.is_finite(part), x)
)


@pointwise("aten.lerp", complex_=True)
def lerp(start: Any, end: Any, weight: Any) -> Any:
    """Measures from the nearer end, so that both ends are exact."""
    near = (
        weight.real * weight.real + weight.imag * weight.imag < 0.25
        if isinstance(weight, Complex)
        else abs(weight) < 0.5
    )
    return where(near, weight, weight - 1) * (end - start) + where(near, start, end)


@pattern("aten.nextafter")
def nextafter(op: Op, start: Tensor, toward: Tensor) -> list[Tensor]:
    integer = dtypes.BY_NAME[f"int{op.dtype.bits}"]

    def rule(a: Scalar, b: Scalar) -> Scalar:
        here, there = floats.ordinal(a.to(op.dtype)), floats.ordinal(b.to(op.dtype))
        step = where(here < there, here + 1, here - 1)
        bits = where((step < 0) | (here < 0), integer.lowest - step, step)
        bits = where(here.eq(there), b.to(op.dtype).bitcast(integer), bits)
        return where(floats.is_nan(a) | floats.is_nan(b), (a + b).to(op.dtype).bitcast(integer), bits).bitcast(op.dtype)

    return map_elements(op, rule, (start, toward))
