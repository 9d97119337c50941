"""Runs the Arm kernels under qemu-user, with IREE's own aarch64 runtime, and compares them with eager.

python -m conformance.neon [case ...]
"""

from __future__ import annotations

import functools
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from conformance.kernel_cases import CASES
from torchkiln import aot

FOLDER = Path("build/neon")
LIBRARIES = Path("/usr/aarch64-linux-gnu")
PACKAGES = "qemu-user libc6-arm64-cross libstdc++6-arm64-cross"


@functools.cache
def _runner() -> Path:
    """iree-run-module for aarch64, from the wheel of the installed version."""
    runner = FOLDER / "iree/_runtime_libs/iree-run-module"
    if not runner.exists():
        wanted = f"iree-base-runtime=={version('iree-base-runtime')}"
        platform = ["--platform=manylinux_2_28_aarch64", "--only-binary=:all:", "--no-deps"]
        subprocess.run([sys.executable, "-m", "pip", "download", "-q", *platform, "-d", FOLDER, wanted], check=True)
        with zipfile.ZipFile(next(FOLDER.glob("*.whl"))) as wheel:
            wheel.extractall(FOLDER)
        runner.chmod(0o755)
    return runner


def run_on_arm(
    model: Any, args: Sequence[Any], results: int, target: str = "aarch64", export: Any = aot.export, **options: Any
) -> list[torch.Tensor]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        export(model, args=tuple(args)).compile(folder / "model.vmfb", target=target, **options)
        command = ["qemu-aarch64", "-L", str(LIBRARIES), str(_runner()), "--device=local-sync", "--function=main"]
        command.append(f"--module={folder / 'model.vmfb'}")
        for number, tensor in enumerate(tree_leaves(args)):
            np.save(folder / f"in{number}.npy", tensor.numpy())
            command.append(f"--input=@{folder}/in{number}.npy")
        outputs = [folder / f"out{number}.npy" for number in range(results)]
        subprocess.run([*command, *(f"--output=@{path}" for path in outputs)], check=True, stdout=subprocess.DEVNULL)
        return [torch.from_numpy(np.load(path)) for path in outputs]


def main() -> None:
    if not shutil.which("qemu-aarch64") or not LIBRARIES.exists():
        sys.exit(f"This needs Debian's packages: apt-get install {PACKAGES}")
    for name in sys.argv[1:] or CASES:
        torch.manual_seed(0)
        model, args = CASES[name]()
        with torch.no_grad():
            expected = tree_leaves(model(*args))
        torch.testing.assert_close(
            run_on_arm(model, args, len(expected)), expected, rtol=1e-4, atol=1e-4, equal_nan=True
        )
        print(f"{name}: matches eager", flush=True)


if __name__ == "__main__":
    main()
