"""Exponentials and logarithms, and the functions that are a step away from them."""

from __future__ import annotations

import math

from torchkiln.lowering.functions import coefficients, stock
from torchkiln.lowering.functions.floats import (
    INF,
    NAN,
    at_least,
    at_most,
    between,
    bits_of,
    by_width,
    copysign,
    exponent_bias,
    fraction_bits,
    is_finite,
    polynomial,
    sqrt,
)
from torchkiln.lowering.ir import dtypes
from torchkiln.lowering.ir.scalar import Scalar, const, fma, where

LN2 = math.log(2)


def ln2_parts(x: Scalar) -> tuple[float, float]:
    """ln 2 as a sum. The first part is short, so its product with any exponent is exact."""
    return by_width(x, (355 / 512, LN2 - 355 / 512), (2977044472 / 2**32, -4.2009150726810846e-11))


def _nearest_power(x: Scalar, rate: float, offset: int = 0) -> tuple[Scalar, Scalar]:
    """n = round(rate * x) and 2^(n + offset). Adding a large number rounds, and leaves n in the lowest bits."""
    shifter = 1.5 * 2.0 ** fraction_bits(x) + exponent_bias(x) + offset
    shifted = fma(x, rate, shifter)
    return shifted - shifter, (bits_of(shifted) << fraction_bits(x)).bitcast(x.dtype)


def _twice_exp(r: Scalar, rate: float) -> Scalar:
    terms = (1.0, *coefficients.EXP[r.dtype.bits])
    return polynomial(r, [2 * term * rate**power for power, term in enumerate(terms)])


def exp_factors(x: Scalar, sign: int = 1) -> tuple[Scalar, Scalar]:
    """Two numbers whose product is exp(sign * x). The power of two is halved, so that the largest results fit."""
    x = between(x, *sorted(sign * limit for limit in by_width(x, (-87.5, 89.0), (-708.5, 710.0))))
    n, scale = _nearest_power(x, sign / LN2, -1)
    high, low = ln2_parts(x)
    return _twice_exp(fma(n, -sign * low, fma(n, -sign * high, x)), sign), scale


def softmax_exp(x: Scalar) -> Scalar:
    """exp(x) for x <= 80, and zero where that is denormal. Its relative error grows with the distance from 0."""
    x = at_least(x, -88.0)
    n, scale = _nearest_power(x, 1 / LN2)
    return polynomial(fma(n, -LN2, x), (1.0, *coefficients.EXP[x.dtype.bits])) * scale


def _scaled(twice: Scalar, n: Scalar, is_zero: Scalar) -> Scalar:
    """twice * 2^(n - 1), in two steps, since a float holds neither the smallest of those powers nor the largest.

    A zero comes from a factor of zero: a product that underflows is slow on some CPUs, and masks make many of them.
    """
    half, first = _nearest_power(n, 0.5)
    return twice * first * where(is_zero, 0.0, _nearest_power(n - half, 1.0, -1)[1])


@stock.in_portable_linalg(stock.exp)
def exp(x: Scalar) -> Scalar:
    lowest, highest = by_width(x, (-103.98, 89.0), (-745.14, 710.0))
    bounded, (high, low) = between(x, lowest, highest), ln2_parts(x)
    n = _nearest_power(bounded, 1 / LN2)[0]
    return _scaled(_twice_exp(fma(n, -low, fma(n, -high, bounded)), 1), n, x < lowest)


@stock.in_portable_linalg(stock.exp2)
def exp2(x: Scalar) -> Scalar:
    lowest = -float(exponent_bias(x) + fraction_bits(x))
    bounded = between(x, lowest, exponent_bias(x) + 1.0)
    n = _nearest_power(bounded, 1.0)[0]
    return _scaled(_twice_exp(bounded - n, LN2), n, x <= lowest)


def _expm1_in_range(x: Scalar) -> Scalar:
    n, scale = _nearest_power(x, 1 / LN2)
    high, low = ln2_parts(x)
    r = fma(n, -low, fma(n, -high, x))
    return fma(fma(r * r, polynomial(r, coefficients.EXPM1), r), scale, scale - 1)


@stock.in_portable_linalg(stock.expm1)
def expm1(x: Scalar) -> Scalar:
    return where(x > 40, exp(x), where(x.eq(0), x, _expm1_in_range(between(x, -40.0, 40.0))))


@stock.in_portable_linalg(stock.one_plus_exp_of_minus)
def one_plus_exp_of_minus(x: Scalar) -> Scalar:
    return fma(*exp_factors(x, -1), 1.0)


def sigmoid(x: Scalar) -> Scalar:
    return 1 / one_plus_exp_of_minus(x)


@stock.in_portable_linalg(stock.tanh)
def tanh(x: Scalar) -> Scalar:
    """e / (e + 2) for e = expm1(2 |x|), with the doubling folded into the constants."""
    a = at_most(abs(x), 20.0)
    n, scale = _nearest_power(a, 2 / LN2)
    r = fma(n, -LN2 / 2, a)  # its error grows with n, but tanh flattens faster
    terms = [term * 2.0 ** (power + 1) for power, term in enumerate((1.0, *coefficients.EXPM1[x.dtype.bits]))]
    e = fma(polynomial(r, terms), r * scale, scale - 1)
    return copysign(e / (e + 2), x)


def half_exp(x: Scalar) -> Scalar:
    """exp(x) / 2, also where exp(x) itself overflows."""
    root = exp(x * 0.5)
    return root * 0.5 * root


def sinh(x: Scalar) -> Scalar:
    e = _expm1_in_range(at_most(abs(x), 40.0))
    return copysign(where(abs(x) > 40, half_exp(abs(x)), (e + e / (e + 1)) * 0.5), x)


def cosh(x: Scalar) -> Scalar:
    e = exp(abs(x))
    return where(abs(x) > 40, half_exp(abs(x)), fma(e, 0.5, 0.5 / e))


def split_exponent(x: Scalar, lowest: float = math.sqrt(0.5)) -> tuple[Scalar, Scalar]:
    """m in [lowest, 2 lowest) and the int32 e with x = m * 2^e, for a positive x."""
    width = fraction_bits(x)
    subnormal = bits_of(x) < (1 << width)
    # A subnormal number has no leading one. Its bits, as an integer, are a multiple of it.
    as_integer = (bits_of(x) | bits_of(const(2.0**width, x.dtype))).bitcast(x.dtype) - 2.0**width
    bits = bits_of(where(subnormal, as_integer, x))
    exponent = (bits - bits_of(const(lowest, x.dtype))) >> width
    mantissa, exponent = (bits - (exponent << width)).bitcast(x.dtype), exponent.to(dtypes.int32)
    return mantissa, where(subnormal, exponent - (exponent_bias(x) + width - 1), exponent)


def _log_parts(x: Scalar) -> tuple[Scalar, Scalar]:
    """log(m) and e, where x = m * 2^e."""
    mantissa, exponent = split_exponent(x)
    f = mantissa - 1
    s = f / (mantissa + 1)
    return fma(s, fma(s * s, polynomial(s * s, coefficients.LOG), -f), f), exponent.to(x.dtype)


def with_log_limits(x: Scalar, value: Scalar) -> Scalar:
    ordinary = (bits_of(x) > 0) & is_finite(x)
    return where(ordinary, value, where(x.eq(0), -INF, where(x > 0, x, NAN)))


@stock.in_portable_linalg(stock.log)
def log(x: Scalar) -> Scalar:
    small, exponent = _log_parts(x)
    high, low = ln2_parts(x)
    return with_log_limits(x, fma(exponent, high, fma(exponent, low, small)))


@stock.in_portable_linalg(stock.log2)
def log2(x: Scalar) -> Scalar:
    small, exponent = _log_parts(x)
    return with_log_limits(x, fma(small, 1 / LN2, exponent))


@stock.in_portable_linalg(stock.log1p)
def log1p(x: Scalar) -> Scalar:
    u = x + 1
    lost = (x - (u - 1)) / u
    return where(u.eq(1), x, log(u) + where(is_finite(lost), lost, 0))


def asinh(x: Scalar) -> Scalar:
    a = abs(x)
    huge = a > 1e9
    return copysign(
        log1p(where(huge, a - 1, a + a * a / (1 + sqrt(fma(a, a, 1))))) + where(huge, const(LN2, x.dtype), 0), x
    )


def acosh(x: Scalar) -> Scalar:
    t, huge = x - 1, x > 1e9
    value = log1p(where(huge, t, t + sqrt(t * (x + 1)))) + where(huge, const(LN2, x.dtype), 0)
    return where(x < 1, NAN, value)


def atanh(x: Scalar) -> Scalar:
    a = abs(x)
    return where(a > 1, NAN, copysign(0.5 * log1p(2 * a / (1 - a)), x))


def log10(x: Scalar) -> Scalar:
    """Exact at the powers of ten, which users round down."""
    small, exponent = _log_parts(x)
    high = 1233 / 4096  # a short log10(2)
    low = 4.605038981195214e-06
    return with_log_limits(x, fma(exponent, high, fma(small, 1 / math.log(10), exponent * low)))
