"""What this machine's CPU can do, and how much of it this process may use."""

from __future__ import annotations

import functools
import math
import os
import platform
import subprocess
from collections.abc import Iterable
from pathlib import Path

import iree._runtime_libs


def _same(names: str) -> dict[str, str]:
    return {name: name for name in names.split()}


# LLVM's name and Linux's for each feature whose instructions generated code can hold.
_LINUX_NAMES: dict[str, dict[str, str]] = {
    "x86_64": {
        **_same("ssse3 sse4a popcnt movbe avx avx2 fma fma4 xop tbm f16c bmi2 gfni vpclmulqdq"),
        **_same("avx512f avx512cd avx512vl avx512dq avx512bw avx512ifma avx512vbmi"),
        **{f"avx512{name}": f"avx512_{name}" for name in "vnni vbmi2 bitalg vpopcntdq bf16 fp16".split()},
        "sse3": "pni",
        "sse4.1": "sse4_1",
        "sse4.2": "sse4_2",
        "bmi": "bmi1",
        "lzcnt": "abm",
        "pclmul": "pclmulqdq",
        "avxvnni": "avx_vnni",
    },
    "aarch64": {
        **_same("i8mm bf16 sve sve2 sme sme2 sha3"),
        "neon": "asimd",
        "dotprod": "asimddp",
        "fullfp16": "asimdhp",
        "fp16fml": "asimdfhm",
        "rdm": "asimdrdm",
        "complxnum": "fcma",
        "lse": "atomics",
    },
    "riscv64": _same("m a f d c v zba zbb zbs zfh zvfh"),
}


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
    """The features that this CPU is known to lack, by LLVM's names."""
    try:
        flags = _linux_flags()
    except OSError:
        report = subprocess.run([runtime_tool("iree-cpuinfo")], capture_output=True, text=True, check=True).stdout
        return frozenset(name for name, present in map(str.split, report.splitlines()) if present == "0")
    return frozenset(name for name, flag in _LINUX_NAMES.get(host_architecture(), {}).items() if flag not in flags)


def runtime_tool(name: str) -> Path:
    """A program that comes with IREE's runtime wheel."""
    return Path(iree._runtime_libs.__file__).with_name(name)


def allowed_cores() -> list[list[int]]:
    """The logical CPUs that this process may run on, grouped by physical core."""
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    cores: dict[str, list[int]] = {}
    for cpu in sorted(allowed):
        siblings = _read(Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"))
        cores.setdefault(siblings or str(cpu), []).append(cpu)
    return list(cores.values())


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
    return max(1, int(min(len(allowed_cores()), quota())))
