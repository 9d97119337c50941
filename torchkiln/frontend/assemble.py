"""Joins traced methods into one module: decides what is state, runs the passes and imports the graphs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import sympy
import torch
from iree.compiler import ir
from torch.export import ExportedProgram
from torch.fx.experimental.sym_node import SymNode

from torchkiln.common.arrays import dtype_name
from torchkiln.common.signature import Method, Signature, StateEntry, TensorSpec, state_key
from torchkiln.common.timing import timed
from torchkiln.frontend.importer import Importer
from torchkiln.frontend.passes import guards
from torchkiln.frontend.passes.constants import Constants
from torchkiln.frontend.passes.decompose import Decomposer
from torchkiln.frontend.passes.held import refuse_branches_on_state
from torchkiln.frontend.passes.simplify import binds_an_input, simplify
from torchkiln.frontend.passes.small_sizes import restrict_small_sizes
from torchkiln.frontend.proof.reference import Reference, reference_for
from torchkiln.frontend.tracing import generator
from torchkiln.frontend.tracing.graph import OpCall, TensorValue
from torchkiln.frontend.tracing.locations import warn
from torchkiln.frontend.tracing.methods import HeldTensor, HeldTensors, TracedMethod


@dataclass(frozen=True)
class Imported:
    module: ir.Module
    tensors: dict[str, np.ndarray]
    signature: Signature
    programs: dict[str, ExportedProgram]  # by method
    check_unchanged: Callable[[], None]  # raises if weights that are shared with the model have changed since
    references: Sequence[Reference] = ()  # what a compiled artifact is held against


def assemble(
    methods: Sequence[TracedMethod], held_tensors: HeldTensors, module_name: str, verify: bool = False
) -> Imported:
    optimize(methods, held_tensors)
    references = [reference for method in methods if verify for reference in reference_for(method)]
    return import_methods(methods, held_tensors, module_name, references)


def optimize(methods: Sequence[TracedMethod], held_tensors: HeldTensors) -> None:
    held_tensors.refuse_overlaps()
    generators = (held.tensor for held in held_tensors if held.role == "generator")
    generator_state = next(generators, generator.initial_state())
    for method in methods:
        refuse_branches_on_state(method)
        _optimize(method, held_tensors, generator_state)


@timed("import")
def import_methods(
    methods: Sequence[TracedMethod], held_tensors: HeldTensors, module_name: str, references: Sequence[Reference]
) -> Imported:
    constants = Constants()
    for held in held_tensors:
        if not held.is_blank:
            constants.belongs_to_model(held.names[0], held.tensor)
    state = [held for held in held_tensors if held.is_state]
    slots = {held: slot for slot, held in enumerate(state)}
    for held, slot in slots.items():
        constants.store(state_key(slot), held.tensor)
    importer = Importer(module_name, constants)
    described = tuple(_import(method, importer, slots) for method in methods)
    importer.module.operation.verify()
    signature = Signature(described, tuple(map(_state_entry, state)))
    programs = {method.name: method.program for method in methods}
    return Imported(importer.module, constants.tensors, signature, programs, constants.check_unchanged, references)


def _optimize(method: TracedMethod, held_tensors: HeldTensors, generator_state: torch.Tensor) -> None:
    graph, symbols = method.graph, method.tracer.symbols
    for held, value in zip(method.held, graph.inputs[len(method.input_names) :], strict=True):
        if not held.is_state:
            value.data = held.tensor.detach()
    simplify(graph, symbols)
    restrict_small_sizes(graph, symbols)
    decomposer = Decomposer(method.tracer)
    with timed("decompose"):
        decomposer.run(graph)
    if generator.draws(graph):
        generator.thread_generator(graph, method.tracer)
        method.held.append(held_tensors.add("random.state", generator_state, "generator"))
        method.held[-1].is_state = True
        method.changed.append(len(graph.inputs) - 1)
        decomposer.run(graph)
    simplify(graph, symbols)
    _check_scalar_arguments(method)
    for name, value, exported in zip(method.input_names, graph.inputs, method.exported_shapes, strict=False):
        for axis, (before, after) in enumerate(zip(exported, symbols.shape(value), strict=True)):
            if isinstance(before, str) and isinstance(after, int):
                message = f"an op of the model needs a fixed size, so dimension {axis} of {name} is fixed to {after}"
                warn(message)


def _check_scalar_arguments(method: TracedMethod) -> None:
    """The runtime checks conditions on shapes. Those on integer arguments become assertions in the graph."""
    graph, symbols = method.graph, method.tracer.symbols
    in_shapes = symbols.mentioned_in(graph.inputs)
    reads = [node for node in graph.nodes if binds_an_input(node, symbols)]
    scalars = symbols.mentioned_in([node.results for node in reads]) - in_shapes
    conditions = [guard for guard in symbols.guards() if guard.free_symbols & scalars]
    for symbol in sorted(scalars, key=str):
        lower, upper = symbols.range(symbol, method.program.range_constraints)
        conditions += [sympy.Ge(symbol, lower, evaluate=False), *([] if upper is None else [symbol <= upper])]
    checks = []
    for condition in conditions:
        if condition.free_symbols <= scalars | in_shapes:
            holds = torch.SymBool(SymNode(condition, symbols.shape_env, bool, None))
            message = f"an integer argument breaks {symbols.text(condition)}, which the export assumed"
            checks.append(OpCall(torch.ops.aten._assert_scalar.default, (holds, message), {}, [], reads[0].location))
    graph.nodes = [*reads, *checks, *(node for node in graph.nodes if node not in reads)]


def _state_entry(held: HeldTensor) -> StateEntry:
    spec = TensorSpec(held.names[0], dtype_name(held.tensor), tuple(held.tensor.shape))
    return StateEntry(spec, held.role, tuple(held.names[1:]))


def _import(method: TracedMethod, importer: Importer, slots: dict[HeldTensor, int]) -> Method:
    graph, symbols = method.graph, method.tracer.symbols
    count, output_count = len(method.input_names), len(method.output_names)
    used = graph.used_values()
    state = [
        pair for pair in zip(method.held, graph.inputs[count:], strict=True) if pair[0].is_state and pair[1] in used
    ]
    graph.inputs[count:] = [value for _, value in state]
    input_slots = {count + index: slots[held] for index, (held, _) in enumerate(state)}
    changed = enumerate(method.changed, output_count)
    output_slots = {index: slots[method.held[position - count]] for index, position in changed if position >= count}
    importer.add_method(method.name, graph, symbols, input_slots, output_slots)

    def specs(names: list[str], values: list[TensorValue]) -> tuple[TensorSpec, ...]:
        pairs = zip(names, values, strict=False)
        return tuple(TensorSpec(name, dtype_name(value), symbols.shape(value)) for name, value in pairs)

    bound = symbols.mentioned_in(graph.inputs)
    asked = {each: symbols.range(each, method.program.range_constraints) for each in sorted(bound, key=str)}
    conditions, ranges = guards.simplified([g for g in symbols.guards() if g.free_symbols <= bound], asked, symbols)
    described = Method(
        name=method.name,
        arguments=method.arguments,
        positional=method.positional,
        inputs=specs(method.input_names, graph.inputs),
        result=method.result,
        outputs=specs(method.output_names, graph.outputs),
        mutated_inputs=tuple(position for position in method.changed if position < count),
        ranges={symbols.text(each): limits for each, limits in ranges.items()},
        guards=tuple(map(symbols.text, conditions)),
        layouts=method.layouts,
        ordered_keywords=method.ordered_keywords,
        changes=method.container_changes,
    )
    raised = [
        each for each in ranges if ranges[each][0] > max(asked[each][0], 2) or each in symbols.branches_when_small
    ]
    guards.warn_if_narrowed(described, {symbols.text(each): ranges[each][0] for each in raised})
    return described
