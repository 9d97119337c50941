"""PyTorch's element types."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np


@dataclass(frozen=True, eq=False)
class DType:
    name: str
    kind: str  # "bool", "unsigned", "signed", "float" or "complex"
    bits: int
    spelling: str  # as an element type of the torch dialect

    def __repr__(self) -> str:
        return self.name

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_float8(self) -> bool:
        return self.is_float and self.bits == 8

    @property
    def is_complex(self) -> bool:
        return self.kind == "complex"

    @property
    def is_integer(self) -> bool:
        return self.kind in ("signed", "unsigned")

    @property
    def bytes(self) -> int:
        return self.bits // 8

    @property
    def numpy(self) -> np.dtype[Any]:
        return np.dtype(getattr(ml_dtypes, self.name, self.name))

    @property
    def real(self) -> DType:
        """The type of a complex number's parts; any other type is its own."""
        return {32: float16, 64: float32, 128: float64}[self.bits] if self.is_complex else self

    @property
    def arithmetic(self) -> DType:
        """The type that values of this type are computed in."""
        if self is complex32:
            return complex64
        return float32 if self.is_float and self.bits < 32 else self

    @property
    def lowest(self) -> int | float:
        if self.is_float:
            return float("-inf")
        return -(1 << (self.bits - 1)) if self.kind == "signed" else 0

    @property
    def highest(self) -> int | float:
        if self.is_float:
            return float("inf")
        return 1 if self.kind == "bool" else (1 << (self.bits - (self.kind == "signed"))) - 1


bool_ = DType("bool", "bool", 8, "i1")
uint8 = DType("uint8", "unsigned", 8, "ui8")
uint16 = DType("uint16", "unsigned", 16, "ui16")
uint32 = DType("uint32", "unsigned", 32, "ui32")
uint64 = DType("uint64", "unsigned", 64, "ui64")
int8 = DType("int8", "signed", 8, "si8")
int16 = DType("int16", "signed", 16, "si16")
int32 = DType("int32", "signed", 32, "si32")
int64 = DType("int64", "signed", 64, "si64")
float8_e4m3fn = DType("float8_e4m3fn", "float", 8, "f8E4M3FN")
float8_e5m2 = DType("float8_e5m2", "float", 8, "f8E5M2")
float8_e4m3fnuz = DType("float8_e4m3fnuz", "float", 8, "f8E4M3FNUZ")
float8_e5m2fnuz = DType("float8_e5m2fnuz", "float", 8, "f8E5M2FNUZ")
float16 = DType("float16", "float", 16, "f16")
bfloat16 = DType("bfloat16", "float", 16, "bf16")
float32 = DType("float32", "float", 32, "f32")
float64 = DType("float64", "float", 64, "f64")
complex32 = DType("complex32", "complex", 32, "complex<f16>")
complex64 = DType("complex64", "complex", 64, "complex<f32>")
complex128 = DType("complex128", "complex", 128, "complex<f64>")

ALL = tuple(value for value in list(globals().values()) if isinstance(value, DType))
BY_NAME = {dtype.name: dtype for dtype in ALL}
BY_SPELLING = {dtype.spelling: dtype for dtype in ALL}
