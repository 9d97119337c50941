"""Files that torchkiln 0.1 wrote. Their model is the mean square of Linear([[1, 2], [3, 4]], [0.5, -0.5])."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

import torchkiln
from torchkiln.runtime_bridge import cpu

SAMPLES = Path(__file__).parents[1] / "samples"
X = np.float32([[1, 2], [3, 4]])

pytestmark = pytest.mark.skipif(cpu.host_architecture() != "x86_64", reason="runs x86-64 code")


def _eager_losses(steps):
    parameters = [torch.tensor(X, requires_grad=True), torch.tensor([0.5, -0.5], requires_grad=True)]
    optimizer = torch.optim.SGD(parameters, lr=0.01, momentum=0.9)
    for _ in range(steps):
        optimizer.zero_grad()
        loss = torch.nn.functional.linear(torch.tensor(X), *parameters).square().mean()
        loss.backward()
        optimizer.step()
        yield loss.item()


def test_an_artifact_and_its_checkpoint():
    run = torchkiln.load(SAMPLES / "format1.vmfb", verify=True)
    run.load_checkpoint(SAMPLES / "format1.safetensors")
    np.testing.assert_array_equal(run(X)["total"], [14, 26])


def test_training_resumes_after_its_first_step_from_a_checkpoint_and_from_a_pickle():
    resumed = torchkiln.load(SAMPLES / "format1-training.vmfb")
    resumed.load_checkpoint(SAMPLES / "format1-training.safetensors")
    for run in (resumed, pickle.loads((SAMPLES / "format1-training.pickle").read_bytes())):
        assert run.learning_rates == [pytest.approx(0.01)]
        assert [float(run.step(X)) for _ in range(3)] == pytest.approx(list(_eager_losses(4))[1:], rel=1e-5)


@pytest.mark.parametrize("suffix", ["irpa", "safetensors"])
def test_weights_load_but_cannot_be_verified(suffix):
    artifact, weights = SAMPLES / "format1-external.vmfb", SAMPLES / f"format1-weights.{suffix}"
    assert torchkiln.load(artifact, weights=weights)(X) == next(_eager_losses(1))
    with pytest.raises(torchkiln.ArtifactError, match="no checksums.*repack_weights"):
        torchkiln.load(artifact, weights=weights, verify=True)
