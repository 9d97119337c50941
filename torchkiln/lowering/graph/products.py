"""Tensors that a CPU target has kernels of its own for. Each keeps a plain definition, which is right anywhere."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torchkiln.lowering.graph import dtypes
from torchkiln.lowering.graph.dtypes import DType
from torchkiln.lowering.graph.index import Size, Var, named
from torchkiln.lowering.graph.scalar import Scalar, guard, loop_variables, reduce, reduction
from torchkiln.lowering.graph.tensor import Computed, Tensor, compute


@dataclass(frozen=True)
class Window:
    """A convolution of `image` [N, C, ...] with `filters` [K, C / groups, ...]. `padding` goes before each axis."""

    image: Tensor
    filters: Tensor
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int


class Contraction(Computed):
    """The sum of `left * right` over `depth`. Axis `column` is one that only `right` depends on, where there is one."""

    def __init__(
        self, shape: Sequence[Size], axes: Sequence[Var], depth: Sequence[Var], left: Scalar, right: Scalar, column: int
    ) -> None:
        super().__init__(shape, axes, reduction("add", depth, [axis.extent for axis in depth], left * right))
        self.depth = tuple(axis for axis in depth if axis.extent != 1)
        self.left, self.right, self.column = left, right, column
        self.window: Window | None = None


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
        return compute(shape, dtype, lambda *at: reduce("add", depth, lambda *inner: term(at, inner)))
    (axes, position), (depth_axes, inner) = loop_variables(shape), loop_variables(depth)
    left, right = factors(position, inner)
    return Contraction(shape, axes, depth_axes, left.to(dtype), right.to(dtype), column % len(shape))


def padded_at(image: Tensor, position: Sequence[Size], leading: int = 2) -> Any:
    """An element of `image`, or zero where an axis after the `leading` ones is out of range."""
    inside: Any = True
    for index, size in zip(position[leading:], image.shape[leading:], strict=True):
        inside = inside & (index >= 0) & (index < size)
    return guard(inside, image.at(*position), 0)


def convolve(window: Window, shape: Sequence[Size], dtype: DType) -> Tensor:
    """The convolution, without bias, cut to `shape`."""
    image, filters = window.image, window.filters
    inputs, outputs = filters.shape[1], filters.shape[0] // window.groups

    def factors(position: Sequence[Size], inner: Sequence[Size]) -> tuple[Any, Any]:
        (batch, output, *pixel), (*tap, channel) = position, inner
        geometry = zip(pixel, tap, window.stride, window.dilation, window.padding, strict=True)
        source = [at * stride + k * dilation - padding for at, k, stride, dilation, padding in geometry]
        return padded_at(image, [batch, output // outputs * inputs + channel, *source]), filters.at(output, channel, *tap)

    result = contract(shape, dtype, [*filters.shape[2:], inputs], factors, column=1)
    if isinstance(result, Contraction):
        result.window = window
    return result


class Attention(Computed):
    """softmax(scale * query @ key^T + bias) @ value, all [..., length, features]; a row with no key left is zero.

    `bias` has the scores' shape, and is -inf where a key is masked. With `causal`, query i sees keys 0 to i.
    """

    def __init__(
        self, plain: Computed, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: Any, causal: bool
    ) -> None:
        super().__init__(plain.shape, plain.axes, plain.body)
        assert plain.dtype is dtypes.float32
        self.query, self.key, self.value, self.bias, self.scale, self.causal = query, key, value, bias, scale, causal
