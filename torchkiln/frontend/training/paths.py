"""One graph for code that branches on values: each path is traced, and their results are chosen among at run time."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from torchkiln.common.arrays import to_numpy
from torchkiln.frontend.tracing.graph import Graph, OpCall, TensorValue, fingerprint, map_values, type_of

_MOST_PATHS = 64

Label = tuple[Any, ...]  # names an input or an output alike on every path
Values = dict[Label, TensorValue]


@dataclass
class Path:
    nodes: list[OpCall]
    inputs: Values
    outputs: Values
    tests: list[TensorValue]  # in the order in which the code made them


class MergedPaths:
    """What several paths compute alike is computed once."""

    def __init__(self) -> None:
        self.nodes: list[OpCall] = []
        self.inputs: Values = {}
        self.producers: dict[TensorValue, OpCall] = {}
        self._known: dict[Any, Any] = {}

    def graph(self, outputs: Values) -> Graph:
        return Graph(list(self.inputs.values()), self.nodes, list(outputs.values()))

    def explore(self, trace: Callable[[list[bool]], Path]) -> Values:
        """`trace` is given the answers to the first tests, and takes every later test as true."""
        count = 0

        def below(answers: list[bool]) -> Values:
            nonlocal count
            if (count := count + 1) > _MOST_PATHS:
                raise NotImplementedError(f"it branches on values in more than {_MOST_PATHS} ways")
            outputs, tests = self._add(trace(answers))
            for place in reversed(range(len(answers), len(tests))):
                otherwise = below([*answers, *[True] * (place - len(answers)), False])
                outputs = self.choose(tests[place], outputs, otherwise)
            return outputs

        return below([])

    def choose(self, test: TensorValue, first: Values, second: Values) -> Values:
        if {label: type_of(x) for label, x in first.items()} != {label: type_of(x) for label, x in second.items()}:
            raise NotImplementedError("which tensors it keeps, or their shapes, differ from step to step")
        return {label: self._select(test, value, second[label]) for label, value in first.items()}

    def append(self, node: OpCall) -> list[Any]:
        """Its results, or those of an equal call."""
        key = node if node.is_random else (node.op, fingerprint((node.args, node.kwargs), id))
        if key not in self._known:
            node = replace(node, results=map_values(TensorValue.like, node.results))
            self.nodes.append(node)
            self.producers.update(dict.fromkeys(node.results, node))
            self._known[key] = node.results
        return self._known[key]

    def _add(self, path: Path) -> tuple[Values, list[TensorValue]]:
        copies = {x: self.inputs.setdefault(label, TensorValue.like(x)) for label, x in path.inputs.items()}

        def copy_of(value: TensorValue) -> TensorValue:
            if value in copies or value.data is None:
                return copies[value]
            return self._known.setdefault((type_of(value), to_numpy(value.data).tobytes()), value)

        for node in path.nodes:
            copies.update(zip(node.results, self.append(node.with_operands(copy_of)), strict=True))
        return map_values(copy_of, (path.outputs, path.tests))

    def _select(self, test: TensorValue, first: TensorValue, second: TensorValue) -> TensorValue:
        """Chooses as early as it can, which is often between two numbers where it might be between two tensors."""
        if first is second:
            return first
        one, other = self.producers.get(first), self.producers.get(second)
        if one and other and len(one.results) == 1 and not one.is_random and _outline(one) == _outline(other):
            pairs = list(zip(one.operands(), other.operands(), strict=True))
            if sum(a is not b for a, b in pairs) == 1:
                chosen = iter([self._select(test, a, b) for a, b in pairs])
                return self.append(one.with_operands(functools.partial(next, chosen)))[0]
        location = self.producers[test].location
        return self.append(OpCall(torch.ops.aten.where.self, (test, first, second), {}, [first], location))[0]


def _outline(node: OpCall) -> Any:
    return node.op, fingerprint((node.args, node.kwargs), type_of)
