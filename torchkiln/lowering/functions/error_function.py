"""The error function and its kin."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from torchkiln.lowering.functions import coefficients, stock
from torchkiln.lowering.functions.exponential import exp, log, one_plus_exp_of_minus
from torchkiln.lowering.functions.floats import INF, NAN, at_most, copysign, in_double, polynomial, sqrt, upper_half
from torchkiln.lowering.ir.index import Size
from torchkiln.lowering.ir.scalar import Scalar, const, fma, fold, where

_ROOT_PI, _ROOT_HALF = math.sqrt(math.pi), math.sqrt(0.5)


def _minus_tail(start: float, a: Scalar, root: Mapping[int, Sequence[float]], limit: float) -> Scalar:
    """start - root(a)^8. The eighth root of a bell's tail is nearly a polynomial, so this needs no exp or division."""
    p = polynomial(at_most(a, limit), root)
    fourth = (p * p) * (p * p)
    return fma(-fourth, fourth, start)


def _exp_of_square(a: Scalar, sign: float) -> Scalar:
    """exp(sign * a^2), without the error of rounding the square."""
    a = at_most(a, 40.0)
    high = upper_half(a)
    return exp(high * high * sign) * exp((a - high) * (a + high) * sign)


def _positive_erfcx(a: Scalar) -> Scalar:
    bounded = at_most(a, 1e30)
    return polynomial((bounded - 3) / (bounded + 3), coefficients.ERFCX) * 0.5 / (a + 0.5)


def erfcx(x: Scalar) -> Scalar:
    positive = _positive_erfcx(abs(x))
    return where(x < 0, 2 * _exp_of_square(abs(x), 1.0) - positive, positive)


def erfc(x: Scalar) -> Scalar:
    tail = _positive_erfcx(abs(x)) * _exp_of_square(abs(x), -1.0)
    return where(abs(x) < 0.25, 1 - _small_erf(x), where(x < 0, 2 - tail, tail))


def _small_erf(x: Scalar) -> Scalar:
    return x * polynomial(x * x, coefficients.ERF)


@stock.in_portable_linalg(stock.erf)
def erf(x: Scalar) -> Scalar:
    a = abs(x)
    if x.dtype.bits == 32:
        large = _minus_tail(1.0, a, coefficients.ERF_TAIL, 4.0)
    else:
        large = 1 - _positive_erfcx(a) * exp(-a * a)
    return where(a < 1, _small_erf(x), copysign(large, x))


@stock.in_portable_linalg(stock.gelu)
def gelu(x: Scalar) -> Scalar:
    if x.dtype.bits == 64:
        return x * 0.5 * (1 + erf(x * _ROOT_HALF))
    return fma(abs(x), _minus_tail(0.5, abs(x), coefficients.GELU_TAIL, 5.8), x * 0.5)


@stock.in_portable_linalg(stock.tanh_gelu)
def tanh_gelu(x: Scalar) -> Scalar:
    if x.dtype.bits == 64:
        return x / one_plus_exp_of_minus(x * fma(x * x, 0.044715, 1) * math.sqrt(8 / math.pi))
    return fma(abs(x), _minus_tail(0.5, abs(x), coefficients.TANH_GELU_TAIL, 5.3), x * 0.5)


def _inverse_erf(a: Scalar, rest: Scalar) -> Scalar:
    """The y with erf(y) = a and erfc(y) = rest, in f64. The smaller of the two decides."""
    log_rest = log(rest)
    log_gap = log_rest + log(1 + a)
    middle = 2 / (math.pi * 0.147) + log_gap * 0.5
    central = a < 0.5
    guess = where(central, a * (_ROOT_PI / 2), sqrt(sqrt(middle * middle - log_gap / 0.147) - middle))  # Winitzki's

    def newton(_: Size, y: Scalar) -> list[Scalar]:
        scaled = _positive_erfcx(y)
        step = where(central, (a - _small_erf(y)) * exp(y * y), (log(scaled) - y * y - log_rest) * scaled)
        return [fma(step, _ROOT_PI / 2, y)]

    return where(rest > 0, fold(4, [guess], newton)[0], where(rest.eq(0), const(INF, a.dtype), NAN))


@in_double
def erfinv(x: Scalar) -> Scalar:
    return copysign(_inverse_erf(abs(x), 1 - abs(x)), x)


@in_double
def ndtri(p: Scalar) -> Scalar:
    return copysign(_inverse_erf(abs(2 * p - 1), 2 * where(p < 0.5, p, 1 - p)), p - 0.5) * math.sqrt(2)
