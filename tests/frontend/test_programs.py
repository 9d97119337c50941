"""Whole programs whose gradients, modes or effects torch.export alone would lose."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.export.experimental import _export_forward_backward
from torch.utils.checkpoint import checkpoint

import torchkiln
from tests.support import assert_same, compiled
from torchkiln import aot
from torchkiln.errors import ExportError


class Loss(nn.Module):
    """Two small layers, and a loss that is given as a function of the module."""

    def __init__(self, function):
        super().__init__()
        self.first, self.second, self.function = nn.Linear(3, 6), nn.Linear(6, 1), function
        self.decayed, self.carried = [self.first.weight], torch.zeros(5, 6)

    def net(self, x):
        return self.second(self.first(x).tanh())

    def forward(self, x):
        return self.function(self, x)


def export_training(model, x):
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1)
    return aot.export_training(model, x, optimizer=optimizer, evaluate=False)


def assert_trains_as_eager(model):
    x, start = torch.randn(5, 3), copy.deepcopy(model.state_dict())
    trainer = torchkiln.load(export_training(model, x).compile())
    assert all(parameter.grad is None and parameter.requires_grad for parameter in model.parameters())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        (loss := model(x.clone())).backward()
        optimizer.step()
        assert_same(trainer.step(x), loss)
    states = trainer.state_dict(), model.state_dict()
    assert_same(*({name: state[name] - start[name] for name in sorted(state)} for state in states))


def test_gradient_stops():
    def loss(m, x):
        with torch.inference_mode():
            target = m.net(x * 2)
        m.first.requires_grad_(False)
        frozen = m.net(x + 1)
        for parameter in m.first.parameters():
            parameter.requires_grad = True
        return (m.net(x) - target.clone()).square().mean() + frozen.mean()

    assert_trains_as_eager(Loss(loss))


def test_gradients_taken_within_forward():
    def loss(m, x):
        x = x.detach().requires_grad_()
        (slope,) = torch.autograd.grad(m.net(x).sum(), x, create_graph=True)
        push, unused = torch.autograd.grad(m.first(x).square().sum(), [x, m.second.bias], allow_unused=True)
        assert unused is None
        return (slope.norm(dim=1) - 1).square().mean() + m.net(x + push).mean()

    assert_trains_as_eager(Loss(loss))


def test_gradients_within_a_model_for_inference():
    def forces(m, x):
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            return torch.autograd.grad(m.net(x).sum(), x)[0]

    model, x = Loss(forces), torch.randn(5, 3)
    with torch.no_grad():
        assert_same(compiled(model, x)(x), model(x))


def test_data_lists_and_carried_state_in_training():
    def loss(m, x):
        m.first.weight.data = torch.renorm(m.first.weight.data, 2, 0, 0.3)
        hidden = (m.first(x) + m.carried * m.second.weight).tanh()
        m.carried = hidden.detach()
        hidden = hidden * 1
        hidden.data = hidden.data.round()  # straight through
        return m.second(hidden).square().mean() + sum(weight.square().sum() for weight in m.decayed)

    assert_trains_as_eager(Loss(loss))


def test_weights_exchanged_through_data_and_put_back():
    def loss(m, x):
        exact = m.second.weight.data
        m.second.weight.data = exact.sign()
        result = m.net(x).square().mean()
        m.second.weight.data = exact
        m.first.bias.data.mul_(0.5)
        return result

    assert_trains_as_eager(Loss(loss))


def layer_drop(m, x):
    h = m.first(x)
    return m.second(h if random.random() < 0.5 else h.relu()).square().mean()


def frozen_after_use(m, x):
    loss = m.net(x).mean()
    m.first.requires_grad_(False)
    return loss


def anchored(m, x):
    if not hasattr(m, "anchor"):
        m.anchor = m.first.weight.detach().clone()
    return m.net(x).mean() + (m.first.weight - m.anchor).square().sum()


def cut_off_by_checkpoint(m, x):
    return m.second(checkpoint(m.first, x, use_reentrant=True)).mean()


@pytest.mark.parametrize(
    ("loss", "cause"),
    [
        (layer_drop, "Python's random"),
        (frozen_after_use, "gradient of first"),
        (anchored, "assigning to anchor"),
        (cut_off_by_checkpoint, "gradient of first"),
    ],
)
def test_a_step_that_would_differ_is_refused(loss, cause):
    model = Loss(loss)
    with pytest.raises(ExportError, match=f"{cause}(.|\n)*test_programs.py"):
        export_training(model, torch.randn(5, 3))
    assert all(parameter.grad is None and parameter.requires_grad for parameter in model.parameters())


@pytest.mark.parametrize("strict", [False, True])
def test_autocast_around_the_export(strict):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 4)).eval(), torch.randn(3, 8)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        assert_same(compiled(model, x, strict_export=strict)(x), model(x))


def test_a_joint_program_returns_its_gradients():
    class Model(nn.Linear):
        def forward(self, x):
            return super().forward(x).square().mean()

    model, x = Model(3, 2), torch.randn(5, 3)
    run = compiled(_export_forward_backward(torch.export.export(model, (x,))))
    loss = model(x)
    assert_same(run(x), (loss, dict(zip(["weight", "bias"], torch.autograd.grad(loss, list(model.parameters()))))))
