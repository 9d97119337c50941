"""Emitting a routine as a stream.executable, which IREE only turns into machine code."""

from __future__ import annotations

import contextlib
import hashlib
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects.arith import AtomicRMWKind

from torchkiln.lowering.emit.arithmetic import Arithmetic, Value
from torchkiln.lowering.emit.builder import (
    as_index,
    as_int64,
    function,
    index_constant,
    integer,
    make,
    one,
    segments,
    text,
)
from torchkiln.lowering.emit.expressions import Expressions
from torchkiln.lowering.emit.intrinsics import opaque
from torchkiln.lowering.ir import dtypes
from torchkiln.lowering.ir.index import (
    Applied,
    Atom,
    Size,
    Symbol,
    Var,
    fixed,
    ordered_terms,
    product,
    unflatten,
    variables_of,
)
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.repeats import first_of
from torchkiln.lowering.ir.rewrite import Rewriter, symbols_in
from torchkiln.lowering.ir.routine import Action, Private, Routine, Statement, values_in
from torchkiln.lowering.ir.scalar import Data, Local, Scalar, scalar
from torchkiln.lowering.ir.steps import Dispatch
from torchkiln.lowering.ir.tensor import Tensor, tensor_of

_NO_PIPELINE = "#iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline>"
_LARGEST_ON_STACK = 2048  # bytes; all of a kernel's stack is 32 KiB
_MOST_SHUFFLES = 4  # of whole vectors; past this, loading each lane by itself is as fast
_UNBOUNDED = 1 << 40  # kernels never ask for a buffer's length
_UNBOUNDED_IN_32_BITS = 1 << 28


class Interface:
    """What a routine takes, and a digest that equal routines on other buffers share."""

    def __init__(self, step: Dispatch, bodies: dict[Routine, Body] | None = None, is_command: bool = False) -> None:
        """`bodies` keeps what is known of routines, which many steps may share.

        A kernel that `is_command` is given all of its memory, each size as two words, and nothing that only steers
        IREE's scheduler.
        """
        routine, (first, own) = step.routine, first_of(step.routine)
        bodies = {} if bodies is None else bodies
        body = bodies[first] = bodies.get(first) or Body(first)
        self.weight, self.is_command = body.weight, is_command
        self.privates = [tensor for tensor in step.touched if isinstance(tensor, Private)]
        self.inputs = [*step.loaded, *(() if is_command else step.waits_for)]
        self.updated = [tensor for tensor, initial in routine.outputs.items() if initial or is_command]
        self.fresh = [tensor for tensor in routine.outputs if tensor not in self.updated]
        if not self.inputs and not self.updated:
            # IREE recomputes a dispatch that takes no buffer instead of copying its result, and then merges the two
            # again, so that an update in place changes both. This one therefore takes a blank output.
            self.updated, self.fresh = self.fresh[:1], self.fresh[1:]
        self.symbols = [*body.symbols, *([] if step.mark is None or is_command else [Symbol(step.mark)])]
        numbers = {own.get(tensor, tensor): number for tensor, number in body.tensors.items()}
        groups = [
            [numbers.get(each, each.dtype) for each in group] for group in (self.inputs, self.updated, self.fresh)
        ]
        self.digest = repr((body.digest, groups, len(self.symbols)))


class Body:
    """A routine's sizes, and a digest of its statements, in which each tensor has a number."""

    def __init__(self, routine: Routine) -> None:
        self.symbols = symbols_in([*values_in(routine.body), *map(scalar, routine.shape)])
        self._numbers: dict[Any, int] = {}
        self._described: list[Any] = []
        for part in (*self.symbols, *routine.axes, *routine.shape):
            self._described.append(self._number(part))
        self._described.append(self._body(routine.body))
        self.weight = len(self._described)  # in proportion to the time that LLVM takes for it
        self.digest = hashlib.sha256(repr(self._described).encode()).hexdigest()
        self.tensors = {part: number for part, number in self._numbers.items() if isinstance(part, Tensor)}

    def _body(self, body: Sequence[Statement]) -> list[Any]:
        return [
            (s.kind, self._number(s.variable), [*map(self._number, s.values)], [*map(self._body, s.bodies)])
            for s in body
        ]

    def _number(self, part: Any) -> Any:
        if part is None or isinstance(part, (int, float, str)):
            return repr(part)
        if part not in self._numbers:
            self._described.append(self._describe(part))
            self._numbers[part] = len(self._described)
        return self._numbers[part]

    def _describe(self, part: Any) -> Any:
        number = self._number
        if isinstance(part, Scalar):
            return (
                part.op,
                part.dtype,
                number(part.detail),
                *([*map(number, p)] for p in (part.binds, part.args, part.sizes)),
            )
        if isinstance(part, Tensor):
            return part.dtype, part.shape if isinstance(part, Private) else None
        if isinstance(part, Var):
            return "variable", part.extent if isinstance(part.extent, int) else None
        if isinstance(part, Applied):
            return part.op, [*map(number, part.operands)]
        if isinstance(part, Data):
            return "data", number(part.value)
        if isinstance(part, (Atom, Local)):
            return type(part).__name__, getattr(part, "signed", None)
        if callable(part):
            return repr(part)
        return [([*map(number, monomial)], factor) for monomial, factor in ordered_terms(part)]


class _Kernel(Expressions):
    def __init__(self, routine: Routine, interface: Interface, portable_math: Arithmetic | None) -> None:
        super().__init__(portable_math or Arithmetic(in_kernel=True))
        self.is_portable = portable_math is not None  # then it may hold nothing that is for CPUs or LLVM only
        self.routine, self.interface = routine, interface
        self.memory: dict[Tensor, ir.Value] = {}

    def symbol(self, symbol: Symbol) -> Value:
        raise AssertionError("a kernel's sizes are all arguments")

    def is_changing(self, value: Scalar) -> bool:
        while value.op in (Opcode.CAST, Opcode.NE):
            value = value.args[0]
        return value.op is Opcode.LOAD and (
            isinstance(tensor_of(value), Private) or tensor_of(value) in self.routine.outputs
        )

    def after_division(self, quotient: Value) -> Value:
        """Where LLVM sees such a division in an address, it computes all of that address in the innermost loop."""
        return quotient if quotient.lanes or self.is_portable else Value(opaque(quotient.ir))

    def _in_memory(self, dtype: dtypes.DType) -> dtypes.DType:
        return dtypes.uint8 if dtype is dtypes.bool_ else dtype

    def emit(self, name: str) -> None:
        interface, index = self.interface, ir.IndexType.get()
        with self.scope(entry := entry_point(name, interface, self.is_portable)):
            arguments = iter(entry.arguments)
            parameters: list[Tensor | Symbol] = [*interface.inputs, *interface.updated, *interface.symbols]
            for parameter in [*parameters, *interface.fresh]:
                if isinstance(parameter, Symbol):
                    self.known[parameter] = self._given_size(arguments)
                else:
                    element = self.math.type(self._in_memory(parameter.dtype))
                    self.memory[parameter] = self._bound(next(arguments), element)
            for tensor in interface.privates:
                self.memory[tensor] = self._allocate(tensor)
            workgroup = Var(product(self.routine.shape))
            number = one("stream.dispatch.workgroup.id", index, dimension=ir.IntegerAttr.get(index, 0))
            self.known[workgroup] = Value(as_int64(number))
            for axis, at in zip(self.routine.axes, unflatten(workgroup.index, self.routine.shape), strict=True):
                self.known[axis] = self.size(at)
            self._body(self.routine.body)
            make("func.return")

    def _given_size(self, arguments: Iterator[ir.Value]) -> Value:
        if not self.interface.is_command:
            return Value(as_int64(next(arguments)))
        low, high = (Value(one("arith.extui", self.math.type(dtypes.int64), next(arguments))) for _ in range(2))
        high = self.math.apply(Opcode.SHL, dtypes.int64, high, self.size(32))
        return self.math.apply(Opcode.OR, dtypes.int64, low, high)

    def _bound(self, binding: ir.Value, element: ir.Type) -> ir.Value:
        shape, index = [ir.ShapedType.get_dynamic_size()], ir.IndexType.get()
        if not self.is_portable:
            memref = ir.MemRefType.get(shape, element)
            return one("stream.binding.subspan", memref, binding, index_constant(0), index_constant(_UNBOUNDED))
        # VMVX and Vulkan need a type that says whether the offset is 0, so it is a 0 that the compiler cannot see.
        zero = one("stream.dispatch.workgroup.id", index, dimension=ir.IntegerAttr.get(index, 1))
        offset = one("arith.muli", index, zero, index_constant(64))
        memref = ir.MemRefType.get(shape, element, ir.Attribute.parse("strided<[1], offset: ?>"))
        return one("stream.binding.subspan", memref, binding, offset, index_constant(_UNBOUNDED_IN_32_BITS))

    def _allocate(self, tensor: Tensor) -> ir.Value:
        small = tensor.numel * tensor.dtype.bytes <= _LARGEST_ON_STACK
        space = None if small else ir.Attribute.parse("#iree_codegen.workgroup_local")
        memref = ir.MemRefType.get([tensor.numel], self.math.type(self._in_memory(tensor.dtype)), memory_space=space)
        sizes = segments(0, 0)
        return one(
            "memref.alloca" if small else "memref.alloc", memref, alignment=integer(64), operandSegmentSizes=sizes
        )

    def _index(self, size: Size) -> ir.Value:
        return self._remembered(("as index", size), lambda _: Value(as_index(self.size(size).ir))).ir

    def _is_uniform(self, size: Size) -> bool:
        return not any(self.known[variable].lanes for variable in variables_of(size))

    def load(self, value: Scalar) -> Value:
        dtype = self._in_memory(value.dtype)
        loaded = self._load(self.memory[tensor_of(value)], value.sizes[0], dtype)
        return (
            loaded if dtype is value.dtype else self.math.apply(Opcode.NE, dtype, loaded, self.math.constant(0, dtype))
        )

    def _load(self, memory: ir.Value, address: Size, dtype: dtypes.DType) -> Value:
        element = self.math.type(dtype)
        if self._is_uniform(address):
            return Value(one("memref.load", element, memory, self._index(address)))
        first, step, lanes = self.linear_in_lanes(address) or (0, None, self.size(address).lanes)
        vector = self.math.type(dtype, lanes)
        if self.mask is not None:
            ignored = self.math.constant(0, dtype, lanes).ir
            if step == 1:
                return Value(one("vector.maskedload", vector, memory, self._index(first), self.mask.ir, ignored), lanes)
            operands = memory, self._index(0), self.size(address).ir, self.mask.ir, ignored
            return Value(one("vector.gather", vector, *operands), lanes)
        if step == 1:
            return Value(one("vector.load", vector, memory, self._index(first)), lanes)
        if picked := self._picked(memory, address, dtype):
            return picked
        elements = [one("memref.load", element, memory, place) for place in self._places(address)]
        return Value(one("vector.from_elements", vector, *elements), lanes)

    def _picked(self, memory: ir.Value, address: Size, dtype: dtypes.DType) -> Value | None:
        """Lanes that lie close together in a fixed pattern, as whole vectors that are then shuffled."""
        lane, *others = (variable for variable in variables_of(address) if self.known[variable].lanes)
        if others or not isinstance(lane, Var):
            return None
        lanes, first, gaps = fixed(lane.extent), Rewriter({lane: 0}).size(address), [0]
        for number in range(1, lanes):
            gap = Rewriter({lane: number}).size(address) - first
            if not isinstance(gap, int) or abs(gap) >= lanes * min(_MOST_SHUFFLES, lanes // 2):
                return None
            gaps.append(gap)
        span = max(gaps) - min(gaps) + 1
        if span == 1:
            return None
        width = min(lanes, 1 << (span.bit_length() - 1))
        vector, result, done = self.math.type(dtype, lanes), None, min(gaps)
        for start in range(min(gaps), max(gaps) + 1, width):
            start = min(start, max(gaps) + 1 - width)  # nothing is read beyond the last lane's element
            part = one("vector.load", self.math.type(dtype, width), memory, self._index(first + start))
            mask = [
                number if gap < done else lanes + gap - start if gap < start + width else -1
                for number, gap in enumerate(gaps)
            ]
            earlier = self.math.constant(0, dtype, lanes).ir if result is None else result
            result, done = (
                one("vector.shuffle", vector, earlier, part, mask=ir.DenseI64ArrayAttr.get(mask)),
                start + width,
            )
        return Value(result, lanes)

    def _places(self, address: Size) -> list[ir.Value]:
        """Each lane's address."""
        linear = self.linear_in_lanes(address)
        if linear is None:
            vector = self.size(address)
            return [as_index(self.math.lane(vector, dtypes.int64, lane).ir) for lane in range(vector.lanes)]
        first, step, lanes = linear
        offsets = (self.size(step * lane) for lane in range(lanes))
        return [as_index(self.math.apply(Opcode.ADD, dtypes.int64, self.size(first), offset).ir) for offset in offsets]

    def _store(self, place: Scalar, value: Value) -> None:
        memory, (address,), dtype = self.memory[tensor_of(place)], place.sizes, self._in_memory(place.dtype)
        value = value if dtype is place.dtype else self.math.cast(value, place.dtype, dtype)
        if self._is_uniform(address):
            assert value.lanes <= 1, "lanes store to one address"
            value = self.math.lane(value, dtype, 0) if value.lanes else value
            make("memref.store", [value.ir, memory, self._index(address)])
        elif (linear := self.linear_in_lanes(address)) and linear[1] == 1:
            make("vector.store", [self.math.widened(value, dtype, linear[2]).ir, memory, self._index(linear[0])])
        else:
            for lane, index in enumerate(self._places(address)):
                make("memref.store", [self.math.lane(value, dtype, lane).ir, memory, index])

    def _body(self, body: Sequence[Statement]) -> list[Value]:
        for statement in body:
            self._statement(statement)
        return []

    def _region(self, region: ir.Region, body: Sequence[Statement]) -> None:
        with self.scope(region.blocks.append()):
            self._body(body)
            make("scf.yield")

    def _statement(self, statement: Statement) -> None:
        values, bodies = statement.values, statement.bodies
        match statement.kind:
            case Action.STORE:
                self._store(values[0], self(values[1]))
            case Action.BIND:
                self.known[values[0].identity] = self(values[1])
            case Action.RAISE:
                old, counter, least = values
                operands = self(least).ir, self.memory[tensor_of(counter)], self._index(counter.sizes[0])
                kind = ir.Attribute.parse(f"{AtomicRMWKind.maxs.value} : i64")
                self.known[old.identity] = Value(one("memref.atomic_rmw", operands[0].type, *operands, kind=kind))
            case Action.LET:
                self.known[statement.variable] = self(values[0])
            case Action.HOIST:
                self.hoist(values)
            case Action.PREFETCH:
                flags = {"isWrite": ir.BoolAttr.get(bool(values[2].number)), "isDataCache": ir.BoolAttr.get(True)}
                place = [self.memory[tensor_of(values[0])], self._index(values[0].sizes[0])]
                make("memref.prefetch", place, localityHint=integer(int(values[1].number), 32), **flags)
            case Action.LOOP if statement.variable:
                self.loop(statement.variable, self(values[0]), [], lambda: self._body(bodies[0]))
            case Action.LANES if statement.variable:
                with self.scope():
                    self.bind_lanes(statement.variable)
                    self._body(bodies[0])
            case Action.IF if values[0].op is Opcode.CONST:
                with self.scope():
                    self._body(bodies[not values[0].number])
            case Action.IF:
                choice = make("scf.if", [self(values[0]).ir], [], 2)
                for region, body in zip(choice.regions, bodies, strict=True):
                    self._region(region, body)
            case Action.WHILE:
                before, after = make("scf.while", [], [], 2).regions
                with self.scope(before.blocks.append()):
                    self._body(bodies[0])
                    make("scf.condition", [self(values[0]).ir])
                self._region(after, bodies[1])


def kernel_name(step: Dispatch, number: int) -> str:
    return f"{re.sub(r'[^A-Za-z0-9]+', '_', step.kind)}_{number}"


@contextlib.contextmanager
def executable(name: str, entry_points: Iterable[str]) -> Iterator[None]:
    """The caller adds a function for each entry point. Their workload is the number of workgroups."""
    made = make("stream.executable", (), (), 1, sym_name=text(name), sym_visibility=text("private"))
    with ir.InsertionPoint(made.regions[0].blocks.append()):
        for each in entry_points:
            function_ref = ir.FlatSymbolRefAttr.get(each)
            export = make("stream.executable.export", (), (), 1, sym_name=text(each), function_ref=function_ref)
            with ir.InsertionPoint(count := export.regions[0].blocks.append(ir.IndexType.get())):
                make("stream.return", [count.arguments[0], *[index_constant(1)] * 2])
        with ir.InsertionPoint(make("builtin.module", (), (), 1).regions[0].blocks.append()):
            yield
        make("stream.executable.end")


def entry_point(name: str, interface: Interface, is_portable: bool = False) -> ir.Block:
    """A kernel's function, and its empty body."""
    binding, index = ir.Type.parse("!stream.binding"), ir.IndexType.get()
    leading = len(interface.inputs) + len(interface.updated)
    size = [ir.IntegerType.get_signless(32)] * 2 if interface.is_command else [index]
    types = [binding] * leading + size * len(interface.symbols) + [binding] * len(interface.fresh)
    return function(name, types, [], **{} if is_portable else {"translation_info": ir.Attribute.parse(_NO_PIPELINE)})


def emit_executable(name: str, routine: Routine, interface: Interface, portable_math: Arithmetic | None) -> None:
    """An executable and its entry point, both called `name`."""
    with executable(name, [name]):
        _Kernel(routine, interface, portable_math).emit(name)
