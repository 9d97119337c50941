"""The kernels that a decoding step runs: attention over a cache, and products with rounded activations."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import torchkiln
from conformance.quantized_cases import NarrowLayers, assert_close_to_rounded, export_rounding
from tests.support import assert_matches_eager, products_of
from torchkiln.common.cpus import cpu_for

CAPACITY = 150


class Cached(nn.Module):
    """Writes at `start` of the chosen rows, and attends under each kind of mask."""

    def __init__(self, dtype, heads, features):
        super().__init__()
        self.register_buffer("keys", torch.randn(3, heads, CAPACITY, features).to(dtype))
        self.register_buffer("values", torch.randn(3, heads, CAPACITY, features).to(dtype))

    def forward(self, q, new, rows, start, shown):
        columns = start + torch.arange(q.shape[2])
        self.keys[rows[:, None], :, columns[None]] = new.transpose(1, 2).to(self.keys.dtype)
        k, v = (cache.index_select(0, rows).float() for cache in (self.keys, self.values))
        gap = columns[:, None] - torch.arange(CAPACITY)
        causal = (gap >= 0) & shown[:, None, None]
        lowest = torch.zeros(causal.shape).masked_fill(~causal, torch.finfo().min)
        k2, v2 = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        return (
            F.scaled_dot_product_attention(q, k, v, causal & (gap < 70), enable_gqa=True),
            F.scaled_dot_product_attention(q, k, v, lowest - 0.1 * gap, enable_gqa=True),
            (torch.tanh(q @ k2.mT / 9) * 3).masked_fill(~causal, -math.inf).softmax(-1) @ v2,
        )


@pytest.mark.parametrize(("dtype", "heads", "features"), [(torch.float16, (6, 2), 32), (torch.float32, (2, 2), 12)])
def test_attention_over_a_cache(dtype, heads, features):
    def call(rows, length, start, hidden=0):
        shown = torch.rand(len(rows), CAPACITY) < 0.9
        shown[0, :hidden] = False  # as padding on the left does, which leaves some queries no key at all
        q, new = (torch.randn(len(rows), count, length, features) for count in heads)
        return q, new, torch.tensor(rows), torch.tensor(start), shown

    batch, length = Dim("batch", max=3), Dim("length", max=CAPACITY)
    shapes = {0: batch, 2: length}, {0: batch, 2: length}, {0: batch}, None, {0: batch}
    more = [call([1], 1, 0), call([2, 0, 1], 1, 149, 80), call([0, 2], 41, 90, 100), call([1], 8, 60, 64)]
    model = Cached(dtype, heads[1], features)
    run = assert_matches_eager(model, *call([2, 1], 9, 3), dynamic_shapes=shapes, more_args=more, atol=1e-4)
    kinds = [kernel.kind for kernel in run.artifact.metadata.kernels["main"]]
    assert kinds.count("attention") == 3 and "visible keys" in kinds


def test_few_queries_without_a_cache_keep_what_the_mask_hides():
    def model(q, k, v, mask):
        attend = F.scaled_dot_product_attention
        return attend(q, k, v, mask, enable_gqa=True), attend(q, k, v, is_causal=True, enable_gqa=True)[:, :2]

    q, k, v, mask = (
        torch.randn(2, 4, 3, 24),
        torch.randn(2, 2, 70, 24),
        torch.randn(2, 2, 70, 8),
        torch.rand(3, 70) < 0.5,
    )
    mask[:, -1], v[0, 1, -1, 2] = False, math.nan
    assert_matches_eager(model, q, k, v, mask, atol=1e-4)


@pytest.mark.parametrize("target", ["host", "x86-64-v3"])
def test_products_with_rounded_activations(target):
    model = NarrowLayers()
    artifact = export_rounding(model, torch.randn(2, 5, 96), dynamic_shapes=({0: Dim("batch"), 1: Dim("n")},)).compile(
        target=target
    )
    assert [dtype for _, dtype in products_of(artifact)] == ["int8"] * 4
    cpu = cpu_for(artifact.metadata.target.architecture, set(artifact.metadata.target.features))

    run = torchkiln.load(artifact)
    for batch, length in ((2, 1), (2, 0), (2, 37), (1, 7), (1, 1)):
        x = torch.randn(batch, length, 96)
        x[0, :1, :32], x[-1, 5:6, 40] = 0, math.nan
        assert_close_to_rounded(run(x), model, x, cpu)


@pytest.mark.parametrize(
    ("target", "instruction"), [("x86_64:icelake-server", "vpdpbusd"), ("aarch64:neoverse-n1", "sdot")]
)
def test_other_cpus_multiply_rounded_activations_with_their_own_instruction(target, instruction, tmp_path):
    export_rounding(NarrowLayers(), torch.randn(2, 96)).compile(target=target, keep_ir=tmp_path)
    assert instruction in (tmp_path / "3-tuned.mlir").read_text()


def test_heads_that_are_folded_into_the_batch_keep_their_own_keys():
    def model(q, k, v, rows):
        k, v = (cache.index_select(0, rows).flatten(0, 1) for cache in (k, v))
        return (q @ k.mT).softmax(-1) @ v

    k, v = torch.randn(2, 3, 4, 20, 8)
    assert_matches_eager(model, torch.randn(8, 1, 8), k, v, torch.tensor([2, 0]), atol=1e-4)


@pytest.mark.parametrize(("features", "outputs"), [(5, 5), (1, 8), (8, 3)])
def test_one_query_with_an_odd_number_of_features(features, outputs):
    q, k, v = torch.randn(2, 1, features), torch.randn(2, 7, features), torch.randn(2, 7, outputs)
    assert_matches_eager(lambda q, k, v: F.scaled_dot_product_attention(q, k, v), q, k, v, atol=1e-5)
