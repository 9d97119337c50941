"""Distances between all pairs of rows. The differences are fused into their sums, and never stored."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from torchkiln.frontend.decompositions import decomposition

aten = torch.ops.aten


def _norms(differences: Tensor, p: float) -> Tensor:
    if p == math.inf:
        differences = torch.nn.functional.pad(differences, (0, 1))  # rows without features are at distance zero
    return torch.linalg.vector_norm(differences, p, -1)


def _slopes(differences: Tensor, distances: Tensor, p: float) -> Tensor:
    """The derivative of each distance by its differences."""
    distances = distances.unsqueeze(-1)
    if p in (0, 1):
        return differences.sign() * p
    if p == math.inf:
        return differences.sign() * (differences.abs() == distances)
    slopes = differences / distances if p == 2 else differences.sign() * (differences.abs() / distances) ** (p - 1)
    return torch.where((distances == 0) | (differences == 0), 0, slopes)


@decomposition(aten._cdist_forward)
def cdist(a: Tensor, b: Tensor, p: float, _mode: Any) -> Tensor:
    return _norms(a.unsqueeze(-2) - b.unsqueeze(-3), p)


@decomposition(aten._cdist_backward)
def cdist_backward(gradient: Tensor, a: Tensor, b: Tensor, p: float, distances: Tensor) -> Tensor:
    return (_slopes(a.unsqueeze(-2) - b.unsqueeze(-3), distances, p) * gradient.unsqueeze(-1)).sum(-2)


def _pairs(count: int) -> tuple[Tensor, Tensor]:
    """The rows of each pair, in the order of the upper triangle."""
    rows, pairs = torch.arange(count), torch.arange(count * (count - 1) // 2)
    starts = rows * (2 * count - 1 - rows) // 2
    first = torch.searchsorted(starts, pairs, right=True) - 1
    return first, pairs - starts[first] + first + 1


@decomposition(aten._pdist_forward)
def pdist(x: Tensor, p: float = 2) -> Tensor:
    first, second = _pairs(x.shape[0])
    return _norms(x[first] - x[second], p)


@decomposition(aten._pdist_backward)
def pdist_backward(gradient: Tensor, x: Tensor, p: float, distances: Tensor) -> Tensor:
    first, second = _pairs(x.shape[0])
    terms = _slopes(x[first] - x[second], distances, p) * gradient.unsqueeze(-1)
    return torch.zeros_like(x).index_add(0, first, terms).index_add(0, second, terms, alpha=-1)
