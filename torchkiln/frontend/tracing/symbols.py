"""Turns PyTorch's symbolic sizes into size expressions, and collects the conditions under which a trace holds."""

from __future__ import annotations

import functools
import keyword
import re
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv, optimization_hint

from torchkiln.common.signature import Size
from torchkiln.common.size_expressions import FUNCTIONS
from torchkiln.errors import Refusal, UnsupportedError
from torchkiln.frontend.torch_internals import IsNonOverlappingAndDenseIndicator
from torchkiln.frontend.tracing.graph import SYMBOLIC, Location, TensorValue, leaves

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


def to_text(expression: Any, names: dict[Any, str]) -> str:
    text = functools.partial(to_text, names=names)
    kind = type(expression).__name__
    if expression is sympy.true or expression is sympy.false:
        return str(bool(expression))
    if expression.is_Symbol:
        return names.get(expression) or expression.name
    if expression.is_Integer:
        return str(expression.p) if expression.p >= 0 else f"({expression.p})"
    if expression.is_Number:
        return f"({float(expression)!r})".replace("inf", "1e999")
    if kind == "Piecewise":
        (value, condition), *rest = expression.args
        return f"where({text(condition)}, {text(value)}, {text(sympy.Piecewise(*rest))})"
    if kind in ("Add", "Mul") and expression.is_integer is not False and not expression.has(sympy.Float):
        numerator, denominator = expression.as_numer_denom()
        if denominator.is_Integer and denominator != 1:
            return f"({text(numerator)} {'//' if expression.is_integer else '/'} {denominator})"
    if kind == "Pow" and expression.exp.is_Integer and 1 < expression.exp < 9:
        return f"({' * '.join([text(expression.base)] * int(expression.exp))})"
    operands = [text(operand) for operand in expression.args]
    if kind in _INFIX:
        return f"({f' {_INFIX[kind]} '.join(operands)})"
    if kind not in _CALLS:
        raise UnsupportedError([Refusal(kind, f"it cannot be computed on sizes, as in {expression}", "", "a size")])
    while kind in ("Min", "Max") and len(operands) > 2:
        operands[-2:] = [_CALLS[kind].format(*operands[-2:])]
    return _CALLS[kind].format(*operands)


@dataclass
class Assumptions:
    exported_guards: int  # how many of the ShapeEnv's guards torch.export made
    further: list[Any] = field(default_factory=list)
    examples: dict[Any, int] = field(default_factory=dict)  # the user's, which the trace may have enlarged
    least: dict[Any, int] = field(default_factory=dict)  # for sizes with which the trace does not hold at 0, or at 1
    not_empty: dict[Any, Location] = field(default_factory=dict)  # sizes that depend on data, and the test of each


def assumptions(shape_env: ShapeEnv) -> Assumptions:
    return vars(shape_env).setdefault("_torchkiln_assumptions", Assumptions(-1))


def assume(condition: Any, outcome: bool = True) -> None:
    """Has each call check `condition`, even if PyTorch takes it for granted because sizes are at least 2."""
    if isinstance(condition, torch.SymBool) and getattr(condition.node, "shape_env", None) is not None:
        expression = condition.node.expr
        assumptions(condition.node.shape_env).further.append(expression if outcome else sympy.Not(expression))


def set_example(size: Any, number: int) -> None:
    if isinstance(size, torch.SymInt) and getattr(size.node, "shape_env", None) is not None:
        assumptions(size.node.shape_env).examples[size.node.expr] = number


class Symbols:
    """The symbols of one method."""

    def __init__(self, shape_env: ShapeEnv | None) -> None:
        self.shape_env = shape_env or ShapeEnv()
        self._definitions: dict[Any, Any] = {}
        self._substituted: dict[Any, Any] = {}  # SymPy is slow to rebuild a sum of many minimums.
        self._assumptions = assumptions(self.shape_env)
        if self._assumptions.exported_guards < 0:
            self._assumptions.exported_guards = len(self.shape_env.guards)
        self.of_layouts: set[Any] = set()  # strides and offsets that depend on data, which nothing computes
        self.least = dict(self._assumptions.least)
        self.branches_when_small = set(self.least)
        self.not_empty = self._assumptions.not_empty
        self._names, self._texts = self._users_names(), dict[Any, str]()

    def _users_names(self) -> dict[Any, Any]:
        """The names of torch.export.Dim objects, so that error messages can use them."""
        names: dict[Any, Any] = {}
        for symbol, sources in self.shape_env.var_to_sources.items():
            name = self.shape_env.source_name_to_debug_name.get(sources[0].name, "") if sources else ""
            is_reserved = keyword.iskeyword(name) or name in FUNCTIONS or re.fullmatch(r"(s|u|zu?f)\d+", name)
            if name.isidentifier() and name.isascii() and not is_reserved and self.shape_env.replace(symbol) == symbol:
                names.setdefault(name, symbol)
        return {symbol: name for name, symbol in names.items()}

    def define(self, symbol: Any, expression: Any) -> None:
        """States that a size which depends on data is now computed as `expression`."""
        self._definitions[symbol] = expression

    def expression(self, size: Any) -> Any:
        given = size.node.expr if isinstance(size, SYMBOLIC) else sympy.sympify(size)
        expression = self._substituted.get(given, given)
        while expression.free_symbols & self._definitions.keys():
            expression = self._substituted[given] = expression.xreplace(self._definitions)
        return expression

    def text(self, expression: Any) -> str:
        if expression not in self._texts:
            self._texts[expression] = to_text(expression, self._names)
        return self._texts[expression]

    def size(self, size: Any) -> Size:
        if isinstance(size, int):
            return size
        expression = self.expression(size)
        return int(expression) if expression.is_Integer else self.text(expression)

    def example(self, size: Any) -> int:
        """What the kernels are tuned for."""
        return self._assumptions.examples.get(self.expression(size)) or optimization_hint(size)

    def shape(self, value: TensorValue) -> tuple[Size, ...]:
        return tuple(map(self.size, value.shape))

    def mentioned_in(self, nest: Any) -> set[Any]:
        """The symbols in the scalars and in the values' shapes of `nest`."""
        sizes = (size for leaf in leaves(nest) for size in (leaf.shape if isinstance(leaf, TensorValue) else (leaf,)))
        return {symbol for size in sizes if isinstance(size, SYMBOLIC) for symbol in self.expression(size).free_symbols}

    def range(self, symbol: Any, exported: dict[Any, Any]) -> tuple[int, int | None]:
        traced = self.shape_env.var_to_range[symbol]
        stated = exported.get(symbol, traced)
        lower, upper = max(traced.lower, stated.lower), min(traced.upper, stated.upper)
        # Tracing assumes that a size is at least 2. Unless the user said so too, the result also serves for 0 and 1.
        if lower <= 2:
            lower = stated.lower if stated.lower < 2 or symbol in self._names else 0
        lower = max(lower, self.least.get(symbol, lower))
        return int(lower) if sympy.sympify(lower).is_Integer else -(2**63), int(upper) if upper.is_Integer else None

    def guards(self) -> list[Any]:
        """What tracing assumed about sizes, beyond their ranges."""
        traced = [guard.expr for guard in self.shape_env.guards]
        count = self._assumptions.exported_guards
        # Ops ask whether a size is 1 to choose strides, which do not matter to us. The model's own code may care.
        ours = [guard for guard in traced[count:] if not (isinstance(guard, sympy.Ne) and 1 in guard.args)]
        deferred = [check.expr for check in self.shape_env.deferred_runtime_asserts.get(None, [])]
        guards = map(self.shape_env.replace, [*traced[:count], *ours, *deferred, *self._assumptions.further])
        kept = (guard for guard in guards if guard.free_symbols and not guard.has(IsNonOverlappingAndDenseIndicator))
        return list(dict.fromkeys(kept))
