"""Splits a call's arguments into tensors, which a program takes, and a layout, which it is compiled for."""

from __future__ import annotations

import collections
import enum
import math
from collections.abc import Container, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from torchkiln.api.optimize.survey import ATOMS, Survey
from torchkiln.errors import ArgumentError

_MAX_DEPTH = 32


class TensorSlot(NamedTuple):
    name: str
    dtype: torch.dtype
    rank: int


class CountSlot(NamedTuple):
    """An integer that varies. It travels as the length of an empty tensor, so its guards are those of any size."""

    name: str


class Constant(NamedTuple):
    text: str  # tells 1 from 1.0 and True, and 0.0 from -0.0
    value: Any


class Opaque:
    """A value such as a function, which is compiled in, and is told from others by its code and contents."""

    def __init__(self, name: str, value: Any) -> None:
        survey = Survey(value)
        if survey.obstacle:
            raise ArgumentError(f"{name} cannot be an argument of a compiled model: {survey.obstacle}")
        self.value, self._digest = value, survey.digest

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Opaque) and other._digest == self._digest

    def __hash__(self) -> int:
        return hash(self._digest)


class Branch(NamedTuple):
    cls: type
    keys: tuple[Any, ...]
    children: tuple[Any, ...]


def members(value: Any) -> dict[Any, Any] | None:
    """What a container or a plain object holds; None for anything else."""
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if isinstance(value, dict | collections.UserDict):
        return dict(value)
    if callable(value) or isinstance(value, torch.Tensor | enum.Enum | torch.SymInt | torch.SymFloat | torch.SymBool):
        return None
    return getattr(value, "__dict__", None)


class Call:
    """`arguments` holds the positional ones under their numbers. Integers named in `varying` are not compiled in."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], varying: Container[str] = ()) -> None:
        self.arguments: dict[int | str, Any] = dict(enumerate(args)) | dict(sorted(kwargs.items()))
        self.tensors: dict[str, torch.Tensor] = {}
        self.counts: dict[str, int] = {}
        self._varying = varying
        self.layout = tuple(
            (key, self._split(value, key if isinstance(key, str) else f"args[{key}]", 0))
            for key, value in self.arguments.items()
        )

    def _split(self, value: Any, name: str, depth: int) -> Any:
        if isinstance(value, torch.Tensor):
            if type(value) not in (torch.Tensor, torch.nn.Parameter):
                raise ArgumentError(
                    f"{name} is a {type(value).__name__}, but an optimized model takes plain tensors. "
                    "To export or quantize a model, give the original"
                )
            self.tensors[name] = value
            return TensorSlot(name, value.dtype, value.dim())
        if type(value) is int and value > 1:  # Tracing takes for granted that a size is neither 0 nor 1.
            self.counts[name] = value
            if name in self._varying:
                self.tensors[name] = torch.empty(value, 0)
                return CountSlot(name)
        if type(value) in ATOMS or isinstance(value, type | enum.Enum):
            return Constant(repr(value), math.nan if value != value else value)
        if (held := members(value)) is None:
            return Opaque(name, value)
        if depth > _MAX_DEPTH:
            raise ArgumentError(f"{name[:60]}... contains itself, or is nested more than {_MAX_DEPTH} deep")
        children = (self._split(child, f"{name}[{key!r}]", depth + 1) for key, child in held.items())
        return Branch(type(value), tuple(held), tuple(children))


def rebuild(layout: Any, tensors: Mapping[str, torch.Tensor]) -> Any:
    """An argument in new containers, so that tracing leaves the caller's alone."""
    if isinstance(layout, TensorSlot):
        return tensors[layout.name]
    if isinstance(layout, CountSlot):
        return tensors[layout.name].shape[0]
    if not isinstance(layout, Branch):
        return layout.value
    cls: Any = layout.cls
    children = [rebuild(child, tensors) for child in layout.children]
    if issubclass(cls, tuple | list):
        return getattr(cls, "_make", cls)(children)
    held = dict(zip(layout.keys, children))
    if issubclass(cls, dict | collections.UserDict):
        return cls(**held) if hasattr(cls, "__dataclass_fields__") else cls(held)
    instance = object.__new__(cls)
    vars(instance).update(held)
    return instance


def contents(value: Any) -> Iterator[Any]:
    """Every key and leaf, to tell whether a call has changed a container."""
    if (held := members(value)) is None:
        yield value
    else:
        for key, child in held.items():
            yield from () if type(key) is int else (key,)
            yield from contents(child)


def overwrite(target: Any, changed: Any) -> None:
    """Gives the caller's container what the model left in its copy."""
    if isinstance(target, tuple):
        for pair in zip(target, changed, strict=True):
            if members(pair[0]) is not None:
                overwrite(*pair)
    elif isinstance(target, list):
        target[:] = changed
    else:
        table: Any = target if isinstance(target, Mapping) else vars(target)
        new = members(changed) or {}
        for key in table.keys() - new.keys():
            del table[key]
        for key, value in new.items():
            table[key] = value
