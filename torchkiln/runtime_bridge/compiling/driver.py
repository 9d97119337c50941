"""Runs IREE's compiler in a process of its own, so that a crash there is an exception here."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import gc
import json
import mmap
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from iree.compiler import ir
from iree.compiler import version as compiler_version

from torchkiln.common.cpus import DENORMAL_SWITCHES
from torchkiln.common.files import system_errors
from torchkiln.common.timing import timed
from torchkiln.common.withheld import Withheld, withholding
from torchkiln.errors import CompileError
from torchkiln.runtime_bridge.artifact import Artifact
from torchkiln.runtime_bridge.compiling import denormals, phases
from torchkiln.runtime_bridge.compiling.cache import Cache
from torchkiln.runtime_bridge.compiling.flags import compiler_flags
from torchkiln.runtime_bridge.compiling.settings import PHASE, Settings
from torchkiln.runtime_bridge.cpu import default_threads
from torchkiln.runtime_bridge.files import bundle, seal
from torchkiln.runtime_bridge.metadata import Metadata, Target

IREE_VERSION: str = compiler_version.VERSION

_METADATA_FUNCTION = "torchkiln$metadata"  # IREE's tools pass over a name with a "$"
_WORKER = Path(__file__).with_name("worker.py")
_WORTH_COLLECTING_BYTES = 64 << 20


def compile_targets(
    lower: Callable[[Target, Path | None], tuple[ir.Module, Metadata]],
    targets: Sequence[Target],
    extra_flags: Sequence[str],
    stages: Path | None,
    cache: bool = False,
) -> Artifact:
    """An ordinary artifact for one target, and a bundle for several, each with a folder of its own in `stages`."""
    if len(targets) == 1:
        return compile_module(functools.partial(lower, targets[0], stages), extra_flags, stages, cache)
    flags, modules = [bundle.SEPARATE_CONSTANTS_FLAG, *extra_flags], []
    for target in targets:
        own = stages and stages / re.sub(r"[^\w+-]", "_", target.name)
        modules.append(compile_module(functools.partial(lower, target, own), flags, own, cache).map_memory())
    return Artifact(bundle.join(modules), "the compiled model")


def compile_module(
    lower: Callable[[], tuple[ir.Module, Metadata]],
    extra_flags: Sequence[str] = (),
    stages: Path | None = None,
    cache: bool = False,
) -> Artifact:
    """Compiles what `lower` returns. IREE's own stages are written to the folder `stages`.

    With `cache`, the machine code of kernels is taken from the disk cache and added to it.
    """
    with work_folder() as folder, Worker(phases.__name__, folder, cache) as worker:
        source, output = folder / "input.mlirbc", folder / "output.vmfb"
        with withholding() if stages is None else contextlib.nullcontext(Withheld()) as withheld:
            module, metadata = lower()
        _write_with_metadata(module, metadata, source)
        del module  # with the constants that it holds, before the compiler makes its own copy
        log = worker.run(source, output, [str(stages or "-"), *compiler_flags(metadata.target, extra_flags)])
        if extra_flags:  # they may ask for something to be printed
            sys.stderr.write(log)
        with timed("pack and write weights"):
            withheld.fill_in(output)
        with timed("checksums"), open(output, "rb+") as file, mmap.mmap(file.fileno(), 0) as data:
            seal.apply(data)
        return Artifact.open(output, "the compiled model")


@contextlib.contextmanager
def work_folder() -> Iterator[Path]:
    failure = "cannot run the compiler in the temporary folder, which TMPDIR names"
    with system_errors(failure), tempfile.TemporaryDirectory(prefix="torchkiln-", ignore_cleanup_errors=True) as folder:
        yield Path(folder)


class Worker:
    """The process that runs `main` of the module `program`. It starts at once, so as to be warm when it is needed."""

    def __init__(self, program: str, folder: Path, cache: bool) -> None:
        self._command = [sys.executable, "-P", str(_WORKER), program]
        self._cache = Cache() if cache and Cache().capacity > 0 else None
        # The compiler may be on a path that only this process has added.
        paths = os.pathsep.join(filter(None, map(str, sys.path)))
        environment = {**os.environ, "PYTHONPATH": paths, "TMPDIR": str(folder.absolute())}
        self._process = subprocess.Popen(
            self._command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )

    def __enter__(self) -> Worker:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        with contextlib.suppress(BrokenPipeError):  # It closes the pipes, and waits.
            self._process.__exit__(None, None, None)

    def _log(self) -> str:
        """All that the process prints, but for the names of its phases, which are timed."""
        assert self._process.stdout
        lines = []
        with contextlib.ExitStack() as phase:
            for line in (raw.decode(errors="replace") for raw in self._process.stdout):
                if line.startswith(PHASE):
                    phase.close()
                    phase.enter_context(timed(line.removeprefix(PHASE).strip()))
                else:
                    lines.append(line)
        return "".join(lines)

    @timed("IREE")
    def run(self, source: Path, output: Path, arguments: Sequence[str]) -> str:
        """Has it compile a module's bytecode, and returns what it logged."""
        if source.stat().st_size > _WORTH_COLLECTING_BYTES:
            gc.collect()
        settings = Settings(default_threads(), str(self._cache.kernel_folder) if self._cache else None)
        request = {"arguments": [str(source), str(output), *arguments], **dataclasses.asdict(settings)}
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):  # Its status says why it has ended.
            self._process.stdin.write(json.dumps(request).encode() + b"\n")
            self._process.stdin.flush()
        log = self._log()
        if status := self._process.wait():
            raise _failure(source, [*self._command, source.name, output.name, *arguments], status, log)
        if self._cache:
            self._cache.evict_kernels()
        return log


def _write_with_metadata(module: ir.Module, metadata: Metadata, path: Path) -> None:
    with module.context, ir.Location.unknown():
        attributes = {
            "sym_name": ir.StringAttr.get(_METADATA_FUNCTION),
            "function_type": ir.TypeAttr.get(ir.FunctionType.get([], [])),
            "iree.reflection": ir.DictAttr.get({"torchkiln": ir.StringAttr.get(seal.blank(metadata.to_json()))}),
        }
        carrier = ir.Operation.create("func.func", attributes=attributes, regions=1, ip=ir.InsertionPoint(module.body))
        ir.Operation.create("func.return", ip=ir.InsertionPoint(carrier.regions[0].blocks.append()))
    write_input(module, metadata.target, path)


@timed("hand over")
def write_input(module: ir.Module, target: Target, path: Path) -> None:
    """Our own kernels keep denormal numbers. The worker is told how to make IREE's do so too."""
    attributes, switches = module.operation.attributes, DENORMAL_SWITCHES.get(target.architecture)
    if switches and phases.TUNED not in attributes:
        with module.context:
            texts = switches.keep, switches.flush, switches.clobbered
            attributes[denormals.SWITCHES] = ir.ArrayAttr.get(list(map(ir.StringAttr.get, texts)))
    with open(path, "wb") as file:
        module.operation.write_bytecode(file)


def _failure(source: Path, command: list[str], status: int, log: str) -> CompileError:
    folder = Path(tempfile.mkdtemp(prefix="torchkiln-reproducer-"))
    shutil.move(source, folder)
    (folder / "compile.sh").write_text(f'#!/bin/sh\ncd "$(dirname "$0")" && exec {shlex.join(command)} </dev/null\n')
    (folder / "log.txt").write_text(log)
    outcome = f"crashed ({signal.strsignal(-status)})" if status < 0 else "failed"
    lines = [line for line in log.splitlines() if "error" in line.lower()] or log.splitlines()
    summary = "".join(f"\n  {line[:400]}" for line in lines[:4])
    return CompileError(f"IREE's compiler {outcome}. Its input, command and log are saved in {folder}{summary}")
