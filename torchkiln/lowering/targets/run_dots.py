"""The dot product of a run of rounded activations with each lane's own narrow weights."""

from __future__ import annotations

from dataclasses import dataclass

from torchkiln.common.cpus import Cpu, DotInstruction
from torchkiln.lowering.emit.arithmetic import Arithmetic, Value
from torchkiln.lowering.emit.builder import one
from torchkiln.lowering.emit.intrinsics import in_order
from torchkiln.lowering.ir.dtypes import int8, int16, int32
from torchkiln.lowering.targets import arm, x86
from torchkiln.lowering.targets.dots import DOTS, recast


@dataclass(frozen=True)
class RunDot:
    """Takes words of four signed activations, and then as many vectors of words of four weights of `bits`."""

    instruction: DotInstruction
    bits: int

    @staticmethod
    def of(cpu: Cpu, bits: int) -> RunDot | None:
        instruction = cpu.small_byte_dot or cpu.byte_dot
        return RunDot(instruction, bits) if DOTS[instruction].instruction else None

    @property
    def largest(self) -> int:
        """Of an activation. Two products with 8-bit weights must fit the int16 of an instruction that saturates."""
        return 63 if self.instruction is DotInstruction.VPMADDUBSW and self.bits == 8 else 127

    @property
    def needs_signed_weights(self) -> bool:
        return self.bits == 8 and DOTS[self.instruction].left is int8

    @property
    def _sums_in_halves(self) -> bool:
        """Whether the whole run fits an int16, so that it is widened once."""
        return self.instruction is DotInstruction.VPMADDUBSW and self.bits == 4

    def __call__(self, math: Arithmetic, *operands: Value) -> Value:
        count, partial = len(operands) // 2, None
        for activations, weights in zip(operands[:count], operands[count:], strict=True):
            partial = self.step(math, activations, weights, partial)
        assert partial is not None
        return self.total(math, partial)

    def step(self, math: Arithmetic, activations: Value, weights: Value, partial: Value | None = None) -> Value:
        """Adds one word of each to a `partial` sum, which only `total` can read."""
        lanes = weights.lanes
        left, right = (recast(math, math.widened(x, int32, lanes), int8, 4 * lanes).ir for x in (weights, activations))
        if not self._sums_in_halves:
            write = DOTS[self.instruction].instruction
            assert write
            if DOTS[self.instruction].picks_a_lane:  # which it does for its left operand, and both are signed
                left, right = right, left
            return Value(write((partial or math.constant(0, int32, lanes)).ir, left, right, 32 * lanes), lanes)
        halves = x86.pair_sums(left, right, 32 * lanes)
        if partial is not None:
            halves = one("arith.addi", halves.type, recast(math, partial, int16, 2 * lanes).ir, halves)
        return Value(in_order(recast(math, Value(halves, 2 * lanes), int32, lanes).ir), lanes)

    def total(self, math: Arithmetic, partial: Value) -> Value:
        if not self._sums_in_halves:
            return partial
        lanes = partial.lanes
        halves = recast(math, partial, int16, 2 * lanes).ir
        return Value(x86.widened_sum(math.constant(0, int32, lanes).ir, halves, 32 * lanes), lanes)


@dataclass(frozen=True)
class RunOfTwoRows:
    """As RunDot with Arm's matrix instruction, which takes two rows at once. It gives the dots of one `row`.

    It takes each row's run as two vectors of words, and then the weights' words. LLVM merges what both rows share.
    """

    row: int

    def __call__(self, math: Arithmetic, *operands: Value) -> Value:
        upper, lower, words = operands[:2], operands[2:4], operands[4:]
        lefts = [math.shuffle(a, b, [at, at + 1, at + 4, at + 5]) for a, b in zip(upper, lower) for at in (0, 2)]
        squares = []
        for at in (0, 2):
            total = math.constant(0, int32, 4).ir
            for left, first, second in zip(lefts, words[::2], words[1::2], strict=True):
                right = math.shuffle(first, second, [at, at + 4, at + 1, at + 5])
                total = arm.smmla(total, *(recast(math, each, int8, 16).ir for each in (left, right)))
            squares.append(Value(total, 4))
        return math.shuffle(squares[0], squares[1], [2 * self.row + at for at in (0, 1, 4, 5)])
