"""Reductions over some axes of a shape, for patterns to build on."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torchkiln.lowering.ir.dtypes import DType
from torchkiln.lowering.ir.index import Size, product
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.scalar import Complex, Scalar, convert, reduce, scalar
from torchkiln.lowering.ir.tensor import Tensor, compute


def squared_magnitude(value: Any) -> Scalar:
    return value.real * value.real + value.imag * value.imag if isinstance(value, Complex) else value * value


class ReducedAxes:
    """The `axes` of `shape`; None or an empty list means all of them.

    Each reduction is a tensor of its own, with size 1 on those axes, so any position in `shape` can read it.
    """

    def __init__(self, shape: Sequence[Size], axes: int | Sequence[int] | None = None) -> None:
        listed = [axes] if isinstance(axes, int) else axes or range(len(shape))
        self.axes = sorted({axis % len(shape) for axis in listed}) if shape else []
        self.extents = [shape[axis] for axis in self.axes]
        self.shape = [1 if axis in self.axes else size for axis, size in enumerate(shape)]
        self.count = product(self.extents)

    def joined(self, outer: Sequence[Size], inner: Sequence[Size]) -> list[Size]:
        replacements = dict(zip(self.axes, inner, strict=True))
        return [replacements.get(axis, index) for axis, index in enumerate(outer)]

    def reduce(self, kind: Opcode, dtype: DType, term: Callable[..., Any]) -> Tensor:
        """Combines `term(*position)`, in `dtype`'s arithmetic type, which the result has."""
        dtype = dtype.arithmetic

        def element(*outer: Size) -> Any:
            return reduce(kind, self.extents, lambda *inner: convert(term(*self.joined(outer, inner)), dtype))

        return compute(self.shape, dtype, element)

    def map(self, rule: Callable[..., Any], *reduced: Tensor, dtype: DType | None = None) -> Tensor:
        return compute(self.shape, dtype or reduced[0].dtype, lambda *at: rule(*(t.at(*at) for t in reduced)))

    def mean(self, dtype: DType, term: Callable[..., Any]) -> Tensor:
        total = self.reduce(Opcode.ADD, dtype, term)
        return self.map(lambda value: value / scalar(self.count, total.dtype.real), total)

    def moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The mean, and the sum of squared distances from it."""
        mean = self.mean(x.dtype, x.at)
        return mean, self.reduce(Opcode.ADD, x.dtype.real, lambda *at: squared_magnitude(x.at(*at) - mean.at(*at)))

    def result(self, reduced: Tensor, shape: Sequence[Size]) -> Tensor:
        """`reduced` in `shape`, which either keeps the reduced axes or drops them."""
        if len(shape) == len(self.shape):
            return reduced

        def element(*at: Size) -> Any:
            kept = iter(at)
            return reduced.stored(*(0 if axis in self.axes else next(kept) for axis in range(reduced.rank)))

        return compute(shape, reduced.dtype, element)
