"""Tells a waiting user what is going on, on standard error."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass
class _Work:
    amount: int = 0
    done: int = 0
    start: float = 0.0

    def estimate(self) -> str:
        if not 0 < self.done < self.amount:
            return ""
        return f", about {(time.monotonic() - self.start) * (self.amount / self.done - 1):.0f} s more"


_work: ContextVar[_Work | None] = ContextVar("work", default=None)
_CLEAR_REST = "\x1b[K"


def expect(amount: int) -> None:
    """Says how much the step that is under way has left to do, in any unit. Outside a step, nothing is shown."""
    if work := _work.get():
        work.amount, work.done, work.start = amount, 0, time.monotonic()


def advance(amount: int) -> None:
    if work := _work.get():
        work.done += amount


@contextlib.contextmanager
def step(title: str) -> Iterator[None]:
    """Names a long piece of work and the time it takes; on a terminal, the seconds tick."""
    start, done, work = time.monotonic(), threading.Event(), _Work()

    def tick() -> None:
        while not done.wait(1):
            line = f"{title} ... {time.monotonic() - start:.0f} s{work.estimate()}"
            print(f"\r{line}{_CLEAR_REST}", end="", file=sys.stderr, flush=True)

    ticker = threading.Thread(target=tick if sys.stderr.isatty() else None, daemon=True)
    print(f"{title} ...", end="", file=sys.stderr, flush=True)
    ticker.start()
    token = _work.set(work)
    try:
        yield
    finally:
        _work.reset(token)
        done.set()
        ticker.join()
        again = f"\r{_CLEAR_REST}{title} ..." if sys.stderr.isatty() else ""
        print(f"{again} {time.monotonic() - start:.1f} s", file=sys.stderr)
