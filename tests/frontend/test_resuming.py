"""A trainer that is resumed goes on with its schedule as if it had never stopped."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import torchkiln
from torchkiln import aot

X = torch.linspace(1, 2, 4)
SCHEDULERS = {
    "step": lambda optimizer: lr_scheduler.StepLR(optimizer, 1, 0.5),
    "one cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 1.0, total_steps=12),
    "restarts": lambda optimizer: lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 2, 2),
    "in turn": lambda optimizer: lr_scheduler.SequentialLR(
        optimizer,
        [lr_scheduler.LinearLR(optimizer, 0.1, total_iters=4), lr_scheduler.ExponentialLR(optimizer, 0.5)],
        [4],
    ),
}


class Weighted(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.ones(4))

    def forward(self, x):
        return (self.w * x).sum()


def start():
    model = Weighted()
    return model, torch.optim.SGD(model.parameters(), lr=1.0, momentum=0.5)


@pytest.fixture(scope="module")
def artifact():
    model, optimizer = start()
    return aot.export_training(model, X, optimizer=optimizer, evaluate=False).compile()


def eager_weights(make, steps):
    model, optimizer = start()
    scheduler = make(optimizer)
    for _ in range(steps):
        optimizer.zero_grad()
        model(X).backward()
        optimizer.step()
        scheduler.step()
    return model.w.detach()


@pytest.mark.parametrize("make", SCHEDULERS.values(), ids=SCHEDULERS)
@pytest.mark.parametrize(
    "order",
    [
        "checkpoint scheduler follow",
        "checkpoint follow scheduler",
        "follow scheduler checkpoint",
        "follow checkpoint scheduler",
        "checkpoint follow",
        "follow checkpoint",
        "pickle follow",
        "pickle pickle scheduler follow",
    ],
)
def test_a_schedule_goes_on(artifact, tmp_path, make, order):
    trainer = torchkiln.load(artifact)
    trainer.follow(scheduler := make(start()[1]))
    for _ in range(3):
        trainer.step(X)
    trainer.save_checkpoint(path := tmp_path / "checkpoint.safetensors")
    saved = copy.deepcopy(scheduler.state_dict())
    resumed, scheduler = trainer if "pickle" in order else torchkiln.load(artifact), make(start()[1])
    for action in order.split():
        match action:
            case "checkpoint":
                resumed.load_checkpoint(path)
            case "pickle":
                resumed = pickle.loads(pickle.dumps(resumed))
            case "scheduler":
                scheduler.load_state_dict(saved)
            case "follow":
                resumed.follow(scheduler)
    assert resumed.learning_rates == trainer.learning_rates
    for _ in range(4):
        resumed.step(X)
    torch.testing.assert_close(resumed.state_dict()["w"], eager_weights(make, 7))


def test_another_scheduler_starts_anew(artifact, tmp_path):
    trainer = torchkiln.load(artifact)
    trainer.follow(SCHEDULERS["step"](start()[1]))
    trainer.step(X)
    trainer.save_checkpoint(path := tmp_path / "checkpoint.safetensors")
    (resumed := torchkiln.load(artifact)).load_checkpoint(path)
    resumed.follow(lr_scheduler.ConstantLR(start()[1], 0.25))
    assert resumed.learning_rates == [0.25]
