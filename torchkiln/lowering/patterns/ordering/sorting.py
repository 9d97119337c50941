"""Sorting, the order statistics that follow from it, and searches of sorted data. Equal elements keep their order."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from torchkiln.lowering.ir import dtypes
from torchkiln.lowering.ir.backend import is_portable, unless_portable
from torchkiln.lowering.ir.index import Size, clamp, estimate
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.program import checked_indices, refine, require
from torchkiln.lowering.ir.routine import Routine
from torchkiln.lowering.ir.scalar import Scalar, fold, guard, maximum, minimum, reduce, scalar, where
from torchkiln.lowering.ir.tensor import Tensor, compute
from torchkiln.lowering.patterns.lines import (
    as_lines,
    bit_length,
    doublings,
    flat,
    from_lines,
    power_of_two,
    stored_once,
)
from torchkiln.lowering.registry import Op, pattern

_PLACE_BITS = 32


def sort_key(value: Scalar) -> Scalar:
    """An int64 that is ordered as `value` is, with NaN last. It fits 32 bits if the value does."""
    if value.dtype.is_float:
        integer = dtypes.int64 if value.dtype.bits == 64 else dtypes.int32
        bits = value.bitcast(integer)
        magnitude = bits & integer.highest
        return where(value.ne(value), integer.highest, where(bits < 0, -magnitude, magnitude)).to(dtypes.int64)
    if value.dtype in (dtypes.uint32, dtypes.uint64):
        return value.to(dtypes.int64) + -(1 << (value.dtype.bits - 1))
    return value.to(dtypes.int64)


class Ordering:
    """A strict order on the places of each line of `shape`. What is sorted is items: int64s that stand for places."""

    def __init__(self, shape: Sequence[Size], precedes: Callable[[Sequence[Size], Scalar, Scalar], Scalar]) -> None:
        self.lines, self.length, self.precedes = tuple(shape[:-1]), shape[-1], precedes

    def item(self, line: Sequence[Size], place: Size) -> Scalar:
        return scalar(place)

    def place(self, item: Scalar) -> Scalar:
        return item


class _Packed(Ordering):
    """A narrow key shares one integer with its place, so that a comparison reads no memory."""

    def __init__(self, keys: Tensor) -> None:
        super().__init__(keys.shape, lambda _, a, b: a < b)
        self._keys = keys
        require((), lambda: scalar(self.length) <= 1 << _PLACE_BITS, "the axis is too long to sort")

    def item(self, line: Sequence[Size], place: Size) -> Scalar:
        return (self._keys.at(*line, place) << _PLACE_BITS) | place

    def place(self, item: Scalar) -> Scalar:
        return item & ((1 << _PLACE_BITS) - 1)


def by_value(lines: Tensor, descending: bool = False) -> Ordering:
    keys = compute(lines.shape, dtypes.int64, lambda *at: sort_key(lines.at(*at)) ^ -int(descending))
    if lines.dtype.bits <= 64 - _PLACE_BITS:
        return _Packed(keys)
    keys = stored_once(keys)

    def precedes(line: Sequence[Size], a: Scalar, b: Scalar) -> Scalar:
        left, right = keys.at(*line, a), keys.at(*line, b)
        return (left < right) | (left.eq(right) & (a < b))

    return Ordering(keys.shape, precedes)


def _merged_side_by_side(order: Ordering) -> Tensor:
    """For portable linalg. In each pass of the merge sort, every place finds its own item, by bisection."""
    length, shape = order.length, [*order.lines, order.length]

    def step(turn: Size, items: Tensor) -> Tensor:
        run = scalar(power_of_two(turn))

        def element(*at: Size) -> Scalar:
            line, place = at[:-1], scalar(at[-1])
            start = place & -(2 * run)
            middle, end = minimum(start + run, length), minimum(start + 2 * run, length)

            def item(index: Scalar) -> Scalar:
                return items.at(*line, minimum(index, length - 1))

            # If the places before this one have taken the left run up to `left`, the right run goes on from here.
            def partner(left: Scalar) -> Scalar:
                return middle + place - left

            def narrow(_: Size, low: Scalar, high: Scalar) -> list[Scalar]:
                left = (low + high) >> 1
                takes_more = (low < high) & order.precedes(line, item(left), item(maximum(partner(left) - 1, 0)))
                return [where(takes_more, left + 1, low), where(takes_more, high, left)]

            left = fold(turn + 1, [maximum(start, place - (end - middle)), minimum(place, middle)], narrow)[0]
            a, b = item(left), item(partner(left))
            return where((left < middle) & ((partner(left) >= end) | order.precedes(line, a, b)), a, b)

        return compute(shape, dtypes.int64, element)

    unsorted = compute(shape, dtypes.int64, lambda *at: order.item(at[:-1], at[-1]))
    items = refine(doublings(length), unsorted, step)
    return compute(shape, dtypes.int64, lambda *at: order.place(items.at(*at)))


@unless_portable(_merged_side_by_side)
def sorted_places(order: Ordering) -> Tensor:
    """The places of each line in order, by a bottom-up merge sort."""
    length = order.length
    with Routine(order.lines) as routine:
        line, items = routine.position, routine.output([*order.lines, 2, length], dtypes.int64)
        # Each pass moves the items to the other half, and the last must leave them in the first.
        half, width = routine.variable(bit_length(maximum(scalar(length) - 1, 0)) & 1), routine.variable(1)
        first = half.get()
        with routine.loop(length) as i:
            routine.write(items, (*line, first, i), order.item(line, i))
        with routine.loop_while(lambda: width.get() < length):
            source, run = half.get(), width.get()
            with routine.loop((2 * run + length - 1) / (2 * run)) as pair:
                start = 2 * run * pair
                middle, end = minimum(start + run, length), minimum(start + 2 * run, length)
                left, right = routine.variable(start), routine.variable(middle)
                with routine.loop(end - start) as step:
                    i, j = left.get(), right.get()
                    a, b = (routine.read(items, *line, source, minimum(each, length - 1)) for each in (i, j))
                    takes_right = routine.bind((i >= middle) | ((j < end) & order.precedes(line, b, a)))
                    routine.write(items, (*line, 1 - source, start + step), where(takes_right, b, a))
                    left.set(i + (~takes_right).to(dtypes.int64))
                    right.set(j + takes_right.to(dtypes.int64))
            half.set(1 - source)
            width.set(2 * run)
    return compute([*order.lines, length], dtypes.int64, lambda *at: order.place(items.at(*at[:-1], 0, at[-1])))


def first_places(order: Ordering, count: Size) -> Tensor:
    """The first `count` places of each line in order. A heap holds the best so far, with the worst of them on top."""
    if is_portable() or (count != 0 and 4 * estimate(count) > estimate(order.length)):
        places = sorted_places(order)
        return compute([*order.lines, count], dtypes.int64, places.at)
    with Routine(order.lines) as routine:
        line, heap = routine.position, routine.output([*order.lines, count], dtypes.int64)

        def sink(item: Scalar, start: Any, size: Any) -> None:
            item, hole, sinking = routine.bind(item), routine.variable(start), routine.variable(True)
            with routine.loop_while(lambda: sinking.get() & (2 * hole.get() + 1 < size)):
                at = hole.get()
                children = 2 * at + 1, minimum(2 * at + 2, size - 1)
                a, b = (routine.read(heap, *line, child) for child in children)
                second = order.precedes(line, a, b)
                sinking.set(order.precedes(line, item, where(second, b, a)))
                with routine.when(sinking.get()):
                    routine.write(heap, (*line, at), where(second, b, a))
                    hole.set(where(second, children[1], children[0]))
            routine.write(heap, (*line, hole.get()), item)

        with routine.when(count > 0):
            with routine.loop(count) as i:
                sink(order.item(line, count - 1 - i), count - 1 - i, count)
            with routine.loop(order.length - count) as i:
                item = routine.bind(order.item(line, count + i))
                with routine.when(order.precedes(line, item, routine.read(heap, *line, 0))):
                    sink(item, 0, count)
            with routine.loop(count - 1) as i:
                last = count - 1 - i
                item = routine.read(heap, *line, last)
                routine.write(heap, (*line, last), routine.read(heap, *line, 0))
                sink(item, 0, last)
    return compute(heap.shape, dtypes.int64, lambda *at: order.place(heap.at(*at)))


def _values_at(lines: Tensor, places: Tensor) -> Tensor:
    return compute(places.shape, lines.dtype, lambda *at: lines.stored(*at[:-1], places.at(*at)))


def _with_values(op: Op, lines: Tensor, places: Tensor, axis: int) -> list[Tensor]:
    return [from_lines(result, axis, op.shape) for result in (_values_at(lines, places), places)]


def _one_for_each(lines: Tensor, place: Callable[..., Any]) -> Tensor:
    require((), lambda: scalar(lines.shape[-1]) > 0, "the axis to reduce is empty", "index")
    return compute([*lines.shape[:-1], 1], dtypes.int64, lambda *at: place(*at[:-1]))


@pattern("aten.sort.default", "aten.sort.stable")
def sort(op: Op, x: Tensor, *settings: Any) -> list[Tensor]:
    axis, descending = settings[-2:]
    lines = as_lines(x, axis)
    return _with_values(op, lines, sorted_places(by_value(lines, descending)), axis)


@pattern("aten.topk")
def topk(op: Op, x: Tensor, count: Size, axis: int, largest: bool, *_: Any) -> list[Tensor]:
    lines = as_lines(x, axis)
    count = count if x.rank else 1
    require((), lambda: scalar(count) <= lines.shape[-1], "k is larger than the axis")
    return _with_values(op, lines, first_places(by_value(lines, largest), count), axis)


@pattern("aten.kthvalue.default")
def kthvalue(op: Op, x: Tensor, k: Size, axis: int, *_: Any) -> list[Tensor]:
    lines = as_lines(x, axis)
    require((), lambda: (scalar(k) >= 1) & (scalar(k) <= lines.shape[-1]), "k is out of range for the axis")
    places = first_places(by_value(lines), k)
    return _with_values(op, lines, _one_for_each(lines, lambda *line: places.at(*line, k - 1)), axis)


def _median_place(lines: Tensor, skips_nan: bool) -> Callable[..., Scalar]:
    places, length = sorted_places(by_value(lines)), lines.shape[-1]

    def place(*line: Size) -> Scalar:
        numbers = reduce(Opcode.ADD, [length], lambda i: lines.at(*line, i).eq(lines.at(*line, i)).to(dtypes.int64))
        if skips_nan:
            return places.at(*line, (where(numbers > 0, numbers, length) - 1) >> 1)
        return places.at(*line, where(numbers < length, numbers, (length - 1) // 2))

    return place


@pattern("aten.median.dim", "aten.nanmedian.dim")
def median_along(op: Op, x: Tensor, axis: int, *_: Any) -> list[Tensor]:
    lines = as_lines(x, axis)
    return _with_values(op, lines, _one_for_each(lines, _median_place(lines, "nan" in op.packet)), axis)


@pattern("aten.median.default", "aten.nanmedian.default")
def median(op: Op, x: Tensor) -> Tensor:
    line = flat(x)
    place = _median_place(line, "nan" in op.packet)
    nothing = math.nan if x.dtype.is_float else x.dtype.lowest if x.dtype.bits >= 32 else 0
    return compute((), x.dtype, lambda: guard(line.numel > 0, line.stored(place()), nothing))


@pattern("aten.mode.default")
def mode(op: Op, x: Tensor, axis: int, *_: Any) -> list[Tensor]:
    lines = as_lines(x, axis)
    places = sorted_places(by_value(lines))
    values = _values_at(lines, places)

    def place(*line: Size) -> Scalar:
        def step(i: Size, run: Scalar, longest: Scalar, end: Scalar) -> list[Scalar]:
            run = where(values.at(*line, i + 1).eq(values.at(*line, i)), run + 1, 1)
            return [run, maximum(run, longest), where(run > longest, i + 1, end)]

        return places.at(*line, fold(lines.shape[-1] - 1, [scalar(1), scalar(1), scalar(0)], step)[2])

    return _with_values(op, lines, _one_for_each(lines, place), axis)


def bisect(length: Size, is_after: Callable[[Size], Scalar]) -> Scalar:
    """The first place in range(length) at which `is_after` holds, or `length`."""

    def step(_: Size, low: Scalar, high: Scalar) -> list[Scalar]:
        middle = (low + high) >> 1
        after = is_after(clamp(middle.as_index(), 0, length - 1))
        return [where(after | (low >= high), low, middle + 1), where(after, middle, high)]

    if length == 0:
        return scalar(0)
    return fold(bit_length(scalar(length)).as_index(), [scalar(0), scalar(length)], step)[0]


@pattern("aten.searchsorted.Tensor")
def searchsorted(op: Op, table: Tensor, x: Tensor, _: bool, right: bool, side: Any, sorter: Tensor | None) -> Tensor:
    if sorter is not None:
        table = _values_at(table, checked_indices(sorter, table.shape[-1], what="an index of the sorter"))

    def element(*at: Size) -> Scalar:
        line, value = at[: table.rank - 1], x.at(*at)
        if right or side == "right":
            return bisect(table.shape[-1], lambda i: table.at(*line, i) > value)
        return bisect(table.shape[-1], lambda i: table.at(*line, i) >= value)

    return compute(x.shape, op.dtype, element)
