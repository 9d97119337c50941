"""What becomes of held tensors, once all methods are known."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from torchkiln.errors import ExportError
from torchkiln.frontend.tracing.graph import FIXED_BY_EXPORT, TensorValue
from torchkiln.frontend.tracing.methods import HeldTensor, TracedMethod

aten = torch.ops.aten


def _held_by_value(method: TracedMethod) -> dict[TensorValue, HeldTensor]:
    return dict(zip(method.graph.inputs[len(method.input_names) :], method.held, strict=False))


def drop_unread_attributes(methods: Sequence[TracedMethod]) -> None:
    """A tensor that methods assign and none reads, such as a weight that is normalized anew, is not state."""
    read: set[HeldTensor | None] = set()
    for method in methods:
        graph, held = method.graph, _held_by_value(method)
        operands = [x for node in graph.nodes for x in list(node.operands())[node.op is aten.copy.default :]]
        read.update(map(held.get, [*operands, *graph.outputs]))
    for method in methods:
        count = len(method.input_names)
        for index, position in reversed(list(enumerate(method.changed))):
            if position >= count and (each := method.held[position - count]).is_attribute and each not in read:
                each.is_state = each.is_changed = False
                del method.changed[index], method.graph.outputs[len(method.output_names) + index]


def refuse_branches_on_state(method: TracedMethod) -> None:
    """Capture lets Python read a tensor that no argument has a part in. That holds only while nothing changes it."""
    changing = {value: held.names[0] for value, held in _held_by_value(method).items() if held.is_changed}
    for node in method.graph.nodes if changing else ():
        if (name := next(filter(None, map(changing.get, node.operands())), None)) is None:
            continue
        if node.op is aten._assert_async.msg and node.args[1] == FIXED_BY_EXPORT:
            raise ExportError(
                f"Python code branches on, or needs the value of, {name}, which changes between calls. "
                f"Use torch.cond or torch.where.\n  at {node.location}"
            )
        changing.update((result, name) for result in node.results if isinstance(result, TensorValue))
