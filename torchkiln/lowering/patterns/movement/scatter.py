"""Ops that write at indexed places. They update in place, and repeated indices take effect in order."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Sequence
from typing import Any

from torchkiln.lowering.ir import dtypes
from torchkiln.lowering.ir.forms import Scattering
from torchkiln.lowering.ir.index import Size, larger, named, smaller, unflatten
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.program import checked_indices, require
from torchkiln.lowering.ir.routine import Routine
from torchkiln.lowering.ir.scalar import convert, maximum, minimum, scalar, where
from torchkiln.lowering.ir.tensor import Tensor, compute, reshape
from torchkiln.lowering.patterns.lines import flat, replaced, with_an_axis
from torchkiln.lowering.patterns.movement.selection import mask_positions
from torchkiln.lowering.registry import Op, pattern

Place = Callable[..., Sequence[Any]]

_COMBINE: dict[Opcode, Callable[[Any, Any], Any]] = {
    Opcode.ADD: lambda old, new: old + new,
    Opcode.MUL: lambda old, new: old * new,
    Opcode.MAX: maximum,
    Opcode.MIN: minimum,
}
_KINDS = {
    "sum": Opcode.ADD,
    "add": Opcode.ADD,
    "mean": Opcode.ADD,
    "prod": Opcode.MUL,
    "multiply": Opcode.MUL,
    "amax": Opcode.MAX,
    "amin": Opcode.MIN,
}
_RUN = 128  # elements of a long row that one worker takes


def scatter_into(
    x: Tensor,
    shape: Sequence[Size],
    ordered: Collection[int],
    place: Place,
    value: Callable[..., Any],
    kind: Opcode | None = None,
) -> Tensor:
    """`x` after `value(*at)` is put at `place(*at)`, or combined by `kind`, for each position in `shape`.

    Only positions that differ in nothing but the `ordered` axes may share a place.
    """
    if 0 in shape or 0 in x.shape:
        return x
    last = len(shape) - 1
    has_run = last >= 0 and last not in ordered
    run = _RUN if has_run and isinstance(shape[last], int) and shape[last] % _RUN == 0 else None
    grid = [1 if axis in ordered else size for axis, size in enumerate(shape)]
    if has_run:
        grid[last] = shape[last] // run if run else 1
    with Routine(grid) as routine, contextlib.ExitStack() as loops:
        result, at = routine.output(x.shape, x.dtype, initial=x), list(routine.position)
        routine.reads_once = True
        for axis in sorted(ordered):
            at[axis] = loops.enter_context(routine.loop(shape[axis]))
        if has_run:
            at[last] = at[last] * _RUN + loops.enter_context(routine.loop(run or shape[last], independent=True))
        target, new = place(*at), value(*at)
        if kind:
            new = _COMBINE[kind](routine.read(result, *target), convert(new, x.dtype.arithmetic))
        routine.write(result, target, new)
    if not x.dtype.is_complex or kind in (None, Opcode.ADD):
        routine.form = Scattering(x, shape, ordered, place, value, kind)
    return result


def _reduced_into(
    x: Tensor, shape: Sequence[Size], axis: int, place: Place, value: Callable[..., Any], how: str, include_self: bool
) -> Tensor:
    kind = _KINDS[how]
    if not include_self:
        neutral = {Opcode.ADD: 0, Opcode.MUL: 1, Opcode.MAX: x.dtype.lowest, Opcode.MIN: x.dtype.highest}[kind]
        x = scatter_into(x, shape, [axis], place, lambda *_: neutral)
    result = scatter_into(x, shape, [axis], place, value, kind)
    if how != "mean":
        return result
    counts = compute(x.shape, dtypes.int64, lambda *_: int(include_self))
    counts = scatter_into(counts, shape, [axis], place, lambda *_: 1, Opcode.ADD)

    def mean(*at: Size) -> Any:
        total, count = result.at(*at), maximum(counts.at(*at), 1)
        if x.dtype.is_float or x.dtype.is_complex:
            return total / count.to(total.dtype.real)
        total = total.to(dtypes.int64)
        return where(total < 0, total - count + 1, total) / count

    return compute(x.shape, x.dtype, mean)


def _scatter_place(x: Tensor, axis: int, index: Tensor) -> Place:
    index = checked_indices(index, x.shape[axis], what="a scatter index")
    return lambda *at: replaced(at, axis, index.at(*at))


@pattern("aten.scatter", "aten.scatter_add", "aten.scatter_reduce")
def scatter(op: Op, x: Tensor, axis: int, index: Tensor, source: Any, how: str = "", include_self: bool = True) -> Any:
    if 0 in index.shape:
        return x
    x, index, how = with_an_axis(x), with_an_axis(index), "add" if op.packet == "aten.scatter_add" else how
    axis %= x.rank
    value = with_an_axis(source).stored if isinstance(source, Tensor) else lambda *_: convert(source, x.dtype)
    place = _scatter_place(x, axis, index)
    if how:
        return reshape(_reduced_into(x, index.shape, axis, place, value, how, include_self), op.shape)
    return reshape(scatter_into(x, index.shape, [axis], place, value), op.shape)


def _slices(x: Tensor, axis: int, index: Tensor, wrap: bool = False) -> tuple[Tensor, list[Size], int, Place]:
    """What the index_* ops write: `x` with an axis, the shape of the slices together, the axis and their places."""
    x = with_an_axis(x)
    axis %= x.rank
    index = checked_indices(flat(index), x.shape[axis], wrap)
    return x, replaced(x.shape, axis, index.numel), axis, lambda *at: replaced(at, axis, index.at(at[axis]))


@pattern("aten.index_copy.default")
def index_copy(op: Op, x: Tensor, axis: int, index: Tensor, source: Tensor) -> Tensor:
    x, shape, axis, place = _slices(x, axis, index)
    return reshape(scatter_into(x, shape, [axis], place, with_an_axis(source).stored), op.shape)


@pattern("aten.index_fill.int_Scalar", "aten.index_fill.int_Tensor")
def index_fill(op: Op, x: Tensor, axis: int, index: Tensor, fill: Any) -> Tensor:
    x, shape, axis, place = _slices(x, axis, index, wrap=True)
    value = fill.stored() if isinstance(fill, Tensor) else fill
    return reshape(scatter_into(x, shape, [axis], place, lambda *_: value), op.shape)


@pattern("aten.index_add.default")
def index_add(op: Op, x: Tensor, axis: int, index: Tensor, source: Tensor, alpha: Any) -> Tensor:
    x, shape, axis, place = _slices(x, axis, index)

    def value(*at: Size) -> Any:
        element = with_an_axis(source).at(*at)
        return element if alpha == 1 else element * convert(alpha, x.dtype.arithmetic)

    return reshape(scatter_into(x, shape, [axis], place, value, Opcode.ADD), op.shape)


@pattern("aten.index_reduce")
def index_reduce(op: Op, x: Tensor, axis: int, index: Tensor, source: Tensor, how: str, include_self: bool) -> Tensor:
    x, shape, axis, place = _slices(x, axis, index)
    return reshape(_reduced_into(x, shape, axis, place, with_an_axis(source).stored, how, include_self), op.shape)


@pattern("aten.put")
def put(op: Op, x: Tensor, index: Tensor, source: Tensor, accumulate: bool) -> Tensor:
    index = checked_indices(flat(index), x.numel, wrap=True)
    kind = Opcode.ADD if accumulate else None
    return scatter_into(
        x, index.shape, [0], lambda i: unflatten(index.at(i).as_index(), x.shape), flat(source).at, kind
    )


def _broadcast_shape(tensors: Sequence[Tensor]) -> list[Size]:
    """Unlike other sizes, the count of a mask may turn out to be 1, and then broadcasts."""
    shape: list[Size] = []
    for axis in range(-max(each.rank for each in tensors), 0):
        size: Size = 1
        for other in (each.shape[axis] for each in tensors if each.rank >= -axis):
            if size == 1 or (isinstance(other, int) and other != 1):
                size = other
            elif other not in (1, size) and not isinstance(size, int):
                size = named(larger(size, other) * smaller(smaller(size, other), 1))
        shape.append(size)
    return shape


def _stretched(x: Tensor, shape: Sequence[Size]) -> Tensor:
    if x.rank > len(shape):
        x = reshape(x, x.shape[x.rank - len(shape) :])
    pairs = list(zip(x.shape, shape[len(shape) - x.rank :], strict=True))
    for own, size in pairs:
        fits = scalar(own).eq(size) | scalar(own).eq(1)
        require((), lambda fits=fits: fits, "the indices and the values cannot be broadcast to one shape")

    def element(*at: Size) -> Any:
        own_axes = zip(at[len(at) - x.rank :], pairs, strict=True)
        return x.stored(*(i if own == size else smaller(i, own - 1) for i, (own, size) in own_axes))

    return compute(shape, x.dtype, element)


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (dtypes.bool_, dtypes.uint8)


def _put_where(x: Tensor, first: int, mask: Tensor, values: Tensor, accumulate: bool) -> Tensor:
    """Values that are the same for every selected place need no list of the places."""
    trailing = x.shape[first + mask.rank :]
    values = _stretched(values, [*x.shape[:first], 1, *trailing])

    def element(*at: Size) -> Any:
        old, new = x.at(*at), convert(values.at(*at[:first], 0, *at[first + mask.rank :]), x.dtype.arithmetic)
        return where(mask.at(*at[first : first + mask.rank]).to(dtypes.bool_), old + new if accumulate else new, old)

    return compute(x.shape, x.dtype, element)


@pattern("aten.index_put", "aten._unsafe_index_put", "aten._index_put_impl")
def index_put(op: Op, x: Tensor, indices: list[Any], values: Tensor, accumulate: bool, *_: Any) -> Tensor:
    present = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(present) == 1 and _is_mask(present[0][1]):
        first, mask = present[0]
        count_axis = first + mask.rank - x.rank - 1
        if values.rank < -count_axis or values.shape[count_axis] == 1:
            return _put_where(x, first, mask, values, accumulate)
    expanded = [each for index in indices for each in (mask_positions(index) if _is_mask(index) else [index])]
    by_axis = {axis: index for axis, index in enumerate(expanded) if index is not None}
    block = _broadcast_shape(list(by_axis.values())) if by_axis else []
    by_axis = {axis: checked_indices(_stretched(index, block), x.shape[axis], True) for axis, index in by_axis.items()}
    free = [axis for axis in range(x.rank) if axis not in by_axis]
    start = min(by_axis) if by_axis and max(by_axis) - min(by_axis) + 1 == len(by_axis) else 0
    end = start + len(block)
    shape = [*(x.shape[axis] for axis in free[:start]), *block, *(x.shape[axis] for axis in free[start:])]

    def place(*at: Size) -> list[Any]:
        others = iter([*at[:start], *at[end:]])
        return [by_axis[axis].at(*at[start:end]) if axis in by_axis else next(others) for axis in range(x.rank)]

    return scatter_into(
        x, shape, range(start, end), place, _stretched(values, shape).stored, Opcode.ADD if accumulate else None
    )
