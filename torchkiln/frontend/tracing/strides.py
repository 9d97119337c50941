"""Restates the ops that address a tensor's storage, since values in a Graph have no strides."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false, optimization_hint, statically_known_true

from torchkiln.frontend.torch_internals import schema, storage_id

aten = torch.ops.aten

_NEARBY = 1 << 16
OUTSIDE = "it addresses memory outside of the tensor that the model is given"
STRIDED_OPS = (aten.as_strided.default, aten.as_strided_copy.default, aten.as_strided_scatter.default)


def given_offset(op: Any, args: Any, kwargs: Any) -> Any:
    """Of `as_strided` or one of its forms."""
    position = offset_position(op)
    return args[position] if position < len(args) else kwargs.get("storage_offset")


def offset_position(op: Any) -> int:
    return [argument.name for argument in schema(op).arguments].index("storage_offset")


def fills_its_memory(tensor: torch.Tensor) -> bool:
    """It has no gaps and no overlaps."""
    order = _memory_order(tensor.stride())
    return _is_dense([tensor.shape[axis] for axis in order], [tensor.stride(axis) for axis in order])


def is_same_view(a: torch.Tensor, b: torch.Tensor) -> bool:
    geometries = ([*x.shape, *x.stride(), x.storage_offset()] for x in (a, b))
    return storage_id(a) == storage_id(b) and a.dtype == b.dtype and _same(*geometries)


def has_geometry(tensor: torch.Tensor, size: Any, stride: Any) -> bool:
    axes = [axis for axis, extent in enumerate(size) if not statically_known_true(extent == 1)]
    return _same([*size], [*tensor.shape]) and _same([stride[i] for i in axes], [tensor.stride(i) for i in axes])


def last_address(size: Any, stride: Any, offset: Any) -> Any:
    return offset + sum((extent - 1) * step for extent, step in zip(size, stride, strict=True))


def copy_with_layout(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor that is no view, with the same strides and offset. Memory far before the offset is never touched."""
    plain, offset = tensor.detach().resolve_conj().resolve_neg(), tensor.storage_offset()
    if plain.numel() == 0 or (offset == 0 and fills_its_memory(plain)):
        return plain.clone().requires_grad_(tensor.requires_grad)
    offset = plain.storage_offset()
    memory = plain.new_empty(last_address(plain.shape, plain.stride(), offset) + 1)
    start = max(0, offset - _NEARBY)
    memory[start:] = plain.as_strided([len(memory) - start], [1], start)
    copy = plain.new_empty(0).set_(memory.untyped_storage(), offset, plain.shape, plain.stride())
    return copy.requires_grad_(tensor.requires_grad)


def _memory_order(stride: Any) -> list[int]:
    return sorted(range(len(stride)), key=lambda axis: -optimization_hint(stride[axis]))


def without_layout(op: Any, owner: torch.Tensor, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """What `op` gives, computed from `owner`, the tensor that fills the storage which `tensor` views."""
    if op is aten.as_strided_scatter.default:
        return _scatter(tensor, *args, **kwargs)
    return _read(owner, tensor, *args, **kwargs)


def _read(owner: torch.Tensor, tensor: torch.Tensor, size: Any, stride: Any, storage_offset: Any = None) -> Any:
    offset = tensor.storage_offset() if storage_offset is None else storage_offset
    if _same([*size, *stride, offset], [*tensor.shape, *tensor.stride(), tensor.storage_offset()]):
        return tensor
    if any(statically_known_true(extent == 0) for extent in size):
        return aten.full.default(size, 0, dtype=tensor.dtype)
    storage, offset = _in_memory_order(owner)[0], offset - owner.storage_offset()
    _require_within(storage, size, stride, offset)
    order = _memory_order(stride)
    if _is_dense([size[axis] for axis in order], [stride[axis] for axis in order]):
        count = math.prod(size)
        part = aten.slice.Tensor(storage, 0, offset, offset + count)
        return aten.permute.default(aten.view.default(part, [size[axis] for axis in order]), _inverse(order))
    return aten.index.Tensor(storage, [_addresses(size, stride, offset)])


def _scatter(tensor: torch.Tensor, src: torch.Tensor, size: Any, stride: Any, storage_offset: Any = None) -> Any:
    storage, order = _in_memory_order(tensor)
    offset = 0 if storage_offset is None else storage_offset - tensor.storage_offset()
    _require_within(storage, size, stride, offset)
    written = aten.index_put.default(storage, [_addresses(size, stride, offset)], src)
    return aten.permute.default(aten.view.default(written, [tensor.shape[axis] for axis in order]), _inverse(order))


def _require_within(storage: torch.Tensor, size: Any, stride: Any, offset: Any) -> None:
    """Asking leaves a guard where sizes are dynamic."""
    if guard_or_false(offset < 0) or guard_or_false(last_address(size, stride, offset) >= storage.numel()):
        raise NotImplementedError(OUTSIDE)


def _in_memory_order(tensor: torch.Tensor) -> tuple[torch.Tensor, list[int]]:
    order = _memory_order(tensor.stride())
    permuted = aten.permute.default(tensor, order)
    if not _is_dense(permuted.shape, permuted.stride()):
        raise NotImplementedError("it addresses the storage of a tensor that has gaps or overlaps")
    return aten.view.default(permuted, [tensor.numel()]), order


def _addresses(size: Any, stride: Any, offset: Any) -> torch.Tensor:
    addresses = aten.full.default([], offset, dtype=torch.int64)
    for extent, step in zip(size, stride, strict=True):
        steps = aten.mul.Tensor(aten.arange.default(extent, dtype=torch.int64), step)
        addresses = aten.add.Tensor(aten.unsqueeze.default(addresses, -1), steps)
    return addresses


def _is_dense(size: Any, stride: Any) -> bool:
    return all(
        statically_known_true(extent <= 1) or statically_known_true(step == math.prod(size[axis + 1 :]))
        for axis, (extent, step) in enumerate(zip(size, stride, strict=True))
    )


def _same(left: list[Any], right: list[Any]) -> bool:
    return len(left) == len(right) and all(statically_known_true(a == b) for a, b in zip(left, right, strict=True))


def _inverse(order: list[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]
