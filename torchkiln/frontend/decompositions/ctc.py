"""The CTC loss around one op that takes its lengths as tensors, so that they may differ from call to call."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from torchkiln.frontend.decompositions import decomposition
from torchkiln.frontend.tracing.control_flow import as_tensor

_MEAN, _SUM = 1, 2

torch.library.define(
    "torchkiln::ctc_loss",
    "(Tensor scores, Tensor targets, Tensor steps, Tensor lengths, int blank) -> (Tensor, Tensor)",
)


@torch.library.register_fake("torchkiln::ctc_loss")
def _losses_and_slopes(scores: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return scores.new_empty(scores.shape[1]), scores.new_empty(scores.shape)


def _remember(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(output[1])


def _backward(ctx: Any, to_losses: Tensor, _: Any) -> tuple[Tensor | None, ...]:
    weights = to_losses.unsqueeze(1)  # An infinite loss that was zeroed has slopes of NaN, and no weight.
    return torch.where(weights == 0, 0, ctx.saved_tensors[0] * weights), None, None, None, None


torch.library.register_autograd("torchkiln::ctc_loss", _backward, setup_context=_remember)


def _as_counts(counts: Any) -> Tensor:
    return (counts if isinstance(counts, Tensor) else torch.stack([*map(as_tensor, counts)])).long().flatten()


def ctc_loss(
    scores: Tensor,
    targets: Tensor,
    steps: Any,
    lengths: Any,
    blank: int = 0,
    reduction: int = _MEAN,
    zeroed: bool = False,
) -> Tensor:
    batch, steps, lengths = scores if scores.dim() == 3 else scores.unsqueeze(1), _as_counts(steps), _as_counts(lengths)
    torch._check(0 <= blank < scores.shape[-1], lambda: "blank must be in label range")
    for given in (steps, lengths, *([targets] if targets.dim() == 2 else [])):
        torch._check(given.shape[0] == batch.shape[1], lambda: "lengths and targets must be of size batch_size")
    losses = torch.ops.torchkiln.ctc_loss(batch, targets, steps, lengths, blank)[0]
    losses = torch.where(losses == math.inf, 0, losses) if zeroed else losses
    if reduction == _MEAN:
        return (losses / lengths.clamp(min=1)).mean()
    return losses.sum() if reduction == _SUM else losses.view(scores.shape[1:-1])


@decomposition(torch.ops.aten._ctc_loss)
def _lowered_losses(scores: Tensor, targets: Tensor, steps: Any, lengths: Any, blank: int = 0, *_: Any) -> Any:
    """For a program that PyTorch has already decomposed. Its second result is only for PyTorch's own backward op."""
    return ctc_loss(scores, targets, steps, lengths, blank, reduction=0), None
