"""Products of a few vectors with a large matrix that is not compiled in.

They wait for memory, so packing would gain nothing. The matrix is read once, where it lies, in several streams.
"""

from __future__ import annotations

import functools

from torchkiln.common.cpus import Cpu
from torchkiln.lowering.ir.dtypes import float32, float64
from torchkiln.lowering.ir.index import Size, Var, ceildiv, estimate, fixed, product, smaller
from torchkiln.lowering.ir.known import axes_of
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.products import Contraction
from torchkiln.lowering.ir.rewrite import Rewriter, loads_in, substitute
from torchkiln.lowering.ir.routine import Private, Routine
from torchkiln.lowering.ir.scalar import Scalar, const, fma, reduce
from torchkiln.lowering.ir.tensor import Node, tensor_of
from torchkiln.lowering.kernels.interface import KernelContext, MatchedKernel
from torchkiln.lowering.kernels.loops import vector_loop
from torchkiln.lowering.kernels.parts.output import Output
from torchkiln.lowering.kernels.parts.packing import constant_view
from torchkiln.lowering.kernels.parts.reductions import distance
from torchkiln.lowering.kernels.parts.tiles import Accumulators, Tile, across_lanes, prefetch, unrolled_loop

_STREAMS = 8
_AHEAD = 128  # elements
_MOST_VECTORS = 4
_SMALLEST = 1 << 16  # elements of the matrix; a smaller one is in the cache, where plain loops do as well
_WIDEST = 1024  # sums that one worker keeps: longer streams, against fewer pieces to share


class MatrixVector(MatchedKernel):
    def __init__(self, source: Contraction, matrix: Scalar, vector: Scalar, column: Var) -> None:
        self.source, self.column, self.depth = source, column, source.depth[0]
        self.reads_often, self.reads_once = [vector], [matrix]

    @classmethod
    def match(cls, node: Node, cpu: Cpu) -> MatrixVector | None:
        if type(node) is not Contraction or node.dtype not in (float32, float64) or node.window or len(node.depth) != 1:
            return None
        moving = [axis for axis in node.axes if axis.extent != 1]
        for matrix, vector in ((node.right, node.left), (node.left, node.right)):
            own = [axis for axis in moving if axis not in vector.variables]
            vectors = product(axis.extent for axis in moving if axis not in matrix.variables)
            is_few = (
                isinstance(vectors, int) and vectors <= _MOST_VECTORS and not constant_view(matrix, axes_of(matrix))
            )
            if is_few and own and {own[-1], *node.depth} <= matrix.variables and isinstance(own[-1].extent, int):
                is_large = own[-1].extent >= 4 * cpu.lanes <= estimate(node.depth[0].extent)
                if is_large and estimate(node.numel * node.depth[0].extent) // fixed(vectors) >= _SMALLEST:
                    return cls(node, matrix, vector, own[-1])
        return None

    def build(self, context: KernelContext, output: Output) -> None:
        source, columns = self.source, fixed(self.column.extent)
        self.lanes, operands = (
            context.cpu.lanes * 4 // source.dtype.bytes,
            [*map(context.addressed, self.reads_once + self.reads_often)],
        )
        is_by_rows = distance(operands[0], self.depth) <= distance(operands[0], self.column)
        width = (
            _STREAMS if is_by_rows else ceildiv(columns, max(ceildiv(columns, _WIDEST), 2) * self.lanes) * self.lanes
        )
        # Vectors that share the matrix go innermost, and so find their part of it in the cache.
        axes = sorted(source.axes, key=lambda axis: (axis not in operands[0].variables, axis is self.column))
        routine = Routine([ceildiv(columns, width) if axis is self.column else axis.extent for axis in axes])
        at = dict(zip(axes, routine.position, strict=True))
        block = at.pop(self.column)
        self.matrix, self.vector = (substitute(operand, at) for operand in operands)
        first, sums = (
            routine.index(smaller(block * width, columns - width)),
            Private([width], source.dtype),
        )
        (self._dot_rows if is_by_rows else self._add_rows)(routine, first, sums)

        def write(number: Size) -> None:
            output.write(routine, {**at, self.column: first + number}, routine.read(sums, number))

        vector_loop(routine, 0, width, self.lanes, write, repeatable=True)
        work = product(source.shape) * self.depth.extent
        context.dispatch(routine, [output.buffer], "matmul", 2 * work, source.dtype.name, cycles=work // 4)

    def _factors(self, column: Size, k: Size) -> tuple[Scalar, Scalar]:
        at = {self.column: column, self.depth: k}
        return substitute(self.matrix, at), substitute(self.vector, at)

    def _prefetch(self, routine: Routine, column: Size, k: Size) -> None:
        loads = loads_in([self.matrix])
        for load in loads if len(loads) == 1 else ():  # an address that is read from memory could be out of range
            prefetch(routine, tensor_of(load), Rewriter({self.column: column, self.depth: k}).size(load.sizes[0]), 3)

    def _dot_rows(self, routine: Routine, first: Size, sums: Private) -> None:
        """Each sum runs along memory."""
        lanes, count = self.lanes, self.depth.extent
        with routine.lanes(lanes) as lane:
            totals = Accumulators(
                routine, lane, Tile(_STREAMS, lanes, lanes), _STREAMS, lambda *_: const(0, sums.dtype)
            )
            with routine.loop(count // lanes) as block:
                for row in range(_STREAMS):
                    self._prefetch(routine, first + row, block * lanes + _AHEAD)
                olds = enumerate(totals.get())
                totals.set([fma(*self._factors(first + row, block * lanes + lane), old) for row, old in olds])
            totals.each(lambda row, _, total: routine.write(sums, [row], across_lanes(Opcode.ADD, total)))
        if count % lanes != 0:
            with routine.loop(_STREAMS) as number:

                def term(k: Size) -> Scalar:
                    element, factor = self._factors(first + number, count - 1 - k)
                    return element * factor

                routine.write(sums, [number], routine.read(sums, number) + reduce(Opcode.ADD, [count % lanes], term))

    def _add_rows(self, routine: Routine, first: Size, sums: Private) -> None:
        """The sums run across memory, so several rows of the matrix are added to them at a time."""

        def add(start: Size, steps: int) -> None:
            with routine.loop(sums.numel // self.lanes) as block, routine.lanes(self.lanes) as lane:
                number = block * self.lanes + lane
                for step in range(steps):
                    self._prefetch(routine, first + block * self.lanes, start + steps + step)
                (element, factor), *rest = (self._factors(first + number, start + step) for step in range(steps))
                part = functools.reduce(lambda total, pair: fma(pair[0], pair[1], total), rest, element * factor)
                routine.write(sums, [number], routine.read(sums, number) + part)

        vector_loop(routine, 0, sums.numel, self.lanes, lambda number: routine.write(sums, [number], 0), True)
        unrolled_loop(routine, self.depth.extent, add, _STREAMS)
