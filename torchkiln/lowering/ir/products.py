"""Tensors that a CPU target has kernels of its own for. Each keeps a plain definition, which is right anywhere."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torchkiln.lowering.ir.dtypes import DType
from torchkiln.lowering.ir.forms import Padding, compute_as
from torchkiln.lowering.ir.index import Size, Var, estimate, larger, named
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.scalar import Scalar, const, guard, loop_variables, reduce, reduction
from torchkiln.lowering.ir.tensor import Computed, Tensor, compute

_MANY_CHANNELS = 8


@dataclass(frozen=True)
class Window:
    """A convolution of `image` [N, C, ...] with `filters` [K, C / groups, ...]. `padding` goes before each axis."""

    image: Tensor
    filters: Tensor
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    overhangs: bool = False  # whether windows may pass the image's end though `padding` is zero


class Contraction(Computed):
    """The sum of `left * right` over `depth`. Axis `column` is one that only `right` depends on, where there is one."""

    def __init__(
        self, shape: Sequence[Size], axes: Sequence[Var], depth: Sequence[Var], left: Scalar, right: Scalar, column: int
    ) -> None:
        super().__init__(shape, axes, reduction(Opcode.ADD, depth, [axis.extent for axis in depth], left * right))
        self.depth = tuple(axis for axis in depth if axis.extent != 1)
        self.left, self.right, self.column = left, right, column
        self.window: Window | None = None

    def parts(self) -> list[Tensor]:
        return [*super().parts(), *((self.window.image, self.window.filters) if self.window else ())]


@dataclass
class Epilogue:
    """A stored tensor that is computed from a product's elements as they leave its kernel."""

    product: Computed
    load: Scalar  # how the tensor's body reads the product
    position: list[Size]  # the tensor's position, in the product's axes
    order: list[int]  # the tensor's axes, outermost first, in the order that the product writes them


def contract(
    shape: Sequence[Size],
    dtype: DType,
    depth: Sequence[Size],
    factors: Callable[[Sequence[Size], Sequence[Size]], tuple[Any, Any]],
    column: int = -1,
) -> Tensor:
    """Sums the product of `factors(position, depth_position)`, in `dtype`'s arithmetic type, which the result has.

    The second factor is the weight-like one, and the first must not depend on axis `column`.
    """
    dtype, shape, depth = dtype.arithmetic, [named(size) for size in shape], [named(size) for size in depth]

    def term(position: Sequence[Size], inner: Sequence[Size]) -> Any:
        left, right = factors(position, inner)
        return left.to(dtype) * right.to(dtype)

    if dtype.is_complex or 0 in shape or 0 in depth or not shape:
        return compute(shape, dtype, lambda *at: reduce(Opcode.ADD, depth, lambda *inner: term(at, inner)))
    (axes, position), (depth_axes, inner) = loop_variables(shape), loop_variables(depth)
    left, right = factors(position, inner)
    return Contraction(shape, axes, depth_axes, left.to(dtype), right.to(dtype), column % len(shape))


def padded_at(image: Tensor, position: Sequence[Size]) -> Any:
    """An element of `image` [N, C, ...], or zero outside it."""
    inside: Any = True
    for index, size in zip(position[2:], image.shape[2:], strict=True):
        inside = inside & (index >= 0) & (index < size)
    return guard(inside, image.at(*position), 0)


def padding_of(window: Window, pixels: Sequence[Size]) -> Padding:
    """The image with at least the zeros that `pixels` outputs need."""
    after: list[Size] = []
    geometry = window.image.shape[2:], pixels, window.filters.shape[2:], window.stride, window.dilation, window.padding
    for size, outputs, taps, stride, dilation, before in zip(*geometry, strict=True):
        missing = (outputs - 1) * stride + (taps - 1) * dilation + 1 - before - size
        # Windows that do not overhang fit an image with equal margins, which is simpler where sizes are dynamic.
        after.append(larger(missing, 0) if window.overhangs or isinstance(missing, int) else max(before, 0))
    return Padding(window.image, [0, 0, *window.padding], [0, 0, *after], const(0, window.image.dtype))


def windows_of(window: Window, pixels: Sequence[Size], summed: int = 1) -> Callable[..., Any]:
    """Gives `read(batch, channel, pixel, tap)`, on a copy of the image with the zeros that `pixels` outputs need.

    The product sums over the image's axis `summed`: 1 for its channels, 0 for its batch.
    """
    image, taps = window.image, window.filters.shape[2:]

    def source(pixel: Sequence[Size], tap: Sequence[Size]) -> list[Size]:
        return [at * s + k * d for at, k, s, d in zip(pixel, tap, window.stride, window.dilation, strict=True)]

    needed = [last + 1 for last in source([n - 1 for n in pixels], [n - 1 for n in taps])]
    # Without padding, a convolution's result is defined to fit; a negative padding crops.
    if any(window.padding) or window.overhangs:

        def element(batch: Size, channel: Size, *at: Size) -> Any:
            return padded_at(image, [batch, channel, *(i - p for i, p in zip(at, window.padding, strict=True))])

        form = None if image.dtype.is_complex else padding_of(window, pixels)
        padded = compute_as(form, [*image.shape[:2], *needed], image.dtype.arithmetic, element)
        if isinstance(padded, Computed) and padded is not image and estimate(image.shape[1]) >= _MANY_CHANNELS:
            padded.order = [1 - summed, *range(2, image.rank), summed]
    else:
        padded = image
    return lambda batch, channel, pixel, tap: padded.at(batch, channel, *source(pixel, tap))


def convolve(window: Window, shape: Sequence[Size], dtype: DType) -> Tensor:
    """The convolution, without bias, cut to `shape`."""
    filters, read = window.filters, windows_of(window, shape[2:])
    inputs, outputs = filters.shape[1], filters.shape[0] // window.groups

    def factors(position: Sequence[Size], inner: Sequence[Size]) -> tuple[Any, Any]:
        (batch, output, *pixel), (*tap, channel) = position, inner
        return read(batch, output // outputs * inputs + channel, pixel, tap), filters.at(output, channel, *tap)

    result = contract(shape, dtype, [*filters.shape[2:], inputs], factors, column=1)
    if isinstance(result, Contraction):
        result.window = window
    return result
