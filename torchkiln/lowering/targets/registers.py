"""Emptying the vector registers.

LLVM keeps an epilogue's constants in registers through a product's loop, and would rather spill one of the sums.
"""

from __future__ import annotations

from dataclasses import dataclass

from iree.compiler import ir

from torchkiln.common.cpus import Cpu
from torchkiln.lowering.emit.arithmetic import Arithmetic, Value
from torchkiln.lowering.emit.builder import make, text
from torchkiln.lowering.ir.dtypes import int32
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.routine import Routine
from torchkiln.lowering.ir.scalar import const, node


@dataclass(frozen=True)
class _Clobber:
    count: int

    def __call__(self, math: Arithmetic, unused: Value) -> Value:
        names = ",".join(f"~{{xmm{number}}}" for number in range(self.count))
        make("llvm.inline_asm", asm_string=text(""), constraints=text(names), has_side_effects=ir.UnitAttr.get())
        return unused


def free_vector_registers(routine: Routine, cpu: Cpu) -> None:
    """Costs no instruction. CPUs with more registers have room for the constants, and get nothing."""
    if cpu.architecture == "x86_64" and cpu.registers <= 16:
        routine.bind(node(Opcode.INTRINSIC, int32, (const(0, int32),), detail=_Clobber(cpu.registers)))
