"""Arm's dot products. Each adds to `total`, a vector of `bits`."""

from __future__ import annotations

from iree.compiler import ir

from torchkiln.lowering.emit.intrinsics import as_bfloat16, call


def sdot(total: ir.Value, left: ir.Value, right: ir.Value, bits: int) -> ir.Value:
    return call("aarch64.neon.sdot", total.type, total, right, left)


def bfdot(total: ir.Value, left: ir.Value, right: ir.Value, bits: int) -> ir.Value:
    return call("aarch64.neon.bfdot", total.type, total, *map(as_bfloat16, (right, left)))
