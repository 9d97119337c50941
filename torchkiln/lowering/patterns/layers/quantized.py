"""PyTorch's quantized_decomposed ops. graph/quantized.py finds the products among them that can sum in integers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from torchkiln.lowering.elementwise import promote_types
from torchkiln.lowering.functions.floats import at_least, at_most
from torchkiln.lowering.ir.dtypes import DType, float32, float64, int32
from torchkiln.lowering.ir.index import Size, flatten, unflatten
from torchkiln.lowering.ir.known import integer_bounds, precomputed
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.program import require
from torchkiln.lowering.ir.quantized import affine_form
from torchkiln.lowering.ir.rewrite import Rewriter
from torchkiln.lowering.ir.scalar import Scalar, apply, const, maximum, minimum, reduce, reduction, scalar, where
from torchkiln.lowering.ir.tensor import Computed, Constant, Tensor, compute
from torchkiln.lowering.registry import Op, Refused, pattern

_ROUNDING = float(3 << 22)  # adding it to a small float32 leaves the nearest integer in the low bits

# Gives the offset of the scale and zero point for an element's position.
Locate = Callable[[Sequence[Size]], Size]


def _quantization(*names: str) -> Callable[[Any], Any]:
    return pattern(*(f"quantized_decomposed.{name}" for name in names))


def _parameter(given: Any, offset: Size = 0) -> Scalar:
    if isinstance(given, Tensor):
        return given.at(*unflatten(offset, given.shape))
    return scalar(0 if given is None else given)


def _rounded(x: Scalar, zero: Scalar, low: Any, high: Any, dtype: DType) -> Scalar:
    """clamp(round(x) + zero, low, high)."""
    if not dtype.is_integer:
        raise Refused(f"quantizing to {dtype} is not supported")
    low, high = (_parameter(limit).to(x.dtype) for limit in (low, high))
    bounds = integer_bounds(zero)
    if x.dtype is not float32 or dtype.bits > 16 or not bounds or max(map(abs, bounds)) > 1 << 16:
        return minimum(maximum(apply(Opcode.ROUND, x) + zero.to(x.dtype), low), high).to(dtype)
    x = apply(Opcode.FAST_MIN, apply(Opcode.FAST_MAX, x, low - zero.to(float32)), high - zero.to(float32))
    return ((x + _ROUNDING).bitcast(int32) + zero.to(int32)).to(dtype)


def _largest_code(x: Tensor, at: Sequence[Size]) -> tuple[Scalar, Scalar, Scalar] | None:
    """The code, zero point and scale of a maximum of dequantized values, as in max pooling."""
    if type(x) is not Computed or x.body.op is not Opcode.REDUCE or x.body.combiner is not Opcode.MAX:
        return None
    form = affine_form(x.body.args[0])
    if (
        not form
        or form.has_offset
        or form.zero.op is not Opcode.CONST
        or form.scale.op is not Opcode.CONST
        or not form.scale.number > 0
    ):
        return None
    if not all(isinstance(taps, int) for taps in x.body.sizes):
        return None
    largest = reduction(Opcode.MAX, x.body.loops, x.body.sizes, form.codes)
    return Rewriter(dict(zip(x.axes, at, strict=True)))(largest), form.zero, form.scale


@_quantization("quantize_per_tensor")
def quantize_per_tensor(op: Op, x: Tensor, scale: Any, zero: Any, low: Any, high: Any, *_: Any) -> Tensor:
    step, zero = _parameter(scale).to(float64), _parameter(zero)
    inverse = precomputed((1.0 / step).to(float32))
    is_full_range = (low, high) == (op.dtype.lowest, op.dtype.highest)

    def element(*at: Size) -> Scalar:
        value = x.at(*at)
        if x.dtype is float32 and (pooled := _largest_code(x, at)):
            code, pooled_zero, pooled_scale = pooled
            if is_full_range and (code.dtype, pooled_zero, pooled_scale) == (
                op.dtype,
                zero.to(int32),
                step.to(float32),
            ):
                return code
            value = (code.to(int32) - pooled_zero).to(float32) * pooled_scale
        return _rounded(value * inverse, zero, low, high, op.dtype)

    return compute(op.shape, op.dtype, element)


def _quantize(op: Op, x: Tensor, scales: Tensor, zeros: Tensor, locate: Locate, low: int, high: int) -> Tensor:
    """Per channel, PyTorch rounds and then adds the zero point; per token and group, it adds first."""
    dtype = promote_types(x.dtype.arithmetic, scales.dtype.arithmetic)

    def element(*at: Size) -> Scalar:
        value = x.at(*at).to(dtype) * (1.0 / _parameter(scales, locate(at))).to(dtype)
        zero = _parameter(zeros, locate(at))
        if op.packet.endswith("per_channel"):
            return _rounded(value, zero, low, high, op.dtype)
        return _rounded(value + zero.to(dtype), const(0, int32), low, high, op.dtype)

    return compute(op.shape, op.dtype, element)


def _dequantize(op: Op, x: Tensor, scales: Any, zeros: Any, locate: Locate) -> Tensor:
    dtype = op.dtype.arithmetic

    def element(*at: Size) -> Scalar:
        value, zero = x.at(*at).to(dtype), _parameter(zeros, locate(at)).to(dtype)
        return (value if zero is const(0, dtype) else value - zero) * _parameter(scales, locate(at)).to(dtype)

    return compute(op.shape, op.dtype, element)


def _per_token(x: Tensor) -> Locate:
    return lambda at: flatten(at[:-1], x.shape[:-1])


def _per_group(x: Tensor, scales: Tensor, size: int) -> Locate:
    return lambda at: at[0] if scales.shape[-1] == 1 and size > x.shape[-1] else flatten(at, x.shape) // size


@_quantization("quantize_per_channel")
def quantize_per_channel(op: Op, x: Tensor, scales: Tensor, zeros: Tensor, axis: int, *limits: Any) -> Tensor:
    return _quantize(op, x, scales, zeros, lambda at: at[axis], *limits[:2])


@_quantization("quantize_per_token")
def quantize_per_token(op: Op, x: Tensor, scales: Tensor, zeros: Tensor, *limits: Any) -> Tensor:
    return _quantize(op, x, scales, zeros, _per_token(x), *limits[:2])


@_quantization("quantize_per_channel_group")
def quantize_per_group(op: Op, x: Tensor, scales: Tensor, zeros: Tensor, low: int, high: int, *rest: Any) -> Tensor:
    return _quantize(op, x, scales, zeros, _per_group(x, scales, rest[1]), low, high)


@_quantization("dequantize_per_tensor")
def dequantize_per_tensor(op: Op, x: Tensor, scale: Any, zero: Any, *_: Any) -> Tensor:
    return _dequantize(op, x, scale, zero, lambda at: 0)


@_quantization("dequantize_per_channel")
def dequantize_per_channel(op: Op, x: Tensor, scales: Tensor, zeros: Tensor | None, axis: int, *_: Any) -> Tensor:
    return _dequantize(op, x, scales, zeros, lambda at: at[axis])


@_quantization("dequantize_per_token")
def dequantize_per_token(op: Op, x: Tensor, scales: Tensor, zeros: Tensor, *_: Any) -> Tensor:
    return _dequantize(op, x, scales, zeros, _per_token(x))


@_quantization("dequantize_per_channel_group")
def dequantize_per_group(op: Op, x: Tensor, scales: Tensor, zeros: Tensor | None, *rest: Any) -> Tensor:
    return _dequantize(op, x, scales, zeros, _per_group(x, scales, rest[3]))


@_quantization("convert_element_type")
def convert_element_type(op: Op, x: Tensor, *_: Any) -> Tensor:
    return x


@pattern("torchkiln.unpack_int4")
def unpack_int4(op: Op, packed: Tensor, starts: Tensor, steps: Tensor) -> Tensor:
    if isinstance(packed, Constant) and isinstance(starts, Constant) and isinstance(steps, Constant):
        halves = np.stack([packed.array & 15, packed.array >> 4], -1).reshape(-1)
        rows = zip(starts.array, steps.array, strict=True)
        return Constant(np.stack([halves[start::step][: op.shape[1]] for start, step in rows]))

    def element(row: Size, column: Size) -> Scalar:
        place = starts.at(row) + steps.at(row) * column
        byte = packed.at(*unflatten((place >> 1).as_index(), packed.shape))
        return where((place & 1).eq(0), byte & 15, byte >> 4)

    return compute(op.shape, op.dtype, element)


def _ranges(op: Op, x: Tensor, rule: Callable[[Scalar, Scalar], tuple[Any, Any]], kept: int) -> list[Tensor]:
    """The scales and zero points that `rule` gives for the range, with zero included, of all but `kept` axes."""

    def extreme(kind: Opcode) -> Tensor:
        def element(*row: Size) -> Scalar:
            return apply(kind, reduce(kind, x.shape[kept:], lambda *at: x.at(*row, *at)), 0.0)

        return compute(x.shape[:kept], x.dtype.arithmetic, element)

    least, greatest = extreme(Opcode.MIN), extreme(Opcode.MAX)
    if not kept:
        require((), lambda: least.at() <= greatest.at(), "a tensor to be quantized holds NaN")

    def result(place: int) -> Tensor:
        return compute(
            op.shapes[place], op.dtypes[place], lambda *at: rule(least.at(*at[:kept]), greatest.at(*at[:kept]))[place]
        )

    return [result(0), result(1)]


def _clamped(zero: Scalar, low: int, high: int) -> Scalar:
    """In integers, so that its range can be seen."""
    return minimum(maximum(at_most(at_least(zero, low), high).to(int32), low), high)


@_quantization("choose_qparams.tensor", "choose_qparams_symmetric.tensor")
def choose_parameters(op: Op, x: Tensor, low: int, high: int, smallest: float, dtype: int) -> list[Tensor]:
    def rule(least: Scalar, greatest: Scalar) -> tuple[Any, Any]:
        if op.packet.endswith("symmetric"):
            return maximum(maximum(-least, greatest) / ((high - low) / 2), smallest), 128 if dtype == 0 else 0
        scale = maximum((greatest - least) / float(high - low), smallest)
        return scale, _clamped(low - apply(Opcode.ROUND, least / scale), low, high)

    return _ranges(op, x, rule, 0)


@_quantization("choose_qparams_per_token", "choose_qparams_per_token_asymmetric")
def choose_token_parameters(op: Op, x: Tensor, *_: Any) -> list[Tensor]:
    def rule(least: Scalar, greatest: Scalar) -> tuple[Any, Any]:
        if not op.packet.endswith("asymmetric"):
            return maximum(maximum(-least, greatest), 1e-5) / 127.0, 0
        scale = maximum((greatest - least) / 255.0, 2.0**-23)
        lower, upper = least / scale, greatest / scale
        zero = where((lower - 128.0) + (upper + 127.0) > 0.0, -128.0 - lower, 127.0 - upper)
        return scale, _clamped(apply(Opcode.ROUND, zero), -128, 127)

    return _ranges(op, x, rule, x.rank - 1)
