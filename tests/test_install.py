"""The package as users get it: a wheel, and the runtime alone from a git URL."""

import shutil
import subprocess
import sys
import tomllib
import venv
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.support import assert_same
from torchkiln import aot

ROOT = Path(__file__).parent.parent


def _run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A repository of the package as it is now, committed or not."""
    folder = tmp_path_factory.mktemp("checkout")
    shutil.copytree(ROOT / "torchkiln", folder / "torchkiln", ignore=shutil.ignore_patterns("__pycache__"))
    (folder / "runtime").mkdir()
    shutil.copy(ROOT / "runtime/pyproject.toml", folder / "runtime")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    for arguments in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=test", "commit", "-m", "."]):
        _run("git", *arguments, cwd=folder)
    return folder


@pytest.mark.parametrize("project", [".", "runtime"])
def test_the_wheel_holds_the_whole_package(checkout, tmp_path, project):
    _run(sys.executable, "-m", "pip", "wheel", "--no-deps", checkout / project, cwd=tmp_path)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        packed = {name for name in wheel.namelist() if name.startswith("torchkiln/")}
    assert packed == set(_run("git", "ls-files", "torchkiln", cwd=checkout).split())


def test_an_installation_without_torch_or_the_compiler(checkout, tmp_path):
    model, x = torch.nn.Linear(4, 3).eval(), torch.randn(2, 4)
    aot.export(model, x).compile(tmp_path / "model.vmfb")
    np.save(tmp_path / "x.npy", x)
    venv.create(tmp_path / "env")
    python, command = tmp_path / "env/bin/python", tmp_path / "env/bin/torchkiln"
    pip = [sys.executable, "-m", "pip", "--python", python]
    (tmp_path / "requirements.txt").write_text(
        f"torchkiln-runtime @ git+file://localhost{checkout}#subdirectory=runtime"
    )
    _run(*pip, "install", "--no-compile", "-r", "requirements.txt", cwd=tmp_path)
    _run(*pip, "check", cwd=tmp_path)
    script = "import numpy, torchkiln; numpy.save('y.npy', torchkiln.load('model.vmfb')(numpy.load('x.npy')))"
    _run(python, "-I", "-c", script, cwd=tmp_path)
    _run(command, "run", "model.vmfb", "x.npy", "-o", "z.npy", cwd=tmp_path)
    assert_same([torch.from_numpy(np.load(tmp_path / name)) for name in ("y.npy", "z.npy")], [model(x)] * 2)
    assert "peak not measured" in _run(command, "profile", "model.vmfb", cwd=tmp_path)
    refused = subprocess.run([command, "check", "x.npy"], cwd=tmp_path, capture_output=True, text=True)
    assert refused.returncode == 1 and "torch is missing" in refused.stderr
    for line in ("from torchkiln import aot", "import torchkiln.aot", "from torchkiln import quantize"):
        refused = subprocess.run([python, "-I", "-c", line], capture_output=True, text=True)
        assert "Install the whole torchkiln package" in refused.stderr


def test_both_projects_ask_for_the_same_versions():
    whole, runtime = (tomllib.loads((ROOT / folder / "pyproject.toml").read_text()) for folder in (".", "runtime"))
    assert set(runtime["project"]["dependencies"]) < set(whole["project"]["dependencies"])
