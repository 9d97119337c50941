"""Weights outside the artifact: mapped, checked, and swapped without compiling again."""

import copy
import pickle

import pytest
import safetensors.torch
import torch
from torch import nn

import torchkiln
from tests.support import assert_same
from torchkiln import aot


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.norm = nn.Linear(256, 256), nn.Linear(256, 256), nn.BatchNorm1d(256)
        self.second.weight = self.first.weight
        self.table = nn.Embedding(256, 256)
        self.norm.running_mean.normal_()
        self.register_buffer('odd "name"', torch.rand(256) > 0.5)
        self.register_buffer("kept_inside", torch.tensor([2.0]), persistent=False)
        self.register_buffer("calls", torch.tensor(5))

    def forward(self, x):
        self.calls += 1
        x = x + self.table(x.argmax(1))
        return self.norm(self.second(self.first(x))) * self.get_buffer('odd "name"') * self.kept_inside


X = torch.linspace(-1, 1, 3 * 256).reshape(3, 256)


@pytest.fixture(scope="module")
def case():
    model = Tied().eval()
    exported = aot.export(model, X, external_weights=True)
    return model, exported, exported.compile()


@pytest.mark.parametrize("suffix", [".irpa", ".safetensors"])
def test_weights_are_loaded_and_swapped(case, tmp_path, suffix):
    model, exported, artifact = case
    assert len(artifact) < model.first.weight.nbytes / 2
    exported.save_weights(own := tmp_path / f"own{suffix}")
    aot.save_module_parameters(swapped := tmp_path / f"other{suffix}", other := Tied().eval())
    run = torchkiln.load(artifact, weights=own)
    assert_same(run(X), copy.deepcopy(model)(X))
    assert_same(run.state_dict(), {"calls": torch.tensor(6)})
    assert_same(pickle.loads(pickle.dumps(torchkiln.load(artifact, weights=swapped)))(X), other(X))
    assert run.profile(X).seconds > 0

    # A small file is read whole, so that writing over it does not reach a loaded module.
    offset = own.read_bytes().index(model.table.weight.detach().numpy().tobytes())
    with open(own, "rb+") as file:
        file.seek(offset)
        file.write(bytes(model.table.weight.nbytes))
    assert_same(run(X), copy.deepcopy(model)(X))


def test_other_writers_files_and_state_dicts_are_taken(case, tmp_path):
    other = Tied().eval()
    safetensors.torch.save_model(other, tmp_path / "theirs.safetensors")  # keeps one name of a tied weight
    torchkiln.repack_weights(tmp_path / "theirs.safetensors", tmp_path / "repacked.safetensors")
    sources = (tmp_path / "theirs.safetensors", tmp_path / "repacked.safetensors", other.state_dict())
    assert_same(*(dict(sorted(safetensors.torch.load_file(path).items())) for path in sources[:2]))
    runs = [torchkiln.load(case[2], weights=weights) for weights in sources]
    expected = other(X)
    other.first.weight.data.zero_()
    assert_same([run(X) for run in runs], [expected] * 3)


def test_weights_that_do_not_fit_are_refused(case, tmp_path):
    model, exported, artifact = case
    with pytest.raises(torchkiln.ArgumentError, match="weights are external"):
        torchkiln.load(artifact)
    weights = model.state_dict() | {"first.bias": torch.zeros(255), "norm.bias": torch.zeros(256).int()}
    del weights["second.bias"]
    with pytest.raises(torchkiln.ArtifactError) as raised:
        torchkiln.load(artifact, weights=weights)
    for problem in ("first.bias: expected float32[256], got float32[255]", "got int32[256]", "second.bias: missing"):
        assert problem in str(raised.value)
    for name in ("cut.irpa", "cut.safetensors"):
        exported.save_weights(path := tmp_path / name)
        whole = path.read_bytes()
        for length in (0, 6, 100, len(whole) // 2):
            path.write_bytes(whole[:length])
            with pytest.raises(torchkiln.ArtifactError, match="not a whole safetensors or .irpa file"):
                torchkiln.load(artifact, weights=path)
