"""Layers of which the model reads one row."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import torchkiln
from tests.support import assert_matches_eager, assert_same
from torchkiln import aot


class Encoder(nn.Module):
    def __init__(self, pick, causal=False, written_out=False):
        super().__init__()
        self.pick, self.causal, self.written_out = pick, causal, written_out
        self.query, self.key, self.wide, self.last = (
            nn.Linear(*each) for each in [(16, 16)] * 2 + [(16, 64), (64, 16)]
        )
        self.norm = nn.LayerNorm(16)

    def forward(self, x, bias):
        q, k = (layer(x).view(*x.shape[:2], 2, 8).transpose(1, 2) for layer in (self.query, self.key))
        if self.written_out:
            mixed = (q @ k.mT + bias).softmax(-1) @ k
        else:
            mixed = F.scaled_dot_product_attention(q, k, k, None if self.causal else bias, is_causal=self.causal)
        x = self.norm(x + mixed.permute(0, 2, 1, 3).reshape(x.shape))
        return self.pick(x + self.last(F.gelu(self.wide(x))))


def arguments(batch=3, length=20):
    return torch.randn(batch, length, 16), torch.randn(batch, 1, length, length)


def flops(artifact, method="main"):
    return sum(kernel.flops for kernel in artifact.metadata.kernels[method])


def _changed_afterwards(x):
    first = x[:, 0]
    x.mul_(2)
    return first


@pytest.mark.parametrize("written_out", [False, True])
def test_only_the_row_that_is_read_is_computed(written_out):
    part, whole = (Encoder(pick, written_out=written_out).eval() for pick in (lambda x: x[:, 0], lambda x: x))
    assert flops(aot.export(part, *arguments()).compile()) < 0.2 * flops(aot.export(whole, *arguments()).compile())
    batch, length = Dim("batch"), Dim("length", min=1)
    shapes = {0: batch, 1: length}, {0: batch, 2: length, 3: length}
    assert_matches_eager(part, *arguments(), dynamic_shapes=shapes, more_args=[arguments(1, 1), arguments(2, 7)])


def test_other_ways_to_read_rows():
    picks = lambda x: x[:, 3], lambda x: x[..., 2], lambda x: x[1], lambda x: x[:, 0] + x[:, 1], _changed_afterwards
    models = nn.ModuleList([Encoder(lambda x: x[:, -1], causal=True), *map(Encoder, picks)]).eval()
    assert_matches_eager(lambda *given: [model(*given) for model in models], *arguments())


def test_a_row_under_vmap():
    def first_row(x, weight):
        return (x @ weight).relu()[0] + (x * 2).add_(1)[1]

    assert_matches_eager(torch.vmap(first_row, (0, None)), torch.randn(3, 5, 8), torch.randn(8, 8))


def test_gradients_through_one_row():
    model, given = Encoder(lambda x: x[:, 0].square().mean()), arguments()
    exported = aot.export_training(model, *given, optimizer=torch.optim.SGD(model.parameters()), evaluate=False)
    loss, gradients = torchkiln.load(exported.compile()).gradients(*given)
    (expected := model(*given)).backward()
    assert_same((loss, gradients), (expected.detach(), {name: each.grad for name, each in model.named_parameters()}))
