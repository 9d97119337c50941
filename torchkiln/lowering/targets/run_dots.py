"""The dot product of a run of rounded activations with each lane's own narrow weights."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from torchkiln.common.cpus import Cpu, DotInstruction
from torchkiln.lowering.emit.arithmetic import Arithmetic, Value
from torchkiln.lowering.emit.builder import one
from torchkiln.lowering.ir.dtypes import int8, int32
from torchkiln.lowering.targets import x86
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

    def __call__(self, math: Arithmetic, *operands: Value) -> Value:
        count, lanes = len(operands) // 2, operands[-1].lanes
        words = [recast(math, math.widened(word, int32, lanes), int8, 4 * lanes).ir for word in operands]
        pairs, total = list(zip(words[count:], words[:count], strict=True)), math.constant(0, int32, lanes).ir
        if self.instruction is DotInstruction.VPMADDUBSW and self.bits == 4:
            # The whole run fits an int16, so it is widened once.
            halves = (x86.pair_sums(weights, activations, 32 * lanes) for weights, activations in pairs)
            summed = functools.reduce(lambda a, b: one("arith.addi", a.type, a, b), halves)
            return Value(x86.widened_sum(total, summed, 32 * lanes), lanes)
        write = DOTS[self.instruction].instruction
        assert write
        for weights, activations in pairs:
            total = write(total, weights, activations, 32 * lanes)
        return Value(total, lanes)
