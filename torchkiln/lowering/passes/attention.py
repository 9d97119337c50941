"""Finding attention where a model writes it out as two products and a softmax."""

from __future__ import annotations

import copy

from torchkiln.lowering.ir.attention import Attention, Scores, Softmax
from torchkiln.lowering.ir.dtypes import float32
from torchkiln.lowering.ir.index import Size, Var, variables_of
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.products import Contraction
from torchkiln.lowering.ir.rewrite import Rewriter, certain_children, has_loop, replace_all, walk
from torchkiln.lowering.ir.scalar import Scalar, const, local, loop_variables
from torchkiln.lowering.ir.tensor import Computed, tensor_of
from torchkiln.lowering.passes.graph import Graph, redefine

_MOST_STEPS = 8  # pointwise ops between the first product and the softmax


def _scores(value: Scalar, size: Size, queries: Var, keys: Var, steps: int) -> Scores | None:
    """Opens the tensors of `size` elements that `value` reads, until it reads a product of queries and keys."""
    for load in walk([value], certain_children):
        if load.op is not Opcode.LOAD or tensor_of(load).numel != size:
            continue
        source = tensor_of(load)
        if type(source) is Contraction and source.dtype is float32 and len(source.depth) == 1:
            features = Var(source.depth[0].extent)
            moved = Rewriter({**dict(zip(source.axes, load.sizes, strict=True)), source.depth[0]: features.index})
            query, key = sorted(map(moved, (source.left, source.right)), key=lambda factor: keys in factor.variables)
            if keys not in query.variables and queries not in key.variables:
                product = local(float32)
                return Scores(features, query, key, const(1, float32), product, replace_all(value, {load: product}))
        elif type(source) is Computed and steps and not has_loop(source.body):
            if found := _scores(
                replace_all(value, {load: source.expanded(load.sizes)}), size, queries, keys, steps - 1
            ):
                return found
    return None


def _as_attention(plain: Contraction, weights: Softmax) -> Attention | None:
    """An equal Attention, if `weights`, which `plain` multiplies with values, is the softmax of a product."""
    (axes, position), keys = loop_variables(plain.shape), Var(plain.depth[0].extent)
    moved = Rewriter({**dict(zip(plain.axes, position, strict=True)), plain.depth[0]: keys.index})
    (*row, key), value = moved(plain.left).sizes, moved(plain.right)
    if key != keys.index or keys.extent != weights.shape[-1] or any(keys in variables_of(index) for index in row):
        return None
    scores = _scores(weights.source.stored(*row, key), weights.numel, axes[-2], keys, _MOST_STEPS)
    if scores is None or axes[-2] in value.variables or any(axes[-1] in variables_of(index) for index in row):
        return None
    return Attention(
        Computed(plain.shape, axes, copy.copy(plain).stored(*position)), keys, scores, value, weights.is_safe
    )


def recognise(graph: Graph) -> bool:
    """Returns whether it found any. A softmax that something else reads has to be stored anyway, and is left alone."""
    readers, found = graph.readers(), False
    for node in graph.nodes:
        if type(node) is not Contraction or node.dtype is not float32 or node.rank < 2 or len(node.depth) != 1:
            continue
        is_new = not node.window and not any(
            isinstance(reader, Attention) and reader.body.detail is node for reader in readers[node]
        )
        if is_new and isinstance(weights := node.left.detail, Softmax) and readers[weights] == [node]:
            found |= redefine(graph, node, _as_attention(node, weights))
    return found
