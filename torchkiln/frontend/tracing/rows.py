"""Where only one row of a tensor is read, such as a classifier's first token, the ops before it compute only that row.

This happens as the graph is traced, so that a backward pass gains too.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torchkiln.frontend import torch_internals
from torchkiln.frontend.tracing.graph import SYMBOLIC, leaves
from torchkiln.frontend.tracing.mutation import addresses_storage, storages_of, written_storages

aten = torch.ops.aten

Axes = dict[int | str, int]  # for each operand that runs along an axis of the result, by position or keyword: its own

_PRODUCTS = (aten.linear.default, aten.matmul.default)
_RESHAPES = (aten.view.default, aten.reshape.default)
_ELEMENTWISE = (aten.dropout.default, aten.contiguous.default, aten.to.dtype, aten.alias.default)  # may be views


class Row(NamedTuple):
    axis: int
    place: int


class SingleRows:
    """A narrowed node's value keeps its rank, with size 1 along the row's axis."""

    def __init__(self, graph: torch.fx.Graph) -> None:
        self._narrowed: dict[Node, tuple[Row, Axes]] = {}
        if any(map(addresses_storage, graph.nodes)):
            return
        written = set[int]().union(*map(written_storages, graph.nodes))
        wanted: dict[Node, set[Row | None]] = defaultdict(set)  # None is the whole tensor
        for node in reversed(graph.nodes):
            rows, read = wanted.pop(node, set()), dict[int | str, Row]()
            if _reads_no_elements(node):
                continue
            if node.target is aten.select.int and isinstance(node.args[2], int):
                read = {0: Row(node.args[1] % len(_shape(node.args[0])), node.args[2])}
            elif len(rows) == 1 and (row := rows.pop()) and written.isdisjoint(storages_of(node)):
                if axes := _operand_axes(node, row.axis):
                    self._narrowed[node] = row, axes
                    read = {key: Row(axis, row.place) for key, axis in axes.items()}
            for key, operand in _operands(node).items():
                for each in filter(lambda leaf: isinstance(leaf, Node), leaves(operand)):
                    wanted[each].add(read.get(key))
        for node in reversed(list(self._narrowed)):  # No narrowed tensor shares memory with a whole one.
            if (node.target.is_view or node.target in _ELEMENTWISE) and node.args[0] not in self._narrowed:
                del self._narrowed[node]
        if not any(node.target in _PRODUCTS for node in self._narrowed):  # The lowering skips other unread elements.
            self._narrowed.clear()

    def changes(self, node: Node) -> bool:
        return node in self._narrowed or any(each in self._narrowed for each in node.all_input_nodes)

    def arguments(self, node: Node, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """What to call the node's op with, given its operands' values."""
        if node.target is aten.select.int and node.args[0] in self._narrowed:
            return (*args[:2], 0), kwargs
        if node not in self._narrowed:
            return args, kwargs
        (row, axes), given = self._narrowed[node], dict(enumerate(args)) | kwargs
        for key, axis in axes.items():
            if _operands(node)[key] not in self._narrowed:
                given[key] = given[key].select(axis, row.place).unsqueeze(axis)
        if node.target in _RESHAPES:
            return (given[0].contiguous(), [1 if n == row.axis else size for n, size in enumerate(_shape(node))]), {}
        return tuple(given[place] for place in range(len(args))), {key: given[key] for key in kwargs}


def _operands(node: Node) -> dict[int | str, Any]:
    return dict(enumerate(node.args)) | node.kwargs


def _shape(node: Any) -> tuple[Any, ...]:
    return tuple(getattr(node.meta.get("val"), "shape", ())) if isinstance(node, Node) else ()


def _reads_no_elements(node: Node) -> bool:
    if node.target is aten._assert_tensor_metadata.default:
        return all(_operands(node).get(key) is None for key in (1, 2, "size", "stride"))
    return node.target is aten.sym_size.int and isinstance(node.meta.get("val"), SYMBOLIC)


def _broadcast(node: Node, axis: int, *keys: int | str) -> Axes:
    from_end, shapes = axis - len(_shape(node)), {key: _shape(_operands(node).get(key)) for key in keys}
    return {
        key: len(shape) + from_end
        for key, shape in shapes.items()
        if len(shape) >= -from_end and not statically_known_true(shape[from_end] == 1)
    }


def _operand_axes(node: Node, axis: int) -> Axes:
    """Empty unless each row of the result follows from the same row of these operands."""
    op, args, shape = node.target, node.args, _shape(node)
    if not isinstance(op, torch_internals.OpOverload) or statically_known_true(shape[axis] == 1):
        return {}
    if op in _ELEMENTWISE or torch.Tag.pointwise in op.tags:
        return _broadcast(node, axis, *_operands(node))
    return _RULES[op](node, axis, len(shape), *args[1:]) if op in _RULES else {}


def _reshape(node: Node, axis: int, *_: Any) -> Axes:
    before, after = _shape(node.args[0]), _shape(node)
    for own, size in enumerate(before):
        if statically_known_true(size == after[axis]):
            if statically_known_true(math.prod(before[:own]) == math.prod(after[:axis])):
                return {0: own}
    return {}


def _transpose(_: Node, axis: int, rank: int, first: int, second: int) -> Axes:
    return {0: {first % rank: second % rank, second % rank: first % rank}.get(axis, axis)}


def _attention(node: Node, axis: int, rank: int, *_: Any) -> Axes:
    is_causal = _operands(node).get(5) or node.kwargs.get("is_causal")
    return _broadcast(node, axis, 0, 3, "attn_mask") if axis == rank - 2 and not is_causal else {}


def _linear(node: Node, axis: int, rank: int, *_: Any) -> Axes:
    """Not with a bias that may have rows of its own, nor with a weight that leaves no axis of features."""
    bias = _operands(node).get(2, node.kwargs.get("bias"))
    return {0: axis} if axis < rank - 1 and len(_shape(node.args[1])) == 2 and len(_shape(bias)) < 2 else {}


def _matmul(node: Node, axis: int, rank: int, right: Node) -> Axes:
    return (
        _broadcast(node, axis, 0) if axis == rank - 2 and min(len(_shape(node.args[0])), len(_shape(right))) > 1 else {}
    )


def _norm(_: Node, axis: int, rank: int, normalized: list[Any], *rest: Any) -> Axes:
    return {0: axis} if axis < rank - len(normalized) else {}


def _along_another_axis(_: Node, axis: int, rank: int, own: int = 0, *rest: Any) -> Axes:
    return {0: axis} if own % rank != axis else {}


_RULES: dict[Any, Callable[..., Axes]] = {
    aten.linear.default: _linear,
    aten.matmul.default: _matmul,
    aten.scaled_dot_product_attention.default: _attention,
    aten.layer_norm.default: _norm,
    aten.rms_norm.default: _norm,
    aten.softmax.int: _along_another_axis,
    aten.slice.Tensor: _along_another_axis,
    aten.transpose.int: _transpose,
    aten.permute.default: lambda _, axis, rank, order: {0: order[axis] % rank},
    **dict.fromkeys(_RESHAPES, _reshape),
}
