"""C libraries beside the Python runtime, and their start and size beside ONNX Runtime's."""

from __future__ import annotations

import importlib.util
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn

import torchkiln
from benchmarks import race, report, workloads
from benchmarks.engines import Job
from benchmarks.turns import median_milliseconds
from conformance.c_binding import Library, assert_same_bits, run, sources
from torchkiln import aot
from torchkiln.common.progress import step

_STARTS = 9
# Its import is not timed. It also loads a model that it has optimized before, and the quicker way counts.
_ONNX_RUNTIME = """
import sys, time, numpy, onnxruntime
path, threads, optimized = sys.argv[1:]
x, options = numpy.zeros((1, 3, 224, 224), numpy.float32), onnxruntime.SessionOptions()
options.intra_op_num_threads, options.log_severity_level = int(threads), 4
options.optimized_model_filepath = optimized
if "optimized" in path:
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
start = time.perf_counter()
session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
session.run(None, {session.get_inputs()[0].name: x})
print((time.perf_counter() - start) * 1e3)
"""


def _build_timer(library: Path) -> None:
    """As the manual's plain build does it, without -O."""
    wraps = [f"-Wl,--wrap={name}" for name in ("malloc", "calloc", "realloc")]
    files = [Path(__file__).with_name("c_timer.c"), *sources(library)]
    run("cc", "-s", f"-I{library}", *files, *wraps, "-pthread", "-lm", "-o", library / "timer")


def prepare(job: Job, reuse: bool) -> None:
    """Both engines come from one export."""
    if reuse and (job.folder / "net" / "timer").exists():
        return
    with step(f"{job.model}: preparing the library"):
        if job.model == "tiny":
            model, inputs = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4)).eval(), (torch.randn(1, 16),)
        else:
            model, inputs = (workload := workloads.build(job.model)).model, workload.inputs
        exported = aot.export(model, args=inputs)
        exported.save_library(job.folder / "net")
        exported.compile(job.folder / "net.vmfb", cache=False)
        np.savez(job.folder / "inputs.npz", *inputs)
        _build_timer(job.folder / "net")


def _steady_row(job: Job, rounds: int) -> list[str]:
    inputs = [torch.tensor(array).numpy() for array in np.load(job.folder / "inputs.npz").values()]  # aligned
    python = partial(torchkiln.load(job.folder / "net.vmfb", threads=job.threads), *inputs)
    with Library(job.folder / "net").open(job.threads) as model:
        assert_same_bits(model.call("main", inputs), [python()], job.model)
        times = median_milliseconds({"C": model.repeatable("main", inputs), "Python": python}, rounds)
    size = (job.folder / "net" / "timer").stat().st_size
    return [
        job.model,
        *(f"{each:.2f}" for each in (*times.values(), times["C"] / times["Python"])),
        f"{size / 1e3:.0f}",
    ]


def _timer(job: Job, calls: int, *shape: int) -> list[str]:
    library = job.folder / "net"
    return list(map(str, [library / "timer", library / "net.weights", job.threads, calls, *shape]))


def _turns(job: Job, calls: int, *shape: int) -> tuple[float, float]:
    """The median nanoseconds of a call, and the most allocations."""
    rows = [line.split() for line in run(*_timer(job, calls, *shape)).splitlines()[1:]]
    return statistics.median(float(row[0]) for row in rows), max(float(row[1]) for row in rows)


def _first_answer(job: Job) -> float:
    start = time.perf_counter()
    with subprocess.Popen(_timer(job, 0, 1, 3, 224, 224), stdout=subprocess.PIPE) as process:
        assert process.stdout and process.stdout.readline() == b"answered\n"
        return (time.perf_counter() - start) * 1e3


def _onnx_runtime(job: Job, file: str, save_as: Path | str = "") -> float:
    return float(run(sys.executable, "-c", _ONNX_RUNTIME, job.folder / file, job.threads, save_as))


def _start_rows(job: Job) -> list[list[str]]:
    race.prepare(job, "onnxruntime", reuse=True)
    _onnx_runtime(job, "model.onnx", job.folder / "optimized.onnx")
    starts = [partial(_first_answer, job), *(partial(_onnx_runtime, job, f) for f in ("model.onnx", "optimized.onnx"))]
    ours, plain, optimized = map(statistics.median, zip(*([start() for start in starts] for _ in range(_STARTS))))
    spec = importlib.util.find_spec("onnxruntime")
    assert spec and spec.origin
    theirs = max(path.stat().st_size for path in Path(spec.origin).parent.glob("capi/libonnxruntime.so*"))
    size = (job.folder / "net" / "timer").stat().st_size
    return [
        ["Allocations in a steady call of ResNet-18, which has one result", f"{_turns(job, 2, 1, 3, 224, 224)[1]:g}"],
        ["From process start to ResNet-18's first answer", f"{ours:.0f} ms"],
        ["ONNX Runtime's load and first call", f"{plain:.0f} ms; {optimized:.0f} ms if optimized beforehand"],
        ["Our share of the quicker", f"{ours / min(plain, optimized):.2f}"],
        ["ResNet-18's program, and ONNX Runtime's library", f"{size / 1e6:.2f} MB and {theirs / 1e6:.0f} MB"],
    ]


def measure(threads: int, rounds: int, models: Sequence[str], folder: Path, reuse: bool) -> str:
    models = models or list(workloads.MAIN)
    jobs = {model: Job(model, folder / model, threads, False) for model in (*models, "tiny")}
    for job in jobs.values():
        prepare(job, reuse)
    rows = [_steady_row(jobs[model], rounds) for model in models]
    nanoseconds, allocations = _turns(jobs["tiny"], 50_000, 1, 16)
    others = [["A call of a 16-32-4 MLP, with its release", f"{nanoseconds / 1e3:.2f} us, {allocations:g} allocation"]]
    others += _start_rows(jobs["resnet18"]) if "resnet18" in jobs else []
    tables = report.table(["Median ms", "C", "Python", "ratio", "program KB"], rows), report.table(["", ""], others)
    return "\n\n".join([*tables, report.machine(threads, ["torch", "onnxruntime"])])
