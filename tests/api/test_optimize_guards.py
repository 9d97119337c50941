"""Changes that TorchDynamo's own guards miss. The models compute on no tensor, so nothing has to be compiled."""

import functools
import itertools
import os

import pytest
import torch
from torch import nn

import torchkiln


class Layer(nn.Module):
    def forward(self):
        return 1


class Reading(nn.Module):
    def __init__(self, read):
        super().__init__()
        self.read, self.layer, self.table = read, Layer(), {}

    def forward(self, x):
        return x, self.read(self)


def key_or_zero(model):
    try:
        return model.table["gain"]
    except KeyError:
        return 0


def attribute_or_zero(model):
    try:
        return model.gain
    except AttributeError:
        return 0


CHANGES = {
    "a new key": (key_or_zero, lambda model, _: model.table.update(gain=2)),
    "a new attribute": (attribute_or_zero, lambda model, _: setattr(model, "gain", 2)),
    "os.environ": (lambda _: os.environ.get("GAIN"), lambda _, patch: patch.setenv("GAIN", "2")),
    "os.getenv": (lambda _: os.getenv("GAIN"), lambda _, patch: patch.setenv("GAIN", "2")),
    "a method": (lambda model: model.layer(), lambda _, patch: patch.setattr(Layer, "forward", lambda self: 2)),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_takes_effect(name, monkeypatch):
    read, change = CHANGES[name]
    fast, x = torchkiln.optimize(model := Reading(read).eval(), fullgraph=True), torch.ones(2)
    before = fast(x)[1]
    change(model, monkeypatch)
    assert fast(x)[1] == model(x)[1] != before


def test_a_hook_for_all_modules():
    fast, x = torchkiln.optimize(Reading(lambda model: model.layer()).eval()), torch.ones(2)
    assert fast(x)[1] == 1
    with nn.modules.module.register_module_forward_hook(lambda _module, _args, result: 2 if result == 1 else None):
        assert fast(x)[1] == 2


def test_a_cached_function_runs_once():
    numbers = itertools.count()
    first = functools.cache(lambda: next(numbers))
    fast = torchkiln.optimize(Reading(lambda _: first()).eval())
    assert [fast(torch.ones(2))[1] for _ in range(3)] == [0, 0, 0]
