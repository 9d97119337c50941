"""From a loaded model to its first answer, each engine in a fresh process with empty caches."""

from __future__ import annotations

import importlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import memory, report, workloads
from benchmarks.workloads import Workload
from torchkiln.common.progress import step

# No choice was made on the last two.
_MODELS = ["mobilenet_v2", "swin_t", "bert", "smollm2_135m", "regnet_y_800mf", "deit_small_3"]
_PEERS = ["openvino", "onnxruntime"]
_AGAIN = "torchkiln, second process"

# Each gives a function for the model's result, which keeps the engine in memory.
Ready = Callable[[], Any]


def _openvino(workload: Workload, threads: int, folder: Path) -> Ready:
    import openvino

    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
    converted = openvino.convert_model(workload.model, example_input=workload.inputs)
    compiled = openvino.compile_model(converted, "CPU", settings)
    return lambda: compiled([tensor.numpy() for tensor in workload.inputs])[0]


def _onnxruntime(workload: Workload, threads: int, folder: Path) -> Ready:
    import onnxruntime
    import torch

    torch.onnx.export(workload.model, workload.inputs, folder / "model.onnx", verbose=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(folder / "model.onnx", options)
    feed = {entry.name: tensor.numpy() for entry, tensor in zip(session.get_inputs(), workload.inputs)}
    return lambda: session.run(None, feed)[0]


def _torchkiln(workload: Workload, threads: int, folder: Path) -> Ready:
    import torchkiln

    optimized = torchkiln.optimize(workload.model, threads=threads)
    return lambda: optimized(*workload.inputs)


_ENGINES = {"openvino": _openvino, "onnxruntime": _onnxruntime, "torchkiln": _torchkiln}
_IMPORTS = {"openvino": "openvino", "onnxruntime": "onnxruntime", "torchkiln": "torchkiln.api.optimize"}


def _answer(model: str, engine: str, threads: int, folder: Path) -> tuple[float, int]:
    """Seconds, and resident bytes afterwards."""
    import torch

    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    workload = workloads.build(model)
    importlib.import_module(_IMPORTS[engine])
    start = time.perf_counter()
    ready = _ENGINES[engine](workload, threads, folder)
    result = ready()
    figures = time.perf_counter() - start, memory.resident_bytes()
    expected = workload.model(*workload.inputs).numpy()
    np.testing.assert_allclose(np.asarray(result), expected, atol=1e-3 * np.abs(expected).max())
    return figures


def _turn(model: str, threads: int) -> dict[str, list[float]]:
    figures = {}
    with tempfile.TemporaryDirectory() as folder:
        for label in (*_ENGINES, _AGAIN):
            command = [sys.executable, "-m", __name__, model, label.partition(",")[0], str(threads), folder]
            with step(f"{model}: {label}"):
                output = subprocess.check_output(command, env={**os.environ, "TORCHKILN_CACHE_DIR": f"{folder}/cache"})
            figures[label] = json.loads(output.splitlines()[-1])
    return figures


def measure(threads: int, rounds: int, names: Sequence[str]) -> str:
    rows, ratios, count = [], [], max(rounds // 3, 1)
    for model in names or _MODELS:
        turns = [_turn(model, threads) for _ in range(count)]
        medians = {label: np.median([turn[label] for turn in turns], axis=0) for label in turns[0]}
        best = np.min([medians[peer] for peer in _PEERS], axis=0)
        ratios.append([*medians["torchkiln"] / best, medians[_AGAIN][0] / best[0]])
        rows.append([model, *(f"{seconds:.1f} ({size / 1e6:.0f})" for seconds, size in medians.values())])
    cold, resident, again = map(statistics.geometric_mean, zip(*ratios))
    return (
        f"{report.table(['Seconds (resident MB after)', *_ENGINES, _AGAIN], rows)}\n\n"
        f"In geometric mean, we take **{cold:.2f}** of the faster peer's time, {again:.2f} in a second process, and "
        f"{resident:.2f} of the smaller peer's memory. Turns of each engine: {count}. "
        f"{report.machine(threads, ['torch', *_PEERS])}"
    )


if __name__ == "__main__":
    print(json.dumps(_answer(sys.argv[1], sys.argv[2], int(sys.argv[3]), Path(sys.argv[4]))))
