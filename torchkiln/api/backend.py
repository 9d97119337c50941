"""Compiles the graphs that TorchDynamo traces, for `torch.compile(model, backend="torchkiln")` and for `optimize`.

A graph that only reads its inputs is compiled as it is. Any other goes through AOTAutograd first, which adds the
backward graph, takes tensor subclasses apart, and moves the writes to inputs to the end.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from torchkiln.api.jit.graphs import CompiledGraph, shared_storages, split_ending, storages
from torchkiln.api.jit.settings import Settings
from torchkiln.frontend import dynamo_internals, torch_internals
from torchkiln.frontend.decompositions.elementary import fill_diagonal
from torchkiln.frontend.dynamo_internals import example
from torchkiln.frontend.torch_internals import FakeTensor, HigherOrderOperator, pytree
from torchkiln.frontend.tracing.mutation import addresses_storage
from torchkiln.runtime_bridge.module import check_threads

# Their meaning lies in memory or in autograd, which only AOTAutograd follows.
_NOT_PLAIN = ("as_strided", "set_", "_get_data_attr", "requires_grad", "resize", "_enter_inference_mode", "grad")


def backend(
    module: GraphModule, example_inputs: Sequence[Any], options: dict[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """`options` may hold `threads`, `freeze`, and `precision` or other keywords of `ExportOutput.compile`."""
    options = dict(options or {})
    threads, freeze = options.pop("threads", None), options.pop("freeze", False)
    check_threads(threads)
    return compile_graph(module, example_inputs, Settings(options, threads, freeze))


def compile_graph(module: GraphModule, example_inputs: Sequence[Any], settings: Settings) -> Callable[..., Any]:
    """The work is left to the first call, when real tensors are at hand."""
    if _only_reads(module):
        placeholders = module.graph.find_nodes(op="placeholder")
        weights = [at for at, node in enumerate(placeholders) if dynamo_internals.is_weight(node)]
        return CompiledGraph(module, settings, weights, is_functional=False).__call__
    graphs: list[GraphModule] = []

    def compiled(graph: GraphModule, weights: Sequence[int] = ()) -> CompiledGraph:
        graphs.append(graph)
        return CompiledGraph(graph, settings, weights, is_functional=True)

    _restate_diagonals(module)
    whole = dynamo_internals.aot_autograd(compiled, compiled, _save_draws)(module, example_inputs)
    if any(addresses_storage(node) for graph in graphs for node in graph.graph.nodes):
        dynamo_internals.guard_storage_offsets(module)
    return whole


def _only_reads(module: GraphModule) -> bool:
    """Whether it computes plain tensors that need no gradient, and changes no memory that the caller can see."""
    graph = module.graph
    placeholders = graph.find_nodes(op="placeholder")
    seen_outside = shared_storages(graph).union(*map(storages, placeholders))
    for node in graph.nodes:
        if node.op in ("get_attr", "call_module"):  # AOTAutograd makes inputs of the tensors that the graph holds.
            return False
        name = str(getattr(node.target, "__name__", node.target))
        if node.op.startswith("call") and (isinstance(node.target, HigherOrderOperator) or name.startswith(_NOT_PLAIN)):
            return False
        if name.startswith("_foreach") and name.endswith("_"):  # They count no version on tensors without data.
            return False
        for tensor in filter(torch.is_tensor, pytree.tree_leaves(example(node))):
            if type(tensor) is not FakeTensor or tensor.layout is not torch.strided:
                return False
            if torch_internals.version(tensor) and torch_internals.storage_id(tensor) in seen_outside:
                return False
    computed, views = split_ending(graph, is_functional=False)
    if not all(isinstance(example(node), FakeTensor | torch.SymInt) for node in computed):
        return False
    is_differentiable = torch.is_grad_enabled() or graph.find_nodes(
        op="call_function", target=dynamo_internals.set_grad_enabled
    )
    ends = [*computed, *views] if is_differentiable else computed
    return not any(getattr(example(node), "requires_grad", False) for node in ends)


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
