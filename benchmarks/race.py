"""Engines take turns on one model.

Each has a process, which is stopped between its turns so that its spinning threads disturb no other.
"""

from __future__ import annotations

import contextlib
import importlib.metadata
import multiprocessing
import os
import signal
import statistics
import time
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from benchmarks import workloads
from benchmarks.engines import ENGINES, Call, Job
from torchkiln.common.progress import step
from torchkiln.runtime_bridge.tensors import aligned_empty

TOLERANCE = 1e-3  # of the result's largest magnitude
_TURN_SECONDS = 0.3
_SPAWN = multiprocessing.get_context("spawn")


@dataclass
class Result:
    times: list[float] = field(default_factory=list)  # ms
    error: float = 0.0
    variant: str = ""
    failure: str = ""

    @property
    def median(self) -> float | None:
        return statistics.median(self.times) if self.times else None


def _child(connection: Connection, job: Job, function: Callable[..., None], *args: Any) -> None:
    """Libraries log to a file, and an exception goes to the parent."""
    log = os.open(job.folder / "log.txt", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
    os.dup2(log, 1)
    os.dup2(log, 2)
    try:
        function(connection, job, *args)
    except Exception as error:
        traceback.print_exc()
        connection.send(RuntimeError(f"{type(error).__name__}: {str(error).strip()[:300]}"))


class _Process:
    def __init__(self, job: Job, function: Callable[..., None], *args: Any) -> None:
        self._connection, theirs = _SPAWN.Pipe()
        self._process = _SPAWN.Process(target=_child, args=(theirs, job, function, *args))
        self._process.start()
        theirs.close()

    def answer(self) -> Any:
        try:
            message = self._connection.recv()
        except EOFError:
            raise RuntimeError("its process died") from None
        if isinstance(message, RuntimeError):
            raise message
        self._signal(signal.SIGSTOP)
        return message

    def turn(self) -> list[float]:
        self._signal(signal.SIGCONT)
        self._connection.send(_TURN_SECONDS)
        return self.answer()

    def _signal(self, number: int) -> None:
        assert self._process.pid is not None
        os.kill(self._process.pid, number)

    def close(self) -> None:
        self._process.kill()
        self._process.join()


def _prepare(connection: Connection, job: Job, engine: str | None) -> None:
    import torch

    workload = workloads.build(job.model)
    if engine is not None and (prepare := ENGINES[engine].prepare) is not None:
        prepare(job, workload)
    if not (job.folder / "reference.npz").exists():
        with torch.no_grad():
            np.savez(job.folder / "partial.npz", *workload.inputs, expected=workload.model(*workload.inputs))
        (job.folder / "partial.npz").rename(job.folder / "reference.npz")
    connection.send(None)


def prepare(job: Job, name: str, reuse: bool) -> None:
    """Makes an engine's files. A peer's are kept from earlier runs, and with `reuse` so are ours."""
    engine = ENGINES[name]
    job.folder.mkdir(parents=True, exist_ok=True)
    stamp = job.folder / f"{name}-{importlib.metadata.version(engine.package or 'torch')}.done"
    is_ready = engine.prepare is None or (stamp.exists() and bool(engine.package or reuse))
    if not is_ready or not (job.folder / "reference.npz").exists():
        with step(f"{job.model}: preparing {name}"), contextlib.closing(_Process(job, _prepare, name)) as process:
            process.answer()
        stamp.touch()


def time_calls(call: Call, seconds: float) -> list[float]:
    call()  # Another engine has had the caches.
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while not times or time.perf_counter() < deadline:
        start = time.perf_counter()
        call()
        times.append((time.perf_counter() - start) * 1e3)
    return times


def read_reference(job: Job) -> tuple[list[np.ndarray], np.ndarray]:
    """The inputs, aligned as torch's are, and eager's result."""
    arrays = dict(np.load(job.folder / "reference.npz"))
    expected = arrays.pop("expected")
    inputs = [aligned_empty(array.shape, array.dtype) for array in arrays.values()]
    for copy, array in zip(inputs, arrays.values()):
        copy[...] = array
    return inputs, expected


def _compete(connection: Connection, job: Job, engine: str) -> None:
    inputs, expected = read_reference(job)
    variants, errors = {}, {}
    for name, call in ENGINES[engine].load(job, inputs):
        try:
            errors[name] = float(np.abs(np.asarray(call()) - expected).max() / np.abs(expected).max())
        except Exception:  # Another of its ways may work.
            traceback.print_exc()
            continue
        if errors[name] <= TOLERANCE:
            variants[name] = call
    if not variants:
        raise RuntimeError(f"wrong result: relative errors {errors}" if errors else "it cannot run the model")
    trials: dict[str, list[float]] = {name: [] for name in variants}
    for _ in range(3 if len(variants) > 1 else 1):
        for name, call in variants.items():
            trials[name] += time_calls(call, _TURN_SECONDS)
            time.sleep(0.1)
    best = min(trials, key=lambda name: np.percentile(trials[name], 25))
    call = variants[best]
    variants.clear()
    connection.send(Result(error=errors[best], variant=best))
    while True:
        connection.send(time_calls(call, connection.recv()))


def race(entrants: Mapping[str, tuple[str, Job]], rounds: int) -> dict[str, Result]:
    """`entrants` gives each label an engine, which must be prepared, and its job."""
    results, processes = {}, {}
    with contextlib.ExitStack() as stack:
        for label, (engine, job) in entrants.items():
            process = stack.enter_context(contextlib.closing(_Process(job, _compete, engine)))
            try:
                results[label] = process.answer()
                processes[label] = process
            except RuntimeError as error:
                results[label] = Result(failure=str(error))
        for _ in range(rounds):
            for label, process in processes.items():
                results[label].times += process.turn()
    return results
