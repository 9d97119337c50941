"""Compiling for other CPUs, and for several at once."""

import dataclasses
import io
import pickle
import re
import shutil
import subprocess

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import torchkiln
from tests.support import assert_same
from torchkiln import aot
from torchkiln.runtime_bridge import cpu
from torchkiln.runtime_bridge.compiling import targets

pytestmark = pytest.mark.skipif(
    cpu.host_architecture() != "x86_64" or "avx2" in cpu.absent_features(), reason="runs AVX2 code"
)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.layer = nn.Embedding(1000, 512), nn.Linear(512, 1000)
        self.register_buffer("total", torch.randn(3, 1000))

    def forward(self, ids):
        return self.total.add_(self.layer(self.table(ids))) * 2


IDS = torch.tensor([1, 999, 40])
FLEET = ["x86-64-v3", "aarch64", "x86-64-v4"]


@pytest.fixture(scope="module")
def case():
    model, x = nn.Sequential(nn.Linear(8, 48), nn.ReLU()).eval(), torch.randn(3, 8)
    return aot.export(model, x), x, model(x)


@pytest.fixture(scope="module")
def fleet():
    model = Model().eval().requires_grad_(False)
    return aot.export(model, IDS).compile(target=FLEET), model, model(IDS)


def _lacking(monkeypatch, *features):
    """Stands for a CPU that has less than this one."""
    absent = cpu.absent_features().union(features)
    for module in (cpu, targets):
        monkeypatch.setattr(module, "absent_features", lambda: absent)


def test_x86_levels_run_here_or_are_refused(case, monkeypatch):
    exported, x, expected = case
    assert_same(torchkiln.load(artifact := exported.compile(target="x86-64-v2"))(x), expected)
    _lacking(monkeypatch, "sse4.2")
    with pytest.raises(torchkiln.ArtifactError, match="this CPU lacks sse4.2.*Compile the model again"):
        torchkiln.load(artifact)


@pytest.mark.parametrize(("target", "machine"), [("aarch64-linux-gnu:neoverse-n1", 183), ("riscv64", 243)])
def test_other_architectures_compile_and_are_refused_here(case, target, machine):
    artifact = case[0].compile(target=target)
    content = bytes(artifact.map_memory())
    assert content[content.index(b"\x7fELF") + 18] == machine
    with pytest.raises(torchkiln.ArtifactError, match=f"compiled for {target[:7]}, and this machine is x86_64"):
        torchkiln.load(artifact)


@pytest.mark.parametrize(
    "target", ["pentium", "x86-64-v5", "aarch64:nonesuch", "", 3, "x86_64:x86-64:+nonesuch", [], ["aarch64", None]]
)
def test_unknown_targets_are_refused(case, target):
    with pytest.raises(torchkiln.ArgumentError, match='"host", "x86-64-v2"'):
        case[0].compile(target=target)


def test_a_feature_that_is_turned_off_takes_along_those_that_need_it(case, tmp_path):
    exported, x, expected = case
    artifact = exported.compile(target="x86_64:skylake-avx512:-avx512f")
    assert not [name for name in artifact.metadata.target.features if "512" in name]
    assert_same(torchkiln.load(artifact)(x), expected)
    if shutil.which("objdump"):
        content = bytes(artifact.map_memory())
        (tmp_path / "code").write_bytes(content[content.index(b"\x7fELF") :])
        code = subprocess.run(["objdump", "-d", tmp_path / "code"], capture_output=True, text=True, check=True).stdout
        assert "%ymm" in code and not re.search(r":\t62 .*\tv", code)  # the prefix of AVX-512's instructions


def test_the_host_target_leaves_out_what_is_masked(monkeypatch):
    _lacking(monkeypatch, "avx2")
    target = targets.resolve_target("host")
    assert "avx" in target.features and not re.search("avx2|avx512[fbv][^p]", " ".join(target.features))
    assert "-avx2" in targets.target_flags(target)[-1].split(",")


def test_features_that_cannot_be_checked_are_never_used(case, monkeypatch):
    with pytest.raises(torchkiln.ArgumentError, match="cannot check a CPU for egpr"):
        case[0].compile(target="x86_64:x86-64-v3:+egpr")
    target = targets.resolve_target("x86_64:sierraforest")
    assert "avxvnni" in target.features and "avxifma" not in target.features
    assert "-avxifma" in targets.target_flags(target)[-1].split(",")
    earlier = dataclasses.replace(targets.resolve_target("x86-64-v3"), features=("avx2", "avxifma"))
    assert "avxifma, which load cannot check" in cpu.obstacle(earlier)


def test_several_targets_share_their_weights(fleet):
    artifact, model, _ = fleet
    assert [target.name for target in artifact.targets] == FLEET
    assert len(artifact) <= 1.15 * sum(tensor.nbytes for tensor in model.state_dict().values())


def test_load_picks_the_best_target_that_runs(fleet, tmp_path, monkeypatch):
    artifact, _, expected = fleet
    artifact.save(path := tmp_path / "fleet.vmfb")
    run = torchkiln.load(path, verify=True)
    assert run.artifact.metadata.target.name == FLEET[0 if "avx512f" in cpu.absent_features() else 2]
    saved = pickle.dumps(run)
    assert_same(run(IDS), expected)
    assert run.profile(IDS).seconds > 0
    _lacking(monkeypatch, "avx512f")
    run = pickle.loads(saved)
    assert run.artifact.metadata.target.name == FLEET[0]
    assert_same(run(IDS), expected)
    _lacking(monkeypatch, "avx2")
    with pytest.raises(torchkiln.ArtifactError, match="x86-64-v3.*lacks avx2.*aarch64.*x86-64-v4"):
        torchkiln.load(path)
    with pytest.raises(torchkiln.ArtifactError, match="cut short"):
        torchkiln.load(path.read_bytes()[:-64])


def test_one_target_is_extracted_for_stock_iree(fleet, tmp_path):
    artifact, _, expected = fleet
    artifact.extract("x86-64-v3").save(path := tmp_path / "one.vmfb")
    assert_same(torchkiln.load(path, verify=True)(IDS), expected)
    arguments = ["--module=one.vmfb", "--function=main", "--input=3xi64=1,999,40", "--output=@y.npy"]
    subprocess.run([cpu.runtime_tool("iree-run-module"), *arguments], cwd=tmp_path, check=True, capture_output=True)
    assert_same(torch.from_numpy(np.load(tmp_path / "y.npy")), expected)
    with pytest.raises(torchkiln.ArgumentError, match="no target 'riscv64'; it has 'x86-64-v3'"):
        artifact.extract("riscv64")


def test_an_artifact_names_the_users_line_but_no_folder_of_this_machine(fleet):
    artifact = fleet[0]
    assert not re.findall(rb'[ "]/[\w./-]+\.py', bytes(artifact.map_memory()))
    with pytest.raises(IndexError, match=r"at tests/runtime_bridge/test_targets.py:\d+"):
        torchkiln.load(artifact)(IDS + 1)


def test_each_targets_kernels_are_the_same_in_any_order_of_targets():
    """Without a dot product of bytes, Arm does not round activations, whatever was done for an earlier target."""
    config = transformers.LlamaConfig(
        vocab_size=64, hidden_size=64, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2
    )
    model = torchkiln.quantize(transformers.LlamaForCausalLM(config).eval(), mode="weight_int8")

    def kernels(*names):
        exported = aot.export_generator(model, max_length=8, verify=False)
        for name in names:
            exported.save_mlir(text := io.BytesIO(), "tuned", target=name)
        return re.findall(rb"stream\.executable\.export public @(\w+)", text.getvalue())

    assert kernels("x86-64-v3", "aarch64") == kernels("aarch64") != []
