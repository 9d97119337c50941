"""Convolutions of any rank, transposed ones, and their gradients."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from torchkiln.lowering.ir.dtypes import DType
from torchkiln.lowering.ir.index import Size, ceildiv, clamp, fixed
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.products import Window, contract, convolve, windows_of
from torchkiln.lowering.ir.scalar import guard, reduce, scalar
from torchkiln.lowering.ir.tensor import Tensor, compute
from torchkiln.lowering.registry import Op, pattern


def _window(image: Tensor, filters: Tensor, groups: int, *geometry: Sequence[int]) -> Window:
    stride, padding, dilation = (tuple(g) * (image.rank - 2) if len(g) == 1 else tuple(g) for g in geometry)
    return Window(image, filters, stride, padding, dilation, groups)


def _without_idle_taps(window: Window, pixels: Sequence[Size]) -> tuple[Window, list[int]]:
    """Drops the taps that only ever meet padding, as on a small image. Also gives each axis's first tap."""
    firsts, counts, padding = [], [], []
    geometry = window.image.shape[2:], pixels, window.filters.shape[2:], window.stride, window.dilation, window.padding
    for size, outputs, taps, stride, dilation, before in zip(*geometry, strict=True):
        first, last = 0, taps - 1
        if isinstance(size, int) and isinstance(outputs, int) and isinstance(taps, int):
            first = clamp(ceildiv(before - (outputs - 1) * stride, dilation), 0, taps - 1)
            last = clamp((size - 1 + before) // dilation, first, taps - 1)
        firsts.append(first)
        counts.append(last - first + 1)
        padding.append(before - first * dilation)
    if tuple(counts) == window.filters.shape[2:]:
        return window, firsts

    def kept(output: Size, channel: Size, *tap: Size) -> Any:
        return window.filters.stored(output, channel, *(k + first for k, first in zip(tap, firsts, strict=True)))

    filters = compute([*window.filters.shape[:2], *counts], window.filters.dtype, kept)
    return dataclasses.replace(window, filters=filters, padding=tuple(padding), overhangs=True), firsts


def _direct(window: Window, shape: Sequence[Size], dtype: DType) -> Tensor:
    return convolve(_without_idle_taps(window, shape[2:])[0], shape, dtype)


def _transposed(window: Window, shape: Sequence[Size], dtype: DType) -> Tensor:
    """The filters are [C, K / groups, ...] here."""
    image, filters, taps = window.image, window.filters, window.filters.shape[2:]
    inputs, outputs = filters.shape[0] // window.groups, filters.shape[1]

    def source_channel(output: Size, channel: Size) -> Size:
        return output // outputs * inputs + channel

    if all(stride == 1 for stride in window.stride):

        def flipped(output: Size, channel: Size, *tap: Size) -> Any:
            mirrored = (size - 1 - k for k, size in zip(tap, taps, strict=True))
            return filters.stored(source_channel(output, channel), output % outputs, *mirrored)

        padding = tuple(d * (fixed(k) - 1) - p for k, d, p in zip(taps, window.dilation, window.padding, strict=True))
        turned = compute([shape[1], inputs, *taps], filters.dtype, flipped)
        overhangs = any(dilation > 1 for dilation in window.dilation)
        return _direct(
            Window(image, turned, window.stride, padding, window.dilation, window.groups, overhangs), shape, dtype
        )

    # Each pixel's contribution through each tap, which the output then gathers: no product with an inserted zero.
    rank = len(taps)

    def factors(position: Sequence[Size], inner: Sequence[Size]) -> tuple[Any, Any]:
        pixel, tap, output = position[1 : 1 + rank], position[1 + rank : -1], position[-1]
        channel = source_channel(output, inner[0])
        return image.at(position[0], channel, *pixel), filters.at(channel, output % outputs, *tap)

    spread = contract([shape[0], *image.shape[2:], *taps, shape[1]], dtype, [inputs], factors)
    geometry = list(zip(window.stride, window.dilation, window.padding, taps, image.shape[2:], strict=True))

    def element(batch: Size, output: Size, *at: Size) -> Any:
        def term(*steps: Size) -> Any:
            valid: Any = True
            pixel, tap = [], []
            for index, step, (stride, dilation, padding, size, length) in zip(at, steps, geometry, strict=True):
                tap.append((index + padding) % stride + step * stride if dilation == 1 else step)
                reach = index + padding - tap[-1] * dilation
                pixel.append(reach // stride)
                valid = valid & scalar(reach % stride).eq(0) & (pixel[-1] >= 0) & (pixel[-1] < length)
                valid = valid & ((dilation == 1 and size % stride == 0) or tap[-1] < size)
            return guard(valid, spread.at(batch, *pixel, *tap, output), 0)

        return reduce(Opcode.ADD, [ceildiv(k, s) if d == 1 else k for s, d, _, k, _ in geometry], term)

    return compute(shape, dtype.arithmetic, element)


def _filter_gradient(window: Window, gradient: Tensor, dtype: DType) -> Tensor:
    shape, (window, firsts) = window.filters.shape, _without_idle_taps(window, gradient.shape[2:])
    filters, read = window.filters, windows_of(window, gradient.shape[2:], summed=0)
    inputs, outputs = filters.shape[1], filters.shape[0] // window.groups

    def factors(position: Sequence[Size], inner: Sequence[Size]) -> tuple[Any, Any]:
        (*tap, channel, output), (batch, *pixel) = position, inner
        return read(batch, output // outputs * inputs + channel, pixel, tap), gradient.at(batch, output, *pixel)

    depth = [gradient.shape[0], *gradient.shape[2:]]
    summed = contract([*filters.shape[2:], inputs, filters.shape[0]], dtype, depth, factors)

    def element(output: Size, channel: Size, *tap: Size) -> Any:
        kept: Any = True
        position = [k - first for k, first in zip(tap, firsts, strict=True)]
        for index, size in zip(position, filters.shape[2:], strict=True):
            kept = kept & (index >= 0) & (index < size)
        return guard(kept, summed.at(*position, channel, output), 0)

    return compute(shape, dtype, element)


@pattern("aten.convolution", "aten._convolution")
def convolution(
    op: Op,
    image: Tensor,
    filters: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
    *_: Any,
) -> Tensor:
    window = _window(image, filters, groups, stride, padding, dilation)
    result = (_transposed if transposed else _direct)(window, op.shape, op.dtype)
    if bias is None:
        return result
    return compute(op.shape, op.dtype, lambda *at: result.at(*at) + bias.at(at[1]).to(result.dtype))


@pattern("aten.convolution_backward")
def convolution_backward(
    op: Op,
    gradient: Tensor,
    image: Tensor,
    filters: Tensor,
    bias_shape: Any,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
    wanted: list[bool],
) -> list[Tensor]:
    forward, backward = (_window(source, filters, groups, stride, padding, dilation) for source in (image, gradient))
    dtype, summed = gradient.dtype, [gradient.shape[0], *gradient.shape[2:]]
    return [
        (_direct if transposed else _transposed)(backward, image.shape, dtype),
        _filter_gradient(backward, image, dtype) if transposed else _filter_gradient(forward, gradient, dtype),
        compute(
            gradient.shape[1:2], dtype, lambda c: reduce(Opcode.ADD, summed, lambda n, *at: gradient.at(n, c, *at))
        ),
    ]
