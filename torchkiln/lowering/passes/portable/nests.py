"""Choosing the loops of a linalg op: split so that its loads are linear, and ordered as its largest operand lies."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

from torchkiln.lowering.ir.index import (
    Applied,
    Atom,
    Size,
    Var,
    atoms_of,
    estimate,
    flatten,
    map_atoms,
    product,
    stride_of,
    variables_of,
)
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.rewrite import Rewriter, loads_in, walk
from torchkiln.lowering.ir.scalar import Scalar
from torchkiln.lowering.ir.tensor import tensor_of
from torchkiln.lowering.passes.portable.operands import computed_everywhere, exact_quotient


def _address(load: Scalar) -> Size:
    return flatten(load.sizes, tensor_of(load).shape)


def _main_load(value: Scalar) -> Scalar | None:
    """The first of the loads that read the most elements. A weight has no say against an activation."""

    def weight(load: Scalar) -> tuple[int, bool]:
        count = estimate(product(axis.extent for axis in load.variables if isinstance(axis, Var)))
        return min(count, estimate(tensor_of(load).numel)), not tensor_of(load).is_frozen

    return max(loads_in([value]), key=weight, default=None)


def memory_order(axes: Sequence[Var], value: Scalar) -> list[Var]:
    """`axes` as they lie in the largest tensor that `value` reads. Those that do not move through it stay in place."""
    load = _main_load(value)
    if load is None:
        return list(axes)
    address = _address(load)

    def distance(axis: Var) -> int:
        def at(turn: int) -> int:
            def place(atom: Atom) -> int | None:
                return turn * (atom is axis) if isinstance(atom, Var) else None

            return estimate(map_atoms(address, place))

        return abs(at(1) - at(0))

    distances = {axis: gap for axis in axes if axis in variables_of(address) and (gap := distance(axis))}
    moving = iter(sorted(distances, key=lambda axis: -distances[axis]))
    return [next(moving) if axis in distances else axis for axis in axes]


class Nest:
    """Groups of loops, and an expression of them. A loop that is split or joined stays in its group."""

    def __init__(self, groups: Sequence[Sequence[Var]], value: Scalar) -> None:
        self.groups, self.value = [list(group) for group in groups], value
        # Each loop's turn, as an expression of the loops that the nest began with.
        self.turns: dict[Var, Size] = {axis: 0 if axis.extent == 1 else axis.index for axis in self.loops}
        while found := self._divided_loop():
            self._split(*found)

    @property
    def loops(self) -> list[Var]:
        return [axis for group in self.groups for axis in group]

    def _divided_loop(self) -> tuple[Var, Size] | None:
        loads = (part for part in computed_everywhere(self.value) if part.op is Opcode.LOAD)
        for atom in (atom for load in loads for atom in atoms_of(_address(load))):
            if not (isinstance(atom, Applied) and atom.op is Opcode.FLOORDIV):
                continue
            top, divisor = atom.operands
            for axis in (axis for axis in self.loops if axis in variables_of(top)):
                step = stride_of(top, axis)
                period = None if step is None or estimate(step) <= 0 else exact_quotient(divisor, step)
                if period is not None and period != 1 and exact_quotient(axis.extent, period) not in (None, 1):
                    return axis, period
        return None

    def _exchange(self, old: Sequence[Var], new: Sequence[Var], values: Mapping[Var, Size]) -> None:
        group = next(group for group in self.groups if old[0] in group)
        group[group.index(old[0]) : group.index(old[-1]) + 1] = new
        self.value = Rewriter(values)(self.value)

    def _split(self, axis: Var, period: Size) -> None:
        outer, inner = Var(axis.extent // period), Var(period)
        self.turns.update({outer: self.turns[axis] // period, inner: self.turns[axis] % period})
        self._exchange([axis], [outer, inner], {axis: outer.index * period + inner.index})

    def _can_join(self, outer: Var, inner: Var) -> bool:
        """Only where the main operand has them as one axis, which saves a reshape."""
        main, everywhere = _main_load(self.value), computed_everywhere(self.value)
        if main is None or not any({outer, inner} <= variables_of(index) for index in main.sizes):
            return False
        for part in walk([self.value]):
            if all(variables_of(size).isdisjoint((outer, inner)) for size in part.sizes):
                continue
            if part.op is not Opcode.LOAD or part not in everywhere:
                return False
            wide, narrow = (stride_of(_address(part), axis) for axis in (outer, inner))
            if wide is None or narrow is None or wide != narrow * inner.extent:
                return False
        return True

    def follow_memory(self) -> None:
        """Orders the first group's loops as the largest operand lies, and joins those that it holds as one axis."""
        loops = self.groups[0] = memory_order(self.groups[0], self.value)

        def pairs() -> list[tuple[Var, Var]]:
            return list(itertools.pairwise(axis for axis in loops if axis.extent != 1))

        while pair := next((pair for pair in pairs() if self._can_join(*pair)), None):
            outer, inner = pair
            joined = Var(outer.extent * inner.extent)
            self.turns[joined] = self.turns[outer] * inner.extent + self.turns[inner]
            self._exchange(pair, [joined], {outer: joined.index // inner.extent, inner: joined.index % inner.extent})
        main = _main_load(self.value)
        if main is not None and 1 not in tensor_of(main).shape:
            self.groups[0] = [axis for axis in loops if axis.extent != 1]

    def position(self, groups: Sequence[Sequence[Var]]) -> list[Size]:
        """Where an element lies in a tensor with an axis for each of `groups`, by the nest's first loops."""
        return [flatten([self.turns[axis] for axis in group], [axis.extent for axis in group]) for group in groups]
