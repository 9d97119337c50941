"""Sums, extremes, moments and vector norms."""

from __future__ import annotations

import math
from typing import Any

from torchkiln.lowering.functions import complex_math
from torchkiln.lowering.functions.exponential import exp, log
from torchkiln.lowering.functions.floats import is_inf, is_nan, ordinal, sqrt
from torchkiln.lowering.functions.powers import magnitude, power
from torchkiln.lowering.ir import dtypes
from torchkiln.lowering.ir.backend import widest_float
from torchkiln.lowering.ir.index import Size, flatten, unflatten
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.program import require
from torchkiln.lowering.ir.scalar import Complex, Scalar, fold, maximum, scalar, where
from torchkiln.lowering.ir.tensor import Tensor, cast, compute
from torchkiln.lowering.patterns.reducing import ReducedAxes, squared_magnitude
from torchkiln.lowering.registry import Op, pattern


def _axes(op: Op, x: Tensor, arguments: tuple[Any, ...]) -> ReducedAxes:
    """The axes that an op names first, if it is an overload that names any."""
    first = arguments[0] if arguments else None
    return ReducedAxes(x.shape, first if isinstance(first, (list, tuple)) or op.overload != "default" else None)


@pattern("aten.sum.default", "aten.sum.dim_IntList")
def sum_(op: Op, x: Tensor, *arguments: Any) -> Tensor:
    over = _axes(op, x, arguments)
    return over.result(over.reduce(Opcode.ADD, op.dtype, cast(x, op.dtype).at), op.shape)


@pattern("aten.mean.default", "aten.mean.dim")
def mean(op: Op, x: Tensor, *arguments: Any) -> Tensor:
    over = _axes(op, x, arguments)
    return over.result(over.mean(op.dtype, x.at), op.shape)


@pattern("aten.prod.default", "aten.prod.dim_int")
def prod(op: Op, x: Tensor, *arguments: Any) -> Tensor:
    over, x = _axes(op, x, arguments), cast(x, op.dtype)
    if not op.dtype.is_complex:
        return over.result(over.reduce(Opcode.MUL, op.dtype, x.at), op.shape)

    def element(*outer: Size) -> Complex:
        def step(i: Size, real: Scalar, imag: Scalar) -> list[Scalar]:
            running = Complex(real, imag) * x.at(*over.joined(outer, unflatten(i, over.extents)))
            return [running.real, running.imag]

        one = Complex.of(1, op.dtype.arithmetic)
        return Complex(*fold(over.count, [one.real, one.imag], step))

    return over.result(compute(over.shape, op.dtype, element), op.shape)


@pattern("aten.any", "aten.all")
def any_or_all(op: Op, x: Tensor, axes: Any = None, *_: Any) -> Tensor:
    if axes is not None and not isinstance(axes, int) and not axes:
        return cast(x, dtypes.bool_)
    over = ReducedAxes(x.shape, axes)
    return over.result(over.reduce(Opcode.MAX if op.packet == "aten.any" else Opcode.MIN, dtypes.bool_, x.at), op.shape)


def _extreme(op: Op, x: Tensor, over: ReducedAxes) -> Tensor:
    require((), lambda: scalar(over.count).ne(0), f"{op.packet} needs at least one element to choose from")
    return over.reduce(Opcode.MAX if op.packet.endswith("max") else Opcode.MIN, x.dtype, x.at)


def _first_place(op: Op, x: Tensor, over: ReducedAxes) -> Tensor:
    """Where the extreme, or NaN, first occurs.

    It takes one pass, since fusion may compute `x` once for each reader, and two sums need not round alike.
    """
    is_max = op.packet.endswith("max")

    def merit(*at: Size) -> Scalar:
        value = x.at(*at)
        if not value.dtype.is_float:
            order = (value if is_max else ~value).to(dtypes.int64)
            return order ^ dtypes.int64.lowest if value.dtype is dtypes.uint64 else order
        order = ordinal(value)
        return where(is_nan(value), order.dtype.highest, order if is_max else -order).to(dtypes.int64)

    def in_order(*outer: Size) -> Scalar:
        def step(i: Size, best: Scalar, place: Scalar) -> list[Scalar]:
            new = merit(*over.joined(outer, unflatten(i, over.extents)))
            return [maximum(new, best), where(new > best, i, place)]

        return fold(over.count, [scalar(dtypes.int64.lowest), scalar(0)], step)[1]

    if x.dtype.bits == 64 or x.dtype in (dtypes.int32, dtypes.uint32):
        return compute(over.shape, dtypes.int64, in_order)
    require((), lambda: over.count <= 1 << 32, f"{op.packet} takes at most 2^32 elements")

    def packed(*at: Size) -> Scalar:
        return (merit(*at) << 32) - flatten([at[axis] for axis in over.axes], over.extents)

    return over.map(lambda best: -best & 0xFFFFFFFF, over.reduce(Opcode.MAX, dtypes.int64, packed))


@pattern("aten.amax", "aten.amin", "aten.max.default", "aten.min.default")
def extreme(op: Op, x: Tensor, axes: Any = None, *_: Any) -> Tensor:
    over = ReducedAxes(x.shape, axes)
    return over.result(_extreme(op, x, over), op.shape)


@pattern("aten.max.dim", "aten.min.dim")
def extreme_and_place(op: Op, x: Tensor, axis: int | None, *_: Any) -> list[Tensor]:
    over = ReducedAxes(x.shape, axis)
    best = _extreme(op, x, over)
    return [over.result(result, op.shape) for result in (best, _first_place(op, x, over))]


@pattern("aten.argmax", "aten.argmin")
def place_of_extreme(op: Op, x: Tensor, axis: int | None, *_: Any) -> Tensor:
    return extreme_and_place(op, x, axis)[1]


@pattern("aten.var.correction", "aten.std.correction", "aten.var_mean.correction", "aten.std_mean.correction")
def variance(op: Op, x: Tensor, axes: Any, correction: Any, *_: Any) -> list[Tensor]:
    over = ReducedAxes(x.shape, axes)
    centre, squares = over.moments(x)
    wide = dtypes.float64 if squares.dtype is dtypes.float64 else widest_float()
    freedom = scalar(over.count, wide) - scalar(1 if correction is None else correction, wide)
    spread = over.map(lambda total: total / maximum(freedom, 0).to(total.dtype), squares)
    if "std" in op.packet:
        spread = over.map(sqrt, spread)
    return [over.result(result, op.shape) for result in (spread, centre)[: len(op.dtypes)]]


@pattern("aten.linalg_vector_norm")
def vector_norm(op: Op, x: Tensor, order: float, axes: Any, *_: Any) -> Tensor:
    over, dtype = ReducedAxes(x.shape, axes), op.dtype.arithmetic

    def size(*at: Size) -> Scalar:
        return magnitude(x.at(*at)).to(dtype)

    if math.isinf(order):
        norm = over.reduce(Opcode.MAX if order > 0 else Opcode.MIN, dtype, size)
    elif order == 0:
        norm = over.reduce(Opcode.ADD, dtype, lambda *at: x.at(*at).ne(0))
    elif order == 2 and over.count != 1:
        term = x.at if x.dtype.is_complex else cast(x, dtype).at
        norm = over.map(sqrt, over.reduce(Opcode.ADD, dtype, lambda *at: squared_magnitude(term(*at))))
    elif order == 1 or over.count == 1:
        norm = over.reduce(Opcode.ADD, dtype, size)
    else:
        total = over.reduce(Opcode.ADD, dtype, lambda *at: power(size(*at), scalar(order, dtype)))
        norm = over.map(lambda value: power(value, scalar(1 / order, dtype)), total)
    return over.result(norm, op.shape)


@pattern("aten.logsumexp.default")
def logsumexp(op: Op, x: Tensor, axes: Any, *_: Any) -> Tensor:
    over, x = ReducedAxes(x.shape, axes), cast(x, op.dtype)
    peak = over.reduce(Opcode.MAX, op.dtype.real, x.at)
    shift = over.map(lambda value: where(is_inf(value), 0, value), peak)
    grow, shrink = (complex_math.exp, complex_math.log) if op.dtype.is_complex else (exp, log)
    total = over.reduce(Opcode.ADD, op.dtype, lambda *at: grow(x.at(*at) - shift.at(*at)))
    return over.result(over.map(lambda value, offset: shrink(value) + offset, total, shift), op.shape)


@pattern("aten.hash_tensor")
def hash_tensor(op: Op, x: Tensor, axes: Any, *_: Any) -> Tensor:
    """The exclusive or of the elements' bits, once they are widened to 64."""
    over, wide = ReducedAxes(x.shape, axes), cast(x, dtypes.float64 if x.dtype.is_float else dtypes.int64)

    def element(*outer: Size) -> Scalar:
        def step(i: Size, running: Scalar) -> list[Scalar]:
            return [running ^ wide.at(*over.joined(outer, unflatten(i, over.extents))).bitcast(op.dtype)]

        return fold(over.count, [scalar(0, op.dtype)], step)[0]

    return over.result(compute(over.shape, op.dtype, element), op.shape)
