"""The driver: a forward walk over torch-dialect functions that calls each op's pattern."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from iree.compiler import ir

from torchkiln.common import size_expressions
from torchkiln.common.signature import Signature, state_key
from torchkiln.errors import Refusal, UnsupportedError
from torchkiln.lowering.conversion import symbols
from torchkiln.lowering.conversion.size_checks import SizeLimit, require_exported_sizes
from torchkiln.lowering.conversion.torch_dialect import (
    attribute_of,
    inline_literal,
    literal_key,
    op_name,
    origin_of,
    tensor_type,
)
from torchkiln.lowering.ir import dtypes
from torchkiln.lowering.ir.backend import Backend, current_backend
from torchkiln.lowering.ir.index import Size, Symbol, named
from torchkiln.lowering.ir.program import (
    Block,
    Branch,
    Function,
    InputSize,
    Parameter,
    Program,
    While,
    current_block,
    merged,
    setting,
)
from torchkiln.lowering.ir.tensor import (
    Node,
    Tensor,
    cast,
    compute,
    constant,
    current_nesting,
    current_origin,
    given,
    real_parts,
    size_from,
)
from torchkiln.lowering.registry import Op, Refused, find_pattern


class _Converter:
    def __init__(self, module: ir.Module, tensors: Mapping[str, np.ndarray], signature: Signature) -> None:
        self.methods = {method.name: method for method in signature.methods}
        functions = [op for op in module.body.operations if op.operation.name == "func.func"]
        self.functions: dict[str, Any] = {attribute_of(op, "sym_name"): op for op in functions}
        self.tensors = tensors
        self.literals: dict[str, Tensor] = {}
        self.refusals: list[Refusal] = []
        self.symbols: dict[str, Any] = {}
        self.limit = SizeLimit()

    def method(self, name: str) -> Function:
        function = self.functions[name]
        entry = function.regions[0].blocks[0]
        described = attribute_of(function, "arg_attrs") or [{}] * len(entry.arguments)
        self.symbols = {}
        block, solved, state_read, arguments, inputs = Block(), self._input_symbols(described), {}, [], []
        for argument, attributes in zip(entry.arguments, described, strict=True):
            with setting(current_origin, origin_of(function.operation, "an argument")):
                arguments.append(self._stand_in(argument, attributes.get("torchkiln.shape"), refuse=True))
            slot = attributes.get("torchkiln.state")
            if slot is None:
                inputs.append(arguments[-1])
            else:
                state_read[slot] = real_parts(arguments[-1])
                state_read[slot].is_state = True
        if name in self.methods and not self.refusals:
            with setting(current_block, block):
                require_exported_sizes(self.methods[name], self.symbols, solved)
        results = self._fill(block, function, arguments)
        block.arguments = [real_parts(tensor) for tensor in inputs]
        written = [a["torchkiln.state"] for a in attribute_of(function, "res_attrs", []) if "torchkiln.state" in a]
        returned = results[: len(results) - len(written)]
        return Function(
            name, block, [t.dtype for t in inputs], [t.dtype for t in returned], solved, state_read, written
        )

    def _input_symbols(self, described: Sequence[Mapping[str, Any]]) -> dict[Symbol, InputSize]:
        solved = {}
        for place, attributes in enumerate(described):
            for axis, text in enumerate(attributes.get("torchkiln.shape", ())):
                names = size_expressions.symbols_in(text)
                if len(names) != 1 or (name := min(names)) in self.symbols:
                    continue
                if form := size_expressions.linear_form(text):
                    symbol, (_, factor, offset) = Symbol(name=name), form
                    if "torchkiln.example_shape" in attributes:
                        symbol.typical = max((int(attributes["torchkiln.example_shape"][axis]) - offset) // factor, 1)
                    self.symbols[name], solved[symbol] = symbol.index, InputSize(place, axis, factor, offset)
        return solved

    def _refuse(self, reason: Exception) -> None:
        origin = current_origin.get()
        self.refusals.append(Refusal(origin.op, str(reason), origin.module_path, origin.source))

    def _shape(self, sizes: Sequence[int | None], texts: Sequence[str] | None) -> tuple[Size, ...]:
        def size(axis: int) -> Any:  # None if it depends on data; see Op
            known = texts and size_expressions.symbols_in(texts[axis]) <= self.symbols.keys()
            return named(symbols.evaluate(texts[axis], self.symbols)) if texts and known else None

        return tuple(size(axis) if fixed is None else fixed for axis, fixed in enumerate(sizes))

    def _stand_in(self, value: ir.Value, texts: Sequence[str] | None, refuse: bool = False) -> Any:
        """A value of the right type with nothing behind it: an argument, or a refused op's result."""
        try:
            described = tensor_type(value)
            if described is None:
                return Symbol().index
            shape = self._shape(described[0], texts)
            if refuse and None in shape:
                self._refuse(Refused("a dynamic size must be a symbol, or a multiple of one plus a constant"))
            return given([Symbol().index if size is None else size for size in shape], described[1])
        except Refused as reason:
            if refuse:
                self._refuse(reason)
            return given((), dtypes.float32)

    def _fill(self, block: Block, function: Any, arguments: Sequence[Any]) -> list[Tensor]:
        entry = function.regions[0].blocks[0]
        values: dict[ir.Value, Any] = dict(zip(entry.arguments, arguments, strict=True))
        *body, terminator = (view.operation for view in entry.operations)
        outer, self.limit = self.limit, SizeLimit()
        with setting(current_block, block):
            for operation in body:
                results = self._operation(operation, [values[operand] for operand in operation.operands])
                values.update(zip(operation.results, results, strict=True))
            self.limit.close()
        self.limit = outer
        returned = [_as_tensor(values[operand]) for operand in terminator.operands]
        block.results = [real_parts(tensor) for tensor in returned]
        block.checks = merged(block.checks)
        block.end = Node()
        return returned

    def _operation(self, operation: ir.Operation, operands: list[Any]) -> Sequence[Any]:
        match operation.name:
            case "torch.constant.none":
                return [None]
            case name if name.startswith("torch.constant."):
                return [attribute_of(operation, "value")]
            case "torch.prim.ListConstruct":
                return [operands]
            case "torch.prim.ListUnpack" if isinstance(operands[0], list):
                return operands[0]
        packet, overload = op_name(operation)
        shapes = attribute_of(operation, "torchkiln.shapes") or [None] * len(operation.results)
        name = packet if overload == "default" else f"{packet}.{overload}"
        with setting(current_origin, origin_of(operation, name)):
            try:
                return self._lower(operation, packet, overload, operands, shapes)
            except Refused as reason:
                self._refuse(reason)
            except Exception as fault:
                # After a refusal the operands may be stand-ins, which a pattern cannot be blamed for.
                if not self.refusals:
                    fault.add_note(f"while lowering {name} at {current_origin.get().source}")
                    raise
        outputs = [self._stand_in(*pair) for pair in zip(operation.results, shapes, strict=False)]
        self._bind_sizes(outputs, shapes)
        return outputs

    def _lower(
        self, operation: ir.Operation, packet: str, overload: str, operands: list[Any], texts: Sequence[Any]
    ) -> Sequence[Any]:
        if "torchkiln.refusal" in operation.attributes:
            raise Refused(attribute_of(operation, "torchkiln.refusal"))
        match packet:
            case "vtensor.literal":
                return [self._literal(operation)]
            case "torchkiln.size":
                return [symbols.evaluate(attribute_of(operation, "torchkiln.expression"), self.symbols)]
            case "torchkiln.complex":
                return [complex(*operands)]
        results = list(operation.results)
        as_list = len(results) == 1 and str(results[0].type).startswith("!torch.list")
        if as_list:
            unpack = next((use.owner for use in results[0].uses), None)
            if unpack is None:
                return [[]]
            results = list(unpack.results)
            texts = attribute_of(unpack, "torchkiln.shapes") or attribute_of(operation, "torchkiln.shapes")
            texts = texts or [None] * len(results)
        types = [tensor_type(result) for result in results]
        shapes = tuple(self._shape(kind[0], text) if kind else () for kind, text in zip(types, texts, strict=True))
        op = Op(packet, overload, shapes, tuple(kind and kind[1] for kind in types))
        if packet.startswith("higher_order.") and "torchkiln.callees" in operation.attributes:
            made: Any = self._control_flow(op, attribute_of(operation, "torchkiln.callees"), operands)
        elif lower := find_pattern(packet, overload):
            made = lower(op, *operands)
        else:
            raise Refused("no pattern or decomposition covers it")
        outputs = list(made) if isinstance(made, (list, tuple)) else [made][: len(results)]
        outputs = [_conformed(*triple) for triple in zip(outputs, op.shapes, op.dtypes, strict=True)]
        self._bind_sizes(outputs, texts)
        for output in outputs:
            if isinstance(output, Tensor):
                self.limit.note(output)
        return [outputs] if as_list else outputs

    def _bind_sizes(self, outputs: Sequence[Any], shapes: Sequence[Any]) -> None:
        for output, texts in zip(outputs, shapes, strict=False):
            for text, size in zip(texts or (), output.shape if isinstance(output, Tensor) else [output], strict=False):
                if text.isidentifier():
                    self.symbols.setdefault(text, size)

    def _literal(self, operation: ir.Operation) -> Tensor:
        tensor_type(operation.results[0])  # refuses a dtype that we lack
        key = literal_key(operation)
        if key is None:
            return constant(inline_literal(operation))
        if key not in self.literals:
            self.literals[key] = constant(self.tensors[key], attribute_of(operation, "torchkiln.name", ""))
        return self.literals[key]

    def _control_flow(self, op: Op, callees: Sequence[str], operands: Sequence[Any]) -> list[Any]:
        is_loop = op.packet == "higher_order.while_loop"
        count = len(op.shapes) if is_loop else 1
        passed = [_as_tensor(operand) for operand in operands[:count]]
        blocks, returned = [], []
        for callee in callees:
            blocks.append(block := Block())
            carried = [given(tensor.shape, tensor.dtype) for tensor in passed] if is_loop else []
            block.arguments = [real_parts(tensor) for tensor in carried]
            outer, self.symbols = self.symbols, dict(self.symbols)
            with setting(current_nesting, current_nesting.get() + 1):
                returned = self._fill(block, self.functions[callee], [*carried, *operands[count:]])
            self.symbols = outer
        if any(None in shape for shape in op.shapes):
            raise Refused("its results' sizes depend on the path taken")
        branch = (While if is_loop else Branch)([real_parts(tensor) for tensor in passed], blocks)
        outputs = [given(shape, tensor.dtype, branch) for shape, tensor in zip(op.shapes, returned, strict=True)]
        branch.outputs = [real_parts(tensor) for tensor in outputs]
        return [t if dtype else _as_number(t) for t, dtype in zip(outputs, op.dtypes, strict=True)]


def _as_tensor(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value
    natural = dtypes.bool_ if isinstance(value, bool) else dtypes.int64 if symbols.is_size(value) else dtypes.float64
    return compute((), getattr(value, "dtype", natural), lambda: value)


def _as_number(tensor: Tensor) -> Any:
    return size_from(tensor.at(), signed=True) if tensor.dtype.is_integer else tensor.at()


def _conformed(output: Any, shape: Sequence[Size], dtype: dtypes.DType | None) -> Any:
    """A pattern's result with PyTorch's dtype, and with PyTorch's names for its sizes."""
    if dtype is None:
        return output
    pairs = list(zip(output.shape, shape, strict=True))
    assert all(a == b for a, b in pairs if isinstance(a, int) and isinstance(b, int)), f"{output.shape} for {shape}"
    shape = tuple(made if wanted is None else wanted for made, wanted in pairs)
    return cast(output, dtype) if shape == output.shape else compute(shape, dtype, output.stored)


def convert(
    module: ir.Module,
    tensors: Mapping[str, np.ndarray],
    signature: Signature,
    parameters: Mapping[int, Parameter],
    portable: bool,
    is_saved: bool,
) -> Program:
    """Runs the patterns. `tensors` holds the data of the module's resources and the initial state."""
    converter = _Converter(module, tensors, signature)
    public = [name for name, op in converter.functions.items() if attribute_of(op, "sym_visibility") != "private"]
    backend = Backend(portable, portable and "torchkiln.doubles" not in module.operation.attributes, is_saved)
    with setting(current_backend, backend):
        functions = [converter.method(name) for name in public]
    if converter.refusals:
        raise UnsupportedError(converter.refusals)
    state = {slot: constant(tensors[state_key(slot)], entry.spec.name) for slot, entry in enumerate(signature.state)}
    for function in functions:
        for slot, tensor in function.state_read.items():
            tensor.is_frozen = slot in parameters and parameters[slot].read_only
    rounds = "torchkiln.round_activations" in module.operation.attributes
    is_cache = "torchkiln.state_is_a_cache" in module.operation.attributes
    name = attribute_of(module.operation, "sym_name", "module")
    return Program(name, functions, state, parameters, rounds, backend, is_cache)
