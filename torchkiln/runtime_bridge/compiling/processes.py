"""Runs IREE's compiler in a process of its own, so that a crash there is an exception here. It stays for the next."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import gc
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from iree.compiler import ir

from torchkiln.common.timing import timed
from torchkiln.errors import CompileError
from torchkiln.runtime_bridge.compiling.cache import Cache
from torchkiln.runtime_bridge.compiling.settings import ENDED, IDLE_SECONDS, PHASE, Settings, batch_file
from torchkiln.runtime_bridge.cpu import default_threads

_WORKER = Path(__file__).with_name("worker.py")
_WORTH_COLLECTING_BYTES = 64 << 20

_idle: dict[tuple[str, ...], tuple[subprocess.Popen[bytes], float]] = {}  # by command and path, with since when


def _take_process(program: str) -> tuple[tuple[str, ...], subprocess.Popen[bytes]]:
    """An idle one if there is one, and its key in `_idle`."""
    command = [sys.executable, "-P", str(_WORKER), program]
    paths = os.pathsep.join(filter(None, map(str, sys.path)))  # The compiler may be on one that this process has added.
    process, since = _idle.pop(kind := (*command, paths), (None, 0.0))
    if process and (process.poll() is not None or time.monotonic() - since > IDLE_SECONDS / 2):
        _end(process)
        process = None
    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return kind, process or subprocess.Popen(command, env=os.environ | {"PYTHONPATH": paths}, **pipes)


def _put_back(kind: tuple[str, ...], process: subprocess.Popen[bytes]) -> None:
    if _idle.setdefault(kind, entry := (process, time.monotonic())) is not entry:
        _end(process)


def warm_up(program: str) -> None:
    """Starts the process for a compile that is about to come."""
    if not any(program in kind for kind in list(_idle)):
        with contextlib.suppress(OSError):  # the compile then fails alike, and says why
            _put_back(*_take_process(program))


class Worker:
    """Has a process run `main` of the module `program`, on a `source` that is still to be written."""

    def __init__(self, program: str, source: Path, output: Path, arguments: Sequence[str], cache: bool) -> None:
        self._source, self._names, self._batches = source, [source.name, output.name, *arguments], 0
        self._cache = Cache() if cache and Cache().capacity > 0 else None
        self._process: Any
        self._kind, self._process = _take_process(program)
        folder = str(source.parent.absolute())
        request = {
            "arguments": [str(source), str(output), *arguments],
            "directory": os.getcwd(),
            "environment": os.environ | {"TMPDIR": folder},
            **dataclasses.asdict(
                Settings(default_threads(), str(self._cache.kernel_folder) if self._cache else None, folder)
            ),
        }
        self._send(json.dumps(request))

    def __enter__(self) -> Worker:
        return self

    def __exit__(self, failure: type | None, *_: object) -> None:
        if failure:
            _end(self._process)
        else:
            _put_back(self._kind, self._process)

    def take_kernels(self, batch: ir.Module) -> None:
        with open(self._source.with_name(batch_file(self._batches)), "wb") as file:
            batch.operation.write_bytecode(file)
        self._batches += 1
        self._send("kernels")

    def _send(self, line: str) -> None:
        with contextlib.suppress(BrokenPipeError):  # Its status says why it has ended.
            self._process.stdin.write(line.encode() + b"\n")
            self._process.stdin.flush()

    def _outcome(self) -> tuple[int, str]:
        """The exit status, and all that the process prints but for the names of its phases, which are timed."""
        lines: list[str] = []
        with contextlib.ExitStack() as phase:
            for line in (raw.decode(errors="replace") for raw in self._process.stdout):
                if line.startswith(ENDED):
                    return int(line.removeprefix(ENDED)), "".join(lines).removesuffix("\n")
                if line.startswith(PHASE):
                    phase.close()
                    phase.enter_context(timed(line.removeprefix(PHASE).strip()))
                else:
                    lines.append(line)
        return self._process.wait(), "".join(lines)

    @timed("IREE")
    def finish(self) -> str:
        """Tells it that the source is written, and returns what it has logged."""
        if self._source.stat().st_size > _WORTH_COLLECTING_BYTES:
            gc.collect()
        self._send("")
        gc.collect(1)  # what the lowering has left, while there is nothing else to do
        status, log = self._outcome()
        if status:
            raise _failure(self._source, [*self._kind[:-1], *self._names], status, log)
        if self._cache:
            self._cache.evict_kernels()
        return log


def _end(process: subprocess.Popen[bytes]) -> None:
    """Its children leave when its input closes, and its output closes once they have."""
    process.kill()
    process.communicate()


@atexit.register
def _end_idle() -> None:
    while _idle:
        _end(_idle.popitem()[1][0])


def _forget_idle() -> None:
    """They belong to the process that this one was forked from."""
    while _idle:
        with _idle.popitem()[1][0] as process:
            process.returncode = 0


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_idle)


def _failure(source: Path, command: list[str], status: int, log: str) -> CompileError:
    folder = Path(tempfile.mkdtemp(prefix="torchkiln-reproducer-"))
    for path in (source, *source.parent.glob(batch_file("*"))):
        shutil.move(path, folder)
    (folder / "compile.sh").write_text(f'#!/bin/sh\ncd "$(dirname "$0")" && exec {shlex.join(command)} </dev/null\n')
    (folder / "log.txt").write_text(log)
    outcome = f"crashed ({signal.strsignal(-status)})" if status < 0 else "failed"
    lines = [line for line in log.splitlines() if "error" in line.lower()] or log.splitlines()
    summary = "".join(f"\n  {line[:400]}" for line in lines[:4])
    return CompileError(f"IREE's compiler {outcome}. Its input, command and log are saved in {folder}{summary}")
