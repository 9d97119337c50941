"""The gradients of attention in one kernel, which works out the scores again and never stores all of them.

A task is one head. It takes a vector of queries at a time through the keys that the mask shows. Most products come in
pairs of one form, such as keys by queries and values by the results' gradients, whose operands lie as sides 0 and 1.
"""

from __future__ import annotations

import math

from torchkiln.common.cpus import Cpu
from torchkiln.lowering.functions.exponential import softmax_exp
from torchkiln.lowering.ir.attention import AttentionGradients
from torchkiln.lowering.ir.dtypes import float32, int32
from torchkiln.lowering.ir.index import Size, Var, ceildiv, estimate, fixed, flatten, larger, named, product, smaller
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.rewrite import substitute
from torchkiln.lowering.ir.routine import Private, Routine
from torchkiln.lowering.ir.scalar import apply, fma, scalar, where
from torchkiln.lowering.ir.steps import Buffer
from torchkiln.lowering.ir.tensor import Node
from torchkiln.lowering.kernels.bases.masks import Mask
from torchkiln.lowering.kernels.bases.query_vectors import WORTH_SKIPPING, QueryVectors, Vector, turn_rows
from torchkiln.lowering.kernels.interface import KernelContext, MatchedKernel
from torchkiln.lowering.kernels.loops import vector_loop
from torchkiln.lowering.kernels.parts.output import Output
from torchkiln.lowering.kernels.parts.tiles import Accumulators, choose_tile, each_tile
from torchkiln.lowering.targets.registers import free_vector_registers

_WIDTH = 32  # queries, which share a pass over the keys and their gradients
_MOST_FEATURES = 256
_KEYS_AT_ONCE = 96  # that stay in the first cache while the queries' gradients pass over them
_SLACK = 12  # rows, which the last tile of keys may reach past the last key


class FusedAttentionGradients(MatchedKernel):
    def __init__(self, node: AttentionGradients) -> None:
        self.node, self.source, scores = node, node.forward, node.forward.scores
        self.reads_often = [scores.query, node.gradient, self.source.stored_key, self.source.stored_value]
        self.reads_once = [scores.value, scores.scale]

    @classmethod
    def match(cls, node: Node, cpu: Cpu) -> FusedAttentionGradients | None:
        if not isinstance(node, AttentionGradients) or node.dtype is not float32:
            return None
        return cls(node) if isinstance(depth := node.shape[-1], int) and cpu.lanes <= depth <= _MOST_FEATURES else None

    def build(self, context: KernelContext, output: Output) -> None:
        source, self.cpu, self.context = self.source, context.cpu, context
        *batch, query, column = source.axes
        mask = Mask(context, source, skips=estimate(source.keys.extent) >= WORTH_SKIPPING)
        mask.spread_what_is_not_finite(
            (source.scores.query, query, source.scores.features), (self.node.gradient, query, column)
        )
        vectors, whole = (
            named(ceildiv(query.extent, _WIDTH)),
            isinstance(query.extent, int) and query.extent % _WIDTH == 0,
        )
        self.masked = QueryVectors(context, mask, _WIDTH, vectors, whole)
        self.depth = fixed(column.extent)
        self.scoring, self.mixing = choose_tile(self.cpu, _WIDTH), choose_tile(self.cpu, self.depth)
        self.panels = ceildiv(self.depth, self.mixing.width)
        self.columns, self.rows = self.panels * self.mixing.width, source.keys.extent + _SLACK
        self.routine = routine = Routine([axis.extent for axis in batch])
        self.batch, self.head = dict(zip(batch, routine.position)), flatten(routine.position, routine.shape)
        # For each head and key: the key and its value, their gradients, and the two rows of the current vector.
        self.keys, self.sums, self.scores = (
            Buffer([product(routine.shape), 2, self.rows, width], float32)
            for width in (self.depth, self.columns, _WIDTH)
        )
        # The vector's queries and its results' gradients, as rows and turned.
        self.given, self.turned = (Private([2 * _WIDTH * self.depth], float32) for _ in range(2))
        self._copy_keys()
        with routine.loop(vectors) as number:
            self._run(Vector(0, self.batch, number * _WIDTH), output)
        with routine.loop(2) as side, routine.loop(source.keys.extent) as key, routine.loop(self.panels) as panel:
            with routine.lanes(self.mixing.width) as lane:
                total = routine.read(self.sums, self._row(side, key) * self.columns + panel * self.mixing.width + lane)
                output.write(routine, self._place(1 + side, key, self._column(panel) + lane), total)
        flops = 10 * product(source.shape) * source.keys.extent
        context.dispatch(routine, [output.buffer, self.keys, self.sums, self.scores], "attention's gradients", flops)

    def _row(self, side: Size, key: Size) -> Size:
        return (2 * self.head + side) * self.rows + key

    def _column(self, panel: Size) -> Size:
        return smaller(panel * self.mixing.width, self.depth - self.mixing.width)

    def _place(self, which: Size, row: Size, column: Size) -> dict[Var, Size]:
        return dict(zip(self.node.axes, [which, *self.routine.position, row, column], strict=True))

    def _copy_keys(self) -> None:
        routine, source = self.routine, self.source
        key, value = map(self.context.addressed, (source.stored_key, source.stored_value))
        with routine.loop(self.rows) as row:
            at = {**self.batch, source.keys: routine.index(larger(smaller(row, source.keys.extent - 1), 0))}

            def copy(feature: Size) -> None:
                for side, (operand, axis) in enumerate(((key, source.scores.features), (value, source.axes[-1]))):
                    routine.write(
                        self.keys,
                        [self._row(side, row) * self.depth + feature],
                        substitute(operand, {**at, axis: feature}),
                    )

            with routine.when(source.keys.extent > 0):
                vector_loop(routine, 0, self.depth, 4 * self.cpu.lanes, copy, repeatable=True)
            with routine.loop(2) as side, routine.loop(self.panels) as panel, routine.lanes(self.mixing.width) as lane:
                routine.write(self.sums, [self._row(side, row) * self.columns + panel * self.mixing.width + lane], 0)

    def _run(self, vector: Vector, output: Output) -> None:
        routine, span = self.routine, self.masked.span(self.routine, vector)
        start = span.start
        count = routine.index(larger(span.end - start, 0))
        self._copy_queries(vector)
        self._multiply(start, count)
        self.masked.apply_mask(routine, vector, span._replace(end=start + count), self.scores, self._row(0, 0) * _WIDTH)
        self._differentiate_softmax(vector, count)
        self._add_to_keys(start, count)
        self._write_queries(vector, start, count, output)

    def _copy_queries(self, vector: Vector) -> None:
        routine, source, lanes, depth = self.routine, self.source, self.cpu.lanes, self.depth
        operands = (
            (source.scores.query * source.scores.scale, source.scores.features),
            (self.node.gradient, source.axes[-1]),
        )
        with routine.loop(_WIDTH) as row:

            def copy(feature: Size) -> None:
                for side, (operand, axis) in enumerate(operands):
                    value = substitute(
                        self.context.addressed(operand), {**self.masked.position(vector, row), axis: feature}
                    )
                    routine.write(self.given, [(side * _WIDTH + row) * depth + feature], value)

            vector_loop(routine, 0, depth, 4 * lanes, copy, repeatable=True)
        with routine.loop(2) as side, routine.loop(_WIDTH // lanes) as down:
            turn_rows(
                routine,
                lanes,
                depth,
                lambda row, feature: routine.read(self.given, (side * _WIDTH + down * lanes + row) * depth + feature),
                lambda row, at, values: routine.write(
                    self.turned, [(side * depth + at) * _WIDTH + down * lanes + row], values
                ),
            )

    def _multiply(self, start: Size, count: Size) -> None:
        """Keys by queries, and values by the results' gradients. The rows of `scores` count from the key `start`."""
        routine, tile, depth = self.routine, self.scoring, self.depth
        with routine.loop(2) as side, routine.loop(ceildiv(count, tile.height)) as turn:
            first = routine.index(self._row(side, turn * tile.height))
            with routine.loop(_WIDTH // tile.width) as part, routine.lanes(tile.lanes) as lane:
                queries = part * tile.width
                free_vector_registers(routine, self.cpu)
                totals = Accumulators(routine, lane, tile, tile.height)
                totals.add_products(
                    depth,
                    lambda row, feature: routine.read(self.keys, (first + start + row) * depth + feature),
                    lambda feature, at: routine.read(self.turned, (side * depth + feature) * _WIDTH + queries + at),
                )
                totals.each(
                    lambda row, at, total: routine.write(self.scores, [(first + row) * _WIDTH + queries + at], total)
                )

    def _differentiate_softmax(self, vector: Vector, count: Size) -> None:
        """Leaves the scores' gradients on side 0 and the weights on side 1, with zeros past the last query or key."""
        routine = self.routine
        tops, totals, means = (Private([_WIDTH], float32) for _ in range(3))
        with routine.lanes(_WIDTH) as lane:

            def places(row: Size) -> list[Size]:
                return [self._row(side, row) * _WIDTH + lane for side in range(2)]

            for cell, initial in ((tops, -math.inf), (totals, 0.0), (means, 0.0)):
                routine.write(cell, [lane], initial)
            with routine.loop(count) as row:
                score = routine.read(self.scores, places(row)[0])
                routine.write(tops, [lane], apply(Opcode.FAST_MAX, score, routine.read(tops, lane)))
            top = routine.read(tops, lane)
            top = routine.bind(where(top.eq(-math.inf), 0.0, top))
            with routine.loop(count) as row:
                score, slope = (routine.read(self.scores, place) for place in places(row))
                routine.write(self.scores, places(row)[:1], weight := routine.bind(softmax_exp(score - top)))
                routine.write(totals, [lane], routine.read(totals, lane) + weight)
                routine.write(means, [lane], fma(weight, slope, routine.read(means, lane)))
            total, queries = routine.read(totals, lane), smaller(self.source.shape[-2] - vector.first, _WIDTH)
            inverse = routine.bind(where(total.eq(0), 0.0, 1 / total))
            mean = routine.bind(routine.read(means, lane) * inverse)
            factor = routine.bind(where(scalar(lane, int32) < scalar(queries, int32), inverse, 0.0))
            with routine.loop(count) as row:
                weight, slope = (routine.read(self.scores, place) for place in places(row))
                for place, value in zip(places(row), (weight * factor * (slope - mean), weight * factor), strict=True):
                    routine.write(self.scores, [place], value)
            with routine.loop(self.mixing.height - 1) as row:
                for place in places(count + row):
                    routine.write(self.scores, [place], 0)

    def _add_to_keys(self, start: Size, count: Size) -> None:
        """Adds the vector's share to the gradients of the keys, and to those of the values."""
        routine, tile = self.routine, self.mixing
        with routine.loop(2) as side, routine.loop(ceildiv(count, tile.height)) as turn:
            first = routine.index(self._row(side, turn * tile.height))
            with routine.loop(self.panels) as panel, routine.lanes(tile.lanes) as lane:

                def place(row: int, column: Size) -> Size:
                    return (first + start + row) * self.columns + panel * tile.width + column

                given = routine.index(side * _WIDTH * self.depth + self._column(panel))
                free_vector_registers(routine, self.cpu)
                totals = Accumulators(routine, lane, tile, tile.height, lambda *at: routine.read(self.sums, place(*at)))
                totals.add_products(
                    _WIDTH,
                    lambda row, query: routine.read(self.scores, (first + row) * _WIDTH + query),
                    lambda query, column: routine.read(self.given, given + query * self.depth + column),
                )
                totals.each(lambda row, column, total: routine.write(self.sums, [place(row, column)], total))

    def _write_queries(self, vector: Vector, start: Size, count: Size, output: Output) -> None:
        routine, source, tile = self.routine, self.source, self.mixing
        sums = Private([_WIDTH * self.columns], float32)
        vector_loop(
            routine, 0, sums.numel, 4 * self.cpu.lanes, lambda at: routine.write(sums, [at], 0), repeatable=True
        )
        with routine.loop(ceildiv(count, _KEYS_AT_ONCE)) as block, routine.loop(self.panels) as panel:
            first = routine.index(self._row(0, block * _KEYS_AT_ONCE))
            keys = routine.index((first + start) * self.depth + self._column(panel))

            def add(turn: Size, rows: list[Size]) -> None:
                def place(row: int, column: Size) -> Size:
                    return rows[row] * self.columns + panel * tile.width + column

                free_vector_registers(routine, self.cpu)
                with routine.lanes(tile.lanes) as lane:
                    totals = Accumulators(routine, lane, tile, len(rows), lambda *at: routine.read(sums, place(*at)))
                    totals.add_products(
                        smaller(count - block * _KEYS_AT_ONCE, _KEYS_AT_ONCE),
                        lambda row, key: routine.read(self.scores, (first + key) * _WIDTH + rows[row]),
                        lambda key, column: routine.read(self.keys, keys + key * self.depth + column),
                    )
                    totals.each(lambda row, column, total: routine.write(sums, [place(row, column)], total))

            each_tile(routine, _WIDTH, tile.height, add)
        scale = self.context.addressed(source.scores.scale)
        with routine.loop(smaller(source.shape[-2] - vector.first, _WIDTH)) as row, routine.loop(self.panels) as panel:
            with routine.lanes(tile.width) as lane:
                total = routine.read(sums, row * self.columns + panel * tile.width + lane)
                output.write(routine, self._place(0, vector.first + row, self._column(panel) + lane), total * scale)
