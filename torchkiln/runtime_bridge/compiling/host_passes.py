"""The passes of IREE's that our own commands need.

IREE's own pipeline cleans up after nearly every step, some thirty times in all, and that takes five sixths of its time.
These lists keep the steps that lower the code, and clean up only where the next step needs constants folded.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator
from typing import Any

from iree.compiler import ir

from torchkiln.runtime_bridge.compiling.invocations import LINK, TO_SOURCES, lower_our_kernels, run_passes, run_phases
from torchkiln.runtime_bridge.compiling.ops import children


def _in_functions(*passes: str) -> str:
    return ", ".join(f"{kind}({', '.join(passes)})" for kind in ("util.func", "util.initializer"))


_TIDY = _in_functions("canonicalize", "cse")
_TO_HAL = ", ".join(
    [
        "iree-hal-conversion, iree-hal-outline-memoize-regions",
        _TIDY,
        LINK,
        "iree-hal-resolve-export-ordinals, iree-hal-materialize-resource-caches, iree-hal-resolve-topology-queries",
        "iree-hal-memoize-device-queries",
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


@contextlib.contextmanager
def _only(module: Any, staying: Collection[Any]) -> Iterator[None]:
    """Only IREE's whole phases can reach the passes for devices and executables. They run with all else taken out."""
    body = module.regions[0].blocks[0]
    others = [view.operation for view in body.operations if view.operation not in staying]
    for op in others:
        op.detach_from_parent()
    yield
    for op in others:
        body.append(op)


def to_targets(invocation: Any, module: Any, rewrite_host_code: Callable[[Any], None]) -> None:
    """Takes the module to IREE's phase "executable-targets"."""
    with _only(module, ()):
        run_phases(invocation, module, "start", "preprocessing")  # which adds the device
    run_passes(invocation, "iree-import-public")
    rewrite_host_code(module)
    run_passes(invocation, f"{_in_functions('convert-scf-to-cf')}, {TO_SOURCES}")
    lower_our_kernels(invocation)


def to_bytecode(invocation: Any, module: Any, finish_kernels: Callable[[Any], None]) -> None:
    """Takes the module from IREE's phase "executable-targets" to its end."""
    run_passes(invocation, _TO_HAL)
    finish_kernels(module)
    _finish_devices_and_executables(invocation, module)
    run_passes(invocation, _TO_VM)


def _finish_devices_and_executables(invocation: Any, module: Any) -> None:
    devices = [op for op in children(module, "util.global") if str(op.attributes["type"].value) == "!hal.device"]
    with _only(module, staying := [*devices, *children(module, "hal.executable")]):
        for op in staying:  # or they would be dropped as unused
            op.attributes["sym_visibility"] = ir.StringAttr.get("public")
        run_phases(invocation, module, "executable-targets", "hal")
        for op in [*children(module, "util.global"), *children(module, "hal.executable")]:
            op.attributes["sym_visibility"] = ir.StringAttr.get("private")
