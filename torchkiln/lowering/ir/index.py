"""Sizes and positions, as integer polynomials.

A constant is always a plain int. `a % b` is kept as `a - b * (a // b)`, so the divisions of a reshape cancel
when an address is put together again. `==` compares structure; `<` and its kin give a bool or a bool Scalar.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, overload

from torchkiln.lowering.ir.opcodes import Opcode

_serials = itertools.count()
_interned: weakref.WeakValueDictionary[tuple[Any, ...], Any] = weakref.WeakValueDictionary()
_NO_VARIABLES: frozenset[Variable] = frozenset()


class Variable:
    """What an expression can depend on: a loop's variable, or a value that a statement has bound."""


class Source:
    """What a load reads. Every one is a Tensor, which is built on this module."""


class Atom:
    """A factor that polynomial arithmetic does not look into."""

    operands: tuple[Size, ...] = ()
    variables: frozenset[Variable] = _NO_VARIABLES

    def __init__(self) -> None:
        self.serial = next(_serials)

    @property
    def index(self) -> Index:
        return Index({(self,): 1})

    def interval(self) -> tuple[float, float]:
        return -math.inf, math.inf

    def bounds(self) -> tuple[Size | None, Size | None]:
        """Inclusive bounds that hold no loop variable."""
        if not self.variables:
            return self.index, self.index
        low, high = self.interval()
        return (int(low) if low > -math.inf else None), (int(high) if high < math.inf else None)


class Var(Atom, Variable):
    """A loop variable in [0, extent). The extent is UNBOUNDED where it is not known, or varies with another loop."""

    def __init__(self, extent: Size | None) -> None:
        super().__init__()
        self.extent: Size = UNBOUNDED if extent is None or variables_of(extent) else extent
        self.variables = frozenset([self])

    def interval(self) -> tuple[float, float]:
        return 0, max(interval(self.extent)[1] - 1, 0)

    def bounds(self) -> tuple[Size | None, Size | None]:
        return 0, None if self.extent is UNBOUNDED else self.extent - 1


class Symbol(Atom):
    """An integer that the host knows before a kernel starts.

    It stands for a `formula`, is read from a 0-d tensor, or else is an input's size.
    """

    def __init__(
        self,
        formula: Size | None = None,
        typical: int = 64,
        signed: bool = False,
        name: str = "",
        read_from: Source | None = None,
        at_most: Size | None = None,
    ) -> None:
        super().__init__()
        self.at_most = at_most  # Buffers then get room for that much, and so have sizes that no data changes.
        self.formula, self.read_from, self.typical, self.signed, self.name = formula, read_from, typical, signed, name

    def interval(self) -> tuple[float, float]:
        return -math.inf if self.signed else 0, math.inf


class Applied(Atom):
    """FLOORDIV (by a positive size), MIN or MAX of two sizes."""

    def __init__(self, op: Opcode, left: Size, right: Size) -> None:
        super().__init__()
        self.op, self.operands = op, (left, right)
        self.variables = variables_of(left) | variables_of(right)
        (a, b), (c, d) = interval(left), interval(right)
        if op != Opcode.FLOORDIV:
            pick = min if op == Opcode.MIN else max
            self._interval = pick(a, c), pick(b, d)
        elif isinstance(right, int):
            self._interval = (a if math.isinf(a) else a // right), (b if math.isinf(b) else b // right)
        else:
            self._interval = min(a, 0), max(b, 0)

    def interval(self) -> tuple[float, float]:
        return self._interval


Monomial = tuple[Atom, ...]


_serial = operator.attrgetter("serial")


class Index:
    __slots__ = ("_atoms", "_hash", "_interval", "_ordered", "terms", "variables")

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms, variables = terms, _NO_VARIABLES
        for monomial in terms:
            for atom in monomial:
                if atom.variables:
                    variables = variables | atom.variables if variables else atom.variables
        self.variables: frozenset[Variable] = variables
        # Each of these is worked out when it is first needed.
        self._hash = 0
        self._ordered: list[tuple[Monomial, int]] | None = None
        self._atoms: list[Atom] | None = None
        self._interval: tuple[float, float] | None = None

    def __hash__(self) -> int:
        self._hash = self._hash or hash(frozenset(self.terms.items()))
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Index) and self.terms == other.terms

    def __bool__(self) -> bool:
        raise TypeError("a symbolic size has no truth value")

    def __repr__(self) -> str:
        def name(atom: Atom) -> str:
            return f"{atom.op}{atom.operands}" if isinstance(atom, Applied) else f"{type(atom).__name__}{atom.serial}"

        return " + ".join("*".join([str(factor), *map(name, monomial)]) for monomial, factor in ordered_terms(self))

    def __add__(self, other: Size) -> Size:
        if not isinstance(other, (int, Index)):
            return NotImplemented
        if isinstance(other, int) and other == 0:
            return self
        terms = self.terms.copy()
        for monomial, factor in terms_of(other).items():
            terms[monomial] = terms.get(monomial, 0) + factor
        return _polynomial(terms)

    def __mul__(self, other: Size) -> Size:
        if isinstance(other, int):
            return self if other == 1 else other and Index({m: factor * other for m, factor in self.terms.items()})
        if not isinstance(other, Index):
            return NotImplemented
        terms: dict[Monomial, int] = {}
        for (left, a), (right, b) in itertools.product(self.terms.items(), terms_of(other).items()):
            monomial = tuple(sorted(left + right, key=_serial)) if right else left
            terms[monomial] = terms.get(monomial, 0) + a * b
        return _polynomial(terms)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + other * -1 if isinstance(other, (int, Index)) else NotImplemented

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return _floordiv(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return _floordiv(other, self)

    def __mod__(self, other: Size) -> Size:
        return self - other * (self // other)

    def __rmod__(self, other: Size) -> Size:
        return other - self * (other // self)

    # scalar.py defines these, as they give a Scalar.
    __lt__: Callable[[Index, Any], Any]
    __le__: Callable[[Index, Any], Any]
    __gt__: Callable[[Index, Any], Any]
    __ge__: Callable[[Index, Any], Any]


Size = int | Index
UNBOUNDED = Symbol(name="unbounded").index  # the extent of a variable that has no fixed one


def terms_of(size: Size) -> Mapping[Monomial, int]:
    return size.terms if isinstance(size, Index) else {(): size} if size else {}


def _rank(term: tuple[Monomial, int]) -> list[float]:
    return [*map(_serial, term[0])] or [math.inf]


def ordered_terms(size: Size) -> Sequence[tuple[Monomial, int]]:
    if not isinstance(size, Index):
        return [((), size)] if size else []
    if size._ordered is None:
        size._ordered = sorted(size.terms.items(), key=_rank) if len(size.terms) > 1 else [*size.terms.items()]
    return size._ordered


def variables_of(size: Size) -> frozenset[Variable]:
    return size.variables if isinstance(size, Index) else _NO_VARIABLES


def atoms_of(size: Size) -> Sequence[Atom]:
    """Every atom, those inside divisions included."""
    if not isinstance(size, Index):
        return ()
    if size._atoms is None:
        size._atoms = []
        for monomial, _ in ordered_terms(size):
            for atom in monomial:
                size._atoms.append(atom)
                for operand in atom.operands:
                    size._atoms += atoms_of(operand)
    return size._atoms


def sole_atom(size: Size) -> Atom | None:
    if isinstance(size, Index) and len(size.terms) == 1:
        ((monomial, factor),) = size.terms.items()
        if factor == 1 and len(monomial) == 1:
            return monomial[0]
    return None


def _polynomial(terms: dict[Monomial, int]) -> Size:
    """It may keep `terms`."""
    kept = terms if all(terms.values()) else {monomial: factor for monomial, factor in terms.items() if factor}
    return Index(kept) if any(kept) else kept.get((), 0)


def total(sizes: Iterable[Size]) -> Size:
    terms: dict[Monomial, int] = {}
    for size in sizes:
        for monomial, factor in terms_of(size).items():
            terms[monomial] = terms.get(monomial, 0) + factor
    return _polynomial(terms)


def interned(kind: Callable[..., Any], *parts: Any) -> Any:
    """The one object of this kind with these parts, so that equal atoms are identical."""
    found = _interned.get((kind, *parts))
    if found is None:
        found = _interned[(kind, *parts)] = kind(*parts)
    return found


def interval(size: Size) -> tuple[float, float]:
    """Numeric bounds, inclusive."""
    if not isinstance(size, Index):
        return size, size
    if size._interval is None:
        low: float = 0
        high: float = 0
        for monomial, factor in size.terms.items():
            least: float = factor
            most: float = factor
            for atom in monomial:
                corners = [a * b if a and b else 0 for b in atom.interval() for a in (least, most)]
                least, most = min(corners), max(corners)
            low, high = low + least, high + most
        size._interval = low, high
    return size._interval


def never_negative(size: Size) -> bool:
    """Whether it can be shown that size >= 0."""
    if interval(size)[0] >= 0:
        return True
    if isinstance(size, int) or not size.variables:
        return False
    lowest: Size = 0
    for monomial, factor in size.terms.items():
        if len(monomial) > 1 and any(atom.interval()[0] < 0 for atom in monomial):
            return False
        ends = [end for atom in monomial if (end := atom.bounds()[factor < 0]) is not None]
        if len(ends) < len(monomial):
            return False
        lowest += factor * product(ends)
    return interval(lowest)[0] >= 0


def _without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    rest = list(monomial)
    for atom in factors:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)


def _split(size: Size, monomial: Monomial, factor: int) -> tuple[Size, Size]:
    """Quotient and remainder, term by term."""
    quotient: dict[Monomial, int] = {}
    remainder: dict[Monomial, int] = {}
    for term, multiple in terms_of(size).items():
        rest = _without(term, monomial)
        if not term and not monomial:
            quotient[()], remainder[()] = divmod(multiple, factor)
        elif rest is not None and multiple % factor == 0:
            quotient[rest] = multiple // factor
        else:
            remainder[term] = multiple
    return _polynomial(quotient), _polynomial(remainder)


def _within(size: Size, limit: Size) -> bool:
    return size == 0 or (never_negative(size) and never_negative(limit - 1 - size))


def _floordiv(top: Size, bottom: Size) -> Size:
    if isinstance(bottom, int):
        if bottom == 0:
            return 0  # only positions in an empty tensor divide by zero, and nothing reads them
        if bottom < 0:
            return (-top) // -bottom
    if len(terms_of(bottom)) > 1:
        return interned(Applied, Opcode.FLOORDIV, top, bottom).index
    ((monomial, factor),) = terms_of(bottom).items()
    whole, rest = _split(top, monomial, factor)
    if _within(rest, bottom):
        return whole
    for term, multiple in sorted(ordered_terms(rest), key=lambda term: -abs(term[1])):
        shared, common = tuple(a for a in dict.fromkeys(monomial) if a in term), math.gcd(multiple, factor)
        if term and (shared or common > 1):
            reduced, small = _split(rest, shared, common)
            if _within(small, _polynomial({shared: common})):
                return whole + reduced // _split(bottom, shared, common)[0]
    inner = sole_atom(rest)
    if isinstance(inner, Applied) and inner.op is Opcode.FLOORDIV:
        return whole + inner.operands[0] // (inner.operands[1] * bottom)
    return whole + interned(Applied, Opcode.FLOORDIV, rest, bottom).index


def fixed(size: Size) -> int:
    """A size that the caller knows to be a plain number."""
    assert isinstance(size, int), f"{size} is not fixed"
    return size


@overload
def ceildiv(top: int, bottom: int) -> int: ...
@overload
def ceildiv(top: Size, bottom: Size) -> Size: ...
def ceildiv(top: Size, bottom: Size) -> Size:
    return (top + bottom - 1) // bottom


def smaller(a: Size, b: Size) -> Size:
    return a if never_negative(b - a) else b if never_negative(a - b) else interned(Applied, Opcode.MIN, a, b).index


def larger(a: Size, b: Size) -> Size:
    return b if never_negative(b - a) else a if never_negative(a - b) else interned(Applied, Opcode.MAX, a, b).index


@overload
def clamp(size: int, low: int, high: int) -> int: ...
@overload
def clamp(size: Size, low: Size, high: Size) -> Size: ...
def clamp(size: Size, low: Size, high: Size) -> Size:
    return larger(smaller(size, high), low)


def product(sizes: Iterable[Size]) -> Size:
    return functools.reduce(operator.mul, sizes, 1)


APPLY: dict[Opcode, Callable[[Size, Size], Size]] = {
    Opcode.FLOORDIV: lambda a, b: a // b,
    Opcode.MIN: smaller,
    Opcode.MAX: larger,
}


def map_atoms(size: Size, replace: Callable[[Atom], Size | None]) -> Size:
    """Replaces each atom by `replace(atom)`; None keeps it, and looks inside a division, min or max."""
    if isinstance(size, int):
        return size

    changed: dict[Atom, Size] = {}
    for atom in dict.fromkeys(itertools.chain.from_iterable(size.terms)):
        new = replace(atom)
        if new is None and isinstance(atom, Applied):
            operands = map_atoms(atom.operands[0], replace), map_atoms(atom.operands[1], replace)
            new = None if operands == atom.operands else APPLY[atom.op](*operands)
        if new is not None:
            changed[atom] = new
    if not changed:
        return size
    terms: dict[Monomial, int] = {}
    for monomial, factor in size.terms.items():
        if changed.keys().isdisjoint(monomial):
            new_terms: Mapping[Monomial, int] = {monomial: 1}
        elif len(monomial) == 1:
            new_terms = terms_of(changed[monomial[0]])
        else:
            new_terms = terms_of(product(changed[atom] if atom in changed else atom.index for atom in monomial))
        for term, multiple in new_terms.items():
            terms[term] = terms.get(term, 0) + multiple * factor
    return _polynomial(terms)


def estimate(size: Size) -> int:
    """A likely value, for choices that affect only speed."""

    def typical(atom: Atom) -> int | None:
        if isinstance(atom, Var) and atom.extent is not UNBOUNDED:
            return max(estimate(atom.extent) - 1, 0) // 2
        return None if isinstance(atom, Applied) else getattr(atom, "typical", 64)

    return fixed(map_atoms(size, typical))


def named(size: Size) -> Size:
    """An equal size that is a single term, which keeps products of sizes divisible."""
    if isinstance(size, int) or size.variables:
        return size
    if len(size.terms) == 1 and all(isinstance(a, Symbol) and not a.signed for a in next(iter(size.terms))):
        return size
    return interned(_standing_for, size).index


def _standing_for(size: Size) -> Symbol:
    return Symbol(size, max(estimate(size), 1))


def stride_of(size: Size, variable: Var) -> Size | None:
    """How much `size` grows with each step of `variable`, or None if that is not the same everywhere."""
    terms: dict[Monomial, int] = {}
    for monomial, factor in terms_of(size).items():
        if any(variable in atom.variables for atom in monomial):
            rest = _without(monomial, (variable,))
            if rest is None or any(variable in atom.variables for atom in rest):
                return None
            terms[rest] = factor
    return _polynomial(terms)


def flatten(position: Sequence[Size], shape: Sequence[Size]) -> Size:
    """The row-major offset of a position."""
    offset: Size = 0
    for index, size in zip(position, shape, strict=True):
        offset = offset * size + index
    return offset


def unflatten(offset: Size, shape: Sequence[Size]) -> list[Size]:
    """The position at a row-major offset."""
    position: list[Size] = []
    outer: Size = 0
    for axis, size in enumerate(shape):
        if size == 1:
            position.append(0)
            continue
        leading = offset // product(shape[axis + 1 :])
        position.append(leading - outer * size)
        outer = leading
    return position
