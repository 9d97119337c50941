"""Turns PyTorch's symbolic sizes into size expressions, and collects the conditions under which a trace holds."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import sympy
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._sympy.symbol import SymT, symbol_is_type

from torchkiln.frontend.graph import SYMBOLIC, Value, leaves
from torchkiln.signature import Size

# By the name of the SymPy class.
_INFIX = {
    "Add": "+",
    "Mul": "*",
    "FloorDiv": "//",
    "CleanDiv": "//",
    "Mod": "%",
    "PythonMod": "%",
    "FloatTrueDiv": "/",
    "IntTrueDiv": "/",
    "FloatPow": "**",
    "PowByNatural": "**",
    "Pow": "**",
    "Equality": "==",
    "Unequality": "!=",
    "StrictLessThan": "<",
    "LessThan": "<=",
    "StrictGreaterThan": ">",
    "GreaterThan": ">=",
    "And": "&",
    "Or": "|",
    "BitwiseFn_bitwise_and": "&",
    "BitwiseFn_bitwise_or": "|",
}
_CALLS = {
    "Abs": "abs({})",
    "Not": "negate({})",
    "ToFloat": "float({})",
    "TruncToInt": "int({})",
    "TruncToFloat": "float(int({}))",
    "FloorToInt": "floor({})",
    "floor": "floor({})",
    "CeilToInt": "ceil({})",
    "ceiling": "ceil({})",
    "RoundToInt": "round({})",
    "OpaqueUnaryFn_sqrt": "sqrt({})",
    "Identity": "{}",
    "Where": "where({}, {}, {})",
    "ModularIndexing": "(({} // {}) % {})",
    "Min": "min({}, {})",
    "Max": "max({}, {})",
}


def to_text(expression: Any) -> str:
    kind = type(expression).__name__
    if expression is sympy.true or expression is sympy.false:
        return str(bool(expression))
    if expression.is_Symbol:
        return str(expression)
    if expression.is_Integer:
        return str(expression) if expression >= 0 else f"({expression})"
    if expression.is_Number:
        return f"({float(expression)!r})".replace("inf", "1e999")
    if kind == "Piecewise":
        (value, condition), *rest = expression.args
        return f"where({to_text(condition)}, {to_text(value)}, {to_text(sympy.Piecewise(*rest))})"
    if kind in ("Add", "Mul") and expression.is_integer is not False and not expression.has(sympy.Float):
        numerator, denominator = expression.as_numer_denom()
        if denominator.is_Integer and denominator != 1:
            return f"({to_text(numerator)} {'//' if expression.is_integer else '/'} {denominator})"
    if kind == "Pow" and expression.exp.is_Integer and 1 < expression.exp < 9:
        return f"({' * '.join([to_text(expression.base)] * int(expression.exp))})"
    operands = [to_text(operand) for operand in expression.args]
    if kind in _INFIX:
        return f"({f' {_INFIX[kind]} '.join(operands)})"
    if kind not in _CALLS:
        raise NotImplementedError(f"the size expression {expression} uses {kind}")
    while kind in ("Min", "Max") and len(operands) > 2:
        operands[-2:] = [_CALLS[kind].format(*operands[-2:])]
    return _CALLS[kind].format(*operands)


def depends_on_data(symbol: Any) -> bool:
    return symbol_is_type(symbol, (SymT.UNBACKED_INT, SymT.UNBACKED_FLOAT))


class Symbols:
    """The symbols of one method."""

    def __init__(self, shape_env: ShapeEnv | None) -> None:
        self.shape_env = shape_env or ShapeEnv()
        self._definitions: dict[Any, Any] = {}
        self._exported_guards = len(self.shape_env.guards)

    def define(self, symbol: Any, expression: Any) -> None:
        """States that a size which depends on data is now computed as `expression`."""
        self._definitions[symbol] = expression

    def expression(self, size: Any) -> Any:
        expression = size.node.expr if isinstance(size, SYMBOLIC) else sympy.sympify(size)
        while expression.free_symbols & self._definitions.keys():
            expression = expression.xreplace(self._definitions)
        return expression

    def size(self, size: Any) -> Size:
        if isinstance(size, int):
            return size
        expression = self.expression(size)
        return int(expression) if expression.is_Integer else to_text(expression)

    def shape(self, value: Value) -> tuple[Size, ...]:
        return tuple(map(self.size, value.shape))

    def mentioned_in(self, nest: Any) -> set[Any]:
        """The symbols in the scalars and in the values' shapes of `nest`."""
        sizes = (size for leaf in leaves(nest) for size in (leaf.shape if isinstance(leaf, Value) else (leaf,)))
        return {symbol for size in sizes if isinstance(size, SYMBOLIC) for symbol in self.expression(size).free_symbols}

    def ranges(self, symbols: Iterable[Any], exported: dict[Any, Any]) -> dict[str, tuple[int, int | None]]:
        ranges = {}
        for symbol in sorted(symbols, key=str):
            traced = self.shape_env.var_to_range[symbol]
            stated = exported.get(symbol, traced)
            # Tracing assumes that a size is at least 2, and PyTorch then lets the result serve for 0 and 1.
            lower = traced.lower if traced.lower > 2 else stated.lower if stated.lower < 2 else 0
            upper = min(traced.upper, stated.upper)
            ranges[str(symbol)] = (int(lower), int(upper) if upper.is_Integer else None)
        return ranges

    def guards(self) -> list[Any]:
        """What tracing assumed about sizes, beyond their ranges."""
        guards = []
        for index, guard in enumerate(self.shape_env.guards):
            condition = self.shape_env.replace(guard.expr)
            # Ops ask whether a size is 1 to choose strides, which do not matter to us. The model's own code may care.
            is_about_strides = (
                index >= self._exported_guards and isinstance(condition, sympy.Ne) and 1 in condition.args
            )
            if condition.free_symbols and not is_about_strides:
                guards.append(condition)
        return list(dict.fromkeys(guards))
