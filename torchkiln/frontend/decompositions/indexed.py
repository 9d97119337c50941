"""Masks, searches, histograms and other ops that come down to a gather or a scatter."""

from __future__ import annotations

import itertools
import math
from typing import Any

import torch
from torch import Tensor

from torchkiln.frontend.decompositions import decomposition

aten = torch.ops.aten


@decomposition(aten.index.Tensor)
def index_by_mask(x: Tensor, indices: list[Tensor | None]) -> Any:
    is_mask = [index is not None and index.dtype in (torch.bool, torch.uint8) for index in indices]
    if not any(is_mask):
        return NotImplemented
    groups = [index.nonzero().unbind(1) if mask else [index] for index, mask in zip(indices, is_mask, strict=True)]  # type: ignore[union-attr]
    return aten.index.Tensor(x, [index for group in groups for index in group])


@decomposition(aten.searchsorted.Tensor, aten.searchsorted.Scalar)
def searchsorted(table: Tensor, x: Any, **options: Any) -> Any:
    if isinstance(x, Tensor) and x.dtype == table.dtype:
        return NotImplemented
    dtype = torch.result_type(table, x)
    x = x.to(dtype) if isinstance(x, Tensor) else torch.scalar_tensor(x, dtype=dtype)
    return aten.searchsorted.Tensor(table.to(dtype), x, **options)


@decomposition(aten.bucketize.Tensor, aten.bucketize.Scalar)
def bucketize(x: Any, boundaries: Tensor, **options: Any) -> Tensor:
    return torch.searchsorted(boundaries, x, **options)


@decomposition(aten.max_unpool2d, aten.max_unpool3d)
def max_unpool(x: Tensor, indices: Tensor, plane: list[int], *_: Any) -> Tensor:
    leading = x.shape[: -len(plane)]
    zeros = x.new_zeros(*leading, math.prod(plane))
    return zeros.scatter(-1, indices.flatten(len(leading)), x.flatten(len(leading))).view(*leading, *plane)


@decomposition(aten.fractional_max_pool2d_backward, aten.fractional_max_pool3d_backward)
def fractional_max_pool_backward(gradient: Tensor, x: Tensor, kernel: list[int], _: Any, indices: Tensor) -> Tensor:
    zeros, indices, gradient = (each.flatten(-len(kernel)) for each in (torch.zeros_like(x), indices, gradient))
    return zeros.scatter_add(-1, indices, gradient).view(x.shape)


@decomposition(aten.masked_scatter_backward)
def masked_scatter_backward(gradient: Tensor, mask: Tensor, shape: list[int]) -> Tensor:
    gradient, mask = (each.flatten() for each in torch.broadcast_tensors(gradient, mask))
    count = math.prod(shape)
    return (
        gradient.new_zeros(count + 1)
        .scatter(0, torch.where(mask, mask.cumsum(0) - 1, count), gradient)[:-1]
        .view(shape)
    )


@decomposition(aten.embedding_renorm)
def embedding_renorm(table: Tensor, tokens: Tensor, limit: float, order: float) -> Tensor:
    rows = table[tokens.flatten()]
    norms = torch.linalg.vector_norm(rows, order, 1, keepdim=True)
    return table.index_put((tokens.flatten(),), torch.where(norms > limit, rows * (limit / (norms + 1e-7)), rows))


@decomposition(aten.embedding_dense_backward)
def embedding_backward(gradient: Tensor, tokens: Tensor, count: int, padding: int, by_frequency: bool) -> Tensor:
    tokens, wide = tokens.flatten(), torch.promote_types(gradient.dtype, torch.float32)
    rows = gradient.reshape(tokens.shape[0], gradient.shape[-1]).to(wide)
    if by_frequency:
        rows = rows / tokens.new_zeros(count).index_add(0, tokens, torch.ones_like(tokens))[tokens].unsqueeze(1)
    if padding >= 0:
        rows = torch.where((tokens != padding).unsqueeze(1), rows, 0)
    return rows.new_zeros(count, rows.shape[1]).index_add(0, tokens, rows)


def _bag_rows(gradient: Tensor, tokens: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's bag, and its bag's gradient. A token after the last offset may be in no bag."""
    bags = torch.searchsorted(offsets, torch.arange(tokens.shape[0]), right=True) - 1
    return bags, torch.nn.functional.pad(gradient, (0, 0, 0, 1))[bags]


@decomposition(aten._embedding_bag_backward)
def embedding_bag_backward(gradient: Tensor, tokens: Tensor, offsets: Tensor, *rest: Any) -> Tensor:
    settings: Any = (*rest, -1)[:9]
    _, sizes, winners, count, by_frequency, mode, is_sparse, weights, padding = settings
    if is_sparse or by_frequency:
        raise NotImplementedError("a bag's gradient can be neither sparse nor scaled by frequency")
    sizes = sizes[: gradient.shape[0]].unsqueeze(1)
    if mode == 2:
        return gradient.new_zeros(count, gradient.shape[1]).scatter_add(0, winners.long(), gradient * (sizes > 0))
    rows = _bag_rows(gradient / sizes.clamp(min=1) if mode == 1 else gradient, tokens, offsets)[1]
    return embedding_backward(rows if weights is None else rows * weights.unsqueeze(1), tokens, count, padding, False)


@decomposition(aten._embedding_bag_per_sample_weights_backward)
def bag_weights_backward(gradient: Tensor, table: Tensor, tokens: Tensor, offsets: Tensor, *rest: Any) -> Tensor:
    padding = (*rest, -1)[2]
    return torch.where(tokens != padding, (_bag_rows(gradient, tokens, offsets)[1] * table[tokens]).sum(1), 0)


def _outer_edges(x: Tensor, given: Any, margin: float) -> tuple[Tensor, Tensor]:
    """The range of a histogram: the given one, or that of the data; widened by `margin` if it is a point."""
    if given is not None:
        low, high = (torch.scalar_tensor(end, dtype=x.dtype) for end in given)
    else:
        low, high = (x.amin(), x.amax()) if x.numel() else (x.new_zeros(()), x.new_full((), 1 if margin < 1 else 0))
        aten._assert_async.msg(low.isfinite() & high.isfinite(), "the range of a histogram is not finite")
    return torch.where(low == high, low - margin, low), torch.where(low == high, high + margin, high)


def _tally(places: Tensor, inside: Tensor, weights: Tensor, count: int) -> Tensor:
    totals = torch.zeros(count + 1, dtype=torch.float64)
    return totals.index_add(0, torch.where(inside, places, count), weights.double())[:-1]


@decomposition(aten.histc)
def histc(x: Tensor, bins: int = 100, low: float = 0, high: float = 0) -> Tensor:
    x = x.flatten()
    first, last = _outer_edges(x, None if low == high else (low, high), 1)
    places = ((x - first) * bins / (last - first)).long().clamp(0, bins - 1)
    return _tally(places, (x >= first) & (x <= last), torch.ones_like(x), bins)


@decomposition(aten._histogramdd_bin_edges)
def histogram_edges(points: Tensor, bins: list[int], *, range: Any = None, **_: Any) -> list[Tensor]:
    def edges(axis: int, count: int) -> Tensor:
        low, high = _outer_edges(points[..., axis], range and range[2 * axis : 2 * axis + 2], 0.5)
        steps, step = torch.arange(count + 1), (high - low) / count
        return torch.where(steps < (count + 1) // 2, low + step * steps, high - step * (count - steps))

    return [edges(axis, count) for axis, count in enumerate(bins)]


@decomposition(aten._histogramdd_from_bin_tensors)
def histogram_in(points: Tensor, bins: list[Tensor], *, weight: Any = None, density: bool = False) -> Tensor:
    points, shape = points.reshape(math.prod(points.shape[:-1]), len(bins)), [edges.shape[0] - 1 for edges in bins]
    places, inside = torch.zeros(points.shape[0], dtype=torch.int64), torch.ones(points.shape[0], dtype=torch.bool)
    volumes = points.new_ones(())
    for values, edges, count in zip(points.unbind(1), bins, shape, strict=True):
        places = places * count + (torch.searchsorted(edges, values, right=True) - 1).clamp(0, count - 1)
        inside, volumes = inside & (values >= edges[0]) & (values <= edges[-1]), volumes.unsqueeze(-1) * edges.diff()
    totals = _tally(places, inside, inside if weight is None else weight.flatten(), math.prod(shape)).view(shape)
    return totals / totals.sum() / volumes if density else totals


@decomposition(aten._histogramdd_from_bin_cts)
def histogram_of_counts(points: Tensor, bins: list[int], *, range: Any = None, **options: Any) -> Tensor:
    return histogram_in(points, histogram_edges(points, bins, range=range), **options)


@decomposition(aten.histogram)
def histogram(x: Tensor, bins: Any = 100, *, range: Any = None, **options: Any) -> tuple[Tensor, Tensor]:
    points = x.reshape(x.numel(), 1)
    edges = bins if isinstance(bins, Tensor) else histogram_edges(points, [bins], range=range)[0]
    return histogram_in(points, [edges], **options), edges


def _border_backward(is_mirrored: bool, gradient: Tensor, x: Tensor, padding: list[int]) -> Tensor:
    for axis, before in zip(range(-1, -4, -1), padding[::2], strict=False):
        last, sources = x.shape[axis] - 1, torch.arange(gradient.shape[axis]) - before
        sources = last - (last - sources.abs()).abs() if is_mirrored else sources.clamp(0, last)
        shape = list(gradient.shape)
        shape[axis] = x.shape[axis]
        gradient = gradient.new_zeros(shape).index_add(axis, sources, gradient)
    return gradient


for _mode, _rank in itertools.product(("reflection", "replication"), (1, 2, 3)):
    decomposition(getattr(aten, f"{_mode}_pad{_rank}d_backward"))(
        lambda *arguments, is_mirrored=_mode == "reflection": _border_backward(is_mirrored, *arguments)
    )
