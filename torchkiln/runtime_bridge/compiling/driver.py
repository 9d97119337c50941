"""Runs IREE's compiler in a process of its own, so that a crash there is an exception here."""

from __future__ import annotations

import contextlib
import functools
import gc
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
from torchkiln.errors import CompileError
from torchkiln.runtime_bridge.artifact import Artifact
from torchkiln.runtime_bridge.compiling.flags import compiler_flags
from torchkiln.runtime_bridge.files import bundle, seal
from torchkiln.runtime_bridge.metadata import Metadata, Target

IREE_VERSION: str = compiler_version.VERSION

_METADATA_FUNCTION = "torchkiln.metadata"
_WORKER = Path(__file__).with_name("worker.py")
_WORTH_COLLECTING_BYTES = 64 << 20


def compile_targets(
    lower: Callable[[Target, Path | None], tuple[ir.Module, Metadata]],
    targets: Sequence[Target],
    extra_flags: Sequence[str],
    stages: Path | None,
) -> Artifact:
    """An ordinary artifact for one target, and a bundle for several, each with a folder of its own in `stages`."""
    if len(targets) == 1:
        return compile_module(functools.partial(lower, targets[0], stages), extra_flags, stages)
    flags, modules = [bundle.SEPARATE_CONSTANTS_FLAG, *extra_flags], []
    for target in targets:
        own = stages and stages / re.sub(r"[^\w+-]", "_", target.name)
        modules.append(compile_module(functools.partial(lower, target, own), flags, own).map_memory())
    return Artifact(bundle.join(modules), "the compiled model")


def compile_module(
    lower: Callable[[], tuple[ir.Module, Metadata]], extra_flags: Sequence[str] = (), stages: Path | None = None
) -> Artifact:
    """Compiles what `lower` returns. IREE's own stages are written to the folder `stages`."""
    with work_folder() as folder:
        source, output = folder / "input.mlirbc", folder / "output.vmfb"
        module, metadata = lower()
        _write_with_metadata(module, metadata, source)
        del module  # with its packed weights, before the compiler makes its own copy
        flags = compiler_flags(metadata.target, extra_flags)
        log = run_worker([str(_WORKER)], source, output, [str(stages or "-"), *flags])
        if extra_flags:  # they may ask for something to be printed
            sys.stderr.write(log)
        with open(output, "rb+") as file, mmap.mmap(file.fileno(), 0) as data:
            seal.apply(data)
        return Artifact.open(output, "the compiled model")


@contextlib.contextmanager
def work_folder() -> Iterator[Path]:
    failure = "cannot run the compiler in the temporary folder, which TMPDIR names"
    with system_errors(failure), tempfile.TemporaryDirectory(prefix="torchkiln-") as folder:
        yield Path(folder)


def run_worker(program: Sequence[str], source: Path, output: Path, arguments: Sequence[str]) -> str:
    """Runs the Python script or module `program` on a module's bytecode, and returns what it logged."""
    if source.stat().st_size > _WORTH_COLLECTING_BYTES:
        gc.collect()
    python = [sys.executable, "-P", *program]
    # The compiler may be on a path that only this process has added.
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path)))}
    command = [*python, str(source), str(output), *arguments]
    done = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True)
    log = done.stderr.decode(errors="replace")
    if done.returncode:
        raise _failure(source, [*python, source.name, output.name, *arguments], done.returncode, log)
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


def write_input(module: ir.Module, target: Target, path: Path) -> None:
    """Our own kernels keep denormal numbers. The worker is told how to make IREE's do so too."""
    attributes, switches = module.operation.attributes, DENORMAL_SWITCHES.get(target.architecture)
    if switches and "torchkiln.tuned" not in attributes:
        with module.context:
            texts = switches.keep, switches.flush, switches.clobbered
            attributes["torchkiln.denormal_switches"] = ir.ArrayAttr.get(list(map(ir.StringAttr.get, texts)))
    with open(path, "wb") as file:
        module.operation.write_bytecode(file)


def _failure(source: Path, command: list[str], status: int, log: str) -> CompileError:
    folder = Path(tempfile.mkdtemp(prefix="torchkiln-reproducer-"))
    shutil.move(source, folder)
    (folder / "compile.sh").write_text(f'#!/bin/sh\ncd "$(dirname "$0")" && exec {shlex.join(command)}\n')
    (folder / "log.txt").write_text(log)
    outcome = f"crashed ({signal.strsignal(-status)})" if status < 0 else "failed"
    lines = [line for line in log.splitlines() if "error" in line.lower()] or log.splitlines()
    summary = "".join(f"\n  {line[:400]}" for line in lines[:4])
    return CompileError(f"IREE's compiler {outcome}. Its input, command and log are saved in {folder}{summary}")
