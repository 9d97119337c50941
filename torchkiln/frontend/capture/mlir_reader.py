"""Reads the torch dialect that torch-mlir makes back into PyTorch, so that it takes the same path as any model."""

from __future__ import annotations

import operator
import os
import re
from typing import Any

import numpy as np
import torch
from iree.compiler import ir

from torchkiln.errors import ExportError, Refusal, UnsupportedError
from torchkiln.frontend.importer import _CODES, _DTYPES
from torchkiln.frontend.torch_internals import OpOverload, schema

_ELEMENT_TYPES = {name: dtype for dtype, (name, _) in _DTYPES.items()}
_TENSOR_TYPE = re.compile(r"!torch\.vtensor<\[([\d,?]*)\],(.+)>")
_RESOURCE = re.compile(r'^\s*"?([^\s"]+)"?: "0x[0-9A-Fa-f]{8}([0-9A-Fa-f]*)"', re.MULTILINE)
_ENUMERATIONS = {"ScalarType": torch.dtype, "Layout": torch.layout, "MemoryFormat": torch.memory_format}
# Each of these is its operand, seen as another type.
_CASTS = ("torch.tensor_static_info_cast", "torch.derefine", "torch.aten.Int.bool", "torch.aten.Bool.int")
_ANNOTATIONS = ("torch.symbolic_int", "torch.bind_symbolic_shape")
_SCALAR_OPS = {
    "add": "add",
    "sub": "sub",
    "mul": "mul",
    "div": "truediv",
    "floordiv": "floordiv",
    "remainder": "mod",
    "neg": "neg",
    **{name: name for name in ("eq", "ne", "lt", "le", "gt", "ge")},
}
_EXAMPLE_SIZES = (16, 256, 2)


def read_torch_mlir(path: str | os.PathLike[str]) -> torch.export.ExportedProgram:
    """The one public function of a .mlir or .mlirbc file."""
    name = repr(os.fspath(path))
    with open(path, "rb") as file:
        try:
            module = ir.Module.parse(file.read(), ir.Context())
        except ir.MLIRError as error:
            raise ExportError(f"{name} is not MLIR that IREE can parse: {str(error)[:400]}") from None
    functions = [op for op in module.body.operations if op.operation.name == "func.func" and op.regions[0].blocks]
    if len(functions) != 1:
        raise ExportError(f"{name} must hold one function of the torch dialect, and has {len(functions)}")
    if "torchkiln." in str(functions[0].attributes["arg_attrs"] if "arg_attrs" in functions[0].attributes else ""):
        raise ExportError(f"{name} has state or size expressions that only its export knows; start from the model")
    block = functions[0].regions[0].blocks[0]
    model = _Reader(module, os.fspath(path)).read(block)
    types = [_tensor_type(argument.type) for argument in block.arguments]
    dynamic = tuple({axis: torch.export.Dim.AUTO for axis, n in enumerate(shape) if n is None} for shape, _ in types)
    for size in _EXAMPLE_SIZES:
        examples = tuple(torch.zeros([size if n is None else n for n in shape], dtype=dtype) for shape, dtype in types)
        try:
            return torch.export.export(model, examples, dynamic_shapes=dynamic if any(dynamic) else None)
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            cause = str(error).strip().partition("\n")[0]
    raise ExportError(f"the function in {name} is not one that PyTorch can run: {cause}")


def _tensor_type(type_: ir.Type) -> tuple[list[int | None], torch.dtype]:
    found = _TENSOR_TYPE.fullmatch(str(type_))
    if not found or found[2] not in _ELEMENT_TYPES:
        raise ExportError(f"expected a !torch.vtensor of known rank and dtype, got {type_}")
    return [None if size == "?" else int(size) for size in found[1].split(",") if size], _ELEMENT_TYPES[found[2]]


class _Reader:
    def __init__(self, module: ir.Module, path: str) -> None:
        # Python cannot get at a resource's bytes except through the printer.
        self._resources = dict(_RESOURCE.findall(module.operation.get_asm().partition("{-#")[2]))
        self._path = path
        self._root = torch.nn.Module()
        self._literal_count = 0
        self._graph = torch.fx.Graph()

    def read(self, block: ir.Block) -> torch.fx.GraphModule:
        values: dict[ir.Value, Any] = {x: self._graph.placeholder(f"arg{x.arg_number}") for x in block.arguments}
        refusals = []
        for op in (each.operation for each in block.operations):
            name = op.attributes["name"].value if op.name == "torch.operator" else op.name
            found = re.search(r'"([^"]*)":(\d+)', str(op.location))
            file, line = (self._path if found[1] == "-" else found[1], found[2]) if found else (self._path, "0")
            try:
                results = self._results(op, name, [values.get(operand) for operand in op.operands])
            except NotImplementedError as error:
                refusals.append(Refusal(name, str(error), "", f"{file}:{line}"))
                continue
            for value, result in zip(op.results, results):
                values[value] = result
                if isinstance(result, torch.fx.Node):
                    result.meta.setdefault("stack_trace", f'File "{file}", line {line}, in forward\n')
        if refusals:
            raise UnsupportedError(refusals)
        return torch.fx.GraphModule(self._root, self._graph).eval()

    def _results(self, op: ir.Operation, name: str, operands: list[Any]) -> list[Any]:
        graph = self._graph
        if name == "func.return":
            graph.output(operands[0] if len(operands) == 1 else tuple(operands))
            return []
        if name in _ANNOTATIONS:
            return []
        if name in _CASTS:
            return operands
        if name.startswith("torch.constant."):
            return [op.attributes["value"].value if "value" in op.attributes else None]
        if name == "torch.vtensor.literal":
            buffer = f"constant{self._literal_count}"
            self._literal_count += 1
            self._root.register_buffer(buffer, self._literal(op))
            return [graph.get_attr(buffer)]
        if name in ("torch.prim.ListConstruct", "torch.prim.TupleConstruct"):
            return [operands]
        if name == "torch.prim.ListUnpack":
            return self._items(operands[0], len(op.results))
        if name == "torch.runtime.assert":
            graph.call_function(torch.ops.aten._assert_scalar.default, (operands[0], op.attributes["message"].value))
            return []
        result = self._call(op, name, operands)
        returns = schema(result.target).returns if isinstance(result.target, OpOverload) else ()
        is_unpacked = (
            returns and isinstance(returns[0].type, torch.ListType) and "!torch.list" not in str(op.results[0].type)
        )
        return self._items(result, len(op.results)) if len(op.results) > 1 or is_unpacked else [result]

    def _items(self, sequence: Any, count: int) -> list[Any]:
        if isinstance(sequence, list):
            return sequence
        return [self._graph.call_function(operator.getitem, (sequence, index)) for index in range(count)]

    def _call(self, op: ir.Operation, name: str, operands: list[Any]) -> torch.fx.Node:
        _, namespace, packet, overload = [*name.split("."), "default", "", ""][:4]
        on_scalars = not any("tensor" in str(value.type) for value in (*op.operands, *op.results))
        if on_scalars and packet in _SCALAR_OPS:
            return self._graph.call_function(getattr(operator, _SCALAR_OPS[packet]), tuple(operands))
        try:
            target = getattr(
                getattr(getattr(torch.ops, namespace), "sym_size" if packet == "size" else packet), overload
            )
        except (AttributeError, RuntimeError):
            raise NotImplementedError("PyTorch has no such op") from None
        if op.regions or not name.startswith("torch."):
            raise NotImplementedError("only ATen ops can be read from a file")
        args, kwargs = [], {}
        for value, declared in zip(operands, schema(target).arguments):
            kind = next((kind for text, kind in _ENUMERATIONS.items() if text in str(declared.real_type)), None)
            if kind is not None and value is not None:
                value = next(member for member, code in _CODES.items() if isinstance(member, kind) and code == value)
            if declared.kwarg_only:
                kwargs[declared.name] = value
            else:
                args.append(value)
        return self._graph.call_function(target, tuple(args), kwargs)

    def _literal(self, op: ir.Operation) -> torch.Tensor:
        shape, dtype = _tensor_type(op.result.type)
        if 0 in shape:
            return torch.empty(shape, dtype=dtype)
        text = op.get_asm(use_local_scope=True, large_resource_limit=0)
        if found := re.search(r'dense_resource<"?([^">]*)', text):
            key = found[1]
            if key not in self._resources:
                raise NotImplementedError("its values were elided when the file was written")
            return torch.frombuffer(bytearray.fromhex(self._resources[key]), dtype=dtype).reshape(shape)
        attribute: Any = ir.DenseElementsAttr(op.attributes["value"])
        if attribute.is_splat:
            return torch.full(shape, attribute.get_splat_value().value, dtype=dtype)
        if dtype in (torch.bool, torch.bfloat16):  # which have no buffer protocol
            attribute = (ir.DenseIntElementsAttr if dtype == torch.bool else ir.DenseFPElementsAttr)(attribute)
            return torch.tensor([attribute[index] for index in range(len(attribute))], dtype=dtype).reshape(shape)
        return torch.from_numpy(np.array(attribute)).to(dtype)
