"""Walking and rebuilding expressions."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping

from torchkiln.lowering.ir.index import Atom, Size, Symbol, Var, atoms_of, map_atoms, variables_of
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.scalar import Data, Scalar, apply, guard, node, reduction, scalar, where

_STRUCTURAL = frozenset(
    [Opcode.LOAD, Opcode.FOLD, Opcode.RESULT, Opcode.ACROSS, Opcode.INTRINSIC, Opcode.MATH, Opcode.LOCAL, Opcode.CONST]
)


def rebuilt(old: Scalar, args: tuple[Scalar, ...], sizes: tuple[Size, ...]) -> Scalar:
    """`old` with other operands, simplified again."""
    if args == old.args and sizes == old.sizes:
        return old
    match old.op:
        case Opcode.INDEX:
            return scalar(sizes[0], old.dtype)
        case Opcode.CAST:
            return args[0].to(old.dtype)
        case Opcode.BITCAST:
            return args[0].bitcast(old.dtype)
        case Opcode.SELECT:
            return where(*args)
        case Opcode.GUARD:
            return guard(*args)
        case Opcode.REDUCE:
            return reduction(old.combiner, old.loops, sizes, args[0])
        case op if op in _STRUCTURAL:
            return node(op, old.dtype, args, sizes, old.detail, old.binds)
    return apply(old.op, *args)


class Rewriter:
    """Rebuilds expressions bottom up: variables become `mapping`'s sizes, and each node then goes through `visit`."""

    def __init__(self, mapping: Mapping[Var, Size], visit: Callable[[Scalar], Scalar] | None = None) -> None:
        self.mapping, self.visit = mapping, visit
        self.done: dict[Scalar, Scalar] = {}

    def _atom(self, atom: Atom) -> Size | None:
        if isinstance(atom, Data):
            value = self(atom.value)
            return None if value is atom.value else value.as_index()
        return self.mapping.get(atom) if isinstance(atom, Var) else None

    def size(self, size: Size) -> Size:
        if self.visit is None and variables_of(size).isdisjoint(self.mapping):
            return size
        return map_atoms(size, self._atom)

    def __call__(self, value: Scalar) -> Scalar:
        if self.visit is None and value.variables.isdisjoint(self.mapping):
            return value
        new = self.done.get(value)
        if new is None:
            new = rebuilt(value, tuple([self(arg) for arg in value.args]), tuple([self.size(s) for s in value.sizes]))
            new = self.done[value] = self.visit(new) if self.visit else new
        return new


def substitute(value: Scalar, mapping: Mapping[Var, Size]) -> Scalar:
    return Rewriter(mapping)(value)


def replace_all(value: Scalar, replacements: Mapping[Scalar, Scalar]) -> Scalar:
    """`value` with each key of `replacements` in it exchanged for its value."""
    rewrite = Rewriter({}, lambda same: same)
    rewrite.done.update(replacements)
    return rewrite(value)


def children(value: Scalar) -> list[Scalar]:
    return value.below


def certain_children(value: Scalar) -> list[Scalar]:
    """The children that are computed whatever the guards decide."""
    return [value.args[0]] if value.op is Opcode.GUARD else children(value)


def walk(roots: Iterable[Scalar], below: Callable[[Scalar], list[Scalar]] = children) -> Iterator[Scalar]:
    """Each node under `roots` once, in an order that depends only on their structure."""
    seen: set[Scalar] = set()
    pending = list(roots)[::-1]
    while pending:
        value = pending.pop()
        if value not in seen:
            seen.add(value)
            yield value
            pending += below(value)[::-1]


def loads_in(roots: Iterable[Scalar]) -> list[Scalar]:
    return [value for value in walk(roots) if value.op is Opcode.LOAD]


def has_loop(value: Scalar) -> bool:
    return any(inner.binds for inner in walk([value]))


def has_floats(value: Scalar) -> bool:
    return any(inner.dtype.is_float for inner in walk([value]))


def sizes_in(roots: Iterable[Scalar]) -> list[Size]:
    return list(dict.fromkeys(size for value in walk(roots) for size in value.sizes if not isinstance(size, int)))


def symbols_in(roots: Iterable[Scalar]) -> list[Symbol]:
    atoms = (atom for size in sizes_in(roots) for atom in atoms_of(size))
    return list(dict.fromkeys(atom for atom in atoms if isinstance(atom, Symbol)))
