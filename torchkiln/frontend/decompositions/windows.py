"""Windows and frequency grids for signal processing."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from torchkiln.frontend.decompositions import decomposition

aten = torch.ops.aten


def _window(op: Any, shape: Callable[..., torch.Tensor]) -> None:
    """Registers a window, given as a function of the place in it, from 0 to 1."""

    @decomposition(op)
    def window(length: int, periodic: bool = True, *parameters: float, **_: Any) -> torch.Tensor:
        count = torch.scalar_tensor(length, dtype=torch.float64)
        place = torch.arange(length, dtype=torch.float64) / (count if periodic else count - 1)
        return torch.where(count == 1, 1, shape(place, *parameters))


def _hamming(place: torch.Tensor, alpha: float = 0.54, beta: float = 0.46) -> torch.Tensor:
    return alpha - beta * torch.cos(2 * math.pi * place)


def _kaiser(place: torch.Tensor, beta: float = 12.0) -> torch.Tensor:
    return torch.i0(2 * beta * torch.sqrt(place * (1 - place))) / torch.i0(place.new_full((), beta))


_window(aten.hamming_window, _hamming)
_window(aten.hann_window, lambda place: _hamming(place, 0.5, 0.5))
_window(aten.blackman_window, lambda place: _hamming(place, 0.42, 0.5) + 0.08 * torch.cos(4 * math.pi * place))
_window(aten.bartlett_window, lambda place: 1 - (2 * place - 1).abs())
_window(aten.kaiser_window, _kaiser)


@decomposition(aten.fft_fftfreq)
def frequencies(length: int, spacing: float = 1.0, **_: Any) -> torch.Tensor:
    bins = torch.arange(length, dtype=torch.float64)
    return torch.where(bins < (length + 1) // 2, bins, bins - length) / length / spacing


@decomposition(aten.fft_rfftfreq)
def real_frequencies(length: int, spacing: float = 1.0, **_: Any) -> torch.Tensor:
    return torch.arange(length // 2 + 1, dtype=torch.float64) / length / spacing
