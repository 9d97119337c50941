"""Workers share the steps of a recurrent layer, and give the same bits however many they are."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import torchkiln
from tests.support import assert_same
from torchkiln import aot


@pytest.mark.parametrize(
    "layer, batch",
    [
        (lambda: nn.LSTM(8, 203, proj_size=170, bidirectional=True), 3),
        (lambda: nn.GRU(8, 190), 1),
        pytest.param(lambda: nn.RNN(8, 400).double(), 20, marks=pytest.mark.long),
    ],
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_any_number_of_workers(layer, batch):
    model = layer().eval()
    dtype = model.weight_hh_l0.dtype
    exported = aot.export(
        model, torch.randn(9, batch, 8, dtype=dtype), dynamic_shapes=({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},)
    )
    runs = [torchkiln.load(exported.compile(), threads=threads) for threads in (1, 2, 7)]
    for shape in (40, batch), (1, 1), (5, 2 * batch + 1):
        x = torch.randn(*shape, 8, dtype=dtype)
        alone = runs[0](x)
        with torch.no_grad():
            assert_same(alone, model(x))
        for run in runs[1:] * 3:
            torch.testing.assert_close(run(x), alone, atol=0, rtol=0)
