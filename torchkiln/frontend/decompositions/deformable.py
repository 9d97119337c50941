"""torchvision's deformable convolution, as a gather of interpolated pixels and then a matrix product."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torchkiln.frontend.decompositions import decomposition


class _Corner(NamedTuple):
    """One of the four pixels around each sample. The last two fields are the share's derivatives by the offsets."""

    index: Tensor
    is_inside: Tensor
    share: Tensor
    by_y: Tensor
    by_x: Tensor


class _Samples:
    """Tensors are [batch, height, width, taps, offset groups, channels of a group], so that channels are innermost."""

    def __init__(self, image: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, geometry: tuple[Any, ...]) -> None:
        *steps, _, groups, use_mask = geometry
        self.dtype = torch.promote_types(image.dtype, torch.float32)
        self._split = groups, *weight.shape[2:]
        height, width = image.shape[2:]
        self.pixels = image.to(self.dtype).permute(0, 2, 3, 1).reshape(-1, image.shape[1] // groups)
        self.mask = self.arranged(mask) if use_mask else 1
        y, x = (self._places(offset, axis, image.shape[2 + axis], *steps[axis::2]) for axis in (0, 1))
        self.is_outside = (y <= -1) | (y >= height) | (x <= -1) | (x >= width)
        first = torch.arange(image.shape[0]).view(-1, 1, 1, 1, 1, 1) * height
        self.corners = []
        for down, right in itertools.product((0, 1), repeat=2):
            row, column = y.floor() + down, x.floor() + right
            is_inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
            pixel = (first + row.where(is_inside, 0).long()) * width + column.where(is_inside, 0).long()
            vertical, horizontal = 1 - (y - row).abs(), 1 - (x - column).abs()
            slopes = (2 * down - 1) * horizontal, (2 * right - 1) * vertical
            index = pixel[..., 0] * groups + torch.arange(groups)
            self.corners.append(_Corner(index, is_inside, vertical * horizontal, *slopes))

    def arranged(self, planes: Tensor) -> Tensor:
        """From [batch, groups * taps, height, width]."""
        return planes.to(self.dtype).unflatten(1, (self._split[0], -1)).permute(0, 3, 4, 2, 1).unsqueeze(-1)

    def _places(self, offset: Tensor, axis: int, size: int, stride: int, padding: int, dilation: int) -> Tensor:
        taps = self._split[1:]
        count = (size + 2 * padding - dilation * (taps[axis] - 1) - 1) // stride + 1
        torch._check(offset.shape[2 + axis] == count, lambda: "the offsets do not have the size of the result")
        starts = (torch.arange(count) * stride - padding).view(-1, *[1] * (4 - axis))
        tap = torch.arange(taps[0] * taps[1]).view(-1, 1, 1)
        return starts + (tap % taps[1] if axis else tap // taps[1]) * dilation + self.arranged(offset[:, axis::2])

    def interpolated(self, factor: str) -> Tensor:
        terms = (getattr(each, factor) * self.pixels[each.index].where(each.is_inside, 0) for each in self.corners)
        return sum(terms, next(terms))

    def values(self) -> Tensor:
        return self.interpolated("share").masked_fill(self.is_outside, 0)


def _by_group(columns: Tensor, groups: int) -> Tensor:
    """[batch, height, width, taps, weight groups, channels of a group]."""
    return columns.flatten(4).unflatten(4, (groups, -1))


def _filters(weight: Tensor, groups: int, dtype: torch.dtype) -> Tensor:
    """[groups, outputs of a group, taps, channels of a group]."""
    return weight.to(dtype).flatten(2).transpose(1, 2).unflatten(0, (groups, -1))


@decomposition("torchvision.deform_conv2d.default")
def deform_conv2d(image: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, *geometry: Any) -> Tensor:
    samples, groups = _Samples(image, weight, offset, mask, geometry), geometry[-3]
    columns, filters = _by_group(samples.values() * samples.mask, groups), _filters(weight, groups, samples.dtype)
    if groups == 1:
        result = F.linear(columns.flatten(3), filters[0].flatten(1))
    else:
        result = torch.einsum("bhwtgc,gotc->bhwgo", columns, filters).flatten(3)
    return (result + bias).permute(0, 3, 1, 2).to(image.dtype).contiguous()


@decomposition("torchvision._deform_conv2d_backward.default")
def deform_conv2d_backward(
    gradient: Tensor, image: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, *geometry: Any
) -> tuple[Tensor, ...]:
    samples, groups = _Samples(image, weight, offset, mask, geometry), geometry[-3]
    values, grouped = samples.values(), gradient.to(samples.dtype).unflatten(1, (groups, -1))
    of_weight = torch.einsum("bgohw,bhwtgc->goct", grouped, _by_group(values * samples.mask, groups))
    of_columns = torch.einsum("bgohw,gotc->bhwtgc", grouped, _filters(weight, groups, samples.dtype))
    of_columns = of_columns.reshape(values.shape)
    of_values = of_columns * samples.mask

    def planes(per_channel: Tensor) -> Tensor:
        return per_channel.sum(-1).permute(0, 4, 3, 1, 2).flatten(1, 2)

    of_offset = torch.stack([planes(of_values * samples.interpolated(slope)) for slope in ("by_y", "by_x")], 2)
    of_mask = planes(of_columns * values) if geometry[-1] else torch.zeros_like(mask)
    of_pixels = torch.zeros_like(samples.pixels)
    for corner in samples.corners:
        added = (of_values * corner.share).where(corner.is_inside, 0)
        of_pixels = of_pixels.index_add(0, corner.index.flatten(), added.flatten(0, 4))
    of_image = of_pixels.view(image.shape[0], *image.shape[2:], image.shape[1]).permute(0, 3, 1, 2)
    results = of_image, of_weight, of_offset, of_mask, gradient.sum((0, 2, 3))
    pairs = zip(results, (image, weight, offset, mask, bias), strict=True)
    return tuple(result.reshape(like.shape).to(like.dtype).contiguous() for result, like in pairs)
