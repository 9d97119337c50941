"""Short ways to make MLIR ops and types at the current insertion point."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from iree.compiler import ir

from torchkiln.common.files import portable_path
from torchkiln.lowering.ir import dtypes
from torchkiln.lowering.ir.dtypes import DType
from torchkiln.lowering.ir.index import Size
from torchkiln.lowering.ir.tensor import Origin


def make(
    name: str,
    operands: Sequence[ir.Value] = (),
    results: Sequence[ir.Type] = (),
    regions: int = 0,
    /,
    **attributes: Any,
) -> ir.Operation:
    return ir.Operation.create(name, list(results), list(operands), attributes, regions=regions).operation


def one(name: str, result: ir.Type, /, *operands: ir.Value, **attributes: Any) -> ir.Value:
    return ir.Operation.create(name, [result], list(operands), attributes).result


def integer(value: int, bits: int = 64) -> ir.Attribute:
    return ir.IntegerAttr.get(ir.IntegerType.get_signless(bits), value)


def text(value: str) -> ir.Attribute:
    return ir.StringAttr.get(value)


def segments(*counts: int) -> ir.Attribute:
    return ir.DenseI32ArrayAttr.get(list(counts))


def index_constant(value: int) -> ir.Value:
    return one("arith.constant", ir.IndexType.get(), value=ir.IntegerAttr.get(ir.IndexType.get(), value))


def as_index(value: ir.Value) -> ir.Value:
    return one("arith.index_cast", ir.IndexType.get(), value)


def as_int64(value: ir.Value) -> ir.Value:
    return one("arith.index_cast", ir.IntegerType.get_signless(64), value)


def element_type(dtype: DType) -> ir.Type:
    """The type in a tensor. Integers are signless: each op says how it reads them. An 8-bit float is a byte."""
    if (dtype.is_float and not dtype.is_float8) or dtype.is_complex:
        return ir.Type.parse(dtype.spelling)
    return ir.IntegerType.get_signless(1 if dtype is dtypes.bool_ else dtype.bits)


def tensor_type(shape: Sequence[Size], dtype: DType) -> ir.RankedTensorType:
    dynamic = ir.ShapedType.get_dynamic_size()
    return ir.RankedTensorType.get([size if isinstance(size, int) else dynamic for size in shape], element_type(dtype))


def needs_encoding(dtype: DType) -> bool:
    return dtype.kind == "unsigned" or dtype.is_float8


def encoding(shape: Sequence[Size], dtype: DType) -> ir.TypeAttr:
    """A tensor's type as IREE shows it to callers, to whom unsigned integers are unsigned."""
    tensor = tensor_type(shape, dtype)
    element = ir.Type.parse(dtype.spelling) if needs_encoding(dtype) else tensor.element_type
    return ir.TypeAttr.get(ir.RankedTensorType.get(tensor.shape, element))


def location(origin: Origin) -> ir.Location:
    place = ir.Location.file(portable_path(origin.file), origin.line, 0)
    return ir.Location.name(origin.module_path, place) if origin.module_path else place


def function(name: str, inputs: Sequence[ir.Type], results: Sequence[ir.Type], **attributes: Any) -> ir.Block:
    """Makes a function, and gives its empty body."""
    signature = ir.TypeAttr.get(ir.FunctionType.get(list(inputs), list(results)))
    made = make("func.func", (), (), 1, sym_name=text(name), function_type=signature, **attributes)
    return made.regions[0].blocks.append(*inputs)


def view_type() -> ir.Type:
    return ir.Type.parse("!hal.buffer_view")


def view_function(name: str, inputs: Sequence[ir.Type], results: int, declaration: str = "") -> ir.Block:
    """A function that returns buffer views, and which IREE therefore gives to callers as it is. It is never inlined."""
    reflection = ir.DictAttr.get({"iree.abi.declaration": text(f"sync func @{name}{declaration}")})
    attributes = {"iree.abi.stub": ir.UnitAttr.get(), "iree.reflection": reflection, "noinline": ir.UnitAttr.get()}
    return function(name, inputs, [view_type()] * results, **attributes)
