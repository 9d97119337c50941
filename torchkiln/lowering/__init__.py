"""From the torch dialect to linalg (portable), or to our own kernels (tuned for one CPU)."""

from __future__ import annotations

import contextlib
import gc
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from iree.compiler import ir

from torchkiln.common.signature import KernelRecord
from torchkiln.lowering import driver
from torchkiln.lowering.abi import emit_module
from torchkiln.lowering.ir.program import Program
from torchkiln.lowering.portable.planner import PortablePlanner
from torchkiln.lowering.records import kernel_records
from torchkiln.lowering.registry import supported_ops
from torchkiln.lowering.tuned.dots import with_precision
from torchkiln.lowering.tuned.machine import machine_for
from torchkiln.lowering.tuned.planner import TunedPlanner

__all__ = ["Lowered", "Program", "convert", "emit", "emit_portable", "supported_ops"]

_DEEPEST = 20_000  # frames; expressions are walked recursively


@dataclass
class Lowered:
    module: ir.Module
    kernels: dict[str, list[KernelRecord]]


@contextlib.contextmanager
def _on_large_graphs() -> Iterator[None]:
    limit, collects = sys.getrecursionlimit(), gc.isenabled()
    sys.setrecursionlimit(max(limit, _DEEPEST))
    gc.disable()  # its passes over a large graph would make the time grow faster than the model
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)
        if collects:
            gc.enable()


@_on_large_graphs()
def convert(module: ir.Module, tensors: Mapping[str, np.ndarray]) -> Program:
    """Runs the patterns. `tensors` holds the data of the module's resources and the initial state."""
    return driver.convert(module, tensors)


@_on_large_graphs()
def emit_portable(program: Program) -> ir.Module:
    return emit_module(program, PortablePlanner())[0]


@_on_large_graphs()
def emit(program: Program, architecture: str, features: frozenset[str], precision: str = "f32") -> Lowered:
    """Tuned kernels where we have them for this CPU, and portable linalg elsewhere."""
    machine = with_precision(machine_for(architecture, features), precision)
    if machine is None:
        return Lowered(emit_portable(program), {})
    module, hosts = emit_module(program, TunedPlanner(machine, precision))
    return Lowered(module, {name: kernel_records(host) for name, host in hosts.items()})
