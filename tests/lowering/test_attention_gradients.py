"""A training step's attention has one kernel for its gradients, which skips the keys that a mask hides."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from torch.nn.attention import SDPBackend, sdpa_kernel

import torchkiln
from torchkiln import aot


class Attends(nn.Module):
    """Its parameters are the queries, keys and values, so that each element's gradient shows."""

    def __init__(self, queries, keys, **options):
        super().__init__()
        self.options = options
        self.q, self.k, self.v = (nn.Parameter(torch.randn(shape)) for shape in (queries, keys, keys))

    def forward(self, weights, mask=None):
        q, length = self.q[:, :, : weights.shape[2]], self.k.shape[2] if mask is None else mask.shape[-1]
        k, v = self.k[:, :, :length], self.v[:, :, :length]
        return (F.scaled_dot_product_attention(q, k, v, mask, **self.options) * weights).sum()


def check(model, *calls, tuned=True, **options):
    optimizer = torch.optim.SGD(model.parameters())
    exported = aot.export_training(model, *calls[0], optimizer=optimizer, evaluate=False, **options)
    run = torchkiln.load(exported.compile(tuned=tuned))
    for call in calls:
        with sdpa_kernel(SDPBackend.MATH):
            expected = torch.autograd.grad(model(*call), list(model.parameters()))
        torch.testing.assert_close(
            tuple(run.gradients(*call)[1].values()), expected, atol=2e-5, rtol=1e-4, equal_nan=True
        )
    return [kernel.kind for kernel in run.artifact.metadata.kernels.get("gradients", ())]


def test_causal_heads_that_share_keys():
    model = Attends((2, 4, 75, 20), (2, 2, 75, 20), is_causal=True, enable_gqa=True, scale=0.3)
    kinds = check(model, (torch.randn(2, 4, 75, 20),))
    assert "attention's gradients" in kinds and "matmul" not in kinds


@pytest.mark.filterwarnings("ignore:the export holds only")
def test_masks_at_any_length():
    def call(queries, keys, kind):
        gap, real = torch.arange(queries)[:, None] - torch.arange(keys), torch.rand(2, 1, 1, keys) < 0.7
        shows = {"window": gap.abs() < 40, "holes": real, "empty rows": gap > 50}[kind]
        return torch.randn(2, 2, queries, 32), shows.expand(2, 1, queries, keys).clone()

    calls = [call(70, 230, "window"), call(200, 250, "holes"), call(130, 200, "empty rows"), call(3, 5, "holes")]
    calls.append(call(200, 250, "window"))
    calls[-1][0][1, 0, 7, 3] = math.nan
    shapes = {2: Dim.DYNAMIC}, {2: Dim.DYNAMIC, 3: Dim.DYNAMIC}
    assert "visible keys" in check(Attends((2, 2, 201, 32), (2, 2, 251, 32)), *calls, dynamic_shapes=shapes)


@pytest.mark.long
def test_a_bias_with_each_family_of_tiles(family):
    bias = torch.randn(96, 200).masked_fill(torch.arange(200) > 150, torch.finfo().min)
    bias[5] = torch.finfo().min
    check(Attends((1, 2, 96, 72), (1, 2, 200, 72)), (torch.randn(1, 2, 96, 72), bias))


@pytest.mark.long
def test_portable_linalg():
    model = Attends((1, 2, 64, 16), (1, 1, 70, 16), enable_gqa=True)
    check(model, (torch.randn(1, 2, 64, 16), torch.rand(64, 70) < 0.05), tuned=False)


@pytest.mark.long
def test_a_penalty_on_the_gradient():
    class Penalized(Attends):
        def forward(self, weights):
            with sdpa_kernel(SDPBackend.MATH):
                return torch.autograd.grad(super().forward(weights), self.k, create_graph=True)[0].square().mean()

    check(Penalized((1, 2, 64, 16), (1, 2, 64, 16), is_causal=True), (torch.randn(1, 2, 64, 16),), verify=False)
