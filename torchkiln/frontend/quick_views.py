"""The sizes and strides of views without data. With symbolic sizes, PyTorch takes some ten milliseconds for each.

A rule answers only where its answer holds for all sizes, and leaves any other call to PyTorch.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchkiln.frontend import torch_internals
from torchkiln.frontend.quick_shapes import expression, is_ordinary, is_row_major, row_major_strides
from torchkiln.frontend.torch_internals import OpOverload

aten = torch.ops.aten

Geometry = tuple[Sequence[Any], Sequence[Any], Any]  # sizes, strides and offset

_TO_THE_END = (1 << 63) - 1


def view_of(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
    if op not in _RULES or kwargs or not is_ordinary(x := args[0]):
        return None
    numbers = [*x.shape, *(n for each in args[1:] for n in (each if isinstance(each, list | tuple) else [each]))]
    if not all(n is None or type(n) is int or (type(n) is torch.SymInt and n.node.hint is not None) for n in numbers):
        return None
    geometry = _RULES[op](*args) if all(_hint(size) > 0 for size in x.shape) else None
    return geometry and torch_internals.fake_view(x, geometry)


def _hint(size: Any) -> int:
    return size if type(size) is int else size.node.hint


def _is_axis(axis: Any, rank: int) -> bool:
    return type(axis) is int and -rank <= axis < rank


def _is_surely_a_size(size: Any) -> bool:
    return size > 0 if type(size) is int else size.node.expr.is_positive is True


def _permute(x: Tensor, order: Sequence[int]) -> Geometry | None:
    if not all(_is_axis(axis, x.dim()) for axis in order) or sorted(n % x.dim() for n in order) != [*range(x.dim())]:
        return None
    shape, strides = x.shape, x.stride()
    return [shape[axis] for axis in order], [strides[axis] for axis in order], x.storage_offset()


def _transpose(x: Tensor, first: int, second: int) -> Geometry | None:
    if not (_is_axis(first, x.dim()) and _is_axis(second, x.dim())):
        return None
    order = list(range(x.dim()))
    order[first], order[second] = order[second], order[first]
    return _permute(x, order)


def _unsqueeze(x: Tensor, axis: int) -> Geometry | None:
    if not _is_axis(axis, x.dim() + 1):
        return None
    axis, shape, strides = axis % (x.dim() + 1), list(x.shape), list(x.stride())
    strides.insert(axis, shape[axis] * strides[axis] if axis < x.dim() else 1)
    shape.insert(axis, 1)
    return shape, strides, x.storage_offset()


def _expand(x: Tensor, sizes: Sequence[Any]) -> Geometry | None:
    if len(sizes) != x.dim():
        return None
    shape, strides = list(x.shape), list(x.stride())
    for axis, size in enumerate(sizes):
        if expression(size) not in (-1, expression(shape[axis])):
            if expression(shape[axis]) != 1 or not _is_surely_a_size(size):
                return None
            shape[axis], strides[axis] = size, 0
    return shape, strides, x.storage_offset()


def _select(x: Tensor, axis: int, place: int) -> Geometry | None:
    if not _is_axis(axis, x.dim()) or type(x.shape[axis]) is not int or not _is_axis(place, x.shape[axis]):
        return None
    shape, strides = list(x.shape), list(x.stride())
    return shape, strides, x.storage_offset() + place % shape.pop(axis) * strides.pop(axis)


def _slice(x: Tensor, axis: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> Geometry | None:
    if not _is_axis(axis, x.dim()) or torch.SymInt in map(type, (start, end, step)) or step < 1:
        return None
    shape, strides = list(x.shape), list(x.stride())
    if not start and end in (None, _TO_THE_END) and step == 1:
        return shape, strides, x.storage_offset()
    if type(shape[axis]) is not int or not (places := range(shape[axis])[start:end:step]):
        return None
    offset = x.storage_offset() + places.start * strides[axis]
    shape[axis], strides[axis] = len(places), strides[axis] * step
    return shape, strides, offset


def _view(x: Tensor, sizes: Sequence[Any]) -> Geometry | None:
    if not is_row_major(tuple(map(expression, x.shape)), tuple(map(expression, x.stride()))):
        return None
    shape, count = list(sizes), math.prod(x.shape)
    free = [axis for axis, size in enumerate(shape) if type(size) is int and size == -1]
    known = [size for axis, size in enumerate(shape) if axis not in free[:1]]
    if any(_hint(size) < 1 for size in known):
        return None
    if free:
        shape[free[0]] = count // math.prod(known)
    if expression(math.prod(shape)) != expression(count):
        return None
    return shape, row_major_strides(shape), x.storage_offset()


_RULES: dict[Any, Callable[..., Geometry | None]] = {
    aten.permute.default: _permute,
    aten.transpose.int: _transpose,
    aten.unsqueeze.default: _unsqueeze,
    aten.expand.default: _expand,
    aten.select.int: _select,
    aten.slice.Tensor: _slice,
    aten.view.default: _view,
    aten._unsafe_view.default: _view,
}
