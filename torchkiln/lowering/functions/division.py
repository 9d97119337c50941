"""Remainders and floored quotients, exact for floats of any size."""

from __future__ import annotations

from torchkiln.lowering.functions import stock
from torchkiln.lowering.functions.floats import (
    NAN,
    bits_of,
    copysign,
    floor,
    fraction_bits,
    is_finite,
    is_inf,
    trunc,
    upper_half,
)
from torchkiln.lowering.ir import dtypes
from torchkiln.lowering.ir.index import Size
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.scalar import Scalar, apply, fold, guard, maximum, where

_DIGITS_A_STEP = 24  # such a quotient's product with either half of an f64 is exact


def _reduced(rest: Scalar, divisor: Scalar) -> Scalar:
    """rest mod divisor in f64, for a short quotient. Rounding can make the quotient one too large."""
    quotient, high = trunc(rest / divisor), upper_half(divisor)
    rest = rest - quotient * high - quotient * (divisor - high)
    return where(rest < 0, rest + divisor, rest)


@stock.in_portable_linalg(stock.fmod)
def _float_fmod(a: Scalar, b: Scalar) -> Scalar:
    top, bottom = abs(a).to(dtypes.float64), abs(b).to(dtypes.float64)
    width = fraction_bits(top)

    def long_division(_: Size, rest: Scalar) -> list[Scalar]:
        gap = (bits_of(rest) >> width) - (bits_of(bottom) >> width)
        shift = maximum(gap - _DIGITS_A_STEP, 0)
        return [_reduced(rest, (bits_of(bottom) + (shift << width)).bitcast(dtypes.float64))]

    defined = is_finite(a) & (bottom > 0)
    steps = (280 if a.dtype.bits == 32 else 2100) // (_DIGITS_A_STEP - 1) + 1
    long = defined & (top > bottom * 2.0**_DIGITS_A_STEP)
    rest = guard(long, fold(steps, [top], long_division)[0], _reduced(top, bottom))
    return where(defined, where(is_inf(b), a, copysign(rest.to(a.dtype), a)), NAN)


def fmod(a: Scalar, b: Scalar) -> Scalar:
    """The remainder with the sign of a."""
    return _float_fmod(a, b) if a.dtype.is_float else apply(Opcode.REM, a, b)


def _overshoots(rest: Scalar, b: Scalar) -> Scalar:
    return rest.ne(0) & ((rest < 0) ^ (b < 0))


def remainder(a: Scalar, b: Scalar) -> Scalar:
    """The remainder with the sign of b."""
    rest = fmod(a, b)
    return where(_overshoots(rest, b), rest + b, rest)


def floor_divide(a: Scalar, b: Scalar) -> Scalar:
    """Python's a // b."""
    rest = fmod(a, b)
    if not a.dtype.is_float:
        return a / b - _overshoots(rest, b).to(a.dtype)
    nearly_whole = (a - rest) / b - _overshoots(rest, b).to(a.dtype)
    whole = floor(nearly_whole)
    whole = where(nearly_whole - whole > 0.5, whole + 1, whole)
    return where(b.eq(0), a / b, where(nearly_whole.eq(0), copysign(0.0, a / b), whole))


def gcd(a: Scalar, b: Scalar) -> Scalar:
    def euclid(_: Size, small: Scalar, large: Scalar) -> list[Scalar]:
        done = small.eq(0)
        return [where(done, small, apply(Opcode.REM, large, small)), where(done, large, small)]

    return fold(a.dtype.bits * 3 // 2 + 2, [abs(a), abs(b)], euclid)[1]  # Fibonacci numbers take the most steps
