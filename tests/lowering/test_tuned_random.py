"""Seeded random convolutions, products and attention, with random neighbours to fuse, against eager."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import torchkiln
from conformance.kernel_cases import Each
from tests.support import assert_matches_eager, assert_same, compiled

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
    if rng.random() < 0.3:
        return first, x
    return nn.Sequential(first, nn.Hardswish(), _convolution(rng, first.out_channels, rank)), x


def _common_convolution(rng):
    """The forms that have kernels of their own: depthwise, Winograd, and the pair of a mobile network."""
    channels, taps, stride = rng.choice([16, 20, 48]), rng.choice([3, 3, 5]), rng.choice([1, 1, 2])
    padding, groups = rng.choice([0, taps // 2, taps // 2]), rng.choice([1, channels])
    layers = [nn.Conv2d(channels, channels, 1), nn.ReLU6()] * (rng.random() < 0.5)
    layers.append(nn.Conv2d(channels, channels, taps, stride, padding, groups=groups))
    return nn.Sequential(*layers), torch.randn(rng.randint(1, 3), channels, rng.randint(3, 40), rng.randint(3, 40))


def _attention(rng):
    features, outputs = rng.choice([2, 5, 16, 24, 64]), rng.choice([2, 7, 32, 80, 256])
    step, kind = rng.choice([1, 1, 2]), rng.choice(["plain", "causal", "masked", "biased", "written out"])

    def attend(x):
        query, (key, value) = x[..., :features], x[:, :, ::step, features:].split([features, outputs], -1)
        masks = {"masked": key[..., None, :, 0] > -1, "biased": query[..., :1] * key[..., None, :, 1]}
        if kind == "written out":
            return (query @ key.mT / 4 + masks["biased"]).softmax(-1) @ value
        return F.scaled_dot_product_attention(query, key, value, masks.get(kind), is_causal=kind == "causal")

    return attend, torch.randn(rng.randint(1, 2), 3, rng.choice([4, 17, 37, 64, 130, 300]), 2 * features + outputs)


def _products(rng):
    rows, depth, columns = (rng.choice([1, 2, 3, 5, 7, 12, 31, 64, 100]) for _ in range(3))
    depth *= rng.choice([1, 1, 70])
    dtype = rng.choice([torch.float32, torch.float32, torch.float64])
    if rng.random() < 0.5:
        return nn.Linear(depth, columns, dtype=dtype), torch.randn(rng.randint(1, 3), rows, depth, dtype=dtype)
    return lambda x: x[..., :rows].mT @ x[..., rows:] / depth, torch.randn(2, depth, rows + columns, dtype=dtype)


class Then(nn.Module):
    def __init__(self, first, after):
        super().__init__()
        self.first, self.after = first, after

    def forward(self, x):
        return self.after(self.first(x))


def random_layer(rng):
    while True:
        layer, x = rng.choice([_convolutions, _convolutions, _common_convolution, _products, _attention])(rng)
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


def _free_axes(layer, x):
    return [0, *range(2, x.dim())] if isinstance(layer.first, nn.Module) and x.dim() > 3 else [0, x.dim() - 2]


@pytest.mark.parametrize("seed", range(3, 6))
def test_random_layers_at_other_sizes(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    layer, x = random_layer(rng)
    run = compiled(layer, x, dynamic_shapes=(dict.fromkeys(_free_axes(layer, x), Dim.AUTO),))
    free = [axis for axis, size in enumerate(run.main.signature.inputs[0].shape) if not isinstance(size, int)]
    assert_same(run(x), layer(x), atol=1e-4)
    for _ in range(6):
        x = torch.randn(
            [size + rng.randint(0, 2 + 3 * axis) * (axis in free) for axis, size in enumerate(x.shape)], dtype=x.dtype
        )
        try:
            actual = run(x)
        except torchkiln.ArgumentError:  # PyTorch's trace assumed something of the sizes, and the call says so
            continue
        assert_same(actual, layer(x), atol=1e-4)
