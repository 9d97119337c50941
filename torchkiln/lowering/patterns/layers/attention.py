"""Scaled dot-product attention."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from torchkiln.lowering.functions.exponential import exp
from torchkiln.lowering.ir import dtypes
from torchkiln.lowering.ir.attention import Attention, Scores
from torchkiln.lowering.ir.backend import is_portable
from torchkiln.lowering.ir.index import Size, Var
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.products import contract
from torchkiln.lowering.ir.scalar import Scalar, apply, const, local, reduce, scalar, where
from torchkiln.lowering.ir.tensor import Computed, Tensor, compute
from torchkiln.lowering.patterns.statistics.normalization import softmax
from torchkiln.lowering.registry import Op, Refused, pattern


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
    if scale is None:
        scale = (
            1 / math.sqrt(features or 1)
            if isinstance(features, int)
            else 1 / apply(Opcode.SQRT, scalar(features, dtype))
        )
    scale = scalar(scale, dtype)

    def shared(tensor: Tensor, row: Sequence[Size], index: Size, feature: Size) -> Scalar:
        """An element of the keys or values that a row of queries attends to."""
        batch = list(row[:-1])
        if grouped and tensor.rank > 2:
            batch[-1] //= rows[-2] // tensor.shape[-3]
        return tensor.broadcast_at(*batch, index, feature)

    def bias(*at: Size) -> Scalar:
        if mask is None:
            return const(0, dtype)
        element = mask.broadcast_at(*at)
        return where(element, const(0, dtype), -math.inf) if mask.dtype is dtypes.bool_ else element.to(dtype)

    def score(*at: Size) -> Scalar:
        biased = products.at(*at) * scale if mask is None else products.at(*at) * scale + bias(*at)
        return where(at[-1] <= at[-2], biased, -math.inf) if causal else biased

    def highest(*row: Size) -> Scalar:
        top = reduce(Opcode.MAX, [keys], lambda j: scores.at(*row, j))
        return where(top.eq(-math.inf), 0.0, top)

    def element(*at: Size) -> Scalar:
        total = totals.at(*at[:-1])
        return where(total.eq(0), 0.0, mixed.at(*at) / total)

    def shows(*at: Size) -> Scalar:
        return bias(*at).ne(-math.inf) & (not causal or at[-1] <= at[-2])

    def mix(shares: Tensor) -> Tensor:
        return contract(
            op.shape, dtype, [keys], lambda at, j: (shares.at(*at[:-1], *j), shared(value, at[:-1], j[0], at[-1]))
        )

    shape = [*rows, keys]
    products = contract(
        shape, dtype, [features], lambda at, f: (query.broadcast_at(*at[:-1], *f), shared(key, at[:-1], at[-1], *f))
    )
    scores = compute(shape, dtype, score)
    if is_portable():
        mixed = mix(softmax(Op("aten._softmax", "default", (scores.shape,), (dtype,)), scores, -1))
        if mask is None:
            return mixed
        # A row that sees no key gives zeros. The mask says which those are, and is smaller than the scores.
        masked = rows if causal else mask.shape[:-1]
        sees = compute(masked, dtypes.bool_, lambda *row: reduce(Opcode.MAX, [keys], lambda j: shows(*row, j)))
        return compute(op.shape, dtype, lambda *at: where(sees.broadcast_at(*at[:-1]), mixed.at(*at), 0.0))
    tops = compute(rows, dtype, highest)
    weights = compute(shape, dtype, lambda *at: exp(scores.at(*at) - tops.at(*at[:-1])))
    totals = compute(rows, dtype, lambda *row: reduce(Opcode.ADD, [keys], lambda j: weights.at(*row, j)))
    mixed = mix(weights)
    plain = compute(op.shape, dtype, element)
    if dtype is not dtypes.float32 or 0 in (*op.shape, keys, features):
        return plain
    assert isinstance(plain, Computed)
    (*row, output), j, f = plain.position, Var(keys), Var(features)
    factors, product = (query.broadcast_at(*row, f.index), shared(key, row, j.index, f.index)), local(dtype)
    biased = product if mask is None else product + bias(*row, j.index)
    return Attention(
        plain, j, Scores(f, *factors, scale, product, biased, causal), shared(value, row, j.index, output), is_safe=True
    )
