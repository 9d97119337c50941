"""The scan of a state-space or linear-attention layer, as one kernel."""

from __future__ import annotations

import math
from collections.abc import Callable

from torchkiln.lowering.ir.backend import unless_portable
from torchkiln.lowering.ir.dtypes import float32
from torchkiln.lowering.ir.index import Size, fixed
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.program import repeat
from torchkiln.lowering.ir.routine import Private, Routine
from torchkiln.lowering.ir.scalar import Scalar, fma, reduce
from torchkiln.lowering.ir.tensor import Tensor, cast, compute
from torchkiln.lowering.patterns.movement.views import with_slice
from torchkiln.lowering.registry import Op, pattern

_LANES = 32  # value features that go together; with 128 key features, their state fills half of the first cache


def _token_by_token(
    op: Op, state: Tensor, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, rate: Tensor | None
) -> list[Tensor]:
    """For portable linalg: a loop in which each token is a few ops on the states of all heads."""
    (batch, tokens, heads, width), depth = value.shape, key.shape[-1]

    def step(token: Size, results: Tensor, held: Tensor) -> list[Tensor]:
        def faded(row: Size, head: Size, k: Size, column: Size) -> Scalar:
            return held.at(row, head, k, column) * decay.broadcast_at(row, token, head, k, column)

        def read(element: Callable[..., Scalar], by: Tensor) -> Tensor:
            def total(row: Size, head: Size, column: Size) -> Scalar:
                return reduce(Opcode.ADD, [depth], lambda k: element(row, head, k, column) * by.at(row, token, head, k))

            return compute([batch, heads, width], float32, total)

        def updated(row: Size, head: Size, k: Size, column: Size) -> Scalar:
            added = value.at(row, token, head, column)
            if rate is not None:
                added = (added - known.at(row, head, column)) * rate.at(row, token, head)
            return fma(key.at(row, token, head, k), added, faded(row, head, k, column))

        known = read(faded, key)
        new = compute(held.shape, float32, updated)
        return [with_slice(results, read(new.at, query), 1, token), new]

    return repeat(tokens, [compute(op.shape, float32, lambda *_: 0), cast(state, float32)], step)


@pattern("torchkiln.state_scan")
@unless_portable(_token_by_token)
def state_scan(
    op: Op, state: Tensor, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, rate: Tensor | None
) -> list[Tensor]:
    """Value features do not mix, so each worker takes a strip of one head's state through all tokens."""
    (batch, tokens, heads, width), depth = value.shape, fixed(key.shape[-1])
    lanes = math.gcd(fixed(width), _LANES)
    with Routine([batch, heads, width // lanes]) as routine:
        row, head, strip = routine.position
        results, last = (routine.output(shape, float32) for shape in op.shapes)
        held, total = Private([depth * lanes], float32), Private([lanes], float32)
        with routine.lanes(lanes) as lane:
            column = strip * lanes + lane

            def faded(token: Size, k: Size) -> Scalar:
                return routine.read(held, k * lanes + lane) * decay.broadcast_at(row, token, head, k, column)

            def add_to_total(element: Scalar, factor: Scalar) -> None:
                routine.write(total, [lane], fma(element, factor, routine.read(total, lane)))

            with routine.loop(depth) as k:
                routine.write(held, [k * lanes + lane], state.at(row, head, k, column))
            with routine.loop(tokens) as token:
                added = routine.bind(value.at(row, token, head, column))
                if rate is not None:
                    routine.write(total, [lane], 0)
                    with routine.loop(depth) as k:
                        add_to_total(faded(token, k), key.at(row, token, head, k))
                    added = routine.bind((added - routine.read(total, lane)) * rate.at(row, token, head))
                routine.write(total, [lane], 0)
                with routine.loop(depth) as k:
                    element = routine.bind(fma(key.at(row, token, head, k), added, faded(token, k)))
                    routine.write(held, [k * lanes + lane], element)
                    add_to_total(element, query.at(row, token, head, k))
                routine.write(results, [row, token, head, column], routine.read(total, lane))
            with routine.loop(depth) as k:
                routine.write(last, [row, head, k, column], routine.read(held, k * lanes + lane))
    return [results, last]
