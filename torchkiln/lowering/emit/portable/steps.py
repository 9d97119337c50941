"""Each step of a portable plan as its op."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, Protocol

from iree.compiler import ir

from torchkiln.lowering.emit.arithmetic import Value
from torchkiln.lowering.emit.builder import integer, make, one, segments
from torchkiln.lowering.emit.portable import linalg
from torchkiln.lowering.emit.portable.arithmetic import PortableArithmetic
from torchkiln.lowering.ir import tensor_steps as steps
from torchkiln.lowering.ir.dtypes import BY_NAME, bool_, uint32
from torchkiln.lowering.ir.index import Size
from torchkiln.lowering.ir.rewrite import symbols_in
from torchkiln.lowering.ir.scalar import Scalar, where
from torchkiln.lowering.ir.steps import Buffer
from torchkiln.lowering.ir.tensor import NOWHERE


class Surroundings(Protocol):
    """The function that an op stands in."""

    math: PortableArithmetic

    def tensor(self, buffer: Buffer) -> ir.Value: ...

    def empty(self, buffer: Buffer) -> ir.Value: ...

    def type_of(self, buffer: Buffer) -> ir.RankedTensorType: ...

    def size(self, size: Size) -> Value: ...

    def index(self, size: Size) -> ir.Value: ...


@functools.singledispatch
def emit(step: steps.TensorStep, host: Surroundings, *operands: ir.Value) -> ir.Value:
    raise NotImplementedError(type(step).__name__)


def _integers(numbers: Sequence[int]) -> ir.Attribute:
    return ir.DenseI64ArrayAttr.get(list(numbers))


def _mixed(host: Surroundings, **lists: Sequence[Size]) -> tuple[list[list[ir.Value]], dict[str, Any]]:
    """Lists of sizes as MLIR takes them: the dynamic ones as operands, and the others in an attribute for each list."""
    unknown = ir.ShapedType.get_dynamic_size()
    dynamic = [[host.index(size) for size in sizes if not isinstance(size, int)] for sizes in lists.values()]
    static = {name: [size if isinstance(size, int) else unknown for size in sizes] for name, sizes in lists.items()}
    return dynamic, {f"static_{name}": _integers(numbers) for name, numbers in static.items()}


def _with_sizes(
    name: str, host: Surroundings, result: Buffer, tensors: Sequence[ir.Value], regions: int = 0, **lists: Any
) -> ir.Operation:
    dynamic, attributes = _mixed(host, **lists)
    attributes["operandSegmentSizes"] = segments(*[1] * len(tensors), *map(len, dynamic))
    operands = [*tensors, *(size for sizes in dynamic for size in sizes)]
    return make(name, operands, [host.type_of(result)], regions, **attributes)


@emit.register
def _generic(step: steps.Generic, host: Surroundings, *operands: ir.Value) -> ir.Value:
    tensors = {tensor: host.tensor(buffer) for tensor, buffer in step.sources.items()}
    sizes = {symbol: host.size(symbol.index) for symbol in symbols_in([step.value])}
    return linalg.computed(step, host.math, tensors, sizes, operands[-1] if step.kind else host.empty(step.buffer))


@emit.register
def _empty(step: steps.Empty, host: Surroundings) -> ir.Value:
    return host.empty(step.buffer)


@emit.register
def _copy(step: steps.Copy, host: Surroundings, source: ir.Value) -> ir.Value:
    """A plain copy would be dropped. This one has a test that always holds, but that only LLVM sees through."""
    dtype, number = step.buffer.dtype, step.number
    if number is None:
        return source

    def same(x: Scalar) -> Scalar:
        bits = (x if dtype is bool_ else x.bitcast(BY_NAME[f"uint{dtype.bits}"])).to(uint32)
        return where((bits + number).ne(bits), x, 0)

    def element(given: ir.Value, _: ir.Value) -> ir.Value:
        return host.math.by_formula(same, dtype, [Value(given)]).ir

    return linalg.generic([source], host.empty(step.buffer), [linalg.first_loops(len(step.buffer.dims))], 0, element)


@emit.register
def _fill(step: steps.Fill, host: Surroundings) -> ir.Value:
    return linalg.named("fill", [host.math.constant(step.value.number, step.value.dtype).ir], host.empty(step.buffer))


@emit.register
def _transpose(step: steps.Transpose, host: Surroundings, source: ir.Value) -> ir.Value:
    return linalg.moved("transpose", source, host.empty(step.buffer), permutation=_integers(step.order))


@emit.register
def _broadcast(step: steps.Broadcast, host: Surroundings, source: ir.Value) -> ir.Value:
    return linalg.moved("broadcast", source, host.empty(step.buffer), dimensions=_integers(step.added))


@emit.register
def _softmax(step: steps.Softmax, host: Surroundings, source: ir.Value) -> ir.Value:
    return one("linalg.softmax", source.type, source, host.empty(step.buffer), dimension=integer(step.axis))


@emit.register
def _accumulate(step: steps.Accumulate, host: Surroundings, *operands: ir.Value) -> ir.Value:
    window = {"strides": step.stride, "dilations": step.dilation} if step.stride else {}
    attributes = {name: linalg.window_attribute(numbers) for name, numbers in window.items()}
    if not step.stride:  # Only MLIR's parser fills in a product's default maps.
        attributes["indexing_maps"] = linalg.product_maps(len(step.buffer.dims) - 2)
    return linalg.named(step.name, operands[:-1], operands[-1], **attributes)


@emit.register
def _reshape(step: steps.Reshape, host: Surroundings, source: ir.Value) -> ir.Value:
    def listed(runs: Sequence[Sequence[int]]) -> ir.Attribute:
        return ir.ArrayAttr.get([ir.ArrayAttr.get([integer(axis) for axis in run]) for run in runs])

    old, new, result = step.operands[0].dims, step.buffer.dims, host.type_of(step.buffer)
    if (runs := steps.runs_of(old, new)) is not None:
        return one("tensor.collapse_shape", result, source, reassociation=listed(runs))
    runs, ((dynamic,), attributes) = steps.runs_of(new, old), _mixed(host, output_shape=new)
    assert runs is not None
    return one("tensor.expand_shape", result, source, *dynamic, reassociation=listed(runs), **attributes)


def isolated(value: ir.Value, buffer: Buffer, host: Surroundings) -> ir.Value:
    """`value` through a tensor.reshape, which costs nothing and which IREE fuses nothing across."""
    wider = Buffer([1, *buffer.dims], buffer.dtype)
    shape_type = ir.RankedTensorType.get([len(wider.dims)], ir.IndexType.get())
    shape = one("tensor.from_elements", shape_type, *map(host.index, wider.dims))
    return emit(steps.Reshape(buffer, [wider], NOWHERE), host, one("tensor.reshape", host.type_of(wider), value, shape))


@emit.register
def _slice(step: steps.Slice, host: Surroundings, source: ir.Value) -> ir.Value:
    ranges: dict[str, Any] = {"offsets": step.offsets, "sizes": step.buffer.dims, "strides": step.steps}
    return _with_sizes("tensor.extract_slice", host, step.buffer, [source], **ranges).result


@emit.register
def _insert(step: steps.Insert, host: Surroundings, *operands: ir.Value) -> ir.Value:
    ranges: dict[str, Any] = {"offsets": step.offsets, "sizes": step.operands[0].dims, "strides": step.steps}
    return _with_sizes("tensor.insert_slice", host, step.buffer, operands, **ranges).result


@emit.register
def _pad(step: steps.Pad, host: Surroundings, source: ir.Value) -> ir.Value:
    fill = host.math.constant(step.fill.number, step.fill.dtype).ir
    made = _with_sizes("tensor.pad", host, step.buffer, [source], 1, low=step.before, high=step.after)
    with ir.InsertionPoint(made.regions[0].blocks.append(*[ir.IndexType.get()] * len(step.before))):
        make("tensor.yield", [fill])
    return made.result


@emit.register
def _concat(step: steps.Concat, host: Surroundings, *pieces: ir.Value) -> ir.Value:
    return one("tensor.concat", host.type_of(step.buffer), *pieces, dim=integer(step.axis))


@emit.register
def _scatter(step: steps.Scatter, host: Surroundings, *operands: ir.Value) -> ir.Value:
    attributes = {"dimension_map": _integers([0]), "unique_indices": ir.BoolAttr.get(step.is_unique)}
    made = make("iree_linalg_ext.scatter", operands, [operands[-1].type], 1, **attributes)
    with ir.InsertionPoint(block := made.regions[0].blocks.append(*[linalg.element_of(operands[-1])] * 2)):
        new, old = map(Value, block.arguments)
        combined = host.math.accumulate(step.kind, step.buffer.dtype, old, new) if step.kind else new
        make("iree_linalg_ext.yield", [combined.ir])
    return made.result
