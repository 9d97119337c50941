"""Which keys a mask hides from a query, so that attention costs only what it sees."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping

from torchkiln.lowering.ir.attention import Attention
from torchkiln.lowering.ir.dtypes import bool_, int32, int64
from torchkiln.lowering.ir.index import Applied, Size, Var, atoms_of
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.rewrite import certain_children, replace_all, substitute, walk
from torchkiln.lowering.ir.scalar import Scalar, const, reduce, reduction, scalar, where
from torchkiln.lowering.kernels.interface import KernelContext

FAR_BELOW = -5e8  # such as -1e9 or finfo.min: beside any ordinary score, its weight is exactly zero
_LONGEST_RULE = 48  # operations
_CHEAP = frozenset(map(Opcode, "index select add sub mul min max lt le eq ne and or xor".split()))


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


def _without_mask(value: Scalar, product: Scalar) -> tuple[Scalar, Scalar]:
    """The score `value` as it is where the mask changes nothing, and the condition for that."""
    uses = [product.identity in arg.variables for arg in value.args]
    if value.op is Opcode.SELECT and uses in ([False, True, False], [False, False, True]):
        bare, is_bare = _without_mask(value.args[uses.index(True)], product)
        return bare, is_bare & (value.args[0] if uses[1] else ~value.args[0])
    if value.op is Opcode.ADD and sum(uses) == 1:
        bare, is_bare = _without_mask(value.args[uses.index(True)], product)
        return bare, is_bare & value.args[uses.index(False)].eq(0)
    return value, const(True, bool_)


def is_a_rule(value: Scalar, query: Var, key: Var) -> bool:
    """Whether a few comparisons join what is known of a query and of a key, so that it needs no table of pairs."""
    joint = [each for each in walk([value]) if {query, key} <= each.variables]
    divides = any(
        isinstance(atom, Applied) and atom.op is Opcode.FLOORDIV and {query, key} <= atom.variables
        for each in joint
        for size in each.sizes
        for atom in atoms_of(size)
    )
    is_cheap = (x.op in _CHEAP or (x.op is Opcode.CAST and x.args[0].dtype is not int64) for x in joint)
    return 0 < len(joint) <= _LONGEST_RULE and all(is_cheap) and not divides


class Mask:
    """`score` is the attention's own, but reads from memory what of its mask is no rule. Layers share such tables.

    Unless it `skips`, every key counts as seen, so that a NaN behind the mask spreads as it does in eager.
    """

    def __init__(self, context: KernelContext, source: Attention, skips: bool) -> None:
        self.context, self.source, product = context, source, source.scores.product
        self.score = score = context.resolved(source.scores.value)
        self._ends: Scalar | None = None
        self._is_spoiled: Scalar | None = None
        self._bare_keys: Scalar | None = None  # how many of the visible keys' scores the mask leaves alone
        self._side = Var(2)
        self.bare_score = _without_mask(score, product)[0]
        if not skips:
            return

        def within(value: Scalar) -> list[Scalar]:
            is_choice_of_numbers = value.op is Opcode.SELECT and not (value.args[1].variables | value.args[2].variables)
            return certain_children(value) if product.identity in value.variables or is_choice_of_numbers else []

        parts = (part for part in walk([score], within) if not within(part) and source.keys in part.variables)
        tables = (x for x in parts if x.op is not Opcode.LOAD and not is_a_rule(x, source.axes[-2], source.keys))
        self.score = replace_all(score, {part: self._stored(part, "mask") for part in tables})
        self.bare_score, is_bare = _without_mask(self.score, product)
        hidden = hides(self.score, product, FAR_BELOW)
        self._ends = self._find_ends(hidden, hides(self.score, product, -math.inf))
        if self._ends is not None and source.keys in is_bare.variables:
            key = self._shared_key()
            counts = substitute(is_bare & ~hidden, {source.keys: key.index})
            count = reduction(Opcode.ADD, [key], [key.extent], counts.to(int32))
            self._bare_keys = self._stored(count, "unmasked keys")

    def spread_what_is_not_finite(self, *others: tuple[Scalar, Var, Var]) -> None:
        """In eager, a NaN or an infinity behind the mask reaches the result. A head that has one then skips nothing.

        `others` are operands that count besides the keys and values, each with its axes of rows and of features.
        """
        source = self.source
        if self._ends is None:
            return

        def has_one(value: Scalar, *axes: Var) -> Scalar:
            own = [Var(axis.extent) for axis in axes]
            moved = substitute(self.context.resolved(value), {axis: new.index for axis, new in zip(axes, own)})
            return reduction(Opcode.ADD, own, [axis.extent for axis in own], moved * 0.0).ne(0)

        keys = source.stored_key, source.keys, source.scores.features
        found = (has_one(*each) for each in (keys, (source.stored_value, source.keys, source.axes[-1]), *others))
        self._is_spoiled = self._stored(functools.reduce(operator.or_, found), "keys that are not finite")

    def _stored(self, value: Scalar, kind: str) -> Scalar:
        axes = [axis for axis in (*self.source.axes, self.source.keys, self._side) if axis in value.variables]
        shape = [axis.extent for axis in axes]
        table = self.context.temporary(
            shape, value.dtype, lambda *at: substitute(value, dict(zip(axes, at))), kind, shared=True
        )
        return table.at([axis.index for axis in axes])

    def _shared_key(self) -> Var:
        """One variable for all layers, so that their equal tables are found equal."""
        return self.context.once(("keys", self.source.keys.extent), lambda: Var(self.source.keys.extent))

    def _find_ends(self, hidden: Scalar, excluded: Scalar) -> Scalar | None:
        keys, count = self.source.keys, self.source.keys.extent
        if keys not in hidden.variables:
            return None
        key = self._shared_key()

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

    def bare_span(self, position: Callable[[Size], Mapping[Var, Size]], queries: Size) -> tuple[Size, Size]:
        """A range of keys, which may be empty, in which `bare_score` is the score of all `queries`."""
        count, ends = self.source.keys.extent, self._ends
        if ends is None or self._bare_keys is None:
            return 0, count if self.score is self.bare_score else 0
        sides = [substitute(ends, {self._side: side}) for side in range(2)]
        has_no_holes = (sides[0] + sides[1] - scalar(count, int32)).eq(self._bare_keys)

        def reach(side: int) -> Size:
            own = where(has_no_holes, sides[side], 0)
            return reduce(Opcode.MIN, [queries], lambda n: substitute(own, position(n))).as_index()

        return count - reach(0), reach(1)
