"""Makes each block that a graph repeats one op, which torch.export does not look into and our tracer traces once."""

from __future__ import annotations

import collections
import itertools
import operator
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from torchkiln.frontend import torch_internals
from torchkiln.frontend.tracing.graph import Graph, fingerprint
from torchkiln.frontend.tracing.locations import node_location
from torchkiln.frontend.tracing.tracer import current_recorder

# In the meta of a node that Dynamo has copied: the call of a block that it belongs to, and the node that it copies.
COPY_OF = "torchkiln_copy_of"

_FEWEST_NODES = 12
_DEPENDS_ON_SURROUNDINGS = ("autocast", "as_strided", "stride", "storage", "is_contiguous", "grad")
_blocks: weakref.WeakValueDictionary[int, _Block] = weakref.WeakValueDictionary()


@torch.library.custom_op("torchkiln::repeated_block", mutates_args=())
def _repeated_block(block: int, tensors: list[Tensor], sizes: list[int]) -> list[Tensor]:
    return _blocks[block].run(tensors, sizes)


repeated_block = torch_internals.operator_of(_repeated_block)


@_repeated_block.register_fake
def _fake_results(block: int, tensors: list[Any], sizes: list[Any]) -> list[Tensor]:
    known, key = _blocks[block].results, (tensors[0].fake_mode, _types(tensors, sizes))
    if key not in known:
        known[key] = _blocks[block].run(tensors, sizes)
    return [torch.empty_strided(each.shape, each.stride(), dtype=each.dtype) for each in known[key]]


def _types(tensors: Sequence[Tensor], sizes: Sequence[Any]) -> Hashable:
    return fingerprint([[(each.dtype, each.shape, each.stride()) for each in tensors], sizes], id)


class _Block(torch.fx.Interpreter):
    """It changes none of its operands, and its results are new tensors."""

    def __init__(self, nodes: list[Node], operands: list[Node], results: list[Node]) -> None:
        graph = torch.fx.Graph()
        copies = {operand: graph.placeholder(f"operand{number}") for number, operand in enumerate(operands)}
        for node in nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output([copies[node] for node in results])
        super().__init__(torch.nn.Module(), graph=graph)
        self.extra_traceback = False
        self.results: dict[Hashable, list[Tensor]] = {}
        self.traces: dict[Hashable, Graph] = {}
        self._are_tensors: list[bool] = []
        self._is_recorded = False
        _blocks[id(self)] = self

    def call(self, *operands: Any) -> list[Tensor]:
        self._are_tensors = [isinstance(each, Tensor) for each in operands]
        tensors, sizes = ([x for x in operands if isinstance(x, kind)] for kind in (Tensor, (int, torch.SymInt)))
        if not tensors or len(tensors) + len(sizes) < len(operands):
            return super().run(*operands)
        return repeated_block(id(self), tensors, sizes)

    def run(self, tensors: Sequence[Tensor], sizes: Sequence[Any], is_recorded: bool = False) -> list[Tensor]:
        given, self._is_recorded = (iter(sizes), iter(tensors)), is_recorded
        return super().run(*[next(given[is_tensor]) for is_tensor in self._are_tensors])

    def run_node(self, node: Node) -> Any:
        if self._is_recorded:
            current_recorder().location = node_location(node, current_recorder().location)
        return super().run_node(node)


def replay_block(block: int, tensors: list[Tensor], sizes: list[Any], expected: list[Tensor]) -> list[Tensor]:
    recorder, own = current_recorder(), _blocks[block]
    key = id(recorder.tracer), _types(tensors, sizes)
    if key not in own.traces:
        own.traces[key], _ = recorder.tracer.trace(
            lambda *given: own.run(given, sizes, True), tensors, recorder.location
        )
    values = own.traces[key].inline(map(recorder.value_of, tensors), None, recorder.graph.nodes)
    return list(itertools.starmap(recorder.standing_for, zip(values, expected, strict=True)))


def outlined(module: GraphModule) -> GraphModule | None:
    """None if nothing repeats. The last block stays as it is, since only one row of its result may be needed."""
    calls: dict[Any, list[Node]] = collections.defaultdict(list)
    for node in module.graph.nodes:
        if COPY_OF in node.meta:
            calls[node.meta[COPY_OF][0]].append(node)
    regions = [nodes for nodes in calls.values() if len(nodes) >= _FEWEST_NODES][:-1]
    regions = [x for x in regions if not any(word in str(n.target) for n in x for word in _DEPENDS_ON_SURROUNDINGS)]
    if len(regions) < 2 or torch.is_autocast_enabled("cpu"):
        return None
    by_last_node, inner = {nodes[-1]: nodes for nodes in regions}, {node for nodes in regions for node in nodes}
    graph, copies, blocks = torch.fx.Graph(), dict[Node, Node](), dict[Hashable, _Block]()
    for node in module.graph.nodes:
        if node not in inner:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        elif nodes := by_last_node.get(node):
            operands = list(dict.fromkeys(x for each in nodes for x in each.all_input_nodes if x not in nodes))
            results = [each for each in nodes if not set(each.users).issubset(nodes)]
            numbers = {each: number for number, each in enumerate([*operands, *nodes])}
            wiring = torch.fx.node.map_arg([[(x.args, x.kwargs) for x in nodes], results], lambda x: (numbers[x],))  # noqa: B023
            key = repr(wiring), *(each.meta[COPY_OF][1] for each in nodes)
            block = blocks[key] = blocks.get(key) or _Block(nodes, operands, results)
            call = graph.call_function(_caller(block), tuple(copies[each] for each in operands))
            copies.update((each, graph.call_function(operator.getitem, (call, at))) for at, each in enumerate(results))
    return torch_internals.module_without_code(module, graph).eval()


def _caller(block: _Block) -> Any:
    def call_block(*operands: Any) -> list[Tensor]:
        return block.call(*operands)

    return call_block
