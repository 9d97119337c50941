"""From the torch dialect to linalg (portable), or to our own kernels (tuned for one CPU)."""

from __future__ import annotations

import contextlib
import gc
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
from iree.compiler.ir import Module

from torchkiln.common.cpus import Cpu, cpu_for
from torchkiln.common.signature import KernelRecord, Signature
from torchkiln.errors import ArgumentError
from torchkiln.lowering.conversion import driver
from torchkiln.lowering.emit.abi import emit_module
from torchkiln.lowering.emit.records import kernel_records
from torchkiln.lowering.ir.program import Parameter, Program
from torchkiln.lowering.ir.steps import Plan
from torchkiln.lowering.passes.pipeline import PASSES, Lowering
from torchkiln.lowering.passes.planning import Constants
from torchkiln.lowering.passes.printer import printed
from torchkiln.lowering.registry import supported_ops

__all__ = ["Lowered", "Parameter", "Program", "convert", "cpu_of", "emit", "plan", "supported_ops"]

_DEEPEST = 20_000  # frames; expressions are walked recursively

# Takes the name of a pass, and the methods as text after it.
Observer = Callable[[str, str], None]


@dataclass
class Lowered:
    module: Module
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


def cpu_of(architecture: str, features: frozenset[str], precision: str = "f32") -> Cpu | None:
    """What the kernels may use, or None if the target gets portable linalg."""
    cpu = cpu_for(architecture, features)
    if precision == "bf16" and not (cpu and cpu.bfloat16_dot):
        raise ArgumentError(
            'precision="bf16" needs a target with bf16 dot products (AVX-512 BF16, or BF16 on Arm), which this one '
            'lacks; compile with precision="f32", or for such a target'
        )
    return cpu if cpu is None or precision == "bf16" else replace(cpu, bfloat16_dot=None)


@_on_large_graphs()
def convert(
    module: Module,
    tensors: Mapping[str, np.ndarray],
    signature: Signature,
    parameters: Mapping[int, Parameter] | None = None,
) -> Program:
    """Runs the patterns. `tensors` holds the data of the module's resources and the initial state."""
    return driver.convert(module, tensors, signature, parameters or {})


@_on_large_graphs()
def plan(program: Program, cpu: Cpu | None, observe: Observer | None = None, share_weights: bool = False) -> list[Plan]:
    """Runs each pass on all methods. With `share_weights`, large constants are left to be packed at load."""
    constants = Constants(share_weights)
    methods = [Lowering(program, function, cpu, constants) for function in program.functions]
    if observe:
        observe("patterns", "".join(map(printed, methods)))
    for run in PASSES:
        for method in methods:
            run(method)
        if observe:
            observe(run.__name__, "".join(map(printed, methods)))
    return [method.plan for method in methods if method.plan]


@_on_large_graphs()
def emit(program: Program, cpu: Cpu | None, observe: Observer | None = None, share_weights: bool = False) -> Lowered:
    module, hosts = emit_module(program, plan(program, cpu, observe, share_weights), is_tuned=cpu is not None)
    return Lowered(module, {name: kernel_records(host) for name, host in hosts.items()} if cpu else {})
