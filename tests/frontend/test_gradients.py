"""Gradients of the ops whose backward pass has a pattern or decomposition of its own, against autograd."""

import pytest
import torch
import torch.nn.functional as F
from torch import linalg, nn

import torchkiln
from tests.lowering.patterns.test_recurrent import NETWORKS
from tests.support import assert_same
from torchkiln import aot


class Weighted(nn.Module):
    """A loss to which each result of `function` adds with weights that differ from element to element."""

    def __init__(self, function, *operands):
        super().__init__()
        self.function, self.operands = function, nn.ParameterList(operands)

    def forward(self, scale):
        results = torch.utils._pytree.tree_leaves(self.function(*self.operands))
        return scale * sum((each.flatten() * (torch.arange(each.numel()) % 7 - 2)).sum() for each in results)


def assert_gradients_match(function, *shapes):
    model = Weighted(function, *(torch.randn(shape) for shape in shapes)).double()
    scale, optimizer = torch.tensor(0.5, dtype=torch.float64), torch.optim.SGD(model.parameters(), lr=0.1)
    trainer = torchkiln.load(aot.export_training(model, scale, optimizer=optimizer, evaluate=False).compile())
    loss, gradients = trainer.gradients(scale)
    expected = model(scale)
    expected.backward()
    assert_same((loss, dict(gradients)), (expected, {name: p.grad for name, p in model.named_parameters()}))


def test_pooling():
    def pools(x):
        return (
            F.max_pool2d(x, 2),
            F.max_pool2d(x, 3, 2, 1, dilation=(1, 2), ceil_mode=True),
            F.max_pool1d(x[0], 2, 3),
            F.max_pool3d(x, 2, 1),
            F.adaptive_max_pool2d(x, (3, 11)),
            F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
            F.avg_pool3d(x, 2, divisor_override=3),
            F.adaptive_avg_pool2d(x, (4, 20)),
            F.adaptive_avg_pool3d(x, (2, 1, 4)),
        )

    assert_gradients_match(pools, (2, 9, 7, 8))


def test_resizing_and_padding():
    def resizes(x):
        return (
            [F.interpolate(x, (9, 4), mode=mode) for mode in ("nearest", "nearest-exact", "bilinear", "bicubic")],
            F.interpolate(x, scale_factor=2),
            F.interpolate(x[0], scale_factor=1.7, mode="linear", align_corners=True),
            F.interpolate(x, (3, 8), mode="bicubic", antialias=True),
            [F.pad(x, (2, 3, -1, 4), mode) for mode in ("reflect", "replicate")],
            F.fold(F.unfold(x, 3, padding=1, stride=2), (5, 6), 3, padding=1, stride=2),
        )

    assert_gradients_match(resizes, (2, 3, 5, 6))


def test_grid_sampling():
    def samples(x, grid):
        settings = ("bilinear", "zeros", False), ("bilinear", "reflection", False), ("bicubic", "border", True)
        return [F.grid_sample(x, grid, *each) for each in settings]

    assert_gradients_match(samples, (2, 3, 5, 6), (2, 4, 3, 2))


def test_embeddings_and_ctc():
    def losses(table):
        tokens, offsets = torch.tensor([1, 2, 2, 5, 0, 3]), torch.tensor([0, 1, 1, 4])
        scores = table.view(6, 2, 6).log_softmax(2)
        return (
            F.embedding(tokens, table, padding_idx=5, scale_grad_by_freq=True),
            [F.embedding_bag(tokens, table, offsets, mode=mode, padding_idx=0) for mode in ("mean", "max")],
            F.embedding_bag(tokens, table, offsets, mode="sum", per_sample_weights=table[0, :6]),
            F.ctc_loss(scores, tokens.view(2, 3), torch.tensor([6, 4]), torch.tensor([3, 1]), 4, "none"),
            F.ctc_loss(scores, tokens[:4], (2, 6), (3, 1), zero_infinity=True),
        )

    assert_gradients_match(losses, (6, 12))


def test_linear_algebra():
    def algebra(a, b):
        gram = a @ a.mT + torch.eye(4)
        return linalg.solve(gram, b), linalg.cholesky(gram), gram.logdet(), linalg.svdvals(b), torch.cdist(a, b.T, 3)

    assert_gradients_match(algebra, (4, 4), (4, 3))


def test_roi_align():
    ops = pytest.importorskip("torchvision.ops")
    regions = [[1, 0.5, 1, 7, 4], [0, -2, 2, 3, 9], [1, 2, 2, 3, 3]]
    assert_gradients_match(lambda x: ops.roi_align(x, torch.tensor(regions, dtype=x.dtype), 2), (2, 3, 6, 7))


@pytest.mark.parametrize("name", NETWORKS)
def test_recurrent_layers(name):
    assert_gradients_match(NETWORKS[name](), (4, 3, 5))


def test_margins_shrinks_segments_and_weight_norm():
    def rarities(x, length):
        labels = torch.tensor([[2, 0, -1, 1], [1, 1, 3, 0], [-1, 2, 2, 2]])
        return (
            F.hardshrink(x) + F.softshrink(x),
            F.multi_margin_loss(x, labels[:, 1], p=2, weight=x[0].detach(), reduction="none"),
            F.multilabel_margin_loss(x, labels),
            [torch.segment_reduce(x, how, lengths=torch.tensor([2, 1])) for how in ("mean", "max", "prod")],
            torch._weight_norm(x, length),
        )

    assert_gradients_match(rarities, (3, 4), (3, 1))


def test_likelihoods():
    def losses(x):
        labels, weight = torch.tensor([[1, 0], [2, 2], [0, 1]]), torch.tensor([0.5, 2, 3], dtype=x.dtype)
        return (
            F.cross_entropy(x[..., 0], labels[:, 0], weight, ignore_index=2),
            F.nll_loss(x, labels, ignore_index=0, reduction="none"),
            F.nll_loss(x[0, :, 0], labels[0, 0], reduction="sum"),
        )

    assert_gradients_match(losses, (3, 3, 2))
