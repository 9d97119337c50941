"""The torch dialect as stock tools read it: no attribute or op of ours for sizes, control flow or state."""

from __future__ import annotations

import ast
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from iree.compiler import ir
from iree.compiler.passmanager import PassManager

from torchkiln.common import size_expressions
from torchkiln.common.mlir_names import resource_name
from torchkiln.frontend.stock_dialect.equals import equal_results
from torchkiln.frontend.stock_dialect.numbers import FUNCTIONS, OPERATORS, as_kind, kind_of, make, value_of

_INLINE = 16  # elements; stock patterns read a small literal's values only if it is no resource


class Global(NamedTuple):
    """A slot of state. Its `initial` value is an array, or the text of one of IREE's parameter attributes."""

    name: str
    initial: np.ndarray | str
    is_mutable: bool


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
            if not kind_of(value).startswith("vtensor"):
                return as_kind("int", value) if kind_of(value) == "bool" else value
            size = make("torch.aten.size.int", "int", value, value_of(axis))
            size = OPERATORS[ast.Sub](size, offset) if offset else size
            return size if factor == 1 else OPERATORS[ast.FloorDiv](size, factor)

        for axis, text in enumerate(sizes):
            if size_expressions.symbols_in(text) - self._symbols.keys() and (
                form := size_expressions.linear_form(text)
            ):
                self._symbols[form[0]] = functools.partial(solved, axis, *form[1:])

    def _equal_results(self, op: ir.Operation) -> list[ir.Value] | None:
        """Stock ops that stand for `op`, or None if it stays."""
        if op.name == "torch.vtensor.literal":
            self._name_literal(op)
        if "torchkiln.expression" in op.attributes:
            return self._size(op.attributes["torchkiln.expression"].value, kind_of(op.result))
        return equal_results(op)

    def _size(self, expression: str, kind: str) -> list[ir.Value] | None:
        try:
            symbols = {name: self._symbols[name]() for name in sorted(size_expressions.symbols_in(expression))}
            return [as_kind(kind, size_expressions.evaluate(expression, symbols, FUNCTIONS, OPERATORS))]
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
                builtin = make("torch_c.to_builtin_tensor", _builtin_type(results[place].type), results[place])
                ir.Operation.create("util.global.store", [], [builtin], slot)
            results = [result for place, result in enumerate(results) if place not in written]
            ir.Operation.create("func.return", [], results)
        end.erase()
        types = [result.type for result in results]
        for place, slot in reversed(read.items()):
            with ir.InsertionPoint.at_block_begin(self._block):
                argument = self._block.arguments[place]
                loaded = make("util.global.load", _builtin_type(argument.type), **slot)
                argument.replace_all_uses_with(make("torch_c.from_builtin_tensor", argument.type, loaded))
            self._block.erase_argument(place)
        for name in ("arg_attrs", "res_attrs"):
            if name in attributes:
                del attributes[name]
        attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get([*self._block.arguments.types], types))
        attributes["torch.assume_strict_symbolic_shapes"] = ir.UnitAttr.get()  # a dynamic size never broadcasts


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
        # IREE's conversion crashes on a call inside a branch or loop.
        PassManager.parse('builtin.module(inline{default-pipeline=""})').run(copy)
    return copy
