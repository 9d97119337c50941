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

from torchkiln.common.timing import timed
from torchkiln.errors import CompileError
from torchkiln.runtime_bridge.compiling.cache import Cache
from torchkiln.runtime_bridge.compiling.settings import ENDED, IDLE_SECONDS, PHASE, Settings
from torchkiln.runtime_bridge.cpu import default_threads

_WORKER = Path(__file__).with_name("worker.py")
_WORTH_COLLECTING_BYTES = 64 << 20

_idle: dict[tuple[str, ...], tuple[subprocess.Popen[bytes], float]] = {}  # by command and path, with since when


class Worker:
    """The process that runs `main` of the module `program`. It starts at once, so as to be warm when it is needed."""

    def __init__(self, program: str, folder: Path, cache: bool) -> None:
        self._command, self._folder = [sys.executable, "-P", str(_WORKER), program], folder.absolute()
        self._cache = Cache() if cache and Cache().capacity > 0 else None
        # The compiler may be on a path that only this process has added.
        paths = os.pathsep.join(filter(None, map(str, sys.path)))
        self._kind = *self._command, paths
        process, since = _idle.pop(self._kind, (None, 0.0))
        if process and (process.poll() is not None or time.monotonic() - since > IDLE_SECONDS / 2):
            _end(process)
            process = None
        pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        self._process: Any = process or subprocess.Popen(self._command, env=os.environ | {"PYTHONPATH": paths}, **pipes)
        self._send("")  # It now waits for as long as the lowering takes.

    def __enter__(self) -> Worker:
        return self

    def __exit__(self, failure: type | None, *_: object) -> None:
        entry = self._process, time.monotonic()
        if failure or _idle.setdefault(self._kind, entry) is not entry:
            _end(self._process)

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
    def run(self, source: Path, output: Path, arguments: Sequence[str]) -> str:
        """Has it compile a module's bytecode, and returns what it logged."""
        if source.stat().st_size > _WORTH_COLLECTING_BYTES:
            gc.collect()
        settings = Settings(default_threads(), str(self._cache.kernel_folder) if self._cache else None)
        surroundings = {"directory": os.getcwd(), "environment": os.environ | {"TMPDIR": str(self._folder)}}
        request = {"arguments": [str(source), str(output), *arguments], **surroundings, **dataclasses.asdict(settings)}
        self._send(json.dumps(request))
        status, log = self._outcome()
        if status:
            raise _failure(source, [*self._command, source.name, output.name, *arguments], status, log)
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
    shutil.move(source, folder)
    (folder / "compile.sh").write_text(f'#!/bin/sh\ncd "$(dirname "$0")" && exec {shlex.join(command)} </dev/null\n')
    (folder / "log.txt").write_text(log)
    outcome = f"crashed ({signal.strsignal(-status)})" if status < 0 else "failed"
    lines = [line for line in log.splitlines() if "error" in line.lower()] or log.splitlines()
    summary = "".join(f"\n  {line[:400]}" for line in lines[:4])
    return CompileError(f"IREE's compiler {outcome}. Its input, command and log are saved in {folder}{summary}")
