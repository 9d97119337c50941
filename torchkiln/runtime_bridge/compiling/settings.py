"""What the compiler process and its driver tell each other."""

from __future__ import annotations

from dataclasses import dataclass

PHASE = "torchkiln phase: "  # starts a line of its output that names what it does next
ENDED = "torchkiln ended: "  # starts the last line of a compile, which has its exit status
IDLE_SECONDS = 60  # after which it leaves, unless a blank line has told it that a compile is coming


@dataclass(frozen=True)
class Settings:
    cores: int = 1
    kernel_cache: str | None = None  # a folder


def announce(phase: str) -> None:
    print(PHASE + phase, flush=True)
