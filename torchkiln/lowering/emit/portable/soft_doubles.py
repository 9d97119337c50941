"""IEEE arithmetic on the bits of an f64, in integers. Results are rounded to nearest; a subnormal f64 counts as zero.

Each function takes and gives Scalars of uint64 that hold those bits.
"""

from __future__ import annotations

import struct
from collections.abc import Callable
from typing import NamedTuple

from torchkiln.lowering.ir.dtypes import DType, bool_, float32, float64, int64, uint32, uint64
from torchkiln.lowering.ir.index import Size
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.scalar import Scalar, apply, const, fold, maximum, minimum, scalar, where

_FRACTION, _BIAS, _SIGN = 52, 1023, 1 << 63
_TOP = 62  # the leading bit of a significand that is about to be rounded


def bits_of(number: float) -> Scalar:
    return const(struct.unpack("Q", struct.pack("d", number))[0], uint64)


_INF, _NAN = bits_of(float("inf")), bits_of(float("nan"))


class _Parts(NamedTuple):
    """A finite number is `significand * 2 ** (exponent - 52)`."""

    sign: Scalar  # in its place
    magnitude: Scalar
    exponent: Scalar
    significand: Scalar

    @property
    def is_zero(self) -> Scalar:
        return self.significand.eq(0)

    @property
    def is_inf(self) -> Scalar:
        return self.magnitude.eq(_INF)

    @property
    def is_nan(self) -> Scalar:
        return self.magnitude > _INF


def _parts(x: Scalar) -> _Parts:
    magnitude = x & (_SIGN - 1)
    field = magnitude >> _FRACTION
    significand = where(field.eq(0), 0, (x & (1 << _FRACTION) - 1) | 1 << _FRACTION)
    return _Parts(x & _SIGN, magnitude, field.to(int64) - _BIAS, significand)


def _shifted_right(significand: Scalar, count: Scalar) -> Scalar:
    """The lowest bit of the result says whether any that were dropped were set."""
    count = minimum(maximum(count, 0), 63).to(uint64)
    kept = significand >> count
    return kept | (kept << count).ne(significand).to(uint64)


def _normalized(exponent: Scalar, significand: Scalar) -> tuple[Scalar, Scalar]:
    for count in (32, 16, 8, 4, 2, 1):
        is_short = significand < 1 << _TOP + 1 - count
        significand, exponent = (
            where(is_short, significand << count, significand),
            where(is_short, exponent - count, exponent),
        )
    return exponent, significand


def _rounded(exponent: Scalar, significand: Scalar, fraction: int = _FRACTION, bias: int = _BIAS) -> Scalar:
    """The magnitude of `significand * 2 ** (exponent - _TOP)`, in the format that the last two arguments describe."""
    dropped, field = _TOP - fraction, exponent + (bias - 1)
    aligned = _shifted_right(significand, -field)
    kept = (aligned + ((1 << dropped - 1) - 1) + (aligned >> dropped & 1)) >> dropped
    magnitude = (minimum(maximum(field, 0), 2 * bias).to(uint64) << fraction) + kept  # the leading bit adds one
    return where(significand.eq(0), 0, minimum(magnitude, 2 * bias + 1 << fraction))


def _after_carry(exponent: Scalar, significand: Scalar) -> Scalar:
    """As `_rounded`, where the leading bit is `_TOP` or the one below."""
    is_short = significand < 1 << _TOP
    return _rounded(where(is_short, exponent - 1, exponent), where(is_short, significand << 1, significand))


def add(x: Scalar, y: Scalar) -> Scalar:
    is_swapped = (x & _SIGN - 1) < (y & _SIGN - 1)
    a, b = _parts(where(is_swapped, y, x)), _parts(where(is_swapped, x, y))
    large, small = a.significand << 9, _shifted_right(b.significand << 9, a.exponent - b.exponent)
    total = where(a.sign.eq(b.sign), large + small, large - small)
    finite = where(total.eq(0), a.sign & b.sign, a.sign | _rounded(*_normalized(a.exponent + 1, total)))
    is_nan = a.is_nan | (b.is_inf & a.sign.ne(b.sign))
    return where(is_nan, _NAN, where(a.is_inf, a.sign | _INF, finite))


def multiply(x: Scalar, y: Scalar) -> Scalar:
    a, b = _parts(x), _parts(y)
    (a_high, a_low), (b_high, b_low) = ((each >> 26, each & (1 << 26) - 1) for each in (a.significand, b.significand))
    low = a_low * b_low
    middle = a_high * b_low + a_low * b_high + (low >> 26)
    is_inexact = (middle & (1 << 17) - 1 | low & (1 << 26) - 1).ne(0)
    significand = (a_high * b_high << 9) + (middle >> 17) | is_inexact.to(uint64)
    magnitude = where(a.is_inf | b.is_inf, _INF, _after_carry(a.exponent + b.exponent + 1, significand))
    is_nan = a.is_nan | b.is_nan | (a.is_inf & b.is_zero) | (a.is_zero & b.is_inf)
    return where(is_nan, _NAN, a.sign ^ b.sign | magnitude)


def divide(x: Scalar, y: Scalar) -> Scalar:
    a, b = _parts(x), _parts(y)
    quotient, rest, divisor = const(0, uint64), a.significand, maximum(b.significand, 1)
    for count in (10, 10, 10, 10, 11, 11):
        digits = (rest << count) / divisor
        quotient, rest = (quotient << count) + digits, (rest << count) - digits * divisor
    finite = _after_carry(a.exponent - b.exponent, quotient | rest.ne(0).to(uint64))
    magnitude = where(a.is_inf | b.is_zero, _INF, where(b.is_inf, 0, finite))
    is_nan = a.is_nan | b.is_nan | (a.is_inf & b.is_inf) | (a.is_zero & b.is_zero)
    return where(is_nan, _NAN, a.sign ^ b.sign | magnitude)


def sqrt(x: Scalar) -> Scalar:
    def next_bit(turn: Size, root: Scalar, rest: Scalar) -> list[Scalar]:
        bit = const(1 << 55, uint64) >> scalar(turn, uint64)
        trial = 2 * root + bit
        fits = rest >= trial
        return [where(fits, root + bit, root), where(fits, rest - trial, rest) << 1]

    a = _parts(x)
    root, rest = fold(56, [const(0, uint64), a.significand << (3 + (a.exponent & 1)).to(uint64)], next_bit)
    finite = _rounded(a.exponent >> 1, root << _TOP - 55 | rest.ne(0).to(uint64))
    return where(a.is_zero, a.sign, where(a.is_nan | a.sign.ne(0), _NAN, where(a.is_inf, _INF, finite)))


def _whole(rounds_away: Callable[[_Parts, Scalar, Scalar], Scalar]) -> Callable[[Scalar], Scalar]:
    """`rounds_away` is given the number, its fraction and the unit, both as multiples of its last place."""

    def rounded(x: Scalar) -> Scalar:
        a = _parts(x)
        unit = const(1, uint64) << minimum(maximum(_FRACTION - a.exponent, 0), 54).to(uint64)
        fraction = a.significand & unit - 1
        is_away = fraction.ne(0) & rounds_away(a, fraction, unit)
        small = a.sign | where(is_away, bits_of(1.0), 0)
        return where(a.exponent < 0, small, x - fraction + where(is_away, unit, 0))

    return rounded


def _is_past_half(a: _Parts, fraction: Scalar, unit: Scalar) -> Scalar:
    return 2 * fraction + (a.significand & unit).ne(0).to(uint64) > unit


def _compared(op: Opcode) -> Callable[[Scalar, Scalar], Scalar]:
    def compare(x: Scalar, y: Scalar) -> Scalar:
        a, b = _parts(x), _parts(y)
        left, right = (where(each.sign.eq(0), each.magnitude, -each.magnitude).to(int64) for each in (a, b))
        is_unordered = a.is_nan | b.is_nan
        return apply(op, left, right) | is_unordered if op is Opcode.NE else apply(op, left, right) & ~is_unordered

    return compare


_less = _compared(Opcode.LT)

OPERATIONS: dict[Opcode, Callable[..., Scalar]] = {
    Opcode.ADD: add,
    Opcode.SUB: lambda x, y: add(x, y ^ _SIGN),
    Opcode.MUL: multiply,
    Opcode.DIV: divide,
    Opcode.FMA: lambda x, y, z: add(multiply(x, y), z),
    Opcode.SQRT: sqrt,
    Opcode.NEG: lambda x: x ^ _SIGN,
    Opcode.ABS: lambda x: x & _SIGN - 1,
    Opcode.COPYSIGN: lambda x, y: x & _SIGN - 1 | y & _SIGN,
    Opcode.TRUNC: _whole(lambda a, *_: const(False, bool_)),
    Opcode.FLOOR: _whole(lambda a, *_: a.sign.ne(0)),
    Opcode.CEIL: _whole(lambda a, *_: a.sign.eq(0)),
    Opcode.ROUND: _whole(_is_past_half),
    Opcode.FAST_MIN: lambda x, y: where(_less(x, y), x, y),
    Opcode.FAST_MAX: lambda x, y: where(_less(y, x), x, y),
    Opcode.MIN: lambda x, y: where(_parts(x).is_nan | _less(x, y), x, y),
    Opcode.MAX: lambda x, y: where(_parts(x).is_nan | _less(y, x), x, y),
    **{op: _compared(op) for op in (Opcode.LT, Opcode.LE, Opcode.EQ, Opcode.NE)},
}


def from_number(x: Scalar) -> Scalar:
    """Of an f32, an integer or a bool."""
    if x.dtype is float32:
        bits = x.bitcast(uint32).to(uint64)
        field, fraction = bits >> 23 & 0xFF, bits & (1 << 23) - 1
        significand = where(field.eq(0), fraction, fraction | 1 << 23)
        finite = _rounded(*_normalized(maximum(field, 1).to(int64) + (_TOP - 150), significand))
        return bits >> 31 << 63 | where(field.eq(0xFF), _INF | fraction << 29, finite)
    is_negative = x < 0 if x.dtype.kind == "signed" else const(False, bool_)
    magnitude = where(is_negative, -x.to(uint64), x.to(uint64))
    excess = (magnitude >> 63).to(int64)
    return is_negative.to(uint64) << 63 | _rounded(*_normalized(excess + _TOP, _shifted_right(magnitude, excess)))


def to_number(x: Scalar, dtype: DType) -> Scalar:
    """As an f32, or as an integer that is rounded toward zero."""
    a = _parts(x)
    if dtype is float32:
        magnitude = where(a.is_nan, 0x7FC00000, _rounded(a.exponent, a.significand << _TOP - _FRACTION, 23, 127))
        return (a.sign >> 32 | magnitude).to(uint32).bitcast(float32)
    whole = a.significand << 11 >> minimum(maximum(63 - a.exponent, 0), 63).to(uint64)
    whole = where(a.exponent < 0, 0, where(a.exponent > 62 + (dtype is uint64), _SIGN, whole))
    return where(a.sign.eq(0), whole, -whole).to(dtype)


def as_native(x: Scalar) -> Scalar:
    """The true f64, for a Python float that is returned. A compiler that turns f64 into f32 gives its nearest f32."""
    a = _parts(x)
    value, steps = a.significand.to(int64).to(float64) * 2.0**-_FRACTION, abs(a.exponent)
    for bit in range(10):
        factor = where(a.exponent < 0, const(2.0 ** -(1 << bit), float64), 2.0 ** (1 << bit))
        value = where((steps >> bit & 1).eq(0), value, value * factor)
    value = where(a.is_nan, float("nan"), where(a.is_inf, float("inf"), value))
    return where(a.sign.eq(0), value, -value)
