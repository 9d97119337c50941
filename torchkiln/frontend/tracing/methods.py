"""Traces an ExportedProgram as one method: its graph, what it takes and returns, and the held tensors it uses."""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx.experimental.symbolic_shapes import ShapeEnv, optimization_hint

from torchkiln.common.signature import LayoutGuard, Size, Tree
from torchkiln.common.timing import timed
from torchkiln.errors import USE_OPTIMIZE, ExportError
from torchkiln.frontend import torch_internals
from torchkiln.frontend.torch_internals import FakeTensorMode, is_traceable_wrapper_subclass, pytree, storage_id
from torchkiln.frontend.tracing import markers, strides, structure
from torchkiln.frontend.tracing.control_flow import as_tensor
from torchkiln.frontend.tracing.graph import SYMBOLIC, Graph, TensorValue
from torchkiln.frontend.tracing.locations import users_location
from torchkiln.frontend.tracing.registry import our_composites
from torchkiln.frontend.tracing.replay import replay
from torchkiln.frontend.tracing.tracer import Tracer, current_recorder

aten = torch.ops.aten

_GRADIENTS = (OutputKind.GRADIENT_TO_PARAMETER, OutputKind.GRADIENT_TO_USER_INPUT)


@dataclass(eq=False)
class HeldTensor:
    """A tensor that the model or its optimizer holds. It becomes state if any method changes it, or else a constant."""

    names: list[str]
    tensor: torch.Tensor
    role: str
    is_state: bool = False
    is_changed: bool = False
    is_blank: bool = False  # Only its type counts.
    is_attribute: bool = False  # The model assigns it, outside of buffers.


def _require_dense(name: str, tensor: torch.Tensor) -> None:
    if tensor.layout != torch.strided or tensor.device.type != "cpu" or tensor.is_nested:
        advice = f"\n{USE_OPTIMIZE}" if tensor.is_cpu else ""
        raise ExportError(
            f"{name} is a {tensor.layout} tensor on {tensor.device}; only dense CPU tensors compile{advice}"
        )


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    last = strides.last_address(tensor.shape, tensor.stride(), 0)
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize


class HeldTensors:
    """The held tensors of all methods. Tied tensors appear once."""

    def __init__(self) -> None:
        self._by_memory: dict[Any, HeldTensor] = {}

    def add(self, name: str, tensor: torch.Tensor, role: str, is_alias: bool = True) -> HeldTensor:
        """Without `is_alias`, a tensor that already has a name does not get this one too."""
        _require_dense(name, tensor)
        key = storage_id(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
        held = self._by_memory.setdefault(key, HeldTensor([], tensor, role))
        if name not in held.names and (is_alias or not held.names):
            held.names.append(name)
        return held

    def refuse_overlaps(self) -> None:
        """A change to one of two tensors that share memory would not reach the other."""
        ordered = sorted((held for held in self if held.tensor.numel()), key=lambda held: _span(held.tensor))
        for index, first in enumerate(ordered):
            end = _span(first.tensor)[1]
            for second in itertools.takewhile(lambda held: held.tensor.data_ptr() < end, ordered[index + 1 :]):  # noqa: B023
                if first.is_changed or second.is_changed:
                    raise ExportError(f"{first.names[0]} and {second.names[0]} overlap in memory, and one is changed")

    def __iter__(self) -> Iterator[HeldTensor]:
        return iter(self._by_memory.values())


@dataclass
class TracedMethod:
    """The graph takes the user's inputs and `held`. It returns the user's outputs and the new values of `changed`."""

    name: str
    program: ExportedProgram
    tracer: Tracer
    graph: Graph = field(default_factory=Graph)
    arguments: dict[str, Tree] = field(default_factory=dict)
    positional: int = 0
    input_names: list[str] = field(default_factory=list)
    exported_shapes: list[tuple[Size, ...]] = field(default_factory=list)  # of the inputs, before we trace
    layouts: tuple[LayoutGuard, ...] = ()
    result: Tree = field(default_factory=dict)
    output_names: list[str] = field(default_factory=list)
    result_positions: list[int] = field(default_factory=list)  # of the first outputs, among the model's flat results
    ordered_keywords: tuple[str, ...] = ()
    container_changes: tuple[dict[str, Any], ...] = ()
    held: list[HeldTensor] = field(default_factory=list)
    changed: list[int] = field(default_factory=list)  # positions among the graph's inputs


# Is given a function that runs the model, and the traced stand-in of each held tensor. Returns the method's result.
Wrapper = Callable[[Callable[[], list[Any]], dict[HeldTensor, torch.Tensor]], Any]


@timed("trace")
@our_composites()
def trace_method(
    name: str,
    program: ExportedProgram,
    held_tensors: HeldTensors,
    supported: frozenset[str],
    training: Wrapper | None = None,
) -> TracedMethod:
    fake_mode = torch_internals.fake_mode_of(program) or FakeTensorMode(shape_env=ShapeEnv())
    method = TracedMethod(name, program, Tracer(fake_mode, supported))
    examples = [node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")]
    specs = program.graph_signature.input_specs
    users = traced_inputs(program)
    _describe_arguments(method, users)
    sources = [None if spec.kind == InputKind.USER_INPUT else _hold(program, spec, held_tensors) for spec in specs]
    method.held = list(held_tensors)
    has_autograd = training is not None or markers.differentiates(program.graph_module)

    def run(*tensors: torch.Tensor) -> list[torch.Tensor]:
        given = iter(tensors)
        held = dict(zip(method.held, tensors[len(method.input_names) :], strict=True))

        for index, tensor in enumerate(tensors):
            method.tracer.layouts.add_input(tensor, index if index < len(method.input_names) else None)

        new_values: list[Any] = []  # what the model puts into containers among its arguments

        def forward() -> list[Any]:
            pairs = zip(sources, examples, strict=True)
            inputs = [source(held) if source else _argument(like, given) for source, like in pairs]
            if has_autograd and training is None:  # The model takes gradients of its own.
                for tensor, example in zip(inputs, examples, strict=True):
                    if getattr(example, "requires_grad", False):
                        tensor.requires_grad_()
            with markers.requires_grad_kept(inputs):
                results = users_results(
                    program, inputs, replay(program.graph_module, *inputs), method.tracer.layouts.read
                )
            count = _result_nesting(program).num_leaves
            new_values[:] = results[count:]
            return results[:count]

        with markers.assignments_last():
            if training is None:
                return _describe_outputs(method, forward(), _result_nesting(program), new_values)
            results, nesting = pytree.tree_flatten(training(forward, held))
            return _describe_outputs(method, results, nesting, new_values)

    inputs = [x if isinstance(x, torch.Tensor) else TensorValue(_scalar_dtype(x), ()) for x in users if varies(x)]
    inputs += [held.tensor for held in method.held]
    with torch.inference_mode(False), torch.autocast("cpu", enabled=False):
        method.graph, changes = method.tracer.trace(run, inputs, users_location(), autograd=has_autograd)
    method.layouts = _layout_guards(method, users)
    for position, value in changes.items():
        _record_change(method, position, value)
    return method


def traced_inputs(program: ExportedProgram) -> list[Any]:
    """The fake tensor, symbolic number or constant that stands for each leaf of the arguments."""
    specs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
    return [node.meta.get("val") for node, spec in specs if spec.kind == InputKind.USER_INPUT]


def _layout_guards(method: TracedMethod, examples: list[Any]) -> tuple[LayoutGuard, ...]:
    found, symbols = method.tracer.layouts, method.tracer.symbols
    read = method.program.graph_module.meta.get(structure.LAYOUT_READS, {})
    in_shapes = symbols.mentioned_in(method.graph.inputs)
    guards = []
    for index, position in enumerate(i for i, example in enumerate(examples) if varies(example)):
        if cause := read.get(position) or found.causes.get(index):
            example = examples[position]
            steps = (x if symbols.mentioned_in(x) <= in_shapes else optimization_hint(x) for x in example.stride())
            offset = optimization_hint(example.storage_offset()) if position in read or index in found.offsets else None
            guards.append(LayoutGuard(index, tuple(map(symbols.size, steps)), offset, cause))
    return tuple(guards)


def varies(example: Any) -> bool:
    """Whether an argument or a result is a tensor of the compiled method, and not a constant."""
    return isinstance(example, (torch.Tensor, *SYMBOLIC))


def _scalar_dtype(scalar: Any) -> torch.dtype:
    return {torch.SymInt: torch.int64, torch.SymFloat: torch.float64, torch.SymBool: torch.bool}[type(scalar)]


def _argument(example: Any, tensors: Iterator[torch.Tensor]) -> Any:
    if isinstance(example, SYMBOLIC):
        current_recorder().emit(aten._local_scalar_dense.default, [next(tensors)], [example])
    return next(tensors) if isinstance(example, torch.Tensor) else example


def _hold(
    program: ExportedProgram, spec: Any, held_tensors: HeldTensors
) -> Callable[[dict[HeldTensor, torch.Tensor]], Any]:
    """Returns a function that finds this input of the program among the stand-ins of held tensors."""
    if spec.kind == InputKind.TOKEN:
        return lambda _: None
    is_persistent = spec.target in program.state_dict
    role = "parameter" if spec.kind == InputKind.PARAMETER else "buffer" if is_persistent else "transient"

    def hold(name: str, tensor: Any) -> Callable[[dict[HeldTensor, torch.Tensor]], Any]:
        if not isinstance(tensor, torch.Tensor):
            raise ExportError(f"{name} is a {type(tensor).__name__}, which cannot be compiled")
        if not is_traceable_wrapper_subclass(tensor):
            held = held_tensors.add(name, tensor, role, is_alias=spec.kind != InputKind.CONSTANT_TENSOR)
            held.is_attribute |= spec.kind == InputKind.BUFFER and spec.target.startswith(f"{structure.ATTRIBUTES}.")
            return lambda stand_ins: stand_ins[held]
        attributes, context = tensor.__tensor_flatten__()
        parts = {attribute: hold(f"{name}.{attribute}", getattr(tensor, attribute)) for attribute in attributes}
        return lambda stand_ins: type(tensor).__tensor_unflatten__(
            {attribute: part(stand_ins) for attribute, part in parts.items()}, context, tensor.size(), tensor.stride()
        )

    tensors = program.state_dict if is_persistent else program.constants
    return hold(structure.users_name(spec.target), tensors[spec.target])


def _result_nesting(program: ExportedProgram) -> pytree.TreeSpec:
    """A joint forward and backward program returns its result, and its gradients by name."""
    nesting = structure.own_result(program.call_spec.out_spec)
    names = [spec.target for spec in program.graph_signature.output_specs if spec.kind in _GRADIENTS]
    return (
        pytree.tree_structure((nesting.unflatten([0] * nesting.num_leaves), dict.fromkeys(names, 0)))
        if names
        else nesting
    )


def users_results(
    program: ExportedProgram, inputs: list[Any], returned: Any, on_read: Callable[[list[Any]], Any] = lambda _: None
) -> list[Any]:
    """Among what the program's graph has `returned`. A functional one also returns changes, which are made here."""
    signature = program.graph_signature
    targets = {spec.target or spec.arg.name: value for spec, value in zip(signature.input_specs, inputs, strict=True)}
    results = list(zip(signature.output_specs, returned, strict=True))
    changes = [(spec.target, value.clone()) for spec, value in results if spec.kind.name.endswith("MUTATION")]
    outputs = [value for spec, value in results if spec.kind in (OutputKind.USER_OUTPUT, OutputKind.LOSS_OUTPUT)]
    outputs += [value for spec, value in results if spec.kind in _GRADIENTS]
    on_read(outputs)
    if changes:
        outputs = [value.clone() if isinstance(value, torch.Tensor) else value for value in outputs]
    with torch.no_grad():
        for target, value in changes:
            targets[target].copy_(value)
    return outputs


def _describe_arguments(method: TracedMethod, examples: list[Any]) -> None:
    remaining = iter(examples)

    def leaf(name: str) -> Tree:
        example = next(remaining)
        if not varies(example):
            return structure.constant(example)
        if isinstance(example, torch.Tensor):
            _require_dense(name, example)
        method.input_names.append(name)
        method.exported_shapes.append(tuple(map(method.tracer.symbols.size, getattr(example, "shape", ()))))
        kind = "tensor" if isinstance(example, torch.Tensor) else "scalar"
        return {"kind": kind, "index": len(method.input_names) - 1}

    by_position, by_keyword = method.program.call_spec.in_spec.children()
    method.positional = by_position.num_children
    known = method.program.module_call_graph[0].signature.forward_arg_names or []
    names = [known[index] if index < len(known) else f"arg{index}" for index in range(method.positional)]
    for name, spec in zip(
        [*names, *by_keyword.context], [*by_position.children(), *by_keyword.children()], strict=True
    ):
        method.arguments[name] = structure.describe(spec, name, leaf)
    ordered = method.program.graph_module.meta.get(structure.ORDERED, {})
    method.ordered_keywords = tuple(ordered.get("keywords", ()))
    pending = list(method.arguments.values()) if ordered.get("dicts") else []
    for tree in pending:
        pending += tree.get("items", ())
        if tree["kind"] == "dict":
            tree["ordered"] = True
    # An example that was given by keyword may later come by position, where the model allows that.
    order = method.program.graph_module.meta.get(structure.POSITIONAL, [])
    leading = list(itertools.takewhile(method.arguments.__contains__, order))
    if leading[: method.positional] == names:
        method.positional = len(leading)
        method.arguments = {name: method.arguments[name] for name in leading} | method.arguments


def _describe_outputs(
    method: TracedMethod, results: list[Any], spec: pytree.TreeSpec, new_values: list[Any]
) -> list[torch.Tensor]:
    """The method's outputs: the model's results, and then the new values in containers that are not among those."""
    remaining, outputs = iter([*results, *new_values]), list[Any]()

    def leaf(name: str, is_output: Callable[[Any], bool] = _is_returned, known: Sequence[Any] = ()) -> Tree:
        result = next(remaining)
        if not is_output(result):
            return structure.constant(result)
        if (index := next((index for index, each in enumerate(known) if each is result), None)) is None:
            index = len(outputs)
            outputs.append(result)
            method.output_names.append(name)
        return {"kind": "tensor" if isinstance(result, torch.Tensor) else "scalar", "index": index}

    method.result = structure.describe(spec, "result", leaf)
    method.result_positions = [position for position, result in enumerate(results) if _is_returned(result)]
    if (whole := method.program.call_spec.out_spec).type is structure.WithChanges:
        specs, names = iter(whole.children()[1].children()), list(method.arguments)
        method.container_changes = tuple(json.loads(whole.context))
        for change in method.container_changes:
            for path in (each["path"] for each in (change, *change["items"]) if each):
                path[0] = names[path[0]] if isinstance(path[0], int) else path[0]
            labels = (
                "".join([change["path"][0], *(f"[{k!r}]" for k in (*change["path"][1:], key))])
                for key in change["keys"]
            )
            change["items"] = [
                item or structure.describe(next(specs), label, lambda name: leaf(name, varies, outputs))
                for item, label in zip(change["items"], labels, strict=True)
            ]
    return list(map(as_tensor, outputs))


def _is_returned(result: Any) -> bool:
    """A fixed number is a result too, so that callers outside our runtime find every result in its place."""
    return varies(result) or type(result) in (bool, float) or (type(result) is int and abs(result) < 1 << 63)


def _record_change(method: TracedMethod, position: int, value: TensorValue) -> None:
    count = len(method.input_names)
    name = method.input_names[position] if position < count else method.held[position - count].names[0]
    before, after = (method.tracer.symbols.shape(each) for each in (method.graph.inputs[position], value))
    if before != after:
        raise ExportError(f"the model changes the shape of {name} in place, from {before} to {after}")
    if method.graph.inputs[position].dtype != value.dtype:
        raise ExportError(f"the model changes the dtype of {name} in place, to {value.dtype}")
    if position >= count:
        held = method.held[position - count]
        held.is_state = held.is_changed = True
    method.changed.append(position)
    method.graph.outputs.append(value)
