"""The scan of a state-space or linear-attention layer, as one kernel."""

from __future__ import annotations

import math

from torchkiln.lowering.ir.dtypes import float32
from torchkiln.lowering.ir.index import Size, fixed
from torchkiln.lowering.ir.routine import Private, Routine
from torchkiln.lowering.ir.scalar import Scalar, fma
from torchkiln.lowering.ir.tensor import Tensor
from torchkiln.lowering.registry import Op, pattern

_LANES = 32  # value features that go together; with 128 key features, their state fills half of the first cache


@pattern("torchkiln.state_scan")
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
