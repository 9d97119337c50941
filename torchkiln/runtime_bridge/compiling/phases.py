"""The compiler process of an artifact, which takes INPUT OUTPUT STAGES_FOLDER|- [iree-compile flags].

It runs IREE's passes, with the host code rewritten halfway, and our own kernels compiled beside it.
"""

from __future__ import annotations

import itertools
import mmap
import os
from collections.abc import Callable, Sequence
from typing import Any

from iree.compiler import api, ir

from torchkiln.common import withheld
from torchkiln.common.mlir_names import ALLOCATED
from torchkiln.runtime_bridge.compiling import denormals, host_passes, synchronous
from torchkiln.runtime_bridge.compiling.invocations import parse, run_phases
from torchkiln.runtime_bridge.compiling.ops import children
from torchkiln.runtime_bridge.compiling.separate_kernels import SeparateKernels
from torchkiln.runtime_bridge.compiling.settings import Settings, announce

_PHASES = ("start", "flow", "stream", "executable-targets")
_KEPT_PHASES = {
    "flow": "4-flow.mlir",
    "stream": "5-stream.mlir",
    "executable-targets": "6-llvm.mlir",
    "end": "7-vm.mlir",
}


def _keep(module: Any, phase: str, stages: str) -> None:
    if stages != "-" and phase in _KEPT_PHASES:
        with open(os.path.join(stages, _KEPT_PHASES[phase]), "wb") as file:
            module.print(file=file, binary=True, large_elements_limit=64, large_resource_limit=0)


def _put_in_blanks(module: Any, may_shorten: bool) -> None:
    """Private pages that are only read take no memory."""
    in_initializers = children(module, "util.initializer", "util.buffer.constant")
    for op in [*children(module, "util.global"), *in_initializers]:
        if withheld.ATTRIBUTE in op.attributes:
            number, size = op.attributes[withheld.ATTRIBUTE]
            size = min(size, withheld.LONGEST_BLANK) if may_shorten and ALLOCATED in module.attributes else size
            blank = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
            blank.write(withheld.marker(number))
            is_global = op.name == "util.global"
            tensor = op.attributes["type"].value if is_global else ir.Type.parse(f"tensor<{size}xi8>")
            value = ir.DenseResourceElementsAttr.get_from_buffer(blank, f"blank{number}", tensor, 64)
            op.attributes["initial_value" if is_global else "value"] = value
            del op.attributes[withheld.ATTRIBUTE]


def compile_to_llvm(
    settings: Settings,
    source: str,
    stages: str,
    flags: Sequence[str],
    rewrite_host_code: Callable[[Any], None],
    is_artifact: bool = False,
) -> tuple[Any, Any, SeparateKernels | None]:
    """IREE's invocation, its module at the phase "executable-targets", and the kernels whose objects it still needs."""
    api._initializeGlobalCL("iree-compile", *flags)
    session = api.Session()
    context = session.context
    context.enable_multithreading(False)  # which a forked process could not go on with
    kernels = SeparateKernels(session, settings, flags)
    announce("read")
    invocation = session.invocation()
    invocation.enable_console_diagnostics()
    parse(invocation, source)
    module = invocation.export_module()
    shows_passes = any("print-ir" in flag or "threading" in flag for flag in flags)
    context.enable_multithreading(settings.cores > 1 and not (kernels.count or shows_passes))
    announce("host code")
    with context:
        _put_in_blanks(module, is_artifact)
        if ALLOCATED in module.attributes:
            host_passes.to_targets(invocation, module, rewrite_host_code)
        else:
            _run_standard_pipeline(invocation, module, stages, rewrite_host_code)
    return invocation, module, kernels if kernels.count else None


def _run_standard_pipeline(invocation: Any, module: Any, stages: str, rewrite_host_code: Callable[[Any], None]) -> None:
    for first, last in itertools.pairwise(phase for phase in _PHASES if phase != "flow" or stages != "-"):
        run_phases(invocation, module, first, last)
        if last == "stream":
            rewrite_host_code(module)
        if last == "executable-targets" and denormals.SWITCHES in module.attributes:
            denormals.keep_denormals(module)
        _keep(module, last, stages)


def main(settings: Settings, source: str, destination: str, stages: str, *flags: str) -> None:
    invocation, module, kernels = compile_to_llvm(
        settings, source, stages, flags, synchronous.rewrite_host_code, is_artifact=True
    )
    if ALLOCATED in module.attributes:
        finish_kernels = kernels.attach_objects if kernels else lambda _: announce("machine code")
        with module.context:
            host_passes.to_bytecode(invocation, module, finish_kernels)
    else:
        announce("machine code")
        run_phases(invocation, module, "executable-targets", "end")
    _keep(module, "end", stages)
    announce("write")
    output = api.Output.open_file(destination)
    invocation.output_vm_bytecode(output)
    output.keep().close()
    os._exit(0)  # freeing the IR would only take time
