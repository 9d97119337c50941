"""The command line, from a .pt2 file to results on disk."""

import json
import shlex
import subprocess

import numpy as np
import pytest
import safetensors.numpy
import torch
from click.testing import CliRunner
from torch import nn

from tests.support import assert_same
from torchkiln.cli.commands import commands
from torchkiln.cli.data_files import read_inputs
from torchkiln.common.signature import Method, TensorSpec
from torchkiln.errors import ArgumentError
from torchkiln.runtime_bridge.compiling.targets import DEVICE_FLAGS, IREE_COMPILE


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 3)

    def forward(self, x, shift):
        y = self.linear(x) + shift
        return {"scores": y, "best": y.argmax(1)}


@torch.library.custom_op("torchkiln_tests::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return x + 1


opaque.register_fake(torch.empty_like)


class Unsupported(nn.Module):
    def forward(self, x):
        return opaque(x)


def torchkiln(line, status=0, stdin=None):
    result = CliRunner().invoke(commands, shlex.split(line), stdin, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("cli"), Model().eval()
    x, shift = torch.randn(5, 4), torch.randn(3)
    shapes = ({0: torch.export.Dim("batch", max=64)}, None)
    torch.export.save(torch.export.export(model, (x, shift), dynamic_shapes=shapes), folder / "model.pt2")
    torch.export.save(torch.export.export(Unsupported().eval(), (x,)), folder / "unsupported.pt2")
    np.save(folder / "x.npy", x)
    np.save(folder / "shift.npy", shift)
    np.savez(folder / "named.npz", shift=shift, x=x)
    safetensors.numpy.save_file({"x": x.numpy(), "shift": shift.numpy()}, folder / "named.safetensors")
    for name in ("junk.pt2", "junk.vmfb", "junk.npy", "junk.mlir"):
        (folder / name).write_text("junk")
    torch.save(model.state_dict(), folder / "weights.pt")
    torch.save(nn.ReLU(), folder / "pickled.pt2")
    packed = bytearray((folder / "named.npz").read_bytes())
    packed[packed.index(b"descr")] = ord("(")
    (folder / "damaged.npz").write_bytes(packed)
    torchkiln(f"compile {folder}/model.pt2")
    return folder, model(x, shift)


@pytest.fixture
def expected(workspace, monkeypatch):
    monkeypatch.chdir(workspace[0])
    return workspace[1]


@pytest.mark.parametrize("inputs", ["x.npy shift.npy", "-i named.npz", "named.safetensors"])
@pytest.mark.parametrize(("output", "read"), [("out.npz", np.load), ("out.safetensors", safetensors.numpy.load_file)])
def test_run(expected, inputs, output, read):
    torchkiln(f"run model.vmfb {inputs} -o {output}")
    results = read(output)
    assert_same({key: torch.from_numpy(results[f"result[{key!r}]"]) for key in expected}, expected)


def test_external_weights(expected):
    report = json.loads(torchkiln("compile model.pt2 -o bare.vmfb --external-weights w.irpa --json").stdout)
    assert report["external_weights"] == ["linear.weight", "linear.bias"]
    torchkiln("run bare.vmfb named.npz --weights w.irpa -o out.npz")
    assert_same(torch.from_numpy(np.load("out.npz")["result['scores']"]), expected["scores"])
    assert "linear.weight: float32[3, 4]" in torchkiln("inspect w.irpa --verify").stdout


def test_several_targets_are_kept_verified_and_extracted(expected):
    report = json.loads(torchkiln("compile model.pt2 -o all.vmfb --target host --target aarch64 --json").stdout)
    assert sorted(report["targets"]) == ["aarch64", "host"] and report["obstacle"] is None
    assert "no damage" in torchkiln("inspect all.vmfb --verify").stdout
    torchkiln("extract all.vmfb --target aarch64 -o arm.vmfb")
    assert json.loads(torchkiln("inspect arm.vmfb --json").stdout)["target"]["architecture"] == "aarch64"


def test_arrays_go_to_the_keys_of_a_dict(tmp_path):
    specs = [TensorSpec(name, "int64", ()) for name in ("input['input_ids']", "input['mask']", "other.mask")]
    method = Method("main", {}, 0, tuple(specs), {}, ())
    np.savez(tmp_path / "good.npz", **{"other.mask": 3, "input['mask']": 2, "input_ids": 1})
    assert read_inputs(method, [tmp_path / "good.npz"]) == [1, 2, 3]
    np.savez(tmp_path / "ambiguous.npz", **{"other.mask": 3, "mask": 2, "input_ids": 1})
    with pytest.raises(ArgumentError, match="takes 3 inputs"):
        read_inputs(method, [tmp_path / "ambiguous.npz"])


def test_reports(expected):
    text = torchkiln("inspect model.vmfb").stdout
    assert "x: float32[" in text and "result['best']: int64[" in text and "<= 64" in text and "iree 3.14" in text
    (method,) = json.loads(torchkiln("inspect model.vmfb --json").stdout)["methods"]
    symbol = method["inputs"][0]["shape"][0]
    assert "float32[33, 4]" in torchkiln(f"bench model.vmfb --size {symbol}=33 --seconds 0").stdout
    assert json.loads(torchkiln("bench model.vmfb named.npz --seconds 0 --threads 1 --json").stdout)["threads"] == 1
    profile = json.loads(torchkiln("profile model.vmfb --trace trace.json --json").stdout)
    assert any("test_cli.py:" in kernel["source"] for kernel in profile["kernels"])
    with open("trace.json") as trace:
        assert len(json.load(trace)["traceEvents"]) == len(profile["kernels"])


def test_check(expected):
    assert json.loads(torchkiln("check model.pt2 --json").stdout) == {"supported": True, "refusals": []}
    (refusal,) = json.loads(torchkiln("check unsupported.pt2 --json", status=1).stdout)["refusals"]
    assert "opaque" in refusal["op"] and refusal["source"].startswith(__file__)


def test_lower_pipes_into_iree_compile(expected):
    mlir = torchkiln("lower model.pt2 -o -").stdout_bytes
    command = [IREE_COMPILE, "-", *DEVICE_FLAGS, "--iree-llvmcpu-target-cpu=host"]
    assert b"IREE" in subprocess.run(command, input=mlir, capture_output=True, check=True).stdout
    assert "torch.aten.linear" in torchkiln("lower model.pt2 - --stage torch").stdout


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("compile junk.pt2", "not a whole .pt2 archive"),
        ("compile weights.pt", "is a state dict"),
        ("compile pickled.pt2", "is a pickled PyTorch model"),
        ("compile model.pt2 --quantize dynamic", "--quantize is for a model's name or folder"),
        ("compile .", "no folder with a config.json"),
        ("generate model.vmfb hello", "is not a generator"),
        ("extract model.vmfb --target aarch64 -o arm.vmfb", "has no target 'aarch64'"),
        ("run model.vmfb damaged.npz", "not a whole NumPy file"),
        ("lower junk.mlir", "not MLIR"),
        ("compile model.pt2 -o model.pt2", "would replace"),
        ("compile model.pt2 -o nowhere/model.vmfb", "no folder 'nowhere'"),
        ("compile model.pt2 -o new.vmfb --target z80", "unknown target 'z80'"),
        ("compile unsupported.pt2", "opaque"),
        ("inspect junk.vmfb", "not a torchkiln artifact"),
        ("run model.vmfb x.npy", "takes 2 inputs (x: float32["),
        ("run model.vmfb x.npy x.npy", "shift: expected float32[3], got float32[5, 4]"),
        ("run model.vmfb x.npy junk.npy", "not a whole NumPy file"),
        ("run model.vmfb named.npz -o out.npy", "an .npy file holds one"),
        ("run model.vmfb named.npz --method other", "no method 'other'"),
        ("bench model.vmfb --size nope=3", "has no size 'nope'"),
    ],
)
def test_errors_are_short(expected, line, message):
    result = torchkiln(line, status=1)
    assert message in result.stderr and len(result.stderr.splitlines()) <= 8 and not result.stdout
