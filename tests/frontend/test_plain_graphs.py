"""Under `optimize`, a graph that is only ops on tensors needs no torch.export, and any other still gets it."""

import pytest
import torch
from torch import nn

import torchkiln
from tests.support import assert_same


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.table = nn.Linear(8, 8), nn.Buffer(torch.randn(40, 8))

    def forward(self, x):
        length = x.shape[1]
        y = self.linear(x + self.table[:length]) * torch.tensor(0.5) + torch.arange(length)[:, None]
        y[:, 0] += torch.tensor([length, 1.0]).sum()
        first, second = y.relu_().chunk(2, -1)
        return first[:, length - 1] * second.max(1).values, torch.ones_like(y).cumsum(1)


class Casts(Plain):
    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            return self.linear(x).float()


class Selects(Plain):
    def forward(self, x):
        return self.linear(x)[x > 0].sum()


@pytest.mark.parametrize("kind, is_plain", [(Plain, True), (Casts, False), (Selects, False)])
@torch.no_grad()
def test_only_a_plain_graph_goes_without_torch_export(kind, is_plain, monkeypatch):
    exports, export = [], torch.export.export
    monkeypatch.setattr(torch.export, "export", lambda *args, **kw: exports.append(1) or export(*args, **kw))
    optimized = torchkiln.optimize(model := kind().eval(), fullgraph=True, cache=False)
    for shape in (3, 5), (2, 9), (1, 4):
        x = torch.randn(*shape, 8)
        assert_same(optimized(x), model(x), atol=5e-2 if kind is Casts else 1e-4, rtol=1e-4)
    assert bool(exports) != is_plain
