"""A wide linear layer and its cross-entropy are one op, which stores no logits and skips the ignored rows."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import torchkiln
from tests.support import assert_matches_eager
from torchkiln import aot
from torchkiln.errors import ExecutionError

CLASSES = 2053


class Head(nn.Module):
    def __init__(self, loss, bias=True):
        super().__init__()
        self.loss, self.mix, self.out = loss, nn.Linear(24, 24), nn.Linear(24, CLASSES, bias)

    def forward(self, x, labels):
        logits = self.out(self.mix(x))
        return self.loss(logits, labels), logits


def flat(logits, labels):
    return F.cross_entropy(logits.float().view(-1, CLASSES), labels.view(-1))


def shifted(logits, labels):
    weights = torch.linspace(0.5, 2, CLASSES)
    return F.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:], weights, reduction="sum") / 9


def batch(rows=3, length=11, scale=1.0, ignored=0.3):
    labels = torch.randint(CLASSES, (rows, length)).masked_fill(torch.rand(rows, length) < ignored, -100)
    return torch.randn(rows, length, 24) * scale, labels


def step(model, calls, tuned=True, **options):
    exported = aot.export_training(
        model, *calls[0], optimizer=torch.optim.SGD(model.parameters()), evaluate=False, **options
    )
    run = torchkiln.load(exported.compile(tuned=tuned))
    for call in calls:
        loss = model(*call)[0]
        expected = loss.detach(), *torch.autograd.grad(loss, list(model.parameters()))
        loss, gradients = run.gradients(*call)
        for ours, eagers in zip((loss, *gradients.values()), expected, strict=True):
            largest = float(eagers.nan_to_num(0, 0).abs().max())
            torch.testing.assert_close(ours, eagers, atol=2e-4 * largest, rtol=1e-4, equal_nan=True)
    return run, "vocabulary_loss" in str(exported.mlir_module)


def test_any_batch_with_ignored_labels_and_huge_logits():
    calls = [batch(), batch(5, 40, ignored=0), batch(scale=40), batch(scale=1000), batch(2, 2, ignored=1)]
    run, is_fused = step(Head(flat), calls, dynamic_shapes=({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},) * 2)
    assert is_fused
    x, labels = batch()
    with pytest.raises((ExecutionError, IndexError), match="a class label is out of range"):
        run.gradients(x, labels.fill_(CLASSES))


@pytest.mark.parametrize("tuned", [True, pytest.param(False, marks=pytest.mark.long)])
def test_shifted_logits_with_class_weights(tuned):
    assert step(Head(shifted, bias=False), [batch(), batch(scale=40)], tuned)[1]


@pytest.mark.long
def test_logits_that_something_else_reads_are_computed_once():
    assert not step(Head(lambda logits, labels: flat(logits, labels) + logits.square().mean()), [batch()])[1]


def test_the_loss_of_each_token_with_forbidden_classes_and_a_nan():
    model = Head(lambda logits, labels: F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none"))
    model.out.bias.data[:700] = -math.inf
    spoiled = batch(ignored=0)
    spoiled[0][1, 2, 3] = math.nan
    calls = [batch(scale=60), spoiled]
    run = assert_matches_eager(lambda *given: model(*given)[0], *batch(), more_args=calls, atol=1e-4, rtol=1e-5)
    assert "vocabulary_loss" in [kernel.kind.rpartition(".")[2] for kernel in run.artifact.metadata.kernels["main"]]
