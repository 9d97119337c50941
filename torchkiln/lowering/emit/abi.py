"""The module's boundary: a public function for each method, and state in globals with accessors."""

from __future__ import annotations

from collections.abc import Sequence

from iree.compiler import ir

from torchkiln.common.signature import state_key
from torchkiln.lowering.emit.arithmetic import Value
from torchkiln.lowering.emit.builder import as_int64, function, index_constant, make, one, tensor_type
from torchkiln.lowering.emit.host import Globals, Host, load_global
from torchkiln.lowering.ir.dtypes import DType, int64
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.program import Program
from torchkiln.lowering.ir.steps import Buffer, Plan
from torchkiln.lowering.ir.tensor import Constant, Tensor, real_parts


def _outside(buffer: Buffer, dtype: DType) -> Buffer:
    """How callers see a buffer: complex numbers are whole there."""
    return Buffer(buffer.dims[:-1], dtype) if dtype.is_complex else buffer


def _types(buffers: Sequence[Buffer]) -> list[ir.Type]:
    return [tensor_type(buffer.dims, buffer.dtype) for buffer in buffers]


def _store_global(name: str, value: ir.Value) -> None:
    make("util.global.store", [value], **{"global": ir.FlatSymbolRefAttr.get(name)})


def _state(host: Host, slot: int, initial: Tensor) -> None:
    parts = real_parts(initial)
    assert isinstance(parts, Constant)
    name, inside = state_key(slot), Buffer(parts.shape, parts.dtype)
    outside = _outside(inside, initial.dtype)
    (stored,), (seen,) = _types([inside]), _types([outside])
    host.shared.declare(name, parts.array, stored, mutable=True)
    with host.scope(function(f"state.get.{slot}", [], [seen])):
        make("func.return", [host.retyped(load_global(name, stored), inside, outside)])
    setter = function(f"state.set.{slot}", [seen], [])
    with host.scope(setter):
        _store_global(name, host.retyped(setter.arguments[0], outside, inside))
        make("func.return")


def _method(host: Host, plan: Plan) -> None:
    method, planned = plan.function, plan.block
    inputs = list(map(_outside, planned.arguments, method.argument_dtypes))
    outputs = list(map(_outside, planned.results, method.result_dtypes))
    entry = function(method.name, _types(inputs), _types(outputs))
    with host.scope(entry):
        for symbol, (place, axis, factor, offset) in method.symbols.items():
            size = Value(as_int64(one("tensor.dim", ir.IndexType.get(), entry.arguments[place], index_constant(axis))))
            shifted = host.math.apply(Opcode.SUB, int64, size, host.size(offset))
            host.known[symbol] = host.math.apply(Opcode.DIV, int64, shifted, host.size(factor))
        for value, outside, inside in zip(entry.arguments, inputs, planned.arguments, strict=True):
            host.known[inside] = host.retyped(value, outside, inside)
        for slot, buffer in plan.state.items():
            host.known[buffer] = load_global(state_key(slot), *_types([buffer]))
        results = host.run(planned)
        for slot, value in zip(method.state_written, results[len(outputs) :], strict=True):
            _store_global(state_key(slot), value)
        make("func.return", list(map(host.retyped, results, planned.results, outputs)))


def emit_module(program: Program, plans: Sequence[Plan]) -> tuple[ir.Module, dict[str, Host]]:
    """The module, and the emitter that wrote each method."""
    with ir.Context(), ir.Location.unknown():
        shared = Globals(program.name)
        hosts = {plan.function.name: Host(shared, plan.addressed) for plan in plans}
        with ir.InsertionPoint(shared.module.body):
            for plan in plans:
                _method(hosts[plan.function.name], plan)
            for slot, initial in sorted(program.state.items()):
                _state(Host(shared), slot, initial)
    return shared.module, hosts
