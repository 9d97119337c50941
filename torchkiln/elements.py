"""Teaches the compiler a custom op that works element by element. See docs/adding-an-op.md.

A rule's arguments stand for single elements. They take `+ - * /`, `abs`, `< <= > >=`, `.eq` and `.ne`; integers and
conditions also take `& | ^ ~`. Of the functions here, all but `where`, `minimum` and `maximum` need floats.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torchkiln.api.fingerprint import users_ops
from torchkiln.errors import ArgumentError
from torchkiln.lowering.elementwise import Rule, pointwise
from torchkiln.lowering.functions.error_function import erf
from torchkiln.lowering.functions.exponential import exp, log, sigmoid, tanh
from torchkiln.lowering.functions.floats import floor, sqrt
from torchkiln.lowering.functions.trigonometry import cos, sin
from torchkiln.lowering.ir.scalar import maximum, minimum, where

__all__ = [
    "cos",
    "erf",
    "exp",
    "floor",
    "log",
    "maximum",
    "minimum",
    "register_pattern",
    "sigmoid",
    "sin",
    "sqrt",
    "tanh",
    "where",
]


def register_pattern(op: Any) -> Callable[[Rule], Rule]:
    """Registers `rule(*elements)` for an op: an overload, all overloads of a packet, or a `torch.library.custom_op`.

    The op's tensors and numbers are broadcast, and converted to its result's dtype (float32 for a narrower float).
    None and strings arrive as they are.
    """
    op = getattr(op, "_opoverload", op)
    if not hasattr(op, "_schema") and not hasattr(op, "_qualified_op_name"):
        raise ArgumentError(f"expected an operator such as torch.ops.mylib.softsign, got {op!r}")
    users_ops.add(".".join(str(op).split(".")[:2]))
    return pointwise(str(op))
