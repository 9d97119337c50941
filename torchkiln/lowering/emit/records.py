"""Describing a method's dispatches for the profiler."""

from __future__ import annotations

from torchkiln.common.signature import KernelRecord
from torchkiln.lowering.emit.host_values import HostValues
from torchkiln.lowering.ir.index import Applied, Atom, Size, Symbol, estimate, ordered_terms, total
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.steps import Dispatch


def _written(size: Size) -> int | str:
    """As a size expression. A size that depends on data counts with a typical value."""

    def atom_text(atom: Atom) -> str:
        if isinstance(atom, Applied):
            left, right = (_written(operand) for operand in atom.operands)
            return f"(({left}) // max({right}, 1))" if atom.op is Opcode.FLOORDIV else f"{atom.op}({left}, {right})"
        if isinstance(atom, Symbol) and atom.name:
            return atom.name
        formula = atom.formula if isinstance(atom, Symbol) else None
        return str(estimate(atom.index)) if formula is None else f"({_written(formula)})"

    if isinstance(size, int):
        return size
    return " + ".join("*".join([str(factor), *map(atom_text, monomial)]) for monomial, factor in ordered_terms(size))


def _traffic(step: Dispatch) -> Size:
    """The bytes of its operands and results. A table indexed by data counts as no longer than the longest other."""
    if step.touches_a_part:
        return 0
    whole = {buffer for buffer, is_direct in step.touched.items() if is_direct}
    buffers = [*step.loaded, *step.writes]
    longest = max((buffer.numel for buffer in buffers if buffer in whole), key=estimate, default=0)
    counts = (buffer.numel if buffer in whole else min(buffer.numel, longest, key=estimate) for buffer in buffers)
    return total(count * buffer.dtype.bytes for count, buffer in zip(counts, buffers, strict=True))


def kernel_records(host: HostValues) -> list[KernelRecord]:
    return [
        KernelRecord(
            name,
            step.kind,
            step.dtype,
            step.routine.origin.module_path,
            step.routine.origin.portable_source,
            _written(step.flops),
            _written(_traffic(step)),
            _written(step.pieces),
        )
        for step, name in host.dispatched
    ]
