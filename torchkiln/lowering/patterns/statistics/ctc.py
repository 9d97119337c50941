"""Connectionist temporal classification: the loss of aligning a sequence with its labels, and its gradient."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from torchkiln.lowering.functions.exponential import exp
from torchkiln.lowering.ir import dtypes
from torchkiln.lowering.ir.index import Size, clamp
from torchkiln.lowering.ir.program import require
from torchkiln.lowering.ir.routine import Routine
from torchkiln.lowering.ir.scalar import Scalar, guard, maximum, scalar, where
from torchkiln.lowering.ir.tensor import Tensor, compute, permute
from torchkiln.lowering.patterns.matrices import Work
from torchkiln.lowering.patterns.ordering.scans import log_of_sum, running_sum
from torchkiln.lowering.registry import Op, pattern


class _Lattice:
    """An example's states are its labels with a blank before, between and after them."""

    def __init__(self, scores: Tensor, targets: Tensor, steps: Tensor, lengths: Tensor, blank: int) -> None:
        width = 2 * targets.shape[-1] + 1
        self.scores, (time, batch, classes), self.width = scores, scores.shape, width
        ends, longest = running_sum(lengths), (width - 1) // 2
        self.steps = compute([batch], dtypes.int64, lambda b: clamp(steps.at(b).as_index(), 0, time))
        self.states = compute([batch], dtypes.int64, lambda b: 2 * clamp(lengths.at(b).as_index(), 0, longest) + 1)

        def is_valid(b: Size) -> Scalar:
            fits = ends.at(b) <= targets.numel if targets.rank == 1 else scalar(True)
            return fits & steps.at(b).eq(self.steps.at(b)) & (2 * lengths.at(b) + 1).eq(self.states.at(b))

        def label(b: Size, state: Size) -> Scalar:
            place = state // 2 + (0 if targets.rank == 2 else (ends.at(b) - lengths.at(b)).as_index())
            given = targets.at(*[b][: targets.rank - 1], clamp(place, 0, targets.shape[-1] - 1)).to(dtypes.int64)
            return guard(scalar(state % 2).eq(1) & (state < self.states.at(b)) & (targets.numel > 0), given, blank)

        require([batch], is_valid, "an input length or a target length is out of range")
        require(
            [batch, width], lambda *at: (label(*at) >= 0) & (label(*at) < classes), "a label is out of range", "index"
        )
        self.labels = compute([batch, width], dtypes.int64, lambda *at: clamp(label(*at).as_index(), 0, classes - 1))

    def walk(self, routine: Routine, backwards: bool) -> tuple[Work, Scalar]:
        """The log probability of the paths up to each step and state, or from there on; and that of all paths."""
        (b,) = routine.position
        steps, states = routine.bind(self.steps.at(b)), routine.bind(self.states.at(b))

        def turned(count: Scalar) -> Callable[[Any], Any]:
            return lambda i: count - 1 - i if backwards else i

        time, state = turned(steps), turned(states)
        paths = Work(routine, [self.scores.shape[0] + 1, self.width + 2], self.scores.dtype, lambda *_: -math.inf)
        paths[0, 2] = 0  # Row 0 is before the first step, and two columns lie before the first state.
        with routine.loop(steps) as t, routine.loop(states, independent=True) as s:
            label, other = (self.labels.at(b, state(each)) for each in (scalar(s), maximum(scalar(s) - 2, 0)))
            total = log_of_sum(paths[t, s + 2], paths[t, s + 1])
            total = log_of_sum(total, where(label.ne(other), paths[t, s], -math.inf))
            paths[t + 1, s + 2] = total + self.scores.at(time(t), b, label)
        return paths, log_of_sum(paths[steps, states + 1], paths[steps, states])


@pattern("torchkiln.ctc_loss")
def ctc_loss(op: Op, scores: Tensor, targets: Tensor, steps: Tensor, lengths: Tensor, blank: int) -> list[Tensor]:
    """Gives each example's loss, and the gradient of that loss."""
    lattice = _Lattice(scores, targets, steps, lengths, blank)
    time, batch, classes = scores.shape
    with Routine([batch]) as forward:
        reaching, total = lattice.walk(forward, False)
        losses = Work(forward, [], scores.dtype)
        losses[()] = -total
    with Routine([batch]) as routine:
        (b,), leaving = routine.position, lattice.walk(routine, True)[0]
        count, states = routine.bind(lattice.steps.at(b)), routine.bind(lattice.states.at(b))
        slopes = Work(routine, [time, classes], scores.dtype, lambda t, c: where(t < count, exp(scores.at(t, b, c)), 0))
        with routine.loop(count) as t, routine.loop(states) as s:
            label = routine.bind(lattice.labels.at(b, s))
            through = reaching.tensor.at(b, t + 1, s + 2) + leaving[count - t, states + 1 - s]
            slopes[t, label] = slopes[t, label] - exp(through + losses.tensor.at(b) - scores.at(t, b, label))
    return [losses.tensor, permute(slopes.tensor, [1, 0, 2])]
