"""Attention over a cache, or with few queries.

A worker takes one query of each head that shares a head of keys, with features in the lanes, and so reads those keys
and values once. Only the keys that the mask shows are read. Where a call has many queries, FusedAttention's code runs.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

from torchkiln.common.cpus import Cpu
from torchkiln.lowering.functions.exponential import softmax_exp
from torchkiln.lowering.ir.attention import Attention
from torchkiln.lowering.ir.dtypes import float32, int32
from torchkiln.lowering.ir.index import Size, Var, ceildiv, estimate, fixed, larger, product, smaller
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.repeats import built_once
from torchkiln.lowering.ir.rewrite import Rewriter, loads_in, replace_all, substitute
from torchkiln.lowering.ir.routine import Private, Routine
from torchkiln.lowering.ir.scalar import Scalar, apply, fma, scalar, where
from torchkiln.lowering.ir.tensor import Node, tensor_of
from torchkiln.lowering.kernels.attention import FusedAttention, fits_a_kernel
from torchkiln.lowering.kernels.bases.masks import Mask
from torchkiln.lowering.kernels.interface import KernelContext, MatchedKernel
from torchkiln.lowering.kernels.loops import vector_loop
from torchkiln.lowering.kernels.parts.axes import Nest
from torchkiln.lowering.kernels.parts.output import Output
from torchkiln.lowering.kernels.parts.reductions import distance
from torchkiln.lowering.kernels.parts.tiles import LINE, Accumulators, Tile, across_lanes, prefetch

_FEW = 8  # queries; from about here, a vector of queries that is mostly empty is faster
_MOST_HEADS = 8  # that go together
_KEYS_AT_ONCE = 64  # their values are fetched while their scores are computed, and should stay in the first cache
_AHEAD = 24  # keys
_SMALLEST_CACHE = 64  # keys; below it, finding the visible ones costs more than it saves


def _reads_a_cache(source: Attention) -> bool:
    tensors = map(tensor_of, loads_in([source.stored_key])[:1])
    is_kept = any(t.is_state or (isinstance(t.producer, Routine) and t.producer.outputs[t]) for t in tensors)
    return is_kept and estimate(source.keys.extent) >= _SMALLEST_CACHE


class DecodeAttention(MatchedKernel):
    def __init__(self, source: Attention) -> None:
        self.source, self.many = source, FusedAttention(source)
        self.reads_often, self.reads_once = self.many.reads_often, self.many.reads_once

    @classmethod
    def match(cls, node: Node, cpu: Cpu) -> DecodeAttention | None:
        if not isinstance(node, Attention) or not fits_a_kernel(node):
            return None
        return cls(node) if estimate(node.shape[-2]) < 4 or _reads_a_cache(node) else None

    def build(self, context: KernelContext, output: Output) -> None:
        source, self.cpu, queries = self.source, context.cpu, self.source.shape[-2]
        self.mask = Mask(context, source, skips=_reads_a_cache(source))
        self.query, self.key, self.value, self.score, self.scale = map(
            context.addressed,
            (source.scores.query, source.stored_key, source.stored_value, self.mask.score, source.scores.scale),
        )
        self.bare_score = context.addressed(self.mask.bare_score)
        nest = Nest(source.axes[:-2], [self.key, self.value], [scalar(axis.index) for axis in source.axes[:-2]]).split()
        key, value = nest.values
        sharing = [a for a in nest.axes if a not in key.variables | value.variables and isinstance(a.extent, int)]
        head = sharing[-1] if sharing else Var(1)
        self.heads = max(n for n in range(1, _MOST_HEADS + 1) if head.extent % n == 0)
        others, is_few = [axis for axis in nest.axes if axis is not head], scalar(queries <= _FEW)
        tasks = queries
        if may_be_many := is_few.op is not Opcode.CONST or not is_few.number:
            vectors = where(is_few, 0, scalar(ceildiv(queries, self.cpu.attention_queries))).as_index()
            tasks = where(
                is_few, queries, scalar(self.many.prepare(context, self.mask, vectors, self.heads))
            ).as_index()

        def loops() -> Routine:
            routine = Routine([*(axis.extent for axis in others), head.extent // self.heads, tasks])
            *outer, group, task = routine.position

            def batch(number: Size) -> dict[Var, Size]:
                moved = Rewriter({**dict(zip(others, outer, strict=True)), head: group * self.heads + number})
                return {
                    axis: 0 if axis.extent == 1 else moved(at).as_index()
                    for axis, at in zip(source.axes, nest.followers)
                }

            with routine.when(is_few):
                if is_few.op is not Opcode.CONST or is_few.number:
                    self._run(routine, output, lambda number: {**batch(number), source.axes[-2]: task})
            with routine.otherwise():
                if may_be_many:
                    self.many.run(routine, output, batch, task)
            return routine

        routine = built_once(loops, self, output)
        # How many keys are seen is known only in the call, so the profile gets no count of operations.
        work = product(source.shape[:-1]) * source.keys.extent * (source.scores.features.extent + source.shape[-1])
        context.dispatch(routine, [output.buffer], "attention", cycles=work // self.cpu.lanes).touches_a_part = True

    def _lanes_for(self, count: Size) -> int:
        return math.gcd(fixed(count), self.cpu.lanes)

    def _run(self, routine: Routine, output: Output, heads: Callable[[Size], Mapping[Var, Size]]) -> None:
        source, features, outputs = self.source, self.source.scores.features, fixed(self.source.shape[-1])
        self.queries = Private([self.heads * features.extent], float32)
        self.scores = Private([self.heads * _KEYS_AT_ONCE], float32)
        self.mixed = Private([self.heads * outputs], float32)
        self.top, self.total, self.fade = (Private([self.heads], float32) for _ in range(3))
        first, last = map(routine.index, self.mask.span(heads, self.heads))
        self.bare = [*map(routine.index, self.mask.bare_span(heads, self.heads))]
        last = smaller(last, heads(0)[source.axes[-2]] + 1) if source.scores.causal else last
        with routine.loop(self.heads) as head:
            at, lanes = heads(head), self._lanes_for(features.extent)
            with routine.loop(features.extent // lanes) as part, routine.lanes(lanes) as lane:
                query = substitute(self.query * self.scale, {**at, features: part * lanes + lane})
                routine.write(self.queries, [head * features.extent + part * lanes + lane], query)
            vector_loop(
                routine, head * outputs, outputs, self.cpu.lanes, lambda i: routine.write(self.mixed, [i], 0), True
            )
            routine.write(self.top, [head], -math.inf)
            routine.write(self.total, [head], 0)
        key, value = (substitute(operand, heads(0)) for operand in (self.key, self.value))
        with routine.loop(larger(ceildiv(last - first, _KEYS_AT_ONCE), 0)) as turn:
            start = routine.index(first + turn * _KEYS_AT_ONCE)
            count = routine.index(smaller(_KEYS_AT_ONCE, last - start))
            self._multiply(routine, key, value, start, count)
            with routine.loop(self.heads) as head:
                self._apply_mask(routine, heads(head), head, start, count)
                self._weigh(routine, head, count)
            self._mix(routine, value, start, count)
        with routine.loop(self.heads) as head:
            total, lanes = routine.read(self.total, head), self._lanes_for(outputs)
            factor = routine.bind(where(total.eq(0) if source.is_safe else source.keys.extent < 1, 0.0, 1 / total))
            with routine.loop(outputs // lanes) as part, routine.lanes(lanes) as lane:
                mixed = routine.read(self.mixed, head * outputs + part * lanes + lane)
                output.write(routine, {**heads(head), source.axes[-1]: part * lanes + lane}, mixed * factor)

    def _multiply(self, routine: Routine, key: Scalar, value: Scalar, start: Size, count: Size) -> None:
        source, features = self.source, self.source.scores.features
        lanes, length = self._lanes_for(features.extent), fixed(features.extent)
        last_key = source.keys.extent - 1  # A ring's slots may be read from a table, which ends there.
        with routine.loop(count) as row, routine.lanes(lanes) as lane:
            for operand, axis, lead in ((key, features, _AHEAD), (value, source.axes[-1], 0)):
                for load in (load for load in loads_in([operand])[:1] if distance(load, axis) == 1):
                    for offset in range(0, fixed(axis.extent), LINE // load.dtype.bytes):
                        ahead = Rewriter({source.keys: smaller(start + row + lead, last_key), axis: offset})
                        prefetch(routine, tensor_of(load), ahead.size(load.sizes[0]), 3)
            totals = [scalar(0, float32)] * self.heads
            for offset in range(0, length, lanes):
                part = routine.bind(substitute(key, {source.keys: start + row, features: offset + lane}))
                queries = (routine.read(self.queries, head * length + offset + lane) for head in range(self.heads))
                totals = [routine.bind(fma(query, part, total)) for query, total in zip(queries, totals, strict=True)]
            for head, total in enumerate(totals):
                routine.write(self.scores, [head * _KEYS_AT_ONCE + row], across_lanes(Opcode.ADD, total))

    def _apply_mask(self, routine: Routine, at: Mapping[Var, Size], head: Size, start: Size, count: Size) -> None:
        """Turns one head's products into scores."""
        source, scores = self.source, head * _KEYS_AT_ONCE

        def change(score: Scalar) -> None:
            def one(row: Size) -> None:
                stored = {source.scores.product: routine.read(self.scores, scores + row)}
                moved = substitute(score, {**at, source.keys: start + row})
                routine.write(self.scores, [scores + row], replace_all(moved, stored))

            if score is not source.scores.product:
                vector_loop(routine, 0, count, self.cpu.lanes, one, repeatable=False)

        with routine.when((scalar(start) >= self.bare[0]) & (scalar(start + count) <= self.bare[1])):
            change(self.bare_score)
        with routine.otherwise():
            change(self.score)

    def _weigh(self, routine: Routine, head: Size, count: Size) -> None:
        """Turns one head's scores into softmax numerators, and leaves in `fade` the factor for what came before."""
        scores = head * _KEYS_AT_ONCE
        before = routine.read(self.top, head)
        with routine.lanes(_KEYS_AT_ONCE) as row:
            is_used = scalar(row, int32) < scalar(count, int32)
            values = routine.bind(where(is_used, routine.read(self.scores, scores + row), -math.inf))
            top = routine.bind(apply(Opcode.FAST_MAX, across_lanes(Opcode.FAST_MAX, values), before))
            routine.write(self.top, [head], top)
            top = routine.bind(where(top.eq(-math.inf), 0.0, top))
            weights, fade = routine.bind(softmax_exp(values - top)), routine.bind(softmax_exp(before - top))
            routine.write(self.scores, [scores + row], weights)
            routine.write(self.fade, [head], fade)
            routine.write(self.total, [head], routine.read(self.total, head) * fade + across_lanes(Opcode.ADD, weights))

    def _mix(self, routine: Routine, value: Scalar, start: Size, count: Size) -> None:
        source, outputs = self.source, fixed(self.source.shape[-1])
        lanes, room = self._lanes_for(outputs), max(math.prod(self.cpu.tiles[0]) // self.heads, 1)
        width = lanes * max(vectors for vectors in range(1, room + 1) if outputs % (vectors * lanes) == 0)
        with routine.loop(outputs // width) as panel, routine.lanes(lanes) as lane:

            def place(head: int, column: Size) -> Size:
                return head * outputs + panel * width + column

            def faded(head: int, column: Size) -> Scalar:
                return routine.read(self.mixed, place(head, column)) * routine.read(self.fade, head)

            totals = Accumulators(routine, lane, Tile(self.heads, width, lanes), self.heads, faded)
            totals.add_products(
                count,
                lambda head, row: routine.read(self.scores, head * _KEYS_AT_ONCE + row),
                lambda row, column: substitute(
                    value, {source.keys: start + row, source.axes[-1]: panel * width + column}
                ),
                unroll=2,
            )
            totals.each(lambda head, column, total: routine.write(self.mixed, [place(head, column)], total))
