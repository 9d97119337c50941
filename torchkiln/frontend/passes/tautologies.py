"""Guards that hold at every size though PyTorch cannot tell, such as `a * b != a` where both are at least 2.

Each part that is not a polynomial is written as its least value plus an unknown that is not negative. A polynomial of
such unknowns is then not negative if none of its coefficients is.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import sympy

from torchkiln.frontend import torch_internals


class _Unbounded(Exception):
    pass


def _is_not_negative(polynomial: Any) -> bool:
    return all(factor >= 0 for factor in sympy.expand(polynomial).as_coefficients_dict().values())


class Tautologies:
    def __init__(self, ranges: Mapping[Any, tuple[int, int | None]]) -> None:
        self._ranges = ranges
        self._polynomials: dict[Any, Any] = {}

    def __contains__(self, guard: Any) -> bool:
        if isinstance(guard, sympy.And | sympy.Or):
            return (all if isinstance(guard, sympy.And) else any)(each in self for each in guard.args)
        if not guard.is_Relational:
            return False
        try:
            excess = self._polynomial(guard.lhs) - self._polynomial(guard.rhs)
        except _Unbounded:
            return False
        at_least, at_most = _is_not_negative(excess), _is_not_negative(-excess)
        above, below = _is_not_negative(excess - 1), _is_not_negative(-excess - 1)
        verdicts = {">=": at_least, "<=": at_most, "==": at_least and at_most, ">": above, "<": below}
        return verdicts.get(guard.rel_op, above or below)

    def _polynomial(self, size: Any) -> Any:
        if size not in self._polynomials:
            self._polynomials[size] = self._rewritten(size)
        return self._polynomials[size]

    def _rewritten(self, size: Any) -> Any:
        kind = type(size).__name__
        if not size.is_integer:
            raise _Unbounded
        if size.is_Integer:
            return size
        if kind in ("Add", "Mul") or (kind == "Pow" and size.exp.is_Integer and size.exp > 0):
            return size.func(*map(self._polynomial, size.args))
        if kind in ("Max", "Min"):
            beats = sympy.Ge if kind == "Max" else sympy.Le
            for one in size.args:
                if all(beats(one, other, evaluate=False) in self for other in size.args):
                    return self._polynomial(one)
        if kind in ("Mod", "PythonMod"):
            if sympy.Ge(size.args[0], 0, evaluate=False) in self and sympy.Lt(*size.args, evaluate=False) in self:
                return self._polynomial(size.args[0])
        least = torch_internals.least_within(size, self._ranges)
        if not least.is_Integer:
            raise _Unbounded
        return least + sympy.Dummy()
