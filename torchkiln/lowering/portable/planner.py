"""Storing each tensor with a linalg.generic. Routines become scalar loops, which any CPU target compiles."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from iree.compiler import ir

from torchkiln.lowering.emit.arithmetic import Value
from torchkiln.lowering.emit.builder import as_index, as_int64, element_type, integer, location, make, one, segments
from torchkiln.lowering.emit.expressions import Expressions
from torchkiln.lowering.emit.host import Host
from torchkiln.lowering.graph import dtypes
from torchkiln.lowering.graph.index import Symbol, Var, sole_atom, variables_of
from torchkiln.lowering.graph.rewrite import certain_children, loads_in, symbols_in, walk
from torchkiln.lowering.graph.routine import Routine
from torchkiln.lowering.graph.scalar import Scalar, identity
from torchkiln.lowering.graph.tensor import Computed, Origin
from torchkiln.lowering.plan import Buffer, Dispatch, Planner
from torchkiln.lowering.tuned.loops import in_workgroups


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


@dataclass
class Generic:
    """`buffer` holds `value` at each position of `axes`; with a `kind`, combined over `reduced`."""

    buffer: Buffer
    axes: Sequence[Var]
    reduced: Sequence[Var]
    kind: str | None
    value: Scalar
    origin: Origin

    def _operand_map(self, load: Scalar, loops: Sequence[Var]) -> ir.AffineMap | None:
        """How an operand is indexed, if each of its axes follows one loop from end to end."""
        results = []
        for index, size in zip(load.sizes, load.detail.shape, strict=True):
            axis = sole_atom(index)
            if size == 1:
                results.append(ir.AffineExpr.get_constant(0))
            elif isinstance(axis, Var) and axis in loops and axis.extent == size:
                results.append(ir.AffineExpr.get_dim(loops.index(axis)))
            else:
                return None
        return ir.AffineMap.get(len(loops), 0, results)

    def emit(self, host: Host) -> None:
        with location(self.origin):
            start = host.empty(self.buffer)
            if self.kind:
                start = Generic(self.buffer, self.axes, (), None, identity(self.kind, self.value.dtype), self.origin).op(host, start)
            host.known[self.buffer] = self.op(host, start)

    def op(self, host: Host, start: ir.Value) -> ir.Value:
        loops, dtype = [*self.axes, *self.reduced], self.value.dtype
        tensors = {x.detail: host.tensor(host.planner.layout(x.detail).buffer) for x in loads_in([self.value])}
        certain = [value for value in walk([self.value], certain_children) if value.op == "load"]
        mapped = {load: found for load in certain if (found := self._operand_map(load, loops)) is not None}
        operands, maps = [tensors[load.detail] for load in mapped], list(mapped.values())
        covered = set().union(*(variables_of(index) for load in mapped for index in load.sizes))
        if missing := [axis for axis in self.reduced if axis not in covered]:
            operands.append(host.empty(Buffer([axis.extent for axis in missing], dtypes.float32)))  # only gives the extents
            maps.append(ir.AffineMap.get(len(loops), 0, [ir.AffineExpr.get_dim(loops.index(a)) for a in missing]))
        maps.append(ir.AffineMap.get(len(loops), 0, [ir.AffineExpr.get_dim(n) for n in range(len(self.axes))]))
        kinds = ["parallel"] * len(self.axes) + ["reduction"] * len(self.reduced)
        body = _Body(tensors)
        body.known.update({symbol: host.size(symbol.index) for symbol in symbols_in([self.value])})
        generic = make(
            "linalg.generic",
            [*operands, start],
            [start.type],
            1,
            indexing_maps=ir.ArrayAttr.get([ir.AffineMapAttr.get(m) for m in maps]),
            iterator_types=ir.ArrayAttr.get([ir.Attribute.parse(f"#linalg.iterator_type<{kind}>") for kind in kinds]),
            operandSegmentSizes=segments(len(operands), 1),
        )
        block = generic.regions[0].blocks.append(*(ir.ShapedType(v.type).element_type for v in (*operands, start)))
        with body.scope(block):
            elements = list(block.arguments)
            body.known.update({load: body.from_tensor(e, load.dtype) for load, e in zip(mapped, elements, strict=False)})
            for number, axis in enumerate(loops):
                body.known[axis] = Value(as_int64(one("linalg.index", ir.IndexType.get(), dim=integer(number))))
            result = body(self.value)
            if self.kind:
                result = body.math.apply(self.kind, dtype, result, Value(elements[-1]))
            make("linalg.yield", [body.for_tensor(result, dtype)])
        return generic.results[0]


class PortablePlanner(Planner):
    def store(self, tensor: Computed) -> None:
        buffer, value = self.allocate(tensor).buffer, self.resolved(tensor.body)
        if value.op == "reduce" and not any(map(variables_of, value.sizes)):
            self.steps.append(Generic(buffer, tensor.axes, value.binds, value.detail, value.args[0], tensor.origin))
        else:
            self.steps.append(Generic(buffer, tensor.axes, (), None, value, tensor.origin))

    def run(self, routine: Routine) -> None:
        self.steps.append(Dispatch(in_workgroups(routine, lanes=1), routine.origin.op.removeprefix("aten.")))
