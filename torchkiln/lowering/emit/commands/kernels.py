"""Emits each distinct kernel as soon as it is planned, and sends them off in batches to become machine code."""

from __future__ import annotations

from collections.abc import Callable, Collection

from iree.compiler import ir

from torchkiln.common.timing import timed
from torchkiln.lowering.emit.builder import make
from torchkiln.lowering.emit.executables import Body, Interface, emit_executable, entry_point, executable, kernel_name
from torchkiln.lowering.ir.routine import Routine
from torchkiln.lowering.ir.steps import Dispatch

TakeKernels = Callable[[ir.Module], None]

_BATCH_WEIGHT = 1800  # which takes LLVM about a quarter of a second
_STUBS = "kernels"


class Kernels:
    def __init__(self, take: TakeKernels) -> None:
        self._take, self._batch, self._weight, self._has_sent = take, ir.Module.create(), 0, False
        self._bodies: dict[Routine, Body] = {}
        self._names: dict[str, str] = {}  # by digest
        self._interfaces: dict[str, Interface] = {}  # by name
        self._of_steps: dict[Dispatch, tuple[str, Interface]] = {}

    def of(self, step: Dispatch) -> tuple[str, Interface]:
        """The name of its kernel, and what that takes."""
        if step not in self._of_steps:
            interface = Interface(step, self._bodies, is_command=True)
            if interface.digest not in self._names:
                self._names[interface.digest] = self._emit(step, interface)
            self._of_steps[step] = self._names[interface.digest], interface
        return self._of_steps[step]

    @timed("emit kernels")
    def _emit(self, step: Dispatch, interface: Interface) -> str:
        self._interfaces[name := kernel_name(step, len(self._names))] = interface
        with ir.InsertionPoint(self._batch.body), ir.Location.unknown():
            emit_executable(name, step.routine, interface, None)
        self._weight += interface.weight
        if self._weight >= _BATCH_WEIGHT:
            self._send()
        return name

    def _send(self) -> None:
        self._take(self._batch)
        self._batch, self._weight, self._has_sent = ir.Module.create(), 0, True

    def finish(self, module: ir.Module, used: Collection[str]) -> None:
        """Gives the module a stub for each kernel; or the kernels, if they are too few to be worth a process."""
        if not self._has_sent:
            for op in [op for op in self._batch.body.operations if op.attributes["sym_name"].value in used]:
                module.body.append(op)
            return
        if self._weight:
            self._send()
        with ir.InsertionPoint(module.body), executable(_STUBS, used):
            for name in used:
                with ir.InsertionPoint(entry_point(name, self._interfaces[name])):
                    make("func.return")

    def reference(self, name: str) -> ir.Attribute:
        """How a dispatch names the kernel, after `finish`."""
        return ir.SymbolRefAttr.get([_STUBS if self._has_sent else name, name])
