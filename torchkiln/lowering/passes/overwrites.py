"""Deciding from the planned steps alone which of them may write in place, and keeping those in order.

IREE orders dispatches by the values that flow between them, and may run one that overwrites a buffer ahead of one that
reads it. So a step that overwrites also takes, unread, a result that follows from each earlier reader.
IREE also merges equal dispatches, so one whose result will be changed takes a number that no other does.
"""

from __future__ import annotations

import copy
import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from torchkiln.lowering.ir.index import estimate
from torchkiln.lowering.ir.rewrite import Rewriter
from torchkiln.lowering.ir.routine import map_values
from torchkiln.lowering.ir.scalar import Scalar
from torchkiln.lowering.ir.steps import Blank, Buffer, Control, Dispatch, Plan, Step, Steps
from torchkiln.lowering.ir.tensor import Tensor

Copier = Callable[[Buffer], Step]

_MOST_WAITS = 8  # each takes one of a dispatch's 32 bindings; past this, a copy is made
_WITNESSES = 16  # results looked at for a small one, as waiting for a buffer keeps it alive


def settle(plan: Plan, copier: Copier, state_is_a_cache: bool = False) -> None:
    block = _Block(plan.block, plan.replaced_state, copier, itertools.count())
    block.settle(len(plan.function.result_dtypes), state_is_a_cache)


class _Block:
    def __init__(self, block: Steps, state: Collection[Buffer], copier: Copier, marks: Iterator[int]) -> None:
        self.block, self.state, self.copier, self.marks = block, set(state), copier, marks
        self.owned: set[Tensor] = set(state)
        self.steps: list[Step] = []
        self.ancestors: list[int] = []  # for each step, a bit for itself and for every step that it follows from
        self.maker: dict[Tensor, int] = {}
        self.readers: dict[Tensor, list[int]] = defaultdict(list)
        self.overwritten: set[Tensor] = set()

    def settle(self, first_kept: int, state_is_a_cache: bool = False) -> None:
        """Results from `first_kept` on may be changed in place later, so each must have its memory to itself."""
        steps, results = self.block.steps, self.block.results
        last_read = {buffer: place for place, step in enumerate(steps) for buffer in step.reads}
        last_read.update(dict.fromkeys(results, len(steps)))
        last_check = max((place for place, step in enumerate(steps) if step.may_fail), default=-1)
        for place, step in enumerate(steps):
            free = {buffer for buffer in step.reads if buffer in self.owned and last_read[buffer] == place}
            if place <= last_check and not state_is_a_cache:  # a refused call must leave the state as it was
                free -= self.state
            if isinstance(step, Control):
                self._control(step, free)
            self._add(self._dispatch(step, free) if isinstance(step, Dispatch) else step)
        for place in range(first_kept, len(results)):
            if results[place] not in self.owned or results[place] in results[first_kept:place]:
                results[place] = self._copy(results[place])
        changing = {*self.overwritten, *results[first_kept:]}
        for step in self.steps:
            if isinstance(step, Dispatch) and not step.overwrites and not changing.isdisjoint(step.writes):
                step.mark = next(self.marks)
        self.block.steps = self.steps

    def _follows(self, buffers: Sequence[Tensor]) -> int:
        bits = 0
        for buffer in buffers:
            bits |= self.ancestors[self.maker[buffer]] if buffer in self.maker else 0
        return bits

    def _add(self, step: Step) -> None:
        place, reads = len(self.steps), step.reads
        self.steps.append(step)
        self.ancestors.append(self._follows(reads) | 1 << place)
        for buffer in reads:
            self.readers[buffer].append(place)
        self.maker.update(dict.fromkeys(step.writes, place))
        self.overwritten.update(step.overwrites)
        # IREE fuses and folds linalg ops, so the memory of their results is not ours to hand on.
        if isinstance(step, Dispatch | Control | Blank):
            self.owned.update(step.writes)

    def _copy(self, buffer: Tensor) -> Buffer:
        assert isinstance(buffer, Buffer)
        if 0 in buffer.dims:
            return buffer
        self._add(step := self.copier(buffer))
        (made,) = step.writes
        assert isinstance(made, Buffer)
        return made

    def _witness(self, reader: int) -> Tensor | None:
        """A small result that cannot exist before `reader` has run."""
        found = list(self.steps[reader].writes)
        for buffer in found:
            if len(found) < _WITNESSES:
                found += [made for place in self.readers[buffer][:_WITNESSES] for made in self.steps[place].writes]
        usable = [buffer for buffer in found if buffer not in self.overwritten and 0 not in buffer.shape]
        return min(usable, key=lambda buffer: estimate(buffer.numel), default=None)

    def _waits(self, old: Tensor, operands: Sequence[Tensor]) -> list[Tensor] | None:
        """What a step on `operands` must also take in order to follow all readers of `old`; None if it cannot."""
        waits: list[Tensor] = []
        follows = self._follows(operands)
        for reader in reversed(self.readers[old]):
            if not follows >> reader & 1 and self.steps[reader].writes:  # the host waits for a check anyway
                if (witness := self._witness(reader)) is None or len(waits) == _MOST_WAITS:
                    return None
                waits.append(witness)
                follows |= self._follows([witness])
        return waits

    def _dispatch(self, step: Dispatch, free: set[Tensor]) -> Dispatch:
        replaced = {new: old for new, old in step.could_replace.items() if old in free}
        if replaced := {new: old for new, old in replaced.items() if self._waits(old, step.reads) is not None}:
            step = _in_place(step, replaced)
        outputs = step.routine.outputs
        for output, initial in outputs.items():
            if initial is not None:
                is_free = initial in free and step.reads.count(initial) == 1
                waits = self._waits(initial, step.reads) if is_free else None
                if waits is None or len(waits) + len(step.waits_for) > _MOST_WAITS or {*waits} & {*step.overwrites}:
                    outputs[output] = self._copy(initial)
                else:
                    step.waits_for = [*step.waits_for, *waits]
        return step

    def _control(self, step: Control, free: set[Tensor]) -> None:
        for block in step.blocks:
            inner = _Block(block, (), self.copier, self.marks)
            is_test = step.is_loop and block is step.blocks[0]  # the body takes the test's arguments after it
            inner.owned.update(() if is_test else block.arguments)
            inner.settle(len(block.results) if is_test else 0)
        for place, operand in enumerate(step.overwrites):
            if operand not in free or step.reads.count(operand) > 1 or self._waits(operand, [operand]) != []:
                step.operands[place] = self._copy(operand)


def _in_place(step: Dispatch, replaced: Mapping[Tensor, Buffer]) -> Dispatch:
    routine, new_of = copy.copy(step.routine), {old: new for new, old in replaced.items()}

    def moved(value: Scalar) -> Scalar:
        old = value.detail
        return new_of[old].stored(*value.sizes) if isinstance(old, Buffer) and old in new_of else value

    routine.body, routine.outputs = map_values(routine.body, Rewriter({}, moved)), {**routine.outputs, **replaced}
    routine.touched = None
    return replace(step, routine=routine, could_replace={})
