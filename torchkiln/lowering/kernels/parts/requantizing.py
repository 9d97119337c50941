"""Shortening what follows an integer product, which is often more work than the product itself.

Scale, bias, residual, ReLU and the next quantization's scale and limits become one multiply-add for each integer
operand, and one clamp.
"""

from __future__ import annotations

import math

import numpy as np

from torchkiln.lowering.ir.dtypes import float32
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.rewrite import Rewriter
from torchkiln.lowering.ir.scalar import Scalar, apply, const, fma
from torchkiln.lowering.ir.steps import Buffer
from torchkiln.lowering.ir.tensor import tensor_of
from torchkiln.lowering.kernels.parts.output import Output

_LARGEST_TABLE = 1 << 16


def _is_scaled_integer(value: Scalar) -> bool:
    if value.op is not Opcode.MUL:
        return False
    number = value.args[0].args[0] if value.args[0].op is Opcode.SUB else value.args[0]
    return number.op is Opcode.CAST and number.args[0].dtype.is_integer


def _times(value: Scalar, factor: float) -> Scalar | None:
    """`value * factor` at no further cost, by scaling its constants."""
    if value.op is Opcode.CONST:
        return const(value.number * factor, float32)
    if value.op is Opcode.LOAD:
        table = tensor_of(value)
        if not (isinstance(table, Buffer) and table.data and table.numel <= _LARGEST_TABLE):
            return None
        scaled = table.data() * np.float32(factor)
        return Buffer(table.dims, float32, lambda: scaled).stored(*value.sizes) if np.isfinite(scaled).all() else None
    if value.op in (Opcode.MUL, Opcode.FMA):
        first, *rest = value.args
        parts = [_times(part, factor) for part in rest]
        return None if None in parts else apply(value.op, first, *parts)
    return None


def _one_clamp(value: Scalar) -> Scalar:
    """For min(max(x * factor, low), high) as quantization writes it, which sends NaN to `low`."""
    inner, high = value.args
    if inner.op is not Opcode.FAST_MAX or inner.args[0].op is not Opcode.MUL:
        return value
    (x, factor), low = inner.args[0].args, inner.args[1]
    if any(number.op is not Opcode.CONST for number in (factor, low, high)) or not 0 < factor.number < math.inf:
        return value
    least, greatest = low.number, high.number
    while (
        x.op in (Opcode.FAST_MIN, Opcode.FAST_MAX) and x.args[0].op is Opcode.CONST and not math.isnan(x.args[0].number)
    ):
        limit = min(max(x.args[0].number * factor.number, least), greatest)
        least, greatest = (least, limit) if x.op is Opcode.FAST_MIN else (limit, greatest)
        x = x.args[1]
    scaled = _times(x, factor.number)
    return apply(Opcode.FAST_MIN, apply(Opcode.FAST_MAX, x * factor if scaled is None else scaled, least), greatest)


def _shorter(value: Scalar) -> Scalar:
    if value.op is Opcode.ADD and value.dtype is float32:
        for term, other in (value.args[::-1], value.args):
            if _is_scaled_integer(term):
                return fma(term.args[0], term.args[1], other)
    return _one_clamp(value) if value.op is Opcode.FAST_MIN and value.dtype is float32 else value


def shortened(output: Output) -> Output:
    return Output(output.place, Rewriter({}, _shorter)(output.value), output.element)
