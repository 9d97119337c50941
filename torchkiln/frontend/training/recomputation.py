"""Saves memory: the backward pass computes long attention, and what is in `torch.utils.checkpoint`, a second time."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torchkiln.frontend import torch_internals, torch_patches
from torchkiln.frontend.passes.decompose import Decomposer
from torchkiln.frontend.passes.simplify import remove_dead_code
from torchkiln.frontend.tracing.graph import Location, OpCall, TensorValue, map_values
from torchkiln.frontend.tracing.methods import TracedMethod
from torchkiln.frontend.tracing.tracer import current_recorder

_ANNOTATION = "torchkiln.checkpoint"
_MOST_KEYS = 256  # up to here, a layer's scores are about as large as its other activations, and are kept


@dataclasses.dataclass(frozen=True)
class _InRegion(Location):
    """A location outlasts every pass, so it carries the region too."""

    region: Hashable = None


def noting_checkpoints() -> contextlib.AbstractContextManager[Any]:
    """Within it, the nodes of a captured graph say which outermost call of `checkpoint` they are in."""
    numbers = itertools.count()

    @contextlib.contextmanager
    def region() -> Iterator[None]:
        mode = get_proxy_mode()  # None for an eager run in the midst of the export
        nodes = mode.tracer.graph.nodes if mode else []
        before, number = len(nodes), next(numbers)
        yield
        for node in itertools.islice(reversed(nodes), len(nodes) - before):
            node.meta["custom"] = node.meta.get("custom", {}) | {_ANNOTATION: number}

    return torch_patches.checkpoints_exported_in(region)


@contextlib.contextmanager
def tagging_checkpoints(program: ExportedProgram) -> Iterator[None]:
    """Within it, a trace of the program notes the region in the location of each forward op."""
    start = 0

    def begin() -> None:
        nonlocal start
        start = len(current_recorder().graph.nodes)

    def end(region: Hashable) -> None:
        for node in current_recorder().graph.nodes[start:]:
            node.location = _InRegion(node.location.module_path, node.location.file, node.location.line, region)

    graph, markers = program.graph, []
    calls = [node for node in graph.nodes if node.op == "call_function"]
    for region, members in itertools.groupby(calls, _region_of_call):
        if region is not None:
            nodes = list(members)
            with graph.inserting_before(nodes[0]):
                markers.append(graph.call_function(begin))
            with graph.inserting_after(nodes[-1]):
                markers.append(graph.call_function(end, (region,)))
    try:
        yield
    finally:
        for marker in markers:
            graph.erase_node(marker)


def _region_of_call(node: torch.fx.Node) -> Hashable:
    """Attention without dropout is a region by itself, since eager does not keep its scores either."""
    region = node.meta.get("custom", {}).get(_ANNOTATION)
    if region is None and node.target is torch.ops.aten.scaled_dot_product_attention.default:
        dropout = node.args[4] if len(node.args) > 4 else node.kwargs.get("dropout_p")
        keys = node.args[1].meta["val"].shape[-2]
        if not dropout and not statically_known_true(keys <= _MOST_KEYS):
            return node.name
    return region


def recompute(method: TracedMethod) -> None:
    """Rewrites the optimized graph, whose first output is the loss. Random numbers are plain arithmetic by then."""
    if any(isinstance(node.location, _InRegion) for node in method.graph.nodes):
        _Recomputation(method).run()
        remove_dead_code(method.graph, method.tracer.symbols)
        Decomposer(method.tracer).run(method.graph)


class _Recomputation:
    def __init__(self, method: TracedMethod) -> None:
        self._graph, self._tracer = graph, _ = method.graph, method.tracer
        ends = (isinstance(node.location, _InRegion) or graph.outputs[0] in _tensors(node) for node in graph.nodes)
        last = max(place for place, is_forward in enumerate(ends) if is_forward)
        self._nodes, self._backward = graph.nodes[: last + 1], graph.nodes[last + 1 :]
        self._dropped = {value: node for node in self._nodes if self._can_repeat(node) for value in _tensors(node)}
        for node in self._nodes:  # What leaves its region is kept, as the next region starts from it.
            for value in node.operands():
                if value in self._dropped and _region(self._dropped[value]) != _region(node):
                    del self._dropped[value]
        held = zip(method.held, graph.inputs[len(method.input_names) :], strict=True)
        self._weights = {value for each, value in held if each.role != "generator"}
        for node in self._nodes:
            if all(value in self._weights or value.data is not None for value in node.operands()):
                self._weights.update(_tensors(node))
        self._copies: dict[tuple[Hashable, TensorValue], TensorValue] = {}
        self._gates: dict[Hashable, TensorValue] = {}

    def _can_repeat(self, node: OpCall) -> bool:
        binds_size = any(map(torch_internals.depends_on_data, self._tracer.symbols.mentioned_in(node.results)))
        return _region(node) is not None and not (node.subgraphs or node.refusal or binds_size)

    def run(self) -> None:
        outputs = set(self._graph.outputs)
        last_use = {value: place for place, node in enumerate(self._backward) for value in node.operands()}
        in_flight: list[TensorValue] = []  # what the backward pass has computed and may still need
        finished: list[TensorValue] = []  # gradients of weights, since the last region was begun
        for place, node in enumerate(self._backward):
            regions = {value: _region(self._dropped[value]) for value in node.operands() if value in self._dropped}
            for region in dict.fromkeys(regions.values()):
                if region not in self._gates:
                    in_flight = [value for value in in_flight if last_use.get(value, -1) >= place]
                    self._gates[region] = self._apply(_always_true, [*in_flight, *finished], node.location)
                    finished.clear()
            copies = {value: self._copy(value, region) for value, region in regions.items()}
            self._nodes.append(node.with_operands(lambda value: copies.get(value, value)))  # noqa: B023
            in_flight += _tensors(node)
            finished += [value for value in _tensors(node) if value in outputs]
        self._graph.nodes = self._nodes

    def _copy(self, wanted: TensorValue, region: Hashable) -> TensorValue:
        pending = [wanted]
        while pending:
            value = pending[-1]
            node = self._dropped.get(value)
            if (region, value) in self._copies:
                pending.pop()
            elif node is None:
                is_free = value in self._weights or value.data is not None
                operands = [self._gates[region], value]
                self._copies[region, value] = value if is_free else self._apply(_gated, operands, Location())
            elif missing := [operand for operand in node.operands() if (region, operand) not in self._copies]:
                pending += missing
            else:
                copy = node.with_operands(lambda operand: self._copies[region, operand])
                copy.results = map_values(TensorValue.like, node.results)
                self._copies.update(((region, old), new) for old, new in zip(_tensors(node), _tensors(copy)))
                self._nodes.append(copy)
        return self._copies[region, wanted]

    def _apply(self, function: Callable[..., Tensor], operands: Sequence[TensorValue], at: Location) -> TensorValue:
        return self._tracer.trace(function, operands, at)[0].inline(operands, at, self._nodes)[0]


def _tensors(node: OpCall) -> list[TensorValue]:
    return [result for result in node.results if isinstance(result, TensorValue)]


def _region(node: OpCall) -> Hashable:
    return node.location.region if isinstance(node.location, _InRegion) else None


def _always_true(*earlier: Tensor) -> Tensor:
    """It cannot be known before these tensors are.

    Without it, the compiler would merge the repeated ops with the first ones, or run all regions at once.
    """
    return sum((each.flatten()[:1].isnan().sum() for each in earlier), torch.zeros((), dtype=torch.int64)) >= 0


def _gated(gate: Tensor, x: Tensor) -> Tensor:
    return torch.where(gate, x, x.new_zeros(()))
