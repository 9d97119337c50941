"""The compiler process: `python worker.py INPUT OUTPUT STAGES_FOLDER|- [iree-compile flags]`.

It runs IREE's standard pipeline, and between the stream and HAL phases makes the host code synchronous. IREE
schedules for a GPU's queue: allocating and freeing are submissions of their own, from a pool that holds 64 MiB, and a
function may return while work still reads its arguments. Here, memory comes straight from the device's allocator,
which can keep it between calls, and the host waits for each submission.

It is run as a script and imports nothing of torchkiln, which keeps its start short.
"""

from __future__ import annotations

import ctypes
import itertools
import mmap
import os
import runpy
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from iree.compiler import api, ir
from iree.compiler.api import ctypes_dl

FRESH_RESULTS = "torchkiln.fresh"  # read by calling.py
# IREE's bits for a buffer's memory, and for its use: transfers, storage, and export, which keeps it out of the cache.
_DEVICE_LOCAL, _UNCACHED_USAGE = 0x30, 0x3 | 0xC00 | 0x10000
_DENORMAL_SWITCHES = "torchkiln.denormal_switches"  # from driver.py
_PHASES = ("start", "flow", "stream", "executable-sources", "executable-targets", "end")
_KEPT_PHASES = {
    "flow": "4-flow.mlir",
    "stream": "5-stream.mlir",
    "executable-targets": "6-llvm.mlir",
    "end": "7-vm.mlir",
}


def host_ops(op: Any) -> Iterator[Any]:
    for region in op.regions:
        for block in region.blocks:
            for child in list(block.operations):
                child = child.operation
                if child.name != "stream.cmd.execute":
                    yield from host_ops(child)
                yield child


def _create(name: str, operands: list[Any], result: Any = None, **attributes: Any) -> Any:
    op = ir.Operation.create(name, [] if result is None else [result], operands, attributes)
    return None if result is None else op.result


def _constant(value: int, type_: Any) -> Any:
    return _create("arith.constant", [], type_, value=ir.IntegerAttr.get(type_, value))


def _producer(value: Any) -> Any:
    return None if isinstance(value.owner, ir.Block) else value.owner.operation


def _size_class(size: Any) -> Any:
    """The allocator reuses only equal sizes, so dynamic ones are rounded up to a power of two."""
    if (producer := _producer(size)) is not None and producer.name == "arith.constant":
        return size
    wide = ir.IntegerType.get_signless(64)
    bits = _create("arith.subi", [_create("arith.index_cast", [size], wide), _constant(1, wide)], wide)
    for shift in (1, 2, 4, 8, 16, 32):
        bits = _create("arith.ori", [bits, _create("arith.shrui", [bits, _constant(shift, wide)], wide)], wide)
    return _create("arith.index_cast", [_create("arith.addi", [bits, _constant(1, wide)], wide)], size.type)


def _wait_for(timepoint: Any) -> None:
    i32, i64 = ir.IntegerType.get_signless(32), ir.IntegerType.get_signless(64)
    fence = _create("stream.timepoint.export", [timepoint], ir.Type.parse("!hal.fence"))
    status = _create("hal.fence.await", [_constant(-1, i32), fence], i32, flags=ir.IntegerAttr.get(i64, 0))
    _create("util.status.check_ok", [status])


def _allocate_directly(op: Any) -> None:
    attributes = {"uninitialized": ir.UnitAttr.get()}
    if "affinity" in op.attributes:
        attributes["affinity"] = op.attributes["affinity"]
    resource = op.results[0]
    size = _size_class(op.operands[0])
    resource.replace_all_uses_with(_create("stream.resource.alloc", [size], resource.type, **attributes))


def _allocate_zeros(op: Any) -> None:
    """Memory that bypasses the allocator's cache comes from calloc, whose pages are not resident until written."""
    i32, i64 = ir.IntegerType.get_signless(32), ir.IntegerType.get_signless(64)
    resource, size = op.results[0], op.operands[0]
    device = _create("hal.devices.get", [_constant(0, size.type)], ir.Type.parse("!hal.device"))
    allocator = _create("hal.device.allocator", [device], ir.Type.parse("!hal.allocator"))
    parameters = [_constant(-1, i64), _constant(_DEVICE_LOCAL, i32), _constant(_UNCACHED_USAGE, i32)]
    buffer = _create("hal.allocator.allocate", [allocator, *parameters, size], ir.Type.parse("!hal.buffer"))
    attributes = {"result_encoding": ir.TypeAttr.get(ir.Type.parse("tensor<?xi8>"))}
    if "affinity" in op.attributes:
        attributes["affinity"] = op.attributes["affinity"]
    resource.replace_all_uses_with(_create("stream.tensor.import", [buffer, size, size], resource.type, **attributes))


def zero_fills(op: Any) -> list[Any]:
    """The commands that clear a new allocation of state, if filling it is all that happens to it at first."""
    resource = op.results[0]
    executes = [use for use in resource.uses if use.owner.operation.name == "stream.cmd.execute"]
    if "variable" not in str(resource.type) or len(executes) != 1:
        return []
    inside = executes[0].owner.regions[0].blocks[0].arguments[executes[0].operand_number]
    commands = [use.owner.operation for use in inside.uses]
    if any(command.name != "stream.cmd.fill" for command in commands):
        return []
    patterns = (_producer(command.operands[len(command.operands) - 1]) for command in commands)
    return [command for command, pattern in zip(commands, patterns) if _is_zero(pattern)]


def _is_zero(op: Any) -> bool:
    value = op.attributes["value"] if op is not None and op.name == "arith.constant" else None
    return isinstance(value, ir.IntegerAttr) and value.value == 0


def _make_synchronous(function: Any) -> None:
    for op in host_ops(function):
        if op.name == "stream.cmd.execute":
            with op.location, ir.InsertionPoint.after(op):
                _wait_for(op.result)
        elif op.name in ("stream.resource.alloca", "stream.resource.dealloca"):
            with op.location, ir.InsertionPoint(op):
                if op.name == "stream.resource.alloca":
                    fills = zero_fills(op) if function.name == "util.initializer" else []
                    (_allocate_zeros if fills else _allocate_directly)(op)
                    for fill in fills:
                        fill.erase()
                done = op.results[len(op.results) - 1]
                awaited = [operand for operand in op.operands if operand.type == done.type]
                done.replace_all_uses_with(
                    awaited[0] if awaited else _create("stream.timepoint.immediate", [], done.type)
                )
            op.erase()


def _is_fresh(value: Any) -> bool:
    """Whether a result lies in memory that this call allocated for results."""
    while (op := _producer(value)) is not None:
        if op.name == "stream.timepoint.await":
            value = op.operands[ir.OpResult(value).result_number]
        elif op.name in ("stream.tensor.export", "stream.resource.subview"):
            value = op.operands[0]
        else:
            return op.name == "stream.resource.alloc" and "external" in str(value.type)
    return False


def _mark_fresh_results(function: Any) -> None:
    ops = list(host_ops(function))
    returns = [op for op in ops if op.name == "util.return"]
    keeps_results = any(op.name == "util.global.store" and "external" in str(op.operands[0].type) for op in ops)
    if len(returns) == 1 and not keeps_results:
        fresh = ",".join(str(index) for index, value in enumerate(returns[0].operands) if _is_fresh(value))
        reflection = {item.name: item.attr for item in function.attributes["iree.reflection"]}
        if fresh:
            reflection[FRESH_RESULTS] = ir.StringAttr.get(fresh)
        function.attributes["iree.reflection"] = ir.DictAttr.get(reflection)


def run_phases(invocation: Any, module: Any, first: str, last: str) -> None:
    # IREE's C API has these calls, and its Python wrapper lacks them.
    library: Any = ctypes_dl._dylib
    handle = ctypes.c_void_p(invocation._inv_p)
    library.ireeCompilerInvocationSetCompileFromPhase(handle, first.encode())
    library.ireeCompilerInvocationSetCompileToPhase(handle, last.encode())
    # Verifying every kernel after every pass would take half of the time. Once after them is enough.
    library.ireeCompilerInvocationSetVerifyIR(handle, ctypes.c_bool(False))
    if not invocation.execute() or not module.verify():
        os._exit(1)


def _rewrite_host_code(module: Any) -> None:
    for op in module.regions[0].blocks[0].operations:
        if op.operation.name in ("util.func", "util.initializer"):
            _make_synchronous(op.operation)
            if "iree.reflection" in op.attributes:
                _mark_fresh_results(op.operation)


def _keep_denormals(module: Any, children: Callable[..., Iterator[Any]]) -> None:
    """IREE runs each workgroup with the CPU set to flush denormal numbers, so the kernel turns that off meanwhile."""
    keep, flush, clobbered = module.attributes[_DENORMAL_SWITCHES]
    for variant in children(module, "hal.executable", "hal.executable.variant"):
        exported = {export.attributes["sym_name"].value for export in children(variant, "hal.executable.export")}
        for function in children(variant, "builtin.module", "llvm.func"):
            if function.attributes["sym_name"].value not in exported:
                continue
            blocks = function.regions[0].blocks
            ends = (block.operations[len(block.operations) - 1] for block in blocks)
            returns = [(end, flush) for end in ends if end.operation.name == "llvm.return"]
            for place, code in [(blocks[0].operations[0], keep), *returns]:
                with function.location, ir.InsertionPoint(place):
                    effects = ir.UnitAttr.get()
                    _create("llvm.inline_asm", [], asm_string=code, constraints=clobbered, has_side_effects=effects)


def _parse(invocation: Any, path: str) -> None:
    """The parser copies the weights, so the pages that it has read are dropped as it goes."""
    with open(path, "rb") as file:
        data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    # The Python wrapper of this call takes only bytes.
    handle, view = ctypes.c_void_p(), (ctypes.c_char * len(data)).from_buffer(data)
    session = invocation.session
    ctypes_dl._dylib.ireeCompilerSourceWrapBuffer(
        session._session_p, b"input", view, len(data), False, ctypes.byref(handle)
    )
    source = api.Source(session, handle, view)
    parsed = threading.Event()

    def drop_pages() -> None:
        while not parsed.wait(0.02):
            data.madvise(mmap.MADV_DONTNEED)
        data.madvise(mmap.MADV_DONTNEED)

    threading.Thread(target=drop_pages if hasattr(data, "madvise") else None, daemon=True).start()
    if not invocation.parse_source(source):
        os._exit(1)
    parsed.set()


def compile_to(
    final_phase: str, source: str, stages: str, flags: Sequence[str], rewrite_host_code: Callable[[Any], None]
) -> tuple[Any, Any]:
    """IREE's invocation, and its module at `final_phase`. The host code is rewritten after the stream phase."""
    api._initializeGlobalCL("iree-compile", *flags)
    session = api.Session()
    context = session.context
    invocation = session.invocation()
    invocation.enable_console_diagnostics()
    _parse(invocation, source)
    module = invocation.export_module()
    shortcut = runpy.run_path(os.path.join(os.path.dirname(__file__), "kernel_shortcut.py"))
    is_watched = any(word in flag.partition("=")[0] for flag in flags for word in ("dump", "print-ir"))
    is_short = shortcut["has_only_our_kernels"](module) and not is_watched  # what is shown should be whole
    with context:
        bodies = shortcut["set_bodies_aside"](module) if is_short and stages == "-" else []
    kept = _KEPT_PHASES if stages != "-" else {}
    needed = {"start", "stream", "executable-targets", final_phase, *kept, *["executable-sources"] * is_short}
    phases = _PHASES[: _PHASES.index(final_phase) + 1]
    for first, last in itertools.pairwise(phase for phase in phases if phase in needed):
        if not (is_short and first == "executable-sources"):
            run_phases(invocation, module, first, last)
        elif not shortcut["lower_to_llvm"](invocation, module, bodies):
            os._exit(1)
        if last == "stream":
            with context:
                rewrite_host_code(module)
        if last == "executable-targets" and _DENORMAL_SWITCHES in module.attributes:
            with context:
                _keep_denormals(module, shortcut["children"])
        if last in kept:
            with open(os.path.join(stages, kept[last]), "wb") as file:
                module.print(file=file, binary=True, large_elements_limit=64, large_resource_limit=0)
    return invocation, module


def main(source: str, destination: str, stages: str, *flags: str) -> None:
    invocation, _ = compile_to("end", source, stages, flags, _rewrite_host_code)
    output = api.Output.open_file(destination)
    invocation.output_vm_bytecode(output)
    output.keep().close()
    os._exit(0)  # freeing the IR would only take time


if __name__ == "__main__":
    main(*sys.argv[1:])
