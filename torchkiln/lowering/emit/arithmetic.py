"""The primitives, on scalars and vectors alike. This is the one place where signedness picks an instruction."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from iree.compiler import ir

from torchkiln.lowering.emit.builder import element_type, integer, one
from torchkiln.lowering.ir import dtypes
from torchkiln.lowering.ir.dtypes import DType
from torchkiln.lowering.ir.opcodes import Opcode


class Value(NamedTuple):
    ir: Any
    lanes: int = 0  # 0 for a scalar


# By float, signed and unsigned.
_OPS = {
    Opcode.ADD: ("arith.addf", "arith.addi", "arith.addi"),
    Opcode.SUB: ("arith.subf", "arith.subi", "arith.subi"),
    Opcode.MUL: ("arith.mulf", "arith.muli", "arith.muli"),
    Opcode.DIV: ("arith.divf", "arith.divsi", "arith.divui"),
    Opcode.REM: ("", "arith.remsi", "arith.remui"),
    Opcode.MIN: ("", "arith.minsi", "arith.minui"),
    Opcode.MAX: ("", "arith.maxsi", "arith.maxui"),
    Opcode.AND: ("", "arith.andi", "arith.andi"),
    Opcode.OR: ("", "arith.ori", "arith.ori"),
    Opcode.XOR: ("", "arith.xori", "arith.xori"),
    Opcode.SHL: ("", "arith.shli", "arith.shli"),
    Opcode.SHR: ("", "arith.shrsi", "arith.shrui"),
    Opcode.NEG: ("arith.negf",),
    Opcode.ABS: ("math.absf",),
    Opcode.SQRT: ("math.sqrt",),
    Opcode.FLOOR: ("math.floor",),
    Opcode.CEIL: ("math.ceil",),
    Opcode.TRUNC: ("math.trunc",),
    Opcode.ROUND: ("math.roundeven",),
    Opcode.COPYSIGN: ("math.copysign",),
    Opcode.FMA: ("math.fma",),
}
_PREDICATES = {Opcode.LT: (4, 2, 6), Opcode.LE: (5, 3, 7), Opcode.EQ: (1, 0, 0), Opcode.NE: (13, 1, 1)}
FAST = {Opcode.MIN: Opcode.FAST_MIN, Opcode.MAX: Opcode.FAST_MAX}
_IN_KERNELS = {
    name: f"llvm.intr.{name.removeprefix('math.')}" for name in ("math.ceil", "math.trunc", "math.roundeven")
}


def _family(dtype: DType) -> int:
    return 0 if dtype.is_float else 1 if dtype.kind == "signed" else 2


class Arithmetic:
    """In registers a bool is an i1, and a bf16 or an 8-bit float is the integer with its bits."""

    def __init__(self, in_kernel: bool = False) -> None:
        self._renamed = _IN_KERNELS if in_kernel else {}  # IREE would expand these into slower code
        self._types: dict[tuple[DType, int], ir.Type] = {}

    def type(self, dtype: DType, lanes: int = 0) -> ir.Type:
        if (known := self._types.get((dtype, lanes))) is None:
            element = element_type(dtypes.int16 if dtype is dtypes.bfloat16 else dtype)
            known = self._types[dtype, lanes] = ir.VectorType.get([lanes], element) if lanes else element
        return known

    def constant(self, value: Any, dtype: DType, lanes: int = 0) -> Value:
        if dtype is dtypes.bfloat16 or dtype.is_float8:
            bits = dtypes.BY_NAME[f"int{dtype.bits}"]
            value, dtype = int(dtype.numpy.type(value).view(bits.name)), bits
        if dtype.is_float:
            return self.float_constant(value, dtype, lanes)
        wrapped = value - (1 << dtype.bits) if value >= 1 << (dtype.bits - 1) else value
        return self._constant(ir.IntegerAttr.get(self.type(dtype), wrapped), dtype, lanes)

    def float_constant(self, value: float, dtype: DType, lanes: int = 0) -> Value:
        return self._constant(ir.FloatAttr.get(self.type(dtype), float(value)), dtype, lanes)

    def _constant(self, attribute: ir.Attribute, dtype: DType, lanes: int) -> Value:
        if lanes:
            attribute = ir.DenseElementsAttr.get_splat(self.type(dtype, lanes), attribute)
        return Value(one("arith.constant", self.type(dtype, lanes), value=attribute), lanes)

    def widened(self, value: Value, dtype: DType, lanes: int) -> Value:
        if value.lanes == lanes:
            return value
        assert not value.lanes, "vectors of different lengths"
        return Value(one("vector.broadcast", self.type(dtype, lanes), value.ir), lanes)

    def _op(self, name: str, result: DType, dtype: DType, operands: Sequence[Value], **attributes: Any) -> Value:
        lanes = max([operand.lanes for operand in operands])
        alike = [each.ir if each.lanes == lanes else self.widened(each, dtype, lanes).ir for each in operands]
        return Value(one(name, self.type(result, lanes), *alike, **attributes), lanes)

    def call(self, name: str, result: DType, operands: Sequence[Value]) -> Value:
        """Any op on scalars."""
        return Value(one(name, self.type(result), *(operand.ir for operand in operands)))

    def select(self, condition: Value, yes: Value, no: Value, dtype: DType) -> Value:
        lanes = max(condition.lanes, yes.lanes, no.lanes)
        choices = [self.widened(value, dtype, lanes).ir for value in (yes, no)]
        return Value(one("arith.select", self.type(dtype, lanes), condition.ir, *choices), lanes)

    def apply(self, op: Opcode, dtype: DType, *operands: Value) -> Value:
        """`op` as it is: integer divisions trap on zero."""
        family = _family(dtype)
        if op in _PREDICATES:
            name = "arith.cmpf" if dtype.is_float else "arith.cmpi"
            return self._op(name, dtypes.bool_, dtype, operands, predicate=integer(_PREDICATES[op][family]))
        if op in (Opcode.FAST_MIN, Opcode.FAST_MAX):
            a, b = operands
            return self.select(
                self.apply(Opcode.LT, dtype, *((a, b) if op == Opcode.FAST_MIN else (b, a))), a, b, dtype
            )
        if op in (Opcode.MIN, Opcode.MAX) and dtype.is_float:
            a, b = operands
            return self.select(self.apply(Opcode.NE, dtype, a, a), a, self.apply(FAST[op], dtype, a, b), dtype)
        name = "vector.fma" if op == Opcode.FMA and any(operand.lanes for operand in operands) else _OPS[op][family]
        return self._op(self._renamed.get(name, name), dtype, dtype, operands)

    def divide(self, op: Opcode, dtype: DType, top: Value, bottom: Value) -> Value:
        """An integer Opcode.DIV or Opcode.REM that cannot trap, not on zero and not on the lowest value over -1."""
        unsafe = self.apply(Opcode.EQ, dtype, bottom, self.constant(0, dtype))
        if dtype.kind == "signed":
            lowest = self.apply(Opcode.EQ, dtype, top, self.constant(dtype.lowest, dtype))
            overflows = self.apply(
                Opcode.AND, dtypes.bool_, lowest, self.apply(Opcode.EQ, dtype, bottom, self.constant(-1, dtype))
            )
            unsafe = self.apply(Opcode.OR, dtypes.bool_, unsafe, overflows)
        return self.apply(op, dtype, top, self.select(unsafe, self.constant(1, dtype), bottom, dtype))

    def combine_lanes(self, kind: Opcode, value: Value, dtype: DType) -> Value:
        if dtype is dtypes.bool_:
            name = "or" if kind in (Opcode.MAX, Opcode.ADD) else "and"
            combined = one(
                "vector.reduction", self.type(dtype), value.ir, kind=ir.Attribute.parse(f"#vector.kind<{name}>")
            )
            return Value(combined)
        while value.lanes > 1:
            half = value.lanes // 2
            value = self.apply(kind, dtype, *(self.shuffle(value, value, range(at, at + half)) for at in (0, half)))
        return self.lane(value, dtype, 0)

    def shuffle(self, first: Value, second: Value, mask: Sequence[int]) -> Value:
        """`mask` counts through the lanes of `first`, and then of `second`."""
        result = ir.VectorType.get([len(mask)], ir.VectorType(first.ir.type).element_type)
        return Value(
            one("vector.shuffle", result, first.ir, second.ir, mask=ir.DenseI64ArrayAttr.get(list(mask))), len(mask)
        )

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
            shifted = self.apply(Opcode.SHL, dtypes.uint32, bits, self.constant(16, dtypes.uint32))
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

        def on_bits(op: Opcode, a: Value, b: Value | int) -> Value:
            return self.apply(op, word, a, b if isinstance(b, Value) else self.constant(b, word))

        bits = self.bitcast(value, dtypes.float32, word)
        half = on_bits(Opcode.ADD, on_bits(Opcode.AND, on_bits(Opcode.SHR, bits, 16), 1), 0x7FFF)  # ties go to even
        rounded = on_bits(Opcode.SHR, on_bits(Opcode.ADD, bits, half), 16)
        is_nan = self.apply(Opcode.NE, dtypes.float32, value, value)
        return self.cast(self.select(is_nan, self.constant(0x7FC0, word), rounded, word), word, dtypes.uint16)
