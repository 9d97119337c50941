"""Sizes and guards written as Python expressions over symbols, such as "(s0 + 1) // 2".

They allow numbers, names, arithmetic, single comparisons, `&`, `|` and the calls in FUNCTIONS.
"""

from __future__ import annotations

import ast
import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

FUNCTIONS: dict[str, Callable[..., Any]] = {
    "min": min,
    "max": max,
    "abs": abs,
    "int": int,
    "float": float,
    "floor": math.floor,
    "ceil": math.ceil,
    "round": round,
    "sqrt": math.sqrt,
    "negate": operator.not_,
    "where": lambda condition, yes, no: yes if condition else no,
}

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.USub: operator.neg,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


@functools.lru_cache(maxsize=4096)
def _parse(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


@functools.lru_cache(maxsize=4096)
def symbols_in(size: int | str) -> frozenset[str]:
    nodes = () if isinstance(size, int) else ast.walk(_parse(size))
    return frozenset(node.id for node in nodes if isinstance(node, ast.Name)).difference(FUNCTIONS)


def evaluate(
    size: int | str,
    symbols: Mapping[str, Any],
    functions: Mapping[str, Callable[..., Any]] = FUNCTIONS,
    operators: Mapping[type, Callable[..., Any]] = _OPERATORS,
) -> Any:
    """The value of `size`. Other `functions` and `operators` let it run on symbolic values."""

    def apply(op: ast.AST, *operands: ast.expr) -> Any:
        return (operators.get(type(op)) or _OPERATORS[type(op)])(*map(visit, operands))

    def visit(node: ast.expr) -> Any:
        match node:
            case ast.Constant(value=int() | float() as number):
                return number
            case ast.Name(id=name):
                return symbols[name]
            case ast.UnaryOp(op=op, operand=operand) if type(op) in _OPERATORS:
                return apply(op, operand)
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
                return apply(op, left, right)
            case ast.Compare(left=left, ops=[comparison], comparators=[right]) if type(comparison) in _OPERATORS:
                return apply(comparison, left, right)
            case ast.Call(func=ast.Name(id=name), args=arguments, keywords=[]) if name in functions:
                return functions[name](*map(visit, arguments))
        raise ValueError(f"{size!r} is not a size expression")

    return size if isinstance(size, int) else visit(_parse(size))


@functools.lru_cache(maxsize=4096)
def linear_form(size: int | str) -> tuple[str, int, int] | None:
    """The symbol, factor and offset of a size `factor * symbol + offset`."""
    names = symbols_in(size)
    if len(names) != 1:
        return None
    offset, one, two = (evaluate(size, dict.fromkeys(names, value)) for value in range(3))
    return (min(names), one - offset, offset) if two - one == one - offset > 0 else None
