"""Captures a graph of Dynamo's that is only ops on tensors, in less than half of torch.export's time.

The result has the ops that torch.export would record. Sizes stand in it as they are, with no nodes to compute them.
"""

from __future__ import annotations

import operator
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node

from torchkiln.common.timing import timed
from torchkiln.frontend import export_internals, torch_internals, torch_patches
from torchkiln.frontend.capture.examples import distinct
from torchkiln.frontend.isolation import isolated
from torchkiln.frontend.torch_internals import FakeTensor, FakeTensorMode, OpOverload
from torchkiln.frontend.tracing.graph import fingerprint, map_leaves
from torchkiln.frontend.tracing.registry import our_composites

aten = torch.ops.aten

_NOT_PLAIN = {torch.Tag.data_dependent_output, torch.Tag.inplace_view}


class NotPlain(Exception):
    """The graph needs torch.export."""


def _geometry(tensor: Tensor) -> Any:
    return fingerprint((tensor.dtype, *torch_internals.geometry_of(tensor)), id)


class _Recorder(export_internals.AboveAutograd):
    def __init__(self, fake_mode: FakeTensorMode) -> None:
        super().__init__()
        self.graph, self.stack_trace, self._shape_env = Graph(), "", fake_mode.shape_env
        self._nodes: dict[int, Node] = {}  # by the id of each tensor
        self._latest_on: dict[int, Node] = {}  # by storage
        self._alive: list[Tensor] = []

    def bind(self, node: Node, value: Any) -> Node:
        node.meta.update(val=value, stack_trace=self.stack_trace)
        if isinstance(value, tuple | list):
            for at, item in enumerate(value):
                self.bind(self.graph.call_function(operator.getitem, (node, at)), item)
        elif isinstance(value, Tensor):
            if type(value) is not FakeTensor or value.layout is not torch.strided:
                raise NotPlain(f"{node.target} gives a {type(value).__name__}")
            self._nodes[id(value)] = self._latest_on[torch_internals.storage_id(value)] = node
            self._alive.append(value)
        return node

    def node_of(self, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        if (node := self._nodes.get(id(leaf))) is None:  # Functions such as `arange` return a twin of the op's result.
            node = self._latest_on.pop(torch_internals.storage_id(leaf), None)
            if node is None or _geometry(node.meta["val"]) != _geometry(leaf):
                raise NotPlain("a tensor comes from outside")
            self._nodes[id(leaf)] = node
            self._alive.append(leaf)
        return node

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_modal = torch.is_grad_enabled() or torch.is_autocast_enabled("cpu") or torch_internals.is_transforming()
        if func is aten.detach_.default:  # `torch.tensor` ends in this, and nothing here has a gradient.
            return args[0]
        if is_modal or not isinstance(func, OpOverload) or _NOT_PLAIN.intersection(func.tags):
            raise NotPlain(func)
        if func is aten.lift_fresh.default and not isinstance(args[0], FakeTensor):  # from `torch.tensor`
            func, operands = aten.lift_fresh_copy.default, (args, kwargs)
        else:
            operands = map_leaves(self.node_of, (args, kwargs))
        result = func(*args, **kwargs)
        if self._shape_env.pending_fresh_unbacked_symbols:
            raise NotPlain(f"the sizes of {func} depend on data")
        if func.namespace != "prim":  # Those only ask for a device or a layout.
            self.bind(self.graph.call_function(func, *operands), result)
        return result


class _Run(torch.fx.Interpreter):
    def __init__(self, module: GraphModule, weights: Mapping[str, Tensor], recorder: _Recorder) -> None:
        super().__init__(module, garbage_collect_values=False)
        self._weights, self._recorder = weights, recorder

    def run(self, *inputs: Tensor) -> Any:  # type: ignore[override]
        self.args_iter = iter(inputs)
        for node in self.graph.nodes:
            self._recorder.stack_trace = node.meta.get("stack_trace", "")
            self.env[node] = result = getattr(self, node.op)(node.target, *self.fetch_args_kwargs_from_env(node))
        return result

    def get_attr(self, target: Any, *_: Any) -> Tensor:  # type: ignore[override]
        return self._weights[target]

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        function, args, kwargs = export_internals.with_symbolic_sizes(target, args, kwargs)
        return function(*args, **kwargs)


@timed("capture")
@isolated()
def capture_plain(
    module: GraphModule, examples: Sequence[Tensor], free_axes: Sequence[Collection[int]], sources: Sequence[Any]
) -> ExportedProgram:
    """`sources` say where Dynamo has found each example, if it has."""
    weights = module.state_dict(keep_vars=True)
    if any(node.op in ("get_attr", "call_module") and node.target not in weights for node in module.graph.nodes):
        raise NotPlain("it holds more than weights")
    recorder = _Recorder(fake_mode := export_internals.new_fake_mode())
    fakes = {
        name: torch_internals.fake_tensor(fake_mode, each.shape, each.stride(), each.dtype)
        for name, each in weights.items()
    }
    with our_composites(), torch_patches.quiet_failures():
        inputs = {
            f"input{at}": export_internals.fake_input(fake_mode, f"input{at}", *each)
            for at, each in enumerate(zip(distinct(list(examples), False, False), free_axes, sources, strict=True))
        }
        for name, fake in (fakes | inputs).items():
            recorder.bind(recorder.graph.placeholder(name), fake)
        with export_internals.as_in_an_export(fake_mode), recorder:
            results = _Run(module, fakes, recorder).run(*inputs.values())
    if not all(isinstance(each, Tensor) for each in results):
        raise NotPlain("it returns a number")
    recorder.graph.output(tuple(map(recorder.node_of, results)))
    return export_internals.BareProgram(recorder.graph, weights)
