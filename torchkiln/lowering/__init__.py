"""From the torch dialect to linalg (portable), or to our own kernels (tuned for one CPU)."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
from iree.compiler.ir import Context, Location, Module

from torchkiln.common import collector
from torchkiln.common.cpus import Cpu, cpu_for
from torchkiln.common.panels import Panels
from torchkiln.common.signature import KernelRecord, Signature
from torchkiln.common.timing import timed
from torchkiln.errors import ArgumentError
from torchkiln.lowering.conversion import driver
from torchkiln.lowering.emit.abi import emit_module
from torchkiln.lowering.emit.commands import module as commands
from torchkiln.lowering.emit.commands.kernels import Kernels, TakeKernels
from torchkiln.lowering.emit.host_values import HostValues
from torchkiln.lowering.emit.records import kernel_records
from torchkiln.lowering.ir.backend import current_backend
from torchkiln.lowering.ir.program import Parameter, Program, setting
from torchkiln.lowering.ir.repeats import built_routines
from torchkiln.lowering.ir.steps import Plan
from torchkiln.lowering.passes.pipeline import PASSES, Lowering
from torchkiln.lowering.passes.planning import Constants
from torchkiln.lowering.passes.printer import printed
from torchkiln.lowering.registry import supported_ops

__all__ = ["Lowered", "Parameter", "Program", "TakeKernels", "convert", "cpu_of", "emit", "plan", "supported_ops"]

_DEEPEST = 20_000  # frames; expressions are walked recursively
_process_settings = threading.RLock()  # two threads would undo each other's changes to them

# Takes the name of a pass, and the methods as text after it.
Observer = Callable[[str, str], None]


@dataclass
class Lowered:
    module: Module
    kernels: dict[str, list[KernelRecord]]
    panels: list[Panels]


@contextlib.contextmanager
def _on_large_graphs() -> Iterator[None]:
    with _process_settings, collector.paused():
        limit = sys.getrecursionlimit()
        sys.setrecursionlimit(max(limit, _DEEPEST))
        try:
            yield
        finally:
            sys.setrecursionlimit(limit)


def cpu_of(architecture: str, features: frozenset[str], precision: str = "f32") -> Cpu | None:
    """What the kernels may use, or None if the target gets portable linalg."""
    cpu = cpu_for(architecture, features)
    if precision == "bf16" and not (cpu and cpu.bfloat16_dot):
        raise ArgumentError(
            'precision="bf16" needs a target with bf16 dot products (AVX-512 BF16, or BF16 on Arm), which this one '
            'lacks; compile with precision="f32", or for such a target'
        )
    return cpu if cpu is None or precision == "bf16" else replace(cpu, bfloat16_dot=None)


@timed("patterns")
@_on_large_graphs()
def convert(
    module: Module,
    tensors: Mapping[str, np.ndarray],
    signature: Signature,
    parameters: Mapping[int, Parameter] | None = None,
    portable: bool = False,
    is_saved: bool = False,
) -> Program:
    """Runs the patterns, for our kernels or for `portable` linalg. Planning changes the program, so it serves once.

    `tensors` holds the data of the module's resources and the initial state.
    Linalg that `is_saved` goes to stock tools.
    """
    return driver.convert(module, tensors, signature, parameters or {}, portable, is_saved)


def plan(program: Program, cpu: Cpu | None, observe: Observer | None = None, share_weights: bool = False) -> list[Plan]:
    """Runs each pass on all methods. With `share_weights`, large constants are left to be packed at load."""
    return _plan(program, cpu, observe, Constants(share_weights))


@_on_large_graphs()
def _plan(program: Program, cpu: Cpu | None, observe: Observer | None, constants: Constants) -> list[Plan]:
    assert program.backend.is_portable == (cpu is None), "the program was converted for the other back end"
    methods = [Lowering(program, function, cpu, constants) for function in program.functions]
    if observe:
        observe("patterns", "".join(map(printed, methods)))
    with setting(built_routines, {}), setting(current_backend, program.backend):  # passes make expressions too
        for run in PASSES:
            with timed(run.__name__):
                for method in methods:
                    run(method)
            if observe:
                observe(run.__name__, "".join(map(printed, methods)))
    return [method.plan for method in methods if method.plan]


@_on_large_graphs()
def emit(
    program: Program, cpu: Cpu | None, share_weights: bool = False, take_kernels: TakeKernels | None = None
) -> Lowered:
    """With `take_kernels`, a tuned module is only for our own compiler process, which gets its kernels from that."""
    lent = {slot: each for slot, each in program.parameters.items() if each.is_lent and each.read_only}
    constants = Constants(share_weights, lent)
    hosts: Mapping[str, HostValues]
    if cpu and take_kernels:
        with Context(), Location.unknown():
            early = Kernels(take_kernels)
            constants.on_dispatch = early.of
            plans = _plan(program, cpu, None, constants)
            with timed("emit"):
                module, hosts = commands.emit_module(program, plans, early)
    else:
        plans = _plan(program, cpu, None, constants)
        with timed("emit"):
            module, hosts = emit_module(program, plans)
    kernels = {name: kernel_records(host) for name, host in hosts.items()} if cpu else {}
    return Lowered(module, kernels, list(constants.panels))
