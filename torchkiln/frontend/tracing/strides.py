"""Restates the ops that address a tensor's storage, since values in a Graph have no strides."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import optimization_hint, statically_known_true

aten = torch.ops.aten

STRIDED_OPS = (aten.as_strided.default, aten.as_strided_copy.default, aten.as_strided_scatter.default)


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
    storage = _in_memory_order(owner)[0]
    order = sorted(range(len(size)), key=lambda axis: -optimization_hint(stride[axis]))
    if _is_dense([size[axis] for axis in order], [stride[axis] for axis in order]):
        count = math.prod(size)
        part = aten.slice.Tensor(storage, 0, offset, offset + count)
        return aten.permute.default(aten.view.default(part, [size[axis] for axis in order]), _inverse(order))
    return aten.index.Tensor(storage, [_addresses(size, stride, offset)])


def _scatter(tensor: torch.Tensor, src: torch.Tensor, size: Any, stride: Any, storage_offset: Any = None) -> Any:
    storage, order = _in_memory_order(tensor)
    offset = 0 if storage_offset is None else storage_offset - tensor.storage_offset()
    written = aten.index_put.default(storage, [_addresses(size, stride, offset)], src)
    return aten.permute.default(aten.view.default(written, [tensor.shape[axis] for axis in order]), _inverse(order))


def _in_memory_order(tensor: torch.Tensor) -> tuple[torch.Tensor, list[int]]:
    order = sorted(range(tensor.dim()), key=lambda axis: -optimization_hint(tensor.stride(axis)))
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
