"""Denormal numbers and exact zeros, where a later op makes them matter."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchkiln
from tests.support import compiled, products_of
from torchkiln import aot

UNARY = """abs neg relu sqrt rsqrt reciprocal log log2 log10 log1p expm1 exp exp2 sin tan tanh sinh asin atan asinh
atanh erf erfc sigmoid sign ceil floor square lgamma logit""".split()


def assert_close_to_the_last_denormal(actual, expected, names):
    """Relative to each value itself; a denormal one may be off by two of its steps."""
    for name, ours, theirs in zip(names, actual, expected, strict=True):
        step = (
            torch.finfo(theirs.dtype).smallest_normal * torch.finfo(theirs.dtype).eps
            if theirs.is_floating_point()
            else 0
        )
        torch.testing.assert_close(
            ours, theirs, rtol=2e-5, atol=2 * step, equal_nan=True, msg=f"{name}: {ours} {theirs}"
        )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("threads", [1, 2])
def test_functions_take_and_give_denormals(dtype, threads):
    tiny, info = torch.finfo(dtype).smallest_normal, torch.finfo(dtype)
    small = torch.tensor([tiny / 4, -tiny / 100, tiny * info.eps * 3, tiny**0.5 / 30, 0], dtype=dtype)
    exponents = torch.tensor([tiny / 4, tiny / 1000, tiny * info.eps * 3], dtype=dtype)
    x = torch.cat([small, exponents.log(), exponents.log2(), exponents.log() * 2]).repeat(4000 if threads > 1 else 1)

    def every(x):
        functions = [getattr(torch, name)(x.clamp(-1, 1) if name in ("sin", "tan", "lgamma") else x) for name in UNARY]
        return (
            *functions,
            x > 0,
            x / 3,
            x * 1e20,
            x.abs() ** 1.01,
            F.softplus(x),
            F.logsigmoid(-x),
            x.bool(),
            x[:5].cumsum(0),
            x[:5].sort()[0],
        )

    run = torchkiln.load(aot.export(every, x, verify=False).compile(), threads=threads)
    assert_close_to_the_last_denormal(run(x), every(x), [*UNARY, *range(9)])
    assert (torch.tensor(1e-40) * 1).item() > 0  # The caller's own thread is left as it was.


def test_tiny_probabilities():
    weight = torch.full((4, 16), -22.5)

    def tiny(logits, p, x):
        likelihoods = p.prod(-1)
        after_products = (x @ weight).exp(), (x @ (weight - 1)).exp().sum(-1).log(), (x @ weight.exp()) ** 4.25
        return logits.softmax(-1).log(), likelihoods / likelihoods.sum(), *after_products, (likelihoods > 0).float() @ x

    args = torch.tensor([0.0, 90.0]), torch.tensor([[0.01] * 20, [0.03] + [0.01] * 19]), torch.ones(2, 4)
    torch.testing.assert_close(compiled(tiny, *args, verify=False)(*args), tiny(*args), rtol=2e-3, atol=0)


def test_the_switch_compiles_for_arm():
    code = bytes(aot.export(torch.nn.Tanh(), torch.ones(4)).compile(target="aarch64").map_memory())
    assert code.count((0xD51B4409).to_bytes(4, "little")) == 2  # msr fpcr, x9


class Covered(nn.Module):
    def __init__(self, then):
        super().__init__()
        self.features, self.then = nn.Conv2d(32, 32, 3, padding=1), then
        self.register_buffer("box", torch.full((32, 32, 3, 3), 0.25))

    def count(self, known):
        return F.conv2d(known, self.box, padding=1)

    def forward(self, x, known):
        return self.then(self, self.features(x), self.count(known))


@pytest.mark.parametrize(
    "then",
    [
        lambda m, y, seen: (seen > 0) * y,
        lambda m, y, seen: y / (seen + 1e-8) * seen.clamp(max=1),
        lambda m, y, seen: y + (seen - 8).floor(),
        lambda m, y, seen: y + seen.long(),
        lambda m, y, seen: y + seen.sqrt(),
        lambda m, y, seen: y + (F.max_pool2d(m.count(seen.relu()), 3, 1, 1) == 0),
    ],
    ids=["comparison", "divisor", "rounding", "cast", "root", "through another layer"],
)
def test_exact_counts_are_kept_while_other_layers_use_winograd(then):
    model, x, known = Covered(then).requires_grad_(False), torch.randn(1, 32, 32, 32), torch.ones(1, 32, 32, 32)
    known[:, :, 5:18, 7:21] = 0
    run = compiled(model, x, known, verify=False)
    assert sum("winograd" in kind for kind, _ in products_of(run.artifact) if "input" not in kind) == 1
    for mask in (known, (torch.rand(32, 32) < 0.02).float().expand_as(known).contiguous()):
        torch.testing.assert_close(run(x, mask), model(x, mask), atol=1e-4, rtol=1e-4)


def test_a_classifier_keeps_winograd_before_its_argmax_and_its_normalized_embedding():
    layers = nn.Sequential(nn.Conv2d(32, 32, 3), nn.GELU(), nn.Conv2d(32, 32, 3), nn.SiLU()).requires_grad_(False)

    def classify(x):
        features = layers(x).mean((2, 3))
        return F.normalize(features), features.argmax(1)

    kinds = [kind for kind, _ in products_of(compiled(classify, torch.randn(1, 32, 32, 32)).artifact)]
    assert len(kinds) == 2 and all("winograd" in kind for kind in kinds)
