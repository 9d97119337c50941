"""The compiler process of a library: it takes INPUT OUTPUT_FOLDER SYMBOL PREFIX [iree-compile flags].

IREE plans the memory and compiles the kernels, into an object that exports SYMBOL_library_query. The host code leaves
its pipeline before the HAL, and becomes C functions whose names start with PREFIX.
"""

from __future__ import annotations

import dataclasses
import json
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

from iree.compiler import _mlir_libs, ir

from torchkiln.common.mlir_names import ZEROS
from torchkiln.runtime_bridge.compiling.invocations import LINK, run_passes, run_phases
from torchkiln.runtime_bridge.compiling.ops import children, host_ops, name_of
from torchkiln.runtime_bridge.compiling.phases import compile_to_llvm
from torchkiln.runtime_bridge.compiling.settings import Settings, announce
from torchkiln.runtime_bridge.compiling.synchronous import zero_fills
from torchkiln.runtime_bridge.library.host_code import PIECE, Kernel, Program

OBJECT, CONSTANTS, HOST_CODE = "kernels.o", "constants.irpa", "host.json"

_FLATTEN = "affine-expand-index-ops, lower-affine"
_LOWER_HOST = (
    f"util.func({_FLATTEN}, convert-scf-to-cf), util.initializer({_FLATTEN}, convert-scf-to-cf), "
    f"hal.executable(hal.executable.variant(hal.executable.export({_FLATTEN})))"
)
_PAGE = 4096


@dataclass(frozen=True)
class HostCode:
    source: str
    functions: dict[str, int]  # the number of each, by its name in MLIR
    pieces: list[tuple[str, str]]  # what it reads of the weights file: a "constant" or a "parameter", and its name
    value_count: int
    global_count: int
    local_size: int  # the bytes of scratch that a thread needs


def _functions(module: ir.Operation) -> list[ir.Operation]:
    return [*children(module, "util.func"), *children(module, "util.initializer")]


def _skip_clearing(module: ir.Operation) -> None:
    """State that starts as zeros comes from calloc, whose pages are not resident until they are written."""
    for initializer in children(module, "util.initializer"):
        for op in list(host_ops(initializer)):
            for fill in zero_fills(op) if op.name == "stream.resource.alloca" else ():
                op.attributes[ZEROS] = ir.UnitAttr.get()
                fill.erase()


def _constants_as_globals(module: ir.Operation) -> None:
    """Names each constant, and gives it a global, whose bytes IREE can write to an archive.

    IREE's own kind of global cannot hold the lists in which it has packed constants together.
    """
    names: dict[ir.Attribute, str] = {}
    for function in _functions(module):
        for op in host_ops(function):
            if op.name == "util.buffer.constant" and not isinstance(value := op.attributes["value"], ir.StringAttr):
                op.attributes[PIECE] = ir.StringAttr.get(names.setdefault(value, f"torchkiln.piece{len(names)}"))
    module.context.get_dialect_descriptor("ml_program")  # which loads it
    for value, name in names.items():
        type_ = ir.TypeAttr.get(ir.Type.parse("tensor<?xi8>"))
        attributes = {"sym_name": ir.StringAttr.get(name), "type": type_, "value": value}
        attributes["is_mutable"] = ir.UnitAttr.get()  # or equal elements would be stored once
        place = ir.InsertionPoint(module.regions[0].blocks[0])
        ir.Operation.create("ml_program.global", attributes=attributes, loc=module.location, ip=place)


def _host_code(module: ir.Operation, prefix: str) -> HostCode:
    kernels, local_size = dict[str, Kernel](), 0
    for variant in children(module, "hal.executable", "hal.executable.variant"):  # one, or none
        if "hal.executable.imports" in variant.attributes:
            raise NotImplementedError(f"a library's kernels cannot call {variant.attributes['hal.executable.imports']}")
        for export in children(variant, "hal.executable.export"):
            kernels[name_of(export)] = Kernel(len(kernels), export.regions[0].blocks[0])
            if "workgroup_local_memory" in export.attributes:
                local_size = max(local_size, export.attributes["workgroup_local_memory"].value)
    program = Program(module, kernels, prefix)
    text = program.source()  # which counts the pieces and the values
    sizes = program.value_count, len(program.globals), local_size + -local_size % _PAGE
    return HostCode(text, program.numbers, list(program.pieces), *sizes)


def _join(objects: list[bytes], symbol: str) -> None:
    """Adds the kernels that were compiled apart to the object with their stubs, without those of other models."""
    os.rename(OBJECT, "stubs.o")
    paths = [Path(f"part{number}.o") for number in range(len(objects))]
    for path, data in zip(paths, objects):
        path.write_bytes(data)
    options = ["-flavor", "gnu", "--relocatable", "--gc-sections", "-u", f"{symbol}_library_query", "-o", OBJECT]
    subprocess.run([Path(_mlir_libs.__file__).with_name("iree-lld"), *options, "stubs.o", *paths], check=True)


def main(settings: Settings, source: str, output: str, symbol: str, prefix: str, *flags: str) -> None:
    os.makedirs(output, exist_ok=True)
    source, settings = os.path.abspath(source), dataclasses.replace(settings, folder=os.path.abspath(settings.folder))
    os.chdir(output)  # A pipeline's text has no way to quote a path.
    static = ["--iree-llvmcpu-link-embedded=false", "--iree-llvmcpu-link-static"]
    static += [f"--iree-llvmcpu-static-library-output-path={OBJECT}", "--iree-hal-executable-debug-level=0"]
    invocation, module, kernels = compile_to_llvm(settings, source, "-", [*flags, *static], _skip_clearing)
    objects = kernels.objects(module, symbol) if kernels else []
    announce("write C")
    run_passes(invocation, f"{LINK}, {_LOWER_HOST}")
    with module.context:
        _constants_as_globals(module)
        Path(HOST_CODE).write_text(json.dumps(dataclasses.asdict(_host_code(module, prefix))))
        for function in _functions(module):
            function.erase()
        for executable in children(module, "hal.executable"):
            executable.attributes["sym_name"] = ir.StringAttr.get(symbol)
            executable.attributes["sym_visibility"] = ir.StringAttr.get("public")  # as nothing uses it any more
    run_passes(invocation, f"iree-io-export-parameters{{path={CONSTANTS} minimum-size=0}}")
    for op in [*children(module, "util.global"), *children(module, "ml_program.global")]:
        if str(op.attributes["type"].value) != "!hal.device":
            op.erase()
    announce("link" if objects else "machine code")
    run_phases(invocation, module, "executable-targets", "hal")
    if objects and os.path.exists(OBJECT):
        _join(objects, symbol)
    os._exit(0)  # freeing the IR would only take time
