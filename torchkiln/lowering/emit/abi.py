"""The module's boundary: a public function for each method."""

from __future__ import annotations

from collections.abc import Sequence

from iree.compiler import ir
from iree.compiler.passmanager import PassManager

from torchkiln.common.mlir_names import TUNED
from torchkiln.common.signature import state_key
from torchkiln.lowering.emit.builder import (
    encoding,
    function,
    index_constant,
    make,
    needs_encoding,
    one,
    tensor_type,
    text,
)
from torchkiln.lowering.emit.host import Globals, Host, load_global, store_global
from torchkiln.lowering.emit.portable.host import PortableGlobals
from torchkiln.lowering.emit.preparation import emit_preparation
from torchkiln.lowering.emit.state import as_callers_see, emit_state
from torchkiln.lowering.ir.program import Program
from torchkiln.lowering.ir.steps import Buffer, Plan, Steps

_NEEDS_DOUBLES = "this model computes in f64: give iree-compile --iree-input-demote-f64-to-f32=false"


def _types(buffers: Sequence[Buffer]) -> list[ir.Type]:
    return [tensor_type(buffer.dims, buffer.dtype) for buffer in buffers]


def _encodings(**lists: Sequence[Buffer]) -> dict[str, ir.Attribute]:
    """Tells IREE's tools which arguments and results are unsigned or 8-bit floats, which their types do not say."""

    def described(buffer: Buffer) -> ir.Attribute:
        seen = encoding(buffer.dims, buffer.dtype)
        return ir.DictAttr.get({"iree.abi.encoding": seen} if needs_encoding(buffer.dtype) else {})

    marked = {name: buffers for name, buffers in lists.items() if any(needs_encoding(b.dtype) for b in buffers)}
    return {name: ir.ArrayAttr.get([*map(described, buffers)]) for name, buffers in marked.items()}


def _keep_doubles() -> None:
    """IREE turns f64 into f32 by default, but refuses to if a declaration has an f64. Nothing calls this one."""
    signature = ir.TypeAttr.get(ir.FunctionType.get([ir.F64Type.get()], []))
    with ir.Location.file(_NEEDS_DOUBLES, 0, 0):
        make("func.func", (), (), 1, sym_name=text("keep.f64"), sym_visibility=text("private"), function_type=signature)


def _has_dynamic_sizes(block: Steps) -> bool:
    made = (buffer for step in block.steps for buffer in step.writes)
    inner = (each for step in block.steps for each in step.inner_blocks())
    return any(not isinstance(buffer.numel, int) for buffer in made) or any(map(_has_dynamic_sizes, inner))


def _method(host: Host, plan: Plan) -> None:
    method, planned = plan.function, plan.block
    inputs = list(map(as_callers_see, planned.arguments, method.argument_dtypes))
    outputs = list(map(as_callers_see, planned.results, method.result_dtypes))
    entry = function(method.name, _types(inputs), _types(outputs), **_encodings(arg_attrs=inputs, res_attrs=outputs))
    with host.scope(entry):
        # IREE replaces a tensor's size by an earlier value that it is said to equal, which would empty the checks.
        # So the sizes that define symbols, which stand first, are read last.
        sizes = {
            (place, axis): one("tensor.dim", ir.IndexType.get(), entry.arguments[place], index_constant(axis))
            for place, axis in reversed(dict.fromkeys(size[:2] for size in method.symbols.values()))
        }
        for symbol, source in method.symbols.items():
            host.bind_input_size(symbol, source, sizes[source[:2]])
        for value, outside, inside in zip(entry.arguments, inputs, planned.arguments, strict=True):
            host.known[inside] = host.retyped(value, outside, inside)
        for slot, buffer in plan.state.items():
            host.known[buffer] = load_global(state_key(slot), *_types([buffer]))
        results = host.run(planned)
        for slot, value in zip(method.state_written, results[len(outputs) :], strict=True):
            store_global(state_key(slot), value)
        make("func.return", list(map(host.returned, results, planned.results, outputs)))


def emit_module(program: Program, plans: Sequence[Plan]) -> tuple[ir.Module, dict[str, Host]]:
    """The module, and the emitter that wrote each method."""
    with ir.Context(), ir.Location.unknown():
        backend = program.backend
        shared = (
            PortableGlobals(program.name, backend.emulates_doubles) if backend.is_portable else Globals(program.name)
        )
        if not backend.is_portable:
            shared.module.operation.attributes[TUNED] = ir.UnitAttr.get()
        shared.has_dynamic_sizes = any(_has_dynamic_sizes(plan.block) for plan in plans)
        hosts = {plan.function.name: shared.host(plan.addressed) for plan in plans}
        with ir.InsertionPoint(shared.module.body):
            emit_preparation(shared, plans)
            for plan in plans:
                _method(hosts[plan.function.name], plan)
            emit_state(Host(shared), program)
            if backend.is_portable and not backend.emulates_doubles:
                _keep_doubles()
        if backend.is_portable:
            PassManager.parse("builtin.module(canonicalize,cse)").run(shared.module.operation)
    return shared.module, hosts
