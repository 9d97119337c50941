"""The kernel for any loop nest that only writes elements: pointwise work, copies, gathers and reductions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import cast

from torchkiln.lowering.ir.index import Size, Var, ceildiv, estimate, larger, product, smaller, stride_of, unflatten
from torchkiln.lowering.ir.rewrite import Rewriter, has_loop, loads_in, walk
from torchkiln.lowering.ir.routine import Action, Routine, Statement, map_values, values_in
from torchkiln.lowering.ir.scalar import Scalar
from torchkiln.lowering.ir.tensor import tensor_of
from torchkiln.lowering.ir.workgroups import work_of
from torchkiln.lowering.kernels.parts import reductions
from torchkiln.lowering.kernels.parts.axes import Nest, segments

_LINE = 16  # values in a cache line
_TASK = 1 << 12  # operations in one position of the routine: fewer share out more evenly, more hide its set-up
# Several vectors in one turn hide latency, and cost registers and compile time. These count a body's operations.
_SHORT_BODY = 60  # a reduction this short waits on its own sum, so it takes four vectors
_MEDIUM_BODY = 150  # up to here two vectors still fit the registers
_MOST_CUT_WORK = 1500  # cutting a row where a guard changes saves the test, and repeats the body for each piece
_LEAST_VECTOR_WORK = 256  # in a whole kernel; below it, vectors only add code


def _write(routine: Routine, values: Sequence[Scalar]) -> None:
    if len(values) > 2:  # one store may overwrite what another reads
        values = [routine.bind(value) if number % 2 else value for number, value in enumerate(values)]
    for place, value in zip(values[::2], values[1::2], strict=True):
        routine.add(Statement(Action.STORE, (place, value)))


def vector_loop(
    routine: Routine, start: Size, count: Size, width: int, body: Callable[[Size], None], repeatable: bool
) -> None:
    """Runs `body` on `count` positions from `start`. If it is `repeatable`, the last vector overlaps the one before."""
    if isinstance(count, int):
        width = min(width, 1 << max(count.bit_length() - 1, 0))
    if width > 1 and repeatable and isinstance(count, int):
        with routine.loop(ceildiv(count, width)) as block, routine.lanes(width) as lane:
            body(start + smaller(block * width, count - width) + lane)
        return
    if width > 1:
        with routine.loop(count // width) as block, routine.lanes(width) as lane:
            body(start + block * width + lane)
        start, count = start + count - count % width, count % width
    if count != 0:
        with routine.loop(count) as step:
            body(start + step)


class _Schedule:
    """`values` alternate between a place and what is stored there."""

    def __init__(self, axes: Sequence[Var], values: Sequence[Scalar], lanes: int, repeatable: bool) -> None:
        nest = Nest(axes, values).split()
        nest.axes.sort(key=lambda axis: -reductions.distance(nest.values[0], axis) or -(1 << 50))
        nest.merge()
        if len(nest.axes) > 1 and nest.axes[-1].extent in (2, 3) and estimate(nest.axes[-2].extent) >= lanes:
            if not any(map(has_loop, nest.values)):
                nest.unroll()  # such as the parts of a complex number; the axis outside makes longer vectors
        self.values, self.repeatable = reductions.in_memory_order(nest.values), repeatable
        self.axes = nest.axes or [Var(1)]
        self.vector_axis = self._vector_axis()
        outermost = [v for v in walk(self.values) if v.binds and v.variables <= set(self.axes)]
        # Row statistics are computed once for the axes that they depend on, which therefore go outside.
        rows = min((value.variables for value in outermost), key=len, default=frozenset(self.axes))
        self.inner = [axis for axis in self.axes if axis not in rows]
        self.outer = [axis for axis in self.axes if axis in rows]
        self.work = work_of(self.values)
        if self.inner:
            self.work = max(self.work, estimate(product(axis.extent for axis in self.inner)) * 16)
        size = sum(1 for _ in walk(self.values))
        chained = any(self.vector_axis in value.variables for value in outermost)
        self.width = (
            lanes * (4 if chained and size < _SHORT_BODY else 2 if size < _MEDIUM_BODY else 1)
            if self.vector_axis
            else 1
        )
        if not outermost and (across := self._transposed_axes()):
            self.width = min(self.width, 8)  # lines a large power of two apart share one set of the cache
            self.inner = across
            self.outer = [axis for axis in self.axes if axis not in across]
            self.work *= estimate(product(axis.extent for axis in across))
        self.values = reductions.accelerated(self.values, lanes, self.vector_axis)

    def _vector_axis(self) -> Var | None:
        axis = self.axes[-1]
        if axis.extent == 1 or not reductions.lanes_can_differ(self.values, axis):
            return None
        if (
            isinstance(total := product(a.extent for a in self.axes), int)
            and total * work_of(self.values) < _LEAST_VECTOR_WORK
        ):
            return None
        for value in walk(self.values):
            if axis in value.variables and reductions.runs_along_memory(value):
                if reductions.distance(value.args[0], axis) > 1 or estimate(axis.extent) < 4:
                    return None
        return axis

    def _transposed_axes(self) -> list[Var]:
        """Where the lanes read far apart: the axes that step through what they read, which then go innermost."""
        loads = loads_in(self.values[1::2])
        if (lanes := self.vector_axis) is None or not loads:
            return []
        far = max(loads, key=lambda load: (reductions.distance(load, lanes) > 1, estimate(tensor_of(load).numel)))
        gap = reductions.distance(far, lanes)
        near = [axis for axis in self.axes if 0 < reductions.distance(far, axis) < _LINE]
        if gap == reductions.IRREGULAR or gap <= 1 or not near or near[-1] is self.vector_axis:
            return []
        axis = min(near, key=lambda axis: reductions.distance(far, axis))
        place = self.axes.index(axis)
        if estimate(product(inner.extent for inner in self.axes[place + 1 :])) * min(gap, _LINE) < 3 * _LINE * _LINE:
            return []  # the lines stay in the cache until they are used again
        block = next((size for size in (_LINE, _LINE // 2) if axis.extent % size == 0), None)
        if block is None or axis.extent == block:
            return [axis] if estimate(axis.extent) <= 4 * _LINE else []
        outer, inner = Var(axis.extent // block), Var(block)
        self.axes[place : place + 1] = outer, inner
        self.values = [*map(Rewriter({axis: outer.index * block + inner.index}), self.values)]
        return [inner]

    def _nest(self, routine: Routine, axes: Sequence[Var], values: Sequence[Scalar]) -> None:
        if not axes:
            _write(routine, values)
            return
        self._axis(routine, axes[0], 0, axes[0].extent, axes[1:], values)

    def _axis(
        self, routine: Routine, axis: Var, start: Size, count: Size, rest: Sequence[Var], values: Sequence[Scalar]
    ) -> None:
        routine.add(Statement(Action.HOIST, tuple(values[1::2])))
        pieces = [(start, count)]
        if not rest and start == 0 and isinstance(count, int) and count == axis.extent:
            cut = segments(axis, values)
            pieces = cut if len(cut) * self.work < _MOST_CUT_WORK else pieces

        def body(position: Size) -> None:
            self._nest(routine, rest, [*map(Rewriter({axis: position}), values)])

        for first, length in pieces:
            vector_loop(routine, first, length, self.width if axis is self.vector_axis else 1, body, self.repeatable)

    def routine(self) -> Routine:
        """A position is a piece of a long row, or several short rows."""
        *rows, last = self.outer or [Var(1)]
        extents, unit = [axis.extent for axis in rows], self.width if last is self.vector_axis else 1
        count, piece = product(extents), ceildiv(ceildiv(_TASK, self.work), unit) * unit
        if estimate(last.extent) >= 2 * piece and (estimate(count) < 256 or not isinstance(count, int)):
            chunks, length, height = ceildiv(last.extent, piece), cast(Size, piece), 1
        else:
            chunks, length, height = 1, last.extent, max(piece // max(estimate(last.extent), 1), 1)
        routine = Routine([ceildiv(count, height), chunks])
        group, chunk = routine.position
        with routine.loop(smaller(height, count - group * height) if height > 1 else 1) as row:
            rewrite = Rewriter(dict(zip(rows, unflatten(group * height + row, extents), strict=True)))
            start, size = chunk * length, smaller(length, last.extent - chunk * length)
            if self.repeatable and isinstance(last.extent, int):
                start, size = smaller(start, last.extent - length), length
            self._axis(routine, last, start, size, self.inner, [*map(rewrite, self.values)])
        return routine


def schedule(
    axes: Sequence[Var], stores: Sequence[Scalar], lanes: int, repeatable: bool = True
) -> tuple[Routine, Size]:
    """A routine, without its outputs, that does `stores` (places and values, alternating), and its time in cycles."""
    planned = _Schedule(axes, stores, lanes, repeatable)
    return planned.routine(), product(axis.extent for axis in planned.outer) * planned.work // lanes


def _can_be_lanes(body: Sequence[Statement], axis: Var) -> bool:
    if any(statement.kind not in (Action.STORE, Action.BIND) for statement in body):
        return False
    places = [statement.values[0] for statement in body if statement.kind is Action.STORE]
    loops = any(value.binds for value in walk(values_in(body)))
    return not loops and all(stride_of(place.sizes[0], axis) not in (None, 0) for place in places)


def _with_vector_loops(routine: Routine, body: Sequence[Statement], lanes: int) -> None:
    for statement in body:
        axis = statement.variable
        if statement.independent and axis and _can_be_lanes(statement.bodies[0], axis):

            def turn(position: Size, loop: Statement = statement, axis: Var = axis) -> None:
                for inner in map_values(loop.bodies[0], Rewriter({axis: position})):
                    routine.add(inner)

            count = statement.values[0].as_index()
            vector_loop(routine, 0, larger(count, 0), lanes, turn, repeatable=False)
            continue
        values = tuple(reductions.accelerated(statement.values, lanes, None))
        copy = Statement(statement.kind, values, tuple([] for _ in statement.bodies), axis)
        routine.add(copy)
        for inner, target in zip(statement.bodies, copy.bodies, strict=True):
            with routine.inside(target):
                _with_vector_loops(routine, inner, lanes)


def with_vector_loops(source: Routine, lanes: int) -> Routine:
    """Any routine, with its independent loops and its reductions as vectors where they can be."""
    routine = Routine(source.shape)
    routine.axes, routine.outputs = source.axes, source.outputs
    _with_vector_loops(routine, source.body, lanes)
    return routine
