"""The steps of an RNN, LSTM or GRU layer, as one kernel. The frontend has made the input products a matrix product."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torchkiln.lowering.functions.exponential import sigmoid, tanh
from torchkiln.lowering.ir.backend import is_portable
from torchkiln.lowering.ir.index import Size, ceildiv, clamp, estimate, fixed, larger, named, smaller
from torchkiln.lowering.ir.products import contract
from torchkiln.lowering.ir.program import repeat, require
from torchkiln.lowering.ir.routine import SUMS_IN_REGISTERS, Private, Routine
from torchkiln.lowering.ir.scalar import Scalar, fma, guard, maximum, scalar
from torchkiln.lowering.ir.teams import Team
from torchkiln.lowering.ir.tensor import Tensor, cast, compute
from torchkiln.lowering.ir.workgroups import WORKERS
from torchkiln.lowering.patterns.lines import stored_once
from torchkiln.lowering.patterns.matrices import Work
from torchkiln.lowering.patterns.movement.views import with_slice
from torchkiln.lowering.registry import Op, pattern

_LANES = 16  # units that are packed together
_TILE_ROWS = 6
_CACHED_WEIGHTS = 1 << 17  # elements; more are read from beyond a core's own cache at each step
_MOST_ROWS = 18  # that share one such pass over the weights: enough to hide it
_AHEAD = 32  # rows of such weights, by which a fetch leads their use
_WORTH_A_WORKER = 1 << 15  # multiply-adds in each step, which take longer than the workers take to meet
_LARGEST_TEAM = 8  # Each worker asks after every other.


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


class _Products:
    """Of the rows' states with one share of the `packed` weights. `sums` has them as [row, gate, unit]."""

    def __init__(self, routine: Routine, packed: Tensor, rows: int) -> None:
        self.routine, self.packed, self.rows = routine, packed, rows
        self.blocks, self.gates, self.depth, _ = map(fixed, packed.shape[1:])
        self.height = ceildiv(rows, ceildiv(rows, _TILE_ROWS))
        self.sums = Work(routine, [rows, self.gates, self.blocks * _LANES], packed.dtype)

    def run(self, direction: Size, step: Size, share: Size, state: Callable[[Size, Size], Scalar]) -> tuple[Size, Size]:
        """Returns the share's first unit, and the end of its last block."""
        routine, shares = self.routine, self.routine.shape[-1]
        first, end = (routine.index(self.blocks * each // shares) for each in (share, share + 1))
        with routine.loop(end - first) as turn, routine.loop(ceildiv(self.rows, self.height)) as tile:
            # Every other step goes backwards, and so starts with the weights that are still in the cache.
            block = routine.index(first + turn + step % 2 * (end - first - 1 - 2 * turn))
            row = smaller(tile * self.height, self.rows - self.height)
            with routine.when(
                SUMS_IN_REGISTERS.index * 4 >= self.height * self.gates * _LANES * self.packed.dtype.bytes
            ):
                self._multiply(direction, block, row, self.gates, state)
            with routine.otherwise():
                self._multiply(direction, block, row, 1, state)
        return first * _LANES, end * _LANES

    def _multiply(
        self, direction: Size, block: Size, row: Size, together: int, state: Callable[[Size, Size], Scalar]
    ) -> None:
        routine, packed = self.routine, self.packed
        fetches_ahead = 1 < self.rows <= _TILE_ROWS and self.blocks * self.gates * self.depth * _LANES > _CACHED_WEIGHTS
        unroll = max(count for count in (1, 2, 4) if self.depth % count == 0 and count * together <= 4)
        with routine.loop(self.gates // together) as group, routine.lanes(_LANES) as lane:
            gates = [group * together + gate for gate in range(together)]
            cells = {(row + n, gate): Private([_LANES], packed.dtype) for n in range(self.height) for gate in gates}
            for cell in cells.values():
                routine.write(cell, [lane], 0)
            with routine.loop(self.depth // unroll) as run:
                for k in (run * unroll + step for step in range(unroll)):
                    weights = {gate: routine.bind(packed.at(direction, block, gate, k, lane)) for gate in gates}
                    for gate in gates if fetches_ahead else ():
                        routine.prefetch(packed.stored(direction, block, gate, k + _AHEAD, 0), 3)
                    for (own, gate), cell in cells.items():
                        routine.write(cell, [lane], fma(state(own, k), weights[gate], routine.read(cell, lane)))
            for (own, gate), cell in cells.items():
                self.sums[own, gate, block * _LANES + lane] = routine.read(cell, lane)


def _sharing(directions: Size, batch: Size, weights: Tensor) -> tuple[int, Size]:
    """How many rows of the batch take the steps together, and how many workers share each of those steps.

    With few rows, weights that overflow a core's cache are divided among all cores. Otherwise only idle cores join in.
    """
    examples, size = max(estimate(batch), 1), estimate(weights.numel // directions)
    if size <= _CACHED_WEIGHTS:
        rows = ceildiv(examples, max(ceildiv(examples, _TILE_ROWS), 2 // estimate(directions)))
    else:
        rows = ceildiv(examples, ceildiv(examples, _MOST_ROWS))
    most = min(rows * size // _WORTH_A_WORKER, _LARGEST_TEAM)
    is_streamed = size > _CACHED_WEIGHTS and rows <= _TILE_ROWS
    at_once = 1 if is_streamed else larger(directions * ceildiv(batch, rows), 1)
    return rows, clamp(WORKERS.index // at_once, 1, most) if most > 1 else 1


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
    """A team of workers takes a few rows of the batch in one direction through all steps."""
    (directions, steps, batch, _), width, units = inputs.shape, state.shape[-1], cell.shape[-1]
    require((), lambda: scalar(steps) > 0, "a recurrent layer needs a sequence that is not empty")
    if is_portable():
        return _step_by_step(op, kind, inputs, state, cell, weights, bias, projection)
    gates, (rows, shares) = fixed(weights.shape[1] // units), _sharing(directions, batch, weights)
    tiles = named(ceildiv(batch, rows))
    jobs, phases = directions * tiles, 2 if projection else 1
    weights, projection = _packed(weights, gates, _LANES), projection and _packed(projection, 1, _LANES)
    with Routine([jobs if shares == 1 else clamp(WORKERS.index // shares, 1, larger(jobs, 1)), shares]) as routine:
        team, (teams, _), (own, _) = Team(routine, jobs), routine.shape, routine.position
        # No element of these ever changes, or is read before it is written, so expressions may read them.
        states, cells = (routine.output([jobs, steps + 1, rows, size], op.dtype) for size in (width, units))
        outputs = routine.output(cells.shape, op.dtype) if projection else states
        hidden, narrow = _Products(routine, weights, rows), projection and _Products(routine, projection, rows)

        def example(row: Size) -> Size:
            return smaller(job % tiles * rows + row, batch - 1)

        def advance(share: Size) -> None:
            first, end = hidden.run(direction, step, share, functools.partial(states.at, job, step))
            with routine.loop(rows) as row, routine.loop(smaller(end, units) - first, independent=True) as offset:
                j = first + offset
                given = [inputs.at(direction, step, example(row), gate * units + j) for gate in range(gates)]
                sums = [hidden.sums[row, gate, j] + bias.at(direction, gate * units + j) for gate in range(gates)]
                new = _STEPS[kind](given, sums, routine.read(cells, job, step, row, j))
                for history, value in zip((outputs, cells), new, strict=True):
                    routine.write(history, [job, step + 1, row, j], value)

        def project(share: Size) -> None:
            first, end = narrow.run(direction, step, share, functools.partial(outputs.at, job, step + 1))
            with routine.loop(rows) as row, routine.loop(smaller(end, width) - first, independent=True) as offset:
                routine.write(states, [job, step + 1, row, first + offset], narrow.sums[row, 0, first + offset])

        with routine.loop(1 if shares == 1 else ceildiv(jobs - own, teams)) as turn:
            job = routine.index(own + turn * teams)
            direction = routine.index(job // tiles)
            for history, first in (states, state), (cells, cell):  # Each worker writes the same values.
                with routine.loop(rows) as row, routine.loop(first.shape[-1], independent=True) as j:
                    routine.write(history, [job, 0, row, j], first.at(direction, example(row), j))
            with routine.loop(steps) as step:
                for phase, work in enumerate([advance, project][:phases]):
                    with team.phase(job, step * phases + phase) as share:
                        work(share)

    def untiled(tiled: Tensor, shape: Sequence[Size]) -> Tensor:
        return compute(shape, op.dtype, lambda d, step, row, j: tiled.at(d * tiles + row // rows, step, row % rows, j))

    return list(map(untiled, (states, cells), op.shapes))
