"""Compiles a model for each target, and writes the library's folder."""

from __future__ import annotations

import contextlib
import json
import mmap
import os
import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
from iree.compiler import ir

from torchkiln.common.files import replacing, system_errors
from torchkiln.common.withheld import withholding
from torchkiln.errors import ArgumentError, ExportError
from torchkiln.runtime_bridge import cpu
from torchkiln.runtime_bridge.compiling import driver
from torchkiln.runtime_bridge.compiling.flags import compiler_flags
from torchkiln.runtime_bridge.compiling.processes import Worker
from torchkiln.runtime_bridge.files import bundle, irpa
from torchkiln.runtime_bridge.generation.description import KEY as GENERATOR
from torchkiln.runtime_bridge.library import c_text, interface, worker
from torchkiln.runtime_bridge.library.cpu_bits import needed_bits
from torchkiln.runtime_bridge.library.host_code import STATE_IS_A_CACHE
from torchkiln.runtime_bridge.library.tables import CompiledTarget, Tables
from torchkiln.runtime_bridge.library.weights_file import SIGNATURE, WeightsFile
from torchkiln.runtime_bridge.metadata import Metadata, Target
from torchkiln.runtime_bridge.tensors import as_bytes

Lower = Callable[[Target, driver.TakeKernels | None], driver.Lowered]

_RUNTIME = Path(__file__).with_name("c")
_NOTICE = "Written by torchkiln, which replaces this file when the library is saved again."
_METHODS_END = "\n#ifdef __cplusplus\n}\n"
# The C library has a type NAME_t, a function NAME_open or a header NAME.h.
_TAKEN_NAME = re.compile(
    r"u?int(\d+|max|ptr)|s?size|ptrdiff|wchar|wint|float|double|l*div|time|timer|clock|clockid|locale|fpos|fenv|l?off"
    r"|[pug]?id|key|mode|dev|ino|nlink|stack|sigset|register|quad|pthread|sched|sem|shm|mq|iconv|error|math|string"
    r"|strings|stdio|stdlib|stdint|stddef|stdarg|stdbool|signal|unistd|fcntl|errno|features|endian|limits|assert"
)


def library_name(folder: Path, name: str | None) -> str:
    """What the library's files and C names start with."""
    own = os.path.basename(os.path.abspath(folder))
    chosen = re.sub(r"[-. ]", "_", own) if name is None else name
    if not isinstance(chosen, str) or not re.fullmatch(r"[A-Za-z]\w*", chosen, re.ASCII):
        cause = "it must be an ASCII letter, and then letters, digits and underscores"
    elif _TAKEN_NAME.fullmatch(chosen):
        cause = f"{chosen}_t, {chosen}_open or {chosen}.h belongs to C's own library"
    else:
        return chosen
    raise ArgumentError(f"{own if name is None else name!r} cannot name a C library: {cause}. Give another, as name=")


def _compile(lower: Lower, target: Target, flags: Sequence[str], output: Path, names: Sequence[str]) -> Metadata:
    source = output.with_suffix(".mlirbc")
    with Worker(worker.__name__, source, output, [*names, *compiler_flags(target, flags)], cache=True) as process:
        with withholding() as withheld:
            module, metadata = lower(target, None if flags else process.take_kernels)
        if GENERATOR in metadata.extras:
            module.operation.attributes[STATE_IS_A_CACHE] = ir.UnitAttr.get(module.context)
        driver.write_input(module, target, source)
        del module  # with the constants that it holds, before the compiler makes its own copy
        process.finish()
    source.unlink()
    if (output / worker.CONSTANTS).exists():
        withheld.fill_in(output / worker.CONSTANTS)
    return metadata


def _constants(output: Path) -> dict[str, np.ndarray]:
    if not (output / worker.CONSTANTS).exists():
        return {}
    with open(output / worker.CONSTANTS, "rb") as file:
        archive = irpa.read(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    return {name: stored.data for name, stored in archive.items()}


def _check_guards(metadata: Metadata, code: worker.HostCode) -> None:
    """The lowering leaves a guard with an unusual power to the Python runtime."""
    for guard in (guard for method in metadata.signature.methods for guard in method.guards):
        if re.search(r"\*\*\s*(?!\d+(?![\d.]))", guard.replace(" ", "")) and guard not in code.source:
            raise ExportError(f"the export holds only if {guard}, which a library cannot check; fix that size")


def _runtime_files(name: str, metadata: Metadata) -> dict[str, str]:
    specs = [spec for method in metadata.signature.methods for spec in (*method.inputs, *method.outputs)]
    rank = max([8, *(len(spec.shape) for spec in [*specs, *(entry.spec for entry in metadata.signature.state)])])
    files = {}
    for path in sorted(_RUNTIME.iterdir()):
        text = path.read_text("ascii").replace("KILN_MAX_RANK 8", f"KILN_MAX_RANK {rank}")
        renamed = re.sub(r"\bkiln(?=[_.)\s])|\bKILN(?=_)", lambda old: name if old[0] == "kiln" else name.upper(), text)
        files[path.name.replace("kiln", name)] = renamed
    return files


def _texts(name: str, metadata: Metadata, tables: Tables, targets: Sequence[CompiledTarget]) -> dict[str, str]:
    files = _runtime_files(name, metadata)
    taken = {word for path in _RUNTIME.iterdir() for word in re.findall(r"\bkiln_\w+", path.read_text("ascii"))}
    functions = interface.function_names(metadata, taken | {each.symbol for each in targets if each.symbol})
    declarations = c_text.named(interface.declarations(metadata, functions), name)
    files[f"{name}.h"] = files[f"{name}.h"].replace(_METHODS_END, f"\n{declarations}{_METHODS_END}")
    includes = f'#define {name.upper()}_RT_GENERATED\n#include "{name}_rt.h"\n#include "{name}_rt_numbers.h"\n\n'
    files[f"{name}.c"] = includes + c_text.named(tables.source(functions, targets), name)
    marks = {file: f"/* {_NOTICE} */\n" if file.endswith((".c", ".h")) else f"# {_NOTICE}\n" for file in files}
    return {file: marks[file] + text for file, text in files.items()}


def _is_ours(path: Path) -> bool:
    with open(path, "rb") as file:
        start = file.read(200)
    return not start or start.startswith(SIGNATURE[:11]) or _NOTICE.encode() in start


def _refuse_to_replace(folder: Path, name: str) -> None:
    if folder.exists() and not folder.is_dir():
        raise ArgumentError(f"cannot save a library as {str(folder)!r}: that is a file, and a library is a folder")
    files = [path.name.replace("kiln", name) for path in _RUNTIME.iterdir()]
    for path in (folder / file for file in (*files, f"{name}.c", f"{name}.weights")):
        if path.exists() and not (path.is_file() and _is_ours(path)):
            raise ArgumentError(f"saving the library would replace {str(path)!r}, which torchkiln did not write")


def _publish(
    folder: Path, name: str, texts: Mapping[str, str], objects: Mapping[str, Path], weights: WeightsFile
) -> None:
    """No file takes its place before all have been written."""
    with system_errors(f"cannot write {str(folder)!r}"):
        folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as staged:
        weights.write(staged.enter_context(replacing(folder / f"{name}.weights")))
        for file, text in texts.items():
            staged.enter_context(replacing(folder / file, durable=False)).write_text(text, "ascii", newline="\n")
        for file, source in objects.items():
            shutil.copyfile(source, staged.enter_context(replacing(folder / file, durable=False)))
    for path in folder.iterdir():  # The build takes all objects, so those of earlier targets must go.
        if re.fullmatch(rf"{name}_kernels_\d+\.o", path.name) and path.name not in objects:
            path.unlink()


def write_library(
    folder: Path,
    name: str,
    lower: Lower,
    targets: Sequence[Target],
    extra_flags: Sequence[str],
    external: Mapping[str, np.ndarray],
) -> None:
    """`external` has the values of the external weights, by their first keys."""
    if len(architectures := sorted({target.architecture for target in targets})) > 1:
        raise ArgumentError(f"a library is for one architecture, not {' and '.join(architectures)}; save one for each")
    for target in targets:
        needed_bits(target)
    _refuse_to_replace(folder, name)
    flags = [bundle.SEPARATE_CONSTANTS_FLAG, *extra_flags] if len(targets) > 1 else extra_flags
    ranked = sorted(targets, key=lambda target: cpu.preference(target)[1:], reverse=True)
    with driver.work_folder() as work:
        compiled, objects, weights = [], {}, None
        for number, target in enumerate(ranked):
            output, prefix, symbol = work / f"target{number}", f"target{number}", f"_rt_kernels{number}"
            metadata = _compile(lower, target, flags, output, [name + symbol, prefix])
            weights = weights or WeightsFile(repr((metadata.signature, metadata.external)))
            parameters = {key: weights.add(as_bytes(array), key) for key, array in external.items()}
            code, constants = worker.HostCode(**json.loads((output / worker.HOST_CODE).read_text())), _constants(output)
            _check_guards(metadata, code)
            pieces = [
                weights.add(constants[key]) if kind == "constant" else parameters[key] for kind, key in code.pieces
            ]
            if has_kernels := (output / worker.OBJECT).exists():
                objects[f"{name}_kernels_{number}.o"] = output / worker.OBJECT
            query = f"kiln{symbol}_library_query" if has_kernels else None
            compiled.append(CompiledTarget(target, prefix, code, pieces, query))
        assert weights is not None
        _publish(
            folder, name, _texts(name, metadata, Tables(metadata, weights, parameters), compiled), objects, weights
        )
