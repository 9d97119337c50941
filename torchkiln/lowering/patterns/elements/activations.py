"""Activations. They run in the epilogues of matrix products, so every instruction counts."""

from __future__ import annotations

from typing import Any

from torchkiln.lowering.elementwise import pointwise
from torchkiln.lowering.functions import complex_math, error_function
from torchkiln.lowering.functions.exponential import exp, expm1, log1p, one_plus_exp_of_minus
from torchkiln.lowering.functions.floats import at_least, at_most, between
from torchkiln.lowering.ir.scalar import Complex, Scalar, fma, maximum, where


@pointwise("aten.relu")
def relu(x: Scalar) -> Scalar:
    return at_least(x, 0.0) if x.dtype.is_float else maximum(x, 0)


@pointwise("aten.gelu")
def gelu(x: Scalar, approximate: str = "none") -> Scalar:
    return error_function.tanh_gelu(x) if approximate == "tanh" else error_function.gelu(x)


@pointwise("aten.silu", complex_=True)
def silu(x: Any) -> Any:
    return x * complex_math.sigmoid(x) if isinstance(x, Complex) else x / one_plus_exp_of_minus(x)


@pointwise("aten.hardsigmoid")
def hardsigmoid(x: Scalar) -> Scalar:
    return between(x + 3, 0.0, 6.0) * (1 / 6)


@pointwise("aten.hardswish")
def hardswish(x: Scalar) -> Scalar:
    return x * between(fma(x, 1 / 6, 0.5), 0.0, 1.0)


@pointwise("aten.leaky_relu", "aten._prelu_kernel")
def leaky_relu(x: Scalar, slope: Scalar) -> Scalar:
    return where(x > 0, x, x * slope)


@pointwise("aten.elu")
def elu(x: Scalar, alpha: Scalar, scale: Scalar, input_scale: Scalar) -> Scalar:
    return where(x > 0, x * scale, expm1(x * input_scale) * (alpha * scale))


@pointwise("aten.softplus")
def softplus(x: Scalar, beta: Scalar, threshold: Scalar) -> Scalar:
    return where(x * beta > threshold, x, log1p(exp(x * beta)) / beta)


@pointwise("aten.mish")
def mish(x: Scalar) -> Scalar:
    """tanh(log(1 + e)) is a ratio of polynomials in e."""
    e = exp(at_most(x, 20.0))
    grown = e * (e + 2)
    return x * (grown / (grown + 2))


@pointwise("aten.threshold")
def threshold(x: Scalar, limit: Scalar, value: Scalar) -> Scalar:
    return where(x <= limit, value, x)
