"""The backend for `torch.compile(model, backend="torchkiln")`.

AOTAutograd hands over a forward and a backward graph of ATen ops. Each is exported and compiled at its first call,
when real tensors are at hand.
"""

from __future__ import annotations

import operator
import threading
import warnings
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import optimization_hint

from torchkiln.api.exporting import export
from torchkiln.errors import ArgumentError
from torchkiln.frontend import torch_internals
from torchkiln.frontend.decompositions.elementary import fill_diagonal
from torchkiln.frontend.tracing.mutation import addresses_storage
from torchkiln.runtime_bridge.module import LoadedModule, load


def backend(
    module: GraphModule, example_inputs: Sequence[Any], options: dict[str, Any] | None = None, mode: Any = None
) -> Any:
    """`options` may hold `threads`, `freeze`, and `precision` or other keywords of `ExportOutput.compile`."""
    settings = dict(options or {})
    freeze = settings.pop("freeze", False)
    graphs: list[GraphModule] = []

    def for_training(graph: GraphModule, _: Any) -> _CompiledGraph:
        graphs.append(graph)
        return _CompiledGraph(graph, settings, frozen=())

    def for_inference(graph: GraphModule, _: Any) -> _CompiledGraph:
        graphs.append(graph)
        return _CompiledGraph(graph, settings, torch_internals.unchanged_weight_positions() if freeze else ())

    _restate_diagonals(module)
    compiled = torch_internals.aot_autograd(for_training, for_inference, _save_draws)(module, example_inputs)
    if any(addresses_storage(node) for graph in graphs for node in graph.graph.nodes):
        torch_internals.guard_storage_offsets(module)
    return compiled


def _restate_diagonals(module: GraphModule) -> None:
    """AOTAutograd's own form of `fill_diagonal_` fails on a view."""
    for node in [node for node in module.graph.nodes if node.op == "call_method" and node.target == "fill_diagonal_"]:
        with module.graph.inserting_before(node):
            restated = module.graph.call_function(fill_diagonal, node.args, node.kwargs)
        node.replace_all_uses_with(restated, propagate_meta=True)
        module.graph.erase_node(node)
        module.recompile()


def _save_draws(joint: GraphModule) -> None:
    """Under `checkpoint`, the backward graph would draw them again from a saved state of PyTorch's generator."""
    for node in joint.graph.nodes:
        source = node.all_input_nodes[0] if node.target is operator.getitem else node
        if torch.Tag.nondeterministic_seeded in getattr(source.target, "tags", ()):
            node.meta.pop("recompute", None)


def _changes_an_input(node: Node) -> bool:
    """AOTAutograd ends a graph with these."""
    return node.target in (torch.ops.aten.copy_.default, torch.ops.aten.set_.source_Tensor)


def _is_view_or_write(node: Node) -> bool:
    if node.target is operator.getitem:
        return _is_view_or_write(node.all_input_nodes[0])
    return node.op == "call_function" and (getattr(node.target, "is_view", False) or _changes_an_input(node))


def _size_key(size: Any) -> str:
    return str(size.node.expr) if isinstance(size, torch.SymInt) else ""


@dataclass(frozen=True)
class _Layout:
    """Eager's, of a result that the compiled module gives as contiguous."""

    order: list[int]  # of the dimensions, from the slowest to the fastest
    offset: int

    @staticmethod
    def of(example: Any) -> _Layout | None:
        if not isinstance(example, torch.Tensor):
            return None
        strides = [stride if isinstance(stride, int) else stride.node.hint for stride in example.stride()]
        if None in strides:
            return None
        order = sorted(range(example.dim()), key=lambda dimension: -strides[dimension])
        offset = optimization_hint(example.storage_offset())
        return None if order == sorted(order) and not offset else _Layout(order, offset)

    def applied(self, result: torch.Tensor) -> torch.Tensor:
        permuted = result.permute(self.order)
        if self.offset or not permuted.is_contiguous():
            permuted = (
                result.new_empty(self.offset + result.numel())[self.offset :].view(permuted.shape).copy_(permuted)
            )
        return permuted.permute([self.order.index(axis) for axis in range(result.dim())]).detach()


class _Core:
    """A graph over tensors alone: an integer is read from an input's size, or else from that of an empty carrier."""

    def __init__(
        self, module: GraphModule, results: list[Node], weights: dict[Node, torch.Tensor], negative: Collection[Node]
    ) -> None:
        graph, copies = Graph(), {}
        dimensions: dict[str, tuple[Node, int]] = {}
        self._inputs: list[Node] = []
        self.dynamic: list[dict[int, Any]] = []

        def add_input(node: Node, sizes: Sequence[Any]) -> Node:
            placeholder = graph.placeholder(node.name)
            self._inputs.append(node)
            self.dynamic.append({axis: torch.export.Dim.AUTO for axis, size in enumerate(sizes) if _size_key(size)})
            dimensions.update((_size_key(size), (placeholder, axis)) for axis, size in enumerate(sizes))
            return placeholder

        placeholders = module.graph.find_nodes(op="placeholder")
        integers = [node for node in placeholders if isinstance(node.meta.get("val"), torch.SymInt)]
        for node in placeholders:
            if node not in integers and node not in weights:
                copies[node] = add_input(node, getattr(node.meta.get("val"), "shape", ()))
        for node in integers:
            if node.users and _size_key(node.meta["val"]) not in dimensions:
                add_input(node, [node.meta["val"], 0])
        for node in integers:
            source = dimensions.get(_size_key(node.meta["val"]))
            copies[node] = source and graph.call_function(torch.ops.aten.sym_size.int, source)
            if node in negative:
                copies[node] = graph.call_function(operator.neg, (copies[node],))
        for node, weight in weights.items():
            module.register_buffer(node.name, weight.detach())
            copies[node] = graph.get_attr(node.name)
        for node in module.graph.nodes:
            if node.op != "output" and node not in copies:
                is_left_out = _changes_an_input(node)
                copies[node] = copies[node.args[1]] if is_left_out else graph.node_copy(node, copies.__getitem__)
        graph.output([copies[node] for node in results])
        for node in graph.nodes:
            node.meta = {key: value for key, value in node.meta.items() if key == "stack_trace"}
        self._carried = set(integers)
        self.module = GraphModule(module, graph).eval()
        self.variants: list[LoadedModule] = []

    def inputs(self, values: dict[Node, Any]) -> list[Any]:
        return [torch.empty(abs(values[node]), 0) if node in self._carried else values[node] for node in self._inputs]


class _CompiledGraph:
    """Compiles all but the views and writes to inputs that the graph ends in, which must act on the caller's memory.

    The inputs at the positions `frozen` become external weights, which are folded and packed once for each load.
    """

    def __init__(self, module: GraphModule, options: dict[str, Any], frozen: Collection[int]) -> None:
        torch_internals.take_arguments_as_list(self)
        self._module = module
        self._options = dict(options)
        self._threads = self._options.pop("threads", None)
        self._placeholders = module.graph.find_nodes(op="placeholder")
        self._output = module.graph.output_node()
        outside: set[Node] = set()
        pending = [*self._output.all_input_nodes, *filter(_changes_an_input, module.graph.nodes)]
        while pending:
            outside.add(node := pending.pop())
            pending += node.all_input_nodes if _is_view_or_write(node) else []
        ordered = [node for node in module.graph.nodes if node in outside and node.op != "placeholder"]
        self._views = [node for node in ordered if _is_view_or_write(node)]
        self._computed = [node for node in ordered if not _is_view_or_write(node)]
        self._layouts = [_Layout.of(node.meta.get("val")) for node in self._computed]
        calls = [node for node in module.graph.nodes if node.op == "call_function" and node not in outside]
        self._has_effect = any(node.is_impure() for node in calls)
        used = [(node, node.meta.get("val")) for node in self._placeholders]
        self._integers = [node for node, example in used if node.users and isinstance(example, torch.SymInt)]
        weights = [used[position] for position in frozen if used[position][0].users]
        self._frozen = [node for node, example in weights if all(isinstance(size, int) for size in example.shape)]
        self._weights: list[torch.Tensor] = []  # Holding them keeps their addresses their own.
        self._versions: list[Any] = []
        self._cores: dict[tuple[Node, ...], _Core] = {}  # by the integers that are negative
        self._lock = threading.Lock()

    def __call__(self, arguments: list[Any]) -> Any:
        values = dict(zip(self._placeholders, arguments, strict=True))
        arguments.clear()
        if self._computed or self._has_effect:
            with self._lock:
                results = self._run(values)
            for node, layout, result in zip(self._computed, self._layouts, results, strict=True):
                values[node] = result if layout is None else layout.applied(result)
        for node in self._views:
            args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = node.target(*args, **kwargs)
        return list(torch.fx.node.map_arg(self._output.args[0], values.__getitem__))

    def _run(self, values: dict[Node, Any]) -> Any:
        weights = {node: values[node] for node in self._frozen}
        versions = [(x.data_ptr(), None if x.is_inference() else torch_internals.version(x)) for x in weights.values()]
        if versions != self._versions:
            for each in self._cores.values():
                each.variants = [self._load(variant.artifact, each, weights) for variant in each.variants]
            self._weights, self._versions = [weight.detach() for weight in weights.values()], versions
        negative = tuple(node for node in self._integers if values[node] < 0)
        if negative not in self._cores:
            self._cores[negative] = _Core(self._module, self._computed, weights, negative)
        core = self._cores[negative]
        inputs = core.inputs(values)
        for variant in core.variants:
            try:
                return _call(variant, inputs)
            except ArgumentError:  # torch.export assumed more about the sizes than Dynamo did
                continue
        with warnings.catch_warnings(action="ignore"), torch.no_grad(), torch.autocast("cpu", enabled=False):
            dynamic = tuple(axes or None for axes in core.dynamic) if any(core.dynamic) else None
            # Dynamo has seen all that the model does, and guards it.
            exported = export(
                core.module, args=tuple(inputs), dynamic_shapes=dynamic, external_weights=bool(weights), verify=False
            )
        core.variants.append(self._load(exported.compile(**self._options), core, weights))
        return _call(core.variants[-1], inputs)

    def _load(self, artifact: Any, core: _Core, weights: dict[Node, torch.Tensor]) -> LoadedModule:
        named = core.module.state_dict() | {node.name: weight.detach() for node, weight in weights.items()}
        return load(artifact, threads=self._threads, weights=named if artifact.metadata.external else None)


def _call(module: LoadedModule, inputs: list[Any]) -> Any:
    if any(entry.role == "generator" for entry in module.artifact.metadata.signature.state):
        module.manual_seed(int(torch.randint(2**62, ())))  # so that torch.manual_seed repeats a run
    return module(*inputs)
