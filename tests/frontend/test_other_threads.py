"""An export leaves the other threads of its process alone."""

import math
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from random import random as drawn_by_name

import numpy as np
import pytest
import torch
from torch import nn

import torchkiln
from tests.support import assert_same, compiled
from torchkiln import aot


def beside(export, work):
    """What `work` returns in another thread, again and again, while `export` runs."""
    done = threading.Event()

    def repeat():
        outcomes = []
        while not done.wait(0.001):
            outcomes.append(work())
        return outcomes

    with ThreadPoolExecutor(1) as pool:
        outcomes = pool.submit(repeat)
        try:
            export()
        finally:
            done.set()
        return outcomes.result()


class Drawing(nn.Module):
    """Its draws from Python and NumPy decide nothing."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x):
        if max(random.random(), drawn_by_name(), np.random.rand()) > 1:
            return x.sum()
        return (nn.functional.dropout(self.layer(x)) + torch.randn_like(x)).sum()


def test_other_threads_never_draw_a_number_twice():
    def draw():
        return int(torch.randint(2**62, ())), random.getrandbits(64), drawn_by_name(), np.random.rand()

    model, x = Drawing(), torch.ones(3, 4)
    optimizer = torch.optim.SGD(model.parameters())
    outcomes = beside(lambda: aot.export_training(model, x, optimizer=optimizer).compile(), draw)
    numbers = [number for outcome in outcomes for number in outcome]
    assert len(outcomes) > 10 and len(set(numbers)) == len(numbers)


@pytest.mark.filterwarnings("ignore:the model is in training mode")
def test_an_export_and_its_compile_leave_this_threads_generators_as_they_were():
    def states():
        return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()

    model, x = Drawing(), torch.ones(3, 4)
    before = states()
    aot.export(model, x, dynamic_shapes=({0: torch.export.Dim.DYNAMIC},)).compile()
    assert states() == before


def test_other_threads_keep_their_own_math_hooks_and_inference_mode():
    def work():
        x = torch.ones(1, requires_grad=True)
        x.register_hook(lambda gradient: gradient * 2)
        x.sum().backward()
        with torch.inference_mode():
            return math.sqrt(4), x.grad.item(), torch.ones(1).is_inference()

    model = Drawing()
    optimizer = torch.optim.Adam(model.parameters())
    outcomes = beside(lambda: aot.export_training(model, torch.ones(3, 4), optimizer=optimizer), work)
    assert set(outcomes) == {(2.0, 2.0, True)}


def test_threads_export_at_once_and_after_each_others_failures():
    def build(width):
        model, shapes = nn.Linear(width, 2).eval(), ({0: torch.export.Dim.DYNAMIC},)
        with pytest.raises(torchkiln.ExportError):
            aot.export(
                lambda x: x[x.shape[0] // 2 :] if x.sum() > 0 else x, torch.ones(4, width), dynamic_shapes=shapes
            )
        return model, compiled(model, torch.ones(3, width), dynamic_shapes=shapes)

    with ThreadPoolExecutor(3) as pool:
        built = list(pool.map(build, (2, 3, 4)))
    for model, run in [*built, build(5)]:
        x = torch.randn(7, model.in_features)
        assert_same(run(x), model(x).detach())
