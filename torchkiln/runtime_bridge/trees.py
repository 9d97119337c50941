"""Takes arguments apart, and puts results together, as a `Tree` describes them."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import numbers
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from torchkiln.common.containers import contents_digest, rebuilt
from torchkiln.common.signature import Method, Tree
from torchkiln.errors import ArgumentError
from torchkiln.runtime_bridge.tensors import describe, imported_torch

_SCALAR_TYPES: dict[str, Any] = {"b": bool | np.bool_, "i": numbers.Integral, "f": numbers.Real, "c": numbers.Complex}


class Record(dict[str, Any]):
    """Stands in for a result's class where that cannot be imported. Fields are keys, attributes and positions."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __missing__(self, key: Any) -> Any:
        if isinstance(key, int):
            return list(self.values())[key]
        raise KeyError(key)


def flatten_arguments(method: Method, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The method's flat inputs. Python scalars become 0-d arrays."""
    flat: list[Any] = [None] * len(method.inputs)
    given = by_name(method, args, kwargs)
    for name, tree in method.arguments.items():
        _flatten(tree, given[name], name, method, flat)
    return flat


def by_name(method: Method, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    names = list(method.arguments)
    if method.ignored:
        kwargs = {name: value for name, value in kwargs.items() if name not in method.ignored}
    given = dict(zip(names, args, strict=False))
    problems = [f"got {name!r} twice" for name in kwargs if name in given]
    problems += [f"got an unknown argument {name!r}" for name in kwargs if name not in method.arguments]
    given.update(kwargs)
    problems += [f"is missing {name!r}" for name in names if name not in given]
    if len(args) > method.positional:
        problems = [f"takes {method.positional} positional arguments but got {len(args)}"]
    if problems:
        raise ArgumentError(f"{method.name}({', '.join(names)}) {' and '.join(problems)}")
    if (ordered := method.ordered_keywords) and tuple(filter(ordered.__contains__, kwargs)) != ordered:
        raise ArgumentError(f"the model's answer depends on the order of its keywords, which was {', '.join(ordered)}")
    return given


def _flatten(tree: Tree, value: Any, path: str, method: Method, flat: list[Any]) -> None:
    kind = tree["kind"]
    if kind == "tensor":
        flat[tree["index"]] = value
    elif kind == "scalar":
        flat[tree["index"]] = _scalar_array(value, np.dtype(method.inputs[tree["index"]].dtype), path)
    elif kind == "constant":
        if not _same_constant(value, tree["value"]):
            got = describe(value) if hasattr(value, "shape") else repr(value)
            raise ArgumentError(f"{path}: was fixed to {tree['value']!r} at export, got {got}")
        if "contents" in tree and contents_digest(value) != tree["contents"]:
            raise ArgumentError(f"{path}: holds no tensor, so it was fixed at export, and it has other contents now")
    else:
        for item, (step, child) in zip(tree["items"], _children(tree, value, path), strict=True):
            _flatten(item, child, path + step, method, flat)


def _scalar_array(value: Any, dtype: np.dtype, path: str) -> np.ndarray:
    if not isinstance(value, _SCALAR_TYPES[dtype.kind]):
        raise ArgumentError(f"{path}: expected a Python {type(dtype.type().item()).__name__}, got {describe(value)}")
    try:
        return np.array(value, dtype)
    except OverflowError:
        raise ArgumentError(f"{path}: {value} does not fit in {dtype}") from None


def _same_constant(value: Any, fixed: Any) -> bool:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(fixed, str):
        return str(value) == fixed
    # 2 and 2.0 promote differently, and NaN differs from itself.
    return repr(value) == repr(fixed) or (isinstance(value, type(fixed)) and value == fixed)


def _children(tree: Tree, value: Any, path: str) -> list[tuple[str, Any]]:
    kind, count = tree["kind"], len(tree["items"])
    if kind in ("tuple", "list") or (kind == "object" and isinstance(value, tuple)):
        if not isinstance(value, tuple | list) or len(value) != count:
            got = f"{len(value)} items" if isinstance(value, tuple | list) else describe(value)
            raise ArgumentError(f"{path}: expected a {kind} of {count} items, got {got}")
        return [(f"[{index}]", item) for index, item in enumerate(value)]
    keys = list(map(as_key, tree["keys"]))
    if isinstance(value, Mapping):
        if set(value) != set(keys):
            raise ArgumentError(f"{path}: expected the keys {keys}, got {list(value)}")
        if tree.get("ordered") and list(value) != keys:
            raise ArgumentError(f"{path}: the model's answer depends on the order of its keys, which was {keys}")
        return [(f"[{key!r}]", value[key]) for key in keys]
    if kind == "dict" or not all(hasattr(value, key) for key in keys):
        raise ArgumentError(f"{path}: expected a {tree.get('type', 'dict')} with {keys}, got {describe(value)}")
    if dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            if field.name not in keys and getattr(value, field.name, None) is not None:
                raise ArgumentError(
                    f"{path}.{field.name}: was None at export, got {describe(getattr(value, field.name))}"
                )
    return [(f".{key}", getattr(value, key)) for key in keys]


def as_key(key: Any) -> Any:
    """JSON has turned tuples into lists."""
    return tuple(map(as_key, key)) if isinstance(key, list) else key


def unflatten(tree: Tree, flat: Sequence[Any]) -> Any:
    kind = tree["kind"]
    if kind == "tensor":
        return flat[tree["index"]]
    if kind == "scalar":
        return flat[tree["index"]].item()
    if kind == "constant":
        found = _find(tree["reference"], imported_torch() is not None) if "reference" in tree else None
        return tree["value"] if found is None else found
    items = [unflatten(item, flat) for item in tree["items"]]
    if kind in ("tuple", "list"):
        return tuple(items) if kind == "tuple" else items
    fields = dict(zip(map(as_key, tree["keys"]), items, strict=True))
    if kind == "dict":
        return fields
    cls = _find(tree["type"], imported_torch() is not None)
    if cls is None:
        return Record(fields)
    if tree.get("attributes"):
        return rebuilt(cls, fields)
    if issubclass(cls, tuple):
        return getattr(cls, "_make", cls)(items)
    return cls(fields) if issubclass(cls, Mapping) and not dataclasses.is_dataclass(cls) else cls(**fields)


@functools.lru_cache(maxsize=256)
def _find(type_name: str, may_import: bool) -> Any:
    """A model's own module usually imports torch, so it is imported only if torch already is."""
    module_name, _, qualified = type_name.partition(":")
    try:
        module = importlib.import_module(module_name) if may_import else sys.modules[module_name]
        return functools.reduce(getattr, qualified.split("."), module)
    except (ImportError, KeyError):
        return None
    except AttributeError:
        return _find_local_class(module_name, qualified)


def _find_local_class(module_name: str, qualified: str) -> type | None:
    """The newest class of that name, for one that was defined inside a function."""
    pending: list[type] = [object]
    seen = set()
    while pending:
        cls = pending.pop()
        if id(cls) not in seen:
            seen.add(id(cls))
            if cls.__qualname__ == qualified and cls.__module__ == module_name:
                return cls
            pending += type.__subclasses__(cls)
    return None
