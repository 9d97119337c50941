"""Tensors made from numbers, numbers read from tensors, and assertions."""

from __future__ import annotations

from typing import Any

from torchkiln.lowering.ir import dtypes
from torchkiln.lowering.ir.index import Size
from torchkiln.lowering.ir.program import require
from torchkiln.lowering.ir.scalar import Scalar, convert, scalar, where
from torchkiln.lowering.ir.tensor import Tensor, compute, size_from
from torchkiln.lowering.registry import Op, Refused, pattern


def _filled(op: Op, value: Any) -> Tensor:
    return compute(op.shape, op.dtype, lambda *_: value.at() if isinstance(value, Tensor) else value)


@pattern("aten.full.default", "aten.full_like", "aten.fill")
def full(op: Op, like: Any, value: Any, *_: Any) -> Tensor:
    return _filled(op, value)


@pattern("aten.scalar_tensor")
def scalar_tensor(op: Op, value: Any, *_: Any) -> Tensor:
    return _filled(op, value)


@pattern("aten.zeros.default", "aten.zeros_like", "aten.new_zeros", "aten.zero", "aten._efficientzerotensor")
@pattern("aten.empty.memory_format", "aten.empty_like", "aten.new_empty", "aten.empty_strided", "aten.empty_permuted")
def zeros(op: Op, *_: Any) -> Tensor:
    return _filled(op, 0)


@pattern("aten.ones.default", "aten.ones_like", "aten.new_ones")
def ones(op: Op, *_: Any) -> Tensor:
    return _filled(op, 1)


def _progression(op: Op, start: Any, step: Any) -> Tensor:
    whole = not any(scalar(number).dtype.is_float for number in (start, step))
    narrow = op.dtype.is_float and op.dtype.bits < 32
    dtype = dtypes.int64 if whole or op.dtype.is_integer else dtypes.float32 if narrow else dtypes.float64
    return compute(op.shape, op.dtype, lambda i: scalar(start, dtype) + scalar(step, dtype) * scalar(i, dtype))


@pattern("aten.arange.default", "aten.arange.start", "aten.arange.start_step")
def arange(op: Op, *arguments: Any) -> Tensor:
    start = 0 if op.overload == "default" else arguments[0]
    return _progression(op, start, arguments[2] if op.overload == "start_step" else 1)


@pattern("aten.linspace")
def linspace(op: Op, start: Any, end: Any, steps: Size, *_: Any) -> Tensor:
    dtype = dtypes.float64 if op.dtype.is_integer else op.dtype.arithmetic
    first, last = (convert(convert(v.at() if isinstance(v, Tensor) else v, op.dtype), dtype) for v in (start, end))
    step = (last - first) / scalar(steps - 1, dtype.real)

    def element(i: Size) -> Any:
        rising, falling = first + step * scalar(i, dtype.real), last - step * scalar(steps - 1 - i, dtype.real)
        return where(scalar(i).eq(0), first, where(i < steps // 2, rising, falling))

    return compute(op.shape, op.dtype, element)


@pattern("aten.tril", "aten.triu")
def triangle(op: Op, x: Tensor, diagonal: Size) -> Tensor:
    def element(*at: Size) -> Any:
        offset = at[-1] - at[-2]
        return where(offset <= diagonal if op.packet == "aten.tril" else offset >= diagonal, x.stored(*at), 0)

    return compute(x.shape, x.dtype, element)


@pattern("aten._local_scalar_dense")
def item(op: Op, x: Tensor) -> Size | Scalar:
    if x.dtype.is_complex:
        raise Refused("a complex number cannot be read out of a tensor; read its real and imaginary parts")
    value = x.at(*[0] * x.rank)
    if x.dtype.is_integer:
        return size_from(value, signed=True)
    return value.to(dtypes.float64) if x.dtype.is_float else value


@pattern("aten._assert_scalar", "aten._assert_async", "aten._functional_assert_scalar")
def assertion(op: Op, condition: Any, message: str = "an assertion in the model failed", *_: Any) -> list[Tensor]:
    if isinstance(condition, Tensor):
        require(condition.shape, lambda *at: condition.at(*at).ne(0), message)
    else:
        require((), lambda: condition, message)
    return []


@pattern("aten.sym_constrain_range", "aten.sym_constrain_range_for_size")
def constrain_range(op: Op, size: Size, low: int | None, high: int | None) -> list[Tensor]:
    if low is None and op.packet.endswith("for_size"):
        low = 0
    if low is not None:
        require((), lambda: size >= low, f"a size that depends on data is below its minimum, {low}")
    if high is not None:
        require((), lambda: size <= high, f"a size that depends on data is above its maximum, {high}")
    return []
