"""The random generators that a model can draw from, behind one interface."""

from __future__ import annotations

import functools
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from torchkiln.frontend.proof.snapshot import Snapshot

# A Mersenne Twister whose 624 words are all one of these draws nearly 0, or nearly 1, that many times.
_EXTREME_WORDS = (0x0C099132, 0x1ED40A81)
_OTHER_SEEDS = 8
_SHARED = torch.default_generator  # During an export, that name gives the exporting thread's own.


@dataclass(eq=False)
class RandomSource:
    name: str
    get: Callable[[], Any]
    set: Callable[[Any], Any]
    filled_with: Callable[[int], Any] | None = None  # the state of a Mersenne Twister with that word throughout

    def __post_init__(self) -> None:
        self._saved = self.get()

    def has_drawn(self) -> bool:
        return not _equal(self.get(), self._saved)

    def other_states(self) -> list[Any]:
        """Those that give extreme draws, or else some arbitrary ones."""
        if self.filled_with is not None:
            return [self.filled_with(word) for word in _EXTREME_WORDS]
        if isinstance(self._saved, torch.Tensor):
            return [torch.Generator().manual_seed(seed).get_state() for seed in range(_OTHER_SEEDS)]
        return [getattr(np.random, self._saved["bit_generator"])(seed).state for seed in range(_OTHER_SEEDS)]

    def restore(self) -> None:
        self.set(self._saved)


def _equal(a: Any, b: Any) -> bool:
    if isinstance(a, dict):
        return all(_equal(a[key], b[key]) for key in a)
    return np.array_equal(a, b) if isinstance(a, np.ndarray | torch.Tensor) else a == b


def _python(name: str, source: Any) -> RandomSource:
    return RandomSource(name, source.getstate, source.setstate, lambda word: (3, (word,) * 624 + (0,), None))


def _numpy(name: str, source: Any) -> RandomSource:
    def filled_with(word: int) -> Any:
        return "MT19937", np.full(624, word, np.uint32), 0

    is_twister = source.get_state(legacy=False)["bit_generator"] == "MT19937"
    return RandomSource(
        name, lambda: source.get_state(legacy=False), source.set_state, filled_with if is_twister else None
    )


def foreign_sources(snapshot: Snapshot) -> Iterator[RandomSource]:
    """All but PyTorch's default generator, which is the one that a compiled model has a counterpart of."""
    yield _python("Python's random module", random)
    yield _numpy("numpy.random", np.random)
    for name, place in snapshot.places.items():
        source = place.value
        if isinstance(source, random.Random) and not isinstance(source, random.SystemRandom):
            yield _python(name, source)
        elif isinstance(source, np.random.RandomState):
            yield _numpy(name, source)
        elif isinstance(source, np.random.Generator):
            get, set_ = (functools.partial(each, source.bit_generator, "state") for each in (getattr, setattr))
            yield RandomSource(name, get, set_)
        elif isinstance(source, torch.Generator) and source not in (torch.default_generator, _SHARED):
            yield RandomSource(name, source.get_state, source.set_state)
