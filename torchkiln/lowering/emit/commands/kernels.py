"""Emits each distinct kernel as soon as it is planned, and sends them off in batches to become machine code."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Collection

from iree.compiler import ir

from torchkiln.common.timing import timed
from torchkiln.lowering.emit.builder import make
from torchkiln.lowering.emit.executables import Body, Interface, emit_executable, entry_point, executable, kernel_name
from torchkiln.lowering.ir.routine import Routine
from torchkiln.lowering.ir.steps import Dispatch

TakeKernels = Callable[[ir.Module], None]

# LLVM takes a quarter of a second for a short batch, and a fifth of that for any batch. So the middle ones are longer.
_SHORT_BATCH, _LONG_BATCH = 1800, 4000
_STUBS = "kernels"


class Kernels:
    def __init__(self, take: TakeKernels) -> None:
        self._take, self._unsent, self._sent_weight = take, ir.Module.create(), 0
        self._weights: list[int] = []  # of the kernels in `_unsent`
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
        with ir.InsertionPoint(self._unsent.body), ir.Location.unknown():
            emit_executable(name, step.routine, interface, None)
        self._weights.append(interface.weight)
        if sum(self._weights) >= min(_SHORT_BATCH + self._sent_weight // 3, _LONG_BATCH):
            self._send(len(self._weights))
        return name

    def _send(self, count: int) -> None:
        batch = ir.Module.create()
        for op in list(self._unsent.body.operations)[:count]:
            batch.body.append(op)
        self._take(batch)
        self._sent_weight += sum(self._weights[:count])
        del self._weights[:count]

    def finish(self, module: ir.Module, used: Collection[str]) -> None:
        """Gives the module a stub for each kernel; or the kernels, if they are too few to be worth a process."""
        if not self._sent_weight:
            for op in [op for op in self._unsent.body.operations if op.attributes["sym_name"].value in used]:
                module.body.append(op)
            return
        while self._weights:  # in short batches, so that all cores end together
            self._send(1 + bisect.bisect([*itertools.accumulate(self._weights)], _SHORT_BATCH * 2 // 3))
        with ir.InsertionPoint(module.body), executable(_STUBS, used):
            for name in used:
                with ir.InsertionPoint(entry_point(name, self._interfaces[name])):
                    make("func.return")

    def reference(self, name: str) -> ir.Attribute:
        """How a dispatch names the kernel, after `finish`."""
        return ir.SymbolRefAttr.get([_STUBS if self._sent_weight else name, name])
