"""Chooses the codes, scales and offsets that change a layer's output least."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from torchkiln.quantization.narrow import Codes

_TOP = 15
_SMALLEST_GROUP = 8
_SMALLEST_SCALE = 1e-30  # so that its reciprocal is finite
_TINY = 2.0**-10  # With no larger weight, a layer's scales would lose their digits in f16.
_BLOCK = 1 << 18  # weights that are fitted together, so that the many passes over them stay in the cache
_STARTS = (1.0, 0.9, 1.08)  # shares of a group's range; least squares finds only the optimum nearest to its start
_REFITS = 2
_FLOOR = 0.01  # of the mean importance; keeps the fit well posed, and idle inputs from being ignored
_FLAT = 1e-4  # a variance of codes that f32 cannot tell from none
_COLUMNS = 64  # that are rounded before their errors reach the rest, in one matrix product


@contextlib.contextmanager
def _one_thread_for_each_op() -> Iterator[int]:
    """Gives the usual number. A small op that threads share waits for the last, which a busy core holds up for long."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield threads
    finally:
        torch.set_num_threads(threads)


def _by_blocks(fit: Callable[[Tensor], tuple[Tensor, ...]], weight: Tensor) -> Codes:
    """Each thread takes whole blocks of rows."""
    blocks = weight.detach().split(max(_BLOCK // weight[0].numel(), 1))
    with _one_thread_for_each_op() as threads, ThreadPoolExecutor(threads) as pool:
        fits = pool.map(lambda block: fit(block.float()), blocks)
        return Codes(*map(torch.cat, zip(*fits, strict=True)))


def to_int8(weight: Tensor) -> Codes:
    def fit(rows: Tensor) -> tuple[Tensor, Tensor]:
        scales = (rows.abs().amax(1, keepdim=True) / 127.5).clamp(min=_SMALLEST_SCALE)
        return (rows * (1 / scales)).round_().clamp_(-128, 127).to(torch.int8), scales

    return _by_blocks(fit, weight)


def to_int4(weight: Tensor, group_size: int, moments: Tensor | None) -> Codes:
    """`moments` holds the mean squares of the layer's inputs, or the means of all their pairwise products."""
    if _SMALLEST_SCALE < (largest := float(torch.stack(weight.aminmax()).abs().max())) < _TINY:
        codes, scales, offsets = to_int4(weight.float() / largest, group_size, moments)
        assert scales is not None and offsets is not None
        return Codes(codes, scales.float() * largest, offsets.float() * largest)
    rows, columns = weight.shape
    size = math.gcd(columns, group_size)
    size = size if size >= min(group_size, _SMALLEST_GROUP) else columns
    if moments is None or not moments.any():
        moments = torch.ones(columns)
    squares = moments if moments.dim() == 1 else moments.diagonal()
    importance = (squares + _FLOOR * squares.mean()).view(-1, size)
    importance = importance / importance.sum(-1, keepdim=True)
    codes, scales, offsets = _by_blocks(lambda block: _fit(block, importance), weight.reshape(rows, -1, size))
    assert scales is not None and offsets is not None
    if moments.dim() == 2:
        codes = _compensated(weight.float(), scales[..., 0].float(), offsets[..., 0].float(), moments).view_as(codes)
    return Codes(codes, scales, offsets)


def _nearest(weights: Tensor, scales: Tensor, offsets: Tensor) -> Tensor:
    return (weights - offsets).mul_(torch.where(scales > 0, 1 / scales, 0)).round_().clamp_(0, _TOP)


def _fit(groups: Tensor, importance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Alternates between rounding and weighted least squares from several starts, and keeps each group's best."""
    # With a group's weights along the first axis, every op and every sum runs along long rows.
    weights, importance = groups.permute(2, 0, 1).contiguous(), importance.t()[:, None].contiguous()
    codes, weighted, term = (torch.empty_like(weights) for _ in range(3))

    def summed(a: Tensor, b: Tensor) -> Tensor:
        return torch.mul(a, b, out=term).sum(0)

    def round_to(scales: Tensor, offsets: Tensor) -> Tensor:
        inverse = torch.where(scales > 0, 1 / scales, 0)
        return torch.addcmul((centre - offsets) * inverse, centred, inverse, out=codes).round_().clamp_(0, _TOP)

    least, greatest, centre = weights.amin(0), weights.amax(0), summed(weights, importance)
    centred, fits = weights - centre, []
    for share in _STARTS:
        scales = (greatest - least) * (share / _TOP)
        offsets = (greatest + least - _TOP * scales) / 2
        for _ in range(_REFITS):
            middle = torch.mul(round_to(scales, offsets), importance, out=weighted).sum(0)
            variance = summed(weighted, codes) - middle * middle
            scales = torch.where(variance > _FLAT, summed(weighted, centred) / variance, scales).half().float()
            offsets = (centre - scales * middle).half().float()
        error = torch.addcmul(offsets - centre, round_to(scales, offsets), scales, out=weighted).sub_(centred)
        fits.append(torch.stack([summed(error.square_(), importance), scales, offsets]))
    _, scales, offsets = functools.reduce(lambda best, fit: torch.where(fit[0] < best[0], fit, best), fits)
    codes = round_to(scales, offsets).to(torch.uint8).permute(1, 2, 0).contiguous()
    return codes, scales[..., None].half(), offsets[..., None].half()


def _compensated(weight: Tensor, scales: Tensor, offsets: Tensor, moments: Tensor) -> Tensor:
    """GPTQ (Frantar et al., 2022): rounds the weightiest inputs first, and lets the later ones make up for them."""
    columns = weight.shape[1]
    order = moments.diagonal().argsort(descending=True)
    groups = (order // (columns // scales.shape[1])).tolist()
    moments = moments[order][:, order].double() / moments.diagonal().mean()
    moments.diagonal().add_(_FLOOR)
    spread = torch.linalg.cholesky(torch.cholesky_inverse(torch.linalg.cholesky(moments)), upper=True)
    spread = (spread / spread.diagonal()[:, None]).float()
    left, scales, offsets = weight.t()[order], scales.t().contiguous(), offsets.t().contiguous()
    codes = torch.empty(left.shape, dtype=torch.uint8)
    for start in range(0, columns, _COLUMNS):
        end = min(start + _COLUMNS, columns)
        with _one_thread_for_each_op():
            for at in range(start, end):
                scale, offset = scales[groups[at]], offsets[groups[at]]
                codes[at] = rounded = _nearest(left[at], scale, offset)
                left[at] -= rounded * scale + offset
                left[at + 1 : end].addr_(spread[at, at + 1 : end], left[at], alpha=-1)
        left[end:].addmm_(spread[start:end, end:].t(), left[start:end], alpha=-1)
    return codes[order.argsort()].t().contiguous()
