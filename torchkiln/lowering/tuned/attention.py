"""Attention in one kernel, which never stores the score matrix.

A workgroup takes a few vectors of queries through the keys a block at a time, and keeps a running maximum and sum.
Each lane holds a query throughout, so the softmax needs no reduction across lanes, and keys and values are read one
number at a time from wherever they lie.
"""

from __future__ import annotations

import itertools
import math
from typing import TYPE_CHECKING

from torchkiln.lowering.functions.exponential import exp
from torchkiln.lowering.graph.dtypes import float32
from torchkiln.lowering.graph.index import Size, ceildiv, estimate, product, smaller
from torchkiln.lowering.graph.products import Attention
from torchkiln.lowering.graph.rewrite import Rewriter, loads_in, substitute
from torchkiln.lowering.graph.routine import Private, Routine
from torchkiln.lowering.graph.scalar import Scalar, apply, where
from torchkiln.lowering.graph.tensor import Node
from torchkiln.lowering.tuned.loops import vector_loop
from torchkiln.lowering.tuned.machine import Machine
from torchkiln.lowering.tuned.output import Output
from torchkiln.lowering.tuned.shuffles import transpose
from torchkiln.lowering.tuned.tiles import FIRST_CACHE, LINE, Accumulators, choose_tile, each_tile, prefetch

if TYPE_CHECKING:
    from torchkiln.lowering.tuned.planner import TunedPlanner

_MOST_KEYS_AT_ONCE = 256
_MOST_FEATURES = 512
_SCRATCH = 192 << 10  # bytes for a workgroup's queries and results


class FusedAttention:
    def __init__(self, source: Attention) -> None:
        self.source = source
        self.reads_often, self.reads_once = [source.key, source.value], [source.query, source.bias, source.scale]

    @classmethod
    def match(cls, node: Node, machine: Machine) -> FusedAttention | None:
        if not isinstance(node, Attention) or estimate(node.shape[-2]) < 4:
            return None
        fits = all(isinstance(n, int) and 1 < n <= _MOST_FEATURES for n in (node.features.extent, node.shape[-1]))
        return cls(node) if fits else None

    def _choose_sizes(self, machine: Machine) -> None:
        source, queries = self.source, estimate(self.queries)
        widest = _SCRATCH // (4 * (source.features.extent + 2 * self.outputs))
        if source.causal:  # narrow tiles follow the diagonal more closely
            widest = min(widest, max(queries // 4, 2 * machine.lanes))
        self.tile = choose_tile(machine, ceildiv(queries, machine.lanes) * machine.lanes, min(widest, 64))
        self.width = self.tile.width
        most = min(FIRST_CACHE // (3 * self.width), _MOST_KEYS_AT_ONCE)
        self.keys_at_once = most // self.tile.height * self.tile.height
        if isinstance(keys := source.keys.extent, int) and keys % (blocks := max(ceildiv(keys, most), 1)) == 0:
            self.keys_at_once = max(keys // blocks, 1)

    def build(self, planner: TunedPlanner, output: Output) -> None:
        source = self.source
        *batch, self.queries, self.outputs = source.shape
        self._choose_sizes(planner.machine)
        width, features, at_once = self.width, source.features.extent, self.keys_at_once
        self.routine = routine = Routine([*batch, ceildiv(self.queries, width)])
        *outer, block = routine.position
        self.fixed = dict(zip(source.axes, outer, strict=False))
        self.query, self.key, self.value, self.bias, self.scale = (
            planner.addressed(substitute(value, self.fixed))
            for value in (source.query, source.key, source.value, source.bias, source.scale)
        )
        self.whole = isinstance(self.queries, int) and self.queries >= width
        self.first = smaller(block * width, self.queries - width) if self.whole else block * width
        # Each has a row of `width` queries for each feature, key or output.
        self.turned, self.scores, self.mixed = (Private([n * width], float32) for n in (features, at_once, self.outputs))
        self.top, self.total, self.fade = (Private([width], float32) for _ in range(3))

        self._begin()
        keys = smaller(source.keys.extent, self.first + width) if source.causal else source.keys.extent
        with routine.loop(ceildiv(keys, at_once)) as turn:
            start = turn * at_once
            count = at_once if isinstance(keys, int) and keys % at_once == 0 else smaller(at_once, keys - start)
            self._score(start, count)
            self._weigh(start, count)
            self._mix(start, count)
        self._finish(output)
        flops = 2 * product(source.shape[:-1]) * source.keys.extent * (features + self.outputs)
        planner.dispatch(routine, [output.buffer], "attention", flops)

    def _query(self, number: Size) -> Size:
        return self.first + number if self.whole else smaller(self.first + number, self.queries - 1)

    def _begin(self) -> None:
        routine, source, width = self.routine, self.source, self.width

        def scaled(query: Size, feature: Size) -> Scalar:
            return substitute(self.query, {source.axes[-2]: self._query(query), source.features: feature}) * self.scale

        def keep(query: Size, feature: Size, value: Scalar) -> None:
            routine.write(self.turned, [feature * width + query], value)

        transpose(routine, (width, source.features.extent), self.tile.lanes, scaled, keep)
        with routine.loop(len(self.tile.offsets)) as vector, routine.lanes(self.tile.lanes) as lane:
            query = vector * self.tile.lanes + lane
            with routine.loop(self.outputs) as row:
                routine.write(self.mixed, [row * width + query], 0)
            routine.write(self.top, [query], -math.inf)
            routine.write(self.total, [query], 0)

    def _score(self, start: Size, count: Size) -> None:
        routine, source, width = self.routine, self.source, self.width

        def score(turn: Size, rows: list[Size]) -> None:
            keys = [substitute(self.key, {source.keys: start + row}) for row in rows]
            self._prefetch([start + row for row in rows])
            with routine.lanes(self.tile.lanes) as lane:
                totals = Accumulators(routine, lane, self.tile, len(rows))
                totals.add_products(
                    source.features.extent,
                    lambda row, feature: substitute(keys[row], {source.features: feature}),
                    lambda feature, query: routine.read(self.turned, feature * width + query),
                )
                totals.each(lambda row, query, total: routine.write(self.scores, [rows[row] * width + query], total))

        each_tile(routine, count, self.tile.height, score)

    def _weigh(self, start: Size, count: Size) -> None:
        """Turns `scores` into the softmax's numerators, and leaves in `fade` the factor for what came before."""
        routine, source, width = self.routine, self.source, self.width
        with routine.lanes(self.tile.lanes) as lane:
            queries = [offset + lane for offset in self.tile.offsets]
            before = [routine.read(self.top, query) for query in queries]
            with routine.loop(count) as row:
                for query in queries:
                    value = routine.read(self.scores, row * width + query)
                    if self.bias.op != "const" or self.bias.detail:
                        value += substitute(self.bias, {source.axes[-2]: self._query(query), source.keys: start + row})
                    if source.causal:
                        value = where(start + row <= self.first + query, value, -math.inf)
                    if value.op != "local":
                        routine.write(self.scores, [row * width + query], value)
                    routine.write(self.top, [query], apply("fast_max", value, routine.read(self.top, query)))
            tops = [routine.read(self.top, query) for query in queries]
            tops = [routine.bind(where(top.eq(-math.inf), 0.0, top)) for top in tops]
            for query, old, top in zip(queries, before, tops, strict=True):
                fade = routine.bind(exp(old - top))
                routine.write(self.fade, [query], fade)
                routine.write(self.total, [query], routine.read(self.total, query) * fade)
            with routine.loop(count) as row:
                for query, top in zip(queries, tops, strict=True):
                    weight = exp(routine.read(self.scores, row * width + query) - top)
                    routine.write(self.scores, [row * width + query], weight)
                    routine.write(self.total, [query], routine.read(self.total, query) + weight)

    def _prefetch(self, keys: list[Size]) -> None:
        """A head's first queries are the first to touch its keys and values, which other cores have just written."""
        source, routine = self.source, self.routine
        ahead = [(self.key, source.features, len(keys)), (self.value, source.axes[-1], 0)]
        with routine.when(self.first < 1), routine.loop(len(keys)) as row:
            for value, feature, lead in ahead:
                for load, offset in itertools.product(loads_in([value])[:1], range(0, feature.extent, LINE // 4)):
                    if len(loads_in([load])) == 1:
                        at = Rewriter({source.keys: keys[0] + row + lead, feature: offset})
                        prefetch(routine, load.detail, at.size(load.sizes[0]))

    def _mix(self, start: Size, count: Size) -> None:
        routine, source, width = self.routine, self.source, self.width

        def mix(turn: Size, rows: list[Size]) -> None:
            def faded(row: int, query: Size) -> Scalar:
                return routine.read(self.mixed, rows[row] * width + query) * routine.read(self.fade, query)

            with routine.lanes(self.tile.lanes) as lane:
                totals = Accumulators(routine, lane, self.tile, len(rows), faded)
                totals.add_products(
                    count,
                    lambda row, key: substitute(self.value, {source.keys: start + key, source.axes[-1]: rows[row]}),
                    lambda key, query: routine.read(self.scores, key * width + query),
                )
                totals.each(lambda row, query, total: routine.write(self.mixed, [rows[row] * width + query], total))

        each_tile(routine, self.outputs, self.tile.height, mix, may_overlap=False)

    def _finish(self, output: Output) -> None:
        routine, source, width, outputs = self.routine, self.source, self.width, self.outputs
        results = Private([width * outputs], float32)
        transpose(
            routine,
            (outputs, width),
            self.tile.lanes,
            lambda column, query: routine.read(self.mixed, column * width + query),
            lambda column, query, value: routine.write(results, [query * outputs + column], value),
        )
        with routine.loop(width if self.whole else smaller(width, self.queries - self.first)) as query:
            total = routine.read(self.total, query)
            factor = routine.bind(where(total.eq(0), 0.0, 1 / total))

            def write(column: Size) -> None:
                position = {**self.fixed, source.axes[-2]: self.first + query, source.axes[-1]: column}
                output.write(routine, position, routine.read(results, query * outputs + column) * factor)

            vector_loop(routine, 0, outputs, 2 * self.tile.lanes, write, repeatable=True)
