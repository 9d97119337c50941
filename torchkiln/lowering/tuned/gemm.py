"""Matrix products and direct convolutions: how each becomes a Problem for the multiplier."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

from torchkiln.lowering.ir import dtypes
from torchkiln.lowering.ir.index import Size, Var, ceildiv, clamp, estimate, flatten, product, smaller, variables_of
from torchkiln.lowering.ir.products import Contraction
from torchkiln.lowering.ir.rewrite import Rewriter, loads_in, substitute
from torchkiln.lowering.ir.scalar import Scalar, reduction
from torchkiln.lowering.ir.steps import Buffer
from torchkiln.lowering.ir.tensor import Node
from torchkiln.lowering.tuned.arrangement import Arrangement, has_columns, kind_of, with_element
from torchkiln.lowering.tuned.axes import Nest
from torchkiln.lowering.tuned.machine import Machine
from torchkiln.lowering.tuned.multiplier import Multiplier, Problem, extents
from torchkiln.lowering.tuned.output import Output
from torchkiln.lowering.tuned.packing import constant_view, pack_panels
from torchkiln.lowering.tuned.reductions import IRREGULAR, distance
from torchkiln.lowering.tuned.tiles import Tile, choose_tile

if TYPE_CHECKING:
    from torchkiln.lowering.tuned.planner import TunedPlanner

_SMALLEST = 512  # multiply-adds; below this the plain loops do as well
_LONG_DEPTH = 2048
_TASKS = 32
_FAR = 64  # values between two steps
_WORTH_A_COPY = 48  # columns


def _parts_of_depth(problem: Problem) -> int:
    """A small result of a long sum, such as a filter's gradient, has too few tiles to share among the workers."""
    batch, rows, depth = (product(extents(axes)) for axes in (problem.batch, problem.rows, problem.depth))
    if not isinstance(depth, int) or depth < _LONG_DEPTH:
        return 1
    tasks = batch * ceildiv(rows, 6 * problem.tile.height) * ceildiv(problem.column.extent, problem.tile.width)
    enough = _TASKS if depth < 4 * _LONG_DEPTH else 8 * _TASKS  # a very long sum also gains from parts that fit a cache
    wanted = clamp(min(enough // max(estimate(tasks), 1), 4 * depth // _LONG_DEPTH), 1, _TASKS)
    return max(parts for parts in range(1, wanted + 1) if problem.depth[0].extent % parts == 0)


def _with_depth_split(problem: Problem, parts: int) -> tuple[Problem, tuple[Scalar, Scalar]]:
    """The problem with a batch axis for the parts, and the place and value that add them up."""
    slowest, *faster = problem.depth
    part, rest, output = Var(parts), Var(slowest.extent // parts), problem.output
    left = substitute(problem.left, {slowest: part.index * rest.extent + rest.index})
    axes = [part, *problem.batch, *problem.rows, problem.column]
    place = Buffer(extents(axes), output.element.dtype).stored(flatten([axis.index for axis in axes], extents(axes)))
    value = with_element(output, reduction("add", [part], [parts], place)).value
    partial = Output(place, output.element, output.element)
    split = dataclasses.replace(
        problem, batch=[*problem.batch, part], depth=[rest, *faster], left=left, output=partial, parts=parts
    )
    return split, (output.place, value)


class Gemm:
    def __init__(self, product: Contraction) -> None:
        self.product = product
        self.reads_often, self.reads_once = [product.left], [product.right]

    @classmethod
    def match(cls, node: Node, machine: Machine) -> Gemm | None:
        if not isinstance(node, Contraction) or node.dtype not in (dtypes.float32, dtypes.float64):
            return None
        if not has_columns(node) or estimate(node.numel * product(extents(node.depth))) < _SMALLEST:
            return None
        rows = product(axis.extent for axis in node.axes if axis not in node.right.variables)
        # Packing at run time costs more than it saves on one or two rows.
        used = [axis for axis in (*node.axes, *node.depth) if axis in node.right.variables]
        return cls(node) if estimate(rows) > 2 or constant_view(node.right, used) else None

    @property
    def kind(self) -> str:
        return kind_of(self.product)

    def build(self, planner: TunedPlanner, output: Output) -> None:
        problem = self.problem(planner, output)
        parts = _parts_of_depth(problem)
        if parts > 1:
            problem, sums = _with_depth_split(problem, parts)
        multiplier = Multiplier(problem, planner.machine)
        planner.dispatch(
            multiplier.routine(),
            [problem.output.buffer],
            self.kind,
            2 * multiplier.multiply_adds,
            self.product.dtype.name,
        )
        if parts > 1:
            planner.fill([*problem.batch[:-1], *problem.rows, problem.column], *sums, "sum of parts")

    def problem(self, planner: TunedPlanner, output: Output, tile: Tile | None = None) -> Problem:
        axes = Arrangement(self.product, self._left(planner), [planner.resolved(self.product.right)], output)
        batch, rows, column = axes.batch, axes.rows, axes.column
        depth = Nest(self.product.depth, [axes.left], axes.rights).split()
        (left,), (right,) = depth.values, depth.followers
        depth.axes.sort(key=lambda axis: -distance(left, axis))
        tile = tile or self.tile_for(planner.machine, column.extent)
        panels = self.panels(planner, right, batch, column, depth.axes, tile.width)
        merged = Nest(depth.axes, [left]).merge()
        return Problem(batch, rows, column, merged.axes, merged.values[0], panels, tile, axes.output)

    def tile_for(self, machine: Machine, columns: Size) -> Tile:
        machine = dataclasses.replace(machine, lanes=machine.lanes * 4 // self.product.dtype.bytes)
        is_narrow = isinstance(columns, int) and columns < machine.lanes
        return choose_tile(machine, 1 << (columns - 1).bit_length() if is_narrow else columns)

    def _left(self, planner: TunedPlanner) -> Scalar:
        """The left operand on buffers. If each step of the sum would land in another cache line, it is a copy."""
        source = self.product
        left, loads, depth = planner.addressed(source.left), loads_in([source.left]), set(source.depth)
        nearest = min((distance(left, axis) for axis in depth), default=0)
        if len(loads) != 1 or not _FAR <= nearest < IRREGULAR or estimate(source.shape[source.column]) < _WORTH_A_COPY:
            return left
        (load,) = loads
        used = [variables_of(index) for index in load.sizes]
        order = sorted(range(len(used)), key=lambda axis: (bool(used[axis] & depth), used[axis] <= depth))

        def element(*at: Size) -> Scalar:
            return load.detail.stored(*(at[order.index(axis)] for axis in range(len(at))))

        copy = planner.temporary([load.detail.shape[axis] for axis in order], load.dtype, element, "transpose")
        return Rewriter({}, lambda v: copy.at([load.sizes[axis] for axis in order]) if v is load else v)(source.left)

    def panels(
        self, planner: TunedPlanner, right: Scalar, batch: list[Var], column: Var, depth: list[Var], width: int
    ) -> Buffer:
        columns = column.extent
        shape = [*extents(batch), ceildiv(columns, width), *extents(depth), width]
        if found := constant_view(right, [*batch, column, *depth]):
            key, view = found
            dtype = dtypes.BY_NAME[view.dtype.name]
            return planner.once(
                (key, width), lambda: Buffer(shape, dtype, lambda: pack_panels(view, len(batch), width))
            )

        def element(*at: Size) -> Scalar:
            panel, lane = at[len(batch)], at[-1]
            if isinstance(columns, int) and columns >= width:
                index = smaller(panel * width, columns - width) + lane
            else:
                index = smaller(panel * width + lane, columns - 1)
            return substitute(
                right,
                dict(zip([*batch, column, *depth], [*at[: len(batch)], index, *at[len(batch) + 1 : -1]], strict=True)),
            )

        return planner.temporary(shape, self.product.dtype, element, "pack").buffer
