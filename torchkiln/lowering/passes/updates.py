"""Joining updates of state that read the same elements, such as a weight's and its moments', into one pass."""

from __future__ import annotations

from collections.abc import Callable

from torchkiln.lowering.ir.rewrite import Rewriter, loads_in, replace_all
from torchkiln.lowering.ir.steps import Dispatch, Plan, Step, Update
from torchkiln.lowering.ir.tensor import tensor_of

_MOST_OPERANDS = 14


def _joined(first: Update, second: Update) -> Update | None:
    """Only if that saves a read, and if all that either reads of the changing state is the element at hand."""
    if [axis.extent for axis in first.axes] != [axis.extent for axis in second.axes]:
        return None
    moved = Rewriter({theirs: ours.index for ours, theirs in zip(first.axes, second.axes, strict=True)})
    stores = {moved(place): moved(value) for place, value in second.stores.items()}
    ours, theirs = (loads_in([*each, *each.values()]) for each in (first.stores, stores))
    replaces = {**first.replaces, **second.replaces}
    addresses = {load.sizes for load in (*ours, *theirs) if tensor_of(load) in {*replaces, *replaces.values()}}
    saves_a_read = any(load.variables for load in {*ours} & {*theirs})
    if len(addresses) > 1 or not saves_a_read or len({*map(tensor_of, (*ours, *theirs))}) > _MOST_OPERANDS:
        return None
    later = {place: replace_all(value, first.stores) for place, value in stores.items()}
    return Update(first.axes, {**first.stores, **later}, replaces, first.origin)


def join_updates(plan: Plan, schedule: Callable[[Update], Dispatch]) -> None:
    """An update waits for others to join it until a step needs its result."""
    steps: list[Step] = []
    waiting: Update | None = None
    for step in plan.block.steps:
        if waiting and isinstance(step, Update) and (both := _joined(waiting, step)):
            waiting = both
            continue
        if waiting and (isinstance(step, Update) or not waiting.replaces.keys().isdisjoint(step.reads)):
            steps.append(schedule(waiting))
            waiting = None
        if isinstance(step, Update):
            waiting = step
        else:
            steps.append(step)
    plan.block.steps = [*steps, schedule(waiting)] if waiting else steps
