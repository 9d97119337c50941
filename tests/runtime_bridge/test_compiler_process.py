"""What the compiler process does beyond IREE's own pipeline."""

import copy

import pytest
import torch
from torch import nn

import torchkiln
from conformance.c_binding import Twins
from tests.support import assert_same
from torchkiln import aot
from torchkiln.common.timing import timings
from torchkiln.runtime_bridge.compiling import processes
from torchkiln.runtime_bridge.compiling.cache import Cache


def test_portable_kernels_keep_denormals():
    def model(x):
        return x > 0, x * 3

    x = torch.tensor([1e-40, 1, -1e-42] * 9)
    artifact = aot.export(model, x).compile(tuned=False)
    for threads in (1, 2):
        assert_same(torchkiln.load(artifact, threads=threads)(x), model(x), rtol=0, atol=0)


class Layers(nn.Module):
    """It has kernels enough to be compiled apart: with local memory, with dynamic sizes, and used several times."""

    def __init__(self, depth):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Conv2d(32, 32, 3, padding=1) for _ in range(depth)))

    def forward(self, x):
        return self.layers(x).sin().flatten(2).softmax(2)


def _compile(model, **options):
    """Checks the artifact against eager, and returns it with what its build has waited for."""
    x = torch.randn(2, 32, 12, 12)
    exported = aot.export(model.eval(), x, dynamic_shapes=({0: torch.export.Dim("batch")},))
    with timings() as timed:
        artifact = exported.compile(**options)
    for each in (x, torch.randn(5, 32, 12, 12)):
        assert_same(torchkiln.load(artifact, threads=2)(each), model(each))
    return exported, artifact, str(timed)


def test_machine_code_is_cached_across_weights_and_models(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHKILN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("TORCHKILN_CACHE_MB", "16")
    compiled, cached = "link\n", "link cached kernels"
    assert compiled in _compile(Layers(3))[2]
    entries = list((tmp_path / "cache" / "kernels").iterdir())
    exported, artifact, phases = _compile(Layers(5))
    assert cached in phases
    assert compiled in _compile(Layers(3), cache=False)[2]
    with Twins(exported, tmp_path / "net", artifact=artifact) as twins:
        assert twins.check("main", torch.randn(3, 32, 12, 12))
    assert sorted(entries) == sorted((tmp_path / "cache" / "kernels").iterdir())

    entries[0].write_bytes(entries[0].read_bytes()[:-1] + b"!")
    assert compiled in _compile(Layers(3))[2]
    monkeypatch.setenv("TORCHKILN_CACHE_MB", "0.001")
    assert Cache().evict_kernels() == 0 and not list((tmp_path / "cache" / "kernels").iterdir())


class Large(nn.Module):
    """Its large constants are packed, plain, narrow, and state; one of them is a view with gaps."""

    def __init__(self):
        super().__init__()
        self.linear, self.table = nn.Linear(200, 200), nn.Buffer(torch.randn(300, 400).bfloat16()[:, ::2])
        self.total, self.flags = nn.Buffer(torch.randn(200, 200)), nn.Buffer(torch.rand(400, 200) > 0.5)

    def forward(self, rows):
        self.total += self.linear(self.table[rows].float() * self.flags[rows])
        return self.total + 0


def test_large_weights_go_around_the_compiler(tmp_path, monkeypatch):
    model, rows = Large().eval(), torch.randint(300, [200])
    exported = aot.export(model, rows)
    with Twins(exported, tmp_path / "net") as twins:
        assert_same(torch.from_numpy(twins.check("main", rows)[0]), copy.deepcopy(model)(rows))
    (crash := tmp_path / "crash.py").write_text("import os; os.abort()")
    monkeypatch.setattr(processes, "_WORKER", crash)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with pytest.raises(torchkiln.CompileError):
        exported.compile()
    (given,) = tmp_path.glob("*reproducer*/input.mlirbc")
    assert given.stat().st_size < model.flags.nbytes
