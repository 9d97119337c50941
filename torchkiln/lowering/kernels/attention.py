"""Attention in one kernel, which never stores the score matrix.

A workgroup takes a vector of queries through the keys a block at a time, and keeps a running maximum and sum.
Its scores are transposed, with a query in each lane, so that the softmax needs no reduction across lanes.
"""

from __future__ import annotations

import itertools
import math

import numpy as np

from torchkiln.common.cpus import Cpu
from torchkiln.lowering.functions.exponential import exp
from torchkiln.lowering.ir.attention import Attention
from torchkiln.lowering.ir.dtypes import float32
from torchkiln.lowering.ir.index import Size, Var, ceildiv, estimate, fixed, flatten, product, smaller
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.rewrite import Rewriter, certain_children, loads_in, replace_all, substitute, walk
from torchkiln.lowering.ir.routine import Private, Routine
from torchkiln.lowering.ir.scalar import Scalar, apply, where
from torchkiln.lowering.ir.steps import Buffer
from torchkiln.lowering.ir.tensor import Node, tensor_of
from torchkiln.lowering.kernels.interface import KernelContext, MatchedKernel
from torchkiln.lowering.kernels.parts.output import Output
from torchkiln.lowering.kernels.parts.packing import constant_view
from torchkiln.lowering.kernels.parts.reductions import distance
from torchkiln.lowering.kernels.parts.tiles import LINE, Accumulators, choose_tile, each_tile, prefetch

_KEYS_AT_ONCE = 256
_MOST_FEATURES = 512


def _read_along(context: KernelContext, value: Scalar, axes: list[Var], always: bool = False) -> Scalar:
    """`value`, reading transposed copies of what is not contiguous along the last of `axes`, where that pays."""

    def transposed(load: Scalar) -> Scalar:
        if load not in unguarded or distance(context.addressed(load), axes[-1]) <= 1:
            return load
        used = [axis for axis in axes if axis in load.variables]
        shape, position = [axis.extent for axis in used], [axis.index for axis in used]
        if found := constant_view(load, used):
            key, view = found
            buffer = context.once(
                (key, "as read"), lambda: Buffer(shape, load.dtype, lambda: np.ascontiguousarray(view))
            )
            return buffer.stored(flatten(position, shape))
        if not always and estimate(product(axis.extent for axis in axes if axis not in used)) < 2:
            return load
        copy = context.temporary(shape, load.dtype, lambda *at: substitute(load, dict(zip(used, at))), "transpose")
        return copy.at(position)

    value = context.resolved(value)
    unguarded = {x for x in walk([value], certain_children) if x.op is Opcode.LOAD and {*axes[-2:]} <= x.variables}
    return Rewriter({}, transposed)(value)


class FusedAttention(MatchedKernel):
    def __init__(self, source: Attention) -> None:
        self.source = source
        self.features, self.causal = source.scores.features, source.scores.causal
        self.reads_often = [source.scores.key, source.value]
        self.reads_once = [source.scores.query, source.scores.value, source.scores.scale]

    @classmethod
    def match(cls, node: Node, cpu: Cpu) -> FusedAttention | None:
        if not isinstance(node, Attention) or estimate(node.shape[-2]) < 4:
            return None
        fits = all(
            isinstance(n, int) and 1 < n <= _MOST_FEATURES for n in (node.scores.features.extent, node.shape[-1])
        )
        return cls(node) if fits else None

    def build(self, context: KernelContext, output: Output) -> None:
        source, cpu = self.source, context.cpu
        *batch, self.queries, self.outputs = source.shape
        self.width = width = cpu.attention_queries
        self.scoring = choose_tile(cpu, width)
        self.mixing = choose_tile(cpu, self.outputs)
        self.routine = routine = Routine([*batch, ceildiv(self.queries, width)])
        *outer, block = routine.position
        self.fixed = dict(zip(source.axes, outer, strict=False))
        # Masks and biases are read with queries in the lanes, and values with outputs in them.
        score = _read_along(context, source.scores.value, [*source.axes[:-2], source.keys, source.axes[-2]])
        value = _read_along(context, source.value, [*source.axes[:-2], source.keys, source.axes[-1]], always=True)
        self.query, self.key, self.value, self.score, scale = (
            context.addressed(substitute(operand, self.fixed))
            for operand in (source.scores.query, source.scores.key, value, score, source.scores.scale)
        )
        self.whole = isinstance(self.queries, int) and self.queries >= width
        self.first = smaller(block * width, self.queries - width) if self.whole else block * width
        self.turned = Private([self.features.extent * width], float32)
        self.scores = Private([_KEYS_AT_ONCE * width], float32)
        self.mixed = Private([width * ceildiv(self.outputs, self.mixing.width) * self.mixing.width], float32)
        self.top, self.total, self.fade = (Private([width], float32) for _ in range(3))

        with routine.lanes(width) as lane:
            with routine.loop(self.features.extent) as feature:
                at = {source.axes[-2]: self._query(lane), self.features: feature}
                routine.write(self.turned, [feature * width + lane], substitute(self.query, at) * scale)
            with routine.loop(self.mixed.numel // width) as row:
                routine.write(self.mixed, [row * width + lane], 0)
            routine.write(self.top, [lane], -math.inf)
            routine.write(self.total, [lane], 0)
        keys = smaller(source.keys.extent, self.first + width) if self.causal else source.keys.extent
        with routine.loop(ceildiv(keys, _KEYS_AT_ONCE)) as turn:
            start, count = turn * _KEYS_AT_ONCE, smaller(_KEYS_AT_ONCE, keys - turn * _KEYS_AT_ONCE)
            self._weigh(start, count)
            self._mix(start, count)
        self._finish(output)
        flops = 2 * product(source.shape[:-1]) * source.keys.extent * (self.features.extent + self.outputs)
        context.dispatch(routine, [output.buffer], "attention", flops)

    def _query(self, number: Size) -> Size:
        return self.first + number if self.whole else smaller(self.first + number, self.queries - 1)

    def _weigh(self, start: Size, count: Size) -> None:
        """Leaves a block's softmax numerators in `scores`, and in `fade` the factor for what came before."""
        routine, source, width = self.routine, self.source, self.width

        def score(turn: Size, rows: list[Size]) -> None:
            keys = [substitute(self.key, {source.keys: start + row}) for row in rows]
            self._prefetch([start + row for row in rows])
            with routine.lanes(self.scoring.lanes) as lane:
                totals = Accumulators(routine, lane, self.scoring, len(rows))
                totals.add_products(
                    self.features.extent,
                    lambda row, feature: substitute(keys[row], {self.features: feature}),
                    lambda feature, query: routine.read(self.turned, feature * width + query),
                )
                totals.each(lambda row, query, total: routine.write(self.scores, [rows[row] * width + query], total))

        each_tile(routine, count, self.scoring.height, score)
        with routine.lanes(width) as lane:
            before = routine.read(self.top, lane)
            with routine.loop(count) as row:
                stored = routine.read(self.scores, row * width + lane)
                at = {source.axes[-2]: self._query(lane), source.keys: start + row}
                value = replace_all(substitute(self.score, at), {source.scores.product: stored})
                if self.causal:
                    value = where(start + row <= self.first + lane, value, -math.inf)
                if value is not stored:
                    routine.write(self.scores, [row * width + lane], value)
                routine.write(self.top, [lane], apply(Opcode.FAST_MAX, value, routine.read(self.top, lane)))
            top = routine.read(self.top, lane)
            top = routine.bind(where(top.eq(-math.inf), 0.0, top))
            fade = routine.bind(exp(before - top))
            routine.write(self.fade, [lane], fade)
            routine.write(self.total, [lane], routine.read(self.total, lane) * fade)
            with routine.loop(count) as row:
                weight = exp(routine.read(self.scores, row * width + lane) - top)
                routine.write(self.scores, [row * width + lane], weight)
                routine.write(self.total, [lane], routine.read(self.total, lane) + weight)

    def _prefetch(self, keys: list[Size]) -> None:
        """A head's first queries are the first to touch its keys and values, which other cores have just written."""
        source, routine = self.source, self.routine
        ahead = [(self.key, self.features, len(keys)), (self.value, source.axes[-1], 0)]
        with routine.when(self.first < 1), routine.loop(len(keys)) as row:
            for value, feature, lead in ahead:
                for load, offset in itertools.product(
                    loads_in([value])[:1], range(0, fixed(feature.extent), LINE // 4)
                ):
                    if len(loads_in([load])) == 1:
                        at = Rewriter({source.keys: keys[0] + row + lead, feature: offset})
                        prefetch(routine, tensor_of(load), at.size(load.sizes[0]))

    def _place(self, query: Size, panel: Size, lane: Size) -> Size:
        return (panel * self.width + query) * self.mixing.width + lane

    def _column(self, panel: Size) -> Size:
        return smaller(panel * self.mixing.width, self.outputs - self.mixing.width)

    def _mix(self, start: Size, count: Size) -> None:
        routine, source, tile = self.routine, self.source, self.mixing
        with routine.loop(ceildiv(self.outputs, tile.width)) as panel, routine.lanes(tile.lanes) as lane:

            def value(key: Size, column: Size) -> Scalar:
                return substitute(self.value, {source.keys: start + key, source.axes[-1]: self._column(panel) + column})

            def mix(turn: Size, rows: list[Size]) -> None:
                def faded(row: int, column: Size) -> Scalar:
                    return routine.read(self.mixed, self._place(rows[row], panel, column)) * routine.read(
                        self.fade, rows[row]
                    )

                totals = Accumulators(routine, lane, tile, len(rows), faded)
                totals.add_products(
                    count, lambda row, key: routine.read(self.scores, key * self.width + rows[row]), value
                )
                totals.each(
                    lambda row, at, total: routine.write(self.mixed, [self._place(rows[row], panel, at)], total)
                )

            each_tile(routine, self.width, tile.height, mix)

    def _finish(self, output: Output) -> None:
        routine, source, tile = self.routine, self.source, self.mixing
        with routine.loop(self.width if self.whole else smaller(self.width, self.queries - self.first)) as row:
            total = routine.read(self.total, row)
            is_zero = total.eq(0) if source.is_safe else source.keys.extent < 1
            factor = routine.bind(where(is_zero, 0.0, 1 / total))
            with routine.loop(ceildiv(self.outputs, tile.width)) as panel, routine.lanes(tile.width) as lane:
                position: dict[Var, Size] = {
                    source.axes[-2]: self.first + row,
                    source.axes[-1]: self._column(panel) + lane,
                }
                mixed: Scalar = routine.read(self.mixed, self._place(row, panel, lane))
                output.write(routine, {**self.fixed, **position}, mixed * factor)
