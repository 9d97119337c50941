"""Reading at positions that are data. Each index is checked, and clamped so that a bad one reads no foreign memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torchkiln.lowering.ir import dtypes
from torchkiln.lowering.ir.index import Size, clamp, unflatten
from torchkiln.lowering.ir.program import checked_indices
from torchkiln.lowering.ir.scalar import convert, guard, where
from torchkiln.lowering.ir.tensor import Tensor, compute, expand, reshape
from torchkiln.lowering.patterns.lines import replaced
from torchkiln.lowering.registry import Op, Refused, pattern


def _at_least_1d(x: Tensor) -> Tensor:
    return x if x.rank else reshape(x, [1])


@pattern("aten.embedding")
def embedding(op: Op, table: Tensor, tokens: Tensor, *_: Any) -> Tensor:
    rows = checked_indices(tokens, table.shape[0], what="an embedding's index")
    return compute(op.shape, op.dtype, lambda *at: table.stored(rows.at(*at[: rows.rank]), *at[rows.rank :]))


@pattern("aten.index_select.default")
def index_select(op: Op, x: Tensor, axis: int, indices: Tensor) -> Tensor:
    x = _at_least_1d(x)
    chosen = checked_indices(_at_least_1d(indices), x.shape[axis])
    shape = op.shape or [1]
    return reshape(compute(shape, op.dtype, lambda *at: x.stored(*replaced(at, axis, chosen.at(at[axis])))), op.shape)


@pattern("aten.gather.default")
def gather(op: Op, x: Tensor, axis: int, indices: Tensor, *_: Any) -> Tensor:
    if 0 in op.shape:
        return compute(op.shape, op.dtype, lambda *_: 0)
    x = _at_least_1d(x)
    chosen = checked_indices(_at_least_1d(indices), x.shape[axis])
    return reshape(compute(chosen.shape, op.dtype, lambda *at: x.stored(*replaced(at, axis, chosen.at(*at)))), op.shape)


@pattern("aten.take")
def take(op: Op, x: Tensor, indices: Tensor) -> Tensor:
    chosen = checked_indices(indices, x.numel, wrap=True)
    return compute(op.shape, op.dtype, lambda *at: x.stored(*unflatten(chosen.at(*at).as_index(), x.shape)))


def _clamped(indices: Tensor, size: Size) -> Tensor:
    def element(*at: Size) -> Size:
        value = indices.at(*at).to(dtypes.int64)
        return clamp(where(value < 0, value + size, value).as_index(), 0, size - 1)

    return compute(indices.shape, dtypes.int64, element)


def _indexed(op: Op, x: Tensor, indices: Sequence[Tensor | None], checked: bool) -> Tensor:
    """NumPy's rule: the indices' common shape replaces their axes if those are adjacent, and otherwise comes first."""
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    if any(index.dtype in (dtypes.bool_, dtypes.uint8) for index in given.values()):
        raise Refused("a mask must be turned into positions first")
    rank = max(index.rank for index in given.values())
    start = min(given) if max(given) - min(given) + 1 == len(given) else 0
    common = op.shape[start : start + rank]
    if 0 in common:
        given = {axis: expand(index, common) for axis, index in given.items()}  # no index is used, so none is wrong
    safe = {
        axis: checked_indices(index, x.shape[axis], wrap=True) if checked else _clamped(index, x.shape[axis])
        for axis, index in given.items()
    }

    def element(*at: Size) -> Any:
        inner, rest = at[start : start + rank], iter(at[:start] + at[start + rank :])
        return x.stored(*(safe[axis].broadcast_at(*inner) if axis in safe else next(rest) for axis in range(x.rank)))

    return compute(op.shape, op.dtype, element)


@pattern("aten.index.Tensor", "aten._unsafe_index")
def index(op: Op, x: Tensor, indices: list[Tensor | None]) -> Tensor:
    return _indexed(op, x, indices, checked=op.packet == "aten.index")


@pattern("aten._unsafe_masked_index")
def masked_index(op: Op, x: Tensor, mask: Tensor, indices: list[Tensor | None], fill: Any) -> Tensor:
    read = _indexed(op, x, indices, checked=False)
    return compute(
        op.shape, op.dtype, lambda *at: guard(mask.broadcast_at(*at), read.stored(*at), convert(fill, op.dtype))
    )
