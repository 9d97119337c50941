"""Where a build's time goes, phase by phase and pass by pass."""

from __future__ import annotations

import contextlib
import contextvars
import os
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, field


@dataclass
class Timings:
    """The wall time of a phase, summed over the times that it ran, and that of the phases within it. Print it."""

    name: str
    seconds: float = 0.0
    count: int = 0
    parts: dict[str, Timings] = field(default_factory=dict)

    def _lines(self, depth: int) -> Iterator[str]:
        yield f"{self.seconds:8.2f} s  {'  ' * depth}{self.name}{f' ({self.count} times)' if self.count > 1 else ''}"
        for part in self.parts.values():
            yield from part._lines(depth + 1)

    def __str__(self) -> str:
        return "\n".join(self._lines(0))


_current: contextvars.ContextVar[Timings | None] = contextvars.ContextVar("timings", default=None)


@contextlib.contextmanager
def _running(phase: Timings) -> Iterator[Timings]:
    token, start = _current.set(phase), time.perf_counter()
    try:
        yield phase
    finally:
        phase.seconds += time.perf_counter() - start
        phase.count += 1
        _current.reset(token)


def timings() -> contextlib.AbstractContextManager[Timings]:
    """Times the phases of all that this thread exports, compiles and loads within it."""
    return _running(Timings("in all"))


@contextlib.contextmanager
def timed(name: str) -> Iterator[None]:
    """Marks a block or a function as a phase. With TORCHKILN_TIMINGS=1, each outermost one is printed as it ends."""
    outer = _current.get()
    with _running(outer.parts.setdefault(name, Timings(name)) if outer else Timings(name)) as phase:
        yield
    if outer is None and os.environ.get("TORCHKILN_TIMINGS", "0") not in ("", "0"):
        print(phase, file=sys.stderr)
