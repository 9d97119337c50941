"""A bound on the speed-up from more workers than this machine has."""

from __future__ import annotations

import math
from collections import Counter
from typing import Any

import numpy as np

WORKERS = 16
HEADER = ["Model", f"best speed-up of {WORKERS} workers", "what holds it back most"]


def decode_arguments(position: int, capacity: int) -> tuple[np.ndarray, ...]:
    """Of a generator's `step`: one token of row 0 at `position`."""
    token, first = np.ones((1, 1), np.int64), np.zeros(1, np.int64)
    return token, first, np.array(position), token * position, np.arange(capacity)[None] <= position, first


def row(name: str, method: Any, arguments: Any) -> list[str]:
    """`method` runs on one thread. A kernel's pieces count as equal, and the time between kernels is not shared."""
    profile = method.profile(*arguments)
    best, lost = 0.0, Counter[str]()
    for kernel in profile.kernels:
        pieces = max(kernel.pieces, 1)
        shared = kernel.busy_seconds * math.ceil(pieces / WORKERS) / pieces
        between = kernel.seconds - kernel.busy_seconds
        best += shared + between
        lost.update({kernel.kind: shared - kernel.busy_seconds / WORKERS, "time between kernels": between})
    return [name, f"{profile.seconds / best:.1f}", lost.most_common(1)[0][0]]
