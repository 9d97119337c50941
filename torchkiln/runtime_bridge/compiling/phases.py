"""The compiler process of an artifact, which takes INPUT OUTPUT STAGES_FOLDER|- [iree-compile flags].

It runs IREE's standard pipeline, with the host code rewritten halfway, and our own kernels compiled beside it.
"""

from __future__ import annotations

import itertools
import mmap
import os
from collections.abc import Callable, Sequence
from typing import Any

from iree.compiler import api, ir

from torchkiln.common import withheld
from torchkiln.runtime_bridge.compiling import denormals, synchronous
from torchkiln.runtime_bridge.compiling.invocations import lower_our_kernels, parse, run_phases
from torchkiln.runtime_bridge.compiling.ops import children, name_of
from torchkiln.runtime_bridge.compiling.separate_kernels import SeparateKernels
from torchkiln.runtime_bridge.compiling.settings import Settings, announce

TUNED = "torchkiln.tuned"  # on a module that has only our own kernels

_PHASES = ("start", "flow", "stream", "executable-sources", "executable-targets")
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


def _put_in_blanks(module: Any) -> None:
    """Private pages that are only read take no memory."""
    for op in children(module, "util.global"):
        if withheld.ATTRIBUTE in op.attributes:
            number, size = op.attributes[withheld.ATTRIBUTE]
            blank = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
            blank.write(withheld.marker(number))
            tensor = op.attributes["type"].value
            value = ir.DenseResourceElementsAttr.get_from_buffer(blank, name_of(op), tensor, 64, context=module.context)
            op.attributes["initial_value"] = value
            del op.attributes[withheld.ATTRIBUTE]


def compile_to_llvm(
    settings: Settings, source: str, stages: str, flags: Sequence[str], rewrite_host_code: Callable[[Any], None]
) -> tuple[Any, Any, SeparateKernels | None]:
    """IREE's invocation, its module at the phase "executable-targets", and the kernels whose objects it still needs."""
    announce("read")
    api._initializeGlobalCL("iree-compile", *flags)
    session = api.Session()
    context = session.context
    context.enable_multithreading(False)  # until the process has forked
    invocation = session.invocation()
    invocation.enable_console_diagnostics()
    parse(invocation, source)
    module = invocation.export_module()
    is_watched = any(word in flag.partition("=")[0] for flag in flags for word in ("dump", "print-ir"))
    is_short = TUNED in module.attributes and not is_watched  # what is shown should be whole
    kernels = SeparateKernels.start(session, module, settings, flags) if is_short and stages == "-" else None
    context.enable_multithreading(settings.cores > 1 and not any("print-ir" in f or "threading" in f for f in flags))
    announce("plan memory and lower")
    _put_in_blanks(module)
    needed = {"start", "stream", "executable-targets", *["flow"] * (stages != "-"), *["executable-sources"] * is_short}
    for first, last in itertools.pairwise(phase for phase in _PHASES if phase in needed):
        with context:
            if first != "executable-sources":
                run_phases(invocation, module, first, last)
            elif kernels:
                kernels.lower_stubs(invocation)
            else:
                lower_our_kernels(invocation)
            if last == "stream":
                rewrite_host_code(module)
            if last == "executable-targets" and denormals.SWITCHES in module.attributes:
                denormals.keep_denormals(module)
        _keep(module, last, stages)
    return invocation, module, kernels


def main(settings: Settings, source: str, destination: str, stages: str, *flags: str) -> None:
    invocation, module, kernels = compile_to_llvm(settings, source, stages, flags, synchronous.rewrite_host_code)
    if kernels:
        kernels.attach_objects()
    announce("link" if kernels else "machine code")
    run_phases(invocation, module, "executable-targets", "end")
    _keep(module, "end", stages)
    announce("write")
    output = api.Output.open_file(destination)
    invocation.output_vm_bytecode(output)
    output.keep().close()
    os._exit(0)  # freeing the IR would only take time
