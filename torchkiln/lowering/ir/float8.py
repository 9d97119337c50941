"""Conversions between f32 and the 8-bit floats, which tensors and registers hold as bytes."""

from __future__ import annotations

import math
from typing import NamedTuple

from torchkiln.lowering.ir import dtypes
from torchkiln.lowering.ir.dtypes import DType, float32, int32, uint8
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.scalar import Scalar, apply, where


class _Format(NamedTuple):
    fraction: int  # bits
    bias: int
    largest: int  # the code of the largest finite number
    overflow: int  # the code that PyTorch gives a larger one
    nan: int  # with the code 0x80, there is no negative zero


_FORMATS = {
    dtypes.float8_e4m3fn: _Format(3, 7, 0x7E, 0x7E, 0x7F),
    dtypes.float8_e5m2: _Format(2, 15, 0x7B, 0x7C, 0x7F),
    dtypes.float8_e4m3fnuz: _Format(3, 8, 0x7F, 0x80, 0x80),
    dtypes.float8_e5m2fnuz: _Format(2, 16, 0x7F, 0x80, 0x80),
}


def widened(x: Scalar) -> Scalar:
    form, bits = _FORMATS[x.dtype], x.bitcast(uint8).to(int32)
    code = bits & 0x7F
    normal = ((code << 23 - form.fraction) + (127 - form.bias << 23)).bitcast(float32)
    value = where(code < 1 << form.fraction, code.to(float32) * 2.0 ** (1 - form.bias - form.fraction), normal)
    value = where(code > form.largest, where(code.eq(form.overflow), math.inf, value * math.nan), value)
    return where(bits.eq(form.nan), math.nan, where(bits > 0x7F, -value, value))


def rounded(x: Scalar, dtype: DType) -> Scalar:
    form, bits = _FORMATS[dtype], abs(x).bitcast(int32)
    dropped = 23 - form.fraction
    normal = (bits + ((1 << dropped - 1) - 1) + (bits >> dropped & 1) >> dropped) - (127 - form.bias << form.fraction)
    is_small = abs(x) < 2.0 ** (1 - form.bias)
    small = apply(Opcode.ROUND, where(is_small, abs(x), 0) * 2.0 ** (form.bias - 1 + form.fraction)).to(int32)
    code = where(x.ne(x), form.nan, where(is_small, small, where(normal > form.largest, form.overflow, normal)))
    is_negative = (x.bitcast(int32) < 0) & (code.ne(0) | (form.nan != 0x80))
    return where(is_negative, code | 0x80, code).to(uint8).bitcast(dtype)
