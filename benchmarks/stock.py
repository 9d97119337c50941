"""Races torchkiln's saved linalg against iree-turbine's output, both through stock iree-compile and IREE's runtime.

Each is compiled at O2 and with data tiling, and its better time counts. What is built stays in the folder, so a run
that was stopped goes on where it was.
"""

from __future__ import annotations

import argparse
import functools
import statistics
import subprocess
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import iree.runtime as ireert
import numpy as np
import torch

from benchmarks import workloads
from benchmarks.race import TOLERANCE
from benchmarks.turns import median_milliseconds
from conformance.stock_tools import CPU, StockToolError, compiled, saved_mlir
from torchkiln.common.files import replacing

_FRONTENDS = ("torchkiln", "iree-turbine")
_LEVELS = {"O2": "--iree-opt-level=O2", "tiled": "--iree-opt-level=O3 --iree-opt-data-tiling"}
_PATIENCE = 900  # seconds for one compile


def _write(path: Path, data: bytes) -> None:
    with replacing(path) as scratch:
        Path(scratch).write_bytes(data)


def _mlir(frontend: str, workload: workloads.Workload, is_dynamic: bool) -> bytes:
    (x,), options = workload.inputs, {}
    if is_dynamic:
        x, shapes = torch.cat([x, x]), torch.export.ShapesCollection()  # a batch of 1 would be fixed
        shapes[x] = dict.fromkeys(workload.free_axes, torch.export.Dim.AUTO)
        options["dynamic_shapes"] = shapes.dynamic_shapes(workload.model, (x,))
    return saved_mlir(frontend, workload.model, (x,), "linalg", **options)


def build(folder: Path, name: str, is_dynamic: bool, frontend: str) -> None:
    """Leaves a file for each level, which is empty if the frontend or IREE has failed."""
    missing = [level for level in _LEVELS if not (folder / f"{frontend}.{level}").exists()]
    if not missing:
        return
    workload = workloads.build(name)
    folder.mkdir(parents=True, exist_ok=True)
    with torch.no_grad():
        np.savez(folder / "example.npz", x=workload.inputs[0], y=workload.model(*workload.inputs))
    mlir = None
    for level in missing:
        try:
            mlir = mlir or _mlir(frontend, workload, is_dynamic)
            binary = compiled(mlir, f"{CPU} {_LEVELS[level]}", _PATIENCE)
        except (StockToolError, subprocess.TimeoutExpired, RuntimeError, NotImplementedError) as error:
            print(f"{folder.name}, {frontend}, {level}: {str(error)[:200]}", flush=True)
            binary = b""
        _write(folder / f"{frontend}.{level}", binary)


def _calls(folder: Path) -> dict[str, Callable[[], Any]]:
    example, calls = np.load(folder / "example.npz"), dict[str, Callable[[], Any]]()
    x, y = example["x"], example["y"]
    for path in (folder / f"{frontend}.{level}" for frontend in _FRONTENDS for level in _LEVELS):
        if path.exists() and path.stat().st_size:
            calls[path.name] = functools.partial(ireert.load_vm_flatbuffer_file(str(path), driver="local-task").main, x)
            if not np.abs(calls[path.name]().to_host() - y).max() <= TOLERANCE * np.abs(y).max():
                raise SystemExit(f"{path} gives a wrong answer")
    return calls


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.stock", description=__doc__)
    add = parser.add_argument
    add(
        "--models",
        nargs="+",
        choices=workloads.WORKLOADS,
        default=["resnet18", "mobilenet_v2", "minilm", "bert", "distilgpt2"],
    )
    add("--frontends", nargs="+", choices=_FRONTENDS, default=_FRONTENDS)
    add("--folder", type=Path, default=Path("build/stock"))
    add("--rounds", type=int, default=3, help="of turns; with 0, it only builds")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    folders = {
        options.folder / f"{name}, {'dynamic' if is_dynamic else 'static'}": (name, is_dynamic)
        for name in options.models
        for is_dynamic in (False, True)
    }
    for folder, model in folders.items():
        for frontend in options.frontends:
            build(folder, *model, frontend)
    if not options.rounds:
        return
    columns, ratios = [f"{frontend}.{level}" for frontend in _FRONTENDS for level in _LEVELS], []
    print(f"| ms | {' | '.join(columns)} | Ratio |\n{'|---' * (len(columns) + 2)}|")
    for folder in folders:
        times = median_milliseconds(_calls(folder), options.rounds)
        ours, theirs = ([ms for key, ms in times.items() if key.startswith(frontend)] for frontend in _FRONTENDS)
        ratios += [min(ours) / min(theirs)] if ours and theirs else []
        cells = [f"{times[column]:.1f}" if column in times else "fails" for column in columns]
        print(f"| {folder.name} | {' | '.join(cells)} | {f'{ratios[-1]:.2f}' if ours and theirs else ''} |", flush=True)
    if ratios:
        print(f"\nGeometric mean of the ratios: {statistics.geometric_mean(ratios):.2f}")


if __name__ == "__main__":
    main()
