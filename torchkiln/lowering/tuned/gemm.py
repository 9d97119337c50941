"""Matrix products and direct convolutions: rows of any addresses, times packed panels."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torchkiln.lowering.graph import dtypes
from torchkiln.lowering.graph.index import Size, Var, ceildiv, clamp, estimate, flatten, larger, product, smaller, unflatten
from torchkiln.lowering.graph.products import Contraction
from torchkiln.lowering.graph.rewrite import substitute
from torchkiln.lowering.graph.routine import Private, Routine
from torchkiln.lowering.graph.scalar import Scalar, const, fma
from torchkiln.lowering.graph.tensor import Node
from torchkiln.lowering.plan import Buffer
from torchkiln.lowering.tuned.axes import Nest
from torchkiln.lowering.tuned.machine import Machine
from torchkiln.lowering.tuned.output import Output
from torchkiln.lowering.tuned.packing import constant_view, pack_panels
from torchkiln.lowering.tuned.reductions import distance
from torchkiln.lowering.tuned.tiles import LINE, Accumulators, Tile, choose_tile, each_tile, prefetch

if TYPE_CHECKING:
    from torchkiln.lowering.tuned.planner import TunedPlanner

_SMALLEST = 512  # multiply-adds; below this the plain loops do as well
_GRAIN = 1 << 17  # multiply-adds that make a workgroup worth starting
_WORKGROUPS = 48


def extents(axes: Sequence[Var]) -> list[Size]:
    return [axis.extent for axis in axes]


@dataclass
class Problem:
    """out[batch, rows, column] = the sum over depth of left[batch, rows, depth] * panels[batch, panel, depth, lane]."""

    batch: list[Var]
    rows: list[Var]
    column: Var
    depth: list[Var]
    left: Scalar
    panels: Buffer
    tile: Tile
    output: Output


class Multiplier:
    """Builds the routine for a Problem. Other arithmetic overrides `right` and `multiply_add`."""

    def __init__(self, problem: Problem, machine: Machine) -> None:
        self.problem, self.machine = problem, machine
        self.rows, self.depth = product(extents(problem.rows)), product(extents(problem.depth))
        self.panels = ceildiv(problem.column.extent, problem.tile.width)
        self.tiles = ceildiv(self.rows, problem.tile.height)

    @property
    def multiply_adds(self) -> Size:
        return product(extents(self.problem.batch)) * self.rows * self.problem.column.extent * self.depth

    def right(self, address: Size) -> Scalar:
        return self.problem.panels.stored(address).to(dtypes.float32)

    def multiply_add(self, left: Scalar, right: Scalar, total: Scalar) -> Scalar:
        return fma(left, right, total)

    def _blocks(self) -> tuple[Size, Size]:
        """How many tiles and panels a workgroup takes."""
        problem, tile = self.problem, self.problem.tile
        batch = larger(product(extents(problem.batch)), 1)
        wanted = ceildiv(clamp(self.multiply_adds // _GRAIN, 1, _WORKGROUPS), batch)
        read = sum(estimate(load.detail.numel) for load in [problem.left, *problem.left.args] if load.op == "load")
        row_bytes = 4 * max(min(estimate(self.depth), read // max(estimate(self.rows * batch), 1)), 1)
        # The rows of a block stay in the cache while the panels pass by.
        most_tiles = max(self.machine.cache * 3 // 8 // (row_bytes * tile.height), 6)
        row_blocks = ceildiv(self.tiles, most_tiles)
        if estimate(self.depth * problem.column.extent) * 4 <= self.machine.cache // 2:
            row_blocks = larger(row_blocks, smaller(wanted, self.tiles))
        column_blocks = clamp(ceildiv(wanted, larger(row_blocks, 1)), 1, self.panels)
        row_blocks = larger(row_blocks, smaller(wanted // column_blocks // 2, self.tiles // 4))
        return larger(ceildiv(self.tiles, larger(row_blocks, 1)), 1), larger(self.panels // column_blocks, 1)

    def routine(self) -> Routine:
        problem = self.problem
        self.block_tiles, block_panels = self._blocks()
        routine = Routine([*extents(problem.batch), ceildiv(self.tiles, self.block_tiles), ceildiv(self.panels, block_panels)])
        *batch, row_block, column_block = routine.position
        first_tile, first_panel = row_block * self.block_tiles, column_block * block_panels
        with routine.loop(smaller(block_panels, self.panels - first_panel)) as panel:
            run = functools.partial(self._tile, routine, batch, first_panel + panel)
            count = smaller(self.block_tiles, self.tiles - first_tile)
            each_tile(routine, self.rows, problem.tile.height, run, first_tile, count)
        return routine

    def _tile(self, routine: Routine, batch: Sequence[Size], panel: Size, turn: Size, rows: list[Size]) -> None:
        problem, width, columns = self.problem, self.problem.tile.width, self.problem.column.extent

        def position(row: Size) -> dict[Any, Size]:
            return dict(zip([*problem.batch, *problem.rows], [*batch, *unflatten(row, extents(problem.rows))], strict=True))

        lefts = [substitute(problem.left, position(row)) for row in rows]
        start = flatten([*batch, panel], [*extents(problem.batch), self.panels]) * self.depth
        *slow, fast = problem.depth or [Var(1)]
        with routine.lanes(problem.tile.lanes) as lane:
            totals = Accumulators(routine, lane, problem.tile, len(rows), lambda *_: const(0, problem.output.element.dtype))
            with contextlib.ExitStack() as loops:
                at = {axis: loops.enter_context(routine.loop(axis.extent)) for axis in slow}
                done = flatten(list(at.values()), extents(slow)) * fast.extent
                totals.add_products(
                    fast.extent,
                    lambda row, k: substitute(lefts[row], {**at, fast: k}),
                    lambda k, column: self.right((start + done + k) * width + column),
                    lambda k, steps: self._prefetch(routine, start, turn, done + k, steps),
                    self.multiply_add,
                )

            def write(number: Size, offset: Size, total: Scalar) -> None:
                row = rows[0] + number if isinstance(self.rows, int) else smaller(rows[0] + number, self.rows - 1)
                row = rows[number] if isinstance(number, int) else row
                if isinstance(columns, int):
                    column = smaller(panel * width, columns - width) + offset
                    problem.output.write(routine, {**position(row), problem.column: column}, total)
                    return
                with routine.when((panel + 1) * width <= columns):
                    problem.output.write(routine, {**position(row), problem.column: panel * width + offset}, total)
                with routine.otherwise():
                    partial, first = Private([problem.tile.lanes], total.dtype), panel * width + offset - lane
                    routine.write(partial, [lane], total)
                    with routine.loop(smaller(problem.tile.lanes, columns - first)) as one:
                        at = {**position(row), problem.column: first + one}
                        problem.output.write(routine, at, routine.read(partial, one))

            totals.each(write, unrolled=problem.output.is_light and isinstance(columns, int))

    def _prefetch(self, routine: Routine, start: Size, turn: Size, k: Size, steps: int) -> None:
        """Each tile of a block fetches its share of the next panel, so that memory is read at an even pace."""
        panels, width = self.problem.panels, self.problem.tile.width
        if estimate(panels.numel) * panels.dtype.bytes <= self.machine.cache // 4:
            return
        tiles, line = estimate(self.block_tiles), LINE // panels.dtype.bytes
        pace = ceildiv(width, tiles)
        ahead = (start + k) * width + 32 * line if tiles == 1 else (start + self.depth) * width + (turn * self.depth + k) * pace
        for offset in range(0, steps * pace, line):
            prefetch(routine, panels, ahead + offset)


class Gemm:
    def __init__(self, product: Contraction) -> None:
        self.product = product
        self.reads_often, self.reads_once = [product.left], [product.right]

    @classmethod
    def match(cls, node: Node, machine: Machine) -> Gemm | None:
        if not isinstance(node, Contraction) or node.dtype is not dtypes.float32:
            return None
        nest = Nest([node.axes[node.column]], [node.left]).split()
        if not nest.axes or nest.axes[-1] in nest.values[0].variables or estimate(nest.axes[-1].extent) < 3:
            return None
        if estimate(node.numel * product(extents(node.depth))) < _SMALLEST:
            return None
        rows = product(axis.extent for axis in node.axes if axis not in node.right.variables)
        # Packing at run time costs more than it saves on one or two rows.
        used = [axis for axis in (*node.axes, *node.depth) if axis in node.right.variables]
        return cls(node) if estimate(rows) > 2 or constant_view(node.right, used) else None

    def build(self, planner: TunedPlanner, output: Output) -> None:
        source = self.product
        left, right = planner.addressed(source.left), planner.resolved(source.right)
        columns = Nest([source.axes[source.column]], [left], [right, output.place, output.value]).split()
        *groups, column = columns.axes
        depth = Nest(source.depth, columns.values, columns.followers).split()
        (left,), (right, place, value) = depth.values, depth.followers
        others = [*(a for n, a in enumerate(source.axes) if n != source.column and a.extent != 1), *groups]
        batch = [axis for axis in others if axis in right.variables]
        rows = [axis for axis in others if axis not in batch]
        depth.axes.sort(key=lambda axis: -distance(left, axis))
        tile = choose_tile(planner.machine, column.extent)
        panels = self._panels(planner, right, batch, column, depth.axes, tile.width)
        merged = Nest(depth.axes, [left]).merge()
        problem = Problem(batch, rows, column, merged.axes, merged.values[0], panels, tile, Output(place, value, output.element))
        multiplier = Multiplier(problem, planner.machine)
        taps = source.window and "x".join(map(str, source.window.filters.shape[2:]))
        planner.dispatch(multiplier.routine(), [output.buffer], f"conv {taps}" if taps else "matmul", 2 * multiplier.multiply_adds)

    def _panels(
        self, planner: TunedPlanner, right: Scalar, batch: list[Var], column: Var, depth: list[Var], width: int
    ) -> Buffer:
        columns = column.extent
        shape = [*extents(batch), ceildiv(columns, width), *extents(depth), width]
        if found := constant_view(right, [*batch, column, *depth]):
            key, view = found
            dtype = dtypes.BY_NAME[view.dtype.name]
            return planner.once((key, width), lambda: Buffer(shape, dtype, lambda: pack_panels(view, len(batch), width)))

        def element(*at: Size) -> Scalar:
            panel, lane = at[len(batch)], at[-1]
            if isinstance(columns, int):
                index = smaller(panel * width, columns - width) + lane
            else:
                index = smaller(panel * width + lane, columns - 1)
            return substitute(right, dict(zip([*batch, column, *depth], [*at[: len(batch)], index, *at[len(batch) + 1 : -1]], strict=True)))

        return planner.temporary(shape, dtypes.float32, element, "pack").buffer
