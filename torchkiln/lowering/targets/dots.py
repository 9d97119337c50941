"""Instructions that add a short dot product to each 32-bit lane."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
from iree.compiler import ir

from torchkiln.common.cpus import Cpu, DotInstruction
from torchkiln.lowering.emit.arithmetic import Arithmetic, Value
from torchkiln.lowering.emit.builder import one
from torchkiln.lowering.emit.intrinsics import in_order
from torchkiln.lowering.ir.dtypes import DType, bfloat16, float16, float32, int8, int16, int32, int64, uint8, uint32
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.targets import arm, x86


def recast(math: Arithmetic, value: Value, dtype: DType, lanes: int) -> Value:
    """Not vector.bitcast: IREE rewrites that, with a widening after it, into code that loses the sign."""
    return Value(one("llvm.bitcast", math.type(dtype, lanes), value.ir), lanes)


@dataclass(frozen=True)
class Joined:
    """A short vector as one integer of the same bits."""

    word: DType

    def __call__(self, math: Arithmetic, parts: Value) -> Value:
        return math.lane(recast(math, parts, self.word, 1), self.word, 0)


@dataclass(frozen=True)
class AsWords:
    """A vector of narrower values as `count` int32."""

    count: int

    def __call__(self, math: Arithmetic, parts: Value) -> Value:
        return recast(math, parts, int32, self.count)


@dataclass(frozen=True)
class Repeated:
    """One lane of a vector, in all its lanes."""

    lane: int

    def __call__(self, math: Arithmetic, vector: Value) -> Value:
        return math.shuffle(vector, vector, [self.lane] * vector.lanes)


def as_halves(math: Arithmetic, words: Value) -> Value:
    """A vector of int32 as one of f16."""
    return recast(math, words, float16, 2 * words.lanes)


@dataclass(frozen=True)
class Dot:
    """Each lane gets the sum of `group` products: a word of `left` values, the same in all lanes, by its own weights.

    With `flips`, the left word holds bytes of the other signedness. Without an `instruction`, plain vector
    arithmetic on the same words does the work.
    """

    left: DType
    weight: DType
    instruction: Callable[..., ir.Value] | None
    spare_registers: int = 0  # that it needs beside its operands
    flips: bool = False
    picks_a_lane: bool = False  # whether it can take its left word from any lane of a vector, at no cost
    takes_two_steps: bool = False  # whether the weights allow `TwoSteps`

    def __repr__(self) -> str:
        return f"Dot({self.left}, {self.weight}, {getattr(self.instruction, '__name__', None)}, {self.flips})"

    @property
    def group(self) -> int:
        return 4 // self.left.bytes

    @property
    def word(self) -> DType:
        """What holds one lane's weights."""
        return int32 if self.group * self.weight.bytes == 4 else int16

    def left_vector(self, math: Arithmetic, word: Value, lanes: int) -> Value:
        left = recast(math, math.widened(word, int32, lanes), self.left, lanes * self.group)
        return math.apply(Opcode.XOR, self.left, left, math.constant(0x80, uint8, left.lanes)) if self.flips else left

    def __call__(self, math: Arithmetic, word: Value, weights: Value, total: Value) -> Value:
        lanes = total.lanes
        left, right = self.left_vector(math, word, lanes), recast(math, weights, self.weight, lanes * self.group)
        if self.left is int16:
            right = math.cast(right, int8, int16)
        if self.instruction is None or lanes < 4:
            return self._emulated(math, recast(math, left, int32, lanes), recast(math, right, int32, lanes), total)
        return Value(self.instruction(total.ir, left.ir, right.ir, 32 * lanes), lanes)

    def _emulated(self, math: Arithmetic, left: Value, right: Value, total: Value) -> Value:
        bits, wide = self.left.bits, float32 if self.weight is bfloat16 else int32

        def part(words: Value, place: int, dtype: DType) -> Value:
            on_top = math.apply(Opcode.SHL, int32, words, math.constant(32 - bits * (place + 1), int32))
            if dtype is bfloat16:
                return math.bitcast(
                    math.apply(Opcode.AND, int32, on_top, math.constant(-1 << 16, int32)), int32, float32
                )
            return math.apply(Opcode.SHR, uint32 if dtype is uint8 else int32, on_top, math.constant(32 - bits, int32))

        for place in range(self.group):
            term = math.apply(Opcode.MUL, wide, part(left, place, self.left), part(right, place, self.weight))
            total = math.apply(Opcode.ADD, wide, total, term)
        return total if wide is float32 else Value(in_order(total.ir), total.lanes)


@dataclass(frozen=True)
class MatrixDot:
    """Adds the products of two rows by two columns to a vector, a row after the other. Its words have 64 bits.

    It takes a word of each row, and the words of four columns, of which it uses one `half`.
    """

    left: DType
    weight: DType
    instruction: Callable[[ir.Value, ir.Value, ir.Value], ir.Value]
    half: int = 0
    word: ClassVar[DType] = int64

    def __repr__(self) -> str:
        return f"MatrixDot({self.instruction.__name__}, {self.half})"

    @property
    def group(self) -> int:
        return 8 // self.left.bytes

    def __call__(self, math: Arithmetic, upper: Value, lower: Value, weights: Value, total: Value) -> Value:
        rows = math.shuffle(math.widened(upper, int64, 1), math.widened(lower, int64, 1), [0, 1])
        columns = math.shuffle(weights, weights, [2 * self.half, 2 * self.half + 1])
        left, right = (recast(math, words, self.weight, 2 * self.group).ir for words in (rows, columns))
        return Value(self.instruction(total.ir, left, right), total.lanes)


@dataclass(frozen=True)
class TwoSteps:
    """x86's byte multiply on two words of each operand, whose products are added as int16 before they are widened."""

    dot: Dot

    def __call__(self, math: Arithmetic, *operands: Value) -> Value:
        *factors, total = operands
        bits, halves = 32 * total.lanes, []
        for word, weights in zip(factors[:2], factors[2:], strict=True):
            halves.append(
                x86.pair_sums(
                    self.dot.left_vector(math, word, total.lanes).ir, recast(math, weights, int8, bits // 8).ir, bits
                )
            )
        return Value(x86.widened_sum(total.ir, one("arith.addi", halves[0].type, *halves), bits), total.lanes)


AnyDot = Dot | MatrixDot


def left_word(dot: AnyDot) -> DType:
    """What holds the left values of one step."""
    return int64 if isinstance(dot, MatrixDot) else int32


def pairs_cannot_saturate(weights: np.ndarray) -> bool:
    """Whether neighbours along the last axis, times any two uint8, always sum to an int16."""
    paired = weights.shape[-1] // 2 * 2
    sums = weights[..., 0:paired:2].astype(np.int16) + weights[..., 1:paired:2]  # of unlike signs, they always fit
    return int(np.abs(sums).max(initial=0)) * 255 < 1 << 15


def fours_cannot_overflow(weights: np.ndarray) -> bool:
    """The same for the four that `TwoSteps` sums: of each eight, two neighbours and the two 4 places further on."""
    if weights.shape[-1] % 8:
        return False
    fours = np.ascontiguousarray(weights).reshape(-1, 8)
    for signed in (np.maximum(fours, 0), np.minimum(fours, 0)):
        sums = signed[:, :4].astype(np.int16) + signed[:, 4:]
        if int(np.abs(sums[:, ::2] + sums[:, 1::2]).max(initial=0)) * 255 >= 1 << 15:
            return False
    return True


DOTS = {
    DotInstruction.PLAIN_UNSIGNED: Dot(uint8, int8, None),
    DotInstruction.PLAIN_SIGNED: Dot(int8, int8, None),
    DotInstruction.VPMADDWD: Dot(int16, int8, x86.vpmaddwd, spare_registers=2),
    DotInstruction.VPMADDUBSW: Dot(uint8, int8, x86.vpmaddubsw, spare_registers=3),
    DotInstruction.VPDPBUSD: Dot(uint8, int8, x86.vpdpbusd),
    DotInstruction.VDPBF16PS: Dot(bfloat16, bfloat16, x86.vdpbf16ps),
    DotInstruction.SDOT: Dot(int8, int8, arm.sdot, picks_a_lane=True),
    DotInstruction.BFDOT: Dot(bfloat16, bfloat16, arm.bfdot, picks_a_lane=True),
}
MATRIX_DOTS = {  # by the left operand's dtype
    int8: MatrixDot(int8, int8, arm.smmla),
    uint8: MatrixDot(uint8, int8, arm.usmmla),
    bfloat16: MatrixDot(bfloat16, bfloat16, arm.bfmmla),
}


def integer_dot(cpu: Cpu, weights: np.ndarray | None) -> Dot:
    """The fastest exact one. `weights`, if they are known, have the summed axis last."""
    if cpu.small_byte_dot and weights is not None and pairs_cannot_saturate(weights):
        return replace(DOTS[cpu.small_byte_dot], takes_two_steps=fours_cannot_overflow(weights))
    return DOTS[cpu.byte_dot]
