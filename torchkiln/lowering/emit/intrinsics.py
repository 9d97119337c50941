"""Calling LLVM's intrinsics."""

from __future__ import annotations

from iree.compiler import ir

from torchkiln.lowering.emit.builder import one, segments, text


def call(name: str, result: ir.Type, *operands: ir.Value) -> ir.Value:
    bundles = {"op_bundle_sizes": segments(), "operandSegmentSizes": segments(len(operands), 0)}
    return one("llvm.call_intrinsic", result, *operands, intrin=text(f"llvm.{name}"), **bundles)


def _fenced(integer: ir.Value, floats: ir.Type) -> ir.Value:
    """LLVM's fence takes only floats."""
    return one("llvm.bitcast", integer.type, call("arithmetic.fence", floats, one("llvm.bitcast", floats, integer)))


def in_order(total: ir.Value) -> ir.Value:
    """Costs nothing, and keeps LLVM from regrouping integer sums into trees that need more registers than there are."""
    return _fenced(total, ir.VectorType.get(total.type.shape, ir.F32Type.get()))


def opaque(index: ir.Value) -> ir.Value:
    """The same int64, of which LLVM no longer knows how it was made."""
    return _fenced(index, ir.F64Type.get())


def as_bfloat16(bits: ir.Value) -> ir.Value:
    return one("llvm.bitcast", ir.VectorType.get(bits.type.shape, ir.BF16Type.get()), bits)
