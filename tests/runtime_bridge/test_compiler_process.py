"""What the compiler process does beyond IREE's own pipeline."""

import torch

import torchkiln
from tests.support import assert_same
from torchkiln import aot


def test_portable_kernels_keep_denormals():
    def model(x):
        return x > 0, x * 3

    x = torch.tensor([1e-40, 1, -1e-42] * 9)
    artifact = aot.export(model, x).compile(tuned=False)
    for threads in (1, 2):
        assert_same(torchkiln.load(artifact, threads=threads)(x), model(x), rtol=0, atol=0)
