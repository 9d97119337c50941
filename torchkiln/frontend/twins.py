"""Tells whether two modules are alike in all that a trace has read, so that one trace serves both."""

from __future__ import annotations

from collections.abc import Collection, Set
from typing import Any

import torch
from torch.nn import Module

from torchkiln.frontend.versions import Versions

_VALUES = (bool, int, float, complex, str, bytes)


class Twins:
    """Only attributes whose names are `read` count. Of two tensors of the classes in `weights`, only the types do."""

    def __init__(
        self,
        first: Module,
        second: Module,
        read: Set[str],
        weights: Collection[type] = (torch.Tensor, torch.nn.Parameter),
    ) -> None:
        self.first, self.second, self._read, self._weight_classes = first, second, read, weights
        self.compare()

    def compare(self) -> bool:
        self.counterparts: dict[int, Any] = {}  # by the id of each of the first's parts; one that they share is its own
        self.weights: list[tuple[torch.Tensor, torch.Tensor]] = []
        self.tables: list[dict[Any, Any]] = []
        self.modules: list[Module] = []
        self.has_lists = False  # or sets, whose changes no version shows
        self.are_alike = self._alike(self.first, self.second)
        return self.are_alike

    def _alike(self, a: Any, b: Any) -> bool:
        if type(a) is not type(b):
            return False
        if type(a) in _VALUES:
            return a is b or repr(a) == repr(b)
        if isinstance(a, tuple):
            return len(a) == len(b) and all(map(self._alike, a, b))
        if id(a) in self.counterparts:
            return self.counterparts[id(a)] is b
        self.counterparts[id(a)] = b
        if type(a) in self._weight_classes:
            self.weights.append((a, b))
        if a is b:
            return True
        if isinstance(a, Module):
            self.modules += a, b
            return self._attributes_alike(vars(a), vars(b))
        if type(a) in self._weight_classes:
            return a.layout is b.layout is torch.strided and _kind(a) == _kind(b) and self._marks(a) == self._marks(b)
        if isinstance(a, dict) and type(a).__module__ in ("builtins", "collections"):
            self.tables += a, b
            return self._alike(tuple(a.items()), tuple(b.items()))
        self.has_lists = True
        return type(a) in (list, set) and self._alike(tuple(a), tuple(b))

    def _attributes_alike(self, a: dict[str, Any], b: dict[str, Any]) -> bool:
        self.tables += a, b
        read = (name for name in a if name in self._read or not name.isidentifier())
        return a.keys() == b.keys() and all(self._alike(a[name], b[name]) for name in read)

    def _marks(self, tensor: torch.Tensor) -> dict[str, int]:
        """Attributes that have been set on a weight."""
        return {name: id(value) for name, value in vars(tensor).items() if name in self._read}


def _kind(tensor: torch.Tensor) -> tuple[Any, ...]:
    flags = tensor.requires_grad, tensor.is_conj(), tensor.is_neg()
    return tensor.dtype, tensor.device, tensor.shape, tensor.stride(), tensor.storage_offset(), flags


class StillAlike:
    """Says whether all `pairs` are alike now. It compares them again only once one of their tables has changed."""

    def __init__(self) -> None:
        self.pairs: list[Twins] = []
        self._seen: Versions | None = None
        self._with_lists: list[Twins] = []

    def __call__(self, *_: Any) -> bool:
        if self._seen and self._seen.still_hold():
            return all(pair.compare() for pair in self._with_lists)
        if not all(pair.compare() for pair in self.pairs):
            return False
        self._with_lists = [pair for pair in self.pairs if pair.has_lists]
        tables = (table for pair in self.pairs for table in pair.tables)
        self._seen = Versions(tables, (module for pair in self.pairs for module in pair.modules))
        return True
