"""What the compiler process and its driver tell each other."""

from __future__ import annotations

from dataclasses import dataclass

PHASE = "torchkiln phase: "  # starts a line of its output that names what it does next


@dataclass(frozen=True)
class Settings:
    cores: int = 1
    kernel_cache: str | None = None  # a folder


def announce(phase: str) -> None:
    print(PHASE + phase, flush=True)
