"""The primitives as the ops that stock compilers recognise, less those that some of IREE's targets lack."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from iree.compiler import ir

from torchkiln.lowering.emit.arithmetic import Arithmetic, Value
from torchkiln.lowering.emit.builder import element_type
from torchkiln.lowering.emit.expressions import Expressions
from torchkiln.lowering.emit.portable import soft_doubles
from torchkiln.lowering.ir.dtypes import BY_NAME, DType, bfloat16, float64, uint64
from torchkiln.lowering.ir.index import Symbol
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.scalar import Scalar, apply, local, where

_EXTREMES = {Opcode.MIN: "arith.minimumf", Opcode.MAX: "arith.maximumf"}


def _copysign(x: Scalar, sign: Scalar) -> Scalar:
    return where(sign.bitcast(BY_NAME[f"int{sign.dtype.bits}"]) < 0, -abs(x), abs(x))


def _trunc(x: Scalar) -> Scalar:
    return where(x < 0, apply(Opcode.CEIL, x), apply(Opcode.FLOOR, x))


_NOT_ON_VMVX: dict[Opcode, Callable[..., Scalar]] = {Opcode.COPYSIGN: _copysign, Opcode.TRUNC: _trunc}


class _Formula(Expressions):
    """Emits an expression of given values alone."""

    def load(self, value: Scalar) -> NoReturn:
        raise AssertionError("a formula reads only its operands")

    def symbol(self, symbol: Symbol) -> NoReturn:
        raise AssertionError("a formula has no sizes")


class PortableArithmetic(Arithmetic):
    """A bf16 has its own type. With `emulates_doubles`, an f64 is the i64 with its bits."""

    def __init__(self, emulates_doubles: bool) -> None:
        super().__init__()
        self.emulates_doubles = emulates_doubles

    def held_as(self, dtype: DType) -> DType:
        return uint64 if dtype is float64 and self.emulates_doubles else dtype

    def by_formula(self, formula: Callable[..., Scalar], dtype: DType, operands: Sequence[Value]) -> Value:
        emitter, names = _Formula(self), [local(dtype) for _ in operands]
        emitter.known.update((name.identity, operand) for name, operand in zip(names, operands, strict=True))
        return emitter(formula(*names))

    def type(self, dtype: DType, lanes: int = 0) -> ir.Type:
        assert not lanes, "portable code has no vectors"
        return element_type(dtype) if dtype is bfloat16 else super().type(self.held_as(dtype))

    def constant(self, value: Any, dtype: DType, lanes: int = 0) -> Value:
        if self.held_as(dtype) is not dtype:
            return super().constant(soft_doubles.bits_of(value).number, uint64)
        return self.float_constant(value, dtype) if dtype is bfloat16 else super().constant(value, dtype)

    def apply(self, op: Opcode, dtype: DType, *operands: Value) -> Value:
        if self.held_as(dtype) is not dtype:
            return self.by_formula(soft_doubles.OPERATIONS[op], uint64, operands)
        if op in _NOT_ON_VMVX:
            return self.by_formula(_NOT_ON_VMVX[op], dtype, operands)
        if op in _EXTREMES and dtype.is_float:
            return self.call(_EXTREMES[op], dtype, operands)
        return super().apply(op, dtype, *operands)

    def cast(self, value: Value, source: DType, target: DType) -> Value:
        if self.held_as(target) is not target:
            return self.by_formula(soft_doubles.from_number, source, [value])
        if self.held_as(source) is not source:
            return self.by_formula(lambda bits: soft_doubles.to_number(bits, target), uint64, [value])
        if bfloat16 in (source, target):
            return self.call("arith.extf" if source is bfloat16 else "arith.truncf", target, [value])
        return super().cast(value, source, target)

    def accumulate(self, kind: Opcode, dtype: DType, old: Value, new: Value) -> Value:
        """Combines two elements as they are stored, which for narrow floats and bools takes more than `apply`."""

        def combined(a: Scalar, b: Scalar) -> Scalar:
            return apply(kind, a.to(dtype.arithmetic), b.to(dtype.arithmetic)).to(dtype)

        return self.by_formula(combined, dtype, [old, new])
