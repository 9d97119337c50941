"""A stored tensor as a linalg.generic."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol

from iree.compiler import ir

from torchkiln.lowering.emit.arithmetic import Value
from torchkiln.lowering.emit.builder import as_index, as_int64, element_type, integer, location, make, one, segments
from torchkiln.lowering.emit.expressions import Expressions
from torchkiln.lowering.ir import dtypes
from torchkiln.lowering.ir.index import Size, Symbol, Var
from torchkiln.lowering.ir.rewrite import certain_children, symbols_in, walk
from torchkiln.lowering.ir.scalar import Scalar, identity
from torchkiln.lowering.ir.steps import Buffer, Generic, loops_of
from torchkiln.lowering.ir.tensor import tensor_of


class _Body(Expressions):
    def __init__(self, tensors: dict[Any, ir.Value]) -> None:
        super().__init__()
        self.tensors = tensors

    def symbol(self, symbol: Symbol) -> Value:
        raise AssertionError("sizes are computed before the op")

    def from_tensor(self, element: ir.Value, dtype: dtypes.DType) -> Value:
        return Value(one("arith.bitcast", self.math.type(dtype), element) if dtype is dtypes.bfloat16 else element)

    def for_tensor(self, value: Value, dtype: dtypes.DType) -> ir.Value:
        return one("arith.bitcast", element_type(dtype), value.ir) if dtype is dtypes.bfloat16 else value.ir

    def load(self, value: Scalar) -> Value:
        position = [as_index(self.size(index).ir) for index in value.sizes]
        element = one("tensor.extract", element_type(value.dtype), self.tensors[tensor_of(value)], *position)
        return self.from_tensor(element, value.dtype)


def _indexing(used: Sequence[Var | None], loops: Sequence[Var]) -> ir.Attribute:
    results = [ir.AffineExpr.get_dim(loops.index(axis)) if axis else ir.AffineExpr.get_constant(0) for axis in used]
    return ir.AffineMapAttr.get(ir.AffineMap.get(len(loops), 0, results))


class Tensors(Protocol):
    """The host code that an op stands in."""

    def tensor(self, buffer: Buffer) -> ir.Value: ...

    def empty(self, buffer: Buffer) -> ir.Value: ...

    def size(self, size: Size) -> Value: ...


def emit_generic(step: Generic, host: Tensors) -> ir.Value:
    with location(step.origin):
        start = host.empty(step.buffer)
        if step.kind:
            neutral = identity(step.kind, step.value.dtype)
            start = _generic(replace(step, reduced=(), kind=None, value=neutral, operands={}), host, start)
        return _generic(step, host, start)


def _generic(step: Generic, host: Tensors, start: ir.Value) -> ir.Value:
    loops, dtype = [*step.axes, *step.reduced], step.value.dtype
    tensors = {tensor: host.tensor(buffer) for tensor, buffer in step.operands.items()}
    found = {value: loops_of(value) for value in walk([step.value], certain_children)}
    mapped = {load: used for load, used in found.items() if used is not None and set(used) <= {None, *loops}}
    operands, uses = [tensors[tensor_of(load)] for load in mapped], list(mapped.values())
    if missing := [axis for axis in step.reduced if not any(axis in used for used in uses)]:
        operands.append(host.empty(Buffer([axis.extent for axis in missing], dtypes.float32)))  # gives the extents
        uses.append([*missing])
    kinds = ["parallel"] * len(step.axes) + ["reduction"] * len(step.reduced)
    body = _Body(tensors)
    body.known.update({symbol: host.size(symbol.index) for symbol in symbols_in([step.value])})
    generic = make(
        "linalg.generic",
        [*operands, start],
        [start.type],
        1,
        indexing_maps=ir.ArrayAttr.get([_indexing(used, loops) for used in (*uses, step.axes)]),
        iterator_types=ir.ArrayAttr.get([ir.Attribute.parse(f"#linalg.iterator_type<{kind}>") for kind in kinds]),
        operandSegmentSizes=segments(len(operands), 1),
    )
    block = generic.regions[0].blocks.append(*(ir.ShapedType(v.type).element_type for v in (*operands, start)))
    with body.scope(block):
        elements = list(block.arguments)
        body.known.update({load: body.from_tensor(e, load.dtype) for load, e in zip(mapped, elements, strict=False)})
        for number, axis in enumerate(loops):
            body.known[axis] = Value(as_int64(one("linalg.index", ir.IndexType.get(), dim=integer(number))))
        result = body(step.value)
        if step.kind:
            result = body.math.apply(step.kind, dtype, result, Value(elements[-1]))
        make("linalg.yield", [body.for_tensor(result, dtype)])
    return generic.results[0]
