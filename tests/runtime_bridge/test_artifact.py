"""The artifact as a file: saving, loading, refusing, other targets, the cache, and a compiler that fails."""

import dataclasses
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import torchkiln
from tests.support import assert_same
from torchkiln import aot
from torchkiln.common.files import replacing
from torchkiln.runtime_bridge.compiling import driver, processes
from torchkiln.runtime_bridge.metadata import Metadata


@pytest.fixture(scope="module")
def case():
    model, x = nn.Sequential(nn.Linear(8, 24), nn.ReLU()).eval(), torch.randn(3, 8)
    exported = aot.export(model, x)
    return exported, exported.compile(), x, model(x)


def test_a_saved_artifact_loads_read_only_and_outlives_its_file(case, tmp_path):
    _, artifact, x, expected = case
    artifact.save(path := tmp_path / "model.vmfb")
    path.chmod(0o444)
    run = torchkiln.load(path)
    artifact.save(path)
    assert path.stat().st_mode & 0o777 == 0o444
    assert_same(torchkiln.load(path.read_bytes())(x), expected)
    path.unlink()
    assert_same(run(x), expected)
    assert not list(tmp_path.iterdir())


def test_a_failed_write_keeps_the_old_file(tmp_path):
    (path := tmp_path / "kept").write_text("old")
    with pytest.raises(KeyboardInterrupt), replacing(path) as scratch:
        scratch.write_text("half")
        raise KeyboardInterrupt
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_cut_damaged_and_foreign_files_are_refused(case, tmp_path):
    whole = bytes(case[1].map_memory())
    contents = {
        whole[:-1]: "cut short",
        b"": "empty",
        b"hello" * 99: "not a torchkiln artifact",
        whole + b"!": "damaged",
    }
    contents |= {whole[:length]: "cut short|beginning|damaged" for length in range(1, len(whole), 211)}
    for at in range(0, len(whole), 173):
        contents[whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :]] = "damaged|cut short|not a torchkiln"
    for content, cause in contents.items():
        (tmp_path / "bad.vmfb").write_bytes(content)
        with pytest.raises(torchkiln.ArtifactError, match=f"bad.vmfb.*({cause})"):
            torchkiln.load(tmp_path / "bad.vmfb")
    with pytest.raises(torchkiln.ArgumentError, match=r"compile\(\) first"):
        torchkiln.load(case[0])


def test_other_versions_are_refused(case, monkeypatch):
    artifact = case[1]
    with pytest.raises(torchkiln.ArtifactError, match="format version 99.*Upgrade"):
        Metadata.from_json(artifact.metadata.to_json().replace('"format":3', '"format":99'))
    monkeypatch.setattr(artifact, "metadata", dataclasses.replace(artifact.metadata, iree_version="3.2.0"))
    with pytest.raises(torchkiln.ArtifactError, match=r"IREE 3\.2.*pip install 'iree-base-runtime==3\.2\.\*'"):
        torchkiln.load(artifact)


def test_a_compiler_crash_leaves_a_reproducer(case, tmp_path, monkeypatch):
    (crash := tmp_path / "crash.py").write_text("import os; os.abort()")
    monkeypatch.setattr(processes, "_WORKER", crash)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with pytest.raises(torchkiln.CompileError, match=r"crashed \(Aborted") as raised:
        case[0].compile(cache=False)
    folder = Path(re.search(r"saved in (\S+)", str(raised.value))[1])
    worker = str(Path(driver.__file__).with_name("worker.py"))
    crash.write_text(f"import runpy; runpy.run_path({worker!r}, run_name='__main__')")
    subprocess.run(["sh", folder / "compile.sh"], check=True)
    assert (folder / "output.vmfb").stat().st_size > 1000


def test_loading_imports_nothing_slow(case, tmp_path):
    _, artifact, x, expected = case
    artifact.save(tmp_path / "model.vmfb")
    np.save(tmp_path / "x.npy", x)
    script = (
        "import atexit, sys; from torchkiln.__main__ import main; "
        "atexit.register(lambda: print(*{'torch', 'iree.compiler', 'sympy', 'ml_dtypes'} & sys.modules.keys())); main()"
    )
    command = [sys.executable, "-c", script, "run", "model.vmfb", "x.npy", "-o", "y.npy"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr, done.stdout.splitlines()[-1]) == (0, "", "")
    assert_same(torch.from_numpy(np.load(tmp_path / "y.npy")), expected)


@pytest.fixture
def compiles(tmp_path, monkeypatch):
    """Turns the cache on, and counts the compiler's runs."""
    monkeypatch.setenv("TORCHKILN_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TORCHKILN_CACHE_MB", "16")
    runs, real = [], driver.compile_module
    monkeypatch.setattr(driver, "compile_module", lambda *args: runs.append(1) or real(*args))
    return runs


def test_the_cache_hits_only_the_same_compile_and_survives_damage(compiles, tmp_path):
    model, x = nn.Linear(4, 4).eval(), torch.randn(2, 4)

    def check(expected_compiles, **options):
        assert_same(torchkiln.load(aot.export(model, x).compile(**options))(x), model(x))
        assert len(compiles) == expected_compiles

    check(1)
    check(1)
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(entry.read_bytes()[:-9] + b"corrupted")
    check(2)
    check(2)
    model.weight.data[3, 3] += 1
    check(3)
    check(4, tuned=False)


def test_the_cache_is_bounded_and_optional(compiles, case, tmp_path, monkeypatch):
    (unrelated := tmp_path / "mine.vmfb").write_bytes(b"x" * 2**20)
    (old := tmp_path / f"{'a' * 40}-00000000.vmfb").write_bytes(b"x" * 2**20)
    os.utime(old, (1, 1))
    monkeypatch.setenv("TORCHKILN_CACHE_MB", "1")
    case[0].compile()
    assert unrelated.exists() and not old.exists() and len(list(tmp_path.iterdir())) == 2
    monkeypatch.setenv("TORCHKILN_CACHE_DIR", str(unrelated / "not-a-folder"))
    assert_same(torchkiln.load(case[0].compile())(case[2]), case[3])


@torch.library.custom_op("cachetest::shift", mutates_args=())
def _shift(x: torch.Tensor) -> torch.Tensor:
    return x + 1


_shift.register_fake(torch.empty_like)


def test_the_cache_is_passed_by_for_a_users_rule_and_for_flags_that_write(compiles, case, tmp_path):
    x = case[2]
    for amount in (1, 2):
        aot.register_pattern(_shift)(lambda element, amount=amount: element + amount)
        assert_same(torchkiln.load(aot.export(lambda x: _shift(x), x, verify=False).compile())(x), x + amount)
    exported = aot.export(torch.nn.Tanh().eval(), x)
    exported.compile(), exported.compile()
    assert len(compiles) == 3
    exported.session.set_flags(f"--iree-hal-dump-executable-binaries-to={tmp_path / 'dump'}")
    for _ in range(2):
        exported.compile()
        assert list((tmp_path / "dump").iterdir())
        shutil.rmtree(tmp_path / "dump")
