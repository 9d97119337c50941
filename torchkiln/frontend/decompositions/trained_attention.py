"""Keeps attention whole in a training step, with one op for its gradients, so that no scores are stored for them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torchkiln.frontend.decompositions import decomposition

aten = torch.ops.aten

_FEATURES = range(16, 257)  # that the kernel of the gradients takes on every CPU
_FEWEST_TOKENS = 64  # with fewer queries or keys, keeping the weights is faster than working them out again
_OPERANDS = "Tensor query, Tensor key, Tensor value, Tensor? mask, bool causal, float? scale"

torch.library.define("torchkiln::attention", f"({_OPERANDS}) -> Tensor")
torch.library.define("torchkiln::attention_gradients", f"(Tensor gradient, {_OPERANDS}) -> (Tensor, Tensor, Tensor)")


@torch.library.register_fake("torchkiln::attention")
def _like_query(query: Tensor, *_: Any) -> Tensor:
    return query.new_empty(query.shape)


@torch.library.register_fake("torchkiln::attention_gradients")
def _like_operands(gradient: Tensor, query: Tensor, key: Tensor, *_: Any) -> tuple[Tensor, ...]:
    """The gradients of keys and values have a head for each head of queries."""
    return tuple(query.new_empty(*query.shape[:2], *like.shape[2:]) for like in (query, key, key))


@decomposition(torch.ops.torchkiln.attention)
def _attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, scale: float | None
) -> Tensor:
    is_grouped = query.shape[1] != key.shape[1]
    return aten.scaled_dot_product_attention(query, key, value, mask, 0.0, causal, scale=scale, enable_gqa=is_grouped)


def _remember(ctx: Any, inputs: Any, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.settings = inputs[4:]


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    *operands, mask = ctx.saved_tensors
    rest = [mask, *ctx.settings]
    if torch.is_grad_enabled():  # The gradients will be differentiated in turn, which PyTorch's own definition allows.
        operands = [each.view_as(each) if each.requires_grad else each.detach().requires_grad_() for each in operands]
        found = torch.autograd.grad(_attend(*operands, *rest), operands, gradient, create_graph=True)
        return *found, None, None, None
    of_query, *others = torch.ops.torchkiln.attention_gradients(gradient, *operands, *rest)
    if (group := gradient.shape[1] // operands[1].shape[1]) > 1:
        others = [each.unflatten(1, (-1, group)).sum(2) for each in others]
    return of_query, *others, None, None, None


torch.library.register_autograd("torchkiln::attention", _backward, setup_context=_remember)


def _whole_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    """None unless it is the usual kind of call, which the kernel takes."""
    if dropout_p or torch.is_autocast_enabled("cpu") or not isinstance(scale, float | None):
        return None
    if any(each.dim() != 4 or each.dtype != torch.float32 for each in (query, key, value)):
        return None
    if attn_mask is not None and (attn_mask.requires_grad or is_causal):
        return None
    (batch, heads, queries, features), (_, key_heads, keys, _) = query.shape, key.shape
    if not all(isinstance(size, int) and size for size in (heads, key_heads, features)) or features not in _FEATURES:
        return None
    pairs = zip((*key.shape, batch, features), (*value.shape, key.shape[0], key.shape[3]), strict=True)
    if not all(statically_known_true(a == b) for a, b in pairs) or (heads != key_heads and not enable_gqa):
        return None
    if any(statically_known_true(count < _FEWEST_TOKENS) for count in (queries, keys)):
        return None
    return torch.ops.torchkiln.attention(query, key, value, attn_mask, is_causal, scale)


class WholeAttention(torch.overrides.TorchFunctionMode):
    """Within it, autograd sees our op in place of `scaled_dot_product_attention`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_attention = func is aten.scaled_dot_product_attention.default
        result = _whole_attention(*args, **kwargs or {}) if is_attention else None
        return func(*args, **kwargs or {}) if result is None else result
