"""A function for a method that is made of others, for IREE's own callers. Our runtime calls the parts itself."""

from __future__ import annotations

from iree.compiler import ir

from torchkiln.common.signature import Method, Signature
from torchkiln.lowering.emit.builder import function, make, text


def add_chain(module: ir.Module, signature: Signature, method: Method) -> None:
    """The first part takes the method's inputs, and the others take its outputs by name."""
    methods = {each.name: each for each in signature.methods}
    functions = {op.attributes["sym_name"].value: op for op in module.body.operations if "sym_name" in op.attributes}

    def type_of(name: str) -> ir.FunctionType:
        return ir.FunctionType(ir.TypeAttr(functions[name].attributes["function_type"]).value)

    def call(name: str, operands: list[ir.Value]) -> list[ir.Value]:
        # Each part was planned alone. Inlined, a write in place might overtake a read of the part before it.
        # A function that is not inlined copies its tensors, so the part that our runtime calls is left as it is.
        twin = functions[name].operation.clone(ip=ir.InsertionPoint(module.body)).attributes
        twin["sym_name"], twin["sym_visibility"] = text(f"{method.name}.calls.{name}"), text("private")
        twin["noinline"] = ir.UnitAttr.get()
        callee = {"callee": ir.FlatSymbolRefAttr.get(twin["sym_name"].value)}
        return list(ir.Operation.create("func.call", type_of(name).results, operands, callee).results)

    first, *others = (methods[name] for name in method.parts)
    types = type_of(first.name).results
    returned = [*range(len(method.outputs)), *range(len(first.outputs), len(types))]  # the changed inputs come last
    with module.context, ir.Location.unknown(), ir.InsertionPoint(module.body):
        entry = function(method.name, type_of(first.name).inputs, [types[place] for place in returned])
        with ir.InsertionPoint(entry):
            results = call(first.name, list(entry.arguments))
            named = {spec.name: value for spec, value in zip(first.outputs, results)}
            for part in others:
                call(part.name, [named[spec.name] for spec in part.inputs])
            make("func.return", [results[place] for place in returned])
