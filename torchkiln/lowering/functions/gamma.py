"""The gamma function's family. Each steps, in the widest float, to where an asymptotic series holds."""

from __future__ import annotations

import math
from fractions import Fraction

import numpy as np

from torchkiln.lowering.functions.exponential import exp, log, log1p
from torchkiln.lowering.functions.floats import (
    INF,
    NAN,
    ceil,
    copysign,
    in_double,
    is_inf,
    is_whole,
    polynomial,
    sqrt,
    widened,
)
from torchkiln.lowering.functions.powers import power
from torchkiln.lowering.functions.trigonometry import sin, sin_and_cos_of_pi_times
from torchkiln.lowering.ir.index import Size
from torchkiln.lowering.ir.scalar import Scalar, const, fma, fold, minimum, scalar, where
from torchkiln.lowering.ir.tensor import constant

_STEPS = 10


def _even_bernoulli_numbers(count: int) -> dict[int, float]:
    numbers = [Fraction(1)]
    for n in range(1, 2 * count + 1):
        numbers.append(-sum((math.comb(n + 1, k) * number for k, number in enumerate(numbers)), Fraction()) / (n + 1))
    return {n: float(numbers[n]) for n in range(2, 2 * count + 1, 2)}


_BERNOULLI = _even_bernoulli_numbers(9)


def _stirling_correction(x: Scalar) -> Scalar:
    return polynomial(1 / (x * x), [b / (n * (n - 1)) for n, b in _BERNOULLI.items()]) / x


@in_double
def lgamma(x: Scalar) -> Scalar:
    a = where(x < 0, 1 - x, x)
    small = a < _STEPS
    (skipped,) = fold(_STEPS, [const(1, a.dtype)], lambda k, product: [product * (a + k)])
    z = where(small, a + _STEPS, a)
    value = (z - 0.5) * (log(z) - 1) + (0.5 * math.log(2 * math.pi) - 0.5) + _stirling_correction(z)
    value = where(a.eq(1) | a.eq(2), 0, value - log(where(small, skipped, 1)))
    reflected = math.log(math.pi) - log(abs(sin_and_cos_of_pi_times(x)[0])) - value
    return where(is_inf(x), INF, where(x < 0, reflected, value))


@in_double
def digamma(x: Scalar) -> Scalar:
    a = where(x < 0, 1 - x, x)
    (skipped,) = fold(_STEPS, [const(0, a.dtype)], lambda k, total: [total + 1 / (a + k)])
    z = a + _STEPS
    value = log(z) - 0.5 / z - polynomial(1 / (z * z), [0, *(b / n for n, b in _BERNOULLI.items())]) - skipped
    sine, cosine = sin_and_cos_of_pi_times(x)
    reflected = where(is_whole(x), NAN, value - math.pi * cosine / sine)
    return where(x.eq(0), copysign(INF, -x), where(x < 0, reflected, value))


def _positive_zeta(s: Scalar, q: Scalar) -> Scalar:
    """The first terms, then Euler and Maclaurin's formula for the rest."""

    def add_term(k: Size, total: Scalar, last: Scalar) -> list[Scalar]:
        return [total + last, power(q + k, -s)]

    zero = const(0, q.dtype)
    total, last = fold(_STEPS + 1, [zero, zero], add_term)
    z, series = q + _STEPS, zero
    for n, bernoulli in reversed(_BERNOULLI.items()):
        series = fma(series, (s + (n - 1)) * (s + n) / (z * z), bernoulli / math.factorial(n))
    return total + where(last.eq(0), 0, last * (z / (s - 1) + 0.5 + series * s / z))


@in_double
def zeta(s: Scalar, q: Scalar) -> Scalar:
    """Hurwitz's. The terms with a negative base are a difference of two sums with positive ones."""
    fraction = q + ceil(-q)
    mirrored = _positive_zeta(s, 1 - fraction) - _positive_zeta(s, 1 - q)
    value = _positive_zeta(s, where(q > 0, q, fraction)) + where(q > 0, 0, where(is_whole(s / 2), mirrored, -mirrored))
    value = where(q <= 0, where(is_whole(q), INF, where(is_whole(s), value, NAN)), value)
    overflows = (s > 2.5e13) & (q > 1)  # eager's series then multiplies zero by infinity
    return where(s.eq(1), INF, where((s < 1) | q.eq(INF) | overflows, NAN, value))


def _trigamma(x: Scalar) -> Scalar:
    """Like eager's, the reflection rounds pi x, so that the negative poles are large but finite."""
    q = widened(where(x < 0.5, 1 - x, x))
    value = _positive_zeta(const(2, q.dtype), q).to(x.dtype)
    sine = sin(x * math.pi)
    return where(x < 0.5, math.pi**2 / (sine * sine) - value, value)


def polygamma(order: int, x: Scalar) -> Scalar:
    if order == 0:
        return digamma(x)
    if order == 1:
        return _trigamma(x)
    factor = (-1) ** (order + 1) * (float(math.factorial(order)) if order <= 170 else INF)
    return (zeta(const(order + 1, widened(x).dtype), widened(x)) * factor).to(x.dtype)


def _lower_by_series(a: Scalar, x: Scalar) -> Scalar:
    def step(k: Size, total: Scalar, term: Scalar) -> list[Scalar]:
        term = term * x / (a + (k + 1))
        return [total + term, term]

    return fold(120, [const(1, a.dtype)] * 2, step)[0] / a


def _upper_by_fraction(a: Scalar, x: Scalar, depth: int = 120) -> Scalar:
    """Legendre's continued fraction, from its far end."""

    def step(i: Size, tail: Scalar) -> list[Scalar]:
        k = scalar(depth - i, a.dtype)
        return [k * (a - k) / (x - a + 2 * k + 1 + tail)]

    return 1 / (x - a + 1 + fold(depth, [const(0, a.dtype)], step)[0])


def _tail_by_quadrature(a: Scalar, x: Scalar) -> Scalar:
    """The density's integral from x away from its peak. For a large `a` the series are slow, but the peak is smooth."""
    rule = constant(np.stack(np.polynomial.legendre.leggauss(40)).astype(a.dtype.numpy))
    peak = a - 1
    start = (x - peak) / peak
    width = minimum(12 / sqrt(peak), 50 * (1 + start) / abs(start * peak))
    half = where(x < a + 1, -minimum(width, 1 + start), width) * 0.5

    def add_node(k: Size, total: Scalar) -> list[Scalar]:
        d = fma(rule.at(0, k) + 1, half, start)
        bend = where(abs(d) < 0.01, polynomial(-d, [-1 / n for n in range(2, 10)]) * d * d, log1p(d) - d)
        return [fma(rule.at(1, k), exp(peak * bend - _stirling_correction(peak)), total)]

    return fold(rule.shape[1], [const(0, a.dtype)], add_node)[0] * abs(half) * sqrt(peak / (2 * math.pi))


def incomplete_gamma(a: Scalar, x: Scalar, upper: bool) -> Scalar:
    """Regularized: the share of the gamma function's integral that lies below x, or above it."""
    dtype, a, x = a.dtype, widened(a), widened(x)
    below = x < a + 1
    tail = exp(a * log(x) - x - lgamma(a)) * where(below, _lower_by_series(a, x), _upper_by_fraction(a, x))
    tail = where(a > 100, _tail_by_quadrature(a, x), tail)
    value = where(below ^ upper, tail, 1 - tail)
    value = where(a.eq(0) | is_inf(x), float(not upper), where(x.eq(0) | is_inf(a), float(upper), value))
    undefined = (a < 0) | (x < 0) | (a.eq(0) & ~(x > 0)) | (is_inf(a) & is_inf(x))
    return where(undefined, NAN, value).to(dtype)
