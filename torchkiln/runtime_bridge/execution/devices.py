"""IREE devices. Loaded modules with the same thread count share one, and its workers stop when the last is freed."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import os
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torchkiln.errors import ExecutionError
from torchkiln.runtime_bridge.binding import IREE_ERRORS, rt
from torchkiln.runtime_bridge.cpu import Cores, allowed_cores

# Keeps up to 64 freed buffers while all buffers together are under 4 GiB, so that a call finds its pages mapped.
ALLOCATOR = "caching:device_local=*;4gib;64"

# Each flag's value, and IREE's default. Spinning stays off: a spinning worker keeps the caller from its core.
_WORKER_FLAGS = {
    "task_worker_local_memory": (512 << 10, 0),
    "task_worker_stack_size": (1 << 20, 128 << 10),
}
_PATIENCE_SECONDS = 5  # for workers to start or finish, which takes them microseconds once they are scheduled

rt.disable_leak_checker()  # it would report at exit what `never_free` keeps

_lock = threading.Lock()
_retired_allocators: list[rt.VmVariantList] = []
_devices: weakref.WeakValueDictionary[tuple[int, Cores], Device] = weakref.WeakValueDictionary()


def _worker_flags(threads: int, restore: bool = False) -> list[str]:
    """IREE's flags for a pool of workers, or with `restore` their default values."""
    flags = {"task_topology_group_count": (threads, 0), **_WORKER_FLAGS}
    return [f"--{name}={values[restore]}" for name, values in flags.items()]


def tool_flags(threads: int) -> list[str]:
    """A device like ours for IREE's profiler. It always has workers, because local-sync may record no events."""
    cores = allowed_cores()
    cpus = ",".join(str(cores[worker % len(cores)][0]) for worker in range(threads))  # or they would leave them
    flags = ["--device=local-task", f"--device_allocator={ALLOCATOR}", f"--task_topology_cpu_ids={cpus}"]
    return [*flags, *_worker_flags(threads)]


def _wait_until(condition: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.0002)
    return condition()


def _thread_ids() -> set[str]:
    return set(os.listdir("/proc/self/task")) if os.path.isdir("/proc/self/task") else set()


def _place_workers(new_threads: set[str], threads: int, cores: Cores) -> None:
    """Confines workers to the allowed cores, which they leave as they start.

    With a worker for each core, each is pinned, or Linux would wake it on the core of the one that woke it. With cores
    to spare they are not, because pinned processes would crowd the same few.
    """
    everywhere = [cpu for core in cores for cpu in core]
    placed: set[str] = set()

    def place_sleepers() -> bool:
        for thread in new_threads - placed:
            with contextlib.suppress(OSError):
                name, _, status = Path(f"/proc/self/task/{thread}/stat").read_text().partition("(")[2].rpartition(") ")
                # One that has named itself and gone to sleep is past setting its own affinity.
                if name.startswith("iree-worker-") and status.startswith("S"):
                    placed.add(thread)
                    own = cores[int(name.rpartition("-")[2]) % len(cores)]
                    os.sched_setaffinity(int(thread), own if threads == len(cores) else everywhere)
        return len(placed) >= min(threads, len(new_threads))

    _wait_until(place_sleepers)


class Memory:
    """Keeps a device's allocator alive, which a buffer needs and does not do itself. It keeps no workers."""

    def __init__(self, instance: rt.VmInstance, hal_module: rt.VmModule) -> None:
        # The bindings' own `allocator` would hold the whole device.
        context, value = rt.VmContext(instance, [hal_module]), rt.VmVariantList(1)
        value.push_int(0)
        for name in ("devices.get", "device.allocator"):
            argument, value = value, rt.VmVariantList(1)
            context.invoke(hal_module.lookup_function(name), argument, value)
        # The garbage collector may get to a buffer only after this object, so the allocator is freed later still.
        weakref.finalize(self, _retired_allocators.append, value)


class Device:
    def __init__(self, threads: int, cores: Cores) -> None:
        self.instance = rt.VmInstance()
        threads_before = _thread_ids()
        # The flags are process-wide, and read when a driver is created.
        rt.parse_flags(*_worker_flags(threads))
        try:
            driver = rt.create_hal_driver("local-sync" if threads == 1 else "local-task")
            hal = driver.create_default_device(allocators=[ALLOCATOR])
        except IREE_ERRORS as error:
            raise ExecutionError(
                f"cannot start {threads} worker threads. Ask for fewer, or raise the process's limits: {error}"
            ) from None
        finally:
            rt.parse_flags(*_worker_flags(threads, restore=True))
        if threads > 1:
            _place_workers(_thread_ids() - threads_before, threads, cores)
        self._handles = [driver, hal, hal.allocator, rt.create_hal_module(self.instance, hal)]
        self.memory = Memory(self.instance, self._handles[-1])
        self._live_modules: list[None] = []
        weakref.finalize(self, _stop, self._handles, self._live_modules).atexit = False

    @property
    def allocator(self) -> rt.HalAllocator:
        return self._handles[2]

    def wrap_module(self, memory: memoryview) -> rt.VmModule:
        # A worker may be the last to let go of the module. A callback that is not Python code keeps the GIL throughout.
        module = rt.VmModule.wrap_buffer(self.instance, memory, self._live_modules.pop)
        self._live_modules.append(None)
        return module

    def new_context(self, modules: Sequence[rt.VmModule]) -> rt.VmContext:
        return rt.VmContext(self.instance, [self._handles[-1], *modules])


def _stop(handles: list[Any], live_modules: list[None]) -> None:
    """Stopping joins the workers while it holds the GIL, which one of them needs if it still has a module to free."""
    if _wait_until(lambda: not live_modules):
        handles.clear()
    else:
        never_free(handles)


def get_device(threads: int) -> Device:
    key = threads, allowed_cores()
    with _lock:
        if (device := _devices.get(key)) is None:
            device = _devices[key] = Device(*key)
        return device


def release_scratch() -> None:
    """Gives back the memory that all devices keep between calls."""
    _retired_allocators.clear()
    for reference in _devices.valuerefs():
        if (device := reference()) is not None:
            device.allocator.trim()


def never_free(value: Any) -> None:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def _abandon_devices() -> None:
    """A forked child has none of its parent's workers."""
    global _lock
    _lock = threading.Lock()
    for device in _devices.values():
        never_free(device)
    _devices.clear()


# As a process ends, objects are freed in any order, so none of these may be.
atexit.register(_abandon_devices)
never_free(_retired_allocators)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon_devices)
