"""Making reductions fast: vectors along the reduced axis, and long ones in parallel parts."""

from __future__ import annotations

from collections.abc import Sequence

from torchkiln.lowering.ir.index import Size, Var, ceildiv, estimate, fixed, product, smaller, stride_of, variables_of
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.rewrite import Rewriter, has_loop, loads_in, substitute, walk
from torchkiln.lowering.ir.scalar import Scalar, apply, node, reduction
from torchkiln.lowering.ir.tensor import tensor_of
from torchkiln.lowering.kernels.parts.axes import Nest

IRREGULAR = 1 << 40  # the distance of steps that are not even
_UNROLLED = 9  # terms of a reduction that are written out
_SHORTEST_PART = 256  # terms


def distance(value: Scalar, axis: Var) -> int:
    """How far apart in memory the steps of `axis` are, for the largest tensor that it moves through; 0 if none."""
    moved = [load for load in loads_in([value]) if axis in load.variables]
    if not moved:
        return 0
    step = stride_of(max(moved, key=lambda load: estimate(tensor_of(load).numel)).sizes[0], axis)
    return IRREGULAR if step is None else abs(estimate(step))


def is_rectangular(value: Scalar) -> bool:
    return value.op is Opcode.REDUCE and not any(map(variables_of, value.sizes))


def lanes_can_differ(values: Sequence[Scalar], axis: Var) -> bool:
    """Whether `axis` can be a vector: every loop inside must be as long for one lane as for the next."""
    loops = [value for value in walk(values) if value.binds and axis in value.variables]
    # A length that depends on a carried value may depend on `axis` through it.
    return not any(
        axis in v or any(not isinstance(x, Var) for x in v) for loop in loops for v in map(variables_of, loop.sizes)
    )


def _in_memory_order(value: Scalar) -> Scalar:
    if not is_rectangular(value):
        return value
    nest = Nest(value.loops, value.args).split()
    nest.axes.sort(key=lambda axis: -distance(nest.values[0], axis))
    nest.merge()
    return reduction(value.combiner, nest.axes, [axis.extent for axis in nest.axes], nest.values[0])


def in_memory_order(values: Sequence[Scalar]) -> list[Scalar]:
    return [*map(Rewriter({}, _in_memory_order), values)]


def runs_along_memory(value: Scalar) -> bool:
    """Whether it is a reduction whose innermost loop can be a vector."""
    if value.op is not Opcode.REDUCE:
        return False
    axis, body = value.loops[-1], value.args[0]
    nested = any(inner.binds and axis in inner.variables for inner in walk([body]))
    return estimate(value.sizes[-1]) >= 8 and distance(body, axis) <= 1 and not nested


def _unrolled(value: Scalar) -> Scalar:
    terms = [value.args[0]]
    for axis, extent in zip(value.loops, value.sizes, strict=True):
        terms = [substitute(term, {axis: step}) for term in terms for step in range(fixed(extent))]
    total, *rest = terms
    for term in rest:
        total = apply(value.combiner, total, term)
    return total


def _vectorized(value: Scalar, widest: int) -> Scalar:
    (*outer, axis), (*extents, extent), (body,), kind = value.loops, value.sizes, value.args, value.combiner
    width = min(widest, 1 << (estimate(extent).bit_length() - 1))
    while isinstance(extent, int) and extent % width >= 8:
        width //= 2
    lane, block, rest = Var(width), Var(extent // width), Var(extent % width)

    def over(inner: Var, count: Size, position: Size) -> Scalar:
        return reduction(kind, [*outer, inner], [*extents, count], substitute(body, {axis: position}))

    def at(variable: Var) -> Size:
        return 0 if variable.extent == 1 else variable.index

    vectors = over(block, extent // width, at(block) * width + lane.index)
    combined = node(Opcode.ACROSS, value.dtype, (vectors,), detail=kind, binds=(lane,))
    if extent % width == 0:
        return combined
    return apply(kind, combined, over(rest, extent % width, extent - extent % width + at(rest)))


def accelerated(values: Sequence[Scalar], lanes: int, vector_axis: Var | None) -> list[Scalar]:
    """Writes out short reductions, and vectorizes those that do not depend on `vector_axis`."""
    nested = {
        inner
        for value in walk(values)
        if value.binds
        for inner in walk(value.args)
        if inner.variables & set(value.binds)
    }
    inner_axes = {axis for value in nested if value.op is Opcode.REDUCE for axis in value.binds}

    def visit(value: Scalar) -> Scalar:
        if value.op is not Opcode.REDUCE:
            return value
        count, size = product(value.sizes), sum(1 for _ in walk(value.args))
        if isinstance(count, int) and count <= _UNROLLED and count * size < 400 and not has_loop(value.args[0]):
            return _unrolled(value)
        is_vector = vector_axis in value.variables or (vector_axis is not None and value.binds[-1] in inner_axes)
        if is_vector or not runs_along_memory(value) or any(not isinstance(v, Var) for v in value.variables):
            return value
        return _vectorized(value, lanes * (4 if size < 24 else 2 if size < 100 else 1))

    return [*map(Rewriter({}, visit), values)]


def parts_of(value: Scalar, wanted: int) -> tuple[list[Var], Scalar] | None:
    """Axes of about `wanted` parts in all, and the reduction of one part; None if it is too short to be worth it."""
    wanted = min(wanted, estimate(product(value.sizes)) // _SHORTEST_PART)
    if wanted < 2 and isinstance(product(value.sizes), int):
        return None
    (body,), loops, parts = value.args, list(value.loops), []
    while len(loops) > 1 and isinstance(loops[0].extent, int) and loops[0].extent * 2 <= wanted:
        wanted //= loops[0].extent
        parts.append(loops.pop(0))
    axis, *inner = loops
    length = ceildiv(axis.extent, max(wanted, 8 if not isinstance(axis.extent, int) else 1))
    length = length if inner else ceildiv(length, 64) * 64
    count = ceildiv(axis.extent, length) if isinstance(length, int) else max(wanted, 8)
    part = Var(count)
    start = 0 if count == 1 else part.index * length
    extent = smaller(length, axis.extent - start)
    step = Var(extent)
    body = substitute(body, {axis: start + (0 if extent == 1 else step.index)})
    extent = extent if isinstance(extent, int) else -smaller(-extent, 0)
    return [*parts, part], reduction(value.combiner, [step, *inner], [extent, *(a.extent for a in inner)], body)
