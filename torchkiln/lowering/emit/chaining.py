"""A function for a method that is made of others, for IREE's own callers. Our runtime calls the parts itself."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from iree.compiler import ir

from torchkiln.common.signature import Method, Signature
from torchkiln.lowering.emit.builder import index_constant, make, one, segments, text, view_function, view_type


def _call(name: str, results: Sequence[ir.Type], operands: Sequence[ir.Value]) -> list[ir.Value]:
    return list(make("func.call", operands, results, callee=ir.FlatSymbolRefAttr.get(name)).results)


def _entry_on_views(name: str, inputs: int, outputs: int) -> ir.Block:
    """Each part was planned alone. Inlined, a write in place might overtake a read of the part before it."""
    return view_function(name, [view_type()] * inputs, outputs)


def _dynamic_axes(tensor: ir.Type) -> list[int]:
    shaped = ir.RankedTensorType(tensor)
    return [axis for axis in range(shaped.rank) if shaped.is_dynamic_dim(axis)]


def _wrap(part: Any) -> int:
    """Gives `part` the entry point that IREE would, but one that other functions can call. Returns its result count."""
    types, name = ir.FunctionType(part.attributes["function_type"].value), part.attributes["sym_name"].value
    if "iree.abi.stub" in part.attributes:
        return len(types.results)
    part.attributes["sym_name"], part.attributes["sym_visibility"] = text(f"{name}.body"), text("private")
    index = ir.IndexType.get()

    def imported(view: ir.Value, tensor: ir.Type) -> ir.Value:
        if types.results:  # IREE crashes on a call that it can see returns one argument twice.
            view = one("util.optimization_barrier", view_type(), view)
        axes = (ir.IntegerAttr.get(index, axis) for axis in _dynamic_axes(tensor))
        sizes = [one("hal.buffer_view.dim", index, view, index=axis) for axis in axes]
        given = {"target_encoding": ir.TypeAttr.get(tensor), "operandSegmentSizes": segments(1, len(sizes), 0, 0)}
        return one("hal.tensor.import", tensor, view, *sizes, **given)

    def exported(place: int, value: ir.Value) -> ir.Value:
        described = part.attributes["res_attrs"][place] if "res_attrs" in part.attributes else {}
        seen = described["iree.abi.encoding"] if "iree.abi.encoding" in described else ir.TypeAttr.get(value.type)
        sizes = [one("tensor.dim", index, value, index_constant(axis)) for axis in _dynamic_axes(value.type)]
        return one("hal.tensor.export", view_type(), value, *sizes, source_encoding=seen)

    with ir.InsertionPoint(entry := _entry_on_views(name, len(types.inputs), len(types.results))):
        results = _call(f"{name}.body", types.results, list(map(imported, entry.arguments, types.inputs)))
        make("func.return", [exported(*pair) for pair in enumerate(results)])
    return len(types.results)


def add_chain(module: ir.Module, signature: Signature, method: Method) -> None:
    """The first part takes the method's inputs, and the others take its outputs by name."""
    methods = {each.name: each for each in signature.methods}
    functions = {op.attributes["sym_name"].value: op for op in module.body.operations if "sym_name" in op.attributes}
    first, *others = (methods[name] for name in method.parts)
    with module.context, ir.Location.unknown(), ir.InsertionPoint(module.body):
        types = {name: [ir.Type.parse("!hal.buffer_view")] * _wrap(functions[name]) for name in method.parts}
        # The changed inputs come last.
        returned = [*range(len(method.outputs)), *range(len(first.outputs), len(types[first.name]))]
        with ir.InsertionPoint(entry := _entry_on_views(method.name, len(first.inputs), len(returned))):
            results = _call(first.name, types[first.name], list(entry.arguments))
            named = {spec.name: value for spec, value in zip(first.outputs, results)}
            for part in others:
                # If IREE saw two equal arguments here, it would make the part read only one, for every caller.
                views = (named[spec.name] for spec in part.inputs)
                _call(part.name, types[part.name], [one("util.optimization_barrier", x.type, x) for x in views])
            make("func.return", [results[place] for place in returned])
