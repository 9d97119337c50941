"""The passes of IREE's that the host code of a tuned module needs.

IREE's own pipeline cleans up after nearly every step, some thirty times in all, and that takes five sixths of its time.
Our host code is only dispatches, sizes and checks, and is already in order. So these lists keep IREE's steps that lower
it, and clean up only where the next step needs constants folded.
"""

from __future__ import annotations

from typing import Any

from iree.compiler import ir

from torchkiln.runtime_bridge.compiling.invocations import LINK, run_passes, run_phases
from torchkiln.runtime_bridge.compiling.ops import children


def _in_functions(*passes: str) -> str:
    return ", ".join(f"{kind}({', '.join(passes)})" for kind in ("util.func", "util.initializer"))


_TIDY = _in_functions("canonicalize", "cse")
# A global's size and offset are globals too, until this finds that they are constants.
_FOLD_GLOBALS = f"iree-util-fold-globals, {_in_functions('iree-util-simplify-global-accesses')}, {_TIDY}"

TO_STREAM = ", ".join(
    [
        "iree-global-opt-expand-tensor-shapes",
        _in_functions(
            "iree-dispatch-creation-convert-tensor-to-flow",
            "iree-flow-initialize-empty-tensors",
            "iree-flow-capture-dynamic-dims",
            "iree-flow-canonicalize",
            "cse",
            "iree-flow-cleanup-tensor-shapes",
        ),
        "iree-util-attribute-call-graph, iree-stream-conversion",
        _in_functions("iree-stream-encode-host-tensors", "canonicalize"),
        "iree-util-fold-globals, iree-util-combine-initializers",
        _in_functions("iree-util-simplify-global-accesses", "canonicalize", "cse"),
        _in_functions("iree-stream-materialize-copy-on-write", "canonicalize"),
        "iree-stream-elide-async-copies",
        _in_functions("canonicalize", "iree-stream-emplace-allocations"),
        "iree-stream-refine-usage",
        _in_functions("canonicalize"),
        "iree-stream-elide-async-copies",
        _TIDY,
        _in_functions("iree-stream-schedule-execution", "iree-stream-schedule-concurrency"),
        "iree-stream-sync-initializers, iree-stream-propagate-timepoints, iree-stream-materialize-builtins",
        _in_functions("canonicalize"),
        _FOLD_GLOBALS,
        "iree-stream-schedule-allocation",
        _in_functions("iree-stream-pack-constants", "iree-stream-layout-slices", "canonicalize"),
        "iree-util-propagate-subranges",
        _in_functions("canonicalize"),
        _FOLD_GLOBALS,
        "iree-util-fuse-globals, iree-stream-automatic-reference-counting",
        _in_functions("iree-stream-reuse-allocations", "convert-scf-to-cf", "cse"),
        "iree-stream-fuse-dispatch-bindings, iree-stream-pack-dispatch-operands",
        _TIDY,
        "iree-stream-fold-uniform-operands, symbol-dce",
    ]
)
TO_SOURCES = f"{_in_functions('canonicalize')}, iree-hal-materialize-interfaces, iree-hal-prune-executables"
_TO_HAL = ", ".join(
    [
        "iree-hal-conversion, iree-hal-outline-memoize-regions",
        _TIDY,
        LINK,
        "hal.executable(hal.executable.variant(iree-hal-hoist-executable-objects))",
        "iree-hal-resolve-export-ordinals, iree-hal-materialize-resource-caches, iree-hal-resolve-topology-queries",
        "iree-hal-memoize-device-selection, iree-hal-memoize-device-queries",
        _in_functions("canonicalize", "cse", "iree-util-simplify-global-accesses"),
    ]
)
_TO_VM = ", ".join(
    [
        "inline, symbol-dce, iree-util-combine-initializers",
        _in_functions("convert-scf-to-cf", "iree-affine-expand-index-ops", "iree-lower-affine"),
        "iree-util-propagate-subranges",
        _TIDY,
        "iree-vm-conversion{index-bits=64}",
        """vm.module(
          iree-vm-reify-rodata-tables, iree-vm-hoist-inlined-rodata, iree-vm-deduplicate-rodata,
          iree-vm-resolve-rodata-loads, iree-vm-global-initialization, canonicalize, cse, symbol-dce,
          iree-vm-drop-empty-module-initializers, iree-vm-annotate-functions, iree-vm-convert-to-yieldable-calls,
          iree-vm-drop-optimization-barriers, iree-vm-materialize-ref-discards
        )""",
    ]
)


def to_bytecode(invocation: Any, module: Any) -> None:
    """Takes the module from IREE's phase "executable-targets" to its end."""
    run_passes(invocation, _TO_HAL)
    _finish_devices_and_executables(invocation, module)
    run_passes(invocation, _TO_VM)


def _finish_devices_and_executables(invocation: Any, module: Any) -> None:
    """Only IREE's whole phase can reach the passes for these. It runs with all else taken out of the module."""
    body = module.regions[0].blocks[0]
    devices = [op for op in children(module, "util.global") if str(op.attributes["type"].value) == "!hal.device"]
    staying = [*devices, *children(module, "hal.executable")]
    others = [view.operation for view in body.operations if view.operation not in staying]
    for op in others:
        op.detach_from_parent()
    for op in staying:  # or they would be dropped as unused
        op.attributes["sym_visibility"] = ir.StringAttr.get("public")
    run_phases(invocation, module, "executable-targets", "hal")
    for op in [*children(module, "util.global"), *children(module, "hal.executable")]:
        op.attributes["sym_visibility"] = ir.StringAttr.get("private")
    for op in others:
        body.append(op)
