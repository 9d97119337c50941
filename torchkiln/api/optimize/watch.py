"""Notices that a model has changed, quickly enough to ask before each call."""

from __future__ import annotations

import contextvars
import itertools
import operator
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch

from torchkiln.frontend.torch_internals import pytree, version

_SAMPLED_BYTES = 16


def _values(container: Any) -> Collection[Any]:
    return container.values() if hasattr(container, "values") else container


def _sample(tensor: torch.Tensor) -> memoryview:
    """A live view of a few bytes. A write through `.data` counts no version, but rarely spares them all."""
    if tensor.is_conj() or tensor.is_neg() or not tensor.is_contiguous() or not tensor.numel():
        return memoryview(b"")
    raw = tensor.detach().reshape(-1).view(torch.uint8).numpy()
    return raw[:: len(raw) // _SAMPLED_BYTES | 1].data


class Watch:
    """`containers` belong to the model. Each of `probes` reads something that the model's code refers to."""

    def __init__(
        self, containers: list[Any], tensors: list[torch.Tensor], probes: list[Callable[[], Iterable[Any]]]
    ) -> None:
        self._containers, self._tensors = containers, tensors
        self._lengths = list(map(len, containers))
        self._views = [_values(container) for container in containers if container]
        self._items = list(itertools.chain.from_iterable(self._views))
        self._probes = [(probe, list(probe())) for probe in probes]
        self._versioned = [tensor for tensor in tensors if not tensor.is_inference()]
        self.leaks_tensors = False
        self.accept_tensors()

    def accept_tensors(self) -> None:
        self._samples = list(map(_sample, self._tensors))
        self._stamps = self._current_stamps()

    def accept_side_effects(self) -> None:
        """What the model's own run has changed, such as a count of calls, is not a setting to follow."""
        changed = [value for probe, items in self._probes if not _holds(probe, items) for value in probe()]
        self._probes = [pair for pair in self._probes if _holds(*pair)]
        self.leaks_tensors |= any(map(torch.is_tensor, pytree.tree_leaves(changed)))

    def _current_stamps(self) -> tuple[list[Any], ...]:
        return (
            list(map(version, self._versioned)),
            list(map(torch.Tensor.data_ptr, self._tensors)),
            list(map(bytes, self._samples)),
        )

    def is_unchanged(self) -> bool:
        return (
            list(map(len, self._containers)) == self._lengths
            and all(map(operator.is_, itertools.chain.from_iterable(self._views), self._items))
            and self._current_stamps() == self._stamps
            and all(itertools.starmap(_holds, self._probes))
        )


# That of the network being exported. An export undoes the model's side effects, so they are seen only from within.
exporting: contextvars.ContextVar[Watch] = contextvars.ContextVar("exporting")


def _holds(probe: Callable[[], Iterable[Any]], items: list[Any]) -> bool:
    now = list(probe())
    return len(now) == len(items) and all(map(operator.is_, now, items))
