"""A guard may be dropped only if no size breaks it."""

import itertools
import random

import sympy
from torch.utils._sympy.functions import FloorDiv, Max, Min, PythonMod

from torchkiln.frontend.passes.tautologies import Tautologies

A, B = sympy.symbols("a b", integer=True)


def test_guards_on_products_hold_only_where_the_ranges_allow():
    guards = [sympy.Ne(A * B, A), sympy.Ne(PythonMod(A, A * B), 0), sympy.Gt(Max(1, A) * B, Max(1, A))]
    assert all(guard in Tautologies({A: (1, None), B: (2, None)}) for guard in guards)
    assert not any(guard in Tautologies({A: (1, None), B: (1, None)}) for guard in guards)


def test_no_random_guard_that_can_fail_is_dropped():
    pick, tautologies, dropped = random.Random(0), Tautologies({A: (0, None), B: (2, None)}), 0
    forms = [sympy.Add, sympy.Mul, Max, Min, lambda x, y: x - y, lambda x, _: FloorDiv(x, 2)]
    forms.append(lambda x, y: PythonMod(x, Max(y, 1)))

    def size(depth):
        return pick.choice(forms)(size(depth - 1), size(depth - 1)) if depth else pick.choice([A, B, sympy.Integer(3)])

    for _ in range(300):
        guard = pick.choice([sympy.Eq, sympy.Ne, sympy.Lt, sympy.Le, sympy.Gt, sympy.Ge])(size(2), size(1))
        if guard in tautologies:
            dropped += 1
            for a, b in itertools.product(map(sympy.Integer, (0, 1, 2, 3, 4, 9)), map(sympy.Integer, (2, 3, 4, 9))):
                assert guard.xreplace({A: a, B: b}), (guard, a, b)
    assert dropped > 10
