"""IREE devices, one for each thread count, shared by all loaded modules of a process."""

from __future__ import annotations

import ctypes
import os
import threading
from typing import Any

from iree.runtime import _binding as rt

MAX_THREADS = 256  # IREE's limit

# Keeps up to 64 freed buffers while all buffers together are under 4 GiB, so that a call finds its pages mapped.
ALLOCATOR = "caching:device_local=*;4gib;64"

_WORKER_FLAGS = {
    # Long enough to stay awake between the submissions of one call; after that, workers sleep.
    "task_worker_spin_us": (100, 0),
    "task_worker_local_memory": (4 << 20, 0),
    "task_worker_stack_size": (1 << 20, 128 << 10),
}

_lock = threading.Lock()
_devices: dict[int, Device] = {}


def worker_flags(threads: int, restore: bool = False) -> list[str]:
    """IREE's flags for a pool of workers, or with `restore` their default values."""
    flags = {"task_topology_group_count": (threads, 0), **_WORKER_FLAGS}
    return [f"--{name}={values[restore]}" for name, values in flags.items()]


def driver_name(threads: int) -> str:
    """One thread means the caller's own."""
    return "local-sync" if threads == 1 else "local-task"


class Device:
    def __init__(self, threads: int) -> None:
        self.instance = rt.VmInstance()
        # The flags are process-wide, and read when a driver is created.
        rt.parse_flags(*worker_flags(threads))
        try:
            self._driver = rt.create_hal_driver(driver_name(threads))  # type: ignore[attr-defined]
        finally:
            rt.parse_flags(*worker_flags(threads, restore=True))
        self.hal = self._driver.create_default_device(allocators=[ALLOCATOR])
        self.allocator = self.hal.allocator
        self.hal_module = rt.create_hal_module(self.instance, self.hal)


def get_device(threads: int) -> Device:
    with _lock:
        if threads not in _devices:
            _devices[threads] = Device(threads)
            # Buffers do not keep their allocator alive, and a result may live until the process ends.
            never_free(_devices[threads])
        return _devices[threads]


def never_free(value: Any) -> None:
    rt.disable_leak_checker()
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def _forget_devices() -> None:
    """A forked child has none of its parent's worker threads."""
    global _lock
    _lock = threading.Lock()
    _devices.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_devices)
