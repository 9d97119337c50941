"""Finding the 8-bit integers behind a product's operands.

Recognition goes by the arithmetic, not by op names, so every way to write a dequantization looks the same here.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from torchkiln.lowering.ir.dtypes import float32, int8, int32, int64, uint8
from torchkiln.lowering.ir.index import Var, product, variables_of
from torchkiln.lowering.ir.known import integer_bounds, precomputed
from torchkiln.lowering.ir.products import Contraction, convolve
from torchkiln.lowering.ir.rewrite import Rewriter, substitute
from torchkiln.lowering.ir.scalar import Scalar, const, loop_variables, node, reduction
from torchkiln.lowering.ir.tensor import Computed, Constant, Tensor

FEW_CHANNELS = 8  # too few for a copy to run along them
_LONGEST_SUM = (1 << 31) // (255 * 255)  # terms that cannot overflow an int32
_ZERO, _ONE, _NO_OFFSET = const(0, int32), const(1.0, float32), const(0.0, float32)


@dataclass(frozen=True)
class Affine:
    """(codes - zero) * scale + offset. `codes` reads int8 or uint8, and `zero` lies in that type's range."""

    codes: Scalar
    zero: Scalar = _ZERO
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
        return Affine(value) if value.op == "load" else None
    if not value.dtype.is_float and value.dtype.kind != "signed":
        return None
    if value.op == "load" and type(source := value.detail) is Computed:
        inner = affine_form(source.body, seen)
        return inner and inner.moved(Rewriter(dict(zip(source.axes, value.sizes, strict=True))))
    if value.op == "cast" and (value.dtype.is_float or not value.args[0].dtype.is_float):
        return affine_form(value.args[0], seen)
    if value.op == "sub" and (inner := affine_form(value.args[0], seen)) and inner == Affine(inner.codes):
        bounds, narrow = integer_bounds(value.args[1]), inner.codes.dtype
        fits = bounds and narrow.lowest <= bounds[0] and bounds[1] <= narrow.highest
        return replace(inner, zero=value.args[1].to(int32)) if fits else None
    if value.op in ("mul", "add") and value.dtype.is_float:
        for operand, other in (value.args, value.args[::-1]):
            if inner := affine_form(operand, seen):
                if value.op == "mul":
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


def _signed(form: Affine) -> Affine:
    if form.codes.dtype is int8:
        return form
    source = form.codes.detail
    if isinstance(source, Constant):
        flipped: Tensor = Constant((source.array ^ 0x80).view(np.int8))
    else:
        axes, position = loop_variables(source.shape)
        flipped = Computed(source.shape, axes, (source.stored(*position) ^ 0x80).bitcast(int8))
    return replace(form, codes=node("load", int8, sizes=form.codes.sizes, detail=flipped), zero=form.zero - 128)


def _is_factor(form: Affine | None, summed: set[object]) -> bool:
    """Whether its scale and zero point can be moved out of the sum."""
    return form is not None and not form.has_offset and summed.isdisjoint(form.scale.variables | form.zero.variables)


def _keep_together(codes: Scalar, summed: Var) -> None:
    """Asks for a layout in which neighbours along `summed` are neighbours in memory."""
    source = codes.detail
    if isinstance(source, Computed) and source.order is None and summed.extent >= FEW_CHANNELS:
        source.order = sorted(range(source.rank), key=lambda axis: summed in variables_of(codes.sizes[axis]))


def _matrices(plain: Contraction) -> tuple[IntegerProduct, Affine, Affine] | None:
    right = affine_form(plain.right)
    left = right and affine_form(plain.left)
    if not (left and right and _is_factor(left, set(plain.depth)) and _is_factor(right, set(plain.depth))):
        return None
    right, zero = _signed(right), precomputed(left.zero)
    for summed in plain.depth[-1:]:
        _keep_together(left.codes, summed)
    factors = left.codes.to(int32) - zero, right.codes.to(int32)
    sums = Contraction(plain.shape, plain.axes, plain.depth, *factors, plain.column)
    return IntegerProduct(sums, left.codes, zero, right.codes), left, right


def _convolution(plain: Contraction) -> tuple[IntegerProduct, Affine, Affine] | None:
    window = plain.window
    assert window is not None
    (pixels, pixel), (taps, tap) = (loop_variables(tensor.shape) for tensor in (window.image, window.filters))
    right = affine_form(window.filters.stored(*tap))
    left = right and affine_form(window.image.stored(*pixel))
    if not (left and right and _is_factor(left, set(pixels[1:])) and _is_factor(right, set(taps[1:]))):
        return None
    right = _signed(right)
    _keep_together(left.codes, pixels[1])
    filters = Computed(window.filters.shape, taps, right.codes)
    centred = Computed(window.image.shape, pixels, left.codes.to(int32) - left.zero)
    sums = convolve(replace(window, image=centred, filters=filters), plain.shape, int32)
    assert isinstance(sums, Contraction)
    image = Computed(window.image.shape, pixels, left.codes)
    in_product = Rewriter({pixels[0]: sums.position[0], taps[0]: sums.position[1]})
    left, right = left.moved(in_product), right.moved(in_product)
    result = IntegerProduct(sums, None, precomputed(left.zero), sums.right.args[0])
    result.window = replace(window, image=image, filters=filters)
    return result, left, right


def in_integers(plain: Tensor) -> Tensor:
    """An equal tensor that sums in int32, if `plain` is a product of two dequantized operands; else `plain`."""
    if type(plain) is not Contraction or plain.dtype not in (float32, int32, int64):
        return plain
    terms = product(axis.extent for axis in plain.depth)
    if not isinstance(terms * plain.shape[plain.column], int) or (terms > _LONGEST_SUM and plain.dtype is not int32):
        return plain
    found = _convolution(plain) if plain.window else _matrices(plain)
    if found is None:
        return plain
    sums, left, right = found
    total = sums.stored(*sums.position)
    if (weight_zero := precomputed(right.zero)) is not _ZERO:
        shape = [size if axis in sums.left.variables else 1 for axis, size in zip(sums.axes, sums.shape, strict=True)]
        row_sums = reduction("add", sums.depth, [axis.extent for axis in sums.depth], sums.left)
        total = total - weight_zero * _with_own_axes(shape, sums, row_sums).stored(*sums.position)
    value = total.to(plain.dtype)
    if plain.dtype.is_float:
        value = value * precomputed(left.scale * right.scale)
    return _with_own_axes(list(sums.shape), sums, value)


def _with_own_axes(shape: list[object], like: Computed, body: Scalar) -> Computed:
    axes, position = loop_variables(shape)
    return Computed(shape, axes, substitute(body, dict(zip(like.axes, position, strict=True))))
