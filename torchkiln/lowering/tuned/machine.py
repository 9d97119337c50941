"""What the kernels need to know about a CPU."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Machine:
    lanes: int  # f32 values in a vector register
    registers: int
    tiles: tuple[tuple[int, int], ...]  # rows by vectors of accumulators that fit the registers, best first
    cache: int  # bytes of a core's own cache that a kernel may count on
    features: frozenset[str] = frozenset()
    precision: str = "f32"  # of the factors in products of floats


def machine_for(architecture: str, features: frozenset[str]) -> Machine | None:
    """None for a target that gets the portable linalg."""
    if architecture == "x86_64" and "avx512f" in features:
        return Machine(16, 32, ((8, 3), (6, 4), (8, 2), (10, 1)), 1 << 20, features)
    if architecture == "x86_64" and {"avx2", "fma"} <= features:
        return Machine(8, 16, ((6, 2), (4, 3), (10, 1)), 1 << 19, features)
    if architecture == "aarch64":
        return Machine(4, 32, ((5, 4), (6, 3), (8, 2), (12, 1)), 1 << 19, features)
    return None
