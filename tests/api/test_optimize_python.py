"""`torchkiln.optimize` on the layers and the Python that a plain trace does not cover."""

import numpy as np
import pytest
import torch
from torch import nn

import torchkiln
from conformance.eager_products import with_eager_products
from tests.api.test_optimize_programs import check
from tests.support import assert_same


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)

    def forward(self, x, turns: int = 2):
        rows = []
        for _ in range(turns):
            x = self.norm(self.layer(x)).relu() if x.sum() > 0 else -x
            rows.append(x.sum(0, dtype=torch.float32))
        return torch.stack(rows)


class WithScript(nn.Module):
    def __init__(self):
        super().__init__()
        self.scripted = torch.jit.script(Gated())
        self.traced = torch.jit.trace(nn.Linear(4, 4), torch.ones(2, 4))

    def forward(self, x):
        return self.traced(self.scripted(x) + 1)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_scripted_layers():
    check(WithScript, [(torch.rand(3, 4),), (-torch.rand(2, 4),)])


class Graph(nn.Linear):
    def forward(self, x, edges):
        return torch.sparse.mm(edges, super().forward(x))


def test_a_sparse_argument():
    model, x, edges = Graph(4, 3).eval(), torch.randn(5, 4), torch.eye(5).to_sparse()
    fast = torchkiln.optimize(model)
    assert_same(fast(x, edges), model(x, edges))
    assert "aten::linear" not in with_eager_products(lambda: fast(x, edges))[1]


class WithNumpy(nn.Linear):
    def forward(self, x):
        y = super().forward(x) / np.sqrt(x.shape[-1])
        return y[: int(y.argmax()) % 2 + 1] - torch.from_numpy(np.median(y.numpy(), 0))


def test_numpy_and_numbers_read_from_tensors():
    check(lambda: WithNumpy(4, 3), [(torch.randn(n, 4),) for n in (3, 5)])


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(3, 4, batch_first=True, bidirectional=True)

    def forward(self, x, lengths=None):
        if lengths is None:
            return self.lstm(x)
        packed, state = self.lstm(nn.utils.rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=False))
        return packed.data, state


def test_one_recurrence_takes_any_length(capsys):
    check(Recurrent, [(torch.randn(1, 5, 3),), (torch.randn(3, 9, 3),)])
    assert capsys.readouterr().err.count("torchkiln: ") == 1


def test_packed_sequences():
    check(Recurrent, [(torch.randn(3, 4, 3), torch.tensor(lengths)) for lengths in ([3, 4, 3], [4, 2, 3])])


def test_transformer_encoder_with_padding():
    def call(model, x, padding):
        return model(x, src_key_padding_mask=padding)[~padding]  # Eager's own two paths differ at the padding.

    calls = [(torch.randn(2, n, 8), torch.arange(n) >= torch.tensor([[n], [2]])) for n in (4, 6)]
    check(lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1), calls, call=call)


@pytest.mark.parametrize(
    ("context", "tolerance"),
    [(torch.inference_mode, 1e-4), (lambda: torch.autocast("cpu"), 2e-2), (lambda: torch.device("cpu"), 1e-4)],
    ids=["inference_mode", "autocast", "device"],
)
def test_under_a_context(context, tolerance):
    def call(model, x):
        with context():
            return model(x)

    check(lambda: nn.Sequential(nn.Linear(4, 3), nn.ReLU()), [(torch.randn(2, 4),)], tolerance, call)
