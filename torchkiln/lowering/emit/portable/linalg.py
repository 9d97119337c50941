"""The ops of the linalg dialect."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from iree.compiler import ir
from iree.compiler._mlir_libs._mlirDialectsLinalg import fill_builtin_region

from torchkiln.lowering.emit.arithmetic import Value
from torchkiln.lowering.emit.builder import as_index, as_int64, integer, make, one, segments
from torchkiln.lowering.emit.expressions import Expressions
from torchkiln.lowering.emit.portable.arithmetic import PortableArithmetic
from torchkiln.lowering.ir.index import Size, Symbol, Var, fixed, sole_atom, stride_of, variables_of
from torchkiln.lowering.ir.scalar import Scalar
from torchkiln.lowering.ir.tensor import Tensor, tensor_of
from torchkiln.lowering.ir.tensor_steps import Generic


def element_of(tensor: ir.Value) -> ir.Type:
    return ir.ShapedType(tensor.type).element_type


def named(name: str, inputs: Sequence[ir.Value], start: ir.Value, **attributes: Any) -> ir.Value:
    """A named op whose body MLIR knows."""
    sizes = segments(len(inputs), 1)
    made = make(f"linalg.{name}", [*inputs, start], [start.type], 1, operandSegmentSizes=sizes, **attributes)
    fill_builtin_region(made)
    return made.result


def _maps(count: int, positions: Sequence[Sequence[ir.AffineExpr]]) -> ir.Attribute:
    return ir.ArrayAttr.get([ir.AffineMapAttr.get(ir.AffineMap.get(count, 0, list(each))) for each in positions])


def product_maps(batch_axes: int) -> ir.Attribute:
    *batch, row, column, depth = first_loops(batch_axes + 3)
    return _maps(batch_axes + 3, [[*batch, row, depth], [*batch, depth, column], [*batch, row, column]])


def first_loops(count: int) -> list[ir.AffineExpr]:
    return [ir.AffineExpr.get_dim(number) for number in range(count)]


def window_attribute(steps: Sequence[int]) -> ir.Attribute:
    return ir.DenseElementsAttr.get(np.array(steps, np.int64), signless=True)


def moved(name: str, source: ir.Value, start: ir.Value, **attributes: Any) -> ir.Value:
    """A transpose or a broadcast."""
    made = make(f"linalg.{name}", [source, start], [start.type], 1, **attributes)
    with ir.InsertionPoint(block := made.regions[0].blocks.append(element_of(source), element_of(start))):
        make("linalg.yield", [block.arguments[0]])
    return made.result


def generic(
    inputs: Sequence[ir.Value],
    start: ir.Value,
    positions: Sequence[Sequence[ir.AffineExpr]],
    reduced: int,
    body: Callable[..., ir.Value],
) -> ir.Value:
    """`positions` says where each input is read. The first loops follow the result, and `reduced` more come after."""
    rank = ir.ShapedType(start.type).rank
    kinds = ["parallel"] * rank + ["reduction"] * reduced
    made = make(
        "linalg.generic",
        [*inputs, start],
        [start.type],
        1,
        indexing_maps=_maps(len(kinds), [*positions, first_loops(rank)]),
        iterator_types=ir.ArrayAttr.get([ir.Attribute.parse(f"#linalg.iterator_type<{kind}>") for kind in kinds]),
        operandSegmentSizes=segments(len(inputs), 1),
    )
    with ir.InsertionPoint(block := made.regions[0].blocks.append(*map(element_of, (*inputs, start)))):
        make("linalg.yield", [body(*block.arguments)])
    return made.result


def loop_index(number: int) -> ir.Value:
    return one("linalg.index", ir.IndexType.get(), dim=integer(number))


class _Body(Expressions):
    def __init__(self, math: PortableArithmetic, tensors: Mapping[Tensor, ir.Value]) -> None:
        super().__init__(math)
        self.tensors = tensors

    def symbol(self, symbol: Symbol) -> Value:
        raise AssertionError("sizes are computed before the op")

    def load(self, value: Scalar) -> Value:
        tensor = self.tensors[tensor_of(value)]
        position = [as_index(self.size(index).ir) for index in value.sizes]
        return Value(one("tensor.extract", element_of(tensor), tensor, *position))


def _position(load: Scalar, loops: Sequence[Var]) -> list[ir.AffineExpr]:
    """An axis of 1 follows a loop of one turn where that keeps the loops in order, as later tools like best."""
    position: list[ir.AffineExpr] = []
    following = 0
    for index in load.sizes:
        if index == 0 and following < len(loops) and loops[following].extent == 1:
            position.append(ir.AffineExpr.get_dim(following))
            following += 1
        else:
            position.append(_affine(index, loops))
            alone = sole_atom(index)
            following = max(following, loops.index(alone) + 1) if isinstance(alone, Var) else following
    return position


def _affine(index: Size, loops: Sequence[Var]) -> ir.AffineExpr:
    expression = ir.AffineExpr.get_constant(0)
    for number, loop in enumerate(loops):
        if loop in variables_of(index):
            expression += ir.AffineExpr.get_dim(number) * fixed(stride_of(index, loop) or 0)
    return expression


def computed(
    step: Generic,
    math: PortableArithmetic,
    tensors: Mapping[Tensor, ir.Value],
    sizes: Mapping[Symbol, Value],
    start: ir.Value,
) -> ir.Value:
    loops, body = [*step.axes, *step.reduced], _Body(math, tensors)

    def element(*arguments: ir.Value) -> ir.Value:
        body.known.update(sizes)
        body.known.update({load: Value(argument) for load, argument in zip(step.mapped, arguments, strict=False)})
        body.known.update({axis: Value(as_int64(loop_index(number))) for number, axis in enumerate(loops)})
        value = body(step.value)
        return (math.accumulate(step.kind, step.value.dtype, value, Value(arguments[-1])) if step.kind else value).ir

    inputs, positions = [tensors[tensor_of(load)] for load in step.mapped], [_position(x, loops) for x in step.mapped]
    return generic(inputs, start, positions, len(step.reduced), element)
