"""The backend for `torch.compile(model, backend="torchkiln")`.

AOTAutograd hands over a forward and a backward graph of ATen ops. Each is exported and compiled at its first call,
when real tensors are at hand.
"""

from __future__ import annotations

import operator
import threading
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from torchkiln.api.exporting import export
from torchkiln.errors import ArgumentError
from torchkiln.frontend import torch_internals
from torchkiln.runtime_bridge.module import LoadedModule, load


def backend(
    module: GraphModule, example_inputs: Sequence[Any], options: dict[str, Any] | None = None, mode: Any = None
) -> Any:
    """`options` may hold `threads`, and `precision` or other keywords of `ExportOutput.compile`."""
    return torch_internals.aot_autograd(lambda graph, _: _CompiledGraph(graph, options or {}))(module, example_inputs)


def _is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return _is_view(node.all_input_nodes[0])
    return node.op == "call_function" and getattr(node.target, "is_view", False)


def _size_key(size: Any) -> str:
    return str(size.node.expr) if isinstance(size, torch.SymInt) else ""


def _dimension_order(example: Any) -> list[int] | None:
    """Dimensions from the slowest to the fastest, if that is not their usual order."""
    if not isinstance(example, torch.Tensor):
        return None
    strides = [stride if isinstance(stride, int) else stride.node.hint for stride in example.stride()]
    if None in strides:
        return None
    order = sorted(range(example.dim()), key=lambda dimension: -strides[dimension])
    return None if order == sorted(order) else order


class _CompiledGraph:
    """Compiles all but the views that the graph ends in. They compute nothing, and autograd needs them to alias."""

    def __init__(self, module: GraphModule, options: dict[str, Any]) -> None:
        torch_internals.take_arguments_as_list(self)
        self._options = dict(options)
        self._threads = self._options.pop("threads", None)
        self._placeholders = module.graph.find_nodes(op="placeholder")
        self._output = module.graph.output_node()
        outside: set[Node] = set()
        pending = list(self._output.all_input_nodes)
        while pending:
            outside.add(node := pending.pop())
            pending += node.all_input_nodes if _is_view(node) else []
        ordered = [node for node in module.graph.nodes if node in outside and node.op != "placeholder"]
        self._views = [node for node in ordered if _is_view(node)]
        self._computed = [node for node in ordered if not _is_view(node)]
        self._orders = [_dimension_order(node.meta.get("val")) for node in self._computed]
        self._build_core(module)
        self._variants: list[LoadedModule] = []
        self._lock = threading.Lock()

    def _build_core(self, module: GraphModule) -> None:
        """A graph over tensors alone: a size is read from an input that has it, or else from an empty carrier."""
        graph, copies = Graph(), {}
        dimensions: dict[str, tuple[Node, int]] = {}
        self._inputs: list[Node] = []
        self._dynamic: list[dict[int, Any]] = []

        def add_input(node: Node, sizes: Sequence[Any]) -> Node:
            placeholder = graph.placeholder(node.name)
            self._inputs.append(node)
            self._dynamic.append({axis: torch.export.Dim.AUTO for axis, size in enumerate(sizes) if _size_key(size)})
            dimensions.update((_size_key(size), (placeholder, axis)) for axis, size in enumerate(sizes))
            return placeholder

        sizes = [node for node in self._placeholders if isinstance(node.meta.get("val"), torch.SymInt)]
        for node in self._placeholders:
            if node not in sizes:
                copies[node] = add_input(node, getattr(node.meta.get("val"), "shape", ()))
        for node in sizes:
            if _size_key(node.meta["val"]) not in dimensions:
                add_input(node, [node.meta["val"], 0])
        for node in sizes:
            copies[node] = graph.call_function(torch.ops.aten.sym_size.int, dimensions[_size_key(node.meta["val"])])
        graph.graph_copy(module.graph, copies)
        graph.output([copies[node] for node in self._computed])
        for node in graph.nodes:
            node.meta = {key: value for key, value in node.meta.items() if key == "stack_trace"}
        self._carried = set(sizes)
        self._core = GraphModule(module, graph).eval()

    def __call__(self, arguments: list[Any]) -> Any:
        values = dict(zip(self._placeholders, arguments, strict=True))
        arguments.clear()
        if self._computed:
            inputs = [torch.empty(values[n], 0) if n in self._carried else values[n] for n in self._inputs]
            for node, order, result in zip(self._computed, self._orders, self._run(inputs), strict=True):
                if order is not None:
                    result = torch.empty_permuted(result.shape, order, dtype=result.dtype).copy_(result)
                values[node] = result
        for node in self._views:
            args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = node.target(*args, **kwargs)
        return list(torch.fx.node.map_arg(self._output.args[0], values.__getitem__))

    def _run(self, inputs: list[Any]) -> Any:
        with self._lock:
            for variant in self._variants:
                try:
                    return _call(variant, inputs)
                except ArgumentError:  # torch.export assumed more about the sizes than Dynamo did
                    continue
            with warnings.catch_warnings(action="ignore"), torch.no_grad():
                dynamic = tuple(axes or None for axes in self._dynamic) if any(self._dynamic) else None
                exported = export(self._core, args=tuple(inputs), dynamic_shapes=dynamic)
            self._variants.append(load(exported.compile(**self._options), threads=self._threads))
            return _call(self._variants[-1], inputs)


def _call(module: LoadedModule, inputs: list[Any]) -> Any:
    if any(entry.role == "generator" for entry in module.artifact.metadata.signature.state):
        module.manual_seed(int(torch.randint(2**62, ())))  # so that torch.manual_seed repeats a run
    return module(*inputs)
