"""Makes the kernels that IREE generates keep denormal numbers, as our own do."""

from __future__ import annotations

from typing import Any

from iree.compiler import ir

from torchkiln.runtime_bridge.compiling.ops import children, create

SWITCHES = "torchkiln.denormal_switches"  # on the module: assembly that keeps them, that flushes them, and its clobbers


def keep_denormals(module: Any) -> None:
    """IREE runs each workgroup with the CPU set to flush denormal numbers, so the kernel turns that off meanwhile."""
    keep, flush, clobbered = module.attributes[SWITCHES]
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
                    create("llvm.inline_asm", [], asm_string=code, constraints=clobbered, has_side_effects=effects)
