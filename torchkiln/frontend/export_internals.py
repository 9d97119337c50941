"""The private parts of torch.export with which we capture plain graphs and copy layers. Tested with torch 2.14."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import enable_pre_dispatch, enable_python_dispatcher
from torch._dynamo.source import LocalSource
from torch._export.non_strict_utils import _NonStrictTorchFunctionHandler
from torch._subclasses.schema_check_mode import SchemaCheckMode
from torch.export import ExportedProgram, ExportGraphSignature, ModuleCallEntry, ModuleCallSignature
from torch.export._trace import _ignore_backend_decomps
from torch.export.graph_signature import InputKind, InputSpec, OutputKind, OutputSpec, TensorArgument
from torch.fx import Graph, Node, Proxy
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext

from torchkiln.frontend.torch_internals import (
    FakeTensorMode,
    TorchDispatchMode,
    as_if_exporting,
    fake_view,
    geometry_of,
    module_without_code,
    pytree,
)


class AboveAutograd(SchemaCheckMode):
    """Sees each op before autograd takes it apart. PyTorch allows three classes there, and this one does the least."""

    def __init__(self) -> None:
        TorchDispatchMode.__init__(self, torch._C.DispatchKey.PreDispatch)


def new_fake_mode() -> FakeTensorMode:
    return FakeTensorMode(shape_env=ShapeEnv(tracked_fakes=[]), allow_non_fake_inputs=True, export=True)


def fake_input(mode: FakeTensorMode, name: str, example: Tensor, free_axes: Collection[int], source: Any) -> Tensor:
    """With Dynamo's own source, its symbols get Dynamo's names, and SymPy remembers all that it has done with them."""
    sizes = [DimDynamic.DYNAMIC if axis in free_axes else DimDynamic.STATIC for axis in range(example.dim())]
    context: Any = StatelessSymbolicContext(dynamic_sizes=sizes)
    return mode.from_tensor(example, source=source or LocalSource(name), symbolic_context=context)


@contextlib.contextmanager
def as_in_an_export(mode: FakeTensorMode) -> Iterator[None]:
    with _ignore_backend_decomps(), as_if_exporting(), mode, enable_python_dispatcher(), enable_pre_dispatch():
        yield


def with_symbolic_sizes(function: Any, args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
    """A call that does the same. Indexing and `torch.tensor` would fix the sizes among their arguments."""
    is_index = function is operator.getitem and isinstance(args[0], Tensor)
    if not is_index and function is not torch.tensor:
        return function, args, kwargs
    return _NonStrictTorchFunctionHandler()._override(Tensor.__getitem__ if is_index else function, args, kwargs)


class BareProgram(ExportedProgram):
    """Its graph takes the `weights` and then its arguments. It is neither verified nor turned into Python code."""

    def __init__(self, graph: Graph, weights: dict[str, Tensor]) -> None:
        names = [node.name for node in graph.find_nodes(op="placeholder")][len(weights) :]
        results = [node.name for node in graph.output_node().args[0]]
        inputs = [InputSpec(InputKind.BUFFER, TensorArgument(name), name, persistent=True) for name in weights]
        inputs += [InputSpec(InputKind.USER_INPUT, TensorArgument(name), None) for name in names]
        outputs = [OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(name), None) for name in results]
        nestings = pytree.tree_structure((tuple(names), {})), pytree.tree_structure(results)
        self._graph_module = module_without_code({}, graph)
        self._graph_signature = ExportGraphSignature(inputs, outputs)
        self._module_call_graph = [ModuleCallEntry("", ModuleCallSignature([], [], *nestings, names))]
        self.__dict__.update(_state_dict=weights, _constants={}, _range_constraints={}, _guards_code=[])


# Within a trace of torch.export's


def outermost_tracer() -> Any:
    """None within the body of a branch or a loop, which has a graph of its own."""
    tracer = getattr(proxy_tensor.get_proxy_mode(), "tracer", None)
    return tracer if isinstance(tracer, proxy_tensor._ModuleStackTracer) and tracer.module_stack else None


def module_stack(tracer: Any) -> dict[str, tuple[str, str]]:
    """As a node's metadata has it: the path and the class of each module that is running."""
    return {key: (path, f"{cls.__module__}.{cls.__qualname__}") for key, (path, cls) in tracer.module_stack.items()}


def node_of(tracer: Any, tensor: Tensor) -> Any:
    """None if the trace has not seen it."""
    slot = proxy_tensor.get_proxy_slot(tensor, tracer, None)
    return slot and slot.proxy.node


def standing_for(tracer: Any, node: Node, requires_grad: bool) -> Tensor:
    """A tensor for the traced code to go on with, whose value the node gives."""
    example = node.meta["val"]
    tensor = fake_view(example, geometry_of(example))
    if requires_grad:
        with torch.enable_grad():
            tensor = _Computed.apply(torch.empty((), requires_grad=True), [tensor])
    proxy_tensor.track_tensor(tensor, Proxy(node, tracer), constant=None, tracer=tracer)
    return tensor


class _Computed(torch.autograd.Function):
    """Makes a tensor need a gradient without making it a leaf, which nothing could change in place."""

    @staticmethod
    def forward(ctx: Any, source: Tensor, hidden: list[Tensor]) -> Tensor:
        return hidden[0]
