"""Keeps Python's garbage collector from taking a tenth of a build's time, and gives back what a build has freed."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import platform
import threading
from collections.abc import Iterator

_OBJECTS_BETWEEN_PASSES = 100_000
_turn = threading.Lock()


@contextlib.contextmanager
def only_new_garbage() -> Iterator[None]:
    """Within it, the collector seldom runs, and passes over none of the million objects that the imports have made."""
    if not _turn.acquire(blocking=False):
        yield
        return
    thresholds, is_users = gc.get_threshold(), gc.get_freeze_count() > 0
    try:
        gc.set_threshold(thresholds[0] and max(thresholds[0], _OBJECTS_BETWEEN_PASSES))
        if not is_users:
            gc.freeze()
        yield
    finally:
        gc.set_threshold(*thresholds)
        if not is_users:
            gc.unfreeze()
        _turn.release()


def give_back_memory() -> None:
    """glibc keeps freed pages that lie below any that are in use, and a build leaves tens of megabytes of them."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """The collector's passes over a large graph would make the time grow faster than the model."""
    collects = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collects:
            gc.enable()
