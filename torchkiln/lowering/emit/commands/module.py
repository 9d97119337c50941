"""The module's boundary: a function on buffer views for each method."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from iree.compiler import ir

from torchkiln.common.mlir_names import ALLOCATED, TUNED
from torchkiln.lowering.emit.builder import encoding, make, needs_encoding, tensor_type, view_function, view_type
from torchkiln.lowering.emit.commands.accessors import emit_accessors
from torchkiln.lowering.emit.commands.held import Held, may_change, state_buffers
from torchkiln.lowering.emit.commands.host import CommandHost
from torchkiln.lowering.emit.commands.kernels import Kernels
from torchkiln.lowering.emit.commands.memory import Memory, Place
from torchkiln.lowering.emit.commands.trimming import Needs
from torchkiln.lowering.emit.commands.views import checked_shape, exported
from torchkiln.lowering.emit.host import store_global
from torchkiln.lowering.emit.state import as_callers_see
from torchkiln.lowering.ir.program import Program
from torchkiln.lowering.ir.steps import Buffer, Dispatch, Plan, Steps
from torchkiln.lowering.ir.tensor import Tensor


def _declared(kind: str, buffers: Sequence[Buffer]) -> str:
    """As IREE's tools show a function's arguments or results."""

    def described(buffer: Buffer) -> str:
        seen = f" {{iree.abi.encoding = {encoding(buffer.dims, buffer.dtype)}}}"
        return f"{tensor_type(buffer.dims, buffer.dtype)}{seen if needs_encoding(buffer.dtype) else ''}"

    return f"({', '.join(f'%{kind}{number}: {described(buffer)}' for number, buffer in enumerate(buffers))})"


def _method(host: CommandHost, plan: Plan, state: Mapping[int, Place]) -> None:
    method, block = plan.function, plan.block
    inputs = list(map(as_callers_see, block.arguments, method.argument_dtypes))
    outputs = list(map(as_callers_see, block.results, method.result_dtypes))
    declaration = f"{_declared('input', inputs)} -> {_declared('output', outputs)}"
    entry = view_function(method.name, [view_type()] * len(inputs), len(outputs), declaration)
    with host.scope(entry):
        shapes = [checked_shape(host, *pair, f"input{at}") for at, pair in enumerate(zip(entry.arguments, inputs))]
        for symbol, source in method.symbols.items():
            host.bind_input_size(symbol, source, shapes[source.argument][source.axis])
        for view, buffer in zip(entry.arguments, block.arguments, strict=True):
            host.known[buffer] = Place(Memory("external", buffer.bytes, view=view))
        places = host.run(block, exported=len(outputs))
        views = [exported(host, *pair) for pair in zip(places, outputs)]
        new_state = [host.resource(place.memory) for place in places[len(outputs) :]]
        for slot, resource in zip(method.state_written, new_state, strict=True):
            store_global(state[slot].memory.name, resource)
        make("func.return", views)


def _dispatches(block: Steps) -> Iterator[Dispatch]:
    for step in block.steps:
        if isinstance(step, Dispatch):
            yield step
        for inner in step.inner_blocks():
            yield from _dispatches(inner)


def emit_module(program: Program, plans: Sequence[Plan], kernels: Kernels) -> tuple[ir.Module, dict[str, CommandHost]]:
    """The module, and the emitter that wrote each method. Methods that prepare weights alike share the result."""
    state = state_buffers(program)
    same: dict[Tensor, Buffer] = {buffer: state[slot] for plan in plans for slot, buffer in plan.state.items()}
    at_load, needs = Needs(kernels, same, lambda value: value), [Needs(kernels, same, plan.addressed) for plan in plans]
    at_load.merge_equal(preparation := Steps([], [step for plan in plans for step in plan.preparation]))
    read: dict[Buffer, None] = {}
    for plan, each in zip(plans, needs):
        each.merge_equal(plan.block)
        read |= dict.fromkeys(reversed(each.drop_unneeded(plan.block)))
    preparation.results = [at_load.buffer(each) for step in preparation.steps for each in step.writes if each in read]
    held = Held(state, read, preparation, at_load.drop_unneeded(preparation))
    changing = {slot: held.places[buffer] for slot, buffer in state.items() if may_change(buffer)}

    module = ir.Module.create()
    module.operation.attributes[TUNED] = module.operation.attributes[ALLOCATED] = ir.UnitAttr.get()
    blocks = [preparation, *(plan.block for plan in plans)]
    kernels.finish(module, dict.fromkeys(kernels.of(step)[0] for block in blocks for step in _dispatches(block)))
    hosts = {plan.function.name: CommandHost(each, held.places) for plan, each in zip(plans, needs)}
    with ir.InsertionPoint(module.body):
        held.emit(CommandHost(at_load, held.places, is_initializer=True))
        for plan in plans:
            _method(hosts[plan.function.name], plan, changing)
        seen = {slot: as_callers_see(state[slot], program.state[slot].dtype) for slot in changing}
        emit_accessors(CommandHost(at_load, {}), changing, seen)
    return module, hosts
