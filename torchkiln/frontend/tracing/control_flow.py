"""Branches and loops for code that is being traced: replayed models, and decompositions.

The functions given to them may close over sizes, but get every tensor as an argument.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torchkiln.frontend.tracing.graph import COND, WHILE_LOOP, Graph, TensorValue, leaves
from torchkiln.frontend.tracing.tracer import current_recorder

aten = torch.ops.aten
Function = Callable[..., Any]


def as_tensor(scalar: Any) -> torch.Tensor:
    """A Python or symbolic scalar as a 0-d tensor that holds it exactly."""
    if isinstance(scalar, torch.Tensor):
        return scalar
    is_bool, is_int = isinstance(scalar, bool | torch.SymBool), isinstance(scalar, int | torch.SymInt)
    dtype = torch.bool if is_bool else torch.int64 if is_int else torch.float64
    return aten.scalar_tensor.default(scalar, dtype=dtype)


def _as_flag(predicate: Any) -> torch.Tensor:
    return as_tensor(predicate).reshape(()).to(torch.bool)


def _tensors(operands: Sequence[Any]) -> list[torch.Tensor]:
    return [operand for operand in operands if isinstance(operand, torch.Tensor)]


def _results(nest: Any) -> list[torch.Tensor]:
    return [as_tensor(result) for result in leaves(nest) if result is not None]


def _subgraph(function: Function, operands: Sequence[Any]) -> Graph:
    """Scalars among the operands need not be passed, since symbols are visible everywhere."""
    recorder = current_recorder()
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in _tensors(operands)):
        raise NotImplementedError("gradients do not flow through control flow")

    def call(*tensors: torch.Tensor) -> list[torch.Tensor]:
        remaining = iter(tensors)
        results = function(*(next(remaining) if isinstance(each, torch.Tensor) else each for each in operands))
        return _results(results)

    graph, mutated = recorder.tracer.trace(call, _tensors(operands), recorder.location)
    if mutated:
        raise NotImplementedError("a branch or a loop's body changes one of its operands in place")
    return graph


def cond(predicate: Any, if_true: Function, if_false: Function, operands: Sequence[Any]) -> list[torch.Tensor]:
    recorder = current_recorder()
    yes, no = _subgraph(if_true, operands), _subgraph(if_false, operands)
    varying = [
        (index, axis)
        for index, (a, b) in enumerate(zip(yes.outputs, no.outputs, strict=True))
        for axis, sizes in enumerate(zip(a.shape, b.shape, strict=True))
        if not statically_known_true(sizes[0] == sizes[1])
    ]
    if not varying:
        return recorder.emit(COND, [_as_flag(predicate), *_tensors(operands)], yes.outputs, subgraphs=(yes, no))
    if any(node.is_random for node in (*yes.nodes, *no.nodes)):
        raise NotImplementedError("its branches draw random numbers and give results of different sizes")

    # One cond finds the sizes, so that in a second one both branches give the same.
    def measure(branch: Function, *values: Any) -> list[Any]:
        results = _results(branch(*values))
        return [results[index].shape[axis] for index, axis in varying]

    def restate(branch: Function, *values: Any) -> list[torch.Tensor]:
        results = _results(branch(*values))
        for (index, axis), size in zip(varying, sizes, strict=True):
            like = TensorValue(
                results[index].dtype, (*results[index].shape[:axis], size, *results[index].shape[axis + 1 :])
            )
            (results[index],) = current_recorder().emit(aten.slice.Tensor, (results[index], axis, 0, size), [like])
        return results

    sizes = [size.item() for size in cond(predicate, partial(measure, if_true), partial(measure, if_false), operands)]
    for size in sizes:
        torch._check(size >= 0)
    branches = _subgraph(partial(restate, if_true), operands), _subgraph(partial(restate, if_false), operands)
    return recorder.emit(COND, [_as_flag(predicate), *_tensors(operands)], branches[0].outputs, subgraphs=branches)


def while_loop(condition: Function, body: Function, carried: Sequence[Any], extra: Sequence[Any] = ()) -> list[Any]:
    """Repeats `carried = body(*carried, *extra)` while `condition(*carried, *extra)` holds."""
    is_scalar = [not isinstance(value, torch.Tensor) for value in carried]
    initial = [as_tensor(value) for value in carried]

    def restored(values: Sequence[Any]) -> list[Any]:
        flags = is_scalar + [False] * len(extra)
        return [value.item() if flag else value for value, flag in zip(values, flags, strict=False)]

    operands = [*initial, *extra]
    subgraphs = (
        _subgraph(lambda *values: _as_flag(next(leaves(condition(*restored(values))))), operands),
        _subgraph(lambda *values: body(*restored(values)), operands),
    )
    return restored(current_recorder().emit(WHILE_LOOP, _tensors(operands), initial, subgraphs=subgraphs))


def scan(
    combine: Function, initial: Sequence[torch.Tensor], sequences: Sequence[torch.Tensor], extra: Sequence[Any] = ()
) -> list[torch.Tensor]:
    """`combine(*carried, *rows, *extra)` gives the new carried values and then rows of results, which are stacked."""
    length, carried_count = sequences[0].shape[0], len(initial)

    def step(position: torch.Tensor, *values: Any) -> list[Any]:
        carried, rest = values[:carried_count], values[carried_count:]
        rows = [sequence.index_select(0, position.reshape(1)).squeeze(0) for sequence in rest[: len(sequences)]]
        return list(leaves(combine(*carried, *rows, *rest[len(sequences) :])))

    start = as_tensor(0)
    if statically_known_true(length == 0):
        sequences = [sequence.new_zeros((1, *sequence.shape[1:])) for sequence in sequences]
    row_types = _subgraph(step, [start, *initial, *sequences, *extra]).outputs[carried_count:]
    stacks = [torch.zeros((length, *row.shape), dtype=row.dtype) for row in row_types]
    if statically_known_true(length == 0):
        return [*initial, *stacks]

    def body(position: torch.Tensor, *values: Any) -> list[torch.Tensor]:
        end = carried_count + len(stacks)
        results = step(position, *values[:carried_count], *values[end:])
        pairs = zip(values[carried_count:end], results[carried_count:], strict=True)
        filled = [stack.index_put((position.reshape(1),), row.unsqueeze(0)) for stack, row in pairs]
        return [position + 1, *results[:carried_count], *filled]

    return while_loop(lambda position, *_: position < length, body, [start, *initial, *stacks], [*sequences, *extra])[
        1:
    ]
