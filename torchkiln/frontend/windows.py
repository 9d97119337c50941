"""Recognises the sizes of a picture that is padded to windows or patches, on which SymPy can spend many minutes."""

from __future__ import annotations

import functools
from collections.abc import Iterable

import sympy

from torchkiln.frontend.torch_internals import CEILINGS, REMAINDERS

_MOST_OPS_IN_A_SIZE = 40


def _spans_two_sizes(size: sympy.Expr, kinds: Iterable[type]) -> bool:
    return len({frozenset(each.free_symbols) for each in size.atoms(*kinds)}) > 1


@functools.lru_cache(1024)
def is_counted_in(size: sympy.Expr) -> bool:
    """Whether the size depends on how two different sizes are rounded."""
    return _spans_two_sizes(size, (*REMAINDERS, *CEILINGS))


def is_tangled(size: sympy.Expr) -> bool:
    """Whether an export with it would take too long. A few remainders are bearable, but ceilings never cancel."""
    return _spans_two_sizes(size, CEILINGS) or sympy.count_ops(size) > _MOST_OPS_IN_A_SIZE
