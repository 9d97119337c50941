"""Attention as one tensor, and finding it where a model writes it out as two products and a softmax."""

from __future__ import annotations

from dataclasses import dataclass

from torchkiln.lowering.ir.dtypes import float32
from torchkiln.lowering.ir.index import Size, Var, variables_of
from torchkiln.lowering.ir.products import Contraction
from torchkiln.lowering.ir.rewrite import Rewriter, certain_children, has_loop, walk
from torchkiln.lowering.ir.scalar import Scalar, const, local, loop_variables
from torchkiln.lowering.ir.tensor import Computed, Tensor

_MOST_STEPS = 8  # pointwise ops between the first product and the softmax


@dataclass(frozen=True)
class Scores:
    """`value` is an expression of `product`, which stands for the sum over `features` of `scale * query * key`."""

    features: Var
    query: Scalar
    key: Scalar
    scale: Scalar
    product: Scalar
    value: Scalar
    causal: bool = False  # whether query i sees only keys 0 to i


class Attention(Computed):
    """softmax(scores) @ value. If it `is_safe`, a row whose scores are all -inf gives zeros, and not NaN.

    The operands are expressions of `axes` [..., query, output feature] and of `keys`.
    """

    def __init__(self, plain: Computed, keys: Var, scores: Scores, value: Scalar, is_safe: bool) -> None:
        super().__init__(plain.shape, plain.axes, plain.body)
        self.keys, self.scores, self.value, self.is_safe = keys, scores, value, is_safe


class Softmax(Computed):
    """Of `source`, along the last axis. Only one op reads it."""

    def __init__(self, plain: Computed, source: Tensor, is_safe: bool) -> None:
        super().__init__(plain.shape, plain.axes, plain.body)
        self.source, self.is_safe = source, is_safe


def _replaced(value: Scalar, old: Scalar, new: Scalar) -> Scalar:
    return Rewriter({}, lambda inner: new if inner is old else inner)(value)


def _scores(value: Scalar, size: Size, queries: Var, keys: Var, steps: int) -> Scores | None:
    """Opens the tensors of `size` elements that `value` reads, until it reads a product of queries and keys."""
    for load in walk([value], certain_children):
        if load.op != "load" or load.detail.numel != size:
            continue
        source = load.detail
        if type(source) is Contraction and source.dtype is float32 and len(source.depth) == 1:
            features = Var(source.depth[0].extent)
            moved = Rewriter({**dict(zip(source.axes, load.sizes, strict=True)), source.depth[0]: features.index})
            query, key = sorted(map(moved, (source.left, source.right)), key=lambda factor: keys in factor.variables)
            if keys not in query.variables and queries not in key.variables:
                product = local(float32)
                return Scores(features, query, key, const(1, float32), product, _replaced(value, load, product))
        elif type(source) is Computed and steps and not has_loop(source.body):
            if found := _scores(_replaced(value, load, source.expanded(load.sizes)), size, queries, keys, steps - 1):
                return found
    return None


def as_attention(plain: Tensor) -> Tensor:
    """An equal Attention, if `plain` multiplies the softmax of a product with values; else `plain`."""
    if type(plain) is not Contraction or plain.rank < 2 or len(plain.depth) != 1:
        return plain
    if not isinstance(weights := plain.left.detail, Softmax) or plain.dtype is not float32:
        return plain
    (axes, position), keys = loop_variables(plain.shape), Var(plain.depth[0].extent)
    moved = Rewriter({**dict(zip(plain.axes, position, strict=True)), plain.depth[0]: keys.index})
    (*row, key), value = moved(plain.left).sizes, moved(plain.right)
    if key != keys.index or keys.extent != weights.shape[-1] or any(keys in variables_of(index) for index in row):
        return plain
    scores = _scores(weights.source.stored(*row, key), weights.numel, axes[-2], keys, _MOST_STEPS)
    if scores is None or axes[-2] in value.variables:
        return plain
    return Attention(Computed(plain.shape, axes, plain.stored(*position)), keys, scores, value, weights.is_safe)
