"""What the functions are made of: polynomials, and the bits of a float."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torchkiln.lowering.ir import dtypes
from torchkiln.lowering.ir.backend import widest_float
from torchkiln.lowering.ir.dtypes import DType
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.scalar import Scalar, apply, const, fma, where

INF, NAN = math.inf, math.nan


def _primitive(op: Opcode) -> Callable[..., Scalar]:
    return lambda *operands: apply(op, *operands)


sqrt, floor, ceil, trunc = map(_primitive, [Opcode.SQRT, Opcode.FLOOR, Opcode.CEIL, Opcode.TRUNC])
round_even, copysign = _primitive(Opcode.ROUND), _primitive(Opcode.COPYSIGN)


def at_most(x: Scalar, limit: float) -> Scalar:
    """One instruction, which lets NaN through."""
    return apply(Opcode.FAST_MIN, limit, x)


def at_least(x: Scalar, limit: float) -> Scalar:
    return apply(Opcode.FAST_MAX, limit, x)


def between(x: Scalar, low: float, high: float) -> Scalar:
    return at_most(at_least(x, low), high)


def by_width(x: Scalar, single: Any, double: Any) -> Any:
    return single if x.dtype.bits == 32 else double


def fraction_bits(x: Scalar) -> int:
    return by_width(x, 23, 52)


def exponent_bias(x: Scalar) -> int:
    return by_width(x, 127, 1023)


def integer_type(x: Scalar) -> DType:
    return by_width(x, dtypes.int32, dtypes.int64)


def bits_of(x: Scalar) -> Scalar:
    return x.bitcast(integer_type(x))


def ordinal(x: Scalar) -> Scalar:
    """Counts floats from zero, as an integer of their width."""
    integer = dtypes.BY_NAME[f"int{x.dtype.bits}"]
    return where(x.bitcast(integer) < 0, integer.lowest - x.bitcast(integer), x.bitcast(integer))


def is_nan(x: Scalar) -> Scalar:
    return x.ne(x)


def is_inf(x: Scalar) -> Scalar:
    return abs(x).eq(INF)


def is_finite(x: Scalar) -> Scalar:
    return abs(x) < INF


def sign_bit(x: Scalar) -> Scalar:
    return bits_of(x) < 0 if x.dtype.is_float else x < 0


def is_whole(x: Scalar) -> Scalar:
    return floor(x).eq(x)


def polynomial(x: Scalar, coefficients: Sequence[float] | Mapping[int, Sequence[float]]) -> Scalar:
    """Horner's rule, given the constant term first; a mapping has the coefficients for each width."""
    terms = coefficients[x.dtype.bits] if isinstance(coefficients, Mapping) else coefficients
    value = const(terms[-1], x.dtype)
    for term in reversed(terms[:-1]):
        value = fma(value, x, term)
    return value


def upper_half(x: Scalar) -> Scalar:
    """x cut to half of its digits, so that the product of two such is exact."""
    return (bits_of(x) & -(1 << by_width(x, 12, 27))).bitcast(x.dtype)


def exact_product(a: Scalar, b: Scalar) -> tuple[Scalar, Scalar]:
    """a * b and its rounding error. It does not count on a fused multiply-add, which some targets lack."""
    product, a_high, b_high = a * b, upper_half(a), upper_half(b)
    a_low, b_low = a - a_high, b - b_high
    return product, fma(a_low, b_low, fma(a_low, b_high, fma(a_high, b_low, fma(a_high, b_high, -product))))


def widened(x: Scalar) -> Scalar:
    """As an f64, unless that would have to be emulated."""
    return x if x.dtype.bits == 64 else x.to(widest_float())


def in_double(function: Callable[..., Scalar]) -> Callable[..., Scalar]:
    """Computes in f64 whatever the arguments' width, for formulas that lose digits."""

    def wide(*operands: Scalar) -> Scalar:
        return function(*map(widened, operands)).to(operands[0].dtype)

    return wide
