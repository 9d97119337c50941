"""IREE devices, one for each thread count, shared by all loaded modules of a process."""

from __future__ import annotations

import ctypes
import os
import threading
import time
from pathlib import Path
from typing import Any

from iree.runtime import _binding as rt

from torchkiln.runtime_bridge.cpu import allowed_cores

MAX_THREADS = 256  # IREE's limit

# Keeps up to 64 freed buffers while all buffers together are under 4 GiB, so that a call finds its pages mapped.
ALLOCATOR = "caching:device_local=*;4gib;64"

# Each flag's value, and IREE's default. Spinning stays off: a spinning worker keeps the caller from its core.
_WORKER_FLAGS = {
    "task_worker_local_memory": (4 << 20, 0),
    "task_worker_stack_size": (1 << 20, 128 << 10),
}

rt.disable_leak_checker()  # it would report at exit what `never_free` keeps

_lock = threading.Lock()
_devices: dict[int, Device] = {}


def _worker_flags(threads: int, restore: bool = False) -> list[str]:
    """IREE's flags for a pool of workers, or with `restore` their default values."""
    flags = {"task_topology_group_count": (threads, 0), **_WORKER_FLAGS}
    return [f"--{name}={values[restore]}" for name, values in flags.items()]


def tool_flags(threads: int) -> list[str]:
    """A device like ours for IREE's profiler. It always has workers, because local-sync may record no events."""
    flags = ["--device=local-task", f"--device_allocator={ALLOCATOR}", *_worker_flags(threads)]
    if cores := _cores_to_pin(threads):
        flags.append(f"--task_topology_cpu_ids={','.join(str(core[0]) for core in cores)}")
    return flags


def _cores_to_pin(threads: int) -> list[list[int]]:
    """None if there are cores to spare, because pinned processes would crowd the same few."""
    cores = allowed_cores()
    return cores if len(cores) == threads else []


def _thread_ids() -> set[str]:
    return set(os.listdir("/proc/self/task")) if os.path.isdir("/proc/self/task") else set()


def _pin_workers(new_threads: set[str], cores: list[list[int]]) -> None:
    """Linux tends to wake a worker on the core of the one that woke it, where they take turns."""
    deadline = time.monotonic() + 0.02
    while new_threads and time.monotonic() < deadline:
        for thread in list(new_threads):
            try:
                # A worker names itself once it has started.
                name = Path(f"/proc/self/task/{thread}/comm").read_text().strip()
                if name.startswith("iree-worker-"):
                    new_threads.remove(thread)
                    os.sched_setaffinity(int(thread), cores[int(name.rpartition("-")[2]) % len(cores)])
            except OSError:
                new_threads.discard(thread)
        time.sleep(0.0002)


class Device:
    def __init__(self, threads: int) -> None:
        self.instance = rt.VmInstance()
        threads_before = _thread_ids()
        # The flags are process-wide, and read when a driver is created.
        rt.parse_flags(*_worker_flags(threads))
        try:
            self._driver = rt.create_hal_driver("local-sync" if threads == 1 else "local-task")
        finally:
            rt.parse_flags(*_worker_flags(threads, restore=True))
        if cores := _cores_to_pin(threads):
            _pin_workers(_thread_ids() - threads_before, cores)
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
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def _forget_devices() -> None:
    """A forked child has none of its parent's worker threads."""
    global _lock
    _lock = threading.Lock()
    _devices.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_devices)
