"""Finds the layers of a captured graph that have the same ops on operands of the same types, and traces one for all.

torch.export has run each layer's Python, so the nodes show whatever sets a layer apart. In a training step, the one
trace has the layer's backward pass too.
"""

from __future__ import annotations

import collections
import itertools
import operator
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from torchkiln.frontend import torch_internals
from torchkiln.frontend.tracing import markers
from torchkiln.frontend.tracing.graph import SYMBOLIC, Graph, Location, TensorValue, fingerprint
from torchkiln.frontend.tracing.locations import node_location
from torchkiln.frontend.tracing.mutation import addresses_storage, storages_of, written_storages
from torchkiln.frontend.tracing.tracer import current_recorder

Values = dict[Node, Any]
RunNodes = Callable[[Sequence[Node], Values], None]  # adds the nodes' values

_FEWEST_NODES = 6
_CONTAINER = re.compile(r"\.(Sequential|ModuleList)$")


@dataclass(eq=False)
class Layer:
    """A run of nodes that changes none of its operands, and whose results are new tensors."""

    nodes: list[Node]
    operands: list[Node]
    results: list[Node]
    wiring: Hashable


def _layer_of(node: Node) -> Hashable:
    """The call of the outermost module that stands in a list, unless that is itself only a list."""
    for call, (path, kind) in (node.meta.get("nn_module_stack") or {}).items():
        if path.rpartition(".")[2].isdigit() and not _CONTAINER.search(str(kind)):
            return call
    return None


def _is_plain(node: Node) -> bool:
    is_aten = isinstance(node.target, torch_internals.OpOverload) and node.target.namespace == "aten"
    is_known = is_aten or node.target is operator.getitem or isinstance(node.meta.get("val"), SYMBOLIC)
    return node.op == "call_function" and is_known and not node.meta.get("unbacked_bindings")


def _as_layer(nodes: list[Node]) -> Layer | None:
    inside = set(nodes)
    operands = list(dict.fromkeys(x for node in nodes for x in node.all_input_nodes if x not in inside))
    results = [x for x in nodes if not inside.issuperset(x.users) and not isinstance(x.meta.get("val"), SYMBOLIC)]
    if not all(isinstance(each.meta.get("val"), (Tensor, *SYMBOLIC)) for each in (*operands, *results)):
        return None
    given, made = storages_of(operands), storages_of(results)
    # Whether a norm updates its statistics shows only in the trace.
    writers = (node for node in nodes if "_norm" not in str(node.target))
    if not results or len(made) < len(results) or given & made.union(*map(written_storages, writers)):
        return None
    numbers = {node: (number,) for number, node in enumerate([*operands, *nodes])}
    calls = torch.fx.node.map_arg([[(x.args, x.kwargs) for x in nodes], results], numbers.__getitem__)
    return Layer(nodes, operands, results, (repr(calls), *(node.target for node in nodes)))


def repeated_layers(module: GraphModule, is_special: Callable[[Node], bool]) -> dict[Node, Layer]:
    """By their first nodes."""
    if any(map(addresses_storage, module.graph.nodes)) or markers.differentiates(module):
        return {}
    runs = (list(nodes) for call, nodes in itertools.groupby(module.graph.nodes, _layer_of) if call is not None)
    plain = (x for x in runs if len(x) >= _FEWEST_NODES and all(_is_plain(n) and not is_special(n) for n in x))
    layers = list(filter(None, map(_as_layer, plain)))
    counts = collections.Counter(layer.wiring for layer in layers)
    return {layer.nodes[0]: layer for layer in layers if counts[layer.wiring] > 1}


class _Trace:
    """Of one layer. `backward` takes the results' gradients, and may read all values of `forward`."""

    def __init__(self, layer: Layer, values: Values, run: RunNodes) -> None:
        recorder, self.layer = current_recorder(), layer
        nodes = [each for each in layer.operands if isinstance(values[each], Tensor)]
        self.wanted = [torch.is_grad_enabled() and values[each].requires_grad for each in nodes]
        self.backward = Graph()

        def traced(*tensors: Tensor) -> list[Tensor]:
            inner, own = current_recorder(), {each: values[each] for each in layer.operands} | dict(zip(nodes, tensors))
            wanted = [each.requires_grad_() for each in itertools.compress(tensors, self.wanted)]
            run(layer.nodes, own)
            self.results = [own[each] for each in layer.results]
            self.have_gradients = [each.requires_grad for each in self.results]
            inner.graph.outputs = list(map(inner.value_of, self.results))
            self.forward = Graph(inner.graph.inputs, list(inner.graph.nodes), inner.graph.outputs)
            if sources := list(itertools.compress(self.results, self.have_gradients)):
                given = [inner.new_input(each) for each in sources]
                with torch.autograd.set_multithreading_enabled(False):
                    found = torch.autograd.grad(sources, wanted, given, allow_unused=True)
                inputs, outputs = (list(map(inner.value_of, each)) for each in (given, found))
                self.backward = Graph(inputs, inner.graph.nodes[len(self.forward.nodes) :], outputs)
            return []

        operands = [values[each] for each in nodes]
        _, changes = recorder.tracer.trace(traced, operands, recorder.location, autograd=torch.is_grad_enabled())
        # Of several results, the loss may depend on only some, and a weight's gradient be None and not zero.
        self.can_be_copied = not changes and sum(self.have_gradients) < 2


class _Copy(torch.autograd.Function):
    """Appends a trace's nodes for another layer."""

    @staticmethod
    def forward(ctx: Any, trace: _Trace, places: Mapping[Location, Location], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.trace, ctx.places, ctx.copies = trace, places, {}
        results = _appended(trace.forward, tensors, places, ctx.copies, trace.results)
        ctx.mark_non_differentiable(*(x for x, has in zip(results, trace.have_gradients) if not has))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        trace: _Trace = ctx.trace
        given = list(itertools.compress(gradients, trace.have_gradients))
        found = iter(_appended(trace.backward, given, ctx.places, dict(ctx.copies), trace.backward.outputs))
        return None, None, *(next(found) if is_wanted else None for is_wanted in trace.wanted)


def _appended(
    graph: Graph,
    operands: Sequence[Tensor],
    places: Mapping[Location, Location],
    copies: dict[TensorValue, TensorValue],
    likes: Sequence[Any],
) -> list[Any]:
    recorder = current_recorder()
    values, start = list(map(recorder.value_of, operands)), len(recorder.graph.nodes)
    results = graph.inline(values, None, recorder.graph.nodes, copies)
    for node in recorder.graph.nodes[start:]:
        node.location = places.get(node.location, node.location)
    return [value and recorder.standing_for(value, like) for value, like in zip(results, likes, strict=True)]


class LayerTraces:
    def __init__(self, run: RunNodes, outer: Location) -> None:
        self._run, self._outer, self._traces = run, outer, dict[Hashable, _Trace]()

    def replay(self, layer: Layer, values: Values) -> None:
        operands, layouts = [values[each] for each in layer.operands], current_recorder().tracer.layouts
        tensors = [each for each in operands if not isinstance(each, (int, float, *SYMBOLIC))]
        if any(type(each) is not torch_internals.FunctionalTensor for each in tensors):  # such as quantized weights
            return self._run(layer.nodes, values)
        types = [(x.dtype, x.shape, x.stride(), x.requires_grad) if isinstance(x, Tensor) else x for x in operands]
        key = layer.wiring, fingerprint(types, id), layouts.enter(tensors)
        if key not in self._traces:
            self._traces[key] = _Trace(layer, values, self._run)
        if not (trace := self._traces[key]).can_be_copied:
            return self._run(layer.nodes, values)
        pairs = zip(trace.layer.nodes, layer.nodes, strict=True)
        places = {node_location(first, self._outer): node_location(own, self._outer) for first, own in pairs}
        results = _Copy.apply(trace, places, *tensors)
        for result, first in zip(results, trace.results, strict=True):
            layouts.add_like(result, first)
        values.update((node, node.meta["val"]) for node in layer.nodes if isinstance(node.meta.get("val"), SYMBOLIC))
        values.update(zip(layer.results, results, strict=True))
