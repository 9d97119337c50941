"""Teaches torch.export the containers that a model takes and returns, so that users need not register them."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils import _pytree as pytree


@contextlib.contextmanager
def registering(model: torch.nn.Module, args: Any, kwargs: Any) -> Iterator[None]:
    """Registers the classes in the arguments now, and those in the results as soon as the model returns them."""
    _register_all((args, kwargs))
    hook = model.register_forward_hook(lambda _model, _args, result: _register_all(result))
    try:
        yield
    finally:
        hook.remove()


def _register_all(nest: Any) -> None:
    for leaf in pytree.tree_leaves(nest):
        if dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            _register(
                type(leaf), lambda instance: {f.name: getattr(instance, f.name) for f in dataclasses.fields(instance)}
            )
            _register_all(leaf)


def _register(cls: type, fields_of: Any) -> None:
    def flatten(instance: Any) -> tuple[list[Any], list[str]]:
        fields = fields_of(instance)
        return list(fields.values()), list(fields)

    def flatten_with_keys(instance: Any) -> tuple[list[Any], list[str]]:
        values, names = flatten(instance)
        return [(pytree.GetAttrKey(name), value) for name, value in zip(names, values, strict=True)], names

    def unflatten(values: Any, names: list[str]) -> Any:
        instance: Any = object.__new__(cls)
        for name, value in zip(names, values, strict=True):
            object.__setattr__(instance, name, value)
        return instance

    name = f"{cls.__module__}.{cls.__qualname__}"
    pytree.register_pytree_node(
        cls, flatten, unflatten, serialized_type_name=name, flatten_with_keys_fn=flatten_with_keys
    )
