"""The gradient of the negative log-likelihood, in a form that fuses with that of the log-softmax before it."""

from __future__ import annotations

import torch
from torch import Tensor

from torchkiln.frontend.decompositions import decomposition

_NONE, _MEAN = 0, 1


@decomposition(torch.ops.aten.nll_loss_backward, torch.ops.aten.nll_loss2d_backward)
def likelihood_backward(
    gradient: Tensor, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int, total: Tensor
) -> Tensor:
    """PyTorch's scatters into zeros, which stores a tensor as large as a language model's logits."""
    axis = min(x.dim() - 1, 1)
    target = target.reshape(*x.shape[:axis], 1, *x.shape[axis + 1 :]).long()
    counts = target != ignored
    slope = (
        gradient.reshape(target.shape) if reduction == _NONE else gradient / total if reduction == _MEAN else gradient
    )
    if weight is not None:
        slope = slope * weight[torch.where(counts, target, 0)]
    classes = torch.arange(x.shape[axis], dtype=torch.int32).view(-1, *[1] * (x.dim() - axis - 1))
    return torch.where(classes == target.int(), torch.where(counts, -slope, 0), 0)
