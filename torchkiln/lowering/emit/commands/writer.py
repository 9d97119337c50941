"""Writing the ops of IREE's stream dialect: allocations, and batches of commands on buffers that have their places."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from iree.compiler import ir

from torchkiln.common.mlir_names import ZEROS
from torchkiln.lowering.emit.arithmetic import Value
from torchkiln.lowering.emit.builder import encoding, integer, make, one, segments
from torchkiln.lowering.emit.commands.memory import Lifetime, Memory, Place
from torchkiln.lowering.emit.commands.schedule import Batch, Copy
from torchkiln.lowering.emit.commands.trimming import Needs
from torchkiln.lowering.emit.host_values import HostValues
from torchkiln.lowering.ir import dtypes
from torchkiln.lowering.ir.index import Size, Symbol, product
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.steps import Buffer, Dispatch

_READS, _READS_AND_WRITES = 1, 3  # a binding's access

Record = Callable[[Mapping[Memory, ir.Value]], None]  # emits a command, given the batch's own name for each resource


def resource_type(lifetime: Lifetime) -> ir.Type:
    return ir.Type.parse(f"!stream.resource<{lifetime}>")


def timepoint_type() -> ir.Type:
    return ir.Type.parse("!stream.timepoint")


class CommandWriter(HostValues):
    """`known` also has each Memory's resource, and each value that has been read back."""

    def __init__(self, needs: Needs, is_initializer: bool) -> None:
        super().__init__(needs.addressed)
        self._needs, self._is_initializer = needs, is_initializer
        self._varies = False  # whether the batch that is being written depends on the call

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

    def execute(self, waves: Sequence[Batch], place_of: Callable[[Any], Place]) -> None:
        commands = [command for wave in waves for command in wave]
        bound = {each: place_of(each) for command in commands for each in (*command.reads, *command.writes)}
        memories = list(dict.fromkeys(place.memory for place in bound.values()))
        self._varies = self._is_initializer
        records = {
            each: self._dispatch(each, bound) if isinstance(each, Dispatch) else self._copy(each, bound)
            for each in commands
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
