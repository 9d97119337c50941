"""The primitives, on scalars and vectors alike. This is the one place where signedness picks an instruction."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from iree.compiler import ir

from torchkiln.lowering.emit.builder import element_type, integer, one
from torchkiln.lowering.ir import dtypes
from torchkiln.lowering.ir.dtypes import DType


class Value(NamedTuple):
    ir: Any
    lanes: int = 0  # 0 for a scalar


# By float, signed and unsigned.
_OPS = {
    "add": ("arith.addf", "arith.addi", "arith.addi"),
    "sub": ("arith.subf", "arith.subi", "arith.subi"),
    "mul": ("arith.mulf", "arith.muli", "arith.muli"),
    "div": ("arith.divf", "arith.divsi", "arith.divui"),
    "rem": ("", "arith.remsi", "arith.remui"),
    "min": ("", "arith.minsi", "arith.minui"),
    "max": ("", "arith.maxsi", "arith.maxui"),
    "and": ("", "arith.andi", "arith.andi"),
    "or": ("", "arith.ori", "arith.ori"),
    "xor": ("", "arith.xori", "arith.xori"),
    "shl": ("", "arith.shli", "arith.shli"),
    "shr": ("", "arith.shrsi", "arith.shrui"),
    "neg": ("arith.negf",),
    "abs": ("math.absf",),
    "sqrt": ("math.sqrt",),
    "floor": ("math.floor",),
    "ceil": ("math.ceil",),
    "trunc": ("math.trunc",),
    "round": ("math.roundeven",),
    "copysign": ("math.copysign",),
    "fma": ("math.fma",),
}
_PREDICATES = {"lt": (4, 2, 6), "le": (5, 3, 7), "eq": (1, 0, 0), "ne": (13, 1, 1)}
_IN_KERNELS = {
    name: f"llvm.intr.{name.removeprefix('math.')}" for name in ("math.ceil", "math.trunc", "math.roundeven")
}


def _family(dtype: DType) -> int:
    return 0 if dtype.is_float else 1 if dtype.kind == "signed" else 2


class Arithmetic:
    """In registers a bool is an i1, and a bf16 is the i16 with its bits."""

    def __init__(self, in_kernel: bool = False) -> None:
        self._renamed = _IN_KERNELS if in_kernel else {}  # IREE would expand these into slower code
        self._types: dict[tuple[DType, int], ir.Type] = {}

    def type(self, dtype: DType, lanes: int = 0) -> ir.Type:
        if (dtype, lanes) not in self._types:
            element = element_type(dtypes.int16 if dtype is dtypes.bfloat16 else dtype)
            self._types[dtype, lanes] = ir.VectorType.get([lanes], element) if lanes else element
        return self._types[dtype, lanes]

    def constant(self, value: Any, dtype: DType, lanes: int = 0) -> Value:
        if dtype is dtypes.bfloat16:
            value, dtype = int(dtype.numpy.type(value).view("int16")), dtypes.int16
        if dtype.is_float:
            attribute: Any = ir.FloatAttr.get(self.type(dtype), float(value))
        else:
            wrapped = value - (1 << dtype.bits) if value >= 1 << (dtype.bits - 1) else value
            attribute = ir.IntegerAttr.get(self.type(dtype), wrapped)
        if lanes:
            attribute = ir.DenseElementsAttr.get_splat(self.type(dtype, lanes), attribute)
        return Value(one("arith.constant", self.type(dtype, lanes), value=attribute), lanes)

    def widened(self, value: Value, dtype: DType, lanes: int) -> Value:
        if value.lanes == lanes:
            return value
        assert not value.lanes, "vectors of different lengths"
        return Value(one("vector.broadcast", self.type(dtype, lanes), value.ir), lanes)

    def _op(self, name: str, result: DType, dtype: DType, operands: Sequence[Value], **attributes: Any) -> Value:
        lanes = max(operand.lanes for operand in operands)
        alike = [self.widened(operand, dtype, lanes).ir for operand in operands]
        return Value(one(name, self.type(result, lanes), *alike, **attributes), lanes)

    def select(self, condition: Value, yes: Value, no: Value, dtype: DType) -> Value:
        lanes = max(condition.lanes, yes.lanes, no.lanes)
        choices = [self.widened(value, dtype, lanes).ir for value in (yes, no)]
        return Value(one("arith.select", self.type(dtype, lanes), condition.ir, *choices), lanes)

    def apply(self, op: str, dtype: DType, *operands: Value) -> Value:
        """`op` as it is: integer divisions trap on zero."""
        family = _family(dtype)
        if op in _PREDICATES:
            name = "arith.cmpf" if dtype.is_float else "arith.cmpi"
            return self._op(name, dtypes.bool_, dtype, operands, predicate=integer(_PREDICATES[op][family]))
        if op in ("fast_min", "fast_max"):
            a, b = operands
            return self.select(self.apply("lt", dtype, *((a, b) if op == "fast_min" else (b, a))), a, b, dtype)
        if op in ("min", "max") and dtype.is_float:
            a, b = operands
            return self.select(self.apply("ne", dtype, a, a), a, self.apply(f"fast_{op}", dtype, a, b), dtype)
        name = "vector.fma" if op == "fma" and any(operand.lanes for operand in operands) else _OPS[op][family]
        return self._op(self._renamed.get(name, name), dtype, dtype, operands)

    def divide(self, op: str, dtype: DType, top: Value, bottom: Value) -> Value:
        """An integer "div" or "rem" that cannot trap, not on zero and not on the lowest value over -1."""
        unsafe = self.apply("eq", dtype, bottom, self.constant(0, dtype))
        if dtype.kind == "signed":
            lowest = self.apply("eq", dtype, top, self.constant(dtype.lowest, dtype))
            overflows = self.apply(
                "and", dtypes.bool_, lowest, self.apply("eq", dtype, bottom, self.constant(-1, dtype))
            )
            unsafe = self.apply("or", dtypes.bool_, unsafe, overflows)
        return self.apply(op, dtype, top, self.select(unsafe, self.constant(1, dtype), bottom, dtype))

    def combine_lanes(self, kind: str, value: Value, dtype: DType) -> Value:
        if dtype is dtypes.bool_:
            name = {"max": "or", "add": "or"}.get(kind, "and")
            combined = one(
                "vector.reduction", self.type(dtype), value.ir, kind=ir.Attribute.parse(f"#vector.kind<{name}>")
            )
            return Value(combined)
        while value.lanes > 1:
            half = value.lanes // 2
            halves = [
                one("vector.shuffle", self.type(dtype, half), value.ir, value.ir, mask=ir.DenseI64ArrayAttr.get(m))
                for m in (list(range(half)), list(range(half, 2 * half)))
            ]
            value = self.apply(kind, dtype, *(Value(part, half) for part in halves))
        return self.lane(value, dtype, 0)

    def lane(self, value: Value, dtype: DType, lane: int) -> Value:
        if not value.lanes:
            return value
        return Value(
            one("vector.extract", self.type(dtype), value.ir, static_position=ir.DenseI64ArrayAttr.get([lane]))
        )

    def bitcast(self, value: Value, source: DType, target: DType) -> Value:
        same = self.type(source) == self.type(target)
        return value if same else self._op("arith.bitcast", target, source, [value])

    def cast(self, value: Value, source: DType, target: DType) -> Value:
        if source is dtypes.bfloat16:
            bits = self.cast(value, dtypes.uint16, dtypes.uint32)
            shifted = self.apply("shl", dtypes.uint32, bits, self.constant(16, dtypes.uint32))
            return self.bitcast(shifted, dtypes.uint32, target)
        if target is dtypes.bfloat16:
            return self._round_to_bfloat16(value)
        if source.is_float and target.is_float:
            name = "arith.extf" if target.bits > source.bits else "arith.truncf"
        elif source.is_float:
            # Like eager, narrow types wrap from a wider integer.
            wide = target if target.bits == 64 else dtypes.int64 if target is dtypes.uint32 else dtypes.int32
            converted = self._op("arith.fptosi" if wide.kind == "signed" else "arith.fptoui", wide, source, [value])
            return self.cast(converted, wide, target)
        elif target.is_float:
            name = "arith.sitofp" if source.kind == "signed" else "arith.uitofp"
        elif target.bits == source.bits and source is not dtypes.bool_:
            return value
        elif target.bits < source.bits:
            name = "arith.trunci"
        else:
            name = "arith.extsi" if source.kind == "signed" else "arith.extui"
        return self._op(name, target, source, [value])

    def _round_to_bfloat16(self, value: Value) -> Value:
        word = dtypes.uint32

        def on_bits(op: str, a: Value, b: Value | int) -> Value:
            return self.apply(op, word, a, b if isinstance(b, Value) else self.constant(b, word))

        bits = self.bitcast(value, dtypes.float32, word)
        half = on_bits("add", on_bits("and", on_bits("shr", bits, 16), 1), 0x7FFF)  # ties go to even
        rounded = on_bits("shr", on_bits("add", bits, half), 16)
        is_nan = self.apply("ne", dtypes.float32, value, value)
        return self.cast(self.select(is_nan, self.constant(0x7FC0, word), rounded, word), word, dtypes.uint16)
