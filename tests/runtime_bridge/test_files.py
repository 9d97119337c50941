"""Weights files and checkpoints: checksums, other tools' files, shards, a full disk, and files of the wrong kind."""

import contextlib
import errno
import json
import os
import pickle
import resource
import shutil
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import torchkiln
from tests.support import assert_same
from torchkiln import aot
from torchkiln.runtime_bridge.cpu import runtime_tool
from torchkiln.runtime_bridge.files.kinds import Kind, identify
from torchkiln.runtime_bridge.files.tensor_files import open_tensors, read_tensors, write_tensors

X = torch.linspace(-1, 1, 8)
SUFFIXES = ["irpa", "safetensors"]


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)
        self.second.weight = self.first.weight
        self.register_buffer("calls", torch.tensor([5, 6]))

    def forward(self, x):
        self.calls += 1
        return self.second(self.first(x))


@pytest.fixture(scope="module")
def case():
    model = Tied().eval()
    exported = aot.export(model, X, external_weights=True)
    return exported, exported.compile(), {name: value.clone() for name, value in model.state_dict().items()}, model


def _expected(weights):
    return torch.func.functional_call(Tied(), {k: v.clone() for k, v in weights.items()}, X, tie_weights=False).detach()


def _flipped(content, at):
    return content[:at] + bytes([content[at] ^ (1 << at % 8)]) + content[at + 1 :]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_checkpoint_with_a_flipped_bit_is_refused_or_unharmed(case, tmp_path, suffix):
    run, path = torchkiln.load(case[1], weights=case[2]), tmp_path / f"state.{suffix}"
    run.save_checkpoint(path)
    whole, saved, refused = path.read_bytes(), run.state_dict(), []
    for at in range(len(whole.rstrip(b"\0")) + 7):
        path.unlink()
        path.write_bytes(_flipped(whole, at))
        try:
            run.load_checkpoint(path)
        except torchkiln.TorchkilnError:
            refused.append(at)
        assert_same(run.state_dict(), saved)
    assert whole.index(saved["calls"].numpy().tobytes()) in refused


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_large_weights_are_verified(case, tmp_path, suffix):
    path = tmp_path / f"weights.{suffix}"
    write_tensors(path, {name: value.numpy() for name, value in case[2].items()} | {"more": np.ones(9 << 20, np.uint8)})
    assert_same(torchkiln.load(case[1], weights=path, verify=True)(X), _expected(case[2]))
    (damaged := tmp_path / f"damaged.{suffix}").write_bytes(_flipped(path.read_bytes(), 5 << 20))
    with pytest.raises(torchkiln.ArtifactError, match="damaged: 'more' does not match its checksum"):
        torchkiln.load(case[1], weights=damaged)
    assert_same(torchkiln.load(case[1], weights=damaged, verify=False)(X), _expected(case[2]))
    with pytest.raises(torchkiln.ArtifactError, match="damaged"):
        torchkiln.repack_weights(damaged, path)


def test_a_large_artifact_is_verified():
    table, ids = nn.Embedding(1 << 16, 40).eval(), torch.tensor([1, 40000])
    whole = bytes(aot.export(table, ids).compile().map_memory())
    assert_same(torchkiln.load(whole, verify=True)(ids), table(ids))
    with pytest.raises(torchkiln.ArtifactError, match="cannot verify.*damaged"):
        torchkiln.load(_flipped(whole, len(whole) // 2))


@pytest.mark.parametrize("rows", [64, 1 << 16], ids=["copied", "mapped"])
@pytest.mark.parametrize("external", [False, True], ids=["artifact", "weights"])
def test_a_file_that_is_copied_over_gives_the_old_answer_or_none(tmp_path, rows, external):
    old, new = (nn.Sequential(nn.Embedding(rows, 40), nn.Linear(40, 16)).requires_grad_(False) for _ in range(2))
    ids, path, other = torch.arange(8), tmp_path / "old.safetensors", tmp_path / "new.safetensors"
    for model, file in ((old, path), (new, other)):
        aot.save_module_parameters(file, model) if external else aot.export(model, ids).compile(file)
    bare = aot.export(old, ids, external_weights=True).compile() if external else None
    run = torchkiln.load(bare, weights=path) if external else torchkiln.load(path)
    pickled, times = pickle.dumps(run), path.stat()
    os.utime(path)
    assert_same(run(ids), old(ids))
    shutil.copy(other, path)
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    if rows == 64:
        assert_same(run(ids), old(ids))
    for use in (lambda: run(ids), lambda: pickle.dumps(run)) if rows > 64 else ():
        with pytest.raises(torchkiln.ArtifactError, match="old.safetensors' has been written to since it was loaded"):
            use()
    if external:
        with pytest.raises(torchkiln.ArtifactError, match="holds other weights than the module had"):
            pickle.loads(pickled)
    else:
        assert_same(pickle.loads(pickled)(ids), old(ids))


def test_the_next_save_removes_what_a_killed_one_left_but_not_what_a_running_one_has(case, tmp_path):
    script = (
        "import sys; from torchkiln.common.files import replacing\n"
        "with replacing(sys.argv[1]) as scratch: scratch.write_text('half'); print(flush=True); input()"
    )
    command = [sys.executable, "-c", script, tmp_path / "first.vmfb"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        case[1].save(tmp_path / "second.vmfb")
        assert sorted(path.suffix for path in tmp_path.iterdir()) == [".partial", ".vmfb"]
        writer.kill()
    case[1].save(tmp_path / "second.vmfb")
    assert os.listdir(tmp_path) == ["second.vmfb"]


def test_tied_names_must_agree(case, tmp_path):
    weights = case[2] | {"second.weight": case[2]["first.weight"] + 1}
    safetensors.torch.save_file(weights, path := tmp_path / "untied.safetensors")
    for source in (weights, path):
        with pytest.raises(torchkiln.ArtifactError, match="second.weight is tied to first.weight.*values differ"):
            torchkiln.load(case[1], weights=source)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_an_archive_without_types_is_repacked(case, tmp_path, suffix):
    safetensors.torch.save_file(case[2], tmp_path / "theirs.safetensors")
    command = [runtime_tool("iree-convert-parameters"), "--parameters=theirs.safetensors", "--output=converted.irpa"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    torchkiln.repack_weights(tmp_path / "converted.irpa", path := tmp_path / f"repacked.{suffix}")
    assert_same(torchkiln.load(case[1], weights=path, verify=True)(X), _expected(case[2]))


def test_unused_tensors_of_other_types_are_passed_over_and_kept(case, tmp_path):
    raw = torch.arange(32, dtype=torch.uint8)
    others = {"scales": raw.clone().view(torch.float8_e8m0fnu), "packed": raw.clone().view(torch.float4_e2m1fn_x2)}
    safetensors.torch.save_file(case[2] | others, path := tmp_path / "mixed.safetensors")
    assert_same(torchkiln.load(case[1], weights=path)(X), _expected(case[2]))
    torchkiln.repack_weights(path, tmp_path / "between.irpa")
    torchkiln.repack_weights(tmp_path / "between.irpa", path)
    again = safetensors.torch.load_file(path)
    assert all(again[k].dtype == v.dtype and again[k].view(torch.uint8).equal(raw) for k, v in others.items())
    safetensors.torch.save_file(case[2] | {"first.bias": others["packed"]}, path)
    with pytest.raises(torchkiln.ArtifactError, match=r"first.bias: expected float32\[8\], got F4\[64\]"):
        torchkiln.load(case[1], weights=path)


def test_sharded_weights(case, tmp_path):
    homes = {name: f"model-0000{at % 2 + 1}-of-00002.safetensors" for at, name in enumerate(case[2])}
    for shard in set(homes.values()):
        safetensors.torch.save_file({name: case[2][name] for name in homes if homes[name] == shard}, tmp_path / shard)
    (index := tmp_path / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": homes}))
    for source in (index, tmp_path):
        assert_same(pickle.loads(pickle.dumps(torchkiln.load(case[1], weights=source)))(X), _expected(case[2]))
    torchkiln.repack_weights(index, tmp_path / "joined.irpa")
    assert read_tensors(tmp_path / "joined.irpa").keys() == homes.keys()
    with pytest.raises(torchkiln.ArtifactError, match="one shard: give the folder"):
        torchkiln.load(case[1], weights=tmp_path / shard)
    with pytest.raises(torchkiln.ArtifactError, match="is an index of sharded weights, not a compiled model"):
        torchkiln.load(index)
    (tmp_path / shard).unlink()
    with pytest.raises(torchkiln.ArtifactError, match=f"{shard}', which is missing"):
        torchkiln.load(case[1], weights=index)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    ("kind", "write"),
    [
        (Kind.PICKLED_MODEL, torch.save),
        (Kind.PICKLED_MODEL, lambda model, path: torch.save(model, path, _use_new_zipfile_serialization=False)),
        (Kind.PICKLED_MODEL, lambda model, path: path.write_bytes(pickle.dumps(model))),
        (Kind.STATE_DICT, lambda model, path: torch.save(model.state_dict(), path)),
        (Kind.STATE_DICT, lambda m, path: torch.save(m.state_dict(), path, _use_new_zipfile_serialization=False)),
        (Kind.TORCHSCRIPT, lambda model, path: torch.jit.trace(model, X).save(path)),
        (Kind.EXPORTED_PROGRAM, lambda model, path: torch.export.save(torch.export.export(model, (X,)), path)),
        (Kind.ONNX, lambda _, path: path.write_bytes(b"\x08\x09\x12\x07pytorch\x1a\x062.13.0")),
        (Kind.LFS_POINTER, lambda _, path: path.write_text("version https://git-lfs.github.com/spec/v1\n")),
    ],
)
def test_a_file_of_another_kind_is_named(case, tmp_path, kind, write):
    write(nn.Linear(8, 8), path := tmp_path / "model.pt2")
    assert identify(path) is kind
    run = torchkiln.load(case[1], weights=case[2])
    for opening in (torchkiln.load, run.load_checkpoint, lambda path: torchkiln.load(case[1], weights=path)):
        with pytest.raises(torchkiln.ArtifactError, match=f"model.pt2' is {kind.value[0]}, not a"):
            opening(path)


def test_an_artifact_and_its_weights_the_wrong_way_round(case, tmp_path):
    case[0].save_weights(weights := tmp_path / "w.safetensors")
    case[1].save(artifact := tmp_path / "m.vmfb")
    with pytest.raises(torchkiln.ArtifactError, match="is a file of weights, not a compiled model"):
        torchkiln.load(weights)
    with pytest.raises(torchkiln.ArtifactError, match="is a compiled model, not a file of weights"):
        open_tensors(artifact)


@contextlib.contextmanager
def _files_limited_to(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_full_disk_is_reported_and_loses_nothing(case, tmp_path):
    exported, artifact, weights, _ = case
    run = torchkiln.load(artifact, weights=weights)
    writers = {"m.vmfb": artifact.save, "w.irpa": exported.save_weights, "c.safetensors": run.save_checkpoint}
    writers |= {"m.mlir": exported.save_mlir, "m.mlirbc": exported.save_mlir, "new.vmfb": exported.compile}
    for name, write in writers.items():
        (tmp_path / name).write_text("old")
        with pytest.raises(torchkiln.ResourceError, match=f"{name}|temporary folder"), _files_limited_to(100):
            write(tmp_path / name)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"] * len(writers)
    with pytest.raises(OSError, match="cannot write '/dev/full': No space") as raised:
        artifact.save("/dev/full")
    assert raised.value.errno == errno.ENOSPC
