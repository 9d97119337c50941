"""An optimizer's own step is traced, so each gives eager's updates or is refused."""

import math

import pytest
import torch
from torch import nn, optim
from torch.optim.optimizer import register_optimizer_step_post_hook

from tests.frontend.test_training import assert_follows_eager, eager_step
from torchkiln import aot
from torchkiln.errors import ExportError


class Quadratic(nn.Module):
    """Its gradients take one small kernel, so that the update is most of what is compiled."""

    def __init__(self, *shapes, dtype=torch.float32):
        super().__init__()
        self.weights = nn.ParameterList(torch.randn(shape, dtype=dtype) for shape in shapes)

    def forward(self, x):
        return (sum((weight - x).abs().square().sum() for weight in self.weights),)


def targets(count=3):
    return [(torch.randn(3),) for _ in range(count)]


def grouped(model, settings):
    return [{"params": [weight], **each} for weight, each in zip(model.weights, settings, strict=True)]


_ADAM = [{}, {"amsgrad": True, "betas": (0.5, 0.6), "maximize": True}, {"weight_decay": 0.2, "lr": 0.03}]
SETTINGS = {
    optim.SGD: [
        {"weight_decay": 0.1, "decoupled_weight_decay": True},  # a key that SGD does not know
        {"momentum": 0.8, "nesterov": True, "weight_decay": 0.1, "lr": 0.02},
        {"momentum": 0.5, "dampening": 0.3, "maximize": True},
    ],
    optim.Adam: _ADAM,
    optim.AdamW: [{"fused": True}, {"lr": torch.tensor(0.01)}],
    optim.RMSprop: [{}, {"centered": True, "momentum": 0.5}],
    optim.Adagrad: [{"lr_decay": 0.1, "weight_decay": 0.1}],
    optim.Adadelta: [{"lr": 1.0}],
    optim.NAdam: [{}, {"betas": (0.5, 0.9), "momentum_decay": 0.5}],
    optim.RAdam: [{}],
    optim.Adamax: [{}],
    optim.ASGD: [{"t0": 2}],
    optim.Rprop: [{}],
}


@pytest.mark.parametrize("kind", SETTINGS, ids=lambda kind: kind.__name__)
def test_optimizers_of_pytorch(kind):
    model = Quadratic(*[(2, 3)] * len(SETTINGS[kind]))
    # RAdam takes another path from its sixth step on.
    assert_follows_eager(model, kind(grouped(model, SETTINGS[kind]), lr=0.05), targets(8), evaluate=False)


def test_adafactor():
    """Its rate is the lesser of `lr` and one that falls below 0.5 in the fifth step."""
    model = Quadratic((2, 3), (3,))
    assert_follows_eager(model, optim.Adafactor(model.parameters(), lr=0.5), targets(7), evaluate=False)


def test_muon():
    model = Quadratic((5, 3))
    # It orthogonalizes in bfloat16, whose rounding its five iterations magnify.
    assert_follows_eager(model, optim.Muon(model.parameters(), lr=0.1), targets(), share=0.05, evaluate=False)


def test_parameters_of_other_types_with_different_pasts():
    model = Quadratic((), (3,), (3,))
    model.weights[1] = torch.randn(3, dtype=torch.complex64)
    model.weights[2] = torch.randn(3, dtype=torch.float64)
    optimizer = optim.AdamW(model.parameters(), lr=0.1)
    model.weights[0].requires_grad_(False)
    eager_step(model, optimizer, targets()[0])
    model.weights[0].requires_grad_(True)
    trainer = assert_follows_eager(model, optimizer, targets(), evaluate=False)
    torch.testing.assert_close(trainer.state_dict(), dict(model.state_dict()))


class Handwritten(optim.Optimizer):
    """In the old style, with a Python count, and with a norm over all its parameters."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1, "betas": (0.9, 0.99)})

    def step(self):
        norm = sum(p.grad.data.square().sum().item() for group in self.param_groups for p in group["params"]) ** 0.5
        for group in self.param_groups:
            for p in group["params"]:
                state = self.state[p]
                if not state:
                    state["step"], state["mean"] = 0, torch.zeros_like(p.data)
                state["step"] += 1
                state["mean"].mul_(group["betas"][0]).add_(p.grad.data, alpha=1 / max(norm, 8.0))
                p.data.add_(state["mean"], alpha=-group["lr"] / math.sqrt(state["step"]))


def test_an_optimizer_of_the_users():
    model = Quadratic((2, 3), (3,))
    assert_follows_eager(model, Handwritten(model.parameters()), targets(6), evaluate=False)


class Counting(optim.SGD):
    count = 0

    def step(self):
        self.count += 1
        super().step()


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_what_a_trace_would_miss_is_refused():
    model = Quadratic((3,))

    def refused(optimizer, reason):
        with pytest.raises(ExportError, match=reason):
            aot.export_training(model, *targets()[0], optimizer=optimizer, verify=False)

    refused(optim.SGD([*model.parameters()] * 2), r"lists weights\.0 twice")
    refused(optim.LBFGS(model.parameters()), "LBFGS")
    refused(optim.SparseAdam(model.parameters()), "SparseAdam.*dense gradients")
    refused(Counting(model.parameters()), "changes its attribute count")
    with register_optimizer_step_post_hook(lambda *_: None):
        refused(optim.SGD(model.parameters()), "step hooks")
    optimizer = optim.SGD(model.parameters())
    optim.lr_scheduler.StepLR(optimizer, 1)
    optimizer.step = lambda: None
    refused(optimizer, "replaced on the instance")
