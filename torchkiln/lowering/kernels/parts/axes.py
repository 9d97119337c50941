"""Changing a loop nest's axes so that addresses become linear and inner loops long."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from torchkiln.lowering.ir.index import (
    Applied,
    Size,
    Var,
    atoms_of,
    ceildiv,
    clamp,
    fixed,
    named,
    stride_of,
    variables_of,
)
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.rewrite import Rewriter, sizes_in, walk
from torchkiln.lowering.ir.scalar import Scalar


class Nest:
    """Axes, outermost first, and expressions of them. `followers` change along, but have no say in how."""

    def __init__(self, axes: Sequence[Var], values: Sequence[Scalar], followers: Sequence[Scalar] = ()) -> None:
        self.axes = [axis for axis in axes if axis.extent != 1]
        self.values, self.followers = list(values), list(followers)

    def substitute(self, mapping: dict[Var, Size]) -> None:
        rewrite = Rewriter(mapping)
        self.values, self.followers = [*map(rewrite, self.values)], [*map(rewrite, self.followers)]

    def _find_split(self) -> tuple[Var, Size] | None:
        for atom in (atom for size in sizes_in(self.values) for atom in atoms_of(size)):
            if not (isinstance(atom, Applied) and atom.op is Opcode.FLOORDIV and isinstance(atom.operands[1], int)):
                continue
            top, divisor = atom.operands
            for axis in self.axes:
                step = stride_of(top, axis)
                if isinstance(step, int) and step > 0 and divisor % step == 0 and (period := divisor // step) > 1:
                    whole = isinstance(remainder := axis.extent % period, int) and remainder == 0
                    if whole and axis.extent != period:
                        return axis, period
        return None

    def split(self) -> Nest:
        """Splits each axis that is divided by a factor of its extent."""
        while found := self._find_split():
            axis, period = found
            outer, inner = Var(named(axis.extent // period)), Var(period)
            place = self.axes.index(axis)
            self.axes[place : place + 1] = outer, inner
            self.substitute({axis: outer.index * period + inner.index})
        return self

    def unroll(self) -> None:
        """Repeats the values for each step of the innermost axis, which goes away."""
        axis = self.axes.pop()
        self.values = [
            value for step in range(fixed(axis.extent)) for value in map(Rewriter({axis: step}), self.values)
        ]

    def _joins(self, outer: Var, inner: Var) -> bool:
        for size in sizes_in(self.values):
            if outer in variables_of(size) or inner in variables_of(size):
                wide, narrow = stride_of(size, outer), stride_of(size, inner)
                if wide is None or narrow is None or wide != narrow * inner.extent:
                    return False
        return True

    def merge(self) -> Nest:
        """Joins neighbouring axes that every expression steps through as one."""
        while pair := next((pair for pair in itertools.pairwise(self.axes) if self._joins(*pair)), None):
            outer, inner = pair
            joined = Var(outer.extent * inner.extent)
            place = self.axes.index(outer)
            self.axes[place : place + 2] = [joined]
            self.substitute({outer: joined.index // inner.extent, inner: joined.index % inner.extent})
        return self


def segments(axis: Var, values: Sequence[Scalar]) -> list[tuple[Size, Size]]:
    """Ranges of `axis`, as start and length, on which no comparison of `axis` with a constant changes."""
    cuts = {0, (length := fixed(axis.extent))}
    for value in walk(values):
        if value.op is Opcode.LE and value.args[1].op is Opcode.INDEX and value.variables == {axis}:
            slack = value.args[1].sizes[0]
            step = stride_of(slack, axis)
            if isinstance(step, int) and isinstance(offset := slack - step * axis.index, int):
                cuts.add(clamp(ceildiv(-offset, step) if step > 0 else offset // -step + 1, 0, length))
    return [(start, end - start) for start, end in itertools.pairwise(sorted(cuts))]
