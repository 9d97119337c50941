"""Makes the changes that a model makes to the lists, dicts and objects among its arguments."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torchkiln.common.containers import can_be_written, entries, write
from torchkiln.common.signature import Method
from torchkiln.errors import ArgumentError
from torchkiln.runtime_bridge.trees import as_key, unflatten


class Changes:
    """It is made before the call, so that a container which cannot take its change refuses the call."""

    def __init__(self, method: Method, arguments: Mapping[str, Any]) -> None:
        self._arguments = arguments
        self._changes = []
        for change in method.changes:
            container, name = self._at(change["path"]), _name(change["path"])
            if (present := entries(container)) is None or not can_be_written(container):
                raise ArgumentError(f"{name}: the model changes it, but a {type(container).__name__} cannot be changed")
            if early := [key for key in map(as_key, change["added"]) if key in present]:
                raise ArgumentError(f"{name}: it had no {early[0]!r} at export, where the model added that")
            moved = [self._at(item["path"]) if item["kind"] == "argument" else None for item in change["items"]]
            self._changes.append((change, container, moved))

    def _at(self, path: Sequence[Any]) -> Any:
        value: Any = self._arguments
        for depth, key in enumerate(map(as_key, path)):
            if key not in (inner := entries(value) or {}):
                raise ArgumentError(f"{_name(path[:depth])}: expected a container with {key!r}, as at export")
            value = inner[key]
        return value

    def apply(self, outputs: Sequence[Any]) -> None:
        for change, container, moved in self._changes:
            pairs = zip(change["items"], moved, strict=True)
            values = (old if item["kind"] == "argument" else unflatten(item, outputs) for item, old in pairs)
            write(container, dict(zip(map(as_key, change["keys"]), values)), map(as_key, change["removed"]))


def _name(path: Sequence[Any]) -> str:
    return "".join([str(path[0]), *(f"[{as_key(key)!r}]" for key in path[1:])])
