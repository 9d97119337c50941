"""Tells a waiting user what is going on, on standard error."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Iterator


@contextlib.contextmanager
def step(title: str) -> Iterator[None]:
    """Names a long piece of work and the time it takes; on a terminal, the seconds tick."""
    start, done = time.monotonic(), threading.Event()

    def tick() -> None:
        while not done.wait(1):
            print(f"\r{title} ... {time.monotonic() - start:.0f} s", end="", file=sys.stderr, flush=True)

    ticker = threading.Thread(target=tick if sys.stderr.isatty() else None, daemon=True)
    print(f"{title} ...", end="", file=sys.stderr, flush=True)
    ticker.start()
    try:
        yield
    finally:
        done.set()
        ticker.join()
        again = f"\r{title} ..." if sys.stderr.isatty() else ""
        print(f"{again} {time.monotonic() - start:.1f} s", file=sys.stderr)
