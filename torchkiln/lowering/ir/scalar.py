"""Expressions for one element. The same expression fills a linalg body, a vector loop or a kernel's epilogue.

Equal expressions are one object, so `==` means "the same expression"; compare values with `.eq` and `.ne`.
Python numbers and sizes take the other operand's dtype. Two Scalars must already agree: see `.to`.
"""

from __future__ import annotations

import math
import operator
import struct
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from torchkiln.lowering.ir import dtypes
from torchkiln.lowering.ir.dtypes import DType
from torchkiln.lowering.ir.index import (
    Atom,
    Index,
    Size,
    Source,
    Var,
    Variable,
    atoms_of,
    interned,
    never_negative,
)
from torchkiln.lowering.ir.opcodes import Opcode

_interned: weakref.WeakValueDictionary[tuple[Any, ...], Scalar] = weakref.WeakValueDictionary()
_NOTHING = frozenset[Variable]()


class Local(Variable):
    """The identity of a value that a loop carries or a statement has read."""


Detail = int | float | str | Opcode | Local | Source | Callable[..., Any] | None


def _binary(op: Opcode, swapped: bool = False) -> Callable[[Any, Any], Scalar]:
    def method(self: Scalar, other: Any) -> Scalar:
        if not isinstance(other, (Scalar, Index, int, float, np.number)):
            return NotImplemented
        return apply(op, other, self) if swapped else apply(op, self, other)

    return method


class Scalar:
    """`op` applied to `args` (Scalars) and `sizes`; `binds` are the variables that it introduces itself."""

    __slots__ = ("__weakref__", "args", "below", "binds", "detail", "dtype", "op", "sizes", "variables")
    __array_ufunc__ = None

    op: Opcode
    dtype: DType
    args: tuple[Scalar, ...]
    sizes: tuple[Size, ...]
    detail: Detail  # read it as `number`, `combiner`, `identity` or `instruction`, or with `tensor_of`
    binds: tuple[Variable, ...]
    variables: frozenset[Variable]
    below: list[Scalar]  # `args`, and the Scalars inside `sizes`

    @property
    def number(self) -> float:
        """A constant's value, or which of a fold's values a result is."""
        assert isinstance(self.detail, int | float)
        return self.detail

    @property
    def combiner(self) -> Opcode:
        assert isinstance(self.detail, Opcode)
        return self.detail

    @property
    def identity(self) -> Local:
        assert isinstance(self.detail, Local)
        return self.detail

    @property
    def instruction(self) -> Callable[..., Any]:
        """What writes an intrinsic: it takes the emitter's arithmetic, and the operands."""
        assert callable(self.detail)
        return self.detail

    @property
    def loops(self) -> tuple[Var, ...]:
        return tuple(variable for variable in self.binds if isinstance(variable, Var))

    def __bool__(self) -> bool:
        raise TypeError("a Scalar has no truth value; use where, & or |")

    def __repr__(self) -> str:
        return f"<{self.op} {self.dtype}>"

    __add__, __radd__ = _binary(Opcode.ADD), _binary(Opcode.ADD, True)
    __sub__, __rsub__ = _binary(Opcode.SUB), _binary(Opcode.SUB, True)
    __mul__, __rmul__ = _binary(Opcode.MUL), _binary(Opcode.MUL, True)
    __truediv__, __rtruediv__ = _binary(Opcode.DIV), _binary(Opcode.DIV, True)  # integers round toward zero
    __and__, __rand__ = _binary(Opcode.AND), _binary(Opcode.AND, True)
    __or__, __ror__ = _binary(Opcode.OR), _binary(Opcode.OR, True)
    __xor__, __rxor__ = _binary(Opcode.XOR), _binary(Opcode.XOR, True)
    __lshift__, __rlshift__ = _binary(Opcode.SHL), _binary(Opcode.SHL, True)  # the count must be below the width
    __rshift__, __rrshift__ = _binary(Opcode.SHR), _binary(Opcode.SHR, True)
    __lt__, __gt__ = _binary(Opcode.LT), _binary(Opcode.LT, True)
    __le__, __ge__ = _binary(Opcode.LE), _binary(Opcode.LE, True)
    eq, ne = _binary(Opcode.EQ), _binary(Opcode.NE)

    def __neg__(self) -> Scalar:
        return apply(Opcode.NEG, self) if self.dtype.is_float else 0 - self

    def __abs__(self) -> Scalar:
        if self.dtype.is_float:
            return apply(Opcode.ABS, self)
        return maximum(self, -self) if self.dtype.kind == "signed" else self

    def __invert__(self) -> Scalar:
        return self ^ -1

    def to(self, dtype: DType) -> Scalar:
        """Converts as `Tensor.to` does. An f16 or bf16 Scalar is only for storing: convert it back to compute."""
        if dtype is self.dtype:
            return self
        if self.op is Opcode.CONST and (math.isfinite(self.number) or not dtype.is_integer):
            return const(self.number, dtype)
        if self.dtype.arithmetic is not self.dtype and dtype is not dtypes.float32:
            return self.to(dtypes.float32).to(dtype)
        if dtype is dtypes.bool_:
            return self.ne(0)
        if self.op is Opcode.CAST and self.args[0].dtype is dtype and dtype.is_float and self.dtype.bits > dtype.bits:
            return self.args[0] if self.dtype.is_float else node(Opcode.CAST, dtype, (self,))
        return node(Opcode.CAST, dtype, (self.to(dtypes.float32) if dtype.arithmetic is not dtype else self,))

    def bitcast(self, dtype: DType) -> Scalar:
        assert dtype.bits == self.dtype.bits
        return self if dtype is self.dtype else node(Opcode.BITCAST, dtype, (self,))

    def as_index(self) -> Size:
        """This integer as a position or a loop bound. The caller makes sure that it is in range."""
        wide = self.to(dtypes.int64)
        if wide.op is Opcode.CONST:
            return int(wide.number)
        return wide.sizes[0] if wide.op is Opcode.INDEX else interned(Data, wide).index


def _as_scalars(compare: Callable[[Scalar, Any], Scalar]) -> Callable[[Index, Any], Scalar]:
    return lambda size, other: compare(scalar(size), other)


# An Index compares as a Scalar, and a Scalar holds Indexes, so one of the two must be completed afterwards.
for _name in ("__lt__", "__le__", "__gt__", "__ge__"):
    setattr(Index, _name, _as_scalars(getattr(Scalar, _name)))


class Data(Atom):
    """An int64 Scalar inside an Index."""

    def __init__(self, value: Scalar) -> None:
        super().__init__()
        self.value, self.variables = value, value.variables


def node(
    op: Opcode,
    dtype: DType,
    args: tuple[Scalar, ...] = (),
    sizes: tuple[Size, ...] = (),
    detail: Detail = None,
    binds: tuple[Variable, ...] = (),
) -> Scalar:
    key = (op, dtype, args, sizes, struct.pack("d", detail) if isinstance(detail, float) else detail, binds)
    made = _interned.get(key)
    if made is None:
        made = _interned[key] = Scalar()
        made.op, made.dtype, made.args, made.sizes, made.detail, made.binds = op, dtype, args, sizes, detail, binds
        made.below, variables = list(args), frozenset[Variable]([detail]) if isinstance(detail, Local) else _NOTHING
        for part in (*args, *sizes):
            if not isinstance(part, int) and not part.variables <= variables:
                variables = variables | part.variables if variables else part.variables
        for size in sizes:
            made.below += [atom.value for atom in atoms_of(size) if isinstance(atom, Data)]
        made.variables = variables.difference(binds) if binds else variables
    return made


def const(value: float, dtype: DType) -> Scalar:
    if dtype is dtypes.bool_:
        value = int(bool(value))
    elif dtype.is_float:
        with np.errstate(over="ignore"):
            value = float(np.float64(value) if dtype.bits == 64 else np.float32(value).astype(dtype.numpy))
    else:
        value = (int(value) - int(dtype.lowest)) % (1 << dtype.bits) + int(dtype.lowest)
    return node(Opcode.CONST, dtype, detail=value)


def scalar(value: Any, dtype: DType | None = None) -> Scalar:
    """A Python number, size or Scalar as a Scalar of `dtype` (by default its own: bool, int64 or float64)."""
    if isinstance(value, Index):
        value = node(Opcode.INDEX, dtypes.int64, sizes=(value,))
    if isinstance(value, Scalar):
        return value.to(dtype or value.dtype)
    natural = dtypes.bool_ if isinstance(value, bool) else dtypes.float64 if isinstance(value, float) else dtypes.int64
    return const(value, dtype or natural)


def local(dtype: DType) -> Scalar:
    return node(Opcode.LOCAL, dtype, detail=Local())


def _alike(operands: Sequence[Any]) -> tuple[Scalar, ...]:
    found = {operand.dtype for operand in operands if isinstance(operand, Scalar)}
    if len(found) > 1:
        raise TypeError(f"operands of different dtypes: {found}")
    has_float = any(isinstance(operand, float) for operand in operands)
    dtype = found.pop() if found else dtypes.float64 if has_float else scalar(operands[0]).dtype
    if has_float and not dtype.is_float:
        raise TypeError(f"a Python float beside {dtype}")
    return tuple(scalar(operand, dtype) for operand in operands)


_COMPARISONS = {Opcode.LT: operator.lt, Opcode.LE: operator.le, Opcode.EQ: operator.eq, Opcode.NE: operator.ne}
_RING = {Opcode.ADD: operator.add, Opcode.SUB: operator.sub, Opcode.MUL: operator.mul}
_FOLDS: dict[Opcode, Any] = {
    **_COMPARISONS,
    **_RING,
    Opcode.AND: operator.and_,
    Opcode.OR: operator.or_,
    Opcode.XOR: operator.xor,
}
_ON_BOOL = {
    Opcode.ADD: Opcode.OR,
    Opcode.MAX: Opcode.OR,
    Opcode.MUL: Opcode.AND,
    Opcode.MIN: Opcode.AND,
    Opcode.SUB: Opcode.XOR,
}


def _compare_sizes(op: Opcode, gap: Size) -> Scalar:
    """Compares `gap` with zero. Every order comparison of sizes becomes "0 <= size", which loops can be split on."""
    if op in (Opcode.LT, Opcode.LE):
        slack = -gap - (op == Opcode.LT)
        if never_negative(slack) or never_negative(-slack - 1):
            return const(never_negative(slack), dtypes.bool_)
        return node(Opcode.LE, dtypes.bool_, (const(0, dtypes.int64), scalar(slack)))
    if gap == 0 or never_negative(gap - 1) or never_negative(-gap - 1):
        return const((gap == 0) == (op == Opcode.EQ), dtypes.bool_)
    return node(op, dtypes.bool_, (scalar(gap), const(0, dtypes.int64)))


def apply(op: Opcode, *operands: Any) -> Scalar:
    """A primitive on operands of one dtype."""
    args = _alike(operands)
    dtype = args[0].dtype
    if dtype.arithmetic is not dtype:
        raise TypeError(f"arithmetic on {dtype}; convert to float32 first")
    if dtype is dtypes.bool_:
        op = _ON_BOOL.get(op, op)
    result = dtypes.bool_ if op in _COMPARISONS else dtype
    if op in _FOLDS and all(arg.op is Opcode.CONST for arg in args):
        return const(_FOLDS[op](*(arg.number for arg in args)), result)
    if dtype is dtypes.int64 and all(arg.op in (Opcode.INDEX, Opcode.CONST) for arg in args) and len(args) == 2:
        left, right = (arg.as_index() for arg in args)
        small = all(abs(size) < 1 << 31 for size in (left, right) if isinstance(size, int))
        if small and op in _COMPARISONS:
            return _compare_sizes(op, left - right)
        if small and op in _RING:
            return scalar(_RING[op](left, right), dtype)
    for known, other in (args, args[::-1]) if len(args) == 2 else ():
        if known.op is not Opcode.CONST:
            continue
        if dtype is dtypes.bool_ and op in (Opcode.AND, Opcode.OR):
            return other if known.number == (op == Opcode.AND) else known
        if (op == Opcode.MUL and known.number == 1) or (op == Opcode.ADD and known.number == 0 and not dtype.is_float):
            return other
    return node(op, result, args)


def minimum(a: Any, b: Any) -> Scalar:
    """The smaller value; NaN if either is."""
    return apply(Opcode.MIN, a, b)


def maximum(a: Any, b: Any) -> Scalar:
    """The larger value; NaN if either is."""
    return apply(Opcode.MAX, a, b)


def fma(a: Any, b: Any, c: Any) -> Scalar:
    """a * b + c, rounded once where the target can."""
    args = _alike((a, b, c))
    return apply(Opcode.FMA, *args) if args[0].dtype.is_float else args[0] * args[1] + args[2]


def _choice(op: Opcode, condition: Any, yes: Any, no: Any) -> Any:
    if isinstance(yes, (Complex, complex)) or isinstance(no, (Complex, complex)):
        a, b = Complex.alike(yes, no)
        return Complex(_choice(op, condition, a.real, b.real), _choice(op, condition, a.imag, b.imag))
    condition, (yes, no) = scalar(condition, dtypes.bool_), _alike((yes, no))
    if condition.op is Opcode.CONST or yes is no:
        return yes if yes is no or condition.number else no
    return node(op, yes.dtype, (condition, yes, no))


def where(condition: Any, yes: Any, no: Any) -> Any:
    """Computes both values and picks one."""
    return _choice(Opcode.SELECT, condition, yes, no)


def guard(condition: Any, yes: Any, no: Any) -> Any:
    """Computes only the value that it picks, so the other may hold loads that are out of range."""
    return _choice(Opcode.GUARD, condition, yes, no)


def identity(kind: Opcode, dtype: DType) -> Scalar:
    return const({Opcode.ADD: 0, Opcode.MUL: 1, Opcode.MAX: dtype.lowest, Opcode.MIN: dtype.highest}[kind], dtype)


def loop_variables(extents: Sequence[Size]) -> tuple[list[Var], list[Size]]:
    """A variable for each extent, and the position that they form. An extent of 1 needs no loop."""
    variables = [Var(extent) for extent in extents]
    return variables, [0 if variable.extent == 1 else variable.index for variable in variables]


def reduce(kind: Opcode, extents: Sequence[Size], body: Callable[..., Any]) -> Any:
    """Combines `body(*position)` over all positions, in any order, by ADD, MUL, MAX or MIN.

    On bools these are any, all, any and all. An extent may depend on an outer position; one below 1 is empty.
    """
    variables, position = loop_variables(extents)
    value = body(*position)
    if isinstance(value, Complex):
        assert kind == Opcode.ADD, "use fold for other reductions of complex numbers"
        return Complex(*(reduction(kind, variables, extents, part) for part in (value.real, value.imag)))
    return reduction(kind, variables, extents, scalar(value))


def reduction(kind: Opcode, variables: Sequence[Var], extents: Sequence[Size], value: Scalar) -> Scalar:
    if any(isinstance(extent, int) and extent <= 0 for extent in extents):
        return identity(kind, value.dtype)
    loops = [(variable, extent) for variable, extent in zip(variables, extents, strict=True) if variable.extent != 1]
    if not loops:
        return value
    return node(Opcode.REDUCE, value.dtype, (value,), tuple(n for _, n in loops), kind, tuple(v for v, _ in loops))


def fold(count: Size, initial: Sequence[Scalar], step: Callable[..., Sequence[Scalar]]) -> list[Scalar]:
    """Runs `carried = step(i, *carried)` for i in range(count), in order, and gives the last carried values."""
    variable, carried = Var(count), [local(value.dtype) for value in initial]
    following = [scalar(new, old.dtype) for new, old in zip(step(variable.index, *carried), carried, strict=True)]
    binds = (variable, *(value.identity for value in carried))
    loop = node(Opcode.FOLD, initial[0].dtype, (*initial, *following), (count,), binds=binds)
    return [node(Opcode.RESULT, value.dtype, (loop,), detail=place) for place, value in enumerate(initial)]


class Complex:
    """A complex element, as two Scalars."""

    def __init__(self, real: Scalar, imag: Scalar) -> None:
        self.real, self.imag = real, imag

    @property
    def dtype(self) -> DType:
        return dtypes.BY_NAME[f"complex{2 * self.real.dtype.bits}"]

    @staticmethod
    def of(value: Any, dtype: DType) -> Complex:
        real, imag = (value.real, value.imag) if isinstance(value, (Complex, complex)) else (value, 0)
        return Complex(scalar(real, dtype.real), scalar(imag, dtype.real))

    @staticmethod
    def alike(a: Any, b: Any) -> tuple[Complex, Complex]:
        dtype = next((v.dtype for v in (a, b) if isinstance(v, (Complex, Scalar))), dtypes.complex128)
        return Complex.of(a, dtype), Complex.of(b, dtype)

    def to(self, dtype: DType) -> Any:
        return convert(self, dtype)

    def conjugate(self) -> Complex:
        return Complex(self.real, -self.imag)

    def eq(self, other: Any) -> Scalar:
        a, b = Complex.alike(self, other)
        return a.real.eq(b.real) & a.imag.eq(b.imag)

    def ne(self, other: Any) -> Scalar:
        return ~self.eq(other)

    def __neg__(self) -> Complex:
        return Complex(-self.real, -self.imag)

    def __add__(self, other: Any) -> Complex:
        a, b = Complex.alike(self, other)
        return Complex(a.real + b.real, a.imag + b.imag)

    def __sub__(self, other: Any) -> Complex:
        a, b = Complex.alike(self, other)
        return Complex(a.real - b.real, a.imag - b.imag)

    def __rsub__(self, other: Any) -> Complex:
        return Complex.of(other, self.dtype) - self

    def __mul__(self, other: Any) -> Complex:
        if not isinstance(other, (Complex, complex)):
            return Complex(self.real * other, self.imag * other)
        a, b = Complex.alike(self, other)
        return Complex(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real)

    def __truediv__(self, other: Any) -> Complex:
        if not isinstance(other, (Complex, complex)):
            return Complex(self.real / other, self.imag / other)
        top, bottom = Complex.alike(self, other)
        # Smith's method: dividing through by the larger part keeps the squares from overflowing.
        wide = abs(bottom.real) >= abs(bottom.imag)
        large, small = where(wide, bottom.real, bottom.imag), where(wide, bottom.imag, bottom.real)
        first, second = where(wide, top.real, top.imag), where(wide, top.imag, top.real)
        ratio = small / large
        scale = large + small * ratio
        imag = (second - first * ratio) / scale
        quotient = Complex((first + second * ratio) / scale, where(wide, imag, -imag))
        return where(large.eq(0) & small.eq(0), top / abs(large), quotient)

    def __rtruediv__(self, other: Any) -> Complex:
        return Complex.of(other, self.dtype) / self

    __radd__, __rmul__ = __add__, __mul__


def convert(value: Any, dtype: DType) -> Any:
    """Any number, size, Scalar or Complex as an element of `dtype`."""
    if dtype.is_complex:
        return Complex.of(value, dtype)
    if isinstance(value, (Complex, complex)):
        number = Complex.alike(value, 0)[0]
        return number.to(number.dtype.arithmetic).ne(0) if dtype is dtypes.bool_ else number.real.to(dtype)
    return scalar(value, dtype)
