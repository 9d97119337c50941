"""The module's boundary: a public function for each method."""

from __future__ import annotations

from collections.abc import Sequence

from iree.compiler import ir

from torchkiln.common.signature import state_key
from torchkiln.lowering.emit.arithmetic import Value
from torchkiln.lowering.emit.builder import as_int64, function, index_constant, make, one, tensor_type
from torchkiln.lowering.emit.host import Globals, Host, load_global, store_global
from torchkiln.lowering.emit.preparation import emit_preparation
from torchkiln.lowering.emit.state import as_callers_see, emit_state
from torchkiln.lowering.ir.dtypes import int64
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.program import Program
from torchkiln.lowering.ir.steps import Buffer, Plan


def _types(buffers: Sequence[Buffer]) -> list[ir.Type]:
    return [tensor_type(buffer.dims, buffer.dtype) for buffer in buffers]


def _method(host: Host, plan: Plan) -> None:
    method, planned = plan.function, plan.block
    inputs = list(map(as_callers_see, planned.arguments, method.argument_dtypes))
    outputs = list(map(as_callers_see, planned.results, method.result_dtypes))
    entry = function(method.name, _types(inputs), _types(outputs))
    with host.scope(entry):
        # IREE replaces a tensor's size by an earlier value that it is said to equal, which would empty the checks.
        # So the sizes that define symbols, which stand first, are read last.
        sizes = {
            (place, axis): one("tensor.dim", ir.IndexType.get(), entry.arguments[place], index_constant(axis))
            for place, axis in reversed(dict.fromkeys(size[:2] for size in method.symbols.values()))
        }
        for symbol, (place, axis, factor, offset) in method.symbols.items():
            size = Value(as_int64(sizes[place, axis]))
            shifted = host.math.apply(Opcode.SUB, int64, size, host.size(offset))
            host.known[symbol] = host.math.apply(Opcode.DIV, int64, shifted, host.size(factor))
        for value, outside, inside in zip(entry.arguments, inputs, planned.arguments, strict=True):
            host.known[inside] = host.retyped(value, outside, inside)
        for slot, buffer in plan.state.items():
            host.known[buffer] = load_global(state_key(slot), *_types([buffer]))
        results = host.run(planned)
        for slot, value in zip(method.state_written, results[len(outputs) :], strict=True):
            store_global(state_key(slot), value)
        make("func.return", list(map(host.retyped, results, planned.results, outputs)))


def emit_module(program: Program, plans: Sequence[Plan], is_tuned: bool) -> tuple[ir.Module, dict[str, Host]]:
    """The module, and the emitter that wrote each method."""
    with ir.Context(), ir.Location.unknown():
        shared = Globals(program.name)
        if is_tuned:  # it has no linalg, which lets our compiler process take a shortcut
            shared.module.operation.attributes["torchkiln.tuned"] = ir.UnitAttr.get()
        hosts = {plan.function.name: Host(shared, plan.addressed) for plan in plans}
        with ir.InsertionPoint(shared.module.body):
            emit_preparation(shared, plans)
            for plan in plans:
                _method(hosts[plan.function.name], plan)
            emit_state(Host(shared), program)
    return shared.module, hosts
