"""The functions through which callers read and replace the slots of state. Each gives or takes a copy."""

from __future__ import annotations

import itertools
from collections.abc import Mapping

from iree.compiler import ir

from torchkiln.common.signature import SLOTS_PER_ACCESSOR
from torchkiln.lowering.emit.arithmetic import Value
from torchkiln.lowering.emit.builder import as_int64, function, make, one, text, view_function, view_type
from torchkiln.lowering.emit.commands.memory import Lifetime, Memory, Place
from torchkiln.lowering.emit.commands.schedule import Copy
from torchkiln.lowering.emit.commands.views import checked_shape, exported
from torchkiln.lowering.emit.commands.writer import CommandWriter, resource_type
from torchkiln.lowering.emit.host import store_global
from torchkiln.lowering.emit.state import switch
from torchkiln.lowering.ir import dtypes
from torchkiln.lowering.ir.index import Symbol
from torchkiln.lowering.ir.steps import Buffer


def _emit_copier(writer: CommandWriter, source: Lifetime, target: Lifetime) -> None:
    """All slots share it, as each batch of commands takes the compiler some milliseconds."""
    private = {"sym_visibility": text("private"), "noinline": ir.UnitAttr.get()}
    entry = function(
        f"state$to.{target}", [resource_type(source), ir.IndexType.get()], [resource_type(target)], **private
    )
    with writer.scope(entry):
        copy = Copy.of(Buffer([(size := Symbol()).index], dtypes.uint8))
        old, new = Memory(source, size.index), Memory(target, size.index)
        writer.known.update({old: entry.arguments[0], size: Value(as_int64(entry.arguments[1]))})
        writer.known[new] = one(
            "stream.resource.alloc", resource_type(target), entry.arguments[1], uninitialized=ir.UnitAttr.get()
        )
        writer.execute([[copy]], {copy.source: Place(old), copy.target: Place(new)}.__getitem__)
        make("func.return", [writer.resource(new)])


def _copied(writer: CommandWriter, memory: Memory, target: Lifetime) -> Memory:
    operands = writer.resource(memory), writer.index(memory.size)
    copy, callee = Memory(target, memory.size), ir.FlatSymbolRefAttr.get(f"state$to.{target}")
    writer.known[copy] = one("func.call", resource_type(target), *operands, callee=callee)
    return copy


def emit_accessors(writer: CommandWriter, places: Mapping[int, Place], seen: Mapping[int, Buffer]) -> None:
    """Callers see each slot as a tensor like its buffer in `seen`."""
    if not places:
        return
    _emit_copier(writer, "variable", "external")
    _emit_copier(writer, "external", "variable")

    def read(slot: int) -> list[ir.Value]:
        return [exported(writer, Place(_copied(writer, places[slot].memory, "external")), seen[slot])]

    def write(slot: int) -> list[ir.Value]:
        checked_shape(writer, view := setter.arguments[1], seen[slot], "value")
        copy = _copied(writer, Memory("external", seen[slot].bytes, view=view), "variable")
        store_global(places[slot].memory.name, writer.resource(copy))
        return []

    number = writer.math.type(dtypes.int32)
    for group, members in itertools.groupby(places, lambda slot: slot // SLOTS_PER_ACCESSOR):
        slots = list(members)
        with writer.scope(getter := view_function(f"state$read.{group}", [number], 1)):
            switch(writer, getter, slots, read)
        with writer.scope(setter := view_function(f"state$write.{group}", [number, view_type()], 0)):
            switch(writer, setter, slots, write)
