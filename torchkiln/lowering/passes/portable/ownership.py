"""Keeping IREE's writes in place to memory that is the method's own.

Tensors are values, but IREE carries out a scatter or an insertion in its destination: even in a caller's argument, and
even ahead of another op that reads it. So the destination is copied first, unless nothing else can see it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection

from torchkiln.lowering.ir.steps import Buffer, Step, Steps
from torchkiln.lowering.ir.tensor import NOWHERE, Tensor
from torchkiln.lowering.ir.tensor_steps import Copy, Fill, Insert, Loop, Reshape, Scatter


class Ownership:
    def __init__(self) -> None:
        self._copies = 0
        self._updated: set[Tensor] = set()  # results of writes in place that nothing has taken over yet

    def copy(self, buffer: Buffer) -> Copy:
        """For the new value of state, or for a routine's output. What a write in place has made needs no other."""
        is_needed = buffer not in self._updated
        self._updated.discard(buffer)
        self._copies += is_needed
        return Copy(Buffer(buffer.dims, buffer.dtype), [buffer], NOWHERE, self._copies if is_needed else None)

    def protect(self, block: Steps, given: Collection[Tensor] = (), state: Collection[Tensor] = ()) -> None:
        """`given` is the block's to overwrite, and so is `state` once no check can refuse the call."""
        readers = Counter([*block.results, *(buffer for step in block.steps for buffer in step.reads)])
        last_check = max((place for place, step in enumerate(block.steps) if step.may_fail), default=-1)
        roots: dict[Tensor, Tensor] = {}  # for a reshape that is its operand's only reader
        own, updated = set(given), set[Tensor]()
        steps: list[Step] = []

        def exclusive(buffer: Buffer, place: int) -> Buffer:
            root = roots.get(buffer, buffer)
            if 0 in buffer.dims or (readers[buffer] == 1 and (root in own or (root in state and place > last_check))):
                return buffer
            steps.append(copy := self.copy(buffer))
            return copy.buffer

        for place, step in enumerate(block.steps):
            for inner in step.inner_blocks():
                self.protect(inner, inner.arguments if isinstance(step, Loop) else ())
            if isinstance(step, Reshape) and readers[step.operands[0]] == 1:
                roots[step.buffer] = roots.get(step.operands[0], step.operands[0])
            elif isinstance(step, Scatter | Insert):
                step.operands = [*step.operands[:-1], exclusive(step.operands[-1], place)]
                updated.add(step.buffer)
            elif isinstance(step, Loop) and not step.skips_its_start:
                step.operands = [exclusive(operand, place) for operand in step.operands]
            if isinstance(step, Scatter | Insert | Fill):
                own.add(step.buffer)
            steps.append(step)
        block.steps = steps
        self._updated.update(buffer for buffer in block.results if roots.get(buffer, buffer) in updated)
