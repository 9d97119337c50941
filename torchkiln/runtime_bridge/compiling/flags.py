"""The flags that we give IREE's compiler, and those that a user adds."""

from __future__ import annotations

import subprocess
from collections.abc import Sequence
from typing import Any

from torchkiln.errors import ArgumentError
from torchkiln.runtime_bridge.compiling.targets import IREE_COMPILE, target_flags
from torchkiln.runtime_bridge.cpu import host_architecture
from torchkiln.runtime_bridge.metadata import Target

# What a compile of our own kernels needs in order to be right.
REQUIRED_FLAGS = (
    "--iree-input-type=none",
    "--iree-input-demote-f64-to-f32=false",
    "--iree-input-demote-i64-to-i32=false",
    "--iree-opt-strip-assertions=false",
)
# Saved linalg needs no flag. With these, f64 is allowed, and a failed check keeps its message at any level.
STOCK_FLAGS = ("--iree-input-demote-f64-to-f32=false", "--iree-opt-strip-assertions=false")
_ARTIFACT_FLAGS = (
    "--iree-opt-const-eval=false",
    # Hoisting would copy mapped weights into memory at load.
    "--iree-opt-const-expr-hoisting=false",
    "--iree-vm-emit-polyglot-zip=false",
    "--iree-vm-bytecode-module-strip-source-map=true",
    "--iree-llvmcpu-debug-symbols=false",
    "--iree-llvmcpu-enable-ukernels=none",
    "--iree-llvmcpu-link-ukernel-bitcode=false",
    "--mlir-print-op-on-diagnostic=false",
)
_TARGET_PARTS = tuple(f"--iree-llvmcpu-target-{part}" for part in ("triple", "cpu", "cpu-features"))
# We set these ourselves; a script may name them with these values.
_FIXED = {
    "--iree-input-type": ("none", "auto", "torch"),
    "--iree-hal-target-backends": ("llvm-cpu",),
    "--iree-hal-target-device": ("local",),
    "--iree-hal-local-target-device-backends": ("llvm-cpu",),
    "--iree-execution-model": ("async-internal",),
}


def _name(flag: str) -> str:
    return flag.partition("=")[0]


def compiler_flags(target: Target, extra: Sequence[str]) -> list[str]:
    replaced = set(map(_name, extra))
    ours = [*REQUIRED_FLAGS, *target_flags(target), *_ARTIFACT_FLAGS]
    return [*(flag for flag in ours if _name(flag) not in replaced), *extra]


def only_shape_the_artifact(flags: Sequence[str]) -> bool:
    """Whether a cached artifact may stand in for a compile. Other flags may print, write files or read them."""
    return all(_name(flag) == "--iree-opt-level" for flag in flags)


class CompilerSession:
    """A user's own flags for IREE's compiler."""

    def __init__(self) -> None:
        self._flags: dict[str, str] = {}

    def set_flags(self, *flags: str) -> None:
        """Adds flags, each as "--name=value". A later one replaces an earlier one of the same name."""
        for flag in flags:
            if not isinstance(flag, str) or not flag.startswith(("--iree-", "--mlir-")):
                raise ArgumentError(f'expected a flag such as "--iree-opt-level=O2", got {flag!r}')
            name, _, value = flag.partition("=")
            if value not in _FIXED.get(name, (value,)):
                raise ArgumentError(f"{flag} is not supported: torchkiln compiles with {name}={_FIXED[name][0]}")
        command = [IREE_COMPILE, "-", "--compile-to=input", *flags]
        done = subprocess.run(command, input="module {}", capture_output=True, text=True)
        if done.returncode:
            raise ArgumentError(f"IREE's compiler refuses these flags: {done.stderr.strip()[:400]}")
        self._flags.update((_name(flag), flag) for flag in flags)

    def get_flags(self, non_default_only: bool = True) -> list[str]:
        return list(self._flags.values())

    def split(self, target: Any) -> tuple[Any, list[str]]:
        """The target's name, which the flags give if `target` does not; and the flags that are about something else."""
        triple, cpu, features = (self._flags.get(name, "").partition("=")[2] for name in _TARGET_PARTS)
        if target is not None and (triple or cpu or features):
            raise ArgumentError("the CPU is named both by target= and by session flags; give only one")
        if "host" in (cpu, features):
            target = "host"
        elif triple or cpu or features:
            target = f"{triple or host_architecture()}:{'' if cpu == 'generic' else cpu}:{features}"
        others = [flag for name, flag in self._flags.items() if name not in (*_TARGET_PARTS, *_FIXED)]
        return "host" if target is None else target, others
