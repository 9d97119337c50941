"""Keeping a tile's sums in registers, where LLVM would rather spill them than something else."""

from __future__ import annotations

from dataclasses import dataclass

from iree.compiler import ir

from torchkiln.common.cpus import Cpu
from torchkiln.lowering.emit.arithmetic import Arithmetic, Value
from torchkiln.lowering.emit.builder import make, one, text
from torchkiln.lowering.emit.intrinsics import opaque
from torchkiln.lowering.ir.dtypes import int32, int64
from torchkiln.lowering.ir.index import Size
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.routine import Routine
from torchkiln.lowering.ir.scalar import Scalar, const, node, scalar


@dataclass(frozen=True)
class _Clobber:
    count: int

    def __call__(self, math: Arithmetic, unused: Value) -> Value:
        names = ",".join(f"~{{xmm{number}}}" for number in range(self.count))
        make("llvm.inline_asm", asm_string=text(""), constraints=text(names), has_side_effects=ir.UnitAttr.get())
        return unused


def free_vector_registers(routine: Routine, cpu: Cpu) -> None:
    """Evicts an epilogue's constants before a product's loop, at no cost. Larger register files have room for them."""
    if cpu.architecture == "x86_64" and cpu.registers <= 16:
        routine.bind(node(Opcode.INTRINSIC, int32, (const(0, int32),), detail=_Clobber(cpu.registers)))


@dataclass(frozen=True)
class _Pin:
    register_class: str

    def __call__(self, math: Arithmetic, value: Value) -> Value:
        attributes = {"asm_string": text(""), "constraints": text(f"={self.register_class},0")}
        held = one("llvm.inline_asm", value.ir.type, value.ir, has_side_effects=ir.UnitAttr.get(), **attributes)
        return Value(held, value.lanes)


def pinned(routine: Routine, cpu: Cpu, vector: Scalar) -> Scalar:
    """One register's value, computed at this point. LLVM would reorder a long block until its sums no longer fit."""
    pin = _Pin("v" if cpu.architecture == "x86_64" else "w")
    return routine.bind(node(Opcode.INTRINSIC, vector.dtype, (vector,), detail=pin))


def _fenced(math: Arithmetic, index: Value) -> Value:
    return Value(opaque(index.ir))


def hidden(routine: Routine, size: Size) -> Size:
    """An equal size, of which LLVM cannot tell how it relates to any other."""
    return routine.bind(node(Opcode.INTRINSIC, int64, (scalar(size),), detail=_fenced)).as_index()
