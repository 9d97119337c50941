"""Describes nested arguments and results as the plain data of a Signature."""

from __future__ import annotations

import collections
import dataclasses
import enum
import re
from collections.abc import Callable
from typing import Any

import torch

from torchkiln.common.containers import contents_digest, entries
from torchkiln.common.signature import Tree
from torchkiln.frontend.torch_internals import pytree

POSITIONAL = "torchkiln.positional"  # in a graph's metadata: the parameters that take either position or keyword
LAYOUT_READS = "torchkiln.layout_reads"  # there too: by position among all arguments' leaves, why strides matter
ORDERED = "torchkiln.ordered"  # there too: "dicts" if the order of their keys matters, and keywords whose order does
ATTRIBUTES = "plain_attributes"  # a captured module's child, which has the tensors that the model holds outside buffers
Describe = Callable[[str], Tree]  # the next leaf, given its name


@dataclasses.dataclass
class PackedObject:
    """An object taken apart."""

    cls: type
    values: dict[str, Any]


@dataclasses.dataclass
class FixedValue:
    """A value without tensors, such as a dtype, that later calls must repeat."""

    value: Any


@dataclasses.dataclass
class WithChanges:
    """The result of a call that changes containers among its arguments, and the new values that it puts into them."""

    result: Any
    values: list[Any]
    changes: str  # JSON, as `Method.changes`, but with positions for names and None for the trees of `values`


pytree.register_pytree_node(
    WithChanges,
    lambda node: ([node.result, node.values], node.changes),
    lambda children, changes: WithChanges(*children, changes),  # type: ignore[call-arg]
    flatten_with_keys_fn=lambda node: (
        list(zip(map(pytree.SequenceKey, (0, 1)), (node.result, node.values))),
        node.changes,
    ),
    serialized_type_name="torchkiln.WithChanges",
)
pytree.register_pytree_node(
    PackedObject,
    lambda node: (list(node.values.values()), (node.cls, list(node.values))),
    lambda values, context: PackedObject(context[0], dict(zip(context[1], values, strict=True))),
    flatten_with_keys_fn=lambda node: (
        [(pytree.MappingKey(name), value) for name, value in node.values.items()],
        (node.cls, list(node.values)),
    ),
)
pytree.register_pytree_node(
    FixedValue,
    lambda node: ([], [node.value]),
    lambda _, context: FixedValue(context[0]),
    flatten_with_keys_fn=lambda node: ([], [node.value]),
)


def own_result(spec: pytree.TreeSpec) -> pytree.TreeSpec:
    """The nesting of what the model returns, whose leaves come first among a captured graph's."""
    return spec.children()[0] if spec.type is WithChanges else spec


def users_name(target: str) -> str:
    """Of a tensor that a captured graph holds."""
    if not target.startswith(f"{ATTRIBUTES}."):
        return target
    name = target.removeprefix(f"{ATTRIBUTES}.").replace("/", ".")
    return re.sub(r"%([0-9a-f]+)%", lambda code: chr(int(code[1], 16)), name).replace("|", "/")


def constant(value: Any) -> Tree:
    if value is None or (isinstance(value, bool | int | float | str) and not isinstance(value, enum.Enum)):
        return {"kind": "constant", "value": value}
    tree: Tree = {"kind": "constant", "value": str(value)}
    if isinstance(value, type):
        tree["reference"] = _name_of(value)
    elif isinstance(value, enum.Enum):
        tree["reference"] = f"{_name_of(type(value))}.{value.name}"
    elif isinstance(value, torch.dtype):
        tree["reference"] = str(value).replace(".", ":")
    elif entries(value) is not None:
        tree["contents"] = contents_digest(value)
    return tree


def _name_of(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def describe(spec: pytree.TreeSpec, name: str, describe_leaf: Describe) -> Tree:
    if spec.is_leaf():
        return describe_leaf(name)
    if spec.type is FixedValue:
        return constant(spec.context[0])
    children = spec.children()
    kind, keys = _kind_and_keys(spec)
    names = [f"{name}.{key}" if kind == "object" else f"{name}[{key!r}]" for key in keys]
    items = [describe(child, each, describe_leaf) for child, each in zip(children, names, strict=True)]
    if kind in ("tuple", "list"):
        return {"kind": kind, "items": items}
    if kind == "dict":
        return {"kind": kind, "keys": keys, "items": items}
    if spec.type is PackedObject:
        return {"kind": kind, "type": _name_of(spec.context[0]), "keys": keys, "items": items, "attributes": True}
    cls = spec.context if spec.type is collections.namedtuple else spec.type
    return {"kind": kind, "type": _name_of(cls), "keys": keys, "items": items}


def _kind_and_keys(spec: pytree.TreeSpec) -> tuple[str, list[Any]]:
    positions = list(range(spec.num_children))
    if spec.type is PackedObject:
        return "object", spec.context[1]
    if spec.type is collections.namedtuple:
        return "object", list(spec.context._fields)
    if spec.type in (tuple, torch.Size):
        return "tuple", positions
    if spec.type in (list, collections.deque, torch.fx.immutable_collections.immutable_list):
        return "list", positions
    if spec.type in (dict, collections.OrderedDict, torch.fx.immutable_collections.immutable_dict):
        return "dict", list(spec.context)
    if spec.type is collections.defaultdict:
        return "dict", list(spec.context[1])
    if hasattr(spec.type, "n_sequence_fields"):  # torch.return_types
        return "object", list(spec.type.__match_args__)
    # A dataclass lists the fields that are set and those that are None. Other classes tend to list their keys.
    context = spec.context if isinstance(spec.context, list | tuple) else ()
    for keys in (context, *context[:1]):
        if isinstance(keys, list | tuple) and len(keys) == len(positions) and all(isinstance(k, str) for k in keys):
            return "object", list(keys)
    return "tuple", positions
