"""Circular functions and their inverses, right for arguments of any size."""

from __future__ import annotations

import functools
import math

import numpy as np

from torchkiln.lowering.functions import coefficients, stock
from torchkiln.lowering.functions.floats import (
    NAN,
    bits_of,
    copysign,
    is_finite,
    is_inf,
    is_nan,
    polynomial,
    round_even,
    sign_bit,
    sqrt,
)
from torchkiln.lowering.ir.dtypes import float64, int32, int64, uint64
from torchkiln.lowering.ir.index import Size, clamp
from torchkiln.lowering.ir.scalar import Scalar, fma, fold, guard, scalar, where
from torchkiln.lowering.ir.tensor import constant

_PRECISION = 1400  # bits of pi: more than the largest exponent and a window after it
_ORDINARY = 2.0**22  # below this, the number of quarter turns times a 31-bit piece of pi / 2 is exact
_WORD, _WINDOW, _LEADING_WORDS = 32, 6, 2


@functools.cache
def _scaled_pi() -> int:
    """pi * 2^_PRECISION, by Machin's formula."""

    def arccot(n: int) -> int:
        return sum((-1) ** k * ((1 << _PRECISION) // n ** (2 * k + 1) // (2 * k + 1)) for k in range(_PRECISION // 4))

    return 16 * arccot(5) - 4 * arccot(239)


@functools.cache
def _quarter_turn_pieces() -> tuple[float, float, float]:
    first, second = (_scaled_pi() >> (_PRECISION - bits) for bits in (29, 60))
    rest = _scaled_pi() - (second << (_PRECISION - 60))
    return first / 2**30, (second - (first << 31)) / 2**61, rest / (2 << _PRECISION)


@functools.cache
def _two_over_pi_words() -> np.ndarray:
    """Entry k holds 64 bits of 2 / pi, from bit 32 (k - _LEADING_WORDS) after the point."""
    digits = (2 << 2 * _PRECISION) // _scaled_pi()
    ends = [_WORD * (k + 2 - _LEADING_WORDS) for k in range(40)]
    return np.array([(digits >> (_PRECISION - end)) % 2**64 for end in ends], dtype=np.uint64)


def _huge_remainder(x: Scalar) -> tuple[Scalar, Scalar]:
    """Payne and Hanek's reduction: an integer product with just those bits of 2 / pi that matter at x's exponent."""
    table, mask = constant(_two_over_pi_words()), 2**_WORD - 1
    bits = bits_of(abs(x)).bitcast(uint64)
    low, high = bits & mask, ((bits >> _WORD) & (2**20 - 1)) | 2**20
    start = (bits >> 52) - (1075 + 2 - _WORD * _LEADING_WORDS)  # earlier bits give whole turns

    def multiply(i: Size, carry: Scalar, *words: Scalar) -> list[Scalar]:
        place = clamp((start >> 5).as_index() + (_WINDOW - 1) - i, 0, table.shape[0] - 1)
        word = (table.at(place) << (start & 31)) >> _WORD
        column = word * low + (carry & mask)
        return [(column >> _WORD) + (carry >> _WORD) + word * high, column & mask, *words[:-1]]

    _, first, second, third, fourth = fold(_WINDOW, [scalar(0, uint64)] * 5, multiply)
    turns = ((first + 2**29) >> 30).to(int32)
    leading = (((first << _WORD) | second) << 2).bitcast(int64)
    trailing = (((third << _WORD) | fourth) >> 1).bitcast(int64)
    rest = fma(trailing.to(float64), 2.0**-61, leading.to(float64)) * (math.pi / 2**65)
    return where(x < 0, -rest, rest), where(x < 0, -turns, turns)


@stock.in_portable_linalg(stock.quarter_turns)
def _quarter_turns(x: Scalar) -> tuple[Scalar, Scalar]:
    """r in [-pi / 4, pi / 4] and the int32 n with x = r + n pi / 2, up to whole turns."""
    wide, shifter = x.to(float64), 1.5 * 2.0**52
    shifted = fma(wide, 2 / math.pi, shifter)
    first, second, third = _quarter_turn_pieces()
    rest = wide
    for piece in (first, second + third) if x.dtype.bits == 32 else (first, second, third):
        rest = fma(shifted - shifter, -piece, rest)
    huge = (abs(x) > _ORDINARY) & is_finite(x)
    slow_rest, slow_turns = _huge_remainder(wide)
    return guard(huge, slow_rest, rest).to(x.dtype), guard(huge, slow_turns, bits_of(shifted).to(int32))


@stock.in_portable_linalg(stock.sine_and_cosine_near_zero)
def _sine_and_cosine_near_zero(r: Scalar) -> tuple[Scalar, Scalar]:
    square = r * r
    return fma(polynomial(square, coefficients.SIN) * square, r, r), fma(
        polynomial(square, coefficients.COS), square, 1
    )


def _sine_after(r: Scalar, turns: Scalar) -> Scalar:
    sine, cosine = _sine_and_cosine_near_zero(r)
    value = where((turns & 1).eq(0), sine, cosine)
    return where((turns & 2).eq(0), value, -value)


def sin(x: Scalar) -> Scalar:
    return where(x.eq(0), x, _sine_after(*_quarter_turns(x)))


def cos(x: Scalar) -> Scalar:
    r, turns = _quarter_turns(x)
    return _sine_after(r, turns + 1)


def tan(x: Scalar) -> Scalar:
    r, turns = _quarter_turns(x)
    (sine, cosine), even = _sine_and_cosine_near_zero(r), (turns & 1).eq(0)
    return where(x.eq(0), x, where(even, sine, -cosine) / where(even, cosine, sine))


def sin_and_cos_of_pi_times(x: Scalar) -> tuple[Scalar, Scalar]:
    """Exactly zero where they should be."""
    x = x - 2 * round_even(x * 0.5)
    halves = round_even(x * 2)
    r, turns = fma(halves, -0.5, x) * math.pi, where(is_nan(x), 0, halves).to(int32)
    return _sine_after(r, turns), _sine_after(r, turns + 1)


def _first_quadrant_angle(rise: Scalar, run: Scalar) -> Scalar:
    steep = rise > run
    r = where(steep, run, rise) / where(steep, rise, run)
    angle = fma(polynomial(r * r, coefficients.ATAN) * (r * r), r, r)
    return where(steep, math.pi / 2 - angle, angle)


@stock.in_portable_linalg(stock.atan)
def atan(x: Scalar) -> Scalar:
    return copysign(_first_quadrant_angle(abs(x), scalar(1, x.dtype)), x)


def atan2(y: Scalar, x: Scalar) -> Scalar:
    angle = _first_quadrant_angle(abs(y), abs(x))
    angle = where(is_inf(x) & is_inf(y), math.pi / 4, where(y.eq(0), 0, angle))
    return where(is_nan(x), NAN, copysign(where(sign_bit(x), math.pi - angle, angle), y))


def asin(x: Scalar) -> Scalar:
    return copysign(_first_quadrant_angle(abs(x), sqrt((1 - x) * (1 + x))), x)


def acos(x: Scalar) -> Scalar:
    angle = _first_quadrant_angle(sqrt((1 - x) * (1 + x)), abs(x))
    return where(x < 0, math.pi - angle, angle)
