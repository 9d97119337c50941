"""What a Scalar can be."""

from __future__ import annotations

from enum import StrEnum, auto


class Opcode(StrEnum):
    CONST = auto()  # `number`
    INDEX = auto()  # `sizes[0]`, as an int64
    LOCAL = auto()  # a value that a statement has bound or a fold carries
    LOAD = auto()  # the element of a tensor at `sizes`
    CAST = auto()
    BITCAST = auto()
    SELECT = auto()  # computes both choices
    GUARD = auto()  # computes only the choice that it picks
    REDUCE = auto()  # `args[0]` over the loops `binds`, of lengths `sizes`, by `combiner`
    ACROSS = auto()  # the same over the lanes of one vector
    FOLD = auto()  # a loop that carries values
    RESULT = auto()  # one of a fold's last values
    INTRINSIC = auto()  # an instruction of one CPU
    MATH = auto()  # the op of MLIR's math dialect that `detail` names; only in portable linalg

    # On any dtype. MIN and MAX give NaN if either operand is; an integer DIV rounds toward zero and never traps.
    ADD = auto()
    SUB = auto()
    MUL = auto()
    DIV = auto()
    MIN = auto()
    MAX = auto()
    LT = auto()
    LE = auto()
    EQ = auto()
    NE = auto()

    # On integers.
    REM = auto()
    AND = auto()
    OR = auto()
    XOR = auto()
    SHL = auto()
    SHR = auto()

    # On floats. FAST_MIN and FAST_MAX give their second operand if either is NaN.
    NEG = auto()
    ABS = auto()
    SQRT = auto()
    FLOOR = auto()
    CEIL = auto()
    TRUNC = auto()
    ROUND = auto()
    FMA = auto()
    COPYSIGN = auto()
    FAST_MIN = auto()
    FAST_MAX = auto()

    FLOORDIV = auto()  # only inside an Index, by a positive size
