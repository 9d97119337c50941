"""The products of mixture-of-experts layers."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torchkiln.frontend.decompositions import decomposition
from torchkiln.frontend.tracing.control_flow import while_loop

torch.library.define(
    "torchkiln::routed_linear", "(Tensor rows, Tensor experts, Tensor codes, Tensor scales, Tensor? offsets) -> Tensor"
)
routed_linear = torch.ops.torchkiln.routed_linear


@torch.library.impl("torchkiln::routed_linear", "cpu")
def _routed_linear(rows: Tensor, experts: Tensor, codes: Tensor, scales: Tensor, offsets: Tensor | None) -> Tensor:
    """Multiplies each row by its expert's matrix, `codes * scales + offsets`, each [expert, output, group, step]."""
    result = rows.new_empty(rows.shape[0], codes.shape[1])
    for expert in experts.unique().tolist():
        weight = codes[expert].float() * scales[expert].float()
        weight = weight if offsets is None else weight + offsets[expert].float()
        result[experts == expert] = rows[experts == expert] @ weight.flatten(1).T
    return result


@torch.library.register_fake("torchkiln::routed_linear")
def _routed_shape(rows: Tensor, experts: Tensor, codes: Tensor, *_: Any) -> Tensor:
    return rows.new_empty(rows.shape[0], codes.shape[1])


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:])


def _rows_gradient(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """Adapters before such a layer are trained through it. Its own weights stay as they are."""
    experts, codes, scales, offsets = ctx.saved_tensors
    weights = codes.float() * scales.float() + (0 if offsets is None else offsets.float())
    turned = weights.flatten(2).mT[:, :, None]
    return routed_linear(gradient, experts, turned, torch.ones_like(turned[..., :1]), None), None, None, None, None


torch.library.register_autograd("torchkiln::routed_linear", _rows_gradient, setup_context=_remember)


@decomposition("aten._grouped_mm.default", "transformers.grouped_mm_fallback.default")
def grouped_mm(
    rows: Tensor, weights: Tensor, ends: Tensor | None = None, bias: Any = None, out_dtype: Any = None
) -> Tensor:
    """Multiplies each run of rows by its own matrix. Rows after the last run give zeros."""
    if rows.dim() != 2 or weights.dim() != 3 or ends is None or bias is not None:
        raise NotImplementedError("only runs of rows times a stack of matrices, without a bias, are supported")

    def multiply(start: Tensor, result: Tensor, rows: Tensor, weights: Tensor, ends: Tensor) -> tuple[Tensor, Tensor]:
        group = (ends > start).int().argmax(0, keepdim=True)  # Empty runs take no turn.
        count: Any = (ends[group] - start).clamp(min=0).item()
        torch._check(count >= 0)
        members = start + torch.arange(count)
        return ends[group], result.index_put((members,), rows[members] @ weights[group].squeeze(0))

    def has_rows_left(start: Tensor, *others: Tensor) -> Tensor:
        return (others[-1] > start).any()

    first = torch.zeros(1, dtype=torch.int64), rows.new_zeros(rows.shape[0], weights.shape[2])
    return while_loop(has_rows_left, multiply, first, (rows, weights, ends.long().clamp(0, rows.shape[0])))[1]
