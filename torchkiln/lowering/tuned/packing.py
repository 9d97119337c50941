"""Rearranging constants at compile time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from torchkiln.lowering.ir.index import Var, flatten, stride_of, total
from torchkiln.lowering.ir.scalar import Scalar
from torchkiln.lowering.ir.tensor import Constant


def constant_view(value: Scalar, axes: Sequence[Var]) -> tuple[Any, np.ndarray] | None:
    """If `value` only reads (and widens) a constant in even steps: a key for it, and its values over `axes`."""
    load = value.args[0] if value.op == "cast" else value
    if load.op != "load" or not isinstance(load.detail, Constant):
        return None
    offset = flatten(load.sizes, load.detail.shape)
    steps, shape = [stride_of(offset, axis) for axis in axes], [axis.extent for axis in axes]
    if not all(isinstance(number, int) for number in (*steps, *shape)):
        return None
    start = offset - total(axis.index * step for axis, step in zip(axes, steps, strict=True))
    if not isinstance(start, int):
        return None
    flat = load.detail.array.reshape(-1)
    bits = flat.view(f"u{flat.itemsize}")  # as_strided cannot carry a bf16 dtype
    view = np.lib.stride_tricks.as_strided(bits[start:], shape, [s * flat.itemsize for s in steps], writeable=False)  # type: ignore[operator]
    return (load.detail, start, tuple(steps), tuple(shape)), view.view(flat.dtype)


def panel_starts(columns: int, width: int) -> list[int]:
    """The last panel overlaps the one before, so that none is partial."""
    return [min(start, columns - width) for start in range(0, columns, width)]


def pack_panels(matrices: np.ndarray, batch_rank: int, width: int) -> np.ndarray:
    """[batch..., column, depth...] as [batch..., panel, depth..., width]."""
    if (missing := width - matrices.shape[batch_rank]) > 0:
        matrices = np.pad(matrices, [(0, missing * (axis == batch_rank)) for axis in range(matrices.ndim)], "edge")
    batch, (columns, *depth) = matrices.shape[:batch_rank], matrices.shape[batch_rank:]
    starts, by_depth = panel_starts(columns, width), np.moveaxis(matrices, batch_rank, -1)
    packed = np.empty((*batch, len(starts), *depth, width), matrices.dtype)
    for panel, start in zip(np.moveaxis(packed, batch_rank, 0), starts, strict=True):
        panel[...] = by_depth[..., start : start + width]
    return packed
