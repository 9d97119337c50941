"""An export runs the Python of only the first of several equal layers, unless anything could set them apart."""

import contextvars

import pytest
import torch
from torch import nn
from torch.export import Dim

from tests.support import assert_matches_eager
from torchkiln.frontend.capture import repeats


@pytest.fixture
def copied(monkeypatch):
    """The number of each layer that got a copy of an earlier one's nodes."""
    found, copy = [], repeats.Repeats._copy
    monkeypatch.setattr(repeats.Repeats, "_copy", lambda *given: (copy(*given), found.append(given[2].number))[0])
    return found


class Layer(nn.Module):
    def __init__(self, number):
        super().__init__()
        self.number, self.scale, self.linear = number, 1.0, nn.Linear(6, 6)
        self.flag = nn.Buffer(torch.tensor(number % 2))

    def forward(self, x):
        return self.linear(x.to(torch.float32)).tanh_() * self.scale


class Stack(nn.Module):
    def __init__(self, kind=Layer):
        super().__init__()
        self.first, self.layers = nn.Linear(6, 6), nn.Sequential(*map(kind, range(5)))

    def forward(self, x):
        return self.layers(self.first(x))


def _check(model):
    calls = [(torch.randn(rows, 6),) for rows in (3, 8, 2)]
    assert_matches_eager(model.eval(), *calls[0], more_args=calls[1:], dynamic_shapes=({0: Dim.AUTO},))


def test_only_attributes_that_are_read_set_layers_apart(copied):
    model = Stack()
    model.layers[2].scale = model.layers[4].scale = 2.0
    model.layers[3].linear.weight = model.layers[0].linear.weight
    _check(model)
    assert copied == [1, 3, 4]


def test_a_layer_whose_number_matters_only_at_larger_sizes_runs_itself(copied):
    class Windowed(Layer):
        def forward(self, x):
            is_near = torch.arange(x.shape[0])[:, None] < 3 + self.number
            return super().forward(x) * is_near

    _check(Stack(Windowed))
    assert not copied


class BranchesOnABuffer(Layer):
    def forward(self, x):
        return super().forward(x) + 1 if self.flag else super().forward(x)


class ReadsAPlainTensor(Layer):
    def __init__(self, number):
        super().__init__(number)
        self.shift = torch.full([6], number * 1e-6)

    def forward(self, x):
        return super().forward(x) + self.shift


class ChangesItsArgument(Layer):
    def forward(self, x):
        return super().forward(x.add_(1))


class AssignsState(Layer):
    def __init__(self, number):
        super().__init__(number)
        self.total = nn.Buffer(torch.zeros(6))

    def forward(self, x):
        self.total = self.total + x.mean(0)
        return super().forward(x) + self.total


@pytest.mark.parametrize("kind", [BranchesOnABuffer, ReadsAPlainTensor, ChangesItsArgument, AssignsState])
def test_a_layer_that_does_more_than_compute_runs_itself(copied, kind):
    _check(Stack(kind))
    assert not copied


def test_a_setting_that_changes_between_layers_counts(copied):
    class Reads(Layer):
        def forward(self, x):
            return super().forward(x) + settings["shift"]

    class Sets(Stack):
        def forward(self, x):
            x = self.first(x)
            for number, layer in enumerate(self.layers):
                if number in (0, 3):
                    settings["shift"] = number * 1e-6
                x = layer(x)
            return x

    settings = {"shift": 0.0}
    _check(Sets(Reads))
    assert copied == [1, 2, 4]


def test_the_proof_catches_what_no_attribute_shows(copied):
    class Counted(Layer):
        def forward(self, x):
            return super().forward(x) + next(turns.get())

    class Counts(Stack):
        def forward(self, x):
            turns.set(iter(range(5)))
            return super().forward(x)

    turns = contextvars.ContextVar("turns")
    _check(Counts(Counted))
    assert copied


def test_copies_change_their_own_buffers_and_may_be_changed_in_place(copied):
    class Normed(Layer):
        def __init__(self, number):
            super().__init__(number)
            self.norm = nn.BatchNorm1d(6)

        def forward(self, x):
            return self.norm(super().forward(x)).view(-1, 6)

    class Doubling(Stack):
        def forward(self, x):
            for layer in self.layers:
                x = layer(x).mul_(2)
            return x, [layer.norm.running_mean * layer.norm.num_batches_tracked for layer in self.layers]

    with pytest.warns(UserWarning, match="training mode"):
        assert_matches_eager(Doubling(Normed), torch.randn(9, 6), more_args=[(torch.randn(9, 6),)] * 2, atol=1e-3)
    assert len(copied) >= 3
