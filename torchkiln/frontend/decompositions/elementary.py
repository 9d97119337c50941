"""Small ops that PyTorch does not decompose, or decomposes to something other than what eager computes."""

from __future__ import annotations

from typing import Any

import torch

from torchkiln.frontend.decompositions import decomposition

aten = torch.ops.aten

decomposition(aten._is_all_true)(torch.all)
decomposition(aten._is_any_true)(torch.any)
decomposition(aten._add_relu)(lambda a, b, alpha=1: torch.add(a, b, alpha=alpha).relu())


@decomposition(aten._aminmax)
def extremes(x: torch.Tensor, dim: Any = (), keepdim: bool = False) -> tuple[torch.Tensor, torch.Tensor]:
    return x.amin(dim, keepdim), x.amax(dim, keepdim)


@decomposition(aten.linalg__powsum)
def sum_of_powers(x: torch.Tensor, order: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    return x.to(dtype or x.dtype).abs().pow(order).sum(dim, keepdim)


@decomposition(aten.addbmm)
def summed_products(x: torch.Tensor, left: torch.Tensor, right: torch.Tensor, beta: Any = 1, alpha: Any = 1) -> Any:
    return torch.addmm(x, left.transpose(0, 1).flatten(1), right.flatten(0, 1), beta=beta, alpha=alpha)
