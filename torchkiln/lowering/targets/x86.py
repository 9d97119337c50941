"""x86's dot products. Each adds to `total`, a vector of `bits`."""

from __future__ import annotations

from iree.compiler import ir

from torchkiln.lowering.emit.arithmetic import Arithmetic
from torchkiln.lowering.emit.builder import one
from torchkiln.lowering.emit.intrinsics import as_bfloat16, call, in_order
from torchkiln.lowering.ir.dtypes import int16


def vpdpbusd(total: ir.Value, left: ir.Value, right: ir.Value, bits: int) -> ir.Value:
    return call(f"x86.avx512.vpdpbusd.{bits}", total.type, total, left, right)


def vpmaddwd(total: ir.Value, left: ir.Value, right: ir.Value, bits: int) -> ir.Value:
    name = {128: "sse2.pmadd.wd", 256: "avx2.pmadd.wd", 512: "avx512.pmaddw.d.512"}[bits]
    return in_order(one("arith.addi", total.type, total, call(f"x86.{name}", total.type, left, right)))


def pair_sums(unsigned: ir.Value, signed: ir.Value, bits: int) -> ir.Value:
    """Products of bytes, with neighbours summed to an int16 that saturates."""
    name = {128: "ssse3.pmadd.ub.sw.128", 256: "avx2.pmadd.ub.sw", 512: "avx512.pmaddubs.w.512"}[bits]
    return call(f"x86.{name}", Arithmetic().type(int16, bits // 16), unsigned, signed)


def widened_sum(total: ir.Value, pairs: ir.Value, bits: int) -> ir.Value:
    return vpmaddwd(total, pairs, Arithmetic().constant(1, int16, bits // 16).ir, bits)


def vpmaddubsw(total: ir.Value, left: ir.Value, right: ir.Value, bits: int) -> ir.Value:
    return widened_sum(total, pair_sums(left, right, bits), bits)


def vdpbf16ps(total: ir.Value, left: ir.Value, right: ir.Value, bits: int) -> ir.Value:
    return call(f"x86.avx512bf16.dpbf16ps.{bits}", total.type, total, *map(as_bfloat16, (left, right)))
