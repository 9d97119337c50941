"""What this machine's CPU can do, and how much of it this process may use."""

from __future__ import annotations

import ctypes
import functools
import math
import os
import platform
import re
import subprocess
from collections.abc import Iterable
from pathlib import Path

import iree._runtime_libs

from torchkiln.runtime_bridge.features import CHECKED, unchecked, with_companions
from torchkiln.runtime_bridge.metadata import Target

Cores = tuple[tuple[int, ...], ...]

MAX_THREADS = 256  # IREE's limit


def normalize_architecture(name: str) -> str:
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(name.lower(), name.lower())


def host_architecture() -> str:
    return normalize_architecture(platform.machine())


def _linux_flags() -> set[str]:
    with open("/proc/cpuinfo") as lines:
        for line in lines:
            key, _, value = (part.strip() for part in line.partition(":"))
            if key in ("flags", "Features"):
                return set(value.split())
            if key == "isa":
                letters, *extensions = value.removeprefix("rv64").split("_")
                return {*letters, *extensions}
    raise OSError("/proc/cpuinfo lists no features")


@functools.cache
def absent_features() -> frozenset[str]:
    """The features that this CPU is not known to have, by LLVM's names."""
    architecture = host_architecture()
    checked = CHECKED.get(architecture, {})
    try:
        flags = _linux_flags()
    except OSError:
        report = subprocess.run([runtime_tool("iree-cpuinfo")], capture_output=True, text=True, check=True).stdout
        reported = [name for name, present in map(str.split, report.splitlines()) if present == "1"]
        return frozenset(checked.keys() - with_companions(architecture, reported))
    return frozenset(name for name, (flag, _) in checked.items() if flag not in flags)


def obstacle(target: Target) -> str:
    """Why this CPU cannot run code for the target, if it cannot."""
    if target.architecture != host_architecture():
        return f"it was compiled for {target.architecture}, and this machine is {host_architecture()}"
    if missing := absent_features().intersection(target.features):
        return f"it was compiled for {target.cpu}, and this CPU lacks {', '.join(sorted(missing))}"
    if unknown := unchecked(target.architecture, target.features):
        return f"it was compiled for {target.cpu} with {', '.join(sorted(unknown))}, which load cannot check"
    return ""


def preference(target: Target) -> tuple[int, ...]:
    """Orders targets, the best for this CPU last: what runs, then the widest vectors, then the most features."""
    wide = (name in target.features for name in ("avx512f", "avx2"))
    return not obstacle(target), *wide, len(CHECKED.get(target.architecture, {}).keys() & set(target.features))


def runtime_tool(name: str) -> Path:
    """A program that comes with IREE's runtime wheel."""
    return Path(iree._runtime_libs.__file__).with_name(name)


def allowed_cores() -> Cores:
    """The logical CPUs that this process may run on, grouped by physical core."""
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))
    if allowed in (places := _openmp_places()):
        allowed = set().union(*places)
    cores: dict[str, list[int]] = {}
    for cpu in sorted(allowed):
        siblings = _read(Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"))
        cores.setdefault(siblings or str(cpu // _threads_per_core()), []).append(cpu)
    return tuple(map(tuple, cores.values()))


@functools.cache
def _threads_per_core() -> int:
    """For systems that do not list each core's threads. Windows and macOS number them side by side."""
    import psutil

    return -(-(psutil.cpu_count() or 1) // (psutil.cpu_count(logical=False) or psutil.cpu_count() or 1))


def _openmp_places() -> list[set[int]]:
    """With OMP_PROC_BIND, importing torch binds the thread to one place, and only OpenMP still knows the others."""
    if not os.environ.keys() & {"OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"}:
        return []
    places = []
    for path in set(re.findall(r"/.*/lib[gi]?omp[^/\n]*\.so[.\d]*$", _read(Path("/proc/self/maps")), re.MULTILINE)):
        openmp = ctypes.CDLL(path)
        for place in range(openmp.omp_get_num_places()):
            cpus = (ctypes.c_int * openmp.omp_get_place_num_procs(place))()
            openmp.omp_get_place_proc_ids(place, cpus)
            places.append(set(cpus))
    return places


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _quotas(root: Path, memberships: str) -> Iterable[float]:
    for line in memberships.splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        relative = Path(group.lstrip("/"))
        for level in (relative, *relative.parents):
            if controllers:
                limit = [_read(root / "cpu" / level / f"cpu.cfs_{name}_us") for name in ("quota", "period")]
            else:
                limit = _read(root / level / "cpu.max").split()
            if len(limit) == 2 and all(map(str.isdigit, limit)):
                yield int(limit[0]) / int(limit[1])


def quota(root: Path = Path("/sys/fs/cgroup"), memberships: Path = Path("/proc/self/cgroup")) -> float:
    """How many CPUs' worth of time the control groups of this process allow."""
    return min(_quotas(root, _read(memberships)), default=math.inf)


def default_threads() -> int:
    # A thread more than the quota pays for gets the whole group throttled in the middle of a call.
    return max(1, int(min(len(allowed_cores()), quota(), MAX_THREADS)))
