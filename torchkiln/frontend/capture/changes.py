"""Records what a call does to the lists, dicts and objects among its arguments, which torch.export drops."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

import torch

from torchkiln.common.containers import entries, is_sequence, write
from torchkiln.errors import ExportError
from torchkiln.frontend.capture import containers
from torchkiln.frontend.tracing.structure import WithChanges

Path = list[Any]  # an argument's position or keyword, and then keys


def call_packed(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Calls `function` on packed arguments. Returns its packed result, as `WithChanges` if it changes a container."""
    args, kwargs = containers.unpack((args, kwargs))
    watch = _Watch(dict(enumerate(args)) | kwargs)
    try:
        result = containers.pack(function(*args, **kwargs))
        changes, values = watch.changes()
        return WithChanges(result, containers.pack(values), _as_json(changes)) if changes else result
    finally:
        watch.undo()  # An object without tensors is the user's own, and no copy.


def _as_json(changes: list[dict[str, Any]]) -> str:
    try:
        return json.dumps(changes)
    except TypeError as error:
        raise ExportError(f"the model changes an argument under a key that cannot be stored: {error}") from None


def _is_same(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and isinstance(old, bool | int | float | str) and old == new)


class _Watch:
    def __init__(self, arguments: dict[Any, Any]) -> None:
        self._paths: dict[int, Path] = {}  # of each tensor and container, by its id
        self._before: list[tuple[Any, dict[Any, Any]]] = []
        pending: list[tuple[Path, Any]] = [([key], value) for key, value in arguments.items()]
        for path, value in pending:
            inner = entries(value)
            if id(value) not in self._paths and (inner is not None or isinstance(value, torch.Tensor)):
                self._paths[id(value)] = path
                if inner is not None:
                    self._before.append((value, inner))
                    pending += (([*path, key], item) for key, item in inner.items())

    def _changed(self) -> list[tuple[Any, dict[Any, Any], dict[Any, Any]]]:
        triples = ((container, old, entries(container) or {}) for container, old in self._before)
        return [
            (container, old, new)
            for container, old, new in triples
            if old.keys() != new.keys() or not all(_is_same(old[key], new[key]) for key in old)
        ]

    def changes(self) -> tuple[list[dict[str, Any]], list[Any]]:
        """As `Method.changes`, but with None for the tree of each new value; and those values."""
        changes, values = [], []
        for container, old, new in self._changed():
            keys = [key for key in new if is_sequence(container) or key not in old or not _is_same(old[key], new[key])]
            paths = [self._paths.get(id(new[key])) for key in keys]
            values += [new[key] for key, path in zip(keys, paths) if path is None]
            changes.append(
                {
                    "path": self._paths[id(container)],
                    "keys": keys,
                    "items": [path and {"kind": "argument", "path": path} for path in paths],
                    "added": [key for key in new if key not in old],
                    "removed": [key for key in old if key not in new],
                }
            )
        return changes, values

    def undo(self) -> None:
        for container, old, new in self._changed():
            write(container, old, new.keys() - old.keys())
