"""The 8-bit integers behind a value, and products that sum them.

Recognition goes by the arithmetic, not by op names, so every way to write a dequantization looks the same here.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from torchkiln.lowering.ir.dtypes import float32, int8, int32, uint8
from torchkiln.lowering.ir.index import Size, Var
from torchkiln.lowering.ir.known import integer_bounds
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.products import Contraction
from torchkiln.lowering.ir.rewrite import Rewriter
from torchkiln.lowering.ir.scalar import Scalar, const
from torchkiln.lowering.ir.tensor import Computed, Constant, tensor_of

FEW_CHANNELS = 8  # too few for a copy to run along them
NO_ZERO_POINT, _ONE, _NO_OFFSET = const(0, int32), const(1.0, float32), const(0.0, float32)


@dataclass(frozen=True)
class Affine:
    """(codes - zero) * scale + offset. `codes` reads int8 or uint8, and `zero` lies in that type's range."""

    codes: Scalar
    zero: Scalar = NO_ZERO_POINT
    scale: Scalar = _ONE
    offset: Scalar = _NO_OFFSET

    def moved(self, rewrite: Rewriter) -> Affine:
        return Affine(*map(rewrite, (self.codes, self.zero, self.scale, self.offset)))

    def scaled(self, factor: Scalar) -> Affine:
        offset = self.offset * factor if self.has_offset else self.offset
        return replace(self, scale=self.scale * factor, offset=offset)

    @property
    def has_offset(self) -> bool:
        return self.offset is not _NO_OFFSET


def affine_form(value: Scalar, seen: dict[Scalar, Affine | None] | None = None) -> Affine | None:
    seen = {} if seen is None else seen
    if value not in seen:
        seen[value] = _affine_form(value, seen)
    return seen[value]


def _affine_form(value: Scalar, seen: dict[Scalar, Affine | None]) -> Affine | None:
    if value.dtype in (int8, uint8):
        return Affine(value) if value.op is Opcode.LOAD else None
    if not value.dtype.is_float and value.dtype.kind != "signed":
        return None
    if value.op is Opcode.LOAD and type(source := tensor_of(value)) is Computed:
        inner = affine_form(source.body, seen)
        return inner and inner.moved(Rewriter(dict(zip(source.axes, value.sizes, strict=True))))
    if value.op is Opcode.CAST and (value.dtype.is_float or not value.args[0].dtype.is_float):
        return affine_form(value.args[0], seen)
    if value.op is Opcode.SUB and (inner := affine_form(value.args[0], seen)) and inner == Affine(inner.codes):
        bounds, narrow = integer_bounds(value.args[1]), inner.codes.dtype
        fits = bounds and narrow.lowest <= bounds[0] and bounds[1] <= narrow.highest
        return replace(inner, zero=value.args[1].to(int32)) if fits else None
    if value.op in (Opcode.MUL, Opcode.ADD) and value.dtype.is_float:
        for operand, other in (value.args, value.args[::-1]):
            if inner := affine_form(operand, seen):
                if value.op is Opcode.MUL:
                    return inner.scaled(other.to(float32))
                return None if inner.has_offset else replace(inner, offset=other.to(float32))
    return None


class IntegerProduct(Contraction):
    """The int32 sum of `(codes - zero) * weights`, whose weights are int8.

    In a convolution, `window` has the unpadded codes and the weights, and `codes` is None.
    """

    def __init__(self, plain: Contraction, codes: Scalar | None, zero: Scalar, weights: Scalar) -> None:
        super().__init__(plain.shape, plain.axes, plain.depth, plain.left, plain.right, plain.column)
        self.codes, self.zero, self.weights = codes, zero, weights


RUN = 32  # activations that share a scale, where they are rounded


@dataclass(frozen=True, eq=False)
class NarrowMatrix:
    """Constant weights `(codes - lowest) * scales + offsets`, where `codes - lowest` is unsigned, of `bits`."""

    key: Hashable
    codes: np.ndarray  # [column, run, step]; for a stack of experts, these arrays have that axis first
    lowest: int
    bits: int
    scales: np.ndarray  # [column, run], as `offsets`
    offsets: np.ndarray
    source: tuple[Constant, tuple[int, int]] | None  # the codes as a matrix, and its axes of columns and of depth

    @functools.cached_property
    def steady_offset(self) -> float | None:
        """The offset in scales, if it is the usual one everywhere and a column has one scale."""
        middle = -(1 << self.bits - 1)
        is_steady = (self.scales == self.scales[..., :1]).all() and (self.offsets == self.scales * middle).all()
        return middle if is_steady else None


class RoundedProduct(Contraction):
    """A product with `matrices` side by side, whose left operand a kernel may round to a byte for each element."""

    def __init__(
        self,
        shape: Sequence[Size],
        axes: Sequence[Var],
        depth: Var,
        left: Scalar,
        right: Scalar,
        matrices: Sequence[NarrowMatrix],
        expert: Scalar | None = None,
    ) -> None:
        super().__init__(shape, axes, [depth], left, right, len(shape) - 1)
        self.matrices = tuple(matrices)
        self.expert = expert  # of a row, if the one matrix is a stack
