"""Emitting a function's steps as batches of commands, with the allocations that they need."""

from __future__ import annotations

import collections
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from iree.compiler import ir

from torchkiln.common.mlir_names import ZEROS
from torchkiln.lowering.emit.arithmetic import Value
from torchkiln.lowering.emit.builder import encoding, integer, make, one, segments
from torchkiln.lowering.emit.commands.memory import Lifetime, Memory, Place, lay_out
from torchkiln.lowering.emit.commands.schedule import Batch, Copy, Schedule
from torchkiln.lowering.emit.commands.trimming import Needs
from torchkiln.lowering.emit.host_values import HostValues
from torchkiln.lowering.ir import dtypes
from torchkiln.lowering.ir.index import Size, Symbol, product
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.steps import Buffer, Control, Dispatch, Steps, Verify

_READS, _READS_AND_WRITES = 1, 3  # a binding's access

Record = Callable[[Mapping[Memory, ir.Value]], None]  # emits a command, given the batch's own name for each resource


def resource_type(lifetime: Lifetime) -> ir.Type:
    return ir.Type.parse(f"!stream.resource<{lifetime}>")


def timepoint_type() -> ir.Type:
    return ir.Type.parse("!stream.timepoint")


class CommandHost(HostValues):
    """`known` also has each buffer's Place, and each Memory's resource."""

    def __init__(self, needs: Needs, places: Mapping[Buffer, Place], is_initializer: bool = False) -> None:
        super().__init__(needs.addressed)
        self._needs, self._is_initializer = needs, is_initializer
        self._owners: dict[Buffer, Buffer] = {}
        self._varies = False  # whether the batch that is being emitted depends on the call
        self.known.update(places)

    def read(self, buffer: Buffer) -> Value:
        return self.known["read", self._needs.buffer(buffer)]

    def index(self, size: Size) -> ir.Value:
        if not isinstance(size, int):
            return super().index(size)
        index = ir.IndexType.get()
        return self._remembered(
            ("as index", size), lambda _: Value(one("arith.constant", index, value=ir.IntegerAttr.get(index, size)))
        ).ir

    def dynamic_dims(self, buffer: Buffer) -> list[ir.Value]:
        return [self.index(size) for size in buffer.room if not isinstance(size, int)]

    def resource(self, memory: Memory) -> ir.Value:
        """It is fetched or allocated when it is first needed, and so after the checks of the arguments' sizes."""
        if memory not in self.known:
            type_ = resource_type(memory.lifetime)
            if memory.name:
                fixed = {"is_immutable": ir.UnitAttr.get()} if memory.lifetime == "constant" else {}
                self.known[memory] = one(
                    "util.global.load", type_, **{"global": ir.FlatSymbolRefAttr.get(memory.name)}, **fixed
                )
            elif memory.view is not None:
                size, as_bytes = self.index(memory.size), encoding([Symbol().index], dtypes.int8)
                self.known[memory] = one(
                    "stream.tensor.import", type_, memory.view, size, size, result_encoding=as_bytes
                )
            else:
                self.allocate(memory)
        return self.known[memory]

    def allocate(self, memory: Memory, zeros: bool = False) -> None:
        types, marks = [resource_type(memory.lifetime), timepoint_type()], {ZEROS: ir.UnitAttr.get()} if zeros else {}
        self.known[memory] = make("stream.resource.alloca", [self.index(memory.size)], types, **marks).results[0]

    def run(self, block: Steps, exported: int = 0, tests_its_result: bool = False) -> list[Place]:
        """Where its results lie. The first `exported` go to the caller, and each other has an allocation to itself."""
        needs, schedule = self._needs, Schedule(block, self._needs, self._owners)
        results = list(map(schedule.owner, block.results))
        carried = (each for step in block.steps if isinstance(step, Control) for each in step.overwrites)
        handed_on = [*map(schedule.owner, carried), *([] if tests_its_result else results[exported:])]
        lifetimes: dict[Buffer, Lifetime] = dict.fromkeys(handed_on, "variable")
        from_branches = {each for step in block.steps if isinstance(step, Control) for each in step.writes}
        copies: dict[Buffer, Copy] = {}
        for at, result in enumerate(results[:exported]):
            lifetime = self.known[result].memory.lifetime if result in self.known else lifetimes.get(result)
            if result in from_branches or lifetime not in (None, "external"):
                results[at] = copies.setdefault(result, Copy.of(needs.buffer(block.results[at]))).target
            lifetimes[results[at]] = "external"
        read = [*needs.of_host_within(block), *(map(needs.buffer, block.results) if tests_its_result else ())]
        wanted = [buffer for buffer in dict.fromkeys(read) if ("read", buffer) not in self.known]
        parts = list(schedule.parts(wanted, list(copies.values())))
        last_part = {
            schedule.owner(buffer): number
            for number, part in enumerate(parts)
            for step in (part if isinstance(part, list) else [part])
            for buffer in (*step.reads, *step.writes)
        }
        for number, part in enumerate(parts):
            if isinstance(part, Verify):
                self.check(part)
            elif isinstance(part, Control):
                self._control(part, schedule)
            else:
                waves = schedule.waves(part)
                self._allocate(waves, schedule, lifetimes, lambda buffer, now=number: last_part[buffer] > now)  # type: ignore[misc]
                self.execute(waves, lambda buffer: self.known[schedule.owner(buffer)])
        return [] if tests_its_result else [self._place(each, at < exported) for at, each in enumerate(results)]

    def _place(self, buffer: Buffer, is_exported: bool = False) -> Place:
        """No command may have touched it: it is blank, or has no elements."""
        if buffer not in self.known or 0 in buffer.dims:
            return Place(Memory("external" if is_exported else "variable", buffer.bytes))
        return self.known[buffer]

    def _allocate(
        self,
        waves: Sequence[Batch],
        schedule: Schedule,
        lifetimes: Mapping[Buffer, Lifetime],
        is_needed_later: Callable[[Buffer], bool],
    ) -> None:
        """Gives a place to each buffer that has none yet."""
        needed: dict[Buffer, range] = {}
        for_host = {each.target for wave in waves for each in wave if isinstance(each, Copy) and each.is_for_host}
        for time, wave in enumerate(waves):
            for buffer in (schedule.owner(each) for command in wave for each in (*command.reads, *command.writes)):
                if buffer not in self.known:
                    needed[buffer] = range(needed[buffer].start if buffer in needed else time, time + 1)
        groups: dict[tuple[Lifetime, Hashable], dict[Buffer, range]] = collections.defaultdict(dict)
        for buffer, times in needed.items():
            lifetime = "staging" if buffer in for_host else lifetimes.get(buffer, "transient")
            if lifetime == "variable":
                self.known[buffer] = Place(Memory(lifetime, buffer.bytes))
            elif lifetime == "transient" and not is_needed_later(buffer):
                groups[lifetime, False][buffer] = times
            else:
                groups[lifetime, True][buffer] = range(len(waves))
        for (lifetime, _), members in groups.items():
            self.known.update(lay_out(lifetime, members))

    def execute(self, waves: Sequence[Batch], place_of: Callable[[Any], Place]) -> None:
        commands = [command for wave in waves for command in wave]
        bound = {each: place_of(each) for command in commands for each in (*command.reads, *command.writes)}
        memories = list(dict.fromkeys(place.memory for place in bound.values()))
        self._varies = self._is_initializer
        records = {
            command: (self._dispatch if isinstance(command, Dispatch) else self._copy)(command, bound)  # type: ignore[operator]
            for command in commands
        }
        resources, sizes = list(map(self.resource, memories)), [self._operand(memory.size) for memory in memories]
        # IREE records the commands of any other batch only once, at load.
        once = {"once": ir.UnitAttr.get()} if self._varies else {}
        counts = segments(len(resources), len(sizes), 0)
        made = make(
            "stream.cmd.execute", [*resources, *sizes], [timepoint_type()], 1, operandSegmentSizes=counts, **once
        )
        with ir.InsertionPoint(body := made.regions[0].blocks.append(*(each.type for each in resources))):
            inside = dict(zip(memories, body.arguments))
            for wave in waves:
                if len(wave) == 1:
                    records[wave[0]](inside)
                    continue
                with ir.InsertionPoint(make("stream.cmd.concurrent", (), (), 1).regions[0].blocks.append()):
                    for command in wave:
                        records[command](inside)
                    make("stream.yield")
            make("stream.yield")
        self._read_back([each for each in commands if isinstance(each, Copy) and each.is_for_host], bound, made.result)

    def _operand(self, size: Size) -> ir.Value:
        self._varies |= not isinstance(size, int)
        return self.index(size)

    def _copy(self, copy: Copy, bound: Mapping[Any, Place]) -> Record:
        source, target = bound[copy.source], bound[copy.target]
        before, after = ([self._operand(each.memory.size), self._operand(each.offset)] for each in (source, target))
        length = self._operand(copy.source.bytes)

        def record(inside: Mapping[Memory, ir.Value]) -> None:
            make("stream.cmd.copy", [inside[source.memory], *before, inside[target.memory], *after, length])

        return record

    def _halves(self, symbol: Symbol) -> list[ir.Value]:
        """A kernel gets each size as two words."""

        def half(key: tuple[str, Symbol, int]) -> Value:
            whole = self.size(symbol.index)
            shifted = self.math.apply(Opcode.SHR, dtypes.uint64, whole, self.size(key[2])) if key[2] else whole
            return Value(one("arith.trunci", self.math.type(dtypes.int32), shifted.ir))

        self._varies = True
        return [self._remembered(("half", symbol, shift), half).ir for shift in (0, 32)]

    def _dispatch(self, step: Dispatch, bound: Mapping[Any, Place]) -> Record:
        name, interface = self._needs.kernels.of(step)
        self.dispatched.append((step, name))
        places = [bound[buffer] for buffer in (*interface.inputs, *interface.updated)]
        leading = [self._operand(product(step.routine.shape))]
        leading += (half for symbol in interface.symbols for half in self._halves(symbol))
        ranges = [
            *(self._operand(place.memory.size) for place in places),
            *(self._operand(place.offset) for place in places),
            *(self._operand(self._needs.buffer(each).bytes) for each in (*interface.inputs, *interface.updated)),
        ]
        accesses = [_READS] * len(interface.inputs) + [_READS_AND_WRITES] * len(interface.updated)

        def record(inside: Mapping[Memory, ir.Value]) -> None:
            make(
                "stream.cmd.dispatch",
                [*leading, *(inside[place.memory] for place in places), *ranges],
                entry_points=ir.ArrayAttr.get([self._needs.kernels.reference(name)]),
                resource_accesses=ir.ArrayAttr.get([integer(access, 32) for access in accesses]),
                operandSegmentSizes=segments(1, len(leading) - 1, *[len(places)] * 4),
            )

        return record

    def wait_for(self, done: ir.Value, written: Mapping[Memory, ir.Value]) -> None:
        """From here on, these resources hold what was being written to them."""
        operands = [*written.values(), *(self.index(memory.size) for memory in written), done]
        types, counts = [each.type for each in written.values()], segments(len(written), len(written), 1)
        self.known.update(
            zip(written, make("stream.timepoint.await", operands, types, operandSegmentSizes=counts).results)
        )

    def _read_back(self, copies: Sequence[Copy], bound: Mapping[Any, Place], done: ir.Value) -> None:
        if not copies:
            return
        memory = bound[copies[0].target].memory
        self.wait_for(done, {memory: self.resource(memory)})
        ready, size = self.resource(memory), self.index(memory.size)
        for copy in copies:
            dtype, offset = copy.source.dtype, self.index(bound[copy.target].offset)
            stored = dtypes.uint8 if dtype is dtypes.bool_ else dtype
            value = Value(one("stream.resource.load", self.math.type(stored), ready, size, offset))
            if dtype is dtypes.bool_:
                value = self.math.apply(Opcode.NE, stored, value, self.math.constant(0, stored))
            self.known["read", copy.source] = value

    def _define(self, buffers: Sequence[Buffer], resources: Sequence[ir.Value]) -> None:
        for buffer, resource in zip(buffers, resources):
            self.known[buffer] = Place(memory := Memory("variable", buffer.bytes))
            self.known[memory] = resource

    def _yield_results(self, block: Steps) -> None:
        make("scf.yield", [self.resource(place.memory) for place in self.run(block)])

    def _control(self, step: Control, schedule: Schedule) -> None:
        types = [resource_type("variable")] * len(step.outputs)
        if step.is_loop:
            test, body = step.blocks
            initial = [self.resource(self._place(schedule.owner(each)).memory) for each in step.operands]
            made = make("scf.while", initial, types, 2)
            before, after = (region.blocks.append(*types) for region in made.regions)
            with self.scope(before):
                self._define(test.arguments, list(before.arguments))
                self.run(test, tests_its_result=True)
                make("scf.condition", [self(test.results[0].stored(0).ne(0)).ir, *before.arguments])
            with self.scope(after):
                self._define(body.arguments, list(after.arguments))
                self._yield_results(body)
        else:
            made = make("scf.if", [self(step.operands[0].stored(0).ne(0)).ir], types, 2)
            for region, block in zip(made.regions, step.blocks, strict=True):
                with self.scope(region.blocks.append()):
                    self._yield_results(block)
        self._define(step.outputs, list(made.results))
