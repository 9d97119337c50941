"""Attention in one kernel, which never stores the score matrix.

A task is a few vectors of one head's queries. It copies a block of keys and values into its own cache, and takes each
vector through that block, with a running maximum and sum. The scores are transposed, with a query in each lane, so that
the softmax needs no reduction across lanes. Blocks begin at fixed keys, so results do not depend on the tasks' size.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable

from torchkiln.common.cpus import Cpu
from torchkiln.lowering.functions.exponential import softmax_exp
from torchkiln.lowering.ir.attention import Attention
from torchkiln.lowering.ir.dtypes import float32, int64
from torchkiln.lowering.ir.index import (
    Size,
    Var,
    ceildiv,
    clamp,
    estimate,
    fixed,
    larger,
    named,
    product,
    smaller,
)
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.repeats import built_once
from torchkiln.lowering.ir.rewrite import Rewriter, loads_in, substitute
from torchkiln.lowering.ir.routine import Private, Routine
from torchkiln.lowering.ir.scalar import Scalar, apply, reduce, where
from torchkiln.lowering.ir.tensor import Node, tensor_of
from torchkiln.lowering.ir.workgroups import WORKERS
from torchkiln.lowering.kernels.bases.masks import Mask
from torchkiln.lowering.kernels.bases.query_vectors import (
    WORTH_SKIPPING,
    QueryVectors,
    Span,
    Vector,
    read_along,
    turn_rows,
)
from torchkiln.lowering.kernels.interface import KernelContext, MatchedKernel
from torchkiln.lowering.kernels.loops import vector_loop
from torchkiln.lowering.kernels.parts.output import Output
from torchkiln.lowering.kernels.parts.reductions import distance
from torchkiln.lowering.kernels.parts.tiles import LINE, Accumulators, choose_tile, each_tile, prefetch
from torchkiln.lowering.targets.registers import free_vector_registers

_MOST_KEYS = 128  # in a block
_ROWS = 2  # of scores whose exponentials are computed together, which gives the CPU enough independent work
_SCRATCH, _FOR_QUERIES = 196 << 10, 128 << 10  # bytes of a worker's own memory, and the part that is not for keys
_TASKS_A_WORKER = 3
_WORTH_A_COPY = 5  # vectors of queries; fewer fit only where rows are long, and those are read well in place
_MOST_FEATURES = 512


def fits_a_kernel(source: Attention) -> bool:
    return all(
        isinstance(n, int) and 1 < n <= _MOST_FEATURES for n in (source.scores.features.extent, source.shape[-1])
    )


class FusedAttention(MatchedKernel):
    def __init__(self, source: Attention) -> None:
        self.source = source
        self.features = source.scores.features
        self.reads_often = [source.stored_key, source.stored_value]
        self.reads_once = [source.scores.query, source.scores.value, source.scores.scale]
        self.reads_often += [source.is_wanted] if source.is_wanted is not None else []

    @classmethod
    def match(cls, node: Node, cpu: Cpu) -> FusedAttention | None:
        return cls(node) if isinstance(node, Attention) and fits_a_kernel(node) else None

    def build(self, context: KernelContext, output: Output) -> None:
        source = self.source
        mask = Mask(context, source, skips=source.skips_padding or estimate(source.keys.extent) >= WORTH_SKIPPING)
        if not source.skips_padding:
            mask.spread_what_is_not_finite()
        tasks = self.prepare(context, mask, ceildiv(source.shape[-2], context.cpu.attention_queries))

        def loops() -> Routine:
            routine = Routine([*source.shape[:-2], tasks])
            *outer, task = routine.position
            self.run(routine, output, lambda _: dict(zip(source.axes, outer)), task)
            return routine

        routine = built_once(loops, self, output)
        flops = 2 * product(source.shape[:-1]) * source.keys.extent * (self.features.extent + self.outputs)
        context.dispatch(routine, [output.buffer], "attention", flops)

    def prepare(self, context: KernelContext, mask: Mask, vectors: Size, heads: int = 1) -> Size:
        """Makes the copies that `vectors` vectors of queries of each head will read.

        Returns the number of tasks for each `heads` heads, which share their keys and values.
        """
        source, self.cpu, self.heads, vectors = self.source, context.cpu, heads, named(vectors)
        self.vectors = vectors * heads
        self.queries, self.outputs = source.shape[-2], fixed(source.shape[-1])
        self.width, self.lanes = self.cpu.attention_queries, self.cpu.lanes
        self.scoring, self.mixing = choose_tile(self.cpu, self.width), choose_tile(self.cpu, self.outputs)
        self.depth, self.panels = fixed(self.features.extent), ceildiv(self.outputs, self.mixing.width)
        self.whole = isinstance(self.queries, int) and self.queries >= self.width
        self.masked = QueryVectors(context, mask, self.width, vectors, self.whole)
        output = source.axes[-1]  # Values are read with outputs in the lanes.
        value = read_along(context, source.stored_value, [*source.axes[:-2], source.keys, output], output, always=True)
        operands = source.scores.query * source.scores.scale, source.stored_key, value
        self.operands = [*map(context.addressed, operands)]
        self.is_wanted = None if source.is_wanted is None else context.addressed(source.is_wanted)
        self._share_scratch()
        enough = ceildiv(_TASKS_A_WORKER * WORKERS.index * heads, larger(product(source.shape[:-2]), 1))
        self.tasks = named(clamp(enough, ceildiv(self.vectors, self.most_vectors), self.vectors))
        return self.tasks

    def _share_scratch(self) -> None:
        """Decides how many vectors of queries a task may have, how many keys a block has, and whether it is copied."""
        row_bytes, unit = 4 * (self.depth + self.panels * self.mixing.width), math.lcm(self.scoring.height, 2)
        self.most_vectors = max(_FOR_QUERIES // (row_bytes * self.width), 1)
        fitting = (_SCRATCH - self.most_vectors * self.width * row_bytes) // row_bytes // unit
        is_narrow = any(operand.op is Opcode.CAST for operand in self.operands[1:])
        self.copies = is_narrow or self.most_vectors >= _WORTH_A_COPY
        self.block = ceildiv(_MOST_KEYS, unit) * unit
        if self.copies:
            self.block = clamp(fitting * unit, unit, self.block)

    def run(self, routine: Routine, output: Output, batch: Callable[[Size], dict[Var, Size]], task: Size) -> None:
        """`batch` places each of the heads."""
        self.routine, rows = routine, self.most_vectors * self.width
        self.query, key, value = self.operands
        self.key, self.value = substitute(key, batch(0)), substitute(value, batch(0))
        columns = self.panels * self.mixing.width
        self.turned, self.mixed = Private([rows * self.depth], float32), Private([rows * columns], float32)
        self.top, self.total = Private([rows], float32), Private([rows], float32)
        self.spans = Private([4 * self.most_vectors], int64)
        # A vector's first key may be anywhere in a block, so its last tile of scores may pass the block's end.
        slack = self.block + self.scoring.height
        self.keys, self.values = Private([slack * self.depth], float32), Private([self.block * columns], float32)
        self.scores, self.fade = Private([slack * self.width], float32), Private([self.width], float32)
        first = routine.index(task * self.vectors // self.tasks)
        count = routine.index((task + 1) * self.vectors // self.tasks - first)

        def vector(slot: Size) -> Vector:
            query = (first + slot) // self.heads * self.width
            query = smaller(query, self.queries - self.width) if self.whole else query
            return Vector(slot, batch(routine.index((first + slot) % self.heads)), query)

        reach = Private([2], int64)  # the first key that any of the vectors sees, and one past the last
        routine.write(reach, [0], self.source.keys.extent)
        routine.write(reach, [1], 0)
        with routine.loop(count) as slot:
            start, end = self._begin(vector(slot))
            with routine.when(start < end):
                routine.write(reach, [0], smaller(routine.read(reach, 0).as_index(), start))
                routine.write(reach, [1], larger(routine.read(reach, 1).as_index(), end))
        low, high = (routine.read(reach, side).as_index() for side in range(2))
        with routine.loop(where(low < high, ceildiv(high, self.block) - low // self.block, 0)) as turn:
            base = routine.index((low // self.block + turn) * self.block)
            if self.copies:
                self._copy_block(base, larger(low, base), smaller(high, base + self.block))
            with routine.loop(count) as slot:
                self._attend(vector(slot), base, output)
        with routine.loop(count) as slot:
            self._finish(vector(slot), output)

    def _begin(self, vector: Vector) -> tuple[Size, Size]:
        """Sets a vector's running values, and returns the range of keys that it sees."""
        routine, width = self.routine, self.width
        start, end, bare_start, bare_end = self.masked.span(routine, vector)
        if (is_wanted := self.is_wanted) is not None:
            wanted = reduce(Opcode.MAX, [width], lambda n: substitute(is_wanted, self.masked.position(vector, n)))
            end = routine.index(where(wanted, end, 0).as_index())
        for number, key in enumerate((start, end, bare_start, bare_end)):
            routine.write(self.spans, [4 * vector.slot + number], key)
        with routine.when(start < end):
            self._turn_queries(vector)
        with routine.lanes(width) as lane:
            with routine.loop(self.panels * self.mixing.width) as row:
                routine.write(self.mixed, [self._place(vector, 0, 0, row * width + lane)], 0)
            routine.write(self.top, [vector.slot * width + lane], -math.inf)
            routine.write(self.total, [vector.slot * width + lane], 0)
        return start, end

    def _turn_queries(self, vector: Vector) -> None:
        routine, width, lanes, count = self.routine, self.width, self.lanes, self.depth

        def element(number: Size, feature: Size) -> Scalar:
            return substitute(self.query, {**self.masked.position(vector, number), self.features: feature})

        def put(number: Size, feature: Size, value: Scalar) -> None:
            routine.write(self.turned, [(vector.slot * count + feature) * width + number], value)

        if self.whole and distance(self.query, self.source.axes[-2]) == 1:
            with routine.lanes(width) as lane, routine.loop(count) as feature:
                put(lane, feature, element(lane, feature))
        elif count < lanes:
            with routine.loop(width) as number:
                vector_loop(routine, 0, count, lanes, lambda at: put(number, at, element(number, at)), repeatable=True)
        else:
            # Whole rows are read first, so that their cache misses overlap.
            rows = Private([lanes * count], float32)
            with routine.loop(width // lanes) as down:
                with routine.loop(lanes) as row:

                    def copy(feature: Size) -> None:
                        routine.write(rows, [row * count + feature], element(down * lanes + row, feature))

                    vector_loop(routine, 0, count, 8 * lanes, copy, repeatable=True)
                turn_rows(
                    routine,
                    lanes,
                    count,
                    lambda row, feature: routine.read(rows, row * count + feature),
                    lambda row, feature, values: put(down * lanes + row, feature, values),
                )

    def _copy_block(self, base: Size, start: Size, end: Size) -> None:
        """In a model, a head's rows lie far apart and share few sets of a cache. Narrow ones are also widened here."""
        routine, source, width = self.routine, self.source, self.mixing.width
        with routine.loop(end - start) as step:
            row = start + step - base

            def copy_key(feature: Size) -> None:
                key = substitute(self.key, {source.keys: start + step, self.features: feature})
                routine.write(self.keys, [row * self.depth + feature], key)

            vector_loop(routine, 0, self.depth, 4 * self.lanes, copy_key, repeatable=True)
            with routine.loop(self.panels) as panel, routine.lanes(width) as lane:
                value = substitute(self.value, {source.keys: start + step, source.axes[-1]: self._column(panel) + lane})
                routine.write(self.values, [(panel * self.block + row) * width + lane], value)

    def _key(self, base: Size, row: Size, feature: Size) -> Scalar:
        if self.copies:
            return self.routine.read(self.keys, row * self.depth + feature)
        keys = self.source.keys
        return substitute(self.key, {keys: smaller(base + row, keys.extent - 1), self.features: feature})

    def _value(self, base: Size, row: Size, panel: Size, lane: Size) -> Scalar:
        if self.copies:
            return self.routine.read(self.values, (panel * self.block + row) * self.mixing.width + lane)
        return substitute(self.value, {self.source.keys: base + row, self.source.axes[-1]: self._column(panel) + lane})

    def _attend(self, vector: Vector, base: Size, output: Output) -> None:
        """Takes a vector through the keys that it sees in the block that begins at `base`."""
        routine, height = self.routine, self.scoring.height
        start, end, *bare = (routine.read(self.spans, 4 * vector.slot + number).as_index() for number in range(4))
        start = routine.index(larger(start, base))
        count = routine.index(smaller(end, base + self.block) - start)
        with routine.when(count > 0):
            with routine.loop(ceildiv(count, height)) as turn:
                if self.copies:
                    self._prefetch_keys(base + self.block, vector.slot * (self.block // height) + turn)
                with routine.when((end <= base + self.block) & (turn < self.width)):
                    self._prefetch_results(vector, turn, output)
                self._score(vector, base, start - base, turn * height)
            self.masked.apply_mask(routine, vector, Span(start, start + count, *bare), self.scores)
            self._weigh(vector, count)
            self._mix(vector, base, start - base, count)

    def _score(self, vector: Vector, base: Size, first_row: Size, row: Size) -> None:
        """One tile of products. Its rows past the last key come from leftovers, and nothing reads them."""
        routine, tile, depth = self.routine, self.scoring, self.depth
        free_vector_registers(routine, self.cpu)
        with routine.lanes(tile.lanes) as lane:
            totals = Accumulators(routine, lane, tile, tile.height)
            totals.add_products(
                depth,
                lambda down, feature: self._key(base, first_row + row + down, feature),
                lambda feature, query: routine.read(self.turned, (vector.slot * depth + feature) * self.width + query),
            )
            totals.each(
                lambda down, query, total: routine.write(self.scores, [(row + down) * self.width + query], total)
            )

    def _prefetch_keys(self, base: Size, row: Size) -> None:
        """Each tile of scores asks for one key and one value of the next block."""
        source, routine = self.source, self.routine
        with routine.when((row < self.block) & (base + row < source.keys.extent)):
            for value, feature in ((self.key, self.features), (self.value, source.axes[-1])):
                for load in (load for load in loads_in([value])[:1] if distance(load, feature) == 1):
                    for offset in range(0, fixed(feature.extent), LINE // load.dtype.bytes):
                        at = Rewriter({source.keys: base + row, feature: offset})
                        prefetch(routine, tensor_of(load), at.size(load.sizes[0]))

    def _prefetch_results(self, vector: Vector, number: Size, output: Output) -> None:
        """In a vector's last block, each tile of scores asks for the place of one query's result."""
        column, at = self.source.axes[-1], self.masked.position(vector, number)
        with self.routine.loop(ceildiv(self.outputs, LINE // 4)) as line:
            output.prefetch(self.routine, [{**at, column: line * (LINE // 4)}], column)

    def _weigh(self, vector: Vector, count: Size) -> None:
        """Turns scores into softmax numerators, and leaves in `fade` the factor for what came before."""
        routine, width, own = self.routine, self.width, vector.slot * self.width
        tops, totals = (Private([_ROWS * width], float32) for _ in range(2))
        parts = range(0, _ROWS * width, width)
        with routine.lanes(width) as lane, routine.lanes(_ROWS * width) as every:
            for part in parts[:-1]:
                routine.write(self.scores, [count * width + part + lane], -math.inf)
            routine.write(tops, [every], -math.inf)
            routine.write(totals, [every], 0)
            with routine.loop(ceildiv(count, _ROWS)) as turn:
                scores = routine.read(self.scores, turn * _ROWS * width + every)
                routine.write(tops, [every], apply(Opcode.FAST_MAX, scores, routine.read(tops, every)))
            top = before = routine.read(self.top, own + lane)
            for part in parts:
                top = apply(Opcode.FAST_MAX, routine.read(tops, part + lane), top)
            routine.write(self.top, [own + lane], top)
            top = routine.bind(where(top.eq(-math.inf), 0.0, top))
            for part in parts:
                routine.write(tops, [part + lane], top)
            with routine.loop(ceildiv(count, _ROWS)) as turn:
                place = turn * _ROWS * width + every
                weights = routine.bind(softmax_exp(routine.read(self.scores, place) - routine.read(tops, every)))
                routine.write(self.scores, [place], weights)
                routine.write(totals, [every], routine.read(totals, every) + weights)
            fade = routine.bind(softmax_exp(before - top))
            added = functools.reduce(operator.add, (routine.read(totals, part + lane) for part in parts))
            routine.write(self.fade, [lane], fade)
            routine.write(self.total, [own + lane], routine.read(self.total, own + lane) * fade + added)

    def _place(self, vector: Vector, query: Size, panel: Size, lane: Size) -> Size:
        return ((vector.slot * self.panels + panel) * self.width + query) * self.mixing.width + lane

    def _column(self, panel: Size) -> Size:
        return smaller(panel * self.mixing.width, self.outputs - self.mixing.width)

    def _mix(self, vector: Vector, base: Size, first_row: Size, count: Size) -> None:
        routine, tile = self.routine, self.mixing
        with routine.loop(self.panels) as panel, routine.lanes(tile.lanes) as lane:

            def mix(turn: Size, rows: list[Size]) -> None:
                def place(row: int, column: Size) -> Size:
                    return self._place(vector, rows[row], panel, column)

                def faded(row: int, column: Size) -> Scalar:
                    return routine.read(self.mixed, place(row, column)) * routine.read(self.fade, rows[row])

                free_vector_registers(routine, self.cpu)
                totals = Accumulators(routine, lane, tile, len(rows), faded)
                totals.add_products(
                    count,
                    lambda row, key: routine.read(self.scores, key * self.width + rows[row]),
                    lambda key, column: self._value(base, first_row + key, panel, column),
                )
                totals.each(lambda row, column, total: routine.write(self.mixed, [place(row, column)], total))

            each_tile(routine, self.width, tile.height, mix)

    def _finish(self, vector: Vector, output: Output) -> None:
        routine, source, tile = self.routine, self.source, self.mixing
        with routine.lanes(self.width) as lane:
            total = routine.read(self.total, vector.slot * self.width + lane)
            is_zero = total.eq(0) if source.is_safe else source.keys.extent < 1
            routine.write(self.fade, [lane], where(is_zero, 0.0, 1 / total))
        with routine.loop(self.width if self.whole else smaller(self.width, self.queries - vector.first)) as row:
            factor = routine.read(self.fade, row)
            with routine.loop(self.panels) as panel, routine.lanes(tile.width) as lane:
                at = {source.axes[-2]: vector.first + row, source.axes[-1]: self._column(panel) + lane}
                mixed = routine.read(self.mixed, self._place(vector, row, panel, lane))
                output.write(routine, {**vector.batch, **at}, mixed * factor)
