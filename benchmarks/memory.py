"""Resident memory, as Linux reports it."""

from __future__ import annotations

import contextlib
import os
import resource
import threading
from pathlib import Path

import psutil


def resident_bytes(process: str = "self") -> int:
    return int(Path(f"/proc/{process}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


class Peak:
    """The most that this process and its children, such as the compiler, hold together within a `with` block."""

    def __init__(self) -> None:
        self.bytes = 0
        self._done = threading.Event()
        self._sampler = threading.Thread(target=self._sample)

    def __enter__(self) -> Peak:
        self._sampler.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._sampler.join()
        self.bytes = max(self.bytes, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)

    def _sample(self) -> None:
        while not self._done.wait(0.2):
            with contextlib.suppress(OSError, psutil.NoSuchProcess):  # A child has just ended.
                self.bytes = max(self.bytes, sum(map(resident_bytes, ["self", *_children()])))


def _children() -> list[str]:
    """At any depth. One that has not yet started its own program shows our memory, and is left out."""
    own = psutil.Process()
    return [str(each.pid) for each in own.children(recursive=True) if each.cmdline() != own.cmdline()]
