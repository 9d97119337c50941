"""Recurrent layers, against eager."""

import pytest
import torch
from torch import nn
from torch.export import Dim

from tests.support import assert_matches_eager
from torchkiln import aot

NETWORKS = {
    "lstm": lambda: nn.LSTM(5, 11, 2, bidirectional=True, batch_first=True),
    "projected": lambda: nn.LSTM(5, 16, proj_size=3, bias=False),
    "gru": lambda: nn.GRU(5, 9, bidirectional=True),
    "tanh": lambda: nn.RNN(5, 8, 2),
    "relu": lambda: nn.RNN(5, 3, nonlinearity="relu"),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_any_length_and_batch(name):
    assert_matches_eager(
        NETWORKS[name]().eval(),
        torch.randn(6, 7, 5),
        dynamic_shapes=({0: Dim("first"), 1: Dim("second")},),
        more_args=[(torch.randn(1, 1, 5),), (torch.randn(30, 2, 5),)],
        portable=name == "gru",
    )


def test_the_graph_does_not_grow_with_the_length():
    model = nn.LSTM(4, 4).eval()
    short, long = (str(aot.export(model, torch.randn(n, 4)).mlir_module).count("\n") for n in (3, 3000))
    assert long <= short + 2  # constants that happen to be equal are shared
