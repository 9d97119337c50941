"""One op for a linear layer and the cross-entropy of its result, and one for their gradients."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

_OPERANDS = "Tensor hidden, Tensor weight, Tensor? bias, Tensor labels, int ignored"

torch.library.define("torchkiln::vocabulary_loss", f"({_OPERANDS}) -> Tensor")
torch.library.define("torchkiln::vocabulary_gradients", f"(Tensor gradient, {_OPERANDS}) -> (Tensor, Tensor, Tensor)")


@torch.library.register_fake("torchkiln::vocabulary_loss")
def _loss_of_each_row(hidden: Tensor, *_: Any) -> Tensor:
    return hidden.new_empty(hidden.shape[0])


@torch.library.register_fake("torchkiln::vocabulary_gradients")
def _like_operands(gradient: Tensor, hidden: Tensor, weight: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return tuple(hidden.new_empty(shape) for shape in (hidden.shape, weight.shape, weight.shape[:1]))


def _remember(ctx: Any, inputs: Any, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.ignored = inputs[4]


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    found = torch.ops.torchkiln.vocabulary_gradients(gradient, *ctx.saved_tensors, ctx.ignored)
    return *(each if is_needed else None for each, is_needed in zip(found, ctx.needs_input_grad)), None, None


torch.library.register_autograd("torchkiln::vocabulary_loss", _backward, setup_context=_remember)
