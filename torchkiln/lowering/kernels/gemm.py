"""Matrix products and direct convolutions: how each becomes a Problem for the multiplier."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from torchkiln.common.cpus import Cpu
from torchkiln.lowering.ir import dtypes
from torchkiln.lowering.ir.index import Size, Var, ceildiv, clamp, estimate, flatten, product, smaller, variables_of
from torchkiln.lowering.ir.known import axes_of, is_frozen
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.products import Contraction
from torchkiln.lowering.ir.repeats import built_once
from torchkiln.lowering.ir.rewrite import Rewriter, has_loop, loads_in, replace_all, substitute
from torchkiln.lowering.ir.scalar import Scalar, reduction
from torchkiln.lowering.ir.steps import Buffer, Layout
from torchkiln.lowering.ir.tensor import Constant, Node, tensor_of
from torchkiln.lowering.kernels.interface import KernelContext, MatchedKernel
from torchkiln.lowering.kernels.parts.arrangement import Arrangement, has_columns, kind_of
from torchkiln.lowering.kernels.parts.axes import Nest
from torchkiln.lowering.kernels.parts.multiplier import Multiplier, Problem, extents
from torchkiln.lowering.kernels.parts.output import Output
from torchkiln.lowering.kernels.parts.packing import InPanels, constant_view, matrix_axes, pack_panels
from torchkiln.lowering.kernels.parts.packing_multiplier import PackingMultiplier, private_panel
from torchkiln.lowering.kernels.parts.reductions import IRREGULAR, distance
from torchkiln.lowering.kernels.parts.tiles import Tile, choose_tile

_SMALLEST = 512  # multiply-adds; below this the plain loops do as well
_LONG_DEPTH = 2048
_TASKS = 32
_FAR = 64  # values between two steps
_BLOCK = 8  # rows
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


def _parts_for_packing(problem: Problem) -> int:
    """Each panel reads the whole left operand, so a long one goes in parts that stay in a cache meanwhile."""
    depth = problem.depth[0].extent
    if not isinstance(depth, int) or depth < 4 * _LONG_DEPTH:
        return 1
    chunk = estimate(problem.panels.numel) // problem.tile.width
    fitting = (n for n in range(1, depth // _LONG_DEPTH + 1) if depth % n == 0)
    return max(n for n in fitting if n == 1 or (depth // n - 1) % chunk + 1 >= problem.tile.lanes)


def _with_depth_split(
    problem: Problem, source: Scalar | None, parts: int
) -> tuple[Problem, Scalar | None, tuple[Scalar, Scalar]]:
    """The problem and its unpacked operand with a batch axis for the parts, and the place and value that add them."""
    slowest, *faster = problem.depth
    part, rest, output = Var(parts), Var(slowest.extent // parts), problem.output
    moved = Rewriter({slowest: part.index * rest.extent + rest.index})
    axes = [part, *problem.batch, *problem.rows, problem.column]
    place = Buffer(extents(axes), output.element.dtype).stored(flatten([axis.index for axis in axes], extents(axes)))
    value = output.after(reduction(Opcode.ADD, [part], [parts], place)).value
    partial = Output(place, output.element, output.element)
    split = dataclasses.replace(
        problem,
        batch=[*problem.batch, part],
        depth=[rest, *faster],
        left=moved(problem.left),
        output=partial,
        parts=parts,
    )
    return split, None if source is None else moved(source), (output.place, value)


class Gemm(MatchedKernel):
    def __init__(self, product: Contraction) -> None:
        self.product = product
        self.reads_often, self.reads_once = [product.left], [product.right]

    @classmethod
    def match(cls, node: Node, cpu: Cpu) -> Gemm | None:
        if not isinstance(node, Contraction) or node.dtype not in (dtypes.float32, dtypes.float64):
            return None
        if not has_columns(node) or estimate(node.numel * product(extents(node.depth))) < _SMALLEST:
            return None
        rows = product(axis.extent for axis in node.axes if axis not in node.right.variables)
        # Packing on each call costs more than it saves on one or two rows.
        return cls(node) if estimate(rows) > 2 or is_frozen(node.right) else None

    @property
    def kind(self) -> str:
        return kind_of(self.product)

    def build(self, context: KernelContext, output: Output) -> None:
        problem, source = self._problem(context, output, None, may_pack_inside=True)
        parts = _parts_of_depth(problem) if source is None else _parts_for_packing(problem)
        if parts > 1:
            problem, source, sums = _with_depth_split(problem, source, parts)
        multiplier = (
            Multiplier(problem, context.cpu) if source is None else PackingMultiplier(problem, context.cpu, source)
        )
        context.dispatch(
            built_once(multiplier.routine, multiplier),
            [problem.output.buffer],
            self.kind,
            2 * multiplier.multiply_adds,
            self.product.dtype.name,
        )
        if parts > 1:
            context.fill([*problem.batch[:-1], *problem.rows, problem.column], *sums, "sum of parts")

    def problem(self, context: KernelContext, output: Output, tile: Tile | None = None) -> Problem:
        return self._problem(context, output, tile, may_pack_inside=False)[0]

    def _problem(
        self, context: KernelContext, output: Output, tile: Tile | None, may_pack_inside: bool
    ) -> tuple[Problem, Scalar | None]:
        """With the right operand, if the multiplier is to pack it."""
        axes = Arrangement(self.product, self._left(context), [context.resolved(self.product.right)], output)
        batch, rows, column = axes.batch, axes.rows, axes.column
        depth = Nest(self.product.depth, [axes.left], axes.rights).split()
        (left,), (right,) = depth.values, depth.followers
        depth.axes.sort(key=lambda axis: -distance(left, axis))
        tile = tile or self.tile_for(context.cpu, column.extent)
        if may_pack_inside and not is_frozen(right) and not has_loop(right):
            both = Nest(depth.axes, [left, context.addressed(right)]).merge()
            if panel := private_panel(both.values[1], (batch, rows, [column], both.axes), tile, context.cpu):
                return Problem(batch, rows, column, both.axes, both.values[0], panel, tile, axes.output), both.values[1]
        panels = self.panels(context, right, batch, column, depth.axes, tile.width)
        merged = Nest(depth.axes, [left]).merge()
        return Problem(batch, rows, column, merged.axes, merged.values[0], panels, tile, axes.output), None

    def packed_weights(self, context: KernelContext) -> tuple[Constant, Callable[[], Layout | None]] | None:
        right, column = context.resolved(self.product.right), self.product.axes[self.product.column]
        width, depth = self.tile_for(context.cpu, column.extent).width, list(self.product.depth)
        if (found := matrix_axes(right, column, depth)) is None or estimate(column.extent) <= width:
            return None
        matrix, order = found

        def layout() -> Layout | None:
            panels = self._packed_now(context, right, [], column, depth, width)
            return InPanels(panels, order, column.extent) if panels else None

        return matrix, layout

    def tile_for(self, cpu: Cpu, columns: Size) -> Tile:
        cpu = dataclasses.replace(cpu, lanes=cpu.lanes * 4 // self.product.dtype.bytes)
        if isinstance(columns, int) and columns < cpu.lanes:
            columns = 1 << (columns - 1).bit_length()
        return choose_tile(cpu, columns)

    def _left(self, context: KernelContext) -> Scalar:
        """The left operand on buffers. If each step of the sum would land in another cache line, it is a copy."""
        source = self.product
        left, loads, depth = context.addressed(source.left), loads_in([source.left]), set(source.depth)
        nearest = min((distance(left, axis) for axis in depth), default=0)
        if len(loads) != 1 or not _FAR <= nearest < IRREGULAR or estimate(source.shape[source.column]) < _WORTH_A_COPY:
            return left
        (load,) = loads
        if (blocked := self._in_blocks_of_rows(context, left)) is not None:
            return blocked
        used = [variables_of(index) for index in load.sizes]
        order = sorted(range(len(used)), key=lambda axis: (bool(used[axis] & depth), used[axis] <= depth))

        def element(*at: Size) -> Scalar:
            return tensor_of(load).stored(*(at[order.index(axis)] for axis in range(len(at))))

        copy = context.temporary([tensor_of(load).shape[axis] for axis in order], load.dtype, element, "transpose")
        return replace_all(source.left, {load: copy.at([load.sizes[axis] for axis in order])})

    def _in_blocks_of_rows(self, context: KernelContext, left: Scalar) -> Scalar | None:
        """Where neighbouring rows lie side by side, as in a weight's gradient, a copy by whole vectors will do."""
        axes = axes_of(left)
        row = next((axis for axis in axes if distance(left, axis) == 1 and axis.extent % _BLOCK == 0), None)
        if row is None or self.product.window or len(self.product.depth) != 1:
            return None
        others = sorted((axis for axis in axes if axis is not row), key=lambda axis: axis in self.product.depth)

        def element(block: Size, *at: Size) -> Scalar:
            return substitute(left, {**dict(zip(others, at)), row: block * _BLOCK + at[-1]})

        copy = context.temporary([row.extent // _BLOCK, *extents(others), _BLOCK], left.dtype, element, "pack")
        return copy.at([row.index // _BLOCK, *(axis.index for axis in others), row.index % _BLOCK])

    def _packed_now(
        self, context: KernelContext, right: Scalar, batch: list[Var], column: Var, depth: list[Var], width: int
    ) -> Buffer | None:
        found = constant_view(right, [*batch, column, *depth])
        if found is None or not context.packs_now(found, width):
            return None
        (key, view), shape = found, [*extents(batch), ceildiv(column.extent, width), *extents(depth), width]
        dtype = dtypes.BY_NAME[view.dtype.name]
        return context.once((key, width), lambda: Buffer(shape, dtype, lambda: pack_panels(view, len(batch), width)))

    def panels(
        self, context: KernelContext, right: Scalar, batch: list[Var], column: Var, depth: list[Var], width: int
    ) -> Buffer:
        if packed := self._packed_now(context, right, batch, column, depth, width):
            return packed
        if not batch and (lent := context.lent_panels(right, [column, *depth], width)):
            return lent
        columns = column.extent
        shape = [*extents(batch), ceildiv(columns, width), *extents(depth), width]
        if right.op is Opcode.CAST and right.args[0].dtype.bits < right.dtype.bits and is_frozen(right):
            right = right.args[0]  # it stays in memory, so it stays narrow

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

        return context.temporary(shape, right.dtype, element, "pack").buffer
