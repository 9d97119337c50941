"""From a target's name to its triple, CPU and features."""

from __future__ import annotations

import functools
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path

import iree.compiler._mlir_libs

from torchkiln.common.files import system_errors
from torchkiln.errors import ArgumentError
from torchkiln.runtime_bridge.cpu import absent_features, host_architecture, normalize_architecture
from torchkiln.runtime_bridge.features import CHECKED, switched, unchecked
from torchkiln.runtime_bridge.metadata import Target

IREE_COMPILE = str(Path(iree.compiler._mlir_libs.__file__).with_name("iree-compile"))
DEVICE_FLAGS = ("--iree-hal-target-device=local", "--iree-hal-local-target-device-backends=llvm-cpu")

_X86_LEVELS = ("x86-64", "x86-64-v2", "x86-64-v3", "x86-64-v4")
_BASELINES = {
    "x86_64": ("x86-64", ""),
    "aarch64": ("generic", "+neon"),
    "riscv64": ("generic-rv64", "+m,+a,+f,+d,+c"),
}
_FORMS = (
    '"host", "x86-64-v2" to "x86-64-v4", "aarch64", "riscv64", or "TRIPLE:CPU" such as "aarch64-linux-gnu:neoverse-n1"'
)


def _flags(triple: str, cpu: str, features: str) -> list[str]:
    flags = [*DEVICE_FLAGS, f"--iree-llvmcpu-target-triple={triple}", f"--iree-llvmcpu-target-cpu={cpu}"]
    if features:
        flags.append(f"--iree-llvmcpu-target-cpu-features={features}")
    if triple.startswith("riscv64") and "+d" in features.split(","):
        flags.append("--iree-llvmcpu-target-abi=lp64d")
    return flags


def target_flags(target: Target) -> list[str]:
    # The CPU's name implies features that the target leaves out.
    hidden = sorted(
        switched(target.architecture, _ask_compiler(target.triple, target.cpu, "")[1]) - set(target.features)
    )
    if target.architecture == "aarch64":
        hidden += ["hbc", "mops"]  # later versions of the architecture imply them unlisted
    features = [f"+{name}" for name in target.features] + [f"-{name}" for name in hidden]
    return _flags(target.triple, target.cpu, ",".join(features))


def resolve_target(name: str) -> Target:
    if not isinstance(name, str):
        raise ArgumentError(f"target must be {_FORMS}, not {name!r}")
    if name == "host" or name in _X86_LEVELS:
        triple, cpu, features = host_architecture() if name == "host" else "x86_64", name, ""
    else:
        triple, cpu, features = (*name.split(":", 2), "", "")[:3]
    architecture = normalize_architecture(triple.partition("-")[0])
    if architecture not in _BASELINES and not cpu:
        raise ArgumentError(f"unknown target {name!r}: use {_FORMS}")
    if not cpu:
        cpu, baseline = _BASELINES[architecture]
        features = ",".join(filter(None, (baseline, features)))
    triple = f"{architecture}-unknown-unknown-eabi-elf"  # IREE's own loader runs the code, whatever the system
    try:
        cpu, switches = _ask_compiler(triple, cpu, features)
    except ValueError as error:
        raise ArgumentError(f"unknown target {name!r} ({error}): use {_FORMS}") from None
    if asked := unchecked(architecture, switched(architecture, filter(None, features.split(",")))):
        raise ArgumentError(f"target {name!r}: load cannot check a CPU for {', '.join(sorted(asked))}, so leave it out")
    usable = switched(architecture, [*switches, *(_host_switches(architecture) if name == "host" else ())])
    return Target(architecture, triple, cpu, tuple(sorted(usable - unchecked(architecture, usable))), name)


def _host_switches(architecture: str) -> list[str]:
    """LLVM goes by an Arm core's name, so it finds no features in one that it does not know. The system has them."""
    absent = absent_features()
    present = CHECKED[architecture].keys() - absent if architecture == "aarch64" else ()
    return [*(f"+{name}" for name in sorted(present)), *(f"-{name}" for name in absent)]


def resolve_targets(names: str | Sequence[str]) -> list[Target]:
    """One or several, each once."""
    if not isinstance(names, list | tuple) or not names:
        names = [names]  # type: ignore[list-item]
    return list(dict.fromkeys(map(resolve_target, names)))


@functools.cache
def _ask_compiler(triple: str, cpu: str, features: str) -> tuple[str, tuple[str, ...]]:
    """The CPU's name, and the switches that LLVM applies in turn: those of the CPU, and then `features`."""
    command = [IREE_COMPILE, "-", "--compile-to=preprocessing", *_flags(triple, cpu, features)]
    with system_errors("cannot run the compiler"):
        done = subprocess.run(command, input="module {}", capture_output=True, text=True)
    found = re.search(r'\bcpu = "([^"]*)", cpu_features = "([^"]*)"', done.stdout)
    if done.returncode or done.stderr.strip() or not found:
        raise ValueError(done.stderr.strip().partition("\n")[0][:200])
    return found[1], tuple(filter(None, found[2].split(",")))
