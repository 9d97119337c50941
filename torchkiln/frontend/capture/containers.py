"""Carries objects that torch.export does not know, such as dataclasses and key-value caches, through an export."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from torchkiln.common.containers import rebuilt
from torchkiln.frontend.torch_internals import pytree
from torchkiln.frontend.tracing.graph import SYMBOLIC
from torchkiln.frontend.tracing.structure import FixedValue, PackedObject

_LEAVES = (torch.Tensor, *SYMBOLIC, bool, int, float, str, type(None))


def _attributes(value: Any) -> dict[str, Any] | None:
    if isinstance(value, (*_LEAVES, type, enum.Enum, torch.nn.Module)) or inspect.isroutine(value):
        return None
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return getattr(value, "__dict__", None)


def _holds_tensors(value: Any, seen: set[int]) -> bool:
    if id(value) in seen:
        return False
    seen.add(id(value))
    return any(
        isinstance(leaf, (torch.Tensor, *SYMBOLIC)) or _holds_tensors(leaf, seen)
        for leaf in pytree.tree_leaves(_attributes(value))
    )


def pack(nest: Any, *, keep_registered: bool = False) -> Any:
    """`nest`, made of nothing but containers that torch.export knows."""

    def is_object(value: Any) -> bool:
        is_container = isinstance(value, tuple | list | Mapping) or dataclasses.is_dataclass(value)
        return not keep_registered and not is_container and hasattr(value, "__dict__")

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, _LEAVES) and not isinstance(leaf, enum.Enum):
            return leaf
        if isinstance(leaf, Mapping) and not dataclasses.is_dataclass(leaf):
            return pack(dict(leaf))
        attributes = _attributes(leaf)
        if attributes is not None and (dataclasses.is_dataclass(leaf) or _holds_tensors(leaf, set())):
            return PackedObject(type(leaf), pack(dict(attributes)))
        return FixedValue(leaf)

    return pytree.tree_map(convert, nest, is_leaf=is_object)


def unpack(nest: Any) -> Any:
    def convert(leaf: Any) -> Any:
        if not isinstance(leaf, PackedObject):
            return leaf.value if isinstance(leaf, FixedValue) else leaf
        return rebuilt(leaf.cls, unpack(leaf.values))

    return pytree.tree_map(convert, nest, is_leaf=lambda value: isinstance(value, PackedObject | FixedValue))


@contextlib.contextmanager
def packed_calls(model: torch.nn.Module) -> Iterator[None]:
    """Within it, `model` takes packed arguments and packs its results."""
    with (
        model.register_forward_pre_hook(lambda _, *arguments: unpack(arguments), with_kwargs=True, prepend=True),
        model.register_forward_hook(lambda _model, _args, result: pack(result)),
    ):
        yield
