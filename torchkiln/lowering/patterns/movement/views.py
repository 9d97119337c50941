"""Ops that only move elements. They cost nothing unless fusion has to store their result."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from torchkiln.lowering.ir import tensor
from torchkiln.lowering.ir.backend import is_portable
from torchkiln.lowering.ir.forms import Concatenation, Insertion, Padding, compute_as
from torchkiln.lowering.ir.index import Size, clamp, larger, never_negative, smaller
from torchkiln.lowering.ir.known import is_all_zeros
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.program import require
from torchkiln.lowering.ir.routine import Routine
from torchkiln.lowering.ir.scalar import Scalar, const, convert, guard, scalar, where
from torchkiln.lowering.ir.tensor import Tensor, cast, compute, real_parts
from torchkiln.lowering.patterns.lines import replaced
from torchkiln.lowering.registry import Op, pattern

_PIECES_AT_ONCE = 8  # a kernel has a limited number of operands


def from_the_start(index: Size, size: Size) -> Size:
    """Python's reading of a negative index."""
    if isinstance(index, int):
        return index + size if index < 0 else index
    return index if never_negative(index) else where(index < 0, index + size, index).as_index()


def _slice_start(start: Size | None, size: Size) -> Size:
    return 0 if start is None else clamp(from_the_start(start, size), 0, size)


def _selected(index: Size, size: Size) -> Size:
    index = from_the_start(index, size)
    require((), lambda: (index >= 0) & (index < size), "the selected index is out of range", "index")
    return index


@pattern("aten.clone", "aten.alias", "aten.detach", "aten.contiguous", "aten.lift_fresh_copy", "aten._to_copy")
@pattern("prims.convert_element_type")
def same_values(op: Op, x: Tensor, *_: Any) -> Tensor:
    return x


@pattern("aten.view.default", "aten.reshape", "aten._unsafe_view", "aten.squeeze", "aten.unsqueeze")
def reshape(op: Op, x: Tensor, *_: Any) -> Tensor:
    return tensor.reshape(x, op.shape)


@pattern("aten.permute")
def permute(op: Op, x: Tensor, order: list[int]) -> Tensor:
    return tensor.permute(x, order)


@pattern("aten.transpose.int", "aten.t")
def transpose(op: Op, x: Tensor, first: int = 0, second: int = -1) -> Tensor:
    order = list(range(x.rank))
    if order:
        order[first], order[second] = order[second], order[first]
    return tensor.permute(x, order)


@pattern("aten.expand")
def expand(op: Op, x: Tensor, *_: Any) -> Tensor:
    return tensor.expand(x, op.shape)


@pattern("aten.copy.default")
def copy(op: Op, destination: Tensor, source: Tensor, *_: Any) -> Tensor:
    return tensor.expand(source, op.shape)


@pattern("aten.slice.Tensor")
def slice_(op: Op, x: Tensor, axis: int, start: Size | None, end: Size | None, step: Size) -> Tensor:
    size = x.shape[axis]
    first = _slice_start(start, size)
    last = size if end is None else clamp(from_the_start(end, size), first, size)
    shape = replaced(x.shape, axis, (last - first + step - 1) // step) if None in op.shape else op.shape
    return compute(shape, x.dtype, lambda *at: x.stored(*replaced(at, axis, first + at[axis] * step)))


@pattern("aten.select.int")
def select(op: Op, x: Tensor, axis: int, index: Size) -> Tensor:
    axis, index = axis % x.rank, _selected(index, x.shape[axis])
    return compute(op.shape, x.dtype, lambda *at: x.stored(*at[:axis], index, *at[axis:]))


@pattern("aten.split_with_sizes", "aten.split.Tensor")
def split(op: Op, x: Tensor, sizes: Any, axis: int) -> list[Tensor]:
    def piece(shape: Sequence[Size], start: Size) -> Tensor:
        return compute(shape, x.dtype, lambda *at: x.stored(*replaced(at, axis, start + at[axis])))

    return list(map(piece, op.shapes, itertools.accumulate((shape[axis] for shape in op.shapes), initial=0)))


def _like(source: Tensor, x: Tensor) -> Tensor:
    """A routine converts what it writes, but a named op does not."""
    return cast(source, x.dtype) if is_portable() else source


def _insertion(x: Tensor, source: Tensor, axis: int, first: Size, step: Size) -> Insertion:
    x, source = real_parts(x), real_parts(source)
    return Insertion(x, source, replaced([0] * x.rank, axis, first), replaced([1] * x.rank, axis, step))


@pattern("aten.slice_scatter")
def slice_scatter(op: Op, x: Tensor, source: Tensor, axis: int, start: Size | None, end: Any, step: Size) -> Tensor:
    first, source = _slice_start(start, x.shape[axis]), _like(source, x)
    if step == 1 and not is_portable() and is_all_zeros(x):
        return _among_zeros(x, source, axis % x.rank, first)
    with Routine(source.shape) as routine:
        at, result = routine.position, routine.output(x.shape, x.dtype, initial=x)
        routine.write(result, replaced(at, axis, first + at[axis] * step), source.stored(*at))
    routine.form = _insertion(x, source, axis % x.rank, first, step)
    return result


@pattern("aten.select_scatter")
def select_scatter(op: Op, x: Tensor, source: Tensor, axis: int, index: Size) -> Tensor:
    source, axis, index = _like(source, x), axis % x.rank, _selected(index, x.shape[axis])
    if not is_portable() and is_all_zeros(x):
        return _among_zeros(x, tensor.reshape(source, replaced(x.shape, axis, 1)), axis, index)
    return with_slice(x, source, axis, index)


def _among_zeros(x: Tensor, source: Tensor, axis: int, first: Size) -> Tensor:
    """A slice's gradient needs no buffer of zeros, and fuses with its readers."""

    def element(*at: Size) -> Scalar:
        is_inside = scalar(at[axis] >= first) & scalar(at[axis] < first + source.shape[axis])
        return guard(is_inside, source.stored(*replaced(at, axis, at[axis] - first)), const(0, x.dtype))

    return compute(x.shape, x.dtype, element)


def with_slice(x: Tensor, source: Tensor, axis: int, index: Size) -> Tensor:
    """`x` with `source` at an `index` that is in range."""
    with Routine(source.shape) as routine:
        at, result = routine.position, routine.output(x.shape, x.dtype, initial=x)
        routine.write(result, [*at[:axis], index, *at[axis:]], source.stored(*at))
    routine.form = _insertion(x, tensor.reshape(source, replaced(x.shape, axis, 1)), axis, index, 1)
    return result


def concatenate(pieces: Sequence[Tensor], axis: int) -> Tensor:
    if len(pieces) > _PIECES_AT_ONCE:
        groups = [pieces[start : start + _PIECES_AT_ONCE] for start in range(0, len(pieces), _PIECES_AT_ONCE)]
        return concatenate([concatenate(group, axis) for group in groups], axis)
    starts = list(itertools.accumulate((piece.shape[axis] for piece in pieces), initial=0))

    def element(*at: Size) -> Any:
        values = [p.stored(*replaced(at, axis, at[axis] - start)) for p, start in zip(pieces, starts, strict=False)]
        chosen = values.pop()
        for value, end in reversed(list(zip(values, starts[1:], strict=False))):
            chosen = guard(at[axis] < end, value, chosen)
        return chosen

    form = Concatenation([*map(real_parts, pieces)], axis % pieces[0].rank) if len(pieces) > 1 else None
    return compute_as(form, replaced(pieces[0].shape, axis, starts[-1]), pieces[0].dtype, element)


@pattern("aten.cat.default")
def cat(op: Op, pieces: list[Tensor], axis: int) -> Tensor:
    filled = [cast(piece, op.dtype) for piece in pieces if 0 not in piece.shape]
    if not filled:
        return compute(op.shape, op.dtype, lambda *_: 0)
    joined = concatenate(filled, axis)
    return compute(op.shape, op.dtype, joined.stored)


@pattern("aten.constant_pad_nd")
def constant_pad(op: Op, x: Tensor, padding: list[Size], fill: Any) -> Tensor:
    def element(*at: Size) -> Any:
        position = list(at)
        inside: Any = True
        for axis, before, after in zip(range(x.rank - 1, -1, -1), padding[::2], padding[1::2], strict=False):
            position[axis] -= before
            inside = inside & (position[axis] >= 0) & (after == 0 or position[axis] < x.shape[axis])
        return guard(inside, x.stored(*position), convert(fill, x.dtype))

    return compute_as(_padding(x, padding, fill), op.shape, x.dtype, element)


def _padding(x: Tensor, padding: list[Size], fill: Any) -> Padding | None:
    """None where the op may as well crop, by amounts that only a call knows."""
    amounts = [*padding, *[0] * (2 * x.rank - len(padding))]
    before, after, value = amounts[-2::-2], amounts[::-2], convert(fill, x.dtype)
    is_known = all(isinstance(amount, int) or never_negative(amount) for amount in amounts)
    # A pad that crops a whole axis leaves nothing of `x`.
    keeps_some = all(
        never_negative(size + smaller(first, 0) - 1) or never_negative(first) for size, first in zip(x.shape, before)
    )
    if x.dtype.is_complex or value.op is not Opcode.CONST or not is_known or not keeps_some:
        return None
    return Padding(x, before, [larger(amount, 0) for amount in after], value)


@pattern("aten.flip")
def flip(op: Op, x: Tensor, axes: list[int]) -> Tensor:
    flipped = {axis % max(x.rank, 1) for axis in axes}
    return compute(
        x.shape, x.dtype, lambda *at: x.stored(*(x.shape[a] - 1 - i if a in flipped else i for a, i in enumerate(at)))
    )


@pattern("aten.repeat")
def repeat(op: Op, x: Tensor, *_: Any) -> Tensor:
    def element(*at: Size) -> Any:
        return x.stored(*(index % size for index, size in zip(at[len(at) - x.rank :], x.shape, strict=True)))

    return compute(op.shape, x.dtype, element)
