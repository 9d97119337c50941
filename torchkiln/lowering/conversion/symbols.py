"""Turning the frontend's size expressions into Indexes and Scalars."""

from __future__ import annotations

import ast
import functools
import operator
from collections.abc import Callable
from typing import Any

from torchkiln.common import size_expressions
from torchkiln.lowering.ir import dtypes
from torchkiln.lowering.ir.index import Atom, Index, Size, larger, map_atoms, product, smaller
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.rewrite import has_floats
from torchkiln.lowering.ir.scalar import Data, Scalar, apply, maximum, minimum, scalar, where
from torchkiln.lowering.ir.tensor import size_from
from torchkiln.lowering.registry import Refused


def _is_float(value: Any) -> bool:
    return isinstance(value, float) or (isinstance(value, Scalar) and value.dtype.is_float)


def _simplest(value: Any) -> Any:
    if not isinstance(value, Scalar):
        return value
    if value.dtype.is_integer:
        return value.as_index()
    return value if value.op is not Opcode.CONST else value.number if value.dtype.is_float else bool(value.number)


def _float(value: Any) -> Scalar:
    return scalar(value, dtypes.float64)


def _integer(value: Any) -> Any:
    return _simplest(scalar(value, dtypes.int64))


def _mixed(on_sizes: Callable[..., Any], on_floats: Callable[..., Any] | None = None) -> Callable[..., Any]:
    def combine(*operands: Any) -> Any:
        if any(map(_is_float, operands)):
            return _simplest((on_floats or on_sizes)(*map(_float, operands)))
        return _simplest(on_sizes(*map(_integer, operands)))

    return combine


def _power(base: Any, exponent: Any) -> Any:
    if not isinstance(exponent, (int, float)) or (exponent != 0.5 and exponent != -0.5 and exponent % 1):
        raise Refused("this power of a dynamic size is not supported")
    if exponent < 0:
        return 1.0 / _float(_power(base, -exponent))
    return apply(Opcode.SQRT, _float(base)) if exponent == 0.5 else product([base] * int(exponent))


def _rounding(op: Opcode) -> Callable[[Any], Any]:
    return lambda value: _integer(apply(op, _float(value))) if _is_float(value) else value


def _of_all(combine: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *values: functools.reduce(combine, values)


_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: _mixed(operator.add),
    ast.Sub: _mixed(operator.sub),
    ast.Mult: _mixed(operator.mul),
    ast.Div: lambda a, b: _float(a) / _float(b),
    ast.FloorDiv: _mixed(operator.floordiv, lambda a, b: apply(Opcode.FLOOR, a / b)),
    ast.Mod: _mixed(operator.mod, lambda a, b: a - b * apply(Opcode.FLOOR, a / b)),
    ast.Pow: _power,
    ast.Eq: _mixed(lambda a, b: scalar(a).eq(b)),
    ast.NotEq: _mixed(lambda a, b: scalar(a).ne(b)),
    ast.Lt: _mixed(operator.lt),
    ast.LtE: _mixed(operator.le),
    ast.Gt: _mixed(operator.gt),
    ast.GtE: _mixed(operator.ge),
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "min": _of_all(_mixed(smaller, minimum)),
    "max": _of_all(_mixed(larger, maximum)),
    "abs": _mixed(lambda a: larger(a, -a), abs),
    "int": _integer,
    "float": _float,
    "floor": _rounding(Opcode.FLOOR),
    "ceil": _rounding(Opcode.CEIL),
    "round": _rounding(Opcode.ROUND),
    "sqrt": lambda value: apply(Opcode.SQRT, _float(value)),
    "negate": lambda value: ~scalar(value, dtypes.bool_),
    "where": lambda condition, yes, no: _mixed(functools.partial(where, condition))(yes, no),
}


def evaluate(text: str, symbols: dict[Any, Any]) -> Any:
    """An int or Index for an integer; otherwise a Python value or a Scalar."""
    unknown = size_expressions.symbols_in(text) - symbols.keys()
    if unknown:
        raise Refused(f"the size {text} depends on {', '.join(sorted(unknown))}, which no earlier value defines")

    def in_a_kernel(atom: Atom) -> Size | None:
        """IREE's host code cannot convert an f64 to an integer."""
        if not (isinstance(atom, Data) and has_floats(atom.value)):
            return None
        if atom not in symbols:
            symbols[atom] = size_from(atom.value, signed=True)
        return symbols[atom]

    value = _simplest(size_expressions.evaluate(text, symbols, _FUNCTIONS, _OPERATORS))
    return map_atoms(value, in_a_kernel) if isinstance(value, Index) else value


def is_size(value: Any) -> bool:
    return isinstance(value, (int, Index)) and not isinstance(value, bool)
