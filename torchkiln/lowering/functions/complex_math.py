"""Elementary functions of a complex element, with C's branch cuts."""

from __future__ import annotations

import math

from torchkiln.lowering.functions import exponential as real
from torchkiln.lowering.functions import floats, trigonometry
from torchkiln.lowering.functions.floats import INF, copysign, is_inf
from torchkiln.lowering.functions.powers import magnitude, repeated_product
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.scalar import Complex, Scalar, fma, where


def _times_i(z: Complex) -> Complex:
    return Complex(-z.imag, z.real)


def _over_i(z: Complex) -> Complex:
    return Complex(z.imag, -z.real)


def _scaled(factor: Scalar, wave: Scalar) -> Scalar:
    """A product in which zero wins over infinity and NaN."""
    return where(
        wave.eq(0) & ~floats.is_finite(factor), wave, where(factor.eq(0) & floats.is_nan(wave), 0, factor * wave)
    )


def angle(z: Complex) -> Scalar:
    return trigonometry.atan2(z.imag, z.real)


def polar(length: Scalar, turn: Scalar) -> Complex:
    return Complex(length * trigonometry.cos(turn), length * trigonometry.sin(turn))


def exp(z: Complex) -> Complex:
    root = real.exp(z.real * 0.5)
    return Complex(*(_scaled(root, _scaled(root, wave(z.imag))) for wave in (trigonometry.cos, trigonometry.sin)))


def exp2(z: Complex) -> Complex:
    return exp(z * real.LN2)


def expm1(z: Complex) -> Complex:
    half_sine = trigonometry.sin(z.imag * 0.5)
    return Complex(
        real.expm1(z.real) * trigonometry.cos(z.imag) - 2 * half_sine * half_sine,
        real.exp(z.real) * trigonometry.sin(z.imag),
    )


def log(z: Complex) -> Complex:
    return Complex(real.log(magnitude(z)), angle(z))


def log2(z: Complex) -> Complex:
    return log(z) / real.LN2


def log10(z: Complex) -> Complex:
    return log(z) / math.log(10)


def log1p(z: Complex) -> Complex:
    whole = log(Complex(z.real + 1, z.imag))
    small = 0.5 * real.log1p(fma(z.real, z.real + 2, z.imag * z.imag))
    return Complex(where(abs(z.real) + abs(z.imag) < 0.5, small, whole.real), whole.imag)


def sqrt(z: Complex) -> Complex:
    large = floats.sqrt(abs(z.real) * 0.5 + magnitude(z * 0.5))
    small = where(large.eq(0), 0, abs(z.imag) / (2 * large))
    small = where(is_inf(z.imag), INF, small)
    large = where(is_inf(z.imag), INF, large)
    return Complex(where(z.real < 0, small, large), copysign(where(z.real < 0, large, small), z.imag))


def rsqrt(z: Complex) -> Complex:
    return 1 / sqrt(z)


def sigmoid(z: Complex) -> Complex:
    return 1 / (exp(-z) + 1)


def sinh(z: Complex) -> Complex:
    cosine, sine = trigonometry.cos(z.imag), trigonometry.sin(z.imag)
    return Complex(_scaled(real.sinh(z.real), cosine), _scaled(real.cosh(z.real), sine))


def cosh(z: Complex) -> Complex:
    cosine, sine = trigonometry.cos(z.imag), trigonometry.sin(z.imag)
    return Complex(_scaled(real.cosh(z.real), cosine), _scaled(real.sinh(z.real), sine))


def tanh(z: Complex) -> Complex:
    cosine, sine = trigonometry.cos(z.imag), trigonometry.sin(z.imag)
    x = floats.between(z.real, -40.0, 40.0)
    odd = real.sinh(x)
    bottom = fma(odd, odd, cosine * cosine)
    far = abs(z.real) > 40
    return Complex(
        where(is_inf(z.real), copysign(1.0, z.real), odd * real.cosh(x) / bottom),
        where(far, _scaled(4 * real.exp(-2 * abs(z.real)), sine * cosine), _scaled(1 / bottom, sine * cosine)),
    )


def sin(z: Complex) -> Complex:
    return _over_i(sinh(_times_i(z)))


def cos(z: Complex) -> Complex:
    return cosh(_times_i(z))


def tan(z: Complex) -> Complex:
    return _over_i(tanh(_times_i(z)))


def _roots_either_side(z: Complex) -> tuple[Complex, Complex]:
    """sqrt(1 - z) and sqrt(1 + z), from which Kahan builds the inverse functions without cancellation."""
    return sqrt(Complex(1 - z.real, -z.imag)), sqrt(Complex(1 + z.real, z.imag))


def asin(z: Complex) -> Complex:
    a, b = _roots_either_side(z)
    return Complex(trigonometry.atan2(z.real, (a * b).real), real.asinh((a.conjugate() * b).imag))


def acos(z: Complex) -> Complex:
    a, b = _roots_either_side(z)
    return Complex(2 * trigonometry.atan2(a.real, b.real), real.asinh((b.conjugate() * a).imag))


def asinh(z: Complex) -> Complex:
    return _over_i(asin(_times_i(z)))


def acosh(z: Complex) -> Complex:
    turned = acos(z)
    return Complex(abs(turned.imag), copysign(turned.real, z.imag))


def atanh(z: Complex) -> Complex:
    x, y = abs(z.real), z.imag
    gap = fma(1 - x, 1 - x, y * y)
    stretch = where(is_inf(gap), 0, 0.25 * real.log1p(4 * x / gap))
    return Complex(copysign(stretch, z.real), 0.5 * trigonometry.atan2(2 * y, (1 - x) * (1 + x) - y * y))


def atan(z: Complex) -> Complex:
    return _over_i(atanh(_times_i(z)))


def power(z: Complex, w: Complex) -> Complex:
    if w.real.op == w.imag.op is Opcode.CONST and w.imag.number == 0:
        known = w.real.number
        if known == 0:
            return Complex.of(1, z.dtype)
        if known in (0.5, -0.5, 1, 2, 3, -1, -2):
            value = sqrt(z) if abs(known) == 0.5 else repeated_product(z, int(abs(known)))
            return value if known > 0 else 1 / value
    return exp(w * log(z))


def sign(z: Complex) -> Complex:
    return where(z.eq(0), 0, z / magnitude(z))
