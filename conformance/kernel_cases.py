"""Small models that between them reach every tuned kernel and its edges. Each case gives a model and arguments."""

import torch
import torch.nn.functional as F
from torch import nn

CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


class Each(nn.Module):
    """Applies each layer to its own argument, or tuple of arguments, so that one compile covers many."""

    def __init__(self, *layers):
        super().__init__()
        self.layers = layers
        self.owned = nn.ModuleList(layer for layer in layers if isinstance(layer, nn.Module))

    def forward(self, *args):
        return [layer(*(x if isinstance(x, tuple) else (x,))) for layer, x in zip(self.layers, args, strict=True)]


def _each(*rows):
    """Rows of a layer and its arguments' shapes."""
    return Each(*(row[0] for row in rows)).eval(), tuple(tuple(map(torch.randn, row[1:])) for row in rows)


@case
def convolutions():
    return _each(
        (nn.Conv2d(1, 5, 3, padding=1), (3, 1, 9, 7)),
        (nn.Sequential(nn.Conv2d(3, 70, 7, 2, 3), nn.SiLU()), (1, 3, 21, 33)),
        (nn.Conv2d(12, 24, (1, 3), (2, 1), (0, 2), (1, 2), groups=2), (2, 12, 8, 11)),
        (nn.Conv1d(10, 17, 5, 3), (2, 10, 50)),
        (nn.Conv3d(4, 8, 2, padding=1), (1, 4, 3, 5, 4)),
        (nn.ConvTranspose2d(9, 18, 4, 2, 1), (1, 9, 5, 6)),
    )


@case
def winograd():
    return _each(
        (nn.Sequential(nn.Conv2d(20, 37, 3, padding=1), nn.ReLU()), (1, 20, 61, 58)),
        (nn.Conv2d(64, 48, 3), (2, 64, 9, 12)),
        (nn.Conv1d(128, 96, 3, padding=1), (1, 128, 301)),
        (lambda x, w: F.conv2d(x, w / 20, padding=(2, 0)), (3, 32, 10, 14), (32, 32, 3, 3)),
    )


class Joined(nn.Module):
    def __init__(self, *branches, axis=1):
        super().__init__()
        self.branches, self.axis = nn.ModuleList(branches), axis

    def forward(self, x):
        return torch.cat([branch(x) for branch in self.branches], self.axis)


@case
def assembled():
    """Products that write into a concatenation, a padded image, or both at once."""
    branches = Joined(
        nn.Conv2d(16, 21, 1),
        nn.MaxPool2d(3, 1, 1),
        nn.Sequential(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU()),
        nn.Conv2d(16, 16, 3, padding=1, groups=16),
    )
    padded = nn.Sequential(nn.Conv2d(4, 40, 1), nn.Tanh(), nn.ConstantPad2d((2, 0, 1, 3), 0.5), nn.Conv2d(40, 8, 2, 2))
    return _each(
        (nn.Sequential(branches, nn.BatchNorm2d(85), nn.SiLU(), nn.Conv2d(85, 9, 3, 2, 1)), (2, 16, 23, 26)),
        (padded, (2, 4, 25, 30)),
        (Joined(nn.Linear(30, 70), nn.Tanh(), nn.Linear(30, 5), axis=-1), (90, 30)),
        (lambda x, w: torch.cat([x @ w, x, (x @ w.T).relu()]) * x[0], (80, 40), (40, 40)),
    )


@case
def depthwise():
    def bottleneck(inputs, hidden, taps, stride):
        spatial = nn.Conv2d(hidden, hidden, taps, stride, taps // 2, groups=hidden)
        return nn.Sequential(nn.Conv2d(inputs, hidden, 1), nn.ReLU6(), spatial, nn.GELU(), nn.Conv2d(hidden, 10, 1))

    return _each(
        (bottleneck(8, 52, 3, 2), (2, 8, 45, 38)),
        (bottleneck(6, 32, 5, 1), (1, 6, 7, 19)),
        (nn.Conv2d(5, 5, 3, dilation=2, padding=3, groups=5), (1, 5, 6, 3)),
        (nn.Conv1d(20, 20, 15, padding=7, groups=20), (2, 20, 33)),
    )


@case
def narrow_groups():
    return _each(
        (nn.Conv2d(16, 32, 3, padding=1, groups=16), (2, 16, 9, 20)),
        (nn.Conv2d(48, 48, 3, 2, 1, groups=12), (1, 48, 11, 8)),
        (nn.Conv1d(48, 16, 5, dilation=2, groups=16), (3, 48, 40)),
        (lambda x: x[:, ::3] + x[:, 1::3].flip(1) * x[:, :32].repeat_interleave(2, 1), (5, 192)),
    )


@case
def long_lines():
    return _each(
        (lambda a, b: (a @ b / 9).relu(), (301, 259), (259,)),
        (lambda a, b: a @ b / 9, (3, 1, 203), (3, 203, 150)),
        (lambda a, b: F.linear(a, b.sin()) / 9, (3, 270), (250, 270)),
        (lambda x: (x.cumsum(0), x.cumsum(1), x.logcumsumexp(2), (x > 0).cumsum(1)), (5, 7, 37)),
        (nn.MaxPool2d((7, 5), (2, 1), (3, 1), ceil_mode=True), (2, 5, 17, 21)),
        (nn.MaxPool3d(5, 1, 2, dilation=(2, 1, 1), return_indices=True), (1, 2, 9, 6, 7)),
        (nn.Sequential(nn.Conv2d(8, 30, 1), nn.GroupNorm(3, 30)), (2, 8, 9, 9)),
        (lambda x: (torch.fft.rfft(x, norm="ortho"), torch.fft.rfft2(x[..., :33], norm="ortho")), (2, 20, 50)),
    )


@case
def products():
    return _each(
        (nn.Sequential(nn.Linear(33, 100), nn.GELU(), nn.Linear(100, 10)), (2, 13, 33)),
        (nn.Linear(5000, 70), (31, 5000)),
        (nn.Linear(300, 200), (1, 300)),
        (torch.matmul, (3, 1, 9, 20), (2, 20, 27)),
        (lambda a, b: a.T @ b.T, (40, 7), (19, 40)),
        (torch.matmul, (1, 90), (90, 50)),
    )


@case
def changing_weights():
    return _each(
        (lambda x, w, b: F.linear(x, w / 9, b).relu(), (21, 70), (530, 70), (530,)),
        (lambda x, w: x @ w / 40, (19, 1700), (1700, 400)),
        (lambda x, w: x @ w.mT / 40, (3, 530, 1621), (3, 100, 1621)),
        (lambda x, w: x.double() @ w.double().T, (9, 33), (301, 33)),
        (lambda x, gradient: x.T @ gradient / 9, (90, 200), (90, 8)),
    )


@case
def attention():
    attend = F.scaled_dot_product_attention
    return _each(
        (lambda q, k, v, m: attend(q, k, v, m > 1.5), (2, 3, 37, 20), (2, 3, 9, 20), (2, 3, 9, 28), (2, 1, 37, 9)),
        (lambda q, k, v: attend(q, k, v, is_causal=True, enable_gqa=True), (1, 4, 290, 16), *[(1, 2, 290, 16)] * 2),
        (lambda q, k, v, m: attend(q, k, v, m, scale=0.3), (2, 5, 64), (2, 600, 64), (2, 600, 64), (600,)),
        (lambda q, k, v: attend(q, k, v), (1, 50, 300), (1, 140, 300), (1, 140, 260)),
    )


def _written_out(q, k, v, change):
    return change(q @ k.mT).softmax(-1) @ v


@case
def written_out_attention():
    table, causal = torch.randn(3, 21, 40), torch.ones(21, 40).tril()
    keys, values = (2, 3, 40, 20), (2, 3, 40, 24)

    def flat(q, k, v):
        weights = torch.bmm(q.flatten(0, 1) * 0.2, k.flatten(0, 1).mT).unflatten(0, (2, 3)) + table
        return torch.bmm(weights.softmax(-1).flatten(0, 1), v.mT.flatten(0, 1))

    def with_rows_left_empty(q, k, v, m):
        return _written_out(q, k, v, lambda s: s.masked_fill(m < 1.9, -torch.inf))

    def capped(q, k, v):
        return _written_out(q, k, v, lambda s: (s / 9).tanh().mul(9).masked_fill(causal == 0, -1e9))

    return _each(
        (flat, (2, 3, 21, 20), keys, (2, 3, 24, 40)),
        (with_rows_left_empty, (2, 3, 21, 20), keys, values, (2, 1, 21, 40)),
        (capped, (2, 3, 21, 20), keys, values),
        (
            lambda q, k, v, m: _written_out(q, k, v, lambda s: s / 4 + F.pad(m, (3, 0))),
            (2, 3, 21, 20),
            keys,
            values,
            (21, 37),
        ),
    )


@case
def loops():
    return _each(
        (lambda x: F.layer_norm(x, [77]).softmax(-1), (3, 5, 77)),
        (lambda x: (x.softmax(0), x.amax((0, 2)), x.mean(0), x.argmin(1)), (300, 21, 40)),
        (lambda x: torch.cat([-x[..., 24:], x[..., :24], x.flip(-1)], -1) * 2, (6, 48)),
        (lambda x: F.pad(x.permute(0, 2, 3, 1).exp(), (1, 2, 0, 1), value=3).reshape(2, -1), (2, 19, 6, 7)),
        (lambda x: F.group_norm(x, 3).roll((2, 5), (1, 2)), (2, 12, 35)),
    )
