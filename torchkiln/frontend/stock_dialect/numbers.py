"""Numbers in the torch dialect, and the ops that size expressions are made of."""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable
from typing import Any

from iree.compiler import ir


def make(name: str, result: str | ir.Type, *operands: ir.Value, **attributes: Any) -> ir.Value:
    type_ = ir.Type.parse(f"!torch.{result}") if isinstance(result, str) else result
    return ir.Operation.create(name, [type_], list(operands), attributes).result


def kind_of(value: ir.Value) -> str:
    return str(value.type).removeprefix("!torch.")


def value_of(number: Any) -> ir.Value:
    if isinstance(number, bool):
        return make("torch.constant.bool", "bool", value=ir.BoolAttr.get(number))
    if isinstance(number, int):
        return make("torch.constant.int", "int", value=ir.IntegerAttr.get(ir.IntegerType.get_signless(64), number))
    if isinstance(number, float):
        return make("torch.constant.float", "float", value=ir.FloatAttr.get_f64(number))
    return number


def as_kind(kind: str, number: Any) -> ir.Value:
    value = value_of(number)
    casts = {("int", "float"): "Float.Scalar", ("float", "int"): "Int.float", ("bool", "int"): "Int.bool"}
    return value if kind_of(value) == kind else make(f"torch.aten.{casts[kind_of(value), kind]}", kind, value)


def _on_numbers(name: str, result: str | None = None) -> Callable[..., ir.Value]:
    """An op that has overloads called `int` and `float`."""

    def apply(*numbers: Any) -> ir.Value:
        values = [*map(value_of, numbers)]
        kind = "float" if any(kind_of(value) == "float" for value in values) else "int"
        if not ir.Context.current.is_registered_operation(f"torch.{name}.{kind}"):
            raise NotImplementedError(name)
        return make(f"torch.{name}.{kind}", result or kind, *(as_kind(kind, value) for value in values))

    return apply


_multiply, _negate, _at_least = _on_numbers("aten.mul"), _on_numbers("aten.neg"), _on_numbers("aten.ge", "bool")


def _ceil(number: Any) -> ir.Value:
    return make("torch.aten.ceil.float", "int", as_kind("float", number))


def _sqrt(number: Any) -> ir.Value:
    value = value_of(number)
    if kind_of(value) == "int":
        return make("torch.aten.sqrt.int", "float", value)
    if (source := value.owner).name == "torch.aten.Float.Scalar":
        return _sqrt(source.operands[0])
    raise NotImplementedError("sqrt")


def _power(base: Any, exponent: Any) -> ir.Value:
    if isinstance(exponent, int | float) and exponent < 0:
        return OPERATORS[ast.Div](1.0, _power(base, -exponent))
    if isinstance(exponent, int) and exponent > 0:
        return functools.reduce(_multiply, [value_of(base)] * exponent)
    if exponent == 0.5:
        return _sqrt(base)
    raise NotImplementedError("pow")


OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: _on_numbers("aten.add"),
    ast.Sub: _on_numbers("aten.sub"),
    ast.Mult: _multiply,
    ast.Div: lambda a, b: make("torch.aten.div.float", "float", as_kind("float", a), as_kind("float", b)),
    ast.FloorDiv: _on_numbers("aten.floordiv"),
    ast.Mod: _on_numbers("aten.remainder"),
    ast.Pow: _power,
    ast.USub: lambda a: -a if isinstance(a, int | float) else _negate(a),
    ast.BitAnd: lambda a, b: make("torch.aten.__and__.bool", "bool", value_of(a), value_of(b)),
    ast.BitOr: lambda a, b: make("torch.aten.__or__.bool", "bool", value_of(a), value_of(b)),
    ast.Eq: _on_numbers("aten.eq", "bool"),
    ast.NotEq: _on_numbers("aten.ne", "bool"),
    ast.Lt: _on_numbers("aten.lt", "bool"),
    ast.Gt: _on_numbers("aten.gt", "bool"),
    ast.LtE: lambda a, b: _at_least(b, a),
    ast.GtE: _at_least,
}
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "min": lambda *numbers: functools.reduce(_on_numbers("prim.min"), numbers),
    "max": lambda *numbers: functools.reduce(_on_numbers("prim.max"), numbers),
    "abs": lambda number: _on_numbers("prim.max")(number, _negate(number)),
    "int": functools.partial(as_kind, "int"),
    "float": functools.partial(as_kind, "float"),
    "floor": lambda number: _negate(_ceil(_negate(number))),
    "ceil": _ceil,
    "sqrt": _sqrt,
    "negate": lambda value: make("torch.aten.__not__", "bool", value_of(value)),
}


def sizes_of(tensor: ir.Value) -> list[str]:
    return [size for size in str(tensor.type).partition("[")[2].partition("]")[0].split(",") if size]
