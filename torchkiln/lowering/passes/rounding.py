"""Where a program allows it, marks products with narrow weights to round their other operand to bytes.

Products of one operand, such as a layer's queries, keys and values, become one, so that it is rounded once.
"""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np

from torchkiln.lowering.ir.dtypes import float32
from torchkiln.lowering.ir.index import Size, Var, fixed, sole_atom
from torchkiln.lowering.ir.known import table_of
from torchkiln.lowering.ir.products import Contraction
from torchkiln.lowering.ir.quantized import RUN, NarrowMatrix, RoundedProduct, affine_form
from torchkiln.lowering.ir.rewrite import Rewriter, loads_in, substitute
from torchkiln.lowering.ir.scalar import Data, Scalar, guard, loop_variables, scalar
from torchkiln.lowering.ir.tensor import Computed, Constant
from torchkiln.lowering.kernels.parts.packing import constant_view, matrix_axes
from torchkiln.lowering.kernels.parts.run_tiles import STRIP
from torchkiln.lowering.kernels.rounded_gemm import DEEPEST
from torchkiln.lowering.passes.graph import Graph, redefine


def _expert_of(node: Contraction) -> tuple[Scalar, int] | None:
    """If each row takes its weights from a stack: which it takes, and how many there are."""
    for load in loads_in([node.right]):
        if isinstance(load.detail, Constant) and load.sizes and isinstance(atom := sole_atom(load.sizes[0]), Data):
            is_by_row = atom.value.variables <= set(node.axes[:-1])
            return (atom.value, fixed(load.detail.shape[0])) if is_by_row else None
    return None


def _narrow_matrix(node: Contraction) -> NarrowMatrix | None:
    """Its weights, if they are constant codes with a scale and an offset for each run or more."""
    if node.dtype is not float32 or node.window or len(node.depth) != 1 or node.column != node.rank - 1:
        return None
    column, (depth,) = node.axes[-1], node.depth
    if not (isinstance(column.extent, int) and isinstance(depth.extent, int)) or column in node.left.variables:
        return None
    if column.extent < STRIP or depth.extent % RUN or depth.extent > DEEPEST or not (form := affine_form(node.right)):
        return None
    run, step = Var(depth.extent // RUN), Var(RUN)
    split, axes = Rewriter({depth: run.index * RUN + step.index}, lambda same: same), [column, run]
    if chosen := _expert_of(node):
        axes.insert(0, Var(chosen[1]))
        split.done[chosen[0]] = scalar(axes[0].index)
    in_runs = form.moved(split)
    found = constant_view(in_runs.codes, [*axes, step])
    zero, scale, offset = (table_of(table, axes) for table in (in_runs.zero, in_runs.scale, in_runs.offset))
    if found is None or zero is None or scale is None or offset is None:
        return None
    key, codes = found
    least, greatest = int(codes.min()), int(codes.max())
    bits = 4 if greatest - least < 16 else 8
    lowest = (
        int(form.codes.dtype.lowest)
        if bits == 8
        else next(n for n in (0, -8, least) if n <= least and greatest < n + 16)
    )
    offsets = ((lowest - zero.astype(np.float64)) * scale + offset).astype(np.float32)
    return NarrowMatrix(key, codes, lowest, bits, scale, offsets, matrix_axes(form.codes, column, [depth]))


def _side_by_side(parts: Sequence[tuple[Contraction, NarrowMatrix]]) -> RoundedProduct:
    first = parts[0][0]
    ends = list(itertools.accumulate(fixed(node.shape[-1]) for node, _ in parts))
    axes, (*row, column) = loop_variables(shape := [*first.shape[:-1], ends[-1]])
    depth = Var(first.depth[0].extent)

    def moved(node: Contraction, value: Scalar, start: int) -> Scalar:
        return substitute(value, dict(zip([*node.axes, *node.depth], [*row, column - start, depth.index], strict=True)))

    *earlier, right = (moved(node, node.right, start) for (node, _), start in zip(parts, [0, *ends]))
    for weight, end in reversed(list(zip(earlier, ends))):
        right = guard(column < end, weight, right)
    expert = moved(first, chosen[0], 0) if (chosen := _expert_of(first)) else None
    return RoundedProduct(shape, axes, depth, moved(first, first.left, 0), right, [each for _, each in parts], expert)


def round_activations(graph: Graph) -> bool:
    """Returns whether it found any such product."""

    @functools.cache
    def common_axis(place: int, extent: Size) -> Size:
        return Var(extent).index

    groups: dict[Hashable, list[tuple[Contraction, NarrowMatrix]]] = defaultdict(list)
    for node in graph.nodes:
        if type(node) is Contraction and (matrix := _narrow_matrix(node)):
            axes = [*node.axes[:-1], *node.depth]
            left = substitute(node.left, {axis: common_axis(place, axis.extent) for place, axis in enumerate(axes)})
            shared = left, node.shape[:-1], node.depth[0].extent, matrix.bits, matrix.steady_offset
            groups[node if node.nesting or _expert_of(node) else shared].append((node, matrix))
    for parts in groups.values():
        whole, start = _side_by_side(parts), 0
        for node, _ in parts:
            axes, (*row, column) = loop_variables(node.shape)
            part = Computed(node.shape, axes, whole.stored(*row, column + start))
            start += fixed(node.shape[-1])
            redefine(graph, node, part if len(parts) > 1 else whole)
    return bool(groups)
