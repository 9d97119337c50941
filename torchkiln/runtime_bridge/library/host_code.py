"""Translates the host's functions from IREE's stream dialect to C.

Commands run in the order in which they are queued, so timepoints need no code. A function takes its arguments from the
first of the call's values and leaves its results there, and so do blocks. Its own buffers have further places.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from iree.compiler import ir

from torchkiln.common.mlir_names import ZEROS
from torchkiln.runtime_bridge.library import c_text, flow, numbers

PIECE = "torchkiln.piece"  # on a constant: its name in the archive of constants
STATE_IS_A_CACHE = "torchkiln.state_is_a_cache"  # on a module whose failed calls need not restore what they wrote

_CHECK = re.compile(r"torchkiln:(?:index|value):(.*):torchkiln", re.DOTALL)
_WRITES = 2  # among the bits of a binding's access
# These give timepoints, devices, or what only IREE's own checks of the arguments read.
_WITHOUT_EFFECT = re.compile(
    r"stream\.(timepoint\.(immediate|join)|cmd\.(flush|invalidate|discard)|yield|resource\.dealloca)"
    r"|hal\.(devices\.get|element_type|encoding_type|buffer_view\.assert)"
)


@dataclass(frozen=True)
class Kernel:
    number: int
    count: ir.Block  # from its workload to its number of workgroups


@dataclass(frozen=True)
class Buffer:
    address: str
    place: int | None = None  # of the value that keeps it alive, unless it lives as long as the model
    size: str = "0ull"

    @property
    def block(self) -> str:
        return "NULL" if self.place is None else f"v[{self.place}].block"

    def at(self, offset: str) -> Buffer:
        return self if offset == "0ull" else replace(self, address=f"{self.address} + {offset}")


def _is_buffer(type_: ir.Type) -> bool:
    return str(type_).startswith(("!stream.resource", "!hal.buffer_view"))


def _ops(block: ir.Block) -> list[ir.Operation]:
    return [view.operation for view in block.operations]


def _groups(op: ir.Operation) -> list[list[ir.Value]]:
    operands = iter(op.operands)
    return [list(itertools.islice(operands, size)) for size in op.attributes["operandSegmentSizes"]]


def _global_name(op: ir.Operation) -> str:
    return op.attributes["global"].value


class Program:
    """One target's functions. Their names in C start with `prefix`."""

    def __init__(self, module: ir.Operation, kernels: dict[str, Kernel], prefix: str) -> None:
        self.kernels, self.prefix = kernels, prefix
        top = _ops(module.regions[0].blocks[0])
        declared = [op for op in top if op.name == "util.global"]
        self.globals = {op.attributes["sym_name"].value: number for number, op in enumerate(declared)}
        self.pieces: dict[tuple[str, str], int] = {}  # by "constant" or "parameter", and its name
        self._initial_values = [
            f"  call->model->globals[{number}].number = {numbers.literal(op.attributes['initial_value'])};"
            for number, op in enumerate(declared)
            if "initial_value" in op.attributes and numbers.is_number(op.attributes["type"].value)
        ]
        self._initializers = [op for op in top if op.name == "util.initializer"]
        self._named = {op.attributes["sym_name"].value: op for op in top if op.name == "util.func"}
        self._functions = [*self._named.values(), *self._initializers]
        self.numbers = {name: number for number, name in enumerate(self._named, 1)}
        inner = [op for each in self._named.values() for block in each.regions[0].blocks for op in _ops(block)]
        self.changing = {_global_name(op) for op in inner if op.name == "util.global.store"}
        # IREE states sizes, but for that of a buffer behind a barrier. Values then carry theirs as their number.
        self.asks_for_sizes = any(op.name == "stream.resource.size" for op in inner)
        self.undoes_writes = bool(self.changing) and STATE_IS_A_CACHE not in module.attributes
        passed = [len(block.arguments) for each in self._functions for block in each.regions[0].blocks]
        self.value_count = max([2, *passed, *(len(op.operands) for op in inner if op.name == "util.return")])

    def piece(self, kind: str, name: str) -> Buffer:
        number = self.pieces.setdefault((kind, name), len(self.pieces))
        return Buffer(f"call->model->pieces[{self.prefix}_pieces[{number}]]")

    def source(self) -> str:
        """The functions. Number 0 runs the initializers."""
        names = [f"{self.prefix}_{number}" for number in range(len(self._functions) + 1)]
        lines = [f"static Function {name};" for name in names]
        calls = " && ".join(f"{name}(call)" for name in names[len(self._named) + 1 :]) or "(void)call, true"
        lines += ["", f"static bool {names[0]}(Call *call) {{", *self._initial_values, f"  return {calls};", "}"]
        for name, title, op in itertools.zip_longest(names[1:], self._named, self._functions):
            lines += ["", c_text.comment(title or "An initializer") + f"static bool {name}(Call *call) {{"]
            lines += [*_Function(self, op).lines(), "}"]
        return "\n".join(lines) + "\n"


class _Function:
    def __init__(self, program: Program, op: ir.Operation) -> None:
        self._program, self._op = program, op
        self._known: dict[ir.Value, Any] = {}  # a number's expression, a Buffer, or the bytes of a text
        self._number_count = 0
        self._blocks: dict[ir.Block, flow.Block] = {}
        self._pending: list[ir.Block] = []
        self._block = flow.Block()
        self._is_concurrent = False  # whether the next command may run beside the last

    def lines(self) -> Iterator[str]:
        entry = self._reach(self._op.regions[0].blocks[0])
        while self._pending:  # A block is reached only after those that define what it uses.
            block = self._pending.pop()
            self._block = self._blocks[block]
            self._receive(block.arguments)
            self._translate(block)
        yield "  Value *v = call->values, *g = call->model->globals;"
        yield "  Kernel *const *k = call->model->kernels;"
        yield f"  uint64_t n[{self._number_count + 1}];"
        yield "  (void)v, (void)g, (void)k, (void)n;"
        yield from flow.body(entry)

    def _reach(self, block: ir.Block) -> flow.Block:
        if block not in self._blocks:
            self._blocks[block] = flow.Block()
            self._pending.append(block)
        return self._blocks[block]

    def _translate(self, block: ir.Block) -> None:
        for op in _ops(block):
            if self._block.fails:
                return
            if handler := _HANDLERS.get(op.name):
                handler(self, op)
            elif op.name.startswith(("arith.", "math.")) or op.name == "util.align":
                self._arithmetic(op)
            elif not _WITHOUT_EFFECT.fullmatch(op.name):
                raise NotImplementedError(f"a library's host code has no {op.name}")

    def _all(self, values: Sequence[ir.Value]) -> list[Any]:
        return [self._known.get(value) for value in values]

    def _emit(self, text: str, *used: Buffer, defines: Buffer | None = None) -> None:
        uses, defined = (frozenset(b.place for b in each if b and b.place is not None) for each in (used, [defines]))
        self._block.statements.append(flow.Statement(text, uses, defined))

    def _try(self, function: str, arguments: Sequence[object], *used: Buffer, defines: Buffer | None = None) -> None:
        call = f"{function}({', '.join(['call', *map(str, arguments)])})"
        self._emit(f"if (!{call}) return false;", *used, defines=defines)

    def _new_number(self, value: ir.Value, expression: str | None = None, *used: Buffer) -> str:
        name = self._known[value] = f"n[{self._number_count}]"
        self._number_count += 1
        if expression:
            self._emit(f"{name} = {expression};", *used)
        return name

    def _new_buffer(self, value: ir.Value, size: str | None = None) -> Buffer:
        place = self._program.value_count
        self._program.value_count += 1
        buffer = self._known[value] = Buffer(f"v[{place}].data", place, size or f"v[{place}].number")
        return buffer

    def _share(self, place: int | None, value: ir.Value) -> str:
        buffer = self._known[value]
        shape = f"v[{place}] = v[{buffer.place}], " if str(value.type) == "!hal.buffer_view" else ""
        size = f"v[{place}].number = {buffer.size}, " * self._program.asks_for_sizes
        return f"{shape}{size}kiln_rt_share(&v[{place}], {buffer.block}, {buffer.address})"

    def _pass(self, values: Sequence[ir.Value]) -> None:
        for place, value in enumerate(values):
            if _is_buffer(value.type):
                self._emit(f"{self._share(place, value)};", self._known[value])
            elif numbers.is_number(value.type):
                self._emit(f"v[{place}].number = {self._known[value]};")

    def _receive(self, values: Sequence[ir.Value]) -> None:
        for place, value in enumerate(values):
            if _is_buffer(value.type):
                buffer = self._new_buffer(value)
                self._emit(f"kiln_rt_move(&v[{buffer.place}], &v[{place}]);", defines=buffer)
            elif numbers.is_number(value.type):
                self._new_number(value, f"v[{place}].number")

    def _jump(self, *choices: tuple[str, ir.Block, Sequence[ir.Value]]) -> None:
        source = self._block
        for condition, target, arguments in choices:
            self._block = flow.Block(successors=[("", self._reach(target))])
            source.successors.append((condition, self._block))
            self._pass(arguments)

    def _branch(self, op: ir.Operation) -> None:
        self._jump(("", op.successors[0], list(op.operands)))

    def _conditional_branch(self, op: ir.Operation) -> None:
        (test,), if_true, if_false = _groups(op)
        condition, (yes, no) = self._known[test], op.successors
        if condition == "1ull":  # as when a constant is mapped
            self._jump(("", yes, if_true))
        else:
            self._jump((condition, yes, if_true), ("", no, if_false))

    def _switch(self, op: ir.Operation) -> None:
        (flag,), default_arguments, case_arguments = _groups(op)
        default, *targets = op.successors
        values, rest = op.attributes["case_values"] if targets else [], iter(case_arguments)
        cases = [
            (
                f"{self._known[flag]} == {value % 2 ** numbers.width_of(flag.type)}ull",
                target,
                [next(rest) for _ in range(n)],
            )
            for value, target, n in zip(list(values), targets, op.attributes["case_operand_segments"])
        ]
        self._jump(*cases, ("", default, default_arguments))

    def _return(self, op: ir.Operation) -> None:
        self._pass(list(op.operands))

    def _call(self, op: ir.Operation) -> None:
        self._pass(list(op.operands))
        self._try(f"{self._program.prefix}_{self._program.numbers[op.attributes['callee'].value]}", [])
        self._receive(list(op.results))

    def _check(self, op: ir.Operation) -> None:
        attribute = "msg" if op.name == "cf.assert" else "message"
        message = op.attributes[attribute].value if attribute in op.attributes else "a check has failed"
        message = found[1] if (found := _CHECK.fullmatch(message)) else message
        failure = f"return kiln_rt_fail(call, {c_text.string(message)});"
        status = "!" * (op.name == "cf.assert") + self._known[op.operands[0]]
        if re.fullmatch(r"[1-9]\d*ull", status):
            self._block.ending, self._block.fails = failure, True
        else:
            self._emit(f"if ({status}) {failure}")

    def _arithmetic(self, op: ir.Operation) -> None:
        operands, result = self._all(op.operands), op.results[0]
        if op.name == "arith.constant":
            self._known[result] = numbers.literal(op.attributes["value"])
        elif _is_buffer(result.type):  # a select
            chosen = self._new_buffer(result)
            yes, no = (self._share(chosen.place, value) for value in list(op.operands)[1:])
            self._emit(f"if ({operands[0]}) {yes};\n  else {no};", *operands[1:], defines=chosen)
        elif numbers.is_number(result.type):
            if (expression := numbers.expression(op, operands)) == operands[0]:
                self._known[result] = expression
            else:
                self._new_number(result, expression)

    def _same(self, op: ir.Operation) -> None:
        self._known.update(zip(op.results, self._all(op.operands)))

    def _undefined(self, op: ir.Operation) -> None:
        self._known[op.result] = "0ull" if numbers.is_number(op.result.type) else Buffer("(char *)call")

    def _query(self, op: ir.Operation) -> None:
        if op.attributes["key"].value != "concurrency":
            raise NotImplementedError(f"a library's host code cannot ask a device for {op.attributes['key']}")
        self._known[op.results[0]] = "1ull"
        self._new_number(op.results[1], "(uint64_t)call->model->threads")

    def _load_global(self, op: ir.Operation) -> None:
        source = f"g[{self._program.globals[_global_name(op)]}]"
        if numbers.is_number(op.result.type):
            self._new_number(op.result, f"{source}.number")
        elif _is_buffer(op.result.type):
            if _global_name(op) in self._program.changing or self._op.name == "util.initializer":
                buffer = self._new_buffer(op.result)
                size = f"{buffer.size} = {source}.number, " * self._program.asks_for_sizes
                self._emit(f"{size}kiln_rt_share(&v[{buffer.place}], {source}.block, {source}.data);", defines=buffer)
            else:  # Calls on several threads share it, so they must not count themselves among its users.
                self._known[op.result] = Buffer(f"{source}.data", size=f"{source}.number")

    def _store_global(self, op: ir.Operation) -> None:
        target, value = f"&g[{self._program.globals[_global_name(op)]}]", self._known.get(op.operands[0])
        if isinstance(value, Buffer):
            self._try("kiln_rt_store", [target, value.block, value.address, value.size], value)
        elif value is not None:
            self._try("kiln_rt_store", [target, "NULL", "NULL", value])

    def _dimension(self, op: ir.Operation) -> None:
        view = self._known[op.operands[0]]
        self._new_number(op.result, f"(uint64_t)v[{view.place}].shape[{op.attributes['index'].value}]", view)

    def _export(self, op: ir.Operation) -> None:
        source, *sizes = self._all(op.operands)
        tensor, dynamic = op.attributes["source_encoding"].value, iter(sizes)
        view = self._new_buffer(op.result)
        self._emit(f"{self._share(view.place, op.operands[0])};", source, defines=view)
        for axis, size in enumerate(tensor.shape):
            size = f"(int64_t){next(dynamic)}" if tensor.is_dynamic_dim(axis) else size
            self._emit(f"v[{view.place}].shape[{axis}] = {size};", view)

    def _allocate(self, op: ir.Operation) -> None:
        is_kept = re.search("external|variable|constant", str(op.results[0].type))
        is_cleared = ZEROS in op.attributes or (op.name.endswith("alloc") and "uninitialized" not in op.attributes)
        self._allocation(op.results[0], op.operands[0], "ZEROS" if is_cleared else "KEPT" if is_kept else "SCRATCH")

    def _allocation(self, value: ir.Value, size: ir.Value, purpose: str) -> Buffer:
        buffer = self._new_buffer(value, self._known[size])
        self._try("kiln_rt_allocate", [f"&v[{buffer.place}]", self._known[size], purpose], defines=buffer)
        return buffer

    def _subview(self, op: ir.Operation) -> None:
        source, _, offset, size = self._all(op.operands)
        self._known[op.result] = replace(source.at(offset), size=size)

    def _import(self, op: ir.Operation) -> None:
        view, *_, size = self._all(op.operands)
        self._known[op.result] = replace(view, size=size)

    def _size(self, op: ir.Operation) -> None:
        buffer = self._known[op.operands[0]]
        self._new_number(op.result, buffer.size, buffer)

    def _read(self, op: ir.Operation) -> None:
        source, _, offset = self._all(op.operands)
        name, width = self._new_number(op.result), numbers.width_of(op.result.type)
        self._try("kiln_rt_read", [f"&{name}", source.at(offset).address, -(-width // 8)], source)
        if width % 8:
            self._emit(f"{name} &= {2**width - 1}u;")

    def _write(self, op: ir.Operation) -> None:
        target, _, offset, value = self._all(op.operands)
        size = -(-numbers.width_of(op.operands[3].type) // 8)
        self._command("kiln_rt_fill", [target.at(offset).address, size, value, size], target)

    def _constant(self, op: ir.Operation) -> None:
        if PIECE in op.attributes:
            self._known[op.result] = self._program.piece("constant", op.attributes[PIECE].value)
        else:
            self._known[op.result] = op.attributes["value"].value_bytes

    def _map(self, op: ir.Operation) -> None:
        source, offset, size = self._all(op.operands)
        self._known[op.results[0]] = "1ull" if "constant" in str(op.results[1].type) else "0ull"
        self._known[op.results[1]] = replace(source.at(offset), size=size)

    def _file(self, op: ir.Operation) -> None:
        source, _, offset, _ = self._all(op.operands)
        self._known[op.result] = source.at(offset)

    def _read_file(self, op: ir.Operation) -> None:
        source, source_offset, target, _, offset, length, *_ = self._all(op.operands)
        self._copy_bytes(target.at(offset), source.at(source_offset), length)

    def _parameter(self, key: ir.Value, offset: ir.Value) -> Buffer:
        return self._program.piece("parameter", self._known[key].decode()).at(self._known[offset])

    def _load_parameters(self, op: ir.Operation) -> None:
        _, keys, offsets, sizes, _ = _groups(op)
        for result, key, offset, size in zip(op.results, keys, offsets, sizes):
            source = self._known[result] = replace(self._parameter(key, offset), size=self._known[size])
            if "constant" not in str(result.type):
                self._copy_bytes(self._allocation(result, size, "KEPT"), source, self._known[size])

    def _gather_parameters(self, op: ir.Operation) -> None:
        _, keys, source_offsets, (target,), _, offsets, lengths, _ = _groups(op)
        for key, source_offset, offset, length in zip(keys, source_offsets, self._all(offsets), self._all(lengths)):
            self._copy_bytes(self._known[target].at(offset), self._parameter(key, source_offset), length)

    def _execute(self, op: ir.Operation) -> None:
        resources, sizes, _ = _groups(op)
        block = op.regions[0].blocks[0]
        for inside, outside, size in zip(block.arguments, resources, self._all(sizes)):
            buffer = self._known[inside] = self._known[outside]
            producer = outside.owner
            is_new = not isinstance(producer, ir.Block) and "alloc" in producer.operation.name
            if self._program.undoes_writes and buffer.place is not None and not is_new and _is_written(inside):
                self._try("kiln_rt_will_write", [buffer.block, buffer.address, size], buffer)
        self._translate(block)

    def _serial(self, op: ir.Operation) -> None:
        self._translate(op.regions[0].blocks[0])

    def _concurrent(self, op: ir.Operation) -> None:
        follows_a_command = False
        for child in _ops(op.regions[0].blocks[0]):
            if handler := _HANDLERS.get(child.name):
                self._is_concurrent = follows_a_command and not child.regions
                handler(self, child)
                follows_a_command = not child.regions
            elif not _WITHOUT_EFFECT.fullmatch(child.name):
                raise NotImplementedError(f"a library's host code has no {child.name}")

    def _command(self, function: str, arguments: Sequence[object], *used: Buffer) -> None:
        self._try(function, ["true" if self._is_concurrent else "false", *arguments], *used)
        self._is_concurrent = False

    def _copy_bytes(self, target: Buffer, source: Buffer, length: str) -> None:
        self._command("kiln_rt_copy", [target.address, source.address, length], target, source)

    def _copy(self, op: ir.Operation) -> None:
        source, _, source_offset, target, _, offset, length = self._all(op.operands)
        self._copy_bytes(target.at(offset), source.at(source_offset), length)

    def _fill(self, op: ir.Operation) -> None:
        target, _, offset, length, value = self._all(op.operands)
        width = -(-numbers.width_of(op.operands[4].type) // 8)
        self._command("kiln_rt_fill", [target.at(offset).address, length, value, width], target)

    def _dispatch(self, op: ir.Operation) -> None:
        workload, constants, resources, _, offsets, _ = map(self._all, _groups(op))
        kernel = self._program.kernels[op.attributes["entry_points"][0].value[-1]]
        self._known.update(zip(list(kernel.count.arguments)[1:], workload))  # the first is the device
        *ops, end = _ops(kernel.count)
        for each in ops:
            _HANDLERS.get(each.name, _Function._arithmetic)(self, each)
        counts, constants = ([_narrowed(number) for number in each] for each in (self._all(end.operands), constants))
        bindings = [buffer.at(offset).address for buffer, offset in zip(resources, offsets, strict=True)]
        arguments = [f"k[{kernel.number}]", *counts, len(bindings), len(constants), *bindings, *constants]
        self._command("kiln_rt_dispatch", arguments, *resources)


def _narrowed(number: str) -> str:
    return f"{int(number[:-3]) % 2**32}u" if number.endswith("ull") else f"(uint32_t){number}"


def _is_written(resource: ir.Value) -> bool:
    for use in resource.uses:
        op = use.owner.operation
        if op.name == "stream.cmd.dispatch":
            workload, constants, *_ = op.attributes["operandSegmentSizes"]
            if op.attributes["resource_accesses"][use.operand_number - workload - constants].value & _WRITES:
                return True
        elif op.name != "stream.cmd.copy" or use.operand_number:
            return True
    return False


_HANDLERS: dict[str, Callable[[_Function, ir.Operation], None]] = {
    "cf.br": _Function._branch,
    "cf.cond_br": _Function._conditional_branch,
    "cf.switch": _Function._switch,
    "cf.assert": _Function._check,
    "util.return": _Function._return,
    "util.call": _Function._call,
    "util.status.check_ok": _Function._check,
    "util.global.load": _Function._load_global,
    "util.global.store": _Function._store_global,
    "util.buffer.constant": _Function._constant,
    "util.optimization_barrier": _Function._same,
    "util.assume.int": _Function._same,
    "util.null": _Function._undefined,
    "ub.poison": _Function._undefined,
    "hal.device.query": _Function._query,
    "hal.buffer_view.dim": _Function._dimension,
    "stream.tensor.import": _Function._import,
    "stream.tensor.export": _Function._export,
    "stream.timepoint.await": _Function._same,
    "stream.resource.alloc": _Function._allocate,
    "stream.resource.alloca": _Function._allocate,
    "stream.resource.subview": _Function._subview,
    "stream.resource.size": _Function._size,
    "stream.resource.load": _Function._read,
    "stream.resource.store": _Function._write,
    "stream.resource.try_map": _Function._map,
    "stream.file.constant": _Function._file,
    "stream.file.read": _Function._read_file,
    "stream.cmd.parameter.load": _Function._load_parameters,
    "stream.cmd.parameter.read": _Function._gather_parameters,
    "stream.cmd.parameter.gather": _Function._gather_parameters,
    "stream.cmd.execute": _Function._execute,
    "stream.cmd.serial": _Function._serial,
    "stream.cmd.concurrent": _Function._concurrent,
    "stream.cmd.copy": _Function._copy,
    "stream.cmd.fill": _Function._fill,
    "stream.cmd.dispatch": _Function._dispatch,
}
