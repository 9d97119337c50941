"""Ops that find the distinct values of a tensor, and count them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torchkiln.lowering.ir import dtypes
from torchkiln.lowering.ir.index import Size, larger, product, smaller
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.program import require
from torchkiln.lowering.ir.scalar import Scalar, maximum, reduce, scalar, where
from torchkiln.lowering.ir.tensor import Tensor, cast, compute, reshape
from torchkiln.lowering.patterns.lines import counted, flat, moved
from torchkiln.lowering.patterns.movement.scatter import scatter_into
from torchkiln.lowering.patterns.movement.selection import count_true, true_places
from torchkiln.lowering.patterns.ordering.scans import running_sum
from torchkiln.lowering.patterns.ordering.sorting import Ordering, by_value, sort_key, sorted_places
from torchkiln.lowering.registry import Op, Refused, pattern

_MOST_BINS = 1 << 40


def _by_rows(rows: Tensor) -> Ordering:
    count, width = rows.shape
    if width == 1:
        return by_value(flat(rows))

    def precedes(_: Sequence[Size], a: Scalar, b: Scalar) -> Scalar:
        def verdict(column: Size) -> Scalar:
            left, right = sort_key(rows.at(a, column)), sort_key(rows.at(b, column))
            return where(left.eq(right), 2 * width, (left < right).to(dtypes.int64) + 2 * column)

        return (reduce(Opcode.MIN, [width], verdict) & 1).eq(1)

    return Ordering([count], precedes)


def _unique(op: Op, x: Tensor, axis: int | None, consecutive: bool) -> list[Tensor]:
    """The distinct slices along `axis`, or elements; which of them each one is; and how often each occurs."""
    if axis is not None and len(op.shape) != x.rank:
        raise Refused("torch.export records a wrong shape for a negative dim; count it from the front")
    slices = flat(x) if axis is None else moved(x, axis, 0)
    length, others = slices.shape[0], slices.shape[1:]
    rows = reshape(slices, [length, product(others)])
    order = compute([length], dtypes.int64, lambda i: i) if consecutive else sorted_places(_by_rows(rows))

    def starts_run(i: Size) -> Scalar:
        this, before = order.at(i), order.at(larger(i - 1, 0))
        return (i < 1) | reduce(Opcode.MAX, rows.shape[1:], lambda j: rows.at(this, j).ne(rows.at(before, j)))

    flags = compute([length], dtypes.bool_, starts_run)
    count = counted(count_true(flags), op.shape[axis or 0])
    starts, runs = true_places(flags, count), running_sum(cast(flags, dtypes.int64))
    values = compute([count, *others], x.dtype, lambda i, *at: slices.stored(order.at(starts.at(i)), *at))
    blank = compute([length], dtypes.int64, lambda _: 0)
    inverse = scatter_into(blank, [length], [0], lambda i: [order.at(i)], lambda i: runs.at(i) - 1)

    def occurrences(i: Size) -> Scalar:
        return where(i + 1 < count, starts.at(smaller(i + 1, count - 1)), length) - starts.at(i)

    extras = [reshape(inverse, x.shape) if axis is None else inverse, compute([count], dtypes.int64, occurrences)]
    wanted = zip(extras, op.shapes[1:], strict=False)
    extras = [compute(shape, dtypes.int64, lambda *_: 0) if 0 in shape else extra for extra, shape in wanted]
    return [moved(values, 0, axis or 0), *extras]


@pattern("aten._unique", "aten._unique2")
def unique(op: Op, x: Tensor, *_: Any) -> list[Tensor]:
    return _unique(op, x, None, False)


@pattern("aten.unique_dim", "aten.unique_dim_consecutive")
def unique_slices(op: Op, x: Tensor, axis: int, *_: Any) -> list[Tensor]:
    return _unique(op, x, axis, "consecutive" in op.packet)


@pattern("aten.unique_consecutive")
def unique_consecutive(op: Op, x: Tensor, _inverse: bool, _counts: bool, axis: int | None) -> list[Tensor]:
    return _unique(op, x, axis if x.rank else None, True)


@pattern("aten.bincount")
def bincount(op: Op, x: Tensor, weights: Tensor | None, least: Size) -> Tensor:
    x = cast(x, dtypes.int64)
    require(x.shape, lambda i: x.at(i) >= 0, "bincount takes only integers that are not negative")
    require(x.shape, lambda i: x.at(i) < _MOST_BINS, "a value is too large to count up to")

    def bin_of(i: Size) -> Scalar:
        return where(x.at(i) < _MOST_BINS, maximum(x.at(i), 0), 0)

    bins = counted(maximum(reduce(Opcode.MAX, x.shape, lambda i: bin_of(i) + 1), scalar(least)), op.shape[0])
    zeros = compute([bins], op.dtype, lambda _: 0)
    return scatter_into(zeros, x.shape, [0], lambda i: [bin_of(i)], weights.at if weights else lambda _: 1, Opcode.ADD)
