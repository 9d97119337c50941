"""Bessel functions of orders 0 and 1, and Airy's: a power series near zero and a fit beyond it, in f64."""

from __future__ import annotations

import math

import numpy as np

from torchkiln.lowering.functions import coefficients
from torchkiln.lowering.functions.exponential import exp, log
from torchkiln.lowering.functions.floats import INF, NAN, is_inf, polynomial, sqrt
from torchkiln.lowering.functions.trigonometry import cos, sin
from torchkiln.lowering.ir.scalar import Scalar, where

_NAMES = {0: "0", 1: "1", 1 / 3: "THIRD"}


def _fitted(letter: str, order: float, t: Scalar) -> Scalar:
    return polynomial(t, getattr(coefficients, f"BESSEL_{letter}_{_NAMES[order]}")[64])


def _series(order: int, x: Scalar, sign: int, count: int, with_digammas: bool = False) -> Scalar:
    """J's series for a `sign` of -1, and I's for 1. Those of Y and K have digammas as further factors."""

    def term(k: int) -> float:
        digammas = sum(1 / i for n in (k, k + order) for i in range(1, n + 1)) - 2 * np.euler_gamma
        return (digammas if with_digammas else 1) * sign**k / (math.factorial(k) * math.factorial(k + order))

    total = polynomial(x * x * 0.25, [term(k) for k in range(count)])
    return total * x * 0.5 if order else total


def _waves(order: float, x: Scalar) -> tuple[Scalar, Scalar]:
    """J and Y for x >= 5."""
    t, lag = 50 / (x * x) - 1, (order / 2 + 0.25) * math.pi
    p, q, size = _fitted("P", order, t), _fitted("Q", order, t) / x, sqrt(2 / math.pi / x)
    cosine = cos(x) * math.cos(lag) + sin(x) * math.sin(lag)
    sine = sin(x) * math.cos(lag) - cos(x) * math.sin(lag)
    return size * (p * cosine - q * sine), size * (p * sine + q * cosine)


def _with_parity(order: int, x: Scalar, value: Scalar) -> Scalar:
    return where(x < 0, -value, value) if order else value


def _for_positive(x: Scalar, at_zero: float, value: Scalar) -> Scalar:
    return where(x.eq(0), at_zero, where(x < 0, NAN, value))


def first_kind(order: int, x: Scalar) -> Scalar:
    return where(abs(x) < 5, _series(order, x, -1, 19), _with_parity(order, x, _waves(order, abs(x))[0]))


def second_kind(order: int, x: Scalar) -> Scalar:
    near = 2 * log(x * 0.5) * _series(order, x, -1, 19) - _series(order, x, -1, 19, True) - 2 * order / x
    return _for_positive(x, -INF, where(x < 5, near / math.pi, _waves(order, x)[1]))


def modified_first_kind(order: int, x: Scalar, scaled: bool = False) -> Scalar:
    a, terms = abs(x), [1 / math.sqrt(2 * math.pi)]
    for k in range(1, 22):
        terms.append(terms[-1] * ((2 * k - 1) ** 2 - 4 * order**2) / (8 * k))
    near, far = _series(order, a, 1, 36), polynomial(1 / a, terms) / sqrt(a)
    value = where(a < 20, near * exp(-a), far) if scaled else where(a < 20, near, far * exp(a))
    return _with_parity(order, x, value)


def _scaled_decay(order: float, x: Scalar) -> Scalar:
    """K(x) exp(x) for x >= 2."""
    return _fitted("K", order, 4 / x - 1) / sqrt(x)


def modified_second_kind(order: int, x: Scalar, scaled: bool = False) -> Scalar:
    near = 0.5 * _series(order, x, 1, 13, True) - log(x * 0.5) * _series(order, x, 1, 13)
    near, far = 1 / x - near if order else near, _scaled_decay(order, x)
    return _for_positive(x, INF, where(x < 2, near * exp(x), far) if scaled else where(x < 2, near, far * exp(-x)))


def airy(x: Scalar) -> Scalar:
    even, odd = [3 ** (-2 / 3) / math.gamma(2 / 3)], [-(3 ** (-1 / 3)) / math.gamma(1 / 3)]
    for n in range(3, 60, 3):
        even.append(even[-1] / (n * (n - 1)))
        odd.append(odd[-1] / (n * (n + 1)))
    near = polynomial(x * x * x, even) + x * polynomial(x * x * x, odd)
    root = sqrt(abs(x))
    phase = abs(x) * root * 2 / 3
    first, second = _waves(1 / 3, phase)
    falling = _scaled_decay(1 / 3, phase) * exp(-phase) * root / (math.pi * math.sqrt(3))
    waving = (first - second / math.sqrt(3)) * root * 0.5
    return where(is_inf(x), NAN, where(x > 2.1, falling, where(x < -3.9, waving, near)))


def spherical(x: Scalar) -> Scalar:
    return where(is_inf(x), 0, where(x.eq(0), 1, sin(x) / x))
