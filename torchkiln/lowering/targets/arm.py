"""Arm's dot products, and its products of two rows by two columns. Each adds to `total`."""

from __future__ import annotations

from iree.compiler import ir

from torchkiln.lowering.emit.intrinsics import as_bfloat16, call


def sdot(total: ir.Value, left: ir.Value, right: ir.Value, bits: int) -> ir.Value:
    return call("aarch64.neon.sdot", total.type, total, right, left)


def bfdot(total: ir.Value, left: ir.Value, right: ir.Value, bits: int) -> ir.Value:
    return call("aarch64.neon.bfdot", total.type, total, *map(as_bfloat16, (right, left)))


def smmla(total: ir.Value, left: ir.Value, right: ir.Value) -> ir.Value:
    return call("aarch64.neon.smmla", total.type, total, left, right)


def usmmla(total: ir.Value, left: ir.Value, right: ir.Value) -> ir.Value:
    return call("aarch64.neon.usmmla", total.type, total, left, right)


def bfmmla(total: ir.Value, left: ir.Value, right: ir.Value) -> ir.Value:
    return call("aarch64.neon.bfmmla", total.type, total, *map(as_bfloat16, (left, right)))
