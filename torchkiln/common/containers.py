"""The lists, dicts and plain objects among a call's arguments, seen alike: as entries under keys."""

from __future__ import annotations

import collections
import dataclasses
import enum
import hashlib
import inspect
import sys
from collections.abc import Mapping, MutableMapping, MutableSequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from torchkiln.common.arrays import is_torch

_SEQUENCES = (tuple, list, collections.deque)
_PLAIN_RECORDS = ("types", "argparse", "collections")  # the standard library's other objects hold no model's data
_DEEPEST = 4


def entries(value: Any) -> dict[Any, Any] | None:
    """What a container holds, by key, position or attribute name. None for anything that is not a container."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, _SEQUENCES):
        return dict(enumerate(value))
    if is_torch(value) or isinstance(value, type | enum.Enum) or inspect.isroutine(value) or inspect.ismodule(value):
        return None
    if (torch := sys.modules.get("torch")) and isinstance(
        value, torch.nn.Module | torch.SymInt | torch.SymFloat | torch.SymBool
    ):
        return None
    if dataclasses.is_dataclass(value) and not hasattr(value, "__dict__"):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    library = type(value).__module__.partition(".")[0]
    if library in sys.stdlib_module_names and library not in _PLAIN_RECORDS:
        return None
    return dict(vars(value)) if hasattr(value, "__dict__") else None


def is_sequence(value: Any) -> bool:
    return isinstance(value, _SEQUENCES)


def can_be_written(container: Any) -> bool:
    return isinstance(container, MutableMapping | MutableSequence) or not isinstance(container, tuple | Mapping)


def write(container: Any, values: Mapping[Any, Any], removed: Any = ()) -> None:
    """Sets entries and removes others. A sequence is given all of its new entries."""
    if is_sequence(container):
        container.clear()
        container.extend(values.values())
    elif isinstance(container, Mapping):
        kind: Any = dict if dataclasses.is_dataclass(container) else type(container)  # A ModelOutput refuses `del`.
        for key in removed:
            kind.__delitem__(container, key)
        for key, value in values.items():
            container[key] = value  # type: ignore[index]
    else:  # goes round the rules of a frozen dataclass
        for name in removed:
            object.__delattr__(container, name)
        for name, value in values.items():
            object.__setattr__(container, name, value)


def rebuilt(cls: type, attributes: Mapping[str, Any]) -> Any:
    """An instance whose attributes have been through its constructor already, so that must not run again."""
    instance: Any = (SimpleNamespace if issubclass(cls, SimpleNamespace) else object).__new__(cls)
    for name, value in attributes.items():
        object.__setattr__(instance, name, value)
    return instance


def contents_digest(value: Any) -> str:
    """Changes when a setting inside an object does, which the object's own `repr` may not."""
    return hashlib.sha256(_contents(value, _DEEPEST).encode(errors="replace")).hexdigest()[:16]


def _contents(value: Any, depth: int) -> str:
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | complex | str | bytes | enum.Enum):
        return repr(value)
    if not depth or (inner := entries(value)) is None:
        return type(value).__name__
    return "{" + ", ".join(f"{key!r}: {_contents(item, depth - 1)}" for key, item in inner.items()) + "}"
