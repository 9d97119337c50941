"""Blocks that share one trace, and all the ways in which one of them can differ from the rest."""

import gc
import types

import pytest
import torch
from torch import nn

import torchkiln
from tests.support import assert_same
from torchkiln.api.jit import weights
from torchkiln.api.optimize import frames
from torchkiln.frontend.tracing.blocks import COPY_OF

SHARED, BLOCKS, SPECIAL, HOLDER = {"gain": 1.0}, [], set(), types.SimpleNamespace()
SECOND = None


class Block(nn.Module):
    def __init__(self, extra=lambda block, x: x, width=4):
        super().__init__()
        self.linear, self.gain, self.steps, self.extra = nn.Linear(width, width), 2.0, [1, 2], extra

    def forward(self, x):
        for step in self.steps:
            x = (x + step).tanh() * self.gain - x.mean(-1, keepdim=True)
        return self.extra(self, self.linear(x).relu_() + x)


class Stack(nn.Module):
    def __init__(self, *args, between=lambda model, block: None):
        super().__init__()
        self.blocks, self.between = nn.ModuleList(Block(*args) for _ in range(5)), between
        SHARED["gain"], BLOCKS[:], HOLDER.second = 1.0, self.blocks, self.blocks[1]
        globals().update(SECOND=self.blocks[1], SPECIAL={self.blocks[3]})

    def forward(self, x):
        for block in self.blocks:
            self.between(self, block)
            x = block(x)
        return x


def traced(model):
    """Runs Dynamo's graphs in eager, and lists how many nodes of each are copies."""
    copies = []

    def backend(module, _):
        copies.append(sum(COPY_OF in node.meta for node in module.graph.nodes))
        return module.forward

    tracer = frames.Frames(backend, frames.TraceOptions(attributes_vary=True), lambda *_: None)
    entry = frames.new_entry()
    return torch.no_grad()(lambda x: tracer.run(entry, model.forward, (x,), {})), copies


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


CHANGES = {
    "a setting": lambda block: setattr(block, "gain", 3.0),
    "an equal number of another type": lambda block: setattr(block, "steps", [1, True]),
    "a list": lambda block: block.steps.append(3),
    "a hook": lambda block: block.linear.register_forward_hook(lambda module, args, y: y + 1),
    "a class": lambda block: setattr(block.linear, "__class__", Doubling),
    "a layer": lambda block: setattr(block, "linear", nn.Tanh()),
    "a method": lambda block: setattr(block.linear, "forward", torch.sin),
    "no bias": lambda block: setattr(block.linear, "bias", None),
    "another weight": lambda block: setattr(block.linear, "weight", nn.Parameter(torch.eye(4))),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_one_block_is_seen(change):
    model, x = Stack().eval(), torch.randn(3, 4)
    run, copies = traced(model)
    assert_same(run(x), model(x).detach())
    assert copies[0] > 0
    CHANGES[change](model.blocks[len(change) % 2 * 3])  # the traced one, or a twin
    assert_same(run(x), model(x).detach())


def counting(block, x):
    SHARED["gain"] += 1
    return x * SHARED["gain"]


def storing(block, x):
    block.latest = x
    return x + 1


def setting_the_gain(model, block):
    block.gain = float(BLOCKS.index(block))


def doubling_the_gain(model, block):
    SHARED["gain"] *= 2


UNIQUE = {
    "reads the first block": lambda: Stack(lambda block, x: x + BLOCKS[0].linear.bias),
    "asks whether it is the first": lambda: Stack(lambda block, x: x + (block is BLOCKS[0])),
    "reads the second as a global": lambda: Stack(lambda block, x: x + SECOND.linear.bias),
    "reads the second as an attribute": lambda: Stack(lambda block, x: x + HOLDER.second.linear.bias),
    "looks itself up": lambda: Stack(lambda block, x: x + (block in SPECIAL)),
    "changes a global": lambda: Stack(counting),
    "stores a tensor": lambda: Stack(storing),
    "is set before its call": lambda: Stack(between=setting_the_gain),
    "reads what the loop changes": lambda: Stack(lambda block, x: x * SHARED["gain"], between=doubling_the_gain),
}


@pytest.mark.parametrize("kind", UNIQUE)
def test_a_block_whose_place_matters(kind):
    model, x = UNIQUE[kind]().eval(), torch.randn(3, 4)
    ours = traced(model)[0](x), [getattr(block, "latest", None) for block in model.blocks], SHARED["gain"]
    SHARED["gain"] = 1.0
    with torch.no_grad():
        assert_same(ours, (model(x), [getattr(block, "latest", None) for block in model.blocks], SHARED["gain"]))


def test_repeated_blocks_compile_and_programs_share_packed_weights():
    model = Stack(lambda block, x: x, 72).eval()
    model.blocks[2].linear.weight = model.blocks[1].linear.weight
    gc.collect()
    before, fast = set(weights._packed), torchkiln.optimize(model)
    with torch.no_grad():
        for x in torch.randn(5, 72), torch.randn(9, 72), torch.randn(2, 6, 72):
            assert_same(fast(x), model(x), atol=1e-4, rtol=1e-4)
        assert len(set(weights._packed) - before) == 4
        model.blocks[3].linear.weight.data[0] += 1
        assert_same(fast(x), model(x), atol=1e-4, rtol=1e-4)


def test_a_batch_of_one_stays_open_where_only_strides_ask_for_it(capsys):
    class Pixels(nn.Conv2d):
        def forward(self, x):
            return super().forward(x.permute(0, 3, 1, 2)).flatten(2).mT @ self.weight[:, :, 0, 0]

    model = Pixels(3, 4, 3).eval()
    fast = torchkiln.optimize(model)
    for batch in 1, 3:
        x = torch.randn(batch, 6, 6, 3)
        assert_same(fast(x), model(x).detach())
    assert capsys.readouterr().err.count("compiling") == 1
