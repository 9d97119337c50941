"""Backward ops for which PyTorch has no decomposition."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchkiln.frontend.decompositions import decomposition

aten = torch.ops.aten

_NONE, _MEAN = 0, 1


@decomposition(aten.hardshrink_backward, aten.softshrink_backward)
def shrink_backward(gradient: Tensor, x: Tensor, threshold: float) -> Tensor:
    return torch.where(x.abs() <= threshold, 0, gradient)


@decomposition(aten._weight_norm_interface_backward)
def weight_norm_backward(gradient: Tensor, direction: Tensor, length: Tensor, norms: Tensor, kept: int) -> Any:
    others = [axis for axis in range(direction.dim()) if axis != kept]
    along, norms = gradient * direction, norms.reshape(length.shape)
    along = along.sum(others, keepdim=True) if others else along
    return length / norms * (gradient - direction * (along / norms.square())), along / norms


def _row_weights(gradient: Tensor, rows: Tensor, reduction: int) -> Tensor:
    return gradient.reshape(-1 if reduction == _NONE else 1, 1) / (
        rows.numel() if reduction == _MEAN else rows.shape[1]
    )


@decomposition(aten.multi_margin_loss_backward)
def multi_margin_backward(
    gradient: Tensor, x: Tensor, target: Tensor, p: int, margin: float, weight: Any = None, reduction: int = _MEAN
) -> Tensor:
    rows = torch.atleast_2d(x)
    target = target.reshape(rows.shape[0], 1)
    excess, is_target = margin - rows.gather(1, target) + rows, torch.arange(rows.shape[1]) == target
    slopes = torch.where((excess > 0) & ~is_target, torch.ones_like(excess) if p == 1 else 2 * excess, 0)
    slopes = slopes if weight is None else slopes * weight.flatten()[target]
    slopes = torch.where(is_target, -slopes.sum(1, keepdim=True), slopes)
    return (slopes * _row_weights(gradient, rows, reduction)).reshape(x.shape)


@decomposition(aten.multilabel_margin_loss_backward)
def multilabel_margin_backward(
    gradient: Tensor, x: Tensor, labels: Tensor, reduction: int, is_target: Tensor
) -> Tensor:
    rows, labels, is_target = torch.atleast_2d(x, labels, is_target)
    counts, labels = (labels < 0).cumsum(1) == 0, labels.clamp(min=0)
    is_close = 1 - rows.gather(1, labels).unsqueeze(2) + rows.unsqueeze(1) > 0
    pairs = (is_close & counts.unsqueeze(2) & (is_target == 0).unsqueeze(1)).to(x.dtype)
    return (pairs.sum(1).scatter_add(1, labels, -pairs.sum(2)) * _row_weights(gradient, rows, reduction)).reshape(
        x.shape
    )


@decomposition(aten._segment_reduce_backward)
def segment_reduce_backward(gradient: Tensor, output: Tensor, x: Tensor, how: str, **options: Any) -> Tensor:
    axis, offsets = options.get("axis", 0) % x.dim(), options.get("offsets")
    offsets = pad(options["lengths"].cumsum(-1), (1, 0)) if offsets is None else offsets
    places = torch.arange(x.shape[axis]).expand(x.shape[: axis + 1])
    owners = torch.searchsorted(offsets, places, right=True)
    owners = owners.reshape(*owners.shape, *[1] * (x.dim() - axis - 1)).expand(x.shape)

    def spread(of_segments: Tensor) -> Tensor:
        """Each element gets its segment's value; one before or after all segments gets zero."""
        return pad(of_segments, (0, 0) * (x.dim() - axis - 1) + (1, 1)).gather(axis, owners)

    def count(flags: Tensor) -> Tensor:
        return spread(torch.segment_reduce(flags.to(x.dtype), "sum", offsets=offsets, axis=axis))

    shares = spread(gradient)
    if how in ("sum", "mean"):
        return shares if how == "sum" else shares / count(torch.ones_like(x)).clamp(min=1)
    if how == "prod":
        factors = torch.where(x == 0, 1, x)
        product = torch.segment_reduce(factors, how, offsets=offsets, axis=axis, initial=options.get("initial"))
        return shares * spread(product) / factors * (count(x == 0) == (x == 0))
    wins = (x == spread(output)) | x.isnan()
    # As in eager, only a positive gradient is divided among ties.
    return torch.where(wins, torch.where(shares > 0, shares / count(wins), shares), 0)
