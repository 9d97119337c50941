"""Seeded random convolutions and products, with random neighbours to fuse, against eager."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import assert_matches_eager
from tests.tuned_cases import Each

AFTER = [
    lambda y: y,
    F.relu,
    F.gelu,
    lambda y: y.transpose(1, -1).contiguous(),
    lambda y: y.flatten(1).softmax(1),
    lambda y: torch.cat([y, y[:, :1].tanh()], 1),
    lambda y: y * y.mean(-1, keepdim=True),
    lambda y: y.movedim(1, -1).flatten(1) > 1e9,
    lambda y: y.double() + torch.arange(y.shape[-1]),
]


def _convolution(rng, inputs, rank):
    groups = rng.choice([1, 1, inputs, rng.choice([g for g in range(1, inputs + 1) if inputs % g == 0])])
    outputs = groups * rng.choice([1, 1, 2, 3] if groups == inputs > 1 else [1, 2, 3, 5, 6, 8, 17, 24, 33, 50])
    taps = [rng.choice([1, 2, 3, 3, 3, 5]) for _ in range(rank)]
    plain = rng.random() < 0.5
    stride, dilation = ([1 if plain else rng.randint(1, 3) for _ in taps] for _ in range(2))
    padding = [rng.randint(0, k) for k in taps]
    kind = getattr(nn, f"Conv{'Transpose' * (rng.random() < 0.2)}{rank}d")
    return kind(inputs, outputs, taps, stride, padding, groups=groups, dilation=dilation, bias=rng.random() < 0.7)


def _convolutions(rng):
    rank, channels = rng.choice([1, 2, 2, 2, 3]), rng.choice([1, 3, 7, 16, 20, 48])
    first = _convolution(rng, channels, rank)
    x = torch.randn(rng.randint(1, 3), channels, *(rng.randint(1, [90, 30, 7][rank - 1]) for _ in range(rank)))
    return nn.Sequential(first, nn.Hardswish(), _convolution(rng, first.out_channels, rank)), x


def _products(rng):
    rows, depth, columns = (rng.choice([1, 2, 3, 5, 7, 12, 31, 64, 100]) for _ in range(3))
    depth *= rng.choice([1, 1, 70])
    if rng.random() < 0.5:
        return nn.Linear(depth, columns), torch.randn(rng.randint(1, 3), rows, depth)
    return lambda x: x[..., :rows].mT @ x[..., rows:] / depth, torch.randn(2, depth, rows + columns)


class Then(nn.Module):
    def __init__(self, first, after):
        super().__init__()
        self.first, self.after = first, after

    def forward(self, x):
        return self.after(self.first(x))


def random_layer(rng):
    while True:
        layer, x = rng.choice([_convolutions, _convolutions, _products])(rng)
        try:
            if 0 < layer(x).numel() < 1e6:
                return Then(layer, rng.choice(AFTER)), x
        except RuntimeError:  # the window does not fit the image
            continue


@pytest.mark.parametrize("seed", range(3))
def test_random_layers(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    layers, args = zip(*(random_layer(rng) for _ in range(4)), strict=True)
    assert_matches_eager(Each(*layers), *args, atol=1e-4)  # sums of up to 7000 terms, in another order than eager's
