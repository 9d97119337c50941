"""Exponentials, logarithms, trigonometry and powers, of real and complex elements."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from torchkiln.lowering.elementwise import pointwise
from torchkiln.lowering.functions import complex_math, error_function, exponential, floats, powers, trigonometry
from torchkiln.lowering.ir import dtypes
from torchkiln.lowering.ir.scalar import Complex, Scalar, maximum, where


def _real_or_complex(name: str, real: Callable[..., Any], complex_: Callable[..., Any] | None = None) -> None:
    complex_rule = complex_ or getattr(complex_math, name)

    @pointwise(f"aten.{name}", complex_=True)
    def rule(*operands: Any) -> Any:
        return (complex_rule if isinstance(operands[0], Complex) else real)(*operands)


for _name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sigmoid"):
    _real_or_complex(_name, getattr(exponential, _name))
for _name in ("sin", "cos", "tan", "asin", "acos", "atan"):
    _real_or_complex(_name, getattr(trigonometry, _name))
    _real_or_complex(f"{_name}h", getattr(exponential, f"{_name}h"))
_real_or_complex("sqrt", floats.sqrt)
_real_or_complex("rsqrt", lambda x: 1 / floats.sqrt(x))
_real_or_complex("pow", powers.power, complex_math.power)
_real_or_complex("sgn", lambda x: (x > 0).to(x.dtype) - (x < 0).to(x.dtype), complex_math.sign)

pointwise("aten.abs", promote="common", complex_=True)(powers.magnitude)
pointwise("aten.hypot")(powers.hypot)
pointwise("aten.atan2")(trigonometry.atan2)
pointwise("aten.erf")(error_function.erf)
pointwise("aten.erfc")(error_function.erfc)
pointwise("aten.erfinv")(error_function.erfinv)
pointwise("aten.special_erfcx")(error_function.erfcx)
pointwise("aten.special_ndtri")(error_function.ndtri)
pointwise("aten.complex", promote="common")(Complex)
pointwise("aten.polar", promote="common")(complex_math.polar)


@pointwise("aten._conj", "aten._conj_physical", "aten.conj_physical", complex_=True)
def conjugate(x: Any) -> Any:
    return x.conjugate() if isinstance(x, Complex) else x


@pointwise("aten.angle", promote="common", complex_=True)
def angle(x: Any) -> Scalar:
    if isinstance(x, Complex):
        return complex_math.angle(x)
    x = x if x.dtype.is_float else x.to(dtypes.float32)
    return where(x < 0, math.pi, where(floats.is_nan(x), x, 0))


@pointwise("aten.logaddexp2")
def logaddexp2(a: Scalar, b: Scalar) -> Scalar:
    rest = exponential.log1p(exponential.exp2(-abs(a - b))) / exponential.LN2
    return where(floats.is_inf(a) & a.eq(b), a, maximum(a, b) + rest)


@pointwise("aten.frexp")
def frexp(x: Scalar) -> tuple[Scalar, Scalar]:
    mantissa, exponent = exponential.split_exponent(abs(x), 0.5)
    ordinary = floats.is_finite(x) & floats.bits_of(abs(x)).ne(0)
    return where(ordinary, floats.copysign(mantissa, x), x), where(ordinary, exponent, 0)
