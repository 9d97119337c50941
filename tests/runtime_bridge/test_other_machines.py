"""Machines unlike this one, simulated by what the system tells us."""

import os
import pwd
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

import torchkiln
from torchkiln import aot
from torchkiln.runtime_bridge import cpu, module
from torchkiln.runtime_bridge.compiling import targets
from torchkiln.runtime_bridge.files import contents


@pytest.fixture
def forgetful():
    cached = cpu.absent_features, cpu._threads_per_core
    [each.cache_clear() for each in cached]
    yield
    [each.cache_clear() for each in cached]


def test_without_proc_no_feature_is_taken_on_trust_and_the_usual_level_still_loads(monkeypatch, forgetful):
    on_linux, level = cpu.absent_features(), targets.resolve_target("x86-64-v3")
    runs_on_linux = not cpu.obstacle(level)
    monkeypatch.setattr(cpu, "_linux_flags", lambda: open("/no/proc/cpuinfo"))
    cpu.absent_features.cache_clear()
    assert on_linux <= cpu.absent_features()
    assert (not cpu.obstacle(level)) == runs_on_linux


def test_without_a_list_of_siblings_threads_are_still_not_counted_as_cores(monkeypatch, forgetful):
    monkeypatch.setattr(cpu, "_read", lambda path: "")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    monkeypatch.setattr(psutil, "cpu_count", lambda logical=True: 8 if logical else 4)
    assert cpu.default_threads() == 4


def test_the_default_thread_count_can_be_asked_for(monkeypatch):
    monkeypatch.setattr(cpu, "allowed_cores", lambda: tuple((index,) for index in range(384)))
    monkeypatch.setattr(cpu, "quota", lambda: float("inf"))
    assert cpu.default_threads() == 256
    module.check_threads(256)


def test_an_arm_core_that_llvm_cannot_name_keeps_its_features(monkeypatch, forgetful):
    for each in (cpu, targets):
        monkeypatch.setattr(each, "host_architecture", lambda: "aarch64")
    monkeypatch.setattr(cpu, "_linux_flags", lambda: {"asimd", "asimddp", "i8mm"})
    monkeypatch.setattr(targets, "_ask_compiler", lambda *_: ("generic", ("+neon",)))
    assert targets.resolve_target("host").features == ("dotprod", "i8mm", "neon")


def test_without_a_home_nothing_is_cached(monkeypatch, tmp_path):
    exported = aot.export(torch.nn.ReLU(), torch.ones(2))
    for name in ("HOME", "XDG_CACHE_HOME", "TORCHKILN_CACHE_DIR", "TORCHKILN_CACHE_MB"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    monkeypatch.chdir(tmp_path)
    exported.compile()
    assert os.listdir(tmp_path) == []


def test_on_windows_no_file_stays_mapped(monkeypatch, tmp_path):
    table, ids = torch.nn.Embedding(1 << 16, 40), torch.tensor([1, 40000])
    monkeypatch.setattr(contents, "_MAY_MAP", False)
    artifact = aot.export(table, ids).compile(tmp_path / "table.vmfb")
    run = torchkiln.load(tmp_path / "table.vmfb")
    mapped = Path("/proc/self/maps").read_text()
    assert not artifact.mapped_files and str(tmp_path) not in mapped
    torch.testing.assert_close(run(ids), table(ids))


def test_each_load_draws_other_numbers_unless_torch_is_seeded(tmp_path):
    x, path = torch.zeros(8), tmp_path / "noise.vmfb"
    aot.export(lambda x: torch.rand_like(x), x).compile(path)
    torch.manual_seed(1)
    first, second = (torchkiln.load(path)(x) for _ in range(2))
    torch.manual_seed(1)
    assert torch.equal(torchkiln.load(path)(x), first) and not torch.equal(first, second)
    script = f"import numpy, torchkiln; print(*torchkiln.load({str(path)!r})(numpy.zeros(8, 'f')))"
    draws = [subprocess.check_output([sys.executable, "-c", script], text=True).split() for _ in range(2)]
    assert not np.any(np.float32(draws[0]) == np.float32(draws[1]))
