"""Small ops that PyTorch does not decompose, or decomposes to something other than what eager computes."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch

from torchkiln.frontend.decompositions import decomposition

aten = torch.ops.aten

decomposition(torch.ops.prims.scalar_tensor)(torch.scalar_tensor)
decomposition(torch.ops.prims.item)(torch.Tensor.item)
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


@decomposition(aten._trilinear)
def trilinear(*arguments: Any) -> torch.Tensor:
    """The product of three tensors, each with some axes inserted, summed over some axes."""
    operands, inserted, summed = arguments[:3], arguments[3:6], arguments[6]
    rank = operands[0].dim() + len(inserted[0])

    def others(axes: list[int]) -> list[int]:
        return sorted(set(range(rank)) - {axis % rank for axis in axes})

    labelled = [part for operand, axes in zip(operands, inserted, strict=True) for part in (operand, others(axes))]
    return torch.einsum(*labelled, others(summed))


@decomposition(aten._scaled_dot_product_flash_attention_for_cpu)
def attention_and_log_sums(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    dropout: float = 0.0,
    is_causal: bool = False,
    attn_mask: torch.Tensor | None = None,
    scale: float | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    wide = torch.promote_types(query.dtype, torch.float32)
    key, value = (x.to(wide).repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = query.to(wide) @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        scores = scores.where(torch.ones(scores.shape[-2:], dtype=torch.bool).tril(), -torch.inf)
    scores = scores if attn_mask is None else scores + attn_mask
    log_sums = scores.logsumexp(-1)
    return aten._safe_softmax(scores, -1) @ value, log_sums.where(log_sums != -torch.inf, 0)


@decomposition(aten.resize)
def resize(x: torch.Tensor, shape: list[int], memory_format: Any = None) -> torch.Tensor:
    """Elements beyond the old ones are undefined in eager, and zero here."""
    if not x.is_contiguous() or memory_format not in (None, torch.contiguous_format):
        raise NotImplementedError("it depends on the order of the tensor's memory")
    return torch.nn.functional.pad(x.flatten(), (0, math.prod(shape) - x.numel())).view(shape)


@decomposition(aten.fill_diagonal_)
def fill_diagonal(x: torch.Tensor, fill_value: Any, wrap: bool = False) -> torch.Tensor:
    """PyTorch's addresses memory, though the result is the same for any layout."""
    positions = [torch.arange(size).view(-1, *[1] * (x.dim() - axis - 1)) for axis, size in enumerate(x.shape)]
    rows = positions[0] % (x.shape[1] + 1) if wrap and x.dim() == 2 else positions[0]
    return x.masked_fill_(functools.reduce(torch.logical_and, [rows == each for each in positions[1:]]), fill_value)


@decomposition(aten.stack)
def stack(tensors: list[torch.Tensor], dim: int = 0) -> torch.Tensor:
    """PyTorch's merges the new axis with the next and parts them again, which hides how each is indexed."""
    return torch.cat([each.unsqueeze(dim) for each in tensors], dim)
