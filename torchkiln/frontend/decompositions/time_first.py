"""The convolution over [time, batch, channel], as an ordinary one."""

from __future__ import annotations

import torch
from torch import Tensor

from torchkiln.frontend.decompositions import decomposition

aten = torch.ops.aten


@decomposition(aten.conv_tbc.default)
def convolve(x: Tensor, weight: Tensor, bias: Tensor, pad: int = 0) -> Tensor:
    return torch.conv1d(x.permute(1, 2, 0), weight.permute(2, 1, 0), bias, padding=pad).permute(2, 0, 1)


@decomposition(aten.conv_tbc_backward.default)
def gradients(gradient: Tensor, x: Tensor, weight: Tensor, bias: Tensor, pad: int) -> tuple[Tensor, Tensor, Tensor]:
    operands = gradient.permute(1, 2, 0), x.permute(1, 2, 0), weight.permute(2, 1, 0)
    to_x, to_weight, to_bias = aten.convolution_backward(
        *operands, bias.shape, [1], [pad], [1], False, [0], 1, [True] * 3
    )
    return to_x.permute(2, 0, 1), to_weight.permute(2, 1, 0), to_bias
