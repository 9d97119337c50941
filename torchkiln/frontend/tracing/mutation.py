"""What an op changes in place."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import torch

from torchkiln.frontend.torch_internals import OpOverload, schema, storage_id
from torchkiln.frontend.tracing.graph import leaves


@functools.cache
def _written_parameters(op: OpOverload) -> list[tuple[int, str]]:
    # Norms update their statistics without declaring it.
    return [
        (index, each.name)
        for index, each in enumerate(schema(op).arguments)
        if (each.alias_info is not None and each.alias_info.is_write) or each.name in ("running_mean", "running_var")
    ]


def written_arguments(op: Any, args: Any, kwargs: Any) -> Iterator[Any]:
    for index, name in _written_parameters(op) if isinstance(op, OpOverload) else ():
        yield from (leaf for leaf in leaves(args[index] if index < len(args) else kwargs.get(name)) if leaf is not None)


def storages_of(nodes: Any) -> set[int]:
    """Of the fake tensors that nodes of an exported graph stand for."""
    values = leaves([node.meta.get("val") for node in leaves(nodes) if isinstance(node, torch.fx.Node)])
    return {storage_id(value) for value in values if isinstance(value, torch.Tensor) and value.layout == torch.strided}


def written_storages(node: torch.fx.Node) -> set[int]:
    return storages_of(list(written_arguments(node.target, node.args, node.kwargs)))


def addresses_storage(node: torch.fx.Node) -> bool:
    """`as_strided` does, and so does the functional form of a custom op that changes a view."""
    return "as_strided" in str(node.target) or any(name.endswith("_storage_offset") for name in node.kwargs)
