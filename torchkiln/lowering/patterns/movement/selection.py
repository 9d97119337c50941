"""Ops that keep or repeat some elements, so that the size of their result depends on data."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torchkiln.lowering.ir import dtypes
from torchkiln.lowering.ir.backend import is_portable
from torchkiln.lowering.ir.index import Size, clamp, flatten, larger, unflatten
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.program import require
from torchkiln.lowering.ir.routine import Routine
from torchkiln.lowering.ir.scalar import Scalar, guard, maximum, minimum, reduce, scalar, where
from torchkiln.lowering.ir.tensor import Tensor, cast, compute, expand
from torchkiln.lowering.patterns.lines import counted, flat
from torchkiln.lowering.patterns.ordering.scans import running_sum
from torchkiln.lowering.patterns.ordering.sorting import bisect
from torchkiln.lowering.registry import Op, pattern

_MOST_REPEATS = 1 << 40  # keeps a sum of repeats from wrapping round


def count_true(flags: Tensor) -> Scalar:
    return reduce(Opcode.ADD, flags.shape, lambda *at: flags.at(*at).to(dtypes.bool_).to(dtypes.int64))


def _owners(lengths: Tensor, count: Size) -> Tensor:
    """For portable linalg: with runs of these `lengths` laid end to end, the run in which each place lies."""
    ends, last = running_sum(lengths), larger(lengths.numel - 1, 0)
    return compute([count], dtypes.int64, lambda i: minimum(bisect(lengths.numel, lambda j: ends.at(j) > i), last))


def true_places(flags: Tensor, count: Size) -> Tensor:
    """The row-major offsets of the first `count` elements that are not zero."""
    flags = flat(cast(flags, dtypes.bool_))
    if is_portable():
        return _owners(cast(flags, dtypes.int64), count)
    with Routine() as routine:
        # The spare element takes the writes that are not kept, which saves a branch that nothing could predict.
        places, found = routine.output([count + 1], dtypes.int64), routine.variable(0)
        with routine.loop(flags.numel) as i:
            routine.write(places, [found.get()], i)
            found.set(minimum(found.get() + flags.at(i).to(dtypes.int64), count))
    return compute([count], dtypes.int64, places.at)


def mask_positions(mask: Tensor) -> list[Tensor]:
    """For each axis of `mask`, the indices of its true elements."""
    places = true_places(mask, counted(count_true(mask)))
    return [
        compute(places.shape, dtypes.int64, lambda i, axis=axis: unflatten(places.at(i).as_index(), mask.shape)[axis])
        for axis in range(mask.rank)
    ]


def _coordinate(offset: Scalar, shape: Sequence[Size], wanted: Size) -> Scalar:
    chosen = scalar(0)
    for axis, index in enumerate(unflatten(offset.as_index(), shape)):
        chosen = where(scalar(wanted).eq(axis), index, chosen)
    return chosen


@pattern("aten.nonzero")
def nonzero(op: Op, x: Tensor) -> Tensor:
    places = true_places(x, counted(count_true(x), op.shape[0]))
    return compute([*places.shape, x.rank], op.dtype, lambda i, axis: _coordinate(places.at(i), x.shape, axis))


@pattern("aten.nonzero_static")
def nonzero_static(op: Op, x: Tensor, size: Size, fill: int) -> Tensor:
    places, count = true_places(x, size), compute((), dtypes.int64, lambda: count_true(x))
    return compute(op.shape, op.dtype, lambda i, a: where(count.at() > i, _coordinate(places.at(i), x.shape, a), fill))


def _common_shape(a: Tensor, b: Tensor) -> list[Size]:
    rank = max(a.rank, b.rank)
    left, right = ((1,) * (rank - each.rank) + each.shape for each in (a, b))
    return [other if size == 1 else size for size, other in zip(left, right, strict=True)]


@pattern("aten.masked_select")
def masked_select(op: Op, x: Tensor, mask: Tensor) -> Tensor:
    shape = _common_shape(x, mask)
    values, mask = flat(expand(x, shape)), expand(mask, shape)
    places = true_places(mask, counted(count_true(mask), op.shape[0]))
    return compute(places.shape, x.dtype, lambda i: values.stored(places.at(i)))


@pattern("aten.masked_scatter")
def masked_scatter(op: Op, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask, source = expand(x, op.shape), expand(cast(mask, dtypes.bool_), op.shape), flat(source)
    taken = running_sum(cast(flat(mask), dtypes.int64))
    require((), lambda: count_true(mask) <= source.numel, "the source has fewer elements than the mask selects")

    def element(*at: Size) -> Any:
        place = taken.at(flatten(at, op.shape)) - 1
        inside = mask.at(*at) & (place < source.numel)
        return guard(inside, source.stored(clamp(place.as_index(), 0, source.numel - 1)), x.stored(*at))

    return compute(op.shape, x.dtype, element)


@pattern("aten.repeat_interleave.Tensor")
def repeat_interleave(op: Op, repeats: Tensor, *_: Any) -> Tensor:
    repeats = cast(flat(repeats), dtypes.int64)
    require(repeats.shape, lambda i: repeats.at(i) >= 0, "repeats cannot be negative")
    require(repeats.shape, lambda i: repeats.at(i) <= _MOST_REPEATS, "a number of repeats is too large")

    def times(i: Size) -> Scalar:
        return where(repeats.at(i) > _MOST_REPEATS, 0, maximum(repeats.at(i), 0))

    total = counted(reduce(Opcode.ADD, repeats.shape, times), op.shape[0])
    if is_portable():
        return _owners(compute(repeats.shape, dtypes.int64, times), total)
    with Routine() as routine:
        result, filled = routine.output([total], op.dtype), routine.variable(0)
        with routine.loop(repeats.numel) as i:
            start = filled.get()
            with routine.loop(times(i), independent=True) as copy:
                routine.write(result, [start + copy], i)
            filled.set(start + times(i))
    return result
