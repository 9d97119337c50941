"""Layers with the same ops are traced once, and each still has its own weights, settings, lines and gradients."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import torchkiln
from tests.support import assert_matches_eager
from torchkiln import aot
from torchkiln.frontend.tracing import repeats


@pytest.fixture
def copies(monkeypatch):
    """The trace from which each layer was copied."""
    found, apply = [], repeats._Copy.apply
    monkeypatch.setattr(repeats._Copy, "apply", lambda trace, *rest: found.append(trace) or apply(trace, *rest))
    return found


class Layer(nn.Module):
    def __init__(self, scale=1.0, norm=nn.LayerNorm):
        super().__init__()
        self.up, self.down, self.norm, self.scale = nn.Linear(8, 16), nn.Linear(16, 8), norm(8), scale

    def forward(self, x):
        return self.norm(x + self.down(self.up(x).relu_()) * self.scale).view(x.shape[0], -1)


class InPlace(Layer):
    def forward(self, x):
        return super().forward(x.mul_(2))


class WithExtra(Layer):
    def __init__(self):
        super().__init__()
        self.extra = nn.Linear(8, 1)

    def forward(self, x):
        return super().forward(x), self.extra(x)


class Stack(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, x):
        x, others = x + 1, []
        for layer in self.layers:
            others.append(x)
            if isinstance(x := layer(x), tuple):
                x, others[-1] = x
        return x[:, :3].square().mean(), others


def test_only_equal_layers_share_a_trace(copies):
    model = Stack(Layer(), Layer(), Layer(2.0), Layer(), InPlace(), InPlace(), Layer(2.0)).eval()
    shapes = ({0: Dim.DYNAMIC},)
    run = assert_matches_eager(model, torch.randn(5, 8), more_args=[(torch.randn(1, 8),)], dynamic_shapes=shapes)
    assert (len(copies), len(set(copies))) == (5, 2)
    paths = {kernel.module_path for kernel in run.artifact.metadata.kernels["main"]}
    assert paths >= {f"layers.{number}.up" for number in range(7)}


@pytest.mark.parametrize(
    "layer, count", [(Layer, 3), (WithExtra, 0), pytest.param(lambda: Layer(norm=nn.BatchNorm1d), 0, id="statistics")]
)
def test_a_training_step_copies_the_backward_pass_too(copies, layer, count):
    model, x = Stack(*(layer() for _ in range(3))), torch.randn(6, 8)
    model.layers[1].up.requires_grad_(False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, weight_decay=0.5)
    trainer = torchkiln.load(aot.export_training(model, x, optimizer=optimizer, evaluate=False).compile())
    assert len(copies) == count
    for _ in range(2):
        optimizer.zero_grad()
        (loss := model(x)[0]).backward()
        optimizer.step()
        torch.testing.assert_close(trainer.step(x), loss.detach())
    torch.testing.assert_close(trainer.state_dict(), dict(model.state_dict()), atol=1e-5, rtol=1e-4)


def test_each_copy_of_a_layer_draws_its_own_dropout_and_its_gradient_has_that_mask(copies):
    class Dropping(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(4000))

        def forward(self, x):
            return nn.functional.dropout((x * self.weight).neg().neg().abs().relu(), 0.5)

    class Summed(Stack):
        def forward(self, x):
            for layer in self.layers:
                x = layer(x)
            return x.sum()

    model, x = Summed(*(Dropping() for _ in range(4))), torch.ones(4000)
    exported = aot.export_training(model, x, optimizer=torch.optim.SGD(model.parameters()), evaluate=False)
    loss, gradients = torchkiln.load(exported.compile()).gradients(x)
    assert len(copies) == 4
    assert 180 < loss / 16 < 320  # One in 16 is kept, which is 250 with a deviation of 15.
    assert [gradient.sum() for gradient in gradients.values()] == [loss] * 4
