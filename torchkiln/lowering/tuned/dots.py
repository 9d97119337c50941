"""Instructions that add a short dot product to each 32-bit lane, and which of them a CPU has."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from iree.compiler import ir

from torchkiln.errors import ArgumentError
from torchkiln.lowering.emit.arithmetic import Arithmetic, Value
from torchkiln.lowering.emit.builder import one, segments, text
from torchkiln.lowering.ir.dtypes import DType, bfloat16, float32, int8, int16, int32, uint8, uint32
from torchkiln.lowering.tuned.machine import Machine


def _call(name: str, result: ir.Type, *operands: ir.Value) -> ir.Value:
    bundles = {"op_bundle_sizes": segments(), "operandSegmentSizes": segments(len(operands), 0)}
    return one("llvm.call_intrinsic", result, *operands, intrin=text(f"llvm.{name}"), **bundles)


def _in_order(total: Any) -> ir.Value:
    """Costs nothing, and keeps LLVM from regrouping integer sums into trees that need more registers than there are."""
    floats = ir.VectorType.get(total.type.shape, ir.F32Type.get())
    return one("llvm.bitcast", total.type, _call("arithmetic.fence", floats, one("llvm.bitcast", floats, total)))


def _vpdpbusd(total: Any, left: Any, right: Any, bits: int) -> ir.Value:
    return _call(f"x86.avx512.vpdpbusd.{bits}", total.type, total, left, right)


def _vpmaddwd(total: Any, left: Any, right: Any, bits: int) -> ir.Value:
    name = {128: "sse2.pmadd.wd", 256: "avx2.pmadd.wd", 512: "avx512.pmaddw.d.512"}[bits]
    return _in_order(one("arith.addi", total.type, total, _call(f"x86.{name}", total.type, left, right)))


def _vpmaddubsw(total: Any, left: Any, right: Any, bits: int) -> ir.Value:
    name = {128: "ssse3.pmadd.ub.sw.128", 256: "avx2.pmadd.ub.sw", 512: "avx512.pmaddubs.w.512"}[bits]
    ones = Arithmetic().constant(1, int16, bits // 16).ir
    return _vpmaddwd(total, _call(f"x86.{name}", ones.type, left, right), ones, bits)


def _vdpbf16ps(total: Any, left: Any, right: Any, bits: int) -> ir.Value:
    return _call(f"x86.avx512bf16.dpbf16ps.{bits}", total.type, total, *map(_as_bfloat16, (left, right)))


def _sdot(total: Any, left: Any, right: Any, bits: int) -> ir.Value:
    return _call("aarch64.neon.sdot", total.type, total, right, left)


def _bfdot(total: Any, left: Any, right: Any, bits: int) -> ir.Value:
    return _call("aarch64.neon.bfdot", total.type, total, *map(_as_bfloat16, (right, left)))


def _as_bfloat16(bits: Any) -> ir.Value:
    return one("llvm.bitcast", ir.VectorType.get(bits.type.shape, ir.BF16Type.get()), bits)


def _recast(math: Arithmetic, value: Value, dtype: DType, lanes: int) -> Value:
    """Not vector.bitcast: IREE rewrites that, with a widening after it, into code that loses the sign."""
    return Value(one("llvm.bitcast", math.type(dtype, lanes), value.ir), lanes)


def joined(math: Arithmetic, parts: Value) -> Value:
    """A vector of 32 bits as one int32."""
    return math.lane(_recast(math, parts, int32, 1), int32, 0)


@dataclass(frozen=True)
class Dot:
    """Each lane gets the sum of `group` products: a word of `left` values, the same in all lanes, by its own weights.

    With `flips`, the left word holds bytes of the other signedness. Without an `instruction`, plain vector
    arithmetic on the same words does the work.
    """

    left: DType
    weight: DType
    instruction: Callable[..., ir.Value] | None
    flips: bool = False

    def __repr__(self) -> str:
        return f"Dot({self.left}, {self.weight}, {getattr(self.instruction, '__name__', None)}, {self.flips})"

    @property
    def group(self) -> int:
        return 4 // self.left.bytes

    @property
    def word(self) -> DType:
        """What holds one lane's weights."""
        return int32 if self.group * self.weight.bytes == 4 else int16

    def __call__(self, math: Arithmetic, word: Value, weights: Value, total: Value) -> Value:
        lanes, count = total.lanes, total.lanes * self.group
        left = _recast(math, math.widened(word, int32, lanes), self.left, count)
        if self.flips:
            left = math.apply("xor", self.left, left, math.constant(0x80, uint8, count))
        right = _recast(math, weights, self.weight, count)
        if self.left is int16:
            right = math.cast(right, int8, int16)
        if self.instruction is None or lanes < 4:
            return self._emulated(math, _recast(math, left, int32, lanes), _recast(math, right, int32, lanes), total)
        return Value(self.instruction(total.ir, left.ir, right.ir, 32 * lanes), lanes)

    def _emulated(self, math: Arithmetic, left: Value, right: Value, total: Value) -> Value:
        bits, wide = self.left.bits, float32 if self.weight is bfloat16 else int32

        def part(words: Value, place: int, dtype: DType) -> Value:
            on_top = math.apply("shl", int32, words, math.constant(32 - bits * (place + 1), int32))
            if dtype is bfloat16:
                return math.bitcast(math.apply("and", int32, on_top, math.constant(-1 << 16, int32)), int32, float32)
            return math.apply("shr", uint32 if dtype is uint8 else int32, on_top, math.constant(32 - bits, int32))

        for place in range(self.group):
            term = math.apply("mul", wide, part(left, place, self.left), part(right, place, self.weight))
            total = math.apply("add", wide, total, term)
        return total if wide is float32 else Value(_in_order(total.ir), total.lanes)


def pairs_cannot_saturate(weights: np.ndarray) -> bool:
    """Whether neighbours along the last axis, times any two uint8, always sum to an int16."""
    paired = weights.shape[-1] // 2 * 2
    sums = weights[..., 0:paired:2].astype(np.int16) + weights[..., 1:paired:2]  # of unlike signs, they always fit
    return int(np.abs(sums).max(initial=0)) * 255 < 1 << 15


def integer_dot(machine: Machine, weights: np.ndarray | None) -> Dot:
    """The fastest exact one. `weights`, if they are known, have the summed axis last."""
    features = machine.features
    if "avx2" not in features:
        return Dot(int8, int8, _sdot if "dotprod" in features else None)
    if "avx512f" in features and not {"avx512bw", "avx512vl"} <= features:
        return Dot(uint8, int8, None)
    if ("avx512vnni" if "avx512f" in features else "avxvnni") in features:
        return Dot(uint8, int8, _vpdpbusd)
    if weights is not None and pairs_cannot_saturate(weights):
        return Dot(uint8, int8, _vpmaddubsw)
    return Dot(int16, int8, _vpmaddwd)


def bfloat16_dot(machine: Machine) -> Dot | None:
    if "avx512bf16" in machine.features:
        return Dot(bfloat16, bfloat16, _vdpbf16ps)
    return Dot(bfloat16, bfloat16, _bfdot) if "bf16" in machine.features else None


def with_precision(machine: Machine | None, precision: str) -> Machine | None:
    if precision == "bf16" and (machine is None or bfloat16_dot(machine) is None):
        raise ArgumentError(
            'precision="bf16" needs a target with bf16 dot products (AVX-512 BF16, or BF16 on Arm), which this one '
            'lacks; compile with precision="f32", or for such a target'
        )
    return machine and replace(machine, precision=precision)
