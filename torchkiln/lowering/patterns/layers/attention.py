"""Scaled dot-product attention, and its gradients."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from torchkiln.lowering.functions.exponential import exp
from torchkiln.lowering.ir import dtypes
from torchkiln.lowering.ir.attention import Attention, AttentionGradients, Scores
from torchkiln.lowering.ir.backend import is_portable
from torchkiln.lowering.ir.index import Size, Var, larger
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.products import contract
from torchkiln.lowering.ir.scalar import Scalar, apply, const, guard, local, loop_variables, reduce, scalar, where
from torchkiln.lowering.ir.tensor import Computed, Tensor, compute
from torchkiln.lowering.patterns.statistics.normalization import softmax
from torchkiln.lowering.registry import Op, Refused, pattern


class _Scoring:
    """How `rows` of queries weigh the keys."""

    def __init__(
        self,
        rows: Sequence[Size],
        query: Tensor,
        key: Tensor,
        mask: Tensor | None,
        causal: bool,
        scale: Any,
        grouped: bool,
    ) -> None:
        self.rows, self.query, self.key, self.mask, self.causal, self.grouped = rows, query, key, mask, causal, grouped
        self.dtype, features = query.dtype.arithmetic, query.shape[-1]
        if scale is None and isinstance(features, int):
            scale = 1 / math.sqrt(features or 1)
        self.scale = (
            1 / apply(Opcode.SQRT, scalar(features, self.dtype)) if scale is None else scalar(scale, self.dtype)
        )

    def shared(self, tensor: Tensor, row: Sequence[Size], index: Size, feature: Size) -> Scalar:
        """An element of the keys or values that a row of queries attends to."""
        batch = list(row[:-1])
        if self.grouped and tensor.rank > 2:
            batch[-1] //= self.rows[-2] // tensor.shape[-3]
        return tensor.broadcast_at(*batch, index, feature)

    def bias(self, *at: Size) -> Scalar:
        if self.mask is None:
            return const(0, self.dtype)
        element = self.mask.broadcast_at(*at)
        return (
            where(element, const(0, self.dtype), -math.inf)
            if self.mask.dtype is dtypes.bool_
            else element.to(self.dtype)
        )

    def products(self, rows: Tensor, keys: Tensor) -> Tensor:
        """Of each of `rows` with each of the `keys`, or values, that it attends to."""

        def factors(at: Sequence[Size], feature: Sequence[Size]) -> tuple[Scalar, Scalar]:
            return rows.broadcast_at(*at[:-1], *feature), self.shared(keys, at[:-1], at[-1], *feature)

        return contract([*self.rows, self.key.shape[-2]], self.dtype, rows.shape[-1:], factors)

    def mixed(self, weights: Tensor, values: Tensor) -> Tensor:
        def factors(at: Sequence[Size], key: Sequence[Size]) -> tuple[Scalar, Scalar]:
            return weights.at(*at[:-1], *key), self.shared(values, at[:-1], key[0], at[-1])

        return contract([*self.rows, values.shape[-1]], self.dtype, weights.shape[-1:], factors)

    def scores(self) -> Tensor:
        products = self.products(self.query, self.key)

        def score(*at: Size) -> Scalar:
            scaled = products.at(*at) * self.scale
            biased = scaled if self.mask is None else scaled + self.bias(*at)
            return where(at[-1] <= at[-2], biased, -math.inf) if self.causal else biased

        return compute(products.shape, self.dtype, score)

    def fused(self, plain: Computed, value: Tensor) -> Attention:
        (*row, output), j, f = plain.position, Var(self.key.shape[-2]), Var(self.query.shape[-1])
        factors = self.query.broadcast_at(*row, f.index), self.shared(self.key, row, j.index, f.index)
        product = local(self.dtype)
        biased = product if self.mask is None else product + self.bias(*row, j.index)
        scores = Scores(f, *factors, self.scale, product, biased, self.causal)
        return Attention(plain, j, scores, self.shared(value, row, j.index, output), is_safe=True)


@pattern("aten.scaled_dot_product_attention")
def attention(
    op: Op,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    causal: bool,
    scale: Any,
    grouped: bool,
) -> Tensor:
    if dropout:
        raise Refused("attention with dropout must be decomposed first")
    dtype, rows, keys, features = op.dtype.arithmetic, op.shape[:-1], key.shape[-2], query.shape[-1]
    scoring = _Scoring(rows, query, key, mask, causal, scale, grouped)

    def highest(*row: Size) -> Scalar:
        top = reduce(Opcode.MAX, [keys], lambda j: scores.at(*row, j))
        return where(top.eq(-math.inf), 0.0, top)

    def element(*at: Size) -> Scalar:
        total = totals.at(*at[:-1])
        return where(total.eq(0), 0.0, mixed.at(*at) / total)

    def shows(*at: Size) -> Scalar:
        return scoring.bias(*at).ne(-math.inf) & (not causal or at[-1] <= at[-2])

    shape, scores = [*rows, keys], scoring.scores()
    if is_portable():
        mixed = scoring.mixed(softmax(Op("aten._softmax", "default", (scores.shape,), (dtype,)), scores, -1), value)
        if mask is None:
            return mixed
        # A row that sees no key gives zeros. The mask says which those are, and is smaller than the scores.
        masked = rows if causal else mask.shape[:-1]
        sees = compute(masked, dtypes.bool_, lambda *row: reduce(Opcode.MAX, [keys], lambda j: shows(*row, j)))
        return compute(op.shape, dtype, lambda *at: where(sees.broadcast_at(*at[:-1]), mixed.at(*at), 0.0))
    tops = compute(rows, dtype, highest)
    weights = compute(shape, dtype, lambda *at: exp(scores.at(*at) - tops.at(*at[:-1])))
    totals = compute(rows, dtype, lambda *row: reduce(Opcode.ADD, [keys], lambda j: weights.at(*row, j)))
    mixed = scoring.mixed(weights, value)
    plain = compute(op.shape, dtype, element)
    if dtype is not dtypes.float32 or 0 in (*op.shape, keys, features):
        return plain
    assert isinstance(plain, Computed)
    return scoring.fused(plain, value)


@pattern("torchkiln.attention_gradients")
def attention_gradients(
    op: Op, gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, scale: Any
) -> list[Tensor]:
    """Of the queries, keys and values. The last two have a head for each head of queries."""
    scoring, dtype = _Scoring(query.shape[:-1], query, key, mask, causal, scale, grouped=True), op.dtypes[0]
    scores, of_weights = scoring.scores(), scoring.products(gradient, value)
    weights = softmax(Op("aten._safe_softmax", "default", (scores.shape,), (dtype,)), scores, -1)

    def weighted_mean(*row: Size) -> Scalar:
        return reduce(Opcode.ADD, key.shape[-2:-1], lambda j: weights.at(*row, j) * of_weights.at(*row, j))

    def over_queries(shares: Tensor, rows: Tensor) -> Tensor:
        def factors(at: Sequence[Size], i: Sequence[Size]) -> tuple[Scalar, Scalar]:
            return shares.at(*at[:-2], *i, at[-2]), rows.at(*at[:-2], *i, at[-1])

        return contract(op.shapes[1], dtype, query.shape[-2:-1], factors)

    means = compute(scoring.rows, dtype, weighted_mean)
    of_products = compute(
        scores.shape, dtype, lambda *at: weights.at(*at) * (of_weights.at(*at) - means.at(*at[:-1])) * scoring.scale
    )
    parts = [scoring.mixed(of_products, key), over_queries(of_products, query), over_queries(weights, gradient)]
    if is_portable() or 0 in (*query.shape, *key.shape):
        return parts

    def stacked(which: Size, *at: Size) -> Scalar:
        first, second, third = (guard(at[-2] < part.shape[-2], part.at(*at), 0.0) for part in parts)
        return guard(which < 1, first, guard(which < 2, second, third))

    plain = compute([3, *query.shape[:-2], larger(query.shape[-2], key.shape[-2]), query.shape[-1]], dtype, stacked)
    assert isinstance(plain, Computed)
    axes, position = loop_variables(query.shape)
    forward = scoring.fused(Computed(query.shape, axes, const(0, dtype)), value)
    whole = AttentionGradients(plain, forward, gradient.at(*position))
    return [compute(shape, dtype, functools.partial(whole.at, which)) for which, shape in enumerate(op.shapes)]
