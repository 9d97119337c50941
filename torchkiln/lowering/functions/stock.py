"""The f32 functions of portable linalg: ops of MLIR's math dialect, with what it takes to make IREE's expansions right.

IREE has no expansions for f64, so there our own polynomials stay.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from torchkiln.lowering.functions.floats import NAN, bits_of, copysign, is_finite, is_inf, is_whole, sqrt
from torchkiln.lowering.ir.backend import Arguments, Result, is_portable, may_flush_subnormals
from torchkiln.lowering.ir.dtypes import float32, int32, int64, uint64
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.scalar import Scalar, apply, const, fold, guard, maximum, minimum, node, where

_TURNS_PER_RADIAN = 0x28BE60DB9391054A7F09D5F47D4D377036D8A5664F10E410  # 2^192 / (2 pi)
_MEET_SUBNORMALS = ("exp", "exp2", "log", "log2")
_SQUARINGS = 7  # whole exponents below 2^7 are multiplied out
_DIGITS_A_STEP = 39  # an f32's 24 digits, shifted by this many, fit an int64


def in_portable_linalg(
    rule: Callable[..., Any],
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Makes a function of f32 give way to `rule`, where patterns are run for portable linalg."""

    def decorate(own: Callable[..., Any]) -> Callable[..., Any]:
        is_allowed = may_flush_subnormals if own.__name__ in _MEET_SUBNORMALS else is_portable

        @functools.wraps(own)
        def function(x: Scalar, *others: Any) -> Any:
            return (rule if is_allowed() and x.dtype is float32 else own)(x, *others)

        return function

    return decorate


def _op(name: str) -> Callable[..., Scalar]:
    return lambda *operands: node(Opcode.MATH, float32, operands, detail=name)


exp, exp2, expm1, log, log2, log1p = map(_op, ["exp", "exp2", "expm1", "log", "log2", "log1p"])
tanh, erf, atan = map(_op, ["tanh", "erf", "atan"])
_sin, _cos, _powf = map(_op, ["sin", "cos", "powf"])


def one_plus_exp_of_minus(x: Scalar) -> Scalar:
    return exp(-x) + 1


def gelu(x: Scalar) -> Scalar:
    return x * 0.5 * (erf(x * math.sqrt(0.5)) + 1)


def tanh_gelu(x: Scalar) -> Scalar:
    return x * 0.5 * (tanh(x * (x * x * 0.044715 + 1) * math.sqrt(2 / math.pi)) + 1)


def _digits_and_exponent(x: Scalar) -> tuple[Scalar, Scalar]:
    """The integers with |x| = digits * 2^(exponent - 150)."""
    bits = bits_of(abs(x)).to(int64)
    exponent = maximum(bits >> 23, 1)
    return bits - ((exponent - 1) << 23), exponent


def quarter_turns(x: Scalar) -> tuple[Scalar, Scalar]:
    """r in [-pi / 4, pi / 4] and the int32 n with x = r + n pi / 2. IREE's own reduction is wrong from about 100 on.

    The digits of x are multiplied by those 64 of 1 / (2 pi) that give the fraction of a turn.
    """
    digits, exponent = _digits_and_exponent(x)
    start = maximum(exponent - (150 - 64), 0).to(uint64)  # in a string of bits that has 64 zeros before the point
    words = [const(_TURNS_PER_RADIAN >> shift, uint64) for shift in (192, 128, 64, 0)]
    high, low = (where(start < 64, a, where(start < 128, b, c)) for a, b, c in (words[:3], words[1:]))
    turn = digits.to(uint64) * (high << (start & 63) | low >> 1 >> 63 - (start & 63))
    quarters, fraction = ((turn + (1 << 61)) >> 62).to(int32), (turn << 2).to(int64)
    # In two halves, as few CPUs convert vectors of 64-bit integers.
    coarse, fine = (fraction >> 32).to(int32).to(float32), (fraction >> 8 & 0xFFFFFF).to(int32).to(float32)
    rest = (coarse + fine * 2.0**-24) * (math.pi / 2**33)
    is_small = abs(x) < math.pi / 4
    rest = where(is_small, x, where(is_finite(x), where(x < 0, -rest, rest), NAN))
    return rest, where(is_small, 0, where(x < 0, -quarters, quarters))


def sine_and_cosine_near_zero(r: Scalar) -> tuple[Scalar, Scalar]:
    """IREE's sine loses the digits of a small negative angle."""
    return copysign(_sin(abs(r)), r), _cos(abs(r))


def positive_power(x: Scalar, y: Scalar) -> Scalar:
    """IREE takes exp(y log x), but a whole power must come out exactly: users round it down."""
    if y.op is Opcode.CONST and not (float(y.number).is_integer() and 0 < y.number < 1 << _SQUARINGS):
        return _powf(x, y)
    is_counted = is_whole(y) & (y > 0) & (y < 1 << _SQUARINGS)
    count, result, square = where(is_counted, y, 0).to(int32), const(1, float32), x
    for bit in range(_SQUARINGS):
        result, square = where((count & 1 << bit).ne(0), result * square, result), square * square
    return where(is_counted, result, _powf(x, y))


def hypot(a: Scalar, b: Scalar) -> Scalar:
    large = maximum(abs(a), abs(b))
    scale = where(large > 2.0**60, 2.0**-70, where(large < 2.0**-60, 2.0**90, const(1, float32)))
    x, y = a * scale, b * scale
    return where(is_inf(a) | is_inf(b), math.inf, sqrt(x * x + y * y) / scale)


def fmod(a: Scalar, b: Scalar) -> Scalar:
    """By long division in integers, since arith.remf is another remainder on VMVX and is inexact on GPUs."""
    (top, top_exponent), (bottom, exponent) = _digits_and_exponent(a), _digits_and_exponent(b)

    def divide(_: Any, rest: Scalar, gap: Scalar) -> list[Scalar]:
        shift = minimum(gap, _DIGITS_A_STEP)
        return [apply(Opcode.REM, rest << shift, bottom), gap - shift]

    rest, gap = divide(None, top, maximum(top_exponent - exponent, 0))
    rest = guard(gap > 0, fold(254 // _DIGITS_A_STEP, [rest, gap], divide)[0], rest)
    unit = (exponent.to(int32) << 23).bitcast(float32)
    value = where(abs(a) < abs(b), a, copysign(rest.to(int32).to(float32) * 2.0**-23 * unit, a))
    return where(is_finite(a) & (abs(b) > 0), value, NAN)
