"""Runs one graph: a program computes its new tensors, and PyTorch makes the views and writes that it ends in."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import operator
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import optimization_hint

from torchkiln.api.jit.keys import graph_key
from torchkiln.api.jit.programs import Program
from torchkiln.api.jit.settings import Settings
from torchkiln.errors import ExportError, UnsupportedError
from torchkiln.frontend import dynamo_internals, torch_internals
from torchkiln.frontend.dynamo_internals import example
from torchkiln.frontend.torch_internals import pytree


def storages(node: Node) -> set[int]:
    tensors = [leaf for leaf in pytree.tree_leaves(example(node)) if isinstance(leaf, torch.Tensor)]
    return {torch_internals.storage_id(tensor) for tensor in tensors if tensor.layout is torch.strided}


def _changes_an_input(node: Node) -> bool:
    """AOTAutograd ends a graph with these."""
    is_write = node.target in (torch.ops.aten.copy_.default, torch.ops.aten.set_.source_Tensor)
    return is_write and "val" in node.meta


def _is_view_or_write(node: Node) -> bool:
    """In a graph of ATen ops."""
    if node.target is operator.getitem:
        return _is_view_or_write(node.all_input_nodes[0])
    return node.op == "call_function" and (getattr(node.target, "is_view", False) or _changes_an_input(node))


def _is_arithmetic_on_inputs(node: Node) -> bool:
    """Such as a count of calls, which Python adds up more cheaply than a program."""
    operands = node.all_input_nodes
    is_integer = (
        all(isinstance(example(each), torch.SymInt) for each in (node, *operands)) and node.op == "call_function"
    )
    return is_integer and all(each.op == "placeholder" or _is_arithmetic_on_inputs(each) for each in operands)


def _may_have_an_effect(node: Node) -> bool:
    """It may change a tensor, or check one."""
    return not node.users and not _changes_an_input(node) and any(map(storages, node.all_input_nodes))


def shared_storages(graph: Graph) -> set[int]:
    """The memory that a result has in common with an input or with another result."""
    ends = {*graph.find_nodes(op="placeholder"), *graph.output_node().all_input_nodes}
    counts = collections.Counter(storage for node in ends for storage in storages(node))
    return {
        storage for node in graph.output_node().all_input_nodes for storage in storages(node) if counts[storage] > 1
    }


def split_ending(graph: Graph, is_functional: bool) -> tuple[list[Node], list[Node]]:
    """What a program has to compute, and the nodes after that, which must act on the caller's memory."""
    shared = set() if is_functional else shared_storages(graph)

    def is_outside(node: Node) -> bool:
        if _is_arithmetic_on_inputs(node):
            return True
        if is_functional:
            return _is_view_or_write(node)
        own = storages(node) & shared
        return bool(own) and any(own & storages(operand) for operand in node.all_input_nodes)

    reached: set[Node] = set()
    pending = [*graph.output_node().all_input_nodes, *filter(_changes_an_input, graph.nodes)]
    while pending:
        reached.add(node := pending.pop())
        pending += [each for each in node.all_input_nodes if each not in reached] if is_outside(node) else []
    ordered = [node for node in graph.nodes if node in reached and node.op != "placeholder"]
    return [node for node in ordered if not is_outside(node)], list(filter(is_outside, ordered))


@dataclasses.dataclass(frozen=True)
class _Layout:
    """Eager's, of a result. The program gives the result with its axes in that order, as a contiguous tensor."""

    order: list[int]  # of the axes, from the slowest to the fastest
    offset: int

    @staticmethod
    def of(value: Any, keeps_offset: bool) -> _Layout | None:
        if not isinstance(value, torch.Tensor):
            return None
        strides = [stride if isinstance(stride, int) else stride.node.hint for stride in value.stride()]
        if None in strides:
            return None
        order = sorted(range(value.dim()), key=lambda axis: -strides[axis])
        offset = optimization_hint(value.storage_offset()) if keeps_offset else 0
        return None if order == sorted(order) and not offset else _Layout(order, offset)

    def applied(self, result: torch.Tensor) -> torch.Tensor:
        if self.offset:
            result = result.new_empty(self.offset + result.numel())[self.offset :].view(result.shape).copy_(result)
        return result.permute([self.order.index(axis) for axis in range(result.dim())]).detach()


def _computing(
    module: GraphModule, results: list[Node], layouts: list[_Layout | None]
) -> tuple[GraphModule, list[int]]:
    """The part of the graph that gives `results`, and the positions of the inputs that it takes."""
    graph, copies = Graph(), dict[Node, Any]()
    for node in module.graph.nodes:
        value = example(node)
        if isinstance(value, torch.SymFloat) and value.node.expr.is_number:  # Dynamo guards that it stays so.
            copies[node] = float(value.node.expr)
        elif _changes_an_input(node):
            copies[node] = copies[node.args[1]]
        elif node.op != "output" and node.target is not dynamo_internals.set_grad_enabled:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    pairs = zip(map(copies.__getitem__, results), layouts)
    graph.output([graph.call_method("permute", (node, each.order)) if each else node for node, each in pairs])
    for node in reversed(graph.nodes):
        if not node.users and node.op == "call_function" and isinstance(example(node), torch.SymInt):
            graph.erase_node(node)
    inputs = [copies[node] for node in module.graph.find_nodes(op="placeholder")]
    for node in graph.find_nodes(op="placeholder"):
        if not node.users:
            graph.erase_node(node)
    return torch_internals.module_without_code(module, graph), [
        at for at, node in enumerate(inputs) if getattr(node, "users", None)
    ]


class CompiledGraph:
    """Takes the graph's inputs. `weights` are the positions of those that seldom change.

    A graph `is_functional` if it comes from AOTAutograd. Otherwise it is Dynamo's own, and changes no input.
    """

    def __init__(self, module: GraphModule, settings: Settings, weights: Collection[int], is_functional: bool) -> None:
        graph = module.graph
        self._module, self._settings, self._is_functional = module, settings, is_functional
        self._computed, self._views = split_ending(graph, is_functional)
        self._layouts = [_Layout.of(example(node), keeps_offset=is_functional) for node in self._computed]
        self._results = list(graph.output_node().args[0])
        self._is_only_computed = self._results == self._computed and not self._views
        placeholders = graph.find_nodes(op="placeholder")
        ending = {*self._views, graph.output_node()}
        self._read_outside = [(at, node) for at, node in enumerate(placeholders) if not ending.isdisjoint(node.users)]
        switches = graph.find_nodes(op="call_function", target=dynamo_internals.set_grad_enabled)
        self._final_grad_mode = switches[-1].args[0] if switches else None
        self._substitute: Callable[..., Any] | None = None
        inside = (node for node in graph.nodes if node.op.startswith("call") and node not in ending)
        self._program = None
        if self._computed or any(map(_may_have_an_effect, inside)):
            written = {node.args[0] for node in self._views if _changes_an_input(node)}
            computing, self._read_inside = _computing(module, self._computed, self._layouts)
            unchanged = {at for at in weights if at < len(placeholders) and placeholders[at] not in written}
            self._program = self._shared_program(computing, [at in unchanged for at in self._read_inside])

    def _shared_program(self, module: GraphModule, are_weights: list[bool]) -> Program:
        examples = list(map(example, module.graph.find_nodes(op="placeholder")))
        are_static = [torch.is_tensor(each) and all(type(size) is int for size in each.shape) for each in examples]
        freezable = [at for at, each in enumerate(are_weights) if each and are_static[at] and self._settings.freeze]
        autocast = not self._is_functional and torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
        if (key := graph_key(module)) is None:
            return Program(module, freezable, None)
        # With these, the same memory would be other values.
        views = [(examples[at].stride(), examples[at].is_conj(), examples[at].is_neg()) for at in freezable]
        key = repr((key, freezable, views, autocast, torch.get_default_dtype()))
        return self._settings.programs.setdefault(key, Program(module, freezable, key))

    def __call__(self, *arguments: Any) -> Any:
        if self._substitute is not None:
            return self._substitute(*arguments)
        results = []
        if self._program is not None:
            try:
                # AOTAutograd has written the casts into its graph.
                with torch.autocast("cpu", enabled=False) if self._is_functional else contextlib.nullcontext():
                    results = self._program([arguments[at] for at in self._read_inside], self._settings)
            except (ExportError, UnsupportedError) as refusal:
                if self._settings.substitute is None:
                    raise
                self._substitute = self._settings.substitute(self._module, refusal)
                return self._substitute(*arguments)
        if any(self._layouts):
            results = [each.applied(result) if each else result for each, result in zip(self._layouts, results)]
        if not self._is_only_computed:
            results = self._finish(arguments, results)
        if self._final_grad_mode is not None:
            dynamo_internals.set_grad_enabled(self._final_grad_mode)
        return results

    def _finish(self, arguments: tuple[Any, ...], results: list[Any]) -> list[Any]:
        values = dict(zip(self._computed, results, strict=True)) | {
            node: arguments[at] for at, node in self._read_outside
        }
        for node in self._views:
            args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            target = getattr(type(args[0]), node.target) if node.op == "call_method" else node.target
            values[node] = target(*args, **kwargs)
        return list(torch.fx.node.map_arg(self._results, values.__getitem__))
