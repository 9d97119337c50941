"""Regenerates torchkiln/lowering/functions/coefficients.py: `python tools/fit_polynomials.py`.

Each polynomial minimises the largest weighted error on a grid (Remez's exchange, in 50 digits).
"""

from __future__ import annotations

import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import mpmath as mp

mp.mp.dps = 50
TARGET = Path(__file__).parents[1] / "torchkiln/lowering/functions/coefficients.py"


@dataclass
class Fit:
    meaning: str
    function: Callable
    low: float
    high: float
    degrees: dict[int, int]  # by the float's width
    weight: Callable | None = None  # of the argument and the value; by default the error is relative

    def solve(self, degree: int) -> tuple[list[float], float]:
        count = 12 * (degree + 2)
        middle, half = (mp.mpf(self.high) + self.low) / 2, (mp.mpf(self.high) - self.low) / 2
        grid = [middle - half * mp.cospi((k + mp.mpf(0.5)) / count) for k in range(count)]
        values = [self.function(x) for x in grid]
        weights = [abs(self.weight(x, y) if self.weight else 1 / y) for x, y in zip(grid, values, strict=True)]
        chosen = [12 * k + 6 for k in range(degree + 2)]
        for _ in range(30):
            rows = [[grid[i] ** p for p in range(degree + 1)] + [(-1) ** k / weights[i]] for k, i in enumerate(chosen)]
            *terms, level = mp.lu_solve(mp.matrix(rows), mp.matrix([values[i] for i in chosen]))
            errors = [(mp.polyval(terms[::-1], x) - y) * w for x, y, w in zip(grid, values, weights, strict=True)]
            worst = max(map(abs, errors))
            if worst < 1.02 * abs(level):
                break
            chosen = alternating_peaks(errors, degree + 2)
        return [float(term) for term in terms], float(worst)


def alternating_peaks(errors: list, count: int) -> list[int]:
    peaks = [0]
    for i, error in enumerate(errors):
        if (error > 0) != (errors[peaks[-1]] > 0):
            peaks.append(i)
        elif abs(error) > abs(errors[peaks[-1]]):
            peaks[-1] = i
    while len(peaks) > count:
        peaks.pop(0 if abs(errors[peaks[0]]) < abs(errors[peaks[-1]]) else -1)
    return peaks


def of_root(function: Callable) -> Callable:
    return lambda z: function(mp.sqrt(z))


def scaled_erfc(t):
    x = 3 * (1 + t) / (1 - t)
    return (1 + 2 * x) * mp.exp(x * x) * mp.erfc(x)


def tanh_gelu_tail(a):
    return 1 / (1 + mp.exp(2 * mp.sqrt(2 / mp.pi) * (a + mp.mpf("0.044715") * a**3)))


def eighth_root(meaning: str, tail: Callable, low: float, high: float, degree: int, effect: Callable) -> Fit:
    return Fit(meaning, lambda a: mp.root(tail(a), 8), low, high, {32: degree}, lambda a, y: 8 * y**7 * effect(a))


def bessel_fits(name: str, order) -> dict[str, Fit]:
    """What is left of the Bessel functions at large arguments, once their decay and their wave are taken out."""

    def decay(t):
        x = 4 / (1 + t)
        return mp.besselk(order, x) * mp.exp(x) * mp.sqrt(x)

    def envelope(t):
        x = 5 / mp.sqrt((1 + t) / 2)
        value = mp.hankel1(order, x) * mp.sqrt(mp.pi * x / 2) * mp.expj((order / 2 + 0.25) * mp.pi - x)
        return value.real, value.imag * x

    return {
        f"BESSEL_K_{name}": Fit("K(x) exp(x) sqrt(x), of 4 / x - 1", decay, -1, 1, {64: 21}),
        f"BESSEL_P_{name}": Fit("Hankel's P(x), of 50 / x^2 - 1", lambda t: envelope(t)[0], -1, 1, {64: 17}),
        f"BESSEL_Q_{name}": Fit("Hankel's x Q(x), of 50 / x^2 - 1", lambda t: envelope(t)[1], -1, 1, {64: 17}),
    }


FITS = {
    "EXP": Fit(
        "(exp(r) - 1) / r",
        lambda r: mp.expm1(r) / r,
        -0.3467,
        0.3467,
        {32: 4, 64: 10},
        lambda r, y: (abs(r) + 0.01) / mp.exp(r),
    ),
    "EXPM1": Fit(
        "(exp(r) - 1 - r) / r^2",
        lambda r: (mp.expm1(r) - r) / r**2,
        -0.3467,
        0.3467,
        {32: 4, 64: 10},
        lambda r, y: abs(r) + 0.01,
    ),
    "LOG": Fit(
        "(2 atanh(s) - 2 s) / s^3, of s^2",
        of_root(lambda s: 2 * (mp.atanh(s) - s) / s**3),
        0,
        0.02944,
        {32: 2, 64: 7},
        lambda z, y: z / 2,
    ),
    "SIN": Fit(
        "(sin(r) - r) / r^3, of r^2", of_root(lambda r: (mp.sin(r) - r) / r**3), 0, 0.62, {32: 2, 64: 5}, lambda z, y: z
    ),
    "COS": Fit(
        "(cos(r) - 1) / r^2, of r^2", of_root(lambda r: (mp.cos(r) - 1) / r**2), 0, 0.62, {32: 3, 64: 6}, lambda z, y: z
    ),
    "ATAN": Fit(
        "(atan(r) - r) / r^3, of r^2", of_root(lambda r: (mp.atan(r) - r) / r**3), 0, 1, {32: 7, 64: 19}, lambda z, y: z
    ),
    "ERF": Fit("erf(x) / x, of x^2", of_root(lambda x: mp.erf(x) / x), 0, 1, {32: 5, 64: 11}),
    "ERFCX": Fit("(1 + 2 x) erfcx(x), of (x - 3) / (x + 3)", scaled_erfc, -1, 1, {32: 10, 64: 23}),
    "ERF_TAIL": eighth_root("erfc(a)^(1/8)", mp.erfc, 1, 4, 6, lambda a: 1),
    "GELU_TAIL": eighth_root("Phi(-a)^(1/8)", lambda a: mp.ncdf(-a), 0, 5.8, 7, lambda a: a + 0.2),
    "TANH_GELU_TAIL": eighth_root("the same for gelu's tanh form", tanh_gelu_tail, 0, 5.3, 9, lambda a: a + 0.2),
    **bessel_fits("0", mp.mpf(0)),
    **bessel_fits("1", mp.mpf(1)),
    **bessel_fits("THIRD", mp.mpf(1) / 3),
}


def main() -> None:
    lines = [
        '"""Polynomials by the width of the float, constant term first. Written by tools/fit_polynomials.py."""',
        "",
        "# fmt: off",
    ]
    for name, fit in FITS.items():
        solved = {bits: fit.solve(degree) for bits, degree in fit.degrees.items()}
        errors = " and ".join(f"{error:.1e}" for _, error in solved.values())
        table = {
            bits: tuple(float(f"{t:.10g}") if bits == 32 else t for t in terms) for bits, (terms, _) in solved.items()
        }
        lines.append(f"# {fit.meaning}, on [{fit.low}, {fit.high}]; error {errors}")
        lines += textwrap.wrap(f"{name} = {table}", 120, subsequent_indent="    ")
    TARGET.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
