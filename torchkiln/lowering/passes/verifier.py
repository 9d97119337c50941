"""Checks that a plan means the same in any order that IREE may run it in, and that it changes only what it owns."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection

from torchkiln.errors import CompileError
from torchkiln.lowering.ir.steps import Buffer, Control, Dispatch, Plan, Step, Steps
from torchkiln.lowering.ir.tensor import Tensor


def _fault(step: Step | None, problem: str) -> CompileError:
    who = f"{step.kind} (at {step.routine.origin.source})" if isinstance(step, Dispatch) else "the host"
    return CompileError(f"torchkiln made a faulty plan, and refuses to run it: {who} {problem}. Please report this")


def _is_constant(buffer: Tensor) -> bool:
    return isinstance(buffer, Buffer) and (buffer.is_constant or 0 in buffer.dims)


def _verify(block: Steps, borrowed: Collection[Tensor], state: Collection[Tensor] = (), is_cache: bool = False) -> None:
    """Of what is `borrowed` from outside, the block may overwrite only `state`."""
    follows: dict[Tensor, int] = dict.fromkeys([*block.arguments, *borrowed, *state], 0)  # a bit for each step
    readers: dict[Tensor, int] = defaultdict(int)
    overwritten: set[Tensor] = set()
    mergeable = {
        made
        for step in block.steps
        if isinstance(step, Dispatch) and step.mark is None and not step.overwrites
        for made in step.writes
    }
    protected = set(borrowed) - set(state)

    def read(step: Step | None, buffer: Tensor) -> int:
        if buffer in overwritten:
            raise _fault(step, "reads a buffer that has been overwritten")
        if buffer not in follows and not _is_constant(buffer):
            raise _fault(step, "reads a buffer that nothing has written")
        return follows.get(buffer, 0)

    for place, step in enumerate(block.steps):
        if step.may_fail and not is_cache and not overwritten.isdisjoint(state):
            raise _fault(step, "can refuse the call after state has changed")
        reads, before = step.reads, 0
        for buffer in reads:
            before |= read(step, buffer)
        for buffer in (buffer for buffer in step.overwrites if 0 not in buffer.shape):
            if buffer in protected or _is_constant(buffer):
                raise _fault(step, "overwrites a buffer that is not the method's own")
            if readers[buffer] & ~before or reads.count(buffer) > 1:
                raise _fault(step, "overwrites a buffer that another step may still be reading")
            if buffer in mergeable:
                raise _fault(step, "overwrites a buffer that IREE may share with an equal one")
            overwritten.add(buffer)
        for buffer in reads if step.writes else ():
            readers[buffer] |= 1 << place
        follows.update(dict.fromkeys(step.writes, before | 1 << place))
        for inner in step.blocks if isinstance(step, Control) else ():
            _verify(inner, inner.captured)
    for buffer in block.results:
        read(None, buffer)


def verify(plan: Plan, state_is_a_cache: bool = False) -> None:
    prepared = [buffer for step in plan.preparation for buffer in step.writes]
    _verify(plan.block, [*plan.block.arguments, *plan.state.values(), *prepared], plan.replaced_state, state_is_a_cache)
