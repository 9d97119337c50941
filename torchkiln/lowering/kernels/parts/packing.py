"""Rearranging constants at compile time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from torchkiln.lowering.ir.index import Size, Var, flatten, smaller, sole_atom, stride_of, total
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.scalar import Scalar
from torchkiln.lowering.ir.steps import Layout
from torchkiln.lowering.ir.tensor import Constant, Tensor


class Strides(NamedTuple):
    source: Tensor
    start: int
    steps: tuple[int, ...]
    shape: tuple[int, ...]


class ConstantView(NamedTuple):
    key: Strides
    values: np.ndarray


def strides_of(value: Scalar, axes: Sequence[Var]) -> Strides | None:
    """If `value` only reads (and widens) a tensor in even steps over `axes`."""
    load = value.args[0] if value.op is Opcode.CAST else value
    if not isinstance(source := load.detail, Tensor):
        return None
    offset = flatten(load.sizes, source.shape)
    steps = [step for axis in axes if isinstance(step := stride_of(offset, axis), int)]
    shape = [axis.extent for axis in axes if isinstance(axis.extent, int)]
    if not len(steps) == len(shape) == len(axes):
        return None
    start = offset - total(axis.index * step for axis, step in zip(axes, steps, strict=True))
    return Strides(source, start, tuple(steps), tuple(shape)) if isinstance(start, int) else None


def constant_view(value: Scalar, axes: Sequence[Var]) -> ConstantView | None:
    """The same for a constant: a key for it, and its values over `axes`."""
    if (key := strides_of(value, axes)) is None or not isinstance(key.source, Constant):
        return None
    flat = key.source.array.reshape(-1)
    bits = flat.view(f"u{flat.itemsize}")  # as_strided cannot carry a bf16 dtype
    steps = [step * flat.itemsize for step in key.steps]
    view = np.lib.stride_tricks.as_strided(bits[key.start :], key.shape, steps, writeable=False)
    return ConstantView(key, view.view(flat.dtype))


def narrowest(table: np.ndarray) -> np.ndarray:
    """f32 values as f16, if that holds them all exactly."""
    with np.errstate(over="ignore"):
        halves = table.astype(np.float16) if table.dtype == np.float32 else table
    return halves if halves is table or np.array_equal(halves, table) else table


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


@dataclass(frozen=True)
class InPanels(Layout):
    """`order` names the matrix's column axis and then its depth axis."""

    columns: Size

    def address(self, position: Sequence[Size]) -> Size:
        (column, k), (_, depth, width) = (position[axis] for axis in self.order), self.buffer.dims
        panel = column // width
        return (panel * depth + k) * width + column - smaller(panel * width, self.columns - width)

    @property
    def is_row_major(self) -> bool:
        return False


def matrix_axes(value: Scalar, column: Var, depth: Sequence[Var]) -> tuple[Constant, tuple[int, int]] | None:
    """If `value` reads (and widens) all of a constant matrix: the matrix, and which axes `column` and `depth` are."""
    load = value.args[0] if value.op is Opcode.CAST else value
    if not isinstance(matrix := load.detail, Constant) or len(depth) != 1:
        return None
    axes = [sole_atom(index) for index in load.sizes]
    if axes not in ([column, *depth], [*depth, column]) or matrix.numel != column.extent * depth[0].extent:
        return None
    return matrix, (axes.index(column), axes.index(depth[0]))
