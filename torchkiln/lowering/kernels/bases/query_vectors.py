"""What attention and its gradients share: vectors with a query in each lane, and how a mask is applied to them."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from torchkiln.lowering.ir.dtypes import int32
from torchkiln.lowering.ir.index import Size, Var, ceildiv, clamp, estimate, flatten, product, smaller
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.rewrite import Rewriter, certain_children, replace_all, substitute, walk
from torchkiln.lowering.ir.routine import Routine
from torchkiln.lowering.ir.scalar import Scalar, scalar, where
from torchkiln.lowering.ir.steps import Buffer
from torchkiln.lowering.ir.tensor import Tensor
from torchkiln.lowering.kernels.bases.masks import Mask
from torchkiln.lowering.kernels.interface import KernelContext
from torchkiln.lowering.kernels.parts.packing import constant_view
from torchkiln.lowering.kernels.parts.reductions import distance
from torchkiln.lowering.kernels.parts.tiles import transposed

WORTH_SKIPPING = 192  # keys; with fewer, finding the hidden ones costs about what it saves


class Vector(NamedTuple):
    slot: Size  # its number in its task
    batch: dict[Var, Size]
    first: Size  # query


class Span(NamedTuple):
    """The keys that a vector sees, and among them those whose scores its mask leaves alone."""

    start: Size
    end: Size
    bare_start: Size
    bare_end: Size


def read_along(context: KernelContext, value: Scalar, axes: list[Var], padded: Var, always: bool = False) -> Scalar:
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


def turn_rows(
    routine: Routine,
    lanes: int,
    count: int,
    row: Callable[[int, Size], Scalar],
    put: Callable[[Size, Size, Scalar], None],
) -> None:
    """Calls `put(rows, feature, values)` with a vector of `lanes` rows' values for each of `count` features."""
    with routine.loop(ceildiv(count, lanes)) as across, routine.lanes(lanes) as lane:
        first = routine.index(smaller(across * lanes, count - lanes))
        for feature, values in enumerate(transposed([row(number, first + lane) for number in range(lanes)])):
            put(lane, first + feature, values)


class QueryVectors:
    """A head has `count` vectors of `width` queries. Unless they are `whole`, the last may pass the last query."""

    def __init__(self, context: KernelContext, mask: Mask, width: int, count: Size, whole: bool) -> None:
        self.mask, self.source, self.width, self.whole = mask, mask.source, width, whole
        *batch, self.axis, _ = self.source.axes
        self._padded = Var(self.axis.extent if whole else count * width)
        self._score, self._bare_score = (
            context.addressed(read_along(context, score, [*batch, self.source.keys, self.axis], self._padded))
            for score in (mask.score, mask.bare_score)
        )

    def position(self, vector: Vector, number: Size) -> dict[Var, Size]:
        """Where one of a vector's queries is. Past the last query, that one is repeated."""
        query = vector.first + number
        return {**vector.batch, self.axis: query if self.whole else smaller(query, self.axis.extent - 1)}

    def span(self, routine: Routine, vector: Vector) -> Span:
        finders = self.mask.span, self.mask.bare_span
        span = Span(
            *(routine.index(key) for find in finders for key in find(lambda n: self.position(vector, n), self.width))
        )
        if not self.source.scores.causal:
            return span
        return span._replace(
            end=smaller(span.end, vector.first + self.width), bare_end=smaller(span.bare_end, vector.first + 1)
        )

    def apply_mask(self, routine: Routine, vector: Vector, span: Span, scores: Tensor, offset: Size = 0) -> None:
        """Turns the products with `span`'s keys into scores. They lie from `offset` on, a key after the other."""
        source, count = self.source, span.end - span.start

        def change(score: Scalar, row: Size, is_causal: bool) -> None:
            with routine.lanes(self.width) as lane:
                key, place = span.start + row, offset + row * self.width + lane
                at = {**self.position(vector, lane), self._padded: vector.first + lane, source.keys: key}
                value = replace_all(substitute(score, at), {source.scores.product: routine.read(scores, place)})
                if is_causal:
                    value = where(scalar(key - vector.first, int32) <= scalar(lane, int32), value, -math.inf)
                routine.write(scores, [place], value)

        before = routine.index(clamp(span.bare_start - span.start, 0, count))
        bare = routine.index(clamp(span.bare_end - span.start, before, count) - before)
        if self._bare_score is not source.scores.product:
            with routine.loop(bare) as row:
                change(self._bare_score, before + row, False)
        if source.scores.causal or self._score is not self._bare_score:
            with routine.loop(count - bare) as row:
                row = routine.index(where(row < before, row, scalar(row + bare)).as_index())
                change(self._score, row, source.scores.causal)
