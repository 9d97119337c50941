"""The steps of an RNN, LSTM or GRU layer, as one kernel. The frontend has made the input products a matrix product."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torchkiln.lowering.functions.exponential import sigmoid, tanh
from torchkiln.lowering.ir.backend import is_portable
from torchkiln.lowering.ir.index import Size, ceildiv, estimate, fixed, smaller
from torchkiln.lowering.ir.products import contract
from torchkiln.lowering.ir.program import repeat, require
from torchkiln.lowering.ir.routine import SUMS_IN_REGISTERS, Routine
from torchkiln.lowering.ir.scalar import Scalar, const, fma, fold, guard, maximum, scalar
from torchkiln.lowering.ir.tensor import Tensor, cast, compute
from torchkiln.lowering.patterns.lines import stored_once
from torchkiln.lowering.patterns.matrices import Work
from torchkiln.lowering.patterns.movement.views import with_slice
from torchkiln.lowering.registry import Op, pattern

_LANES = 16  # units that are packed together
_TILE_ROWS = 6
_CACHED_WEIGHTS = 1 << 17  # elements; more are read from beyond a core's own cache at each step
_MOST_ROWS = 18  # that share one such pass over the weights: enough to hide it


def _lstm(inputs: Sequence[Scalar], hidden: Sequence[Scalar], cell: Scalar) -> tuple[Scalar, Scalar]:
    enter, forget, candidate, leave = (a + b for a, b in zip(inputs, hidden, strict=True))
    cell = sigmoid(forget) * cell + sigmoid(enter) * tanh(candidate)
    return sigmoid(leave) * tanh(cell), cell


def _gru(inputs: Sequence[Scalar], hidden: Sequence[Scalar], state: Scalar) -> tuple[Scalar, Scalar]:
    candidate = tanh(inputs[2] + sigmoid(inputs[0] + hidden[0]) * hidden[2])
    state = (state - candidate) * sigmoid(inputs[1] + hidden[1]) + candidate
    return state, state


def _plain(activation: Callable[[Scalar], Scalar]) -> Callable[..., tuple[Scalar, Scalar]]:
    return lambda inputs, hidden, state: (activation(inputs[0] + hidden[0]), state)


# A step gives a unit's output, and what the unit keeps for its next step.
_STEPS = {"lstm": _lstm, "gru": _gru, "rnn_tanh": _plain(tanh), "rnn_relu": _plain(lambda x: maximum(x, 0))}


def _packed(weights: Tensor, gates: int, lanes: int) -> Tensor:
    """[direction, gates * units, depth] as [direction, block of units, gate, depth, lane], padded with zeros."""
    directions, rows, depth = weights.shape
    units = rows // gates

    def element(direction: Size, block: Size, gate: Size, k: Size, lane: Size) -> Any:
        unit = block * lanes + lane
        return guard(unit < units, weights.at(direction, gate * units + unit, k), 0)

    return stored_once(compute([directions, ceildiv(units, lanes), gates, depth, lanes], weights.dtype, element))


def _products(routine: Routine, packed: Tensor, rows: int, state: Callable[[Size, Size], Scalar], step: Size) -> Work:
    """The product of each row's `state` with the weights, as [row, gate, unit]."""
    direction, (_, blocks, gates, depth, lanes) = routine.position[0], map(fixed, packed.shape)
    products, height = (
        Work(routine, [rows, gates, blocks * lanes], packed.dtype),
        ceildiv(rows, ceildiv(rows, _TILE_ROWS)),
    )

    def multiply(first: Size, together: int) -> None:
        with routine.loop(gates // together) as group, routine.lanes(lanes) as lane:
            places = [(first + row, group * together + gate) for row in range(height) for gate in range(together)]

            def add(k: Size, *sums: Scalar) -> list[Scalar]:
                terms = zip(places, sums, strict=True)
                return [
                    fma(state(row, k), packed.at(direction, block, gate, k, lane), old) for (row, gate), old in terms
                ]

            for (row, gate), total in zip(
                places, fold(depth, [const(0, packed.dtype)] * len(places), add), strict=True
            ):
                products[row, gate, block * lanes + lane] = total

    with routine.loop(blocks) as turn:
        # Every other step goes backwards, and so starts with the weights that are still in the cache.
        block = routine.index(turn + step % 2 * (blocks - 1 - 2 * turn))
        with routine.loop(ceildiv(rows, height)) as tile:
            first = smaller(tile * height, rows - height)
            with routine.when(SUMS_IN_REGISTERS.index * 4 >= height * gates * lanes * packed.dtype.bytes):
                multiply(first, gates)
            with routine.otherwise():
                multiply(first, 1)
    return products


def _step_by_step(
    op: Op, kind: str, inputs: Tensor, state: Tensor, cell: Tensor, weights: Tensor, bias: Tensor, projection: Any
) -> list[Tensor]:
    """For portable linalg: a loop in which each step is a matrix product and an op on its elements."""
    units, gates = cell.shape[-1], fixed(weights.shape[1] // cell.shape[-1])

    def times(rows: Tensor, matrices: Tensor) -> Tensor:
        shape, depth = [*rows.shape[:2], matrices.shape[1]], rows.shape[2:]
        return contract(shape, op.dtype, depth, lambda at, k: (rows.at(*at[:2], *k), matrices.at(at[0], at[2], *k)))

    def step(time: Size, state: Tensor, cell: Tensor, states: Tensor, cells: Tensor) -> list[Tensor]:
        products = times(state, weights)

        def element(direction: Size, row: Size, j: Size) -> tuple[Scalar, Scalar]:
            places = [gate * units + j for gate in range(gates)]
            given = [inputs.at(direction, time, row, place) for place in places]
            hidden = [products.at(direction, row, place) + bias.at(direction, place) for place in places]
            return _STEPS[kind](given, hidden, cell.at(direction, row, j))

        output = compute(cell.shape, op.dtype, lambda *at: element(*at)[0])
        kept = compute(cell.shape, op.dtype, lambda *at: element(*at)[1])
        output = cast(times(output, projection), op.dtype) if projection else output
        return [output, kept, with_slice(states, output, 1, time + 1), with_slice(cells, kept, 1, time + 1)]

    firsts = [cast(each, op.dtype) for each in (state, cell)]
    histories = [
        compute(shape, op.dtype, lambda direction, _, *at, first=first: first.at(direction, *at))
        for shape, first in zip(op.shapes, firsts, strict=True)
    ]
    return repeat(inputs.shape[1], [*firsts, *histories], step)[2:]


@pattern("torchkiln.recurrence")
def recurrence(
    op: Op, kind: str, inputs: Tensor, state: Tensor, cell: Tensor, weights: Tensor, bias: Tensor, projection: Any
) -> list[Tensor]:
    """Each worker takes a few rows of the batch in one direction through all steps."""
    (directions, steps, batch, _), width, units = inputs.shape, state.shape[-1], cell.shape[-1]
    require((), lambda: scalar(steps) > 0, "a recurrent layer needs a sequence that is not empty")
    if is_portable():
        return _step_by_step(op, kind, inputs, state, cell, weights, bias, projection)
    gates = fixed(weights.shape[1] // units)
    examples, most = (
        max(estimate(batch), 1),
        _TILE_ROWS if estimate(weights.numel // directions) <= _CACHED_WEIGHTS else _MOST_ROWS,
    )
    rows = ceildiv(examples, max(ceildiv(examples, most), 2 // estimate(directions)))
    weights, projection = _packed(weights, gates, _LANES), projection and _packed(projection, 1, _LANES)
    with Routine([directions, ceildiv(batch, rows)]) as routine:
        direction, tile = routine.position
        # No element of these is written twice, or read before it is written, so expressions may read them.
        states, cells = (Work(routine, [steps + 1, rows, size], op.dtype) for size in (width, units))
        outputs = Work(routine, [steps + 1, rows, units], op.dtype) if projection else states

        def example(row: Size) -> Size:
            return smaller(tile * rows + row, batch - 1)

        with routine.loop(rows) as row:
            states.assign((0, row), 0, width, lambda j: state.at(direction, example(row), j))
            cells.assign((0, row), 0, units, lambda j: cell.at(direction, example(row), j))
        with routine.loop(steps) as step:
            products = _products(
                routine, weights, rows, lambda r, k: states.tensor.at(direction, tile, step, r, k), step
            )
            with routine.loop(rows) as row, routine.loop(units, independent=True) as j:
                given = [inputs.at(direction, step, example(row), gate * units + j) for gate in range(gates)]
                hidden = [products[row, gate, j] + bias.at(direction, gate * units + j) for gate in range(gates)]
                outputs[step + 1, row, j], cells[step + 1, row, j] = _STEPS[kind](given, hidden, cells[step, row, j])
            if projection:
                narrow = _products(
                    routine, projection, rows, lambda *at: outputs.tensor.at(direction, tile, step + 1, *at), step
                )
                with routine.loop(rows) as row:
                    states.assign((step + 1, row), 0, width, lambda j: narrow[row, 0, j])

    def untiled(tiled: Tensor, shape: Sequence[Size]) -> Tensor:
        return compute(shape, op.dtype, lambda d, step, row, j: tiled.at(d, row // rows, step, row % rows, j))

    return list(map(untiled, (states.tensor, cells.tensor), op.shapes))
