"""Files that torchkiln 0.1 (format 1) and 0.2 (format 2) wrote.

Unless a test says otherwise, their model is the mean square of Linear([[1, 2], [3, 4]], [0.5, -0.5]).
"""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner

import torchkiln
from torchkiln.cli.commands import commands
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


@pytest.mark.parametrize("version", ["format1", "format2"])
def test_training_resumes_after_its_first_step_from_a_checkpoint_and_from_a_pickle(version):
    resumed = torchkiln.load(SAMPLES / f"{version}-training.vmfb")
    resumed.load_checkpoint(SAMPLES / f"{version}-training.safetensors")
    for run in (resumed, pickle.loads((SAMPLES / f"{version}-training.pickle").read_bytes())):
        assert run.learning_rates == [pytest.approx(0.01)]
        assert [float(run.step(X)) for _ in range(3)] == pytest.approx(list(_eager_losses(4))[1:], rel=1e-5)


@pytest.mark.parametrize("suffix", ["irpa", "safetensors"])
def test_weights_load_but_cannot_be_verified(suffix):
    artifact, weights = SAMPLES / "format1-external.vmfb", SAMPLES / f"format1-weights.{suffix}"
    assert torchkiln.load(artifact, weights=weights)(X) == next(_eager_losses(1))
    with pytest.raises(torchkiln.ArtifactError, match="no checksums.*repack_weights"):
        torchkiln.load(artifact, weights=weights, verify=True)


@pytest.mark.parametrize("suffix", ["irpa", "safetensors"])
def test_weights_with_checksums(suffix):
    run = torchkiln.load(SAMPLES / "format2-external.vmfb", weights=SAMPLES / f"format2-weights.{suffix}", verify=True)
    assert run(X) == next(_eager_losses(1))


def test_state_random_numbers_constants_and_unsigned_types():
    """The model adds X's column sums to a total, and 100 to its bytes. It had one call, and then the seed 3."""
    run = torchkiln.load(SAMPLES / "format2.vmfb", verify=True)
    run.load_checkpoint(SAMPLES / "format2.safetensors")
    result = run(X, np.uint8([100, 50]))
    np.testing.assert_array_equal(result["total"], np.float32([8, 12]), strict=True)
    np.testing.assert_array_equal(result["codes"], np.uint8([200, 150]), strict=True)
    np.testing.assert_allclose(result["noise"], [[0.5753, 0.3185], [0.0326, 0.6110]], atol=1e-4)
    assert result["rows"] == 2


def test_a_file_for_several_cpus():
    """The model looks up rows of a table that counts from 0, with 32 numbers in a row."""
    fleet = torchkiln.Artifact.open(SAMPLES / "format2-fleet.vmfb")
    assert [target.name for target in fleet.targets] == ["x86-64-v2", "x86-64-v3", "aarch64"]
    for artifact in (fleet, fleet.extract("x86-64-v2")):
        rows = torchkiln.load(artifact, verify=True)(np.int64([63, 2]))
        np.testing.assert_array_equal(rows, np.arange(2048).reshape(64, 32)[[63, 2]])


def test_a_generator_with_its_tokenizer():
    """A random Llama whose words are w0 to w31. The tokens are those that transformers gave."""
    path = SAMPLES / "format2-generator.vmfb"
    assert torchkiln.load_generator(path).generate([[5, 17, 9]], max_new_tokens=6) == [[5, 3, 3, 3, 3, 3]]
    result = CliRunner().invoke(commands, ["generate", str(path), "w5 w17 w9", "--max-new-tokens", "6"])
    assert result.stdout.split() == ["w5", "w3", "w3", "w3", "w3", "w3"]
