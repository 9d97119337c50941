"""What a module holds between calls: constants, parameters, prepared weights and state, and how they get there."""

from __future__ import annotations

import collections
from collections.abc import Callable, Collection, Iterable, Mapping

import numpy as np
from iree.compiler import ir

from torchkiln.common import withheld
from torchkiln.common.signature import state_key
from torchkiln.lowering.emit.builder import make, one, segments, text
from torchkiln.lowering.emit.commands.host import CommandHost
from torchkiln.lowering.emit.commands.memory import ALIGNMENT, Lifetime, Memory, Place, lay_out
from torchkiln.lowering.emit.commands.schedule import Copy
from torchkiln.lowering.emit.commands.writer import resource_type, timepoint_type
from torchkiln.lowering.emit.host import is_zeros, store_global
from torchkiln.lowering.ir import dtypes
from torchkiln.lowering.ir.index import fixed
from torchkiln.lowering.ir.program import Program
from torchkiln.lowering.ir.steps import Buffer, Steps
from torchkiln.lowering.ir.tensor import Constant, real_parts


def state_buffers(program: Program) -> dict[int, Buffer]:
    buffers = {}
    for slot, initial in sorted(program.state.items()):
        parts = real_parts(initial)
        assert isinstance(parts, Constant)
        buffers[slot] = Buffer(parts.shape, parts.dtype, None if slot in program.parameters else _array_of(parts))
        buffers[slot].parameter = program.parameters.get(slot)
    return buffers


def _array_of(constant: Constant) -> Callable[[], np.ndarray]:
    return lambda: constant.array


def may_change(state: Buffer) -> bool:
    return not (state.parameter and state.parameter.read_only)


def _together(buffers: Iterable[Buffer], name: str) -> dict[Buffer, Place]:
    return lay_out("constant", dict.fromkeys(buffers, range(1)), name)


class Held:
    def __init__(
        self,
        state: Mapping[int, Buffer],
        read: Collection[Buffer],
        preparation: Steps,
        read_at_load: Collection[Buffer],
    ) -> None:
        """The methods `read` these buffers, and the results of `preparation`."""
        self._preparation = preparation
        changing = {buffer: slot for slot, buffer in state.items() if may_change(buffer)}
        constants = [
            each for each in dict.fromkeys([*read, *read_at_load]) if each.is_constant and each not in changing
        ]
        own = [each for each in changing if each.data]
        self._zeros = [each for each in own if each.data and is_zeros(each.data())]
        self._initial = {each: Buffer(each.dims, each.dtype, each.data) for each in own if each not in self._zeros}
        self._in_file = _together(
            [*(each for each in constants if not each.parameter), *self._initial.values()], "constants"
        )
        self.places = self._in_file | _together(preparation.results, "prepared")
        for buffer, slot in changing.items():
            self.places[buffer] = Place(Memory("variable", buffer.bytes, state_key(slot)))
        for number, buffer in enumerate(each for each in constants if each.parameter):
            self.places[buffer] = Place(Memory("constant", buffer.bytes, f"parameter{number}"))
        kept = (self.places[each].memory for each in (*changing, *read) if each in self.places)
        self._globals = list(dict.fromkeys(kept))

    def emit(self, host: CommandHost) -> None:
        """The globals and their initializer."""
        for memory in self._globals:
            changes = {"is_mutable": ir.UnitAttr.get()} if memory.lifetime == "variable" else {}
            type_ = ir.TypeAttr.get(resource_type(memory.lifetime))
            make("util.global", sym_name=text(memory.name), sym_visibility=text("private"), type=type_, **changes)
        if not self._globals:
            return
        signature = ir.TypeAttr.get(ir.FunctionType.get([], []))
        with host.scope(make("util.initializer", (), (), 1, function_type=signature).regions[0].blocks.append()):
            self._map_constants(host)
            self._load_parameters(host)
            self._start_state(host)
            if self._preparation.steps:
                host.allocate(self.places[self._preparation.results[0]].memory)
                host.run(Steps([], self._preparation.steps))
            for memory in self._globals:
                store_global(memory.name, host.resource(memory))
            make("util.return")

    def _map_constants(self, host: CommandHost) -> None:
        """They stay in the artifact's file, unless the runtime cannot use them there."""
        parts = [(fixed(at.offset), fixed(each.bytes), each.data) for each, at in self._in_file.items() if each.data]
        if not parts:
            return
        (memory,), type_ = {place.memory for place in self._in_file.values()}, resource_type("constant")
        start, size = host.index(0), host.index(memory.size)
        blank = {
            withheld.ATTRIBUTE: ir.DenseI64ArrayAttr.get(withheld.withhold(parts, fixed(memory.size))),
            "alignment": ir.IntegerAttr.get(ir.IndexType.get(), ALIGNMENT),
        }
        data = one("util.buffer.constant", ir.Type.parse("!util.buffer"), value=text(""), **blank)
        is_mapped, mapped = make(
            "stream.resource.try_map", [data, start, size], [host.math.type(dtypes.bool_), type_]
        ).results
        choice = make("scf.if", [is_mapped], [type_], 2)
        with host.scope(choice.regions[0].blocks.append()):
            make("scf.yield", [mapped])
        with host.scope(choice.regions[1].blocks.append()):
            copy = one("stream.resource.alloc", type_, size, uninitialized=ir.UnitAttr.get())
            file = one("stream.file.constant", ir.Type.parse("!stream.file"), data, size, start, size)
            done = one("stream.file.read", timepoint_type(), file, host.size(0).ir, copy, size, start, size)
            host.wait_for(done, {memory: copy})
            make("scf.yield", [host.resource(memory)])
        host.known[memory] = choice.result

    def _load_parameters(self, host: CommandHost) -> None:
        groups: dict[tuple[str, Lifetime], dict[Memory, str]] = collections.defaultdict(dict)
        for buffer, (memory, _) in self.places.items():
            if buffer.parameter:
                groups[buffer.parameter.scope, memory.lifetime][memory] = buffer.parameter.key
        for (scope, lifetime), keys in groups.items():
            names = [*filter(None, [scope]), *keys.values()]
            operands = [one("util.buffer.constant", ir.Type.parse("!util.buffer"), value=text(name)) for name in names]
            operands += [*[host.size(0).ir] * len(keys), *(host.index(memory.size) for memory in keys)]
            types, counts = [resource_type(lifetime)] * len(keys), segments(bool(scope), *[len(keys)] * 3, 0)
            *loaded, done = make(
                "stream.cmd.parameter.load", operands, [*types, timepoint_type()], operandSegmentSizes=counts
            ).results
            host.wait_for(done, dict(zip(keys, loaded)))

    def _start_state(self, host: CommandHost) -> None:
        for buffer in self._zeros:
            host.allocate(self.places[buffer].memory, zeros=True)
        for buffer in self._initial:
            host.allocate(self.places[buffer].memory)
        if self._initial:
            host.execute([[Copy(source, target) for target, source in self._initial.items()]], self.places.__getitem__)
