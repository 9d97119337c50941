"""Joins traced methods into one module: decides what is state, runs the passes and imports the graphs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from iree.compiler import ir
from torch.export import ExportedProgram

from torchkiln.frontend.constants import Constants, dtype_name
from torchkiln.frontend.decompose import Decomposer
from torchkiln.frontend.graph import Value
from torchkiln.frontend.importer import Importer
from torchkiln.frontend.methods import Held, Holdings, TracedMethod
from torchkiln.frontend.simplify import simplify
from torchkiln.frontend.symbols import to_text
from torchkiln.signature import Method, Signature, StateEntry, TensorSpec


@dataclass(frozen=True)
class Imported:
    module: ir.Module
    tensors: dict[str, np.ndarray]
    signature: Signature
    programs: dict[str, ExportedProgram]  # by method
    check_unchanged: Callable[[], None]  # raises if weights that are shared with the model have changed since


def assemble(methods: Sequence[TracedMethod], holdings: Holdings, module_name: str) -> Imported:
    for method in methods:
        _optimize(method, holdings)
    constants = Constants()
    for held in holdings:
        constants.belongs_to_model(held.names[0], held.tensor)
    state = [held for held in holdings if held.is_state]
    slots = {held: slot for slot, held in enumerate(state)}
    for held, slot in slots.items():
        constants.store(f"state{slot}", held.tensor)
    importer = Importer(module_name, constants)
    described = tuple(_import(method, importer, slots) for method in methods)
    importer.module.operation.verify()
    signature = Signature(described, tuple(map(_state_entry, state)))
    programs = {method.name: method.program for method in methods}
    return Imported(importer.module, constants.tensors, signature, programs, constants.check_unchanged)


def _optimize(method: TracedMethod, holdings: Holdings) -> None:
    graph, symbols = method.graph, method.tracer.symbols
    for held, value in zip(method.held, graph.inputs[len(method.input_names) :], strict=True):
        if not held.is_state:
            value.data = held.tensor.detach()
    simplify(graph, symbols)
    Decomposer(method.tracer).run(graph)
    simplify(graph, symbols)


def _state_entry(held: Held) -> StateEntry:
    spec = TensorSpec(held.names[0], dtype_name(held.tensor.dtype), tuple(held.tensor.shape))
    return StateEntry(spec, held.role, tuple(held.names[1:]))


def _import(method: TracedMethod, importer: Importer, slots: dict[Held, int]) -> Method:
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

    def specs(names: list[str], values: list[Value]) -> tuple[TensorSpec, ...]:
        pairs = zip(names, values, strict=False)
        return tuple(TensorSpec(name, dtype_name(value.dtype), symbols.shape(value)) for name, value in pairs)

    bound = symbols.mentioned_in(graph.inputs)
    return Method(
        name=method.name,
        arguments=method.arguments,
        positional=method.positional,
        inputs=specs(method.input_names, graph.inputs),
        result=method.result,
        outputs=specs(method.output_names, graph.outputs),
        mutated_inputs=tuple(position for position in method.changed if position < count),
        ranges=symbols.ranges(bound, method.program.range_constraints),
        guards=tuple(to_text(guard) for guard in symbols.guards() if guard.free_symbols <= bound),
    )
