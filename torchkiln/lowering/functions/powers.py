"""Powers, roots and lengths."""

from __future__ import annotations

import math
from typing import Any

from torchkiln.lowering.functions import stock
from torchkiln.lowering.functions.exponential import LN2, exp, exp2, ln2_parts, log2, split_exponent
from torchkiln.lowering.functions.floats import (
    INF,
    NAN,
    exact_product,
    is_finite,
    is_inf,
    is_whole,
    polynomial,
    round_even,
    sign_bit,
    sqrt,
)
from torchkiln.lowering.ir.dtypes import float64
from torchkiln.lowering.ir.index import Size
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.scalar import Complex, Scalar, const, fma, fold, maximum, where

_LARGEST_PRODUCT = 8  # a whole exponent up to this is cheaper, and no less exact, as multiplications


@stock.in_portable_linalg(stock.hypot)
def hypot(a: Scalar, b: Scalar) -> Scalar:
    if a.dtype.bits == 32:
        x, y = a.to(float64), b.to(float64)
        length = sqrt(fma(x, x, y * y)).to(a.dtype)
    else:
        large = maximum(abs(a), abs(b))
        scale = where(large > 2.0**500, 2.0**-600, where(large < 2.0**-500, 2.0**600, const(1, float64)))
        x, y = a * scale, b * scale
        length = sqrt(fma(x, x, y * y)) / scale
    return where(is_inf(a) | is_inf(b), INF, length)


def magnitude(x: Any) -> Scalar:
    return hypot(x.real, x.imag) if isinstance(x, Complex) else abs(x)


def repeated_product(x: Any, count: int) -> Any:
    if count == 1:
        return x
    half = repeated_product(x, count // 2)
    return half * half * x if count % 2 else half * half


def _by_squaring(x: Scalar, n: Scalar, bits: int) -> Scalar:
    def step(_: Size, result: Scalar, square: Scalar, rest: Scalar) -> list[Scalar]:
        return [where((rest & 1).ne(0), result * square, result), square * square, rest >> 1]

    return fold(bits, [const(1, x.dtype), x, n], step)[0]


def _integer_power(x: Scalar, n: Scalar) -> Scalar:
    if n.op is Opcode.CONST and n.number >= 0:
        return repeated_product(x, int(n.number)) if n.number else const(1, x.dtype)
    if x.dtype.kind == "bool":
        return x | ~n
    inverse = where(abs(x).eq(1), where((n & 1).ne(0), x, 1), 0)
    return where(n < 0, inverse, _by_squaring(x, n, x.dtype.bits))


def _sum_and_error(large: Scalar, small: Scalar) -> tuple[Scalar, Scalar]:
    total = large + small
    return total, small - (total - large)


def _long_log(x: Scalar) -> tuple[Scalar, Scalar]:
    """log(x) as a sum of two f64, since a large exponent magnifies its last digits."""
    mantissa, exponent = split_exponent(x)
    f, e = mantissa - 1, exponent.to(float64)
    bottom, bottom_error = _sum_and_error(const(2, float64), f)
    s = f / bottom
    product, product_error = exact_product(s, bottom)
    s_error = (f - product - product_error - s * bottom_error) / bottom
    series = polynomial(s * s, [2 / (2 * k + 3) for k in range(12)]) * (s * s) * s
    high, low = ln2_parts(x)
    total, error = _sum_and_error(e * high, 2 * s)
    return _sum_and_error(total, error + fma(e, low, fma(2 * s_error, fma(s, s, 1), series)))


@stock.in_portable_linalg(stock.positive_power)
def _positive_power(x: Scalar, y: Scalar) -> Scalar:
    if x.dtype.bits == 32:
        return exp2(y.to(float64) * log2(x.to(float64))).to(x.dtype)
    high, low = _long_log(x)
    product, error = exact_product(y, high)
    rough = y * log2(x) * LN2
    in_range = abs(rough) < 750
    value = exp(where(in_range, product, rough))
    value = where(in_range & is_finite(value), fma(value, fma(y, low, error), value), value)
    # A whole power that an f64 can hold must come out exactly: users round it down.
    whole = round_even(value)
    return where(is_whole(x) & is_whole(y) & (y > 0) & (whole < 2.0**46), whole, value)


def _known_power(x: Scalar, y: float) -> Scalar | None:
    if y == 0:
        return const(1, x.dtype)
    if abs(y) == 0.5 or (y.is_integer() and -2 <= y <= _LARGEST_PRODUCT):
        value = sqrt(x) if abs(y) == 0.5 else repeated_product(x, int(abs(y)))
        return value if y > 0 else 1 / value
    return None


def power(x: Scalar, y: Scalar) -> Scalar:
    if not x.dtype.is_float:
        return _integer_power(x, y)
    if y.op is Opcode.CONST and (known := _known_power(x, y.number)) is not None:
        return known
    if x.op is Opcode.CONST and x.number > 0 and math.log2(x.number) in (1, -1):
        return exp2(y * math.log2(x.number))
    value = where(abs(x).eq(1) & is_inf(y), 1, _positive_power(abs(x), y))
    value = where(sign_bit(x) & is_whole(y) & ~is_whole(y * 0.5), -value, value)
    value = where((x < 0) & is_finite(x) & ~is_whole(y), NAN, value)
    return where(x.eq(1) | y.eq(0), 1, value)
