"""Products of floats with constant int8 or int4 weights, which stay narrow until they are in a register."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from torchkiln.common.cpus import Cpu
from torchkiln.lowering.ir.dtypes import DType, float32, int32, uint8
from torchkiln.lowering.ir.index import Size, Var, ceildiv, fixed, product, smaller
from torchkiln.lowering.ir.known import axes_of, precomputed, table_of
from torchkiln.lowering.ir.products import Contraction
from torchkiln.lowering.ir.quantized import Affine, affine_form
from torchkiln.lowering.ir.repeats import built_once
from torchkiln.lowering.ir.routine import Routine
from torchkiln.lowering.ir.scalar import Scalar, const, fma, scalar
from torchkiln.lowering.ir.steps import Buffer, Layout
from torchkiln.lowering.ir.tensor import Constant, Node
from torchkiln.lowering.kernels.interface import KernelContext, MatchedKernel
from torchkiln.lowering.kernels.parts.arrangement import Arrangement, has_columns, kind_of
from torchkiln.lowering.kernels.parts.axes import Nest
from torchkiln.lowering.kernels.parts.multiplier import Multiplier, Place, Problem, extents
from torchkiln.lowering.kernels.parts.output import Output
from torchkiln.lowering.kernels.parts.packing import InPanels, constant_view, matrix_axes, narrowest, pack_panels
from torchkiln.lowering.kernels.parts.reductions import distance
from torchkiln.lowering.kernels.parts.tiles import LINE, Tile, choose_tile, prefetch

_AHEAD = 2048  # bytes


@dataclass(frozen=True)
class _Decoding:
    """A weight is code * scale + offset, with a scale for each run of `group` steps. `offset` may be in scales."""

    bits: int
    group: int
    scales: Buffer | None = None
    offset: Buffer | float = 0.0


class _Unpacker(Multiplier):
    """With 4 bits, a byte holds a column's codes for two steps, the earlier in its low half."""

    def __init__(self, problem: Problem, cpu: Cpu, decoding: _Decoding) -> None:
        super().__init__(problem, cpu)
        self.decoding = decoding
        if decoding.bits == 4:  # its panels are so short that one prefetched stream is faster
            self.streams = 1

    def right(self, address: Size) -> Scalar:
        width, decoding = self.problem.tile.width, self.decoding
        step, column = address // width, address % width
        if decoding.bits == 8:
            code = self.problem.panels.stored(address).to(float32)
        else:
            byte = self.problem.panels.stored(step // 2 * width + column).to(int32)
            code = ((byte >> scalar(step % 2 * 4, int32)) & 15).to(float32)
        if decoding.scales is None:
            return code
        place = step // decoding.group * width + column
        scale, offset = decoding.scales.stored(place), decoding.offset
        if isinstance(offset, Buffer):
            return fma(code, scale, offset.stored(place))
        return fma(code, scale, scale * offset) if offset else code * scale

    def _prefetch(self, routine: Routine, at: Place, span: Size, k: Size, steps: int) -> None:
        width, per_byte, start = self.problem.tile.width, 8 // self.decoding.bits, self._start(at, span)
        for offset in range(0, steps * width // per_byte if self.streams == 1 else 0, LINE):
            prefetch(routine, self.problem.panels, (start + k) // per_byte * width + _AHEAD + offset)


def _packed(
    context: KernelContext,
    key: Hashable,
    matrices: Callable[[], np.ndarray],
    shape: Sequence[int],
    dtype: DType,
    batch_rank: int,
    width: int,
) -> Buffer:
    """The panels of `matrices()`, of `shape`: made now, or at load if the code for several CPUs shares them."""
    batch, (columns, *depth) = shape[:batch_rank], shape[batch_rank:]
    dims = [*batch, ceildiv(columns, width), *depth, width]
    if not context.shares_weights:
        return context.once(
            (key, width), lambda: Buffer(dims, dtype, lambda: pack_panels(matrices(), batch_rank, width))
        )
    plain = context.once(key, lambda: Constant(narrowest(np.ascontiguousarray(matrices()))))

    def element(*at: Size) -> Scalar:
        column = smaller(at[batch_rank] * width, columns - width) + at[-1]
        return plain.stored(*at[:batch_rank], column, *at[batch_rank + 1 : -1]).to(dtype)

    return context.temporary(dims, dtype, element, "pack", shared=True).buffer


def _tile(cpu: Cpu, columns: Size) -> Tile:
    """A single row needs many vectors in flight, and all users of a weight must pack it alike."""
    return choose_tile(replace(cpu, tiles=tuple(sorted(cpu.tiles, key=lambda shape: -shape[1]))), columns)


class WeightOnlyGemm(MatchedKernel):
    def __init__(self, source: Contraction, form: Affine) -> None:
        self.product, self.form = source, form
        self.reads_often: list[Scalar] = [source.left]
        self.reads_once: list[Scalar] = []

    @classmethod
    def match(cls, node: Node, cpu: Cpu) -> WeightOnlyGemm | None:
        if type(node) is not Contraction or node.dtype is not float32 or not (form := affine_form(node.right)):
            return None
        if not node.depth or not has_columns(node):
            return None
        axes = [node.axes[node.column], *node.depth]
        nest = Nest(axes, [form.codes, form.scale, form.zero, form.offset]).split()
        codes, *tables = nest.values
        if not isinstance(product(extents(axes)), int) or constant_view(form.codes, axes_of(form.codes)) is None:
            return None
        return cls(node, form) if all(table_of(table, axes_of(table)) is not None for table in tables) else None

    def _range(self, context: KernelContext) -> tuple[int, int]:
        found = constant_view(self.form.codes, axes_of(self.form.codes))
        assert found is not None
        return context.once(("range", found.key), lambda: (int(found.values.min()), int(found.values.max())))

    def packed_weights(self, context: KernelContext) -> tuple[Constant, Callable[[], Layout | None]] | None:
        column, depth, codes = self.product.axes[self.product.column], self.product.depth, self.form.codes
        width, found = _tile(context.cpu, column.extent).width, matrix_axes(codes, column, depth)
        is_grouped = not (self.form.scale.variables | self.form.zero.variables | self.form.offset.variables) <= {column}
        if (
            context.shares_weights
            or found is None
            or is_grouped
            or (bounds := self._range(context))[1] - bounds[0] <= 15
        ):
            return None
        matrix, order = found
        return matrix, lambda: InPanels(
            self._panels(context, [], column, codes, depth, width, None)[1], order, column.extent
        )

    def build(self, context: KernelContext, output: Output) -> None:
        source, form = self.product, self.form
        least, greatest = self._range(context)
        is_plain = precomputed(form.zero) is const(0, int32) and not form.has_offset
        scales_late = is_plain and greatest - least > 15 and form.scale.variables.isdisjoint(source.depth)
        if scales_late:
            output = output.after(output.element * context.addressed(precomputed(form.scale)))
        axes = Arrangement(
            source, context.addressed(source.left), [form.codes, form.zero, form.scale, form.offset], output
        )
        nest = Nest(source.depth, [axes.left, *axes.rights]).split()
        left, codes, *tables = nest.values
        grouped = frozenset().union(*(table.variables for table in tables))
        depth = sorted(nest.axes, key=lambda axis: (axis not in grouped, -distance(left, axis)))
        outer = [axis for axis in depth if axis in grouped]
        group = fixed(product(extents(depth[len(outer) :])))
        tile = _tile(context.cpu, axes.column.extent)
        is_int4 = greatest - least <= 15 and group % 2 == 0
        bias = (-8 if -8 <= least and greatest <= 7 else least) if is_int4 else 0  # what the stored codes lack
        key, panels = self._panels(
            context, axes.batch, axes.column, codes, depth, tile.width, bias if is_int4 else None
        )
        decoding = _Decoding(4 if is_int4 else 8, group)
        if not scales_late:
            decoding = self._with_tables(context, decoding, key, axes, outer, tables, bias, tile.width)
        inner = Nest(depth[len(outer) :], [left]).merge()
        problem = Problem(
            axes.batch, axes.rows, axes.column, [*outer, *inner.axes], inner.values[0], panels, tile, axes.output
        )
        unpacker = _Unpacker(problem, context.cpu, decoding)
        kind = f"{kind_of(source)}, int{decoding.bits} weights"
        context.dispatch(
            built_once(unpacker.routine, unpacker),
            [output.buffer],
            kind,
            2 * unpacker.multiply_adds,
            cycles=panels.numel // 4,
        )

    def _panels(
        self,
        context: KernelContext,
        batch: Sequence[Var],
        column: Var,
        codes: Scalar,
        depth: Sequence[Var],
        width: int,
        bias: int | None,
    ) -> tuple[Hashable, Buffer]:
        found = constant_view(codes, [*batch, column, *depth])
        assert found is not None
        key, view = (found.key, bias), found.values
        shape = [*view.shape[: len(batch) + 1], fixed(product(extents(depth))) // (1 if bias is None else 2)]

        def matrix() -> np.ndarray:
            if bias is None:
                return view.reshape(shape)
            halves = (view - view.dtype.type(bias)).view(np.uint8).reshape(*shape, 2)
            return halves[..., 0] | halves[..., 1] << 4

        return key, _packed(context, key, matrix, shape, codes.dtype if bias is None else uint8, len(batch), width)

    def _with_tables(
        self,
        context: KernelContext,
        decoding: _Decoding,
        key: Hashable,
        axes: Arrangement,
        outer: Sequence[Var],
        tables: Sequence[Scalar],
        bias: int,
        width: int,
    ) -> _Decoding:
        zero, scale, offset = (table_of(table, [*axes.batch, axes.column, *outer]) for table in tables)
        assert zero is not None and scale is not None and offset is not None

        def buffer(table: np.ndarray) -> Buffer:
            wide = table.astype(np.float32)
            return _packed(context, (key, wide.tobytes()), lambda: wide, wide.shape, float32, len(axes.batch), width)

        steps = bias - zero.astype(np.float64)
        if not offset.any() and (steps == steps.flat[0]).all():
            return replace(decoding, scales=buffer(scale), offset=float(steps.flat[0]))
        return replace(decoding, scales=buffer(scale), offset=buffer(steps * scale + offset))
