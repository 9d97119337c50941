"""Workers that go through the phases of one job together, within a kernel.

Nothing promises that all of them run at once. So a share of a phase belongs to whoever claims it first, and a worker
waits only for shares that another is at work on. One worker alone does them all.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from torchkiln.lowering.ir.dtypes import int64
from torchkiln.lowering.ir.index import Size
from torchkiln.lowering.ir.routine import Routine
from torchkiln.lowering.ir.tensor import compute

_APART = 16  # counters between two that are used, so that no two share a cache line


class Team:
    """Of the routine's positions along its last axis. Each of `jobs` has a count of its own phases."""

    def __init__(self, routine: Routine, jobs: Size) -> None:
        self._routine, self.size = routine, routine.shape[-1]
        if self.size != 1:
            # For each share: twice the phases that are done, and one more while a worker is at the next.
            zeros = compute([jobs, self.size, _APART], int64, lambda *_: 0)
            self._progress = routine.output(zeros.shape, int64, initial=zeros)

    @contextlib.contextmanager
    def phase(self, job: Size, number: Size) -> Iterator[Size]:
        """Gives each share that this worker gets, its own first. It ends once all shares are done."""
        routine = self._routine
        if self.size == 1:
            yield 0
            return
        with routine.loop(self.size) as turn:
            share = routine.index((routine.position[-1] + turn) % self.size)
            with routine.when(routine.raised(self._progress, [job, share, 0], 2 * number + 1).eq(2 * number)):
                yield share
                routine.raised(self._progress, [job, share, 0], 2 * number + 2)
        with routine.loop(self.size) as share:
            with routine.loop_while(lambda: routine.raised(self._progress, [job, share, 0], 0) < 2 * number + 2):
                pass
