"""Winograd's minimal filtering along one axis, for three taps."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.polynomial import polynomial

from torchkiln.lowering.ir.scalar import Scalar, fma


def combination(factors: Sequence[float], values: Sequence[Scalar]) -> Scalar:
    terms = sorted(((float(f), v) for f, v in zip(factors, values, strict=False) if f), key=lambda term: term[0] != 1)
    (factor, value), *rest = terms
    total = value * factor
    for factor, value in rest:
        total = total + value if factor == 1 else total - value if factor == -1 else fma(value, factor, total)
    return total


@dataclass(frozen=True)
class Transform:
    """Evaluates at 0, at plus and minus each of `points`, and at infinity. With no points it does nothing."""

    points: tuple[float, ...]

    @property
    def outputs(self) -> int:
        return 2 * len(self.points) or 1

    @property
    def taps(self) -> int:
        return 3 if self.points else 1

    @property
    def size(self) -> int:
        return self.outputs + self.taps - 1

    @property
    def _roots(self) -> list[float]:
        return [0.0, *(sign * point for point in self.points for sign in (1, -1))]

    @property
    def filter_matrix(self) -> np.ndarray:
        if not self.points:
            return np.ones((1, 1))
        rows = [np.array([1, p, p * p]) / np.prod([p - q for q in self._roots if q != p]) for p in self._roots]
        return np.array([*rows, [0, 0, 1]])

    def of_filter(self, taps: Sequence[Scalar]) -> list[Scalar]:
        return [combination(row, taps) for row in self.filter_matrix]

    def of_input(self, pixels: Sequence[Scalar]) -> list[Scalar]:
        if not self.points:
            return list(pixels)

        def vanishing(points: Sequence[float]) -> Sequence[float]:
            """The coefficients, in x squared, of the polynomial with these roots and their negatives."""
            return list(polynomial.polyfromroots([point * point for point in points]))

        results = [combination(vanishing(self.points), pixels[::2])]
        for point in self.points:
            others = vanishing([other for other in self.points if other != point])
            even, odd = combination(others, pixels[2::2]), combination(others, pixels[1::2])
            results += [combination([1, sign * point], [even, odd]) for sign in (1, -1)]
        return [*results, combination(vanishing(self.points), pixels[1::2])]

    def of_output(self, products: Sequence[Scalar]) -> list[Scalar]:
        if not self.points:
            return list(products)
        pairs = list(zip(products[1:-1:2], products[2:-1:2], strict=True))
        even, odd = [a + b for a, b in pairs], [a - b for a, b in pairs]
        return [
            combination(
                [power == 0, power == self.outputs - 1, *(point**power for point in self.points)],
                [products[0], products[-1], *(odd if power % 2 else even)],
            )
            for power in range(self.outputs)
        ]


NONE = Transform(())
BY_TWO = Transform((1.0,))
BY_FOUR = Transform((0.625, 1.5))  # about a third of the rounding error of the usual 1 and 2
