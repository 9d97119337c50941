"""From a loaded model to a checked artifact, each in a fresh process with an empty cache."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
import transformers

from benchmarks import report, training, workloads
from torchkiln import aot
from torchkiln.common.progress import step

Export = Callable[[], aot.ExportOutput]


def _forward(name: str) -> Export:
    workload = workloads.build(name)
    return partial(aot.export, workload.model, *workload.inputs)


def _generator(name: str) -> Export:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return partial(aot.export_generator, model, max_length=2048)


def _training(name: str) -> Export:
    task = training.TASKS[name]()
    return partial(aot.export_training, task.model, kwargs=task.batch, optimizer=task.optimizer)


_BUILDS = {
    "bert": partial(_forward, "bert"),
    "smollm2-135m generator": partial(_generator, "HuggingFaceTB/SmolLM2-135M-Instruct"),
    "distilbert step": partial(_training, "distilbert"),
    "smollm2-lora step": partial(_training, "smollm2-lora"),
}


def _seconds(name: str, threads: int) -> tuple[float, float]:
    torch.manual_seed(0)
    torch.set_num_threads(threads)
    export = _BUILDS[name]()
    start = time.perf_counter()
    exported = export()
    middle = time.perf_counter()
    exported.compile()
    return middle - start, time.perf_counter() - middle


def _turn(name: str, threads: int) -> list[float]:
    with tempfile.TemporaryDirectory() as folder, step(f"{name}: building"):
        command = [sys.executable, "-m", __name__, name, str(threads)]
        output = subprocess.check_output(command, env={**os.environ, "TORCHKILN_CACHE_DIR": folder})
    return json.loads(output.splitlines()[-1])


def measure(threads: int, rounds: int, names: Sequence[str]) -> str:
    rows, count = [], max(rounds // 3, 1)
    for name in names or _BUILDS:
        medians = np.median([(*turn, sum(turn)) for turn in (_turn(name, threads) for _ in range(count))], axis=0)
        rows.append([name, *(f"{seconds:.1f}" for seconds in medians)])
    table = report.table(["Seconds", "export", "compile", "in all"], rows)
    return f"{table}\n\nTurns of each: {count}. {report.machine(threads)}"


if __name__ == "__main__":
    print(json.dumps(_seconds(sys.argv[1], int(sys.argv[2]))))
