"""The torch dialect as stock tools read it: no attribute or op of ours for sizes, control flow or state."""

from __future__ import annotations

import ast
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from iree.compiler import ir

from torchkiln.common import size_expressions
from torchkiln.common.mlir_names import resource_name

_INLINE = 16  # elements; stock patterns read a small literal's values only if it is no resource


class Global(NamedTuple):
    """A slot of state. Its `initial` value is an array, or the text of one of IREE's parameter attributes."""

    name: str
    initial: np.ndarray | str
    is_mutable: bool


def _make(name: str, result: str | ir.Type, *operands: ir.Value, **attributes: Any) -> ir.Value:
    type_ = ir.Type.parse(f"!torch.{result}") if isinstance(result, str) else result
    return ir.Operation.create(name, [type_], list(operands), attributes).result


def _kind(value: ir.Value) -> str:
    return str(value.type).removeprefix("!torch.")


def _value(number: Any) -> ir.Value:
    if isinstance(number, bool):
        return _make("torch.constant.bool", "bool", value=ir.BoolAttr.get(number))
    if isinstance(number, int):
        return _make("torch.constant.int", "int", value=ir.IntegerAttr.get(ir.IntegerType.get_signless(64), number))
    if isinstance(number, float):
        return _make("torch.constant.float", "float", value=ir.FloatAttr.get_f64(number))
    return number


def _as(kind: str, number: Any) -> ir.Value:
    value = _value(number)
    casts = {("int", "float"): "Float.Scalar", ("float", "int"): "Int.float", ("bool", "int"): "Int.bool"}
    return value if _kind(value) == kind else _make(f"torch.aten.{casts[_kind(value), kind]}", kind, value)


def _on_numbers(name: str, result: str | None = None) -> Callable[..., ir.Value]:
    """An op that has overloads called `int` and `float`."""

    def apply(*numbers: Any) -> ir.Value:
        values = [*map(_value, numbers)]
        kind = "float" if any(_kind(value) == "float" for value in values) else "int"
        if not ir.Context.current.is_registered_operation(f"torch.{name}.{kind}"):
            raise NotImplementedError(name)
        return _make(f"torch.{name}.{kind}", result or kind, *(_as(kind, value) for value in values))

    return apply


_multiply, _negate, _at_least = _on_numbers("aten.mul"), _on_numbers("aten.neg"), _on_numbers("aten.ge", "bool")


def _ceil(number: Any) -> ir.Value:
    return _make("torch.aten.ceil.float", "int", _as("float", number))


def _sqrt(number: Any) -> ir.Value:
    value = _value(number)
    if _kind(value) == "int":
        return _make("torch.aten.sqrt.int", "float", value)
    if (source := value.owner).name == "torch.aten.Float.Scalar":
        return _sqrt(source.operands[0])
    raise NotImplementedError("sqrt")


def _power(base: Any, exponent: Any) -> ir.Value:
    if isinstance(exponent, int | float) and exponent < 0:
        return _OPERATORS[ast.Div](1.0, _power(base, -exponent))
    if isinstance(exponent, int) and exponent > 0:
        return functools.reduce(_multiply, [_value(base)] * exponent)
    if exponent == 0.5:
        return _sqrt(base)
    raise NotImplementedError("pow")


_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: _on_numbers("aten.add"),
    ast.Sub: _on_numbers("aten.sub"),
    ast.Mult: _multiply,
    ast.Div: lambda a, b: _make("torch.aten.div.float", "float", _as("float", a), _as("float", b)),
    ast.FloorDiv: _on_numbers("aten.floordiv"),
    ast.Mod: _on_numbers("aten.remainder"),
    ast.Pow: _power,
    ast.USub: lambda a: -a if isinstance(a, int | float) else _negate(a),
    ast.BitAnd: lambda a, b: _make("torch.aten.__and__.bool", "bool", _value(a), _value(b)),
    ast.BitOr: lambda a, b: _make("torch.aten.__or__.bool", "bool", _value(a), _value(b)),
    ast.Eq: _on_numbers("aten.eq", "bool"),
    ast.NotEq: _on_numbers("aten.ne", "bool"),
    ast.Lt: _on_numbers("aten.lt", "bool"),
    ast.Gt: _on_numbers("aten.gt", "bool"),
    ast.LtE: lambda a, b: _at_least(b, a),
    ast.GtE: _at_least,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "min": lambda *numbers: functools.reduce(_on_numbers("prim.min"), numbers),
    "max": lambda *numbers: functools.reduce(_on_numbers("prim.max"), numbers),
    "abs": lambda number: _on_numbers("prim.max")(number, _negate(number)),
    "int": functools.partial(_as, "int"),
    "float": functools.partial(_as, "float"),
    "floor": lambda number: _negate(_ceil(_negate(number))),
    "ceil": _ceil,
    "sqrt": _sqrt,
    "negate": lambda value: _make("torch.aten.__not__", "bool", _value(value)),
}


def _texts(attribute: Any) -> list[Any]:
    return [_texts(item) if isinstance(item, ir.ArrayAttr) else item.value for item in attribute]


def _replace(op: ir.Operation, values: Sequence[ir.Value]) -> None:
    for old, new in zip(op.results, values, strict=True):
        old.replace_all_uses_with(new)
    op.erase()


def _builtin_type(tensor: ir.Type) -> ir.Type:
    found = re.fullmatch(r"!torch\.vtensor<\[(.*)\],[su]?(.+)>", str(tensor))
    assert found
    return ir.Type.parse(f"tensor<{'x'.join([*filter(None, found[1].split(',')), found[2]])}>")


def _elements(name: str, array: np.ndarray, tensor: ir.Type) -> ir.Attribute:
    data = np.ascontiguousarray(array).reshape(-1)
    if array.size <= _INLINE and array.dtype.kind in "iuf" and array.dtype.isbuiltin == 1:
        return ir.DenseElementsAttr.get(data, type=tensor)
    if array.dtype == bool:
        return ir.DenseElementsAttr.get([ir.BoolAttr.get(bool(flag)) for flag in data], type=tensor)
    return ir.DenseResourceElementsAttr.get_from_buffer(
        data.view(np.uint8), resource_name(name), tensor, array.itemsize
    )


class _Function:
    def __init__(self, function: ir.Operation, tensors: Mapping[str, np.ndarray], literals: dict[str, Any]) -> None:
        self._function, self._tensors, self._literals = function, tensors, literals
        self._block = function.regions[0].blocks[0]
        self._symbols: dict[str, Callable[[], ir.Value]] = {}

    def rewrite(self, state: Mapping[int, Global]) -> None:
        described = self._function.attributes["arg_attrs"] if self._block.arguments else []
        for argument, attributes in zip(self._block.arguments, described, strict=True):
            if "torchkiln.shape" in attributes:
                self._note_sizes(argument, _texts(attributes["torchkiln.shape"]))
        for op in [view.operation for view in self._block.operations]:
            shapes = _texts(op.attributes["torchkiln.shapes"]) if "torchkiln.shapes" in op.attributes else []
            with ir.InsertionPoint(op), op.location:
                new = self._equal_results(op)
            results = list(op.results) if new is None else new
            for result, sizes in zip(results, shapes, strict=False):
                self._note_sizes(result, sizes)
            if new is not None:
                _replace(op, new)
            elif "torchkiln.shapes" in op.attributes:
                del op.attributes["torchkiln.shapes"]
        self._move_state_to_globals(state)

    def _note_sizes(self, value: ir.Value, sizes: Sequence[str]) -> None:
        def solved(axis: int, factor: int, offset: int) -> ir.Value:
            if not _kind(value).startswith("vtensor"):
                return _as("int", value) if _kind(value) == "bool" else value
            size = _make("torch.aten.size.int", "int", value, _value(axis))
            size = _OPERATORS[ast.Sub](size, offset) if offset else size
            return size if factor == 1 else _OPERATORS[ast.FloorDiv](size, factor)

        for axis, text in enumerate(sizes):
            if size_expressions.symbols_in(text) - self._symbols.keys() and (
                form := size_expressions.linear_form(text)
            ):
                self._symbols[form[0]] = functools.partial(solved, axis, *form[1:])

    def _equal_results(self, op: ir.Operation) -> list[ir.Value] | None:
        """Stock ops that stand for `op`, or None if it stays."""
        if op.name == "torch.vtensor.literal":
            self._name_literal(op)
        name = op.attributes["name"].value if op.name == "torch.operator" else op.name
        operands, types = list(op.operands), [result.type for result in op.results]
        match name.removeprefix("torch."):
            case "torchkiln.size":
                return self._size(op.attributes["torchkiln.expression"].value, _kind(op.result))
            case "torchkiln.checked":
                holds = _make("torch.aten.all", "vtensor<[],i1>", operands[1])
                _assert(_make("torch.aten.Bool.Tensor", "bool", holds), operands[2])
                return operands[:1]
            case "aten._assert_scalar" if _kind(operands[0]) == "bool":
                _assert(*operands)
                return []
            case "aten._local_scalar_dense":
                read = {"int": "Int", "float": "Float", "bool": "Bool"}[_kind(op.result)]
                return [_make(f"torch.aten.{read}.Tensor", op.result.type, *operands)]
            case "higher_order.cond":
                return _branch(op.attributes["torchkiln.callees"], operands, types)
            case "higher_order.while_loop":
                return _loop(op.attributes["torchkiln.callees"], operands, types)
            case "aten.split_with_sizes" | "aten.split.Tensor" | "aten.unbind.int":
                pieces = _make(name, "list<vtensor>", *operands)
                return list(ir.Operation.create("torch.prim.ListUnpack", types, [pieces]).results)
        return None

    def _size(self, expression: str, kind: str) -> list[ir.Value] | None:
        try:
            symbols = {name: self._symbols[name]() for name in sorted(size_expressions.symbols_in(expression))}
            return [_as(kind, size_expressions.evaluate(expression, symbols, _FUNCTIONS, _OPERATORS))]
        except (KeyError, NotImplementedError, ValueError):  # The dialect has no op for a part of it.
            return None

    def _name_literal(self, op: ir.Operation) -> None:
        name, old = (
            op.attributes["torchkiln.name"].value if "torchkiln.name" in op.attributes else "",
            op.attributes["value"],
        )
        if name:
            del op.attributes["torchkiln.name"]
        if (found := re.match(r"dense_resource<(\w+)>", str(old))) and found[1] in self._tensors:
            if found[1] not in self._literals:
                self._literals[found[1]] = _elements(name or found[1], self._tensors[found[1]], old.type)
            op.attributes["value"] = self._literals[found[1]]

    def _move_state_to_globals(self, state: Mapping[int, Global]) -> None:
        attributes, end = self._function.attributes, self._block.operations[len(self._block.operations) - 1]

        def slots(name: str) -> dict[int, dict[str, Any]]:
            described = enumerate(attributes[name] if name in attributes else ())
            found = {place: each["torchkiln.state"].value for place, each in described if "torchkiln.state" in each}
            return {place: {"global": ir.FlatSymbolRefAttr.get(state[slot].name)} for place, slot in found.items()}

        read, written, results = slots("arg_attrs"), slots("res_attrs"), list(end.operands)
        with ir.InsertionPoint(end), end.location:
            for place, slot in written.items():
                builtin = _make("torch_c.to_builtin_tensor", _builtin_type(results[place].type), results[place])
                ir.Operation.create("util.global.store", [], [builtin], slot)
            results = [result for place, result in enumerate(results) if place not in written]
            ir.Operation.create("func.return", [], results)
        end.erase()
        types = [result.type for result in results]
        for place, slot in reversed(read.items()):
            with ir.InsertionPoint.at_block_begin(self._block):
                argument = self._block.arguments[place]
                loaded = _make("util.global.load", _builtin_type(argument.type), **slot)
                argument.replace_all_uses_with(_make("torch_c.from_builtin_tensor", argument.type, loaded))
            self._block.erase_argument(place)
        for name in ("arg_attrs", "res_attrs"):
            if name in attributes:
                del attributes[name]
        attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get([*self._block.arguments.types], types))
        attributes["torch.assume_strict_symbolic_shapes"] = ir.UnitAttr.get()  # a dynamic size never broadcasts


def _assert(holds: ir.Value, message: ir.Value) -> None:
    ir.Operation.create("torch.runtime.assert", [], [holds], {"message": message.owner.attributes["value"]})


def _call(callee: ir.Attribute, operands: Sequence[ir.Value], types: Sequence[ir.Type]) -> list[ir.Value]:
    return list(ir.Operation.create("func.call", list(types), list(operands), {"callee": callee}).results)


def _truth(value: ir.Value) -> ir.Value:
    return value if _kind(value) == "bool" else _make("torch.aten.Bool.Tensor", "bool", value)


def _branch(callees: Any, operands: Sequence[ir.Value], types: Sequence[ir.Type]) -> list[ir.Value]:
    made = ir.Operation.create("torch.prim.If", list(types), [_truth(operands[0])], regions=2)
    for region, callee in zip(made.regions, callees, strict=True):
        with ir.InsertionPoint(region.blocks.append()):
            ir.Operation.create("torch.prim.If.yield", [], _call(callee, operands[1:], types))
    return list(made.results)


def _loop(callees: Any, operands: Sequence[ir.Value], types: Sequence[ir.Type]) -> list[ir.Value]:
    (test, body), initial, captured = callees, operands[: len(types)], operands[len(types) :]

    def goes_on(carried: Sequence[ir.Value]) -> ir.Value:
        return _truth(_call(test, [*carried, *captured], [ir.Type.parse("!torch.vtensor<[],i1>")])[0])

    made = ir.Operation.create(
        "torch.prim.Loop", list(types), [_value(2**63 - 1), goes_on(initial), *initial], regions=1
    )
    with ir.InsertionPoint(block := made.regions[0].blocks.append(ir.Type.parse("!torch.int"), *types)):
        results = _call(body, [*list(block.arguments)[1:], *captured], types)
        ir.Operation.create("torch.prim.Loop.condition", [], [goes_on(results), *results])
    return list(made.results)


def _declare(slot: Global, tensor: ir.Type) -> None:
    is_named = isinstance(slot.initial, str)
    attributes = {
        "sym_name": ir.StringAttr.get(slot.name),
        "sym_visibility": ir.StringAttr.get("private"),
        "type": ir.TypeAttr.get(tensor),
        "initial_value": ir.Attribute.parse(f"{slot.initial} : {tensor}")
        if is_named
        else _elements(slot.name, np.asarray(slot.initial), tensor),
    }
    ir.Operation.create(
        "util.global", attributes=attributes | ({"is_mutable": ir.UnitAttr.get()} if slot.is_mutable else {})
    )


def for_stock_tools(module: ir.Module, tensors: Mapping[str, np.ndarray], state: Mapping[int, Global]) -> ir.Operation:
    """A copy of `module`. `tensors` holds the data of its resources."""
    with module.context, ir.Location.unknown():
        copy = module.operation.clone(ip=False).operation
        body, literals = copy.regions[0].blocks[0], dict[str, Any]()
        for function in [view.operation for view in body.operations]:
            _Function(function, tensors, literals).rewrite(state)
        types: dict[str, ir.Type] = {}

        def note_global(op: ir.Operation) -> ir.WalkResult:
            if op.name in ("util.global.load", "util.global.store"):
                types[op.attributes["global"].value] = [*op.results, *op.operands][0].type
            return ir.WalkResult.ADVANCE

        copy.walk(note_global)
        for slot in reversed([slot for slot in state.values() if slot.name in types]):
            with ir.InsertionPoint.at_block_begin(body):
                _declare(slot, types[slot.name])
        copy.verify()
    return copy
