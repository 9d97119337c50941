"""RNN, LSTM and GRU as matrix products around one op for the steps, whose graph does not grow with the length."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchkiln.frontend.tracing import control_flow

aten = torch.ops.aten

torch.library.define(
    "torchkiln::recurrence",
    "(str kind, Tensor inputs, Tensor state, Tensor cell, Tensor weights, Tensor bias, Tensor? projection)"
    " -> (Tensor, Tensor)",
)


@torch.library.register_fake("torchkiln::recurrence")
def _histories(kind: str, inputs: Tensor, state: Tensor, cell: Tensor, *_: Any) -> tuple[Tensor, ...]:
    """`inputs` is [direction, step, row, gates * units]. Gives every state and cell, the first included."""
    directions, steps, rows, _width = inputs.shape
    for first in (state, cell):
        torch._check((first.shape[0] == directions) & (first.shape[1] == rows), lambda: "the state has the wrong size")
    return tuple(inputs.new_empty(directions, steps + 1, rows, each.shape[-1]) for each in (state, cell))


def _lstm_slopes(inputs: Tensor, hidden: Tensor, cells: Tensor) -> tuple[Tensor, ...]:
    enter, forget, candidate, leave = (inputs + hidden).chunk(4, -1)
    enter, forget, candidate, leave = enter.sigmoid(), forget.sigmoid(), candidate.tanh(), leave.sigmoid()
    squashed, nothing = cells[:, 1:].tanh(), torch.zeros_like(leave)
    into_cell = [candidate * enter * (1 - enter), cells[:, :-1] * forget * (1 - forget), enter * (1 - candidate**2)]
    by_cell = torch.stack([*into_cell, nothing], -2)
    by_output = torch.stack([nothing, nothing, nothing, squashed * leave * (1 - leave)], -2)
    return leave * squashed, leave * (1 - squashed**2), forget, by_output, by_cell, by_cell


def _gru_slopes(inputs: Tensor, hidden: Tensor, cells: Tensor) -> tuple[Tensor, ...]:
    given, own = inputs.chunk(3, -1), hidden.chunk(3, -1)
    reset, update = (given[0] + own[0]).sigmoid(), (given[1] + own[1]).sigmoid()
    candidate = (given[2] + reset * own[2]).tanh()
    inner = (1 - update) * (1 - candidate**2)
    gates = [inner * own[2] * reset * (1 - reset), (cells[:, :-1] - candidate) * update * (1 - update)]
    by_hidden, by_input = torch.stack([*gates, inner * reset], -2), torch.stack([*gates, inner], -2)
    return cells[:, 1:], torch.ones_like(update), update, torch.zeros_like(by_input), by_hidden, by_input


def _plain_slopes(is_relu: bool, inputs: Tensor, hidden: Tensor, cells: Tensor) -> tuple[Tensor, ...]:
    output = (inputs + hidden).relu() if is_relu else (inputs + hidden).tanh()
    slope, nothing = (output > 0).to(output.dtype) if is_relu else 1 - output**2, torch.zeros_like(output)
    return output, nothing, nothing, slope.unsqueeze(-2), nothing.unsqueeze(-2), nothing.unsqueeze(-2)


# For all steps at once: the output; its derivative by the new cell; the new cell's by the old; the output's by the
# gates; and the new cell's by the gates' hidden part and by their input part.
_SLOPES: dict[str, Callable[..., tuple[Tensor, ...]]] = {
    "lstm": _lstm_slopes,
    "gru": _gru_slopes,
    "rnn_tanh": functools.partial(_plain_slopes, False),
    "rnn_relu": functools.partial(_plain_slopes, True),
}


def _remember(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.kind = inputs[0]
    ctx.save_for_backward(inputs[1], *inputs[4:], *output)


def _backward(ctx: Any, to_states: Tensor, to_cells: Tensor) -> tuple[Tensor | None, ...]:
    """Only the linear recurrence of the gradients runs step by step."""
    inputs, weights, bias, projection, states, cells = ctx.saved_tensors
    hidden = (states[:, :-1].flatten(1, 2) @ weights.mT + bias.unsqueeze(1)).view(inputs.shape)
    outputs, through_cell, keeps, by_output, by_hidden, by_input = _SLOPES[ctx.kind](inputs, hidden, cells)

    def to_gates(to_output: Tensor, to_cell: Tensor, by_output: Tensor, by_cell: Tensor) -> Tensor:
        return (to_output.unsqueeze(-2) * by_output + to_cell.unsqueeze(-2) * by_cell).flatten(-2)

    def step(to_state: Tensor, to_cell: Tensor, *rest: Tensor) -> list[Tensor]:
        direct_state, direct_cell, through_cell, keep, by_output, by_hidden, weights, *projection = rest
        to_output = to_state @ projection[0] if projection else to_state
        to_cell = to_cell + to_output * through_cell
        earlier = to_gates(to_output, to_cell, by_output, by_hidden) @ weights
        return [direct_state + earlier, direct_cell + to_cell * keep, to_state, to_output, to_cell]

    sequences = [to_states[:, :-1], to_cells[:, :-1], through_cell, keeps, by_output, by_hidden]
    to_state, to_cell, *histories = control_flow.scan(
        step,
        [to_states[:, -1], to_cells[:, -1]],
        [sequence.transpose(0, 1).flip(0) for sequence in sequences],
        [weights] if projection is None else [weights, projection],
    )
    to_states, to_outputs, to_cells = (history.flip(0).transpose(0, 1) for history in histories)
    to_hidden = to_gates(to_outputs, to_cells, by_output, by_hidden).flatten(1, 2)
    to_projection = None if projection is None else to_states.flatten(1, 2).mT @ outputs.flatten(1, 2)
    to_inputs, to_weights = (
        to_gates(to_outputs, to_cells, by_output, by_input),
        to_hidden.mT @ states[:, :-1].flatten(1, 2),
    )
    return None, to_inputs, to_state, to_cell, to_weights, to_hidden.sum(1), to_projection


torch.library.register_autograd("torchkiln::recurrence", _backward, setup_context=_remember)


def _layer(kind: str, x: Tensor, first: list[Tensor], directions: list[list[Tensor]], has_bias: bool) -> list[Tensor]:
    inputs = [torch.nn.functional.linear(x, own[0], own[2] if has_bias else None) for own in directions]
    stacks = [torch.stack(same) for same in zip(*directions, strict=True)]
    bias = stacks[3] if has_bias else stacks[1].new_zeros(stacks[1].shape[:2])
    inputs = [each.flip(0) if is_reversed else each for is_reversed, each in enumerate(inputs)]
    projection = stacks[-1] if len(stacks) % 2 else None
    states, cells = torch.ops.torchkiln.recurrence(
        kind, torch.stack(inputs), first[0], first[-1], stacks[1], bias, projection
    )
    outputs = [each[1:].flip(0) if is_reversed else each[1:] for is_reversed, each in enumerate(states)]
    return [torch.cat(outputs, -1), states[:, -1], cells[:, -1]][: 1 + len(first)]


def _network(
    kind: str, x: Tensor, first: Any, parameters: list[Tensor], has_bias: bool, layers: int, *rest: Any
) -> Any:
    dropout, is_training, is_bidirectional, batch_first = rest
    if not x.is_floating_point():
        raise NotImplementedError("recurrent layers are lowered only for real numbers")
    dtype, wide, count = x.dtype, torch.promote_types(x.dtype, torch.float32), 1 + is_bidirectional
    each = len(parameters) // (layers * count)
    groups = [[p.to(wide) for p in parameters[start : start + each]] for start in range(0, len(parameters), each)]
    x, lasts = (x.transpose(0, 1) if batch_first else x).to(wide), []
    for start in range(0, layers * count, count):
        own = [state[start : start + count].to(wide) for state in ([first] if isinstance(first, Tensor) else first)]
        x = torch.dropout(x, dropout, True) if start and is_training and dropout else x
        x, *last = _layer(kind, x, own, groups[start : start + count], has_bias)
        lasts.append(last)
    results = [x.transpose(0, 1) if batch_first else x, *map(torch.cat, zip(*lasts, strict=True))]
    return tuple(result.to(dtype) for result in results)


NETWORKS = {getattr(aten, kind).input: functools.partial(_network, kind) for kind in _SLOPES}
