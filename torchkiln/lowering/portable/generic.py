"""A stored tensor as a linalg.generic."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from iree.compiler import ir

from torchkiln.lowering.emit.arithmetic import Value
from torchkiln.lowering.emit.builder import as_index, as_int64, element_type, integer, location, make, one, segments
from torchkiln.lowering.emit.expressions import Expressions
from torchkiln.lowering.emit.host import Host
from torchkiln.lowering.ir import dtypes
from torchkiln.lowering.ir.index import Symbol, Var, sole_atom
from torchkiln.lowering.ir.rewrite import certain_children, symbols_in, walk
from torchkiln.lowering.ir.scalar import Scalar, identity
from torchkiln.lowering.ir.steps import Buffer, Step
from torchkiln.lowering.ir.tensor import Origin, Tensor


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
        element = one("tensor.extract", element_type(value.dtype), self.tensors[value.detail], *position)
        return self.from_tensor(element, value.dtype)


def loops_of(value: Scalar) -> list[Var | None] | None:
    """If `value` is a load in which each axis follows one loop from end to end, those loops; None for an axis of 1."""
    if value.op != "load":
        return None
    loops: list[Var | None] = []
    for index, size in zip(value.sizes, value.detail.shape, strict=True):
        axis = sole_atom(index)
        if size == 1:
            loops.append(None)
        elif isinstance(axis, Var) and axis.extent == size and axis not in loops:
            loops.append(axis)
        else:
            return None
    return loops


def _indexing(used: Sequence[Var | None], loops: Sequence[Var]) -> ir.Attribute:
    results = [ir.AffineExpr.get_dim(loops.index(axis)) if axis else ir.AffineExpr.get_constant(0) for axis in used]
    return ir.AffineMapAttr.get(ir.AffineMap.get(len(loops), 0, results))


@dataclass(eq=False)
class Generic(Step):
    """`buffer` holds `value` at each position of `axes`; with a `kind`, combined over `reduced`."""

    buffer: Buffer
    axes: Sequence[Var]
    reduced: Sequence[Var]
    kind: str | None
    value: Scalar
    operands: dict[Tensor, Buffer]  # where each tensor that `value` reads lies
    origin: Origin

    @property
    def reads(self) -> Sequence[Tensor]:
        return list(self.operands.values())

    @property
    def writes(self) -> Sequence[Tensor]:
        return [self.buffer]

    def emit(self, host: Host) -> None:
        with location(self.origin):
            start = host.empty(self.buffer)
            if self.kind:
                start = Generic(
                    self.buffer, self.axes, (), None, identity(self.kind, self.value.dtype), {}, self.origin
                ).op(host, start)
            host.known[self.buffer] = self.op(host, start)

    def op(self, host: Host, start: ir.Value) -> ir.Value:
        loops, dtype = [*self.axes, *self.reduced], self.value.dtype
        tensors = {tensor: host.tensor(buffer) for tensor, buffer in self.operands.items()}
        found = {value: loops_of(value) for value in walk([self.value], certain_children)}
        mapped = {load: used for load, used in found.items() if used is not None and set(used) <= {None, *loops}}
        operands, uses = [tensors[load.detail] for load in mapped], list(mapped.values())
        if missing := [axis for axis in self.reduced if not any(axis in used for used in uses)]:
            operands.append(host.empty(Buffer([axis.extent for axis in missing], dtypes.float32)))  # gives the extents
            uses.append([*missing])
        kinds = ["parallel"] * len(self.axes) + ["reduction"] * len(self.reduced)
        body = _Body(tensors)
        body.known.update({symbol: host.size(symbol.index) for symbol in symbols_in([self.value])})
        generic = make(
            "linalg.generic",
            [*operands, start],
            [start.type],
            1,
            indexing_maps=ir.ArrayAttr.get([_indexing(used, loops) for used in (*uses, self.axes)]),
            iterator_types=ir.ArrayAttr.get([ir.Attribute.parse(f"#linalg.iterator_type<{kind}>") for kind in kinds]),
            operandSegmentSizes=segments(len(operands), 1),
        )
        block = generic.regions[0].blocks.append(*(ir.ShapedType(v.type).element_type for v in (*operands, start)))
        with body.scope(block):
            elements = list(block.arguments)
            body.known.update(
                {load: body.from_tensor(e, load.dtype) for load, e in zip(mapped, elements, strict=False)}
            )
            for number, axis in enumerate(loops):
                body.known[axis] = Value(as_int64(one("linalg.index", ir.IndexType.get(), dim=integer(number))))
            result = body(self.value)
            if self.kind:
                result = body.math.apply(self.kind, dtype, result, Value(elements[-1]))
            make("linalg.yield", [body.for_tensor(result, dtype)])
        return generic.results[0]
