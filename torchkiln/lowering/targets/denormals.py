"""Keeping denormal numbers in a kernel. IREE runs every kernel with the CPU set to flush them to zero."""

from __future__ import annotations

from dataclasses import dataclass

from iree.compiler import ir

from torchkiln.common.cpus import DENORMAL_SWITCHES, Cpu
from torchkiln.lowering.emit.arithmetic import Arithmetic, Value
from torchkiln.lowering.emit.builder import make, text
from torchkiln.lowering.ir.dtypes import int32
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.routine import Action, Routine, Statement
from torchkiln.lowering.ir.scalar import const, local, node


@dataclass(frozen=True)
class _Assembly:
    code: str
    clobbered: str

    def __call__(self, math: Arithmetic, unused: Value) -> Value:
        attributes = {"asm_string": text(self.code), "constraints": text(self.clobbered)}
        make("llvm.inline_asm", has_side_effects=ir.UnitAttr.get(), **attributes)
        return unused


def keep_denormals(routine: Routine, cpu: Cpu) -> Routine:
    """Makes each workgroup turn flushing off as it starts, and on again as it ends."""
    switches = DENORMAL_SWITCHES[cpu.architecture]

    def running(code: str) -> Statement:
        assembly = node(Opcode.INTRINSIC, int32, (const(0, int32),), detail=_Assembly(code, switches.clobbered))
        return Statement(Action.BIND, (local(int32), assembly))

    routine.body = [running(switches.keep), *routine.body, running(switches.flush)]
    return routine
