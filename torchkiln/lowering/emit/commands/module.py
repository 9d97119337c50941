"""The module's boundary: a function on buffer views for each method, and the accessors of the state."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence

from iree.compiler import ir

from torchkiln.common.mlir_names import ALLOCATED, TUNED
from torchkiln.common.signature import SLOTS_PER_ACCESSOR
from torchkiln.lowering.emit.builder import encoding, make, needs_encoding, one, tensor_type, text, view_function
from torchkiln.lowering.emit.commands.held import Held, may_change, state_buffers
from torchkiln.lowering.emit.commands.host import CommandHost
from torchkiln.lowering.emit.commands.kernels import Kernels
from torchkiln.lowering.emit.commands.memory import Memory, Place
from torchkiln.lowering.emit.commands.trimming import Needs
from torchkiln.lowering.emit.host import store_global
from torchkiln.lowering.emit.state import as_callers_see, switch
from torchkiln.lowering.ir import dtypes
from torchkiln.lowering.ir.program import Program
from torchkiln.lowering.ir.steps import Buffer, Dispatch, Plan, Steps
from torchkiln.lowering.ir.tensor import Tensor

_ROW_MAJOR = 1  # IREE's number for that encoding


def _view_type() -> ir.Type:
    return ir.Type.parse("!hal.buffer_view")


def _declared(kind: str, buffers: Sequence[Buffer]) -> str:
    """As IREE's tools show a function's arguments or results."""

    def described(buffer: Buffer) -> str:
        seen = f" {{iree.abi.encoding = {encoding(buffer.dims, buffer.dtype)}}}"
        return f"{tensor_type(buffer.dims, buffer.dtype)}{seen if needs_encoding(buffer.dtype) else ''}"

    return f"({', '.join(f'%{kind}{number}: {described(buffer)}' for number, buffer in enumerate(buffers))})"


def _checked_shape(host: CommandHost, view: ir.Value, buffer: Buffer, name: str) -> list[ir.Value]:
    """Refuses a view of another dtype or rank, or with other fixed sizes."""
    index, word = ir.IndexType.get(), host.math.type(dtypes.int32)
    shape = [
        host.index(size)
        if isinstance(size, int)
        else one("hal.buffer_view.dim", index, view, index=ir.IntegerAttr.get(index, axis))
        for axis, size in enumerate(buffer.dims)
    ]
    element = ir.TypeAttr.get(encoding(buffer.dims, buffer.dtype).value.element_type)
    layout = host.math.constant(_ROW_MAJOR, dtypes.int32).ir
    make(
        "hal.buffer_view.assert",
        [view, one("hal.element_type", word, type=element), layout, *shape],
        message=text(name),
    )
    return shape


def _exported(host: CommandHost, place: Place, seen: Buffer) -> ir.Value:
    resource, size = host.resource(place.memory), host.index(seen.bytes)
    if place.memory.size != seen.bytes:
        whole, offset = host.index(place.memory.size), host.index(place.offset)
        resource = one("stream.resource.subview", resource.type, resource, whole, offset, size)
    operands = resource, *host.dynamic_dims(seen), size
    return one("stream.tensor.export", _view_type(), *operands, source_encoding=encoding(seen.dims, seen.dtype))


def _method(host: CommandHost, plan: Plan, state: Mapping[int, Place]) -> None:
    method, block = plan.function, plan.block
    inputs = list(map(as_callers_see, block.arguments, method.argument_dtypes))
    outputs = list(map(as_callers_see, block.results, method.result_dtypes))
    declaration = f"{_declared('input', inputs)} -> {_declared('output', outputs)}"
    entry = view_function(method.name, [_view_type()] * len(inputs), len(outputs), declaration)
    with host.scope(entry):
        shapes = [_checked_shape(host, *pair, f"input{at}") for at, pair in enumerate(zip(entry.arguments, inputs))]
        for symbol, source in method.symbols.items():
            host.bind_input_size(symbol, source, shapes[source.argument][source.axis])
        for view, buffer in zip(entry.arguments, block.arguments, strict=True):
            host.known[buffer] = Place(Memory("external", buffer.bytes, view=view))
        places = host.run(block, exported=len(outputs))
        views = [_exported(host, *pair) for pair in zip(places, outputs)]
        new_state = [host.resource(place.memory) for place in places[len(outputs) :]]
        for slot, resource in zip(method.state_written, new_state, strict=True):
            store_global(state[slot].memory.name, resource)
        make("func.return", views)


def _accessors(host: CommandHost, places: Mapping[int, Place], seen: Mapping[int, Buffer]) -> None:
    """They copy nothing: the reader gets a view of the state itself, and the writer gives its buffer away."""
    number = host.math.type(dtypes.int32)

    def write(slot: int) -> list[ir.Value]:
        store_global(places[slot].memory.name, given)
        return []

    for group, members in itertools.groupby(places, lambda slot: slot // SLOTS_PER_ACCESSOR):
        slots = list(members)
        with host.scope(getter := view_function(f"state$read.{group}", [number], 1)):
            switch(host, getter, slots, lambda slot: [_exported(host, places[slot], seen[slot])])
        with host.scope(setter := view_function(f"state$write.{group}", [number, _view_type()], 0)):
            given = host.resource(Memory("variable", 0, view=setter.arguments[1]))
            switch(host, setter, slots, write)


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
        _accessors(CommandHost(at_load, {}), changing, seen)
    return module, hosts
