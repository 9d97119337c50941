"""Ops that only save eager some calls: those on lists of tensors, and the fast paths of nn.Transformer's layers."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from torchkiln.frontend.decompositions import decomposition

aten = torch.ops.aten

_SAME_NAME = """abs acos add asin atan ceil clamp_max clamp_min clone cos cosh div erf erfc exp expm1 floor frac lerp
lgamma log log10 log1p log2 max mul neg pow reciprocal round rsqrt sigmoid sign sin sinh
sqrt sub tan tanh trunc""".split()
_ON_EACH: dict[str, Any] = {name: getattr(torch, name) for name in _SAME_NAME} | {
    "addcdiv": lambda x, a, b, value=1: x + value * a / b,
    "addcmul": lambda x, a, b, value=1: x + value * a * b,
    "copy": aten.copy.default,
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "norm": torch.linalg.vector_norm,
    "zero": torch.zeros_like,
}


def _on_each(name: str, *args: Any, **kwargs: Any) -> list[Tensor]:
    """An argument has an item for each tensor, or holds for all."""
    count = len(next(argument for argument in args if isinstance(argument, list | tuple)))
    if name.startswith("addc") and len(args) > 3 and isinstance(args[3], Tensor):
        args = *args[:3], args[3].unbind()
    if name == "norm" and len(args) > 2:
        args, kwargs = args[:2], {"dtype": args[2]}
    columns = [argument if isinstance(argument, list | tuple) else [argument] * count for argument in args]
    return [_ON_EACH[name](*row, **kwargs) for row in zip(*columns, strict=True)]


for _name in _ON_EACH:
    if hasattr(aten, f"_foreach_{_name}"):
        decomposition(getattr(aten, f"_foreach_{_name}"))(functools.partial(_on_each, _name))


@decomposition(aten._native_multi_head_attention)
def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    _width: int,
    heads: int,
    weight: Tensor,
    bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    triples = zip((query, key, value), weight.chunk(3), bias.chunk(3), strict=True)
    q, k, v = (F.linear(*triple).unflatten(-1, (heads, -1)).transpose(1, 2) for triple in triples)
    scores = (q * q.shape[-1] ** -0.5) @ k.mT
    if mask is not None:  # Type 1 has a row for each sequence. Whatever is not zero is hidden.
        scores = scores.masked_fill((mask[:, None, None] if mask_type == 1 else mask).bool(), -torch.inf)
    shares = scores.softmax(-1)
    result = F.linear((shares @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    return result, (shares.mean(1) if average else shares) if need_weights else None


@decomposition(aten._transformer_encoder_layer_fwd)
def _encoder_layer(x: Tensor, *args: Any) -> Tensor:
    attention, (has_gelu, is_norm_first, epsilon), weights = args[:6], args[6:9], args[9:17]
    mask, mask_type = (*args[17:], None, None)[:2]
    blocks = (
        lambda h: _attend(h, h, h, *attention, mask, False, False, mask_type)[0],  # type: ignore[call-arg]
        lambda h: F.linear((F.gelu if has_gelu else F.relu)(F.linear(h, *weights[4:6])), *weights[6:]),
    )
    for block, (scale, shift) in zip(blocks, (weights[:2], weights[2:4]), strict=True):
        norm = functools.partial(F.layer_norm, normalized_shape=x.shape[-1:], weight=scale, bias=shift, eps=epsilon)
        x = x + block(norm(x)) if is_norm_first else norm(x + block(x))
    return x
