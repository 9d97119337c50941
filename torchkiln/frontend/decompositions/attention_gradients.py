"""The backward op of PyTorch's fused CPU attention, which `torch.compile` puts in its graphs."""

from __future__ import annotations

import torch
from torch import Tensor

from torchkiln.frontend.decompositions import decomposition

aten = torch.ops.aten


@decomposition(aten._scaled_dot_product_flash_attention_for_cpu_backward)
def attention_gradients(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    result: Tensor,
    log_sums: Tensor,
    dropout: float,
    is_causal: bool,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    wide = torch.promote_types(query.dtype, torch.float32)
    group = query.shape[1] // key.shape[1]
    gradient, queries, result = (x.to(wide) for x in (gradient, query, result))
    keys, values = (x.to(wide).repeat_interleave(group, 1) for x in (key, value))
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    weights = (queries @ keys.mT * scale + (0 if attn_mask is None else attn_mask) - log_sums.unsqueeze(-1)).exp()
    if is_causal:
        weights = weights.tril()
    of_scores = weights * (gradient @ values.mT - (gradient * result).sum(-1, keepdim=True)) * scale
    of_key, of_value = (x.unflatten(1, (-1, group)).sum(2) for x in (of_scores.mT @ queries, weights.mT @ gradient))
    return (of_scores @ keys).to(query.dtype), of_key.to(key.dtype), of_value.to(value.dtype)
