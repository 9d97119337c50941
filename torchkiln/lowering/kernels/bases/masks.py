"""Which keys a mask hides from a query, so that attention costs only what it sees."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

from torchkiln.lowering.ir.attention import Attention
from torchkiln.lowering.ir.dtypes import bool_, int32
from torchkiln.lowering.ir.index import Size, Var
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.rewrite import certain_children, replace_all, substitute, walk
from torchkiln.lowering.ir.scalar import Scalar, const, reduce, reduction, scalar, where
from torchkiln.lowering.kernels.interface import KernelContext

FAR_BELOW = -5e8  # such as -1e9 or finfo.min: beside any ordinary score, its weight is exactly zero


def hides(value: Scalar, product: Scalar, limit: float) -> Scalar:
    """Whether the score `value` is at most `limit`, whatever ordinary number `product` is."""
    if value.op is Opcode.SELECT and product.identity not in value.args[0].variables:
        condition, yes, no = value.args
        return where(condition, hides(yes, product, limit), hides(no, product, limit))
    if product.identity not in value.variables:
        return value <= limit
    if value.op is Opcode.ADD:
        return hides(value.args[0], product, limit) | hides(value.args[1], product, limit)
    return const(False, bool_)


class Mask:
    """`score` is the attention's own, but reads its mask from memory. Layers with one mask share that work.

    Unless it `skips`, every key counts as seen, so that a NaN behind the mask spreads as it does in eager.
    """

    def __init__(self, context: KernelContext, source: Attention, skips: bool) -> None:
        self.context, self.source, product = context, source, source.scores.product
        self.score = score = context.resolved(source.scores.value)
        self._ends: Scalar | None = None
        self._is_spoiled: Scalar | None = None
        self._side = Var(2)
        if not skips:
            return

        def within(value: Scalar) -> list[Scalar]:
            is_choice_of_numbers = value.op is Opcode.SELECT and not (value.args[1].variables | value.args[2].variables)
            return certain_children(value) if product.identity in value.variables or is_choice_of_numbers else []

        parts = (part for part in walk([score], within) if not within(part) and source.keys in part.variables)
        stored = {part: self._stored(part, "mask") for part in parts if part.op is not Opcode.LOAD}
        self.score = replace_all(score, stored)
        self._ends = self._find_ends(hides(self.score, product, FAR_BELOW), hides(self.score, product, -math.inf))

    def spread_what_is_not_finite(self) -> None:
        """In eager, a NaN or an infinity behind the mask reaches the result. A head that has one then skips nothing."""
        source = self.source
        if self._ends is None:
            return

        def has_one(value: Scalar, feature: Var) -> Scalar:
            own = [Var(source.keys.extent), Var(feature.extent)]
            moved = substitute(self.context.resolved(value), {source.keys: own[0].index, feature: own[1].index})
            return reduction(Opcode.ADD, own, [axis.extent for axis in own], moved * 0.0).ne(0)

        found = has_one(source.stored_key, source.scores.features) | has_one(source.stored_value, source.axes[-1])
        self._is_spoiled = self._stored(found, "keys that are not finite")

    def _stored(self, value: Scalar, kind: str) -> Scalar:
        axes = [axis for axis in (*self.source.axes, self.source.keys, self._side) if axis in value.variables]
        shape = [axis.extent for axis in axes]
        table = self.context.temporary(
            shape, value.dtype, lambda *at: substitute(value, dict(zip(axes, at))), kind, shared=True
        )
        return table.at([axis.index for axis in axes])

    def _find_ends(self, hidden: Scalar, excluded: Scalar) -> Scalar | None:
        keys, count = self.source.keys, self.source.keys.extent
        if keys not in hidden.variables:
            return None
        key = self.context.once(("keys", count), lambda: Var(count))

        def farthest(is_hidden: Scalar) -> Scalar:
            """One past the last key that shows, counting from the end on side 0, and from the start on side 1."""
            reach = where(self._side.index < 1, scalar(count - key.index, int32), scalar(key.index + 1, int32))
            return reduction(Opcode.MAX, [key], [count], where(substitute(is_hidden, {keys: key.index}), 0, reach))

        ends = farthest(hidden)
        if excluded is not hidden:  # with all keys far below, none of them is negligible
            ends = where(ends > 0, ends, farthest(excluded))
        return self._stored(ends, "visible keys")

    def span(self, position: Callable[[Size], Mapping[Var, Size]], queries: Size) -> tuple[Size, Size]:
        """The first key that any of `queries` sees, and one past the last. `position` places each of them."""
        count, ends = self.source.keys.extent, self._ends
        if ends is None:
            return 0, count

        def reach(side: int) -> Size:
            return reduce(
                Opcode.MAX, [queries], lambda n: substitute(ends, {**position(n), self._side: side})
            ).as_index()

        if self._is_spoiled is None:
            return count - reach(0), reach(1)
        is_spoiled = substitute(self._is_spoiled, position(0))
        return where(is_spoiled, 0, count - reach(0)).as_index(), where(is_spoiled, count, reach(1)).as_index()
