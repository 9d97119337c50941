"""Attention in one kernel, which never stores the score matrix.

A workgroup takes a vector of queries through the keys a block at a time, and keeps a running maximum and sum.
Its scores are transposed, with a query in each lane, so that the softmax needs no reduction across lanes.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable

import numpy as np

from torchkiln.common.cpus import Cpu
from torchkiln.lowering.functions.exponential import flushing_exp
from torchkiln.lowering.ir.attention import Attention
from torchkiln.lowering.ir.dtypes import float32
from torchkiln.lowering.ir.index import Size, Var, ceildiv, estimate, fixed, flatten, larger, named, product, smaller
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.rewrite import Rewriter, certain_children, loads_in, replace_all, substitute, walk
from torchkiln.lowering.ir.routine import Private, Routine
from torchkiln.lowering.ir.scalar import Scalar, apply, reduce, where
from torchkiln.lowering.ir.steps import Buffer
from torchkiln.lowering.ir.tensor import Node, tensor_of
from torchkiln.lowering.kernels.bases.masks import Mask
from torchkiln.lowering.kernels.interface import KernelContext, MatchedKernel
from torchkiln.lowering.kernels.loops import vector_loop
from torchkiln.lowering.kernels.parts.output import Output
from torchkiln.lowering.kernels.parts.packing import constant_view
from torchkiln.lowering.kernels.parts.reductions import distance
from torchkiln.lowering.kernels.parts.tiles import LINE, Accumulators, choose_tile, each_tile, prefetch, transposed

_KEYS_AT_ONCE = 256
_MOST_FEATURES = 512
_WORTH_SKIPPING = 192  # keys; with fewer, finding the hidden ones costs about what it saves


def fits_a_kernel(source: Attention) -> bool:
    return all(
        isinstance(n, int) and 1 < n <= _MOST_FEATURES for n in (source.scores.features.extent, source.shape[-1])
    )


def _read_along(context: KernelContext, value: Scalar, axes: list[Var], padded: Var, always: bool = False) -> Scalar:
    """`value`, reading transposed copies of what is not contiguous along the last of `axes`, where that pays.

    The copies are read at `padded` for that axis, and repeat its end if `padded` is longer.
    """

    def contiguous(load: Scalar) -> Scalar:
        if load not in unguarded or distance(context.addressed(load), axes[-1]) <= 1:
            return load
        *used, last = (axis for axis in axes if axis in load.variables)
        if found := constant_view(load, [*used, last]):
            key, view = found
            buffer = context.once(
                (key, "as read"), lambda: Buffer(view.shape, load.dtype, lambda: np.ascontiguousarray(view))
            )
            return buffer.stored(flatten([axis.index for axis in (*used, last)], view.shape))
        if not always and estimate(product(axis.extent for axis in axes if axis not in load.variables)) < 2:
            return load

        def element(*at: Size) -> Scalar:
            return substitute(load, {**dict(zip(used, at)), last: smaller(at[-1], last.extent - 1)})

        copy = context.temporary(
            [axis.extent for axis in (*used, padded)], load.dtype, element, "transpose", shared=True
        )
        return copy.at([axis.index for axis in (*used, padded)])

    value = context.resolved(value)
    unguarded = {x for x in walk([value], certain_children) if x.op is Opcode.LOAD and {*axes[-2:]} <= x.variables}
    return Rewriter({}, contiguous)(value)


class FusedAttention(MatchedKernel):
    def __init__(self, source: Attention) -> None:
        self.source = source
        self.features, self.causal = source.scores.features, source.scores.causal
        self.reads_often = [source.stored_key, source.stored_value]
        self.reads_once = [source.scores.query, source.scores.value, source.scores.scale]
        self.reads_often += [source.is_wanted] if source.is_wanted is not None else []

    @classmethod
    def match(cls, node: Node, cpu: Cpu) -> FusedAttention | None:
        return cls(node) if isinstance(node, Attention) and fits_a_kernel(node) else None

    def build(self, context: KernelContext, output: Output) -> None:
        source = self.source
        routine = Routine([*source.shape[:-2], ceildiv(source.shape[-2], context.cpu.attention_queries)])
        *outer, block = routine.position
        mask = Mask(context, source, skips=source.skips_padding or estimate(source.keys.extent) >= _WORTH_SKIPPING)
        if not source.skips_padding:
            mask.spread_what_is_not_finite()
        self.prepare(context, mask, routine.shape[-1])
        self.run(routine, output, dict(zip(source.axes, outer)), block)
        flops = 2 * product(source.shape[:-1]) * source.keys.extent * (self.features.extent + self.outputs)
        context.dispatch(routine, [output.buffer], "attention", flops)

    def prepare(self, context: KernelContext, mask: Mask, blocks: Size) -> None:
        """Makes the copies that `blocks` vectors of queries of each head will read."""
        source, cpu, self.mask = self.source, context.cpu, mask
        *_, self.queries, self.outputs = source.shape
        self.width, self.lanes = cpu.attention_queries, cpu.lanes
        self.scoring, self.mixing = choose_tile(cpu, self.width), choose_tile(cpu, self.outputs)
        self.whole = isinstance(self.queries, int) and self.queries >= self.width
        self.padded = Var(self.queries if self.whole else named(blocks) * self.width)
        # Masks and biases are read with queries in the lanes, and values with outputs in them.
        before, (query, output) = [*source.axes[:-2], source.keys], source.axes[-2:]
        score = _read_along(context, mask.score, [*before, query], self.padded)
        value = _read_along(context, source.stored_value, [*before, output], output, always=True)
        operands = source.scores.query, source.stored_key, value, score, source.scores.scale
        self.operands = [*map(context.addressed, operands)]
        self.is_wanted = None if source.is_wanted is None else context.addressed(source.is_wanted)

    def run(self, routine: Routine, output: Output, batch: dict[Var, Size], block: Size) -> None:
        source, width, self.routine, self.fixed = self.source, self.width, routine, batch
        query, self.key, self.value, self.score, scale = (substitute(operand, batch) for operand in self.operands)
        self.first = smaller(block * width, self.queries - width) if self.whole else block * width
        self.turned = Private([self.features.extent * width], float32)
        self.scores = Private([_KEYS_AT_ONCE * width], float32)
        self.mixed = Private([width * ceildiv(self.outputs, self.mixing.width) * self.mixing.width], float32)
        self.top, self.total, self.fade = (Private([width], float32) for _ in range(3))
        self._turn_queries(query * scale)
        with routine.lanes(width) as lane:
            with routine.loop(self.mixed.numel // width) as row:
                routine.write(self.mixed, [row * width + lane], 0)
            routine.write(self.top, [lane], -math.inf)
            routine.write(self.total, [lane], 0)
        first, last = map(routine.index, self.mask.span(lambda n: {**batch, source.axes[-2]: self._query(n)}, width))
        last = smaller(last, self.first + width) if self.causal else last
        if (is_wanted := self.is_wanted) is not None:
            wanted = reduce(
                Opcode.MAX, [width], lambda n: substitute(is_wanted, {**batch, source.axes[-2]: self._query(n)})
            )
            last = routine.index(where(wanted, last, 0).as_index())
        with routine.loop(larger(ceildiv(last - first, _KEYS_AT_ONCE), 0)) as turn:
            start = first + turn * _KEYS_AT_ONCE
            count = smaller(_KEYS_AT_ONCE, last - start)
            self._weigh(start, count)
            self._mix(start, count)
        self._finish(output)

    def _turn_queries(self, query: Scalar) -> None:
        routine, width, lanes, count = self.routine, self.width, self.lanes, fixed(self.features.extent)

        def element(number: Size, feature: Size) -> Scalar:
            return substitute(query, {self.source.axes[-2]: self._query(number), self.features: feature})

        def turn(number: Size, feature: Size) -> None:
            routine.write(self.turned, [feature * width + number], element(number, feature))

        if self.whole and distance(query, self.source.axes[-2]) == 1:
            with routine.lanes(width) as lane, routine.loop(count) as feature:
                turn(lane, feature)
        elif count < lanes:
            with routine.loop(width) as number:
                vector_loop(routine, 0, count, lanes, lambda feature: turn(number, feature), repeatable=True)
        else:
            square = Private([lanes * lanes], float32)
            with routine.loop(width // lanes) as down, routine.loop(ceildiv(count, lanes)) as across:
                first = routine.index(smaller(across * lanes, count - lanes))
                with routine.lanes(lanes) as lane:
                    with routine.loop(lanes) as row:
                        routine.write(square, [row * lanes + lane], element(down * lanes + row, first + lane))
                    rows = [routine.read(square, row * lanes + lane) for row in range(lanes)]
                    for feature, values in enumerate(transposed(rows)):
                        routine.write(self.turned, [(first + feature) * width + down * lanes + lane], values)

    def _keys(self, rows: list[Size]) -> Callable[[int, Size], Scalar]:
        """Narrow keys are widened a vector at a time, and not one by one."""
        routine, count = self.routine, self.features.extent
        keys = [substitute(self.key, {self.source.keys: row}) for row in rows]
        if self.key.op is not Opcode.CAST:
            return lambda row, feature: substitute(keys[row], {self.features: feature})
        wide = Private([len(rows) * count], float32)

        def widen(feature: Size) -> None:
            for row, key in enumerate(keys):
                routine.write(wide, [row * count + feature], substitute(key, {self.features: feature}))

        vector_loop(routine, 0, count, self.lanes, widen, repeatable=True)
        return lambda row, feature: routine.read(wide, row * count + feature)

    def _query(self, number: Size) -> Size:
        return self.first + number if self.whole else smaller(self.first + number, self.queries - 1)

    def _weigh(self, start: Size, count: Size) -> None:
        """Leaves a block's softmax numerators in `scores`, and in `fade` the factor for what came before."""
        routine, source, width = self.routine, self.source, self.width

        def score(turn: Size, rows: list[Size]) -> None:
            keys = self._keys([start + row for row in rows])
            self._prefetch([start + row for row in rows])
            with routine.lanes(self.scoring.lanes) as lane:
                totals = Accumulators(routine, lane, self.scoring, len(rows))
                totals.add_products(
                    self.features.extent,
                    keys,
                    lambda feature, query: routine.read(self.turned, feature * width + query),
                )
                totals.each(lambda row, query, total: routine.write(self.scores, [rows[row] * width + query], total))

        each_tile(routine, count, self.scoring.height, score)
        with routine.lanes(width) as lane:
            before = routine.read(self.top, lane)
            with routine.loop(count) as row:
                stored = routine.read(self.scores, row * width + lane)
                at = {source.axes[-2]: self._query(lane), self.padded: self.first + lane, source.keys: start + row}
                value = replace_all(substitute(self.score, at), {source.scores.product: stored})
                if self.causal:
                    value = where(start + row <= self.first + lane, value, -math.inf)
                if value is not stored:
                    routine.write(self.scores, [row * width + lane], value)
                routine.write(self.top, [lane], apply(Opcode.FAST_MAX, value, routine.read(self.top, lane)))
            top = routine.read(self.top, lane)
            top = routine.bind(where(top.eq(-math.inf), 0.0, top))
            fade = routine.bind(flushing_exp(before - top))
            routine.write(self.fade, [lane], fade)
            routine.write(self.total, [lane], routine.read(self.total, lane) * fade)
            with routine.loop(count) as row:
                weight = flushing_exp(routine.read(self.scores, row * width + lane) - top)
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
