"""The conditions that a call's sizes must keep, each said once, and a warning where they narrow what was asked for."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import sympy

from torchkiln.common.signature import Method
from torchkiln.common.size_expressions import evaluate
from torchkiln.common.size_wording import in_users_terms
from torchkiln.frontend import torch_internals
from torchkiln.frontend.passes.tautologies import Tautologies
from torchkiln.frontend.tracing.locations import warn
from torchkiln.frontend.tracing.symbols import Symbols

Range = tuple[int, int | None]

# A guard on one size, made of divisions by constants, repeats itself. Past this many sizes it shows nothing new.
_TRIED = 1 << 14
_LINEAR = {"Add", "Mul", "FloorDiv", "CleanDiv", "Mod", "PythonMod", "Symbol"}


def simplified(guards: list[Any], ranges: dict[Any, Range], symbols: Symbols) -> tuple[list[Any], dict[Any, Range]]:
    """Without those that follow from the ranges or from others. One that only sets a least size becomes that range."""
    guards, ranges = [*map(_as_a_bound, guards)], dict(ranges)
    kept: list[Any] = []
    for symbol, (lower, upper) in ranges.items():
        sizes = np.arange(
            max(lower, 0), min(max(lower, 0) + _TRIED, math.inf if upper is None else upper + 1), dtype=np.int64
        )
        own = [guard for guard in guards if guard.free_symbols == {symbol} and _repeats_soon(guard)]
        holds = {guard: evaluate(symbols.text(guard), {symbols.text(symbol): sizes}) for guard in own}
        guards = [guard for guard in guards if guard not in holds]
        first = max((int(each.argmax()) for each in holds.values() if each[each.argmax() :].all()), default=0)
        ranges[symbol] = int(sizes[first]) if first else lower, upper
        for guard in sorted(own, key=sympy.count_ops, reverse=True):
            others = np.logical_and.reduce([sizes >= ranges[symbol][0], *(holds[g] for g in holds if g is not guard)])
            if holds[guard][others].all():
                del holds[guard]
        kept += holds
    guards = [guard for guard in guards if torch_internals.least_within(guard, ranges) is not sympy.true]
    tautologies = Tautologies(ranges)
    guards = [guard for guard in guards if guard not in tautologies]
    for guard in list(guards):
        if any(torch_internals.implies(symbols.shape_env, other, guard) for other in guards if other is not guard):
            guards.remove(guard)
    return kept + guards, ranges


def _as_a_bound(guard: Any) -> Any:
    """A slice of a table of positions leaves `n == min(512, n)`."""
    for size, other in (guard.args, guard.args[::-1]) if isinstance(guard, sympy.Eq) else ():
        if type(other).__name__ == "Min" and size in other.args and len(other.args) == 2:
            return sympy.Le(size, next(each for each in other.args if each != size), evaluate=False)
    return guard


def _repeats_soon(guard: Any) -> bool:
    if not guard.is_Relational:
        return False
    period, reach = 1, 1
    for part in (each for side in guard.args for each in sympy.preorder_traversal(side)):
        kind, varying = type(part).__name__, [each for each in part.args if not each.is_Integer]
        if part.is_Integer:
            reach = max(reach, abs(int(part)))
        elif kind not in _LINEAR or (kind != "Add" and len(varying) > 1):
            return False
        elif kind not in ("Add", "Mul", "Symbol"):
            if not part.args[1].is_Integer:
                return False
            period *= abs(int(part.args[1]))
    return 4 * period * reach < _TRIED


def warn_if_narrowed(method: Method, least: dict[str, int]) -> None:
    """`least` has the sizes whose least value the model's code has raised."""
    conditions = [*(f"{symbol} >= {size}" for symbol, size in least.items()), *method.guards]
    if conditions:
        wording = ", and ".join(in_users_terms(condition, method) for condition in conditions)
        warn(f"the export holds only if {wording}, because the model's code takes another path at other sizes")
