"""What depends only on weights is made once, at load, and is not stored."""

import torch
from torch import nn

import torchkiln
from tests.support import assert_same
from torchkiln import aot


def _network():
    layers = [nn.Conv2d(32, 96, 3, padding=1), nn.BatchNorm2d(96), nn.ReLU(), nn.Conv2d(96, 96, 3, groups=96)]
    model = nn.Sequential(*layers, nn.Conv2d(96, 160, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(160, 300))
    model(torch.randn(2, 32, 8, 8))
    return model.eval()


def _size(model):
    return sum(tensor.nbytes for tensor in model.state_dict().values())


def _kinds(artifact):
    return [kernel.kind for kernel in artifact.metadata.kernels["main"]]


def test_external_weights_run_the_kernels_of_compiled_in_ones():
    model, x = _network(), torch.randn(1, 32, 24, 24)
    inside, outside = (aot.export(model, x, external_weights=external).compile() for external in (False, True))
    assert "conv 3x3 winograd" in _kinds(inside) and _kinds(outside) == _kinds(inside)
    assert len(inside) < _size(model) + 120_000  # the code; transformed filters would add 2 MB
    assert_same(torchkiln.load(inside)(x), model(x), atol=1e-4)
    for weights in (model, _network()):
        assert_same(torchkiln.load(outside, weights=weights.state_dict())(x), weights(x), atol=1e-4)


def test_a_matrix_that_is_multiplied_from_both_sides_is_stored_once():
    class Both(nn.Linear):
        def forward(self, x):
            return super().forward(x).tanh() @ self.weight

    model, x = Both(500, 700), torch.randn(9, 500) / 4
    artifact = aot.export(model, x).compile()
    assert len(artifact) < 1.1 * _size(model) and _kinds(artifact) == ["matmul", "matmul"]
    assert_same(torchkiln.load(artifact)(x), model(x), atol=1e-4)


def test_narrow_weights_are_stored_once_for_several_cpus():
    model, x = torchkiln.quantize(nn.Sequential(nn.Linear(1024, 3000)), mode="weight_int4"), torch.randn(3, 1024)
    artifact = aot.export(model, x).compile(target=["x86-64-v3", "aarch64"])
    assert len(artifact) < 1.15 * 1024 * 3000 * 5 / 8
    assert_same(torchkiln.load(artifact)(x), model(x), atol=1e-4)


def test_a_size_that_follows_from_external_weights():
    class Chosen(nn.Linear):
        def forward(self, x):
            return super().forward(x)[:, self.bias > 0]

    x = torch.randn(2, 4)
    artifact = aot.export(Chosen(4, 9), x, external_weights=True).compile()
    for model in (Chosen(4, 9), Chosen(4, 9)):
        assert_same(torchkiln.load(artifact, weights=model.state_dict())(x), model(x))
