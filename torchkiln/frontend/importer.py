"""Writes Graphs as functions in the torch dialect. It follows each op's schema, and has no code for particular ops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from iree.compiler import ir

from torchkiln.frontend.passes.constants import Constants
from torchkiln.frontend.passes.decompose import is_double
from torchkiln.frontend.torch_internals import schema
from torchkiln.frontend.tracing.graph import SYMBOLIC, Graph, Location, OpCall, TensorValue
from torchkiln.frontend.tracing.symbols import Symbols

# With torch-mlir's code for each.
_DTYPES = {
    torch.uint8: ("ui8", 0),
    torch.int8: ("si8", 1),
    torch.int16: ("si16", 2),
    torch.int32: ("si32", 3),
    torch.int64: ("si64", 4),
    torch.float16: ("f16", 5),
    torch.float32: ("f32", 6),
    torch.float64: ("f64", 7),
    torch.complex32: ("complex<f16>", 8),
    torch.complex64: ("complex<f32>", 9),
    torch.complex128: ("complex<f64>", 10),
    torch.bool: ("i1", 11),
    torch.bfloat16: ("bf16", 15),
    torch.float8_e5m2: ("f8E5M2", 23),
    torch.float8_e4m3fn: ("f8E4M3FN", 24),
    torch.float8_e5m2fnuz: ("f8E5M2FNUZ", 25),
    torch.float8_e4m3fnuz: ("f8E4M3FNUZ", 26),
    torch.uint16: ("ui16", 27),
    torch.uint32: ("ui32", 28),
    torch.uint64: ("ui64", 29),
}
_CODES: dict[Any, int] = {
    torch.strided: 0,
    torch.contiguous_format: 0,
    torch.preserve_format: 1,
    torch.channels_last: 2,
    torch.channels_last_3d: 3,
    **{dtype: code for dtype, (_, code) in _DTYPES.items()},
}
_SCALAR_TYPES = {torch.SymInt: "!torch.int", torch.SymFloat: "!torch.float", torch.SymBool: "!torch.bool"}
_LIST_ELEMENTS = {"Tensor": "vtensor", "Optional[Tensor]": "optional<vtensor>", "float": "float", "bool": "bool"}


def _printable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _strings(texts: Sequence[Any]) -> ir.ArrayAttr:
    return ir.ArrayAttr.get([ir.StringAttr.get(str(text)) for text in texts])


def _i64(number: int) -> ir.IntegerAttr:
    return ir.IntegerAttr.get(ir.IntegerType.get_signless(64), number)


def _location(location: Location) -> ir.Location:
    source = ir.Location.file(_printable(location.file), location.line, 0)
    return ir.Location.name(_printable(location.module_path), source) if location.module_path else source


def _overload_for(node: OpCall) -> Any:
    """PyTorch lets a number stand for the second tensor of an op such as add.Tensor. The dialect has add.Scalar."""
    if isinstance(node.op, str) or len(node.args) < 2 or not isinstance(node.args[1], (int, float, *SYMBOLIC)):
        return node.op
    declared = schema(node.op)
    name = declared.overload_name.replace("Tensor", "Scalar")
    if name == declared.overload_name or not isinstance(declared.arguments[1].type, torch.TensorType):
        return node.op
    other = getattr(node.op.overloadpacket, name, None)
    is_alike = other and [each.name for each in schema(other).arguments] == [each.name for each in declared.arguments]
    return other if is_alike else node.op


class Importer:
    def __init__(self, module_name: str, constants: Constants) -> None:
        self.context = ir.Context()
        self.constants = constants
        with self.context, ir.Location.unknown():
            self.context.load_all_available_dialects()
            self.module = ir.Module.create()
            self.module.operation.attributes["sym_name"] = ir.StringAttr.get(module_name)
        self.verifies: dict[Any, bool] = {}  # whether the dialect's own op takes these types
        self._literals: dict[str, ir.Attribute] = {}

    def add_method(
        self, name: str, graph: Graph, symbols: Symbols, input_slots: dict[int, int], output_slots: dict[int, int]
    ) -> None:
        """The two dicts give the state slot of inputs and outputs, by position."""
        with self.context, ir.Location.unknown():
            if graph.has_doubles or any(map(is_double, graph.inputs)):
                self.module.operation.attributes["torchkiln.doubles"] = ir.UnitAttr.get()
            _FunctionWriter(self, name, graph, symbols).build(input_slots, output_slots, public=True)

    def literal(self, tensor: torch.Tensor) -> ir.Attribute:
        element = ir.Type.parse(_DTYPES[tensor.dtype][0])
        tensor_type = ir.RankedTensorType.get(list(tensor.shape), element)
        if tensor.numel() == 0 and not tensor.is_complex():  # The bindings cannot hold a complex `dense<>`.
            return ir.Attribute.parse(f"dense<> : {tensor_type}")
        key = self.constants.key_of(tensor)
        if key not in self._literals:
            data = self.constants.tensors[key].reshape(-1).view(np.uint8)
            self._literals[key] = ir.DenseResourceElementsAttr.get_from_buffer(
                data, key, tensor_type, alignment=tensor.itemsize
            )
        return self._literals[key]


class _FunctionWriter:
    def __init__(self, importer: Importer, name: str, graph: Graph, symbols: Symbols) -> None:
        self._importer = importer
        self._name = name
        self._graph = graph
        self._symbols = symbols
        self._values: dict[TensorValue, ir.Value] = {}
        self._scalars: dict[Any, ir.Value] = {}
        self._callee_count = 0

    def build(self, input_slots: dict[int, int], output_slots: dict[int, int], public: bool) -> None:
        graph = self._graph
        inputs, outputs = [self._type(x) for x in graph.inputs], [self._type(x) for x in graph.outputs]

        def described(value: TensorValue | None, slot: int | None) -> ir.DictAttr:
            attributes = {} if slot is None else {"torchkiln.state": _i64(slot)}
            if value is not None and self._is_dynamic(value):
                attributes["torchkiln.shape"] = _strings(self._symbols.shape(value))
                attributes["torchkiln.example_shape"] = _strings([self._symbols.example(size) for size in value.shape])
            return ir.DictAttr.get(attributes)

        attributes = {
            "sym_name": ir.StringAttr.get(self._name),
            "function_type": ir.TypeAttr.get(ir.FunctionType.get(inputs, outputs)),
            "arg_attrs": ir.ArrayAttr.get([described(x, input_slots.get(i)) for i, x in enumerate(graph.inputs)]),
            "res_attrs": ir.ArrayAttr.get([described(None, output_slots.get(i)) for i in range(len(outputs))]),
        }
        if not public:
            attributes["sym_visibility"] = ir.StringAttr.get("private")
        with ir.InsertionPoint(self._importer.module.body):
            function = ir.Operation.create("func.func", attributes=attributes, regions=1)
        block = function.regions[0].blocks.append(*inputs)
        self._values.update(zip(graph.inputs, block.arguments, strict=True))
        with ir.InsertionPoint(block):
            for node in graph.nodes:
                with _location(node.location):
                    self._node(node)
            ir.Operation.create("func.return", operands=[self._operand(value) for value in graph.outputs])

    def _is_dynamic(self, result: Any) -> bool:
        if isinstance(result, TensorValue):
            return not result.is_static and any(isinstance(size, str) for size in self._symbols.shape(result))
        return isinstance(result, SYMBOLIC)

    def _type(self, result: Any) -> ir.Type:
        if not isinstance(result, TensorValue):
            return ir.Type.parse(_SCALAR_TYPES.get(type(result), "!torch.none"))
        sizes = ",".join("?" if isinstance(size, str) else str(size) for size in self._symbols.shape(result))
        return ir.Type.parse(
            f"!torch.vtensor<[{sizes}],{_DTYPES[result.dtype][0] if result.dtype in _DTYPES else 'unk'}>"
        )

    def _node(self, node: OpCall) -> None:
        attributes: dict[str, ir.Attribute] = {}
        refusal = node.refusal
        for value in (*node.operands(), *node.results):
            if isinstance(value, TensorValue) and value.dtype not in _DTYPES:
                refusal = f"{value.dtype} is not supported"
        try:
            operands = [] if refusal else self._operands(node)
        except NotImplementedError as error:
            operands, refusal = [], str(error)
        if refusal:
            attributes["torchkiln.refusal"] = ir.StringAttr.get(_printable(refusal))
        if any(map(self._is_dynamic, node.results)):
            attributes["torchkiln.shapes"] = ir.ArrayAttr.get([_strings(self._sizes(each)) for each in node.results])
        if node.subgraphs:
            attributes["torchkiln.callees"] = ir.ArrayAttr.get([self._callee(graph) for graph in node.subgraphs])
        name = f"torch.{node.op if refusal else _overload_for(node)}".removesuffix(".default")
        operation = self._create(name, operands, [self._type(result) for result in node.results], attributes)
        pairs = zip(node.results, operation.results, strict=True)
        self._values.update((value, result) for value, result in pairs if isinstance(value, TensorValue))

    def _sizes(self, result: Any) -> Sequence[Any]:
        if isinstance(result, TensorValue):
            return self._symbols.shape(result)
        if isinstance(result, torch.SymBool):  # PyTorch writes a bool that is read from data as `symbol == 1`.
            return [self._symbols.text(symbol) for symbol in self._symbols.mentioned_in(result)]
        return [self._symbols.size(result)] if isinstance(result, SYMBOLIC) else []

    def _callee(self, graph: Graph) -> ir.Attribute:
        self._callee_count += 1
        name = f"{self._name}.region{self._callee_count}"
        _FunctionWriter(self._importer, name, graph, self._symbols).build({}, {}, public=False)
        return ir.FlatSymbolRefAttr.get(name)

    def _create(self, name: str, operands: list[ir.Value], types: list[ir.Type], attributes: dict[str, Any]) -> Any:
        """The dialect's op if it has one that takes these operands, or else a torch.operator."""
        key = name, tuple(operand.type for operand in operands), tuple(types)
        verifies = self._importer.verifies
        if verifies.get(key, True) and self._importer.context.is_registered_operation(name):
            operation = ir.Operation.create(name, types, operands, attributes)
            try:
                verifies[key] = key in verifies or operation.verify()
                return operation
            except ir.MLIRError:
                verifies[key] = False
                operation.erase()
        return ir.Operation.create("torch.operator", types, operands, {"name": ir.StringAttr.get(name), **attributes})

    def _operands(self, node: OpCall) -> list[ir.Value]:
        if isinstance(node.op, str):
            return [self._operand(argument) for argument in node.args]
        arguments = zip(node.named_arguments().values(), schema(node.op).arguments, strict=True)
        place = f"{node.location.module_path}." if node.location.module_path else ""
        return [self._operand(value, declared.type, place + declared.name) for value, declared in arguments]

    def _operand(self, argument: Any, declared: Any = None, role: str = "constant") -> ir.Value:
        """A constant that is not one of the model's weights, such as a folded one, is named for its `role`."""
        if isinstance(argument, TensorValue):
            if argument not in self._values:
                assert argument.data is not None
                name = _printable(self._importer.constants.name_of(argument.data) or role)
                attributes = {"value": self._importer.literal(argument.data), "torchkiln.name": ir.StringAttr.get(name)}
                self._values[argument] = self._make("torch.vtensor.literal", self._type(argument), (), **attributes)
            return self._values[argument]
        if isinstance(declared, torch.OptionalType):
            declared = declared.getElementType()
        if isinstance(argument, list | tuple):
            element = declared.getElementType()
            items = [self._operand(item, element) for item in argument]
            kind = _LIST_ELEMENTS.get(str(element), "int" if str(element) in ("int", "SymInt") else str(element))
            return self._make("torch.prim.ListConstruct", ir.Type.parse(f"!torch.list<{kind}>"), items)
        if isinstance(argument, SYMBOLIC):
            expression = self._symbols.expression(argument)
            if expression.free_symbols:
                text = {"torchkiln.expression": ir.StringAttr.get(str(self._symbols.size(argument)))}
                return self._create("torchkiln.size", [], [self._type(argument)], text).result
            argument = argument.node.pytype(expression)
        if isinstance(declared, torch.FloatType) and isinstance(argument, int):
            argument = float(argument)
        key = repr(argument)
        if key not in self._scalars:
            self._scalars[key] = self._scalar(argument)
        return self._scalars[key]

    def _scalar(self, value: Any) -> ir.Value:
        if value is None:
            return self._make("torch.constant.none", ir.Type.parse("!torch.none"))
        if isinstance(value, complex):
            parts = [self._operand(value.real), self._operand(value.imag)]
            return self._create("torchkiln.complex", parts, [ir.Type.parse("!torch.number")], {}).result
        if isinstance(value, torch.device):
            return self._make("torch.constant.device", ir.Type.parse("!torch.Device"), value=ir.StringAttr.get("cpu"))
        if isinstance(value, bool):
            kind, attribute = "bool", ir.BoolAttr.get(value)
        elif isinstance(value, int):
            kind, attribute = "int", _i64(value if value < 1 << 63 else value - (1 << 64))
        elif isinstance(value, float):
            kind, attribute = "float", ir.FloatAttr.get_f64(value)
        elif isinstance(value, str):
            kind, attribute = "str", ir.StringAttr.get(_printable(value))
        elif isinstance(value, torch.dtype | torch.layout | torch.memory_format) and value in _CODES:
            kind, attribute = "int", _i64(_CODES[value])
        else:
            raise NotImplementedError(f"its argument {value!r} is not supported")
        return self._make(f"torch.constant.{kind}", ir.Type.parse(f"!torch.{kind}"), value=attribute)

    @staticmethod
    def _make(name: str, result: ir.Type, operands: Sequence[ir.Value] = (), **attributes: Any) -> ir.Value:
        return ir.Operation.create(name, [result], list(operands), attributes).result
