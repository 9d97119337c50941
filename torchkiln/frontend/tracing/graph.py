"""The frontend's graph: a functional list of ATen calls, on values that have a shape and a dtype but no strides."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from torchkiln.frontend.torch_internals import schema

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
COND = "higher_order.cond"
WHILE_LOOP = "higher_order.while_loop"
# The message of the assertion that stands for a branch on a tensor's value.
FIXED_BY_EXPORT = "the model's code has read this tensor's value at export, and it has another one now"


@dataclass(frozen=True)
class Location:
    module_path: str = ""
    file: str = "<unknown>"
    line: int = 0

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass(eq=False)
class TensorValue:
    dtype: torch.dtype
    shape: tuple[Any, ...]  # of int and SymInt
    data: torch.Tensor | None = None  # set for a constant

    @classmethod
    def like(cls, tensor: torch.Tensor | TensorValue) -> TensorValue:
        return cls(tensor.dtype, tuple(tensor.shape))

    @classmethod
    def constant(cls, tensor: torch.Tensor) -> TensorValue:
        return cls(tensor.dtype, tuple(tensor.shape), tensor)

    @property
    def is_static(self) -> bool:
        return all(isinstance(size, int) for size in self.shape)


@dataclass(eq=False)
class OpCall:
    op: Any  # an OpOverload, or the name of a higher-order op
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: list[Any]  # flat; each a TensorValue, a symbolic scalar or None
    location: Location
    subgraphs: tuple[Graph, ...] = ()
    refusal: str | None = None  # why it cannot be compiled, where the frontend already knows

    def operands(self) -> Iterator[TensorValue]:
        return (leaf for leaf in leaves((self.args, self.kwargs)) if isinstance(leaf, TensorValue))

    def named_arguments(self) -> dict[str, Any]:
        """All arguments of the op's schema, in its order, with defaults filled in."""
        declared = schema(self.op).arguments
        given = {argument.name: value for argument, value in zip(declared, self.args, strict=False)} | self.kwargs
        return {argument.name: given.get(argument.name, argument.default_value) for argument in declared}

    def with_operands(self, substitute: Callable[[TensorValue], TensorValue]) -> OpCall:
        return replace(self, args=map_values(substitute, self.args), kwargs=map_values(substitute, self.kwargs))

    @property
    def is_random(self) -> bool:
        if self.subgraphs:
            return any(node.is_random for graph in self.subgraphs for node in graph.nodes)
        if torch.Tag.nondeterministic_seeded not in getattr(self.op, "tags", ()):
            return False
        arguments = self.named_arguments()
        return arguments.get("dropout_p") != 0 and arguments.get("dropout") != 0 and arguments.get("train") is not False

    @property
    def has_effect(self) -> bool:
        """Whether it matters even if no result is used, as an assertion does."""
        return not self.results or any(node.has_effect for graph in self.subgraphs for node in graph.nodes)


@dataclass(eq=False)
class Graph:
    inputs: list[TensorValue] = field(default_factory=list)
    nodes: list[OpCall] = field(default_factory=list)
    outputs: list[Any] = field(default_factory=list)
    has_doubles: bool | None = None  # whether the model itself, before any decomposition, has f64 tensors

    def walk(self) -> Iterator[OpCall]:
        for node in self.nodes:
            yield node
            for subgraph in node.subgraphs:
                yield from subgraph.walk()

    def used_values(self) -> set[TensorValue]:
        used = {value for node in self.nodes for value in node.operands()}
        return used | {value for value in self.outputs if isinstance(value, TensorValue)}

    def rewrite(self, rule: Callable[[OpCall, list[OpCall]], Iterable[Any] | None]) -> None:
        """Offers each node to `rule`, which returns None to keep it, or else appends nodes and returns new results."""
        replaced: dict[TensorValue, TensorValue] = {}
        nodes: list[OpCall] = []

        def current(value: TensorValue) -> TensorValue:
            return replaced.get(value, value)

        for original in self.nodes:
            node = original.with_operands(current)
            results = rule(node, nodes)
            if results is None:
                nodes.append(node)
            else:
                pairs = zip(node.results, results, strict=True)
                replaced.update((old, new) for old, new in pairs if isinstance(old, TensorValue) and new is not None)
        self.nodes = nodes
        self.outputs = map_values(current, self.outputs)

    def inline(
        self,
        operands: Iterable[TensorValue],
        location: Location | None,
        nodes: list[OpCall],
        copies: dict[TensorValue, TensorValue] | None = None,
    ) -> list[Any]:
        """Appends a copy of this graph, applied to `operands`, to `nodes`, and returns the copy's outputs.

        Without a `location`, each op keeps its own. `copies` gets the copy of each value, and may have some already.
        """
        copies = {} if copies is None else copies
        copies.update(zip(self.inputs, operands, strict=True))

        def copy_of(value: TensorValue) -> TensorValue:
            return copies.get(value, value)

        for node in self.nodes:
            copies.update((value, TensorValue.like(value)) for value in node.results if isinstance(value, TensorValue))
            copy = node.with_operands(copy_of)
            copy.results = map_values(copy_of, node.results)
            copy.location = location or node.location
            copy.subgraphs = tuple(subgraph.copy(copy.location) for subgraph in node.subgraphs)
            nodes.append(copy)
        return map_values(copy_of, self.outputs)

    def copy(self, location: Location) -> Graph:
        graph = Graph([TensorValue.like(value) for value in self.inputs])
        graph.outputs = self.inline(graph.inputs, location, graph.nodes)
        return graph


def leaves(nest: Any) -> Iterator[Any]:
    if isinstance(nest, tuple | list | dict):
        for item in nest.values() if isinstance(nest, dict) else nest:
            yield from leaves(item)
    else:
        yield nest


def map_leaves(function: Callable[[Any], Any], nest: Any) -> Any:
    if isinstance(nest, dict):
        return {key: map_leaves(function, item) for key, item in nest.items()}
    if isinstance(nest, tuple | list):
        items = [map_leaves(function, item) for item in nest]
        return items if isinstance(nest, list) else tuple(items)
    return function(nest)


def map_values(function: Callable[[TensorValue], Any], nest: Any) -> Any:
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, TensorValue) else leaf, nest)


def fingerprint(nest: Any, of_value: Callable[[TensorValue], Any]) -> Any:
    """A hashable form of arguments that tells 1 from 1.0 and True, and 0.0 from -0.0."""
    if isinstance(nest, TensorValue):
        return of_value(nest)
    if isinstance(nest, dict):
        return tuple((key, fingerprint(item, of_value)) for key, item in nest.items())
    if isinstance(nest, tuple | list):
        return tuple(fingerprint(item, of_value) for item in nest)
    return nest.node.expr if isinstance(nest, SYMBOLIC) else repr(nest)


def type_of(value: TensorValue) -> Any:
    return value.dtype, fingerprint(value.shape, type_of)
