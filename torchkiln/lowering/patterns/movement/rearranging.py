"""Windows, diagonals, mirrored borders and other views whose positions take a little arithmetic."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

from torchkiln.lowering.ir import dtypes
from torchkiln.lowering.ir.index import Size, clamp, larger, smaller
from torchkiln.lowering.ir.scalar import Scalar, guard, scalar, where
from torchkiln.lowering.ir.tensor import ComplexTensor, Tensor, cast, compute, real_parts, reshape
from torchkiln.lowering.patterns.lines import replaced
from torchkiln.lowering.registry import Op, pattern


@pattern("aten.unfold")
def unfold(op: Op, x: Tensor, axis: int, size: Size, step: Size) -> Tensor:
    if not x.rank:
        return compute(op.shape, x.dtype, lambda _: x.stored())
    axis %= x.rank
    return compute(op.shape, x.dtype, lambda *at: x.stored(*replaced(at[:-1], axis, at[axis] * step + at[-1])))


@pattern("aten.diagonal.default")
def diagonal(op: Op, x: Tensor, offset: int, rows: int, columns: int) -> Tensor:
    def element(*at: Size) -> Any:
        along = {rows % x.rank: at[-1] + larger(-offset, 0), columns % x.rank: at[-1] + larger(offset, 0)}
        rest = iter(at)
        return x.stored(*(along[axis] if axis in along else next(rest) for axis in range(x.rank)))

    return compute(op.shape, x.dtype, element)


@pattern("aten.diagonal_scatter")
def diagonal_scatter(op: Op, x: Tensor, source: Tensor, offset: int, rows: int, columns: int) -> Tensor:
    source = cast(source, x.dtype)

    def element(*at: Size) -> Any:
        rest = [index for axis, index in enumerate(at) if axis not in (rows % x.rank, columns % x.rank)]
        on_it = scalar(at[columns] - at[rows]).eq(offset)
        return guard(on_it, source.stored(*rest, smaller(at[rows], at[columns])), x.stored(*at))

    return compute(x.shape, x.dtype, element)


def _rolled(x: Tensor, shift: Size, axis: int) -> Tensor:
    size = x.shape[axis]
    if size == 0:
        return x
    shift %= size

    def element(*at: Size) -> Any:
        wrapped, moved = (x.stored(*replaced(at, axis, at[axis] - shift + lap)) for lap in (size, 0))
        return guard(at[axis] < shift, wrapped, moved)

    def by_remainder(*at: Size) -> Any:
        return x.stored(*replaced(at, axis, (at[axis] + size - shift) % size))

    # Along the last axis, two runs of neighbours load faster than a gather.
    return compute(x.shape, x.dtype, element if axis % x.rank == x.rank - 1 else by_remainder)


@pattern("aten.roll")
def roll(op: Op, x: Tensor, shifts: list[Size], axes: list[int]) -> Tensor:
    if not axes or not x.rank:
        return reshape(_rolled(reshape(x, [x.numel]), shifts[0], 0), x.shape)
    for shift, axis in zip(shifts, axes, strict=True):
        x = _rolled(x, shift, axis)
    return x


def _mirrored(index: Size, size: Size) -> Size:
    index = larger(index, -index)
    return smaller(index, 2 * (size - 1) - index)


@pattern(*(f"aten.{mode}_pad{rank}d" for mode in ("reflection", "replication") for rank in (1, 2, 3)))
def pad_from_the_border(op: Op, x: Tensor, padding: list[Size]) -> Tensor:
    def element(*at: Size) -> Any:
        position = list(at)
        for axis, before in zip(range(x.rank - 1, -1, -1), padding[::2], strict=False):
            index, size = at[axis] - before, x.shape[axis]
            position[axis] = _mirrored(index, size) if "reflection" in op.packet else clamp(index, 0, size - 1)
        return x.stored(*position)

    return compute(op.shape, x.dtype, element)


@pattern("aten.view_as_real")
def view_as_real(op: Op, x: Tensor) -> Tensor:
    return real_parts(x)


@pattern("aten.view_as_complex")
def view_as_complex(op: Op, x: Tensor) -> Tensor:
    return ComplexTensor(x)


def _reinterpreted(x: Tensor, shape: Sequence[Size], dtype: dtypes.DType) -> Tensor:
    """The same bytes as another real dtype. Every target is little-endian."""
    old, new = (dtypes.BY_NAME[f"uint{each.bits}"] for each in (x.dtype, dtype))

    def bits(*at: Size) -> Scalar:
        return x.stored(*at).to(old) if x.dtype is dtypes.bool_ else x.stored(*at).bitcast(old)

    def element(*at: Size) -> Scalar:
        if new.bits == old.bits:
            value = bits(*at)
        elif new.bits > old.bits:
            count = new.bits // old.bits
            pieces = (bits(*at[:-1], at[-1] * count + k).to(new) << (k * old.bits) for k in range(count))
            value = functools.reduce(operator.or_, pieces)
        else:
            count = old.bits // new.bits
            value = (bits(*at[:-1], at[-1] // count) >> scalar(at[-1] % count * new.bits, old)).to(new)
        return value if dtype is dtypes.bool_ else value.bitcast(dtype)

    return compute(shape, dtype, element)


def _with_parts_in_line(shape: Sequence[Size], dtype: dtypes.DType) -> list[Size]:
    *outer, last = shape or [1]
    return [*outer, last * (2 if dtype.is_complex else 1)]


@pattern("aten.view.dtype")
def view_dtype(op: Op, x: Tensor, *_: Any) -> Tensor:
    flat = reshape(real_parts(x), _with_parts_in_line(x.shape, x.dtype))
    result = _reinterpreted(flat, _with_parts_in_line(op.shape, op.dtype), op.dtype.real)
    return ComplexTensor(reshape(result, [*op.shape, 2])) if op.dtype.is_complex else reshape(result, op.shape)


@pattern("aten.eye")
def eye(op: Op, *_: Any) -> Tensor:
    return compute(op.shape, op.dtype, lambda row, column: where(scalar(row).eq(column), 1, 0))
