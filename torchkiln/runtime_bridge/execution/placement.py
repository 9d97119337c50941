"""Decides whether a call goes to the worker threads, or is so small that the caller's thread is quicker."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

import numpy as np

from torchkiln.common.signature import KernelRecord
from torchkiln.common.size_expressions import evaluate, symbols_in
from torchkiln.runtime_bridge.artifact import Artifact
from torchkiln.runtime_bridge.execution.session import Session
from torchkiln.runtime_bridge.metadata import ExternalWeight

# Either takes one core about twice as long as it takes to wake the workers and to be woken by them.
_SMALL_FLOPS = 8_000_000
_SMALL_BYTES = 2_000_000


def _is_small(records: Sequence[KernelRecord] | None, sizes: Mapping[str, int]) -> bool:
    flops = moved = 0
    for record in records or ():
        if not symbols_in(record.flops) | symbols_in(record.bytes_moved) <= sizes.keys():
            return False
        flops += evaluate(record.flops, sizes)
        moved += evaluate(record.bytes_moved, sizes)
        if flops > _SMALL_FLOPS or moved > _SMALL_BYTES:
            return False
    return records is not None


class Placement:
    """`home` holds the state. Only a module without state can have a second session, for its small calls."""

    def __init__(self, artifact: Artifact, threads: int, weights: Mapping[ExternalWeight, np.ndarray]) -> None:
        metadata = artifact.metadata
        self.kernels = metadata.kernels
        self._has_state = metadata.has_state
        compiled = [method.name for method in metadata.signature.methods if not method.parts]
        always_small = all(_is_small(self.kernels.get(name), {}) for name in compiled)
        self.home = Session(artifact, 1 if always_small else threads, weights)
        self._inline = functools.cache(lambda: Session(artifact, 1, weights))

    def session_for(self, method: str, sizes: Mapping[str, int]) -> Session:
        if self._has_state or self.home.threads == 1 or not _is_small(self.kernels.get(method), sizes):
            return self.home
        return self._inline()
