"""The host's arithmetic as C expressions. Each number is its bits in a uint64_t; see c/kiln_rt_numbers.h."""

from __future__ import annotations

import struct
from collections.abc import Sequence

from iree.compiler import ir

# {a} and {b} are the operands' bits, {sa} and {sb} their signed values, and {x}, {y} and {z} their floats.
_INTEGERS = {
    "addi": "{a} + {b}",
    "subi": "{a} - {b}",
    "muli": "{a} * {b}",
    "andi": "{a} & {b}",
    "ori": "{a} | {b}",
    "xori": "{a} ^ {b}",
    "shli": "{a} << ({b} & 63)",
    "shrui": "{a} >> ({b} & 63)",
    "shrsi": "(uint64_t)({sa} >> ({b} & 63))",
    "minui": "is_below({a}, {b}) ? {a} : {b}",
    "maxui": "is_below({a}, {b}) ? {b} : {a}",
    "minsi": "{sa} < {sb} ? {a} : {b}",
    "maxsi": "{sa} < {sb} ? {b} : {a}",
    "absi": "{sa} < 0 ? -{a} : {a}",
    "align": "({a} + {b} - 1) & ~({b} - 1)",
    "select": "{a} ? {b} : {c}",
    **{name: name + "({a}, {b})" for name in ("divui", "remui", "ceildivui")},
    **{name: name + "({sa}, {sb})" for name in ("divsi", "remsi", "floordivsi", "ceildivsi")},
    **dict.fromkeys(("index_cast", "extsi"), "(uint64_t){sa}"),
    **dict.fromkeys(("index_castui", "extui", "trunci", "bitcast"), "{a}"),
    **{name: name + "({x})" for name in ("fptosi", "fptoui")},
}
_FLOATS = {
    "addf": "{x} + {y}",
    "subf": "{x} - {y}",
    "mulf": "{x} * {y}",
    "divf": "{x} / {y}",
    "negf": "-{x}",
    "remf": "fmod({x}, {y})",
    "minnumf": "fmin({x}, {y})",
    "maxnumf": "fmax({x}, {y})",
    "minimumf": "isnan({x}) || {x} < {y} ? {x} : {y}",
    "maximumf": "isnan({x}) || {x} > {y} ? {x} : {y}",
    "copysign": "copysign({x}, {y})",
    "absf": "fabs({x})",
    "roundeven": "nearbyint({x})",
    **{name: name + "({x})" for name in ("floor", "ceil", "round", "trunc", "sqrt")},
    "sitofp": "{sa}",
    "uitofp": "{a}",
    **dict.fromkeys(("extf", "truncf"), "{x}"),
}
# In the order of MLIR's predicates.
_INTEGER_TESTS = (
    *("!({a} ^ {b})", "!!({a} ^ {b})", "{sa} < {sb}", "{sa} <= {sb}", "{sa} > {sb}", "{sa} >= {sb}"),
    *("is_below({a}, {b})", "!is_below({b}, {a})", "is_below({b}, {a})", "!is_below({a}, {b})"),
)
_ORDERED_TESTS = ("0", "{x} == {y}", "{x} > {y}", "{x} >= {y}", "{x} < {y}", "{x} <= {y}", "islessgreater({x}, {y})")
_FLOAT_TESTS = (
    *_ORDERED_TESTS,
    "!isunordered({x}, {y})",
    *(f"isunordered({{x}}, {{y}}) || {test}" for test in _ORDERED_TESTS[1:]),
    "isunordered({x}, {y})",
    "1",
)


def is_number(type_: ir.Type) -> bool:
    return isinstance(type_, ir.IndexType | ir.IntegerType | ir.FloatType)


def width_of(type_: ir.Type) -> int:
    return 64 if isinstance(type_, ir.IndexType) else type_.width


def literal(attribute: ir.Attribute) -> str:
    if isinstance(attribute, ir.FloatAttr):
        kind = str(attribute.type)
        bits = struct.pack({"f64": "<d", "f16": "<e"}.get(kind, "<f"), attribute.value)
        return f"{int.from_bytes(bits[2:] if kind == 'bf16' else bits, 'little')}ull"
    width = 1 if isinstance(attribute, ir.BoolAttr) else width_of(attribute.type)
    return f"{int(attribute.value) % 2**width}ull"


def expression(op: ir.Operation, operands: Sequence[str]) -> str:
    """The value of an op of the arith or math dialect. A cast that keeps the bits gives its operand itself."""
    kind, result = op.name.rpartition(".")[2], op.results[0].type
    fields: dict[str, str] = {}
    for operand, value, letter, as_float in zip(operands, op.operands, "abc", "xyz"):
        fields |= {letter: operand, f"s{letter}": f"as_signed({operand}, {width_of(value.type)})"}
        fields[as_float] = f"as_{value.type}({operand})"
    if kind in ("cmpi", "cmpf"):
        template = (_INTEGER_TESTS if kind == "cmpi" else _FLOAT_TESTS)[op.attributes["predicate"].value]
    elif kind in _FLOATS:
        template = f"of_{result}({_FLOATS[kind]})"
    elif kind in _INTEGERS:
        template, width, source_width = _INTEGERS[kind], width_of(result), width_of(op.operands[0].type)
        if (template == "{a}" and width >= source_width) or (kind == "index_cast" and width == source_width):
            return operands[0]
        template = template if width == 64 else f"({template}) & {2**width - 1}u"
    else:
        raise NotImplementedError(f"a library's host code has no {op.name}")
    types = {str(value.type) for value in (*op.operands, *op.results) if isinstance(value.type, ir.FloatType)}
    if types - {"f32", "f64"} and kind != "select":
        raise NotImplementedError(f"a library's host code has no {op.name} on {', '.join(sorted(types))}")
    return template.format(**fields)
