"""What the compiler process and its driver tell each other."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

PHASE = "torchkiln phase: "  # starts a line of its output that names what it does next
ENDED = "torchkiln ended: "  # starts the last line of a compile, which has its exit status
IDLE_SECONDS = 60  # without a request, after which it leaves


@dataclass(frozen=True)
class Settings:
    cores: int = 1
    kernel_cache: str | None = None  # a folder
    folder: str = "."  # which has the batches of kernels
    batches: Iterable[object] = ()  # gives an item as each is written, and ends once the rest of the module is too


def batch_file(number: int | str) -> str:
    return f"kernels{number}.mlirbc"


def announce(phase: str) -> None:
    print(PHASE + phase, flush=True)
