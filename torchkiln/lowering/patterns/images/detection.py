"""torchvision's operators for boxes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from torchkiln.lowering.functions.floats import ceil, floor, trunc
from torchkiln.lowering.ir import dtypes
from torchkiln.lowering.ir.index import Size, clamp
from torchkiln.lowering.ir.program import checked_indices, require
from torchkiln.lowering.ir.routine import Routine
from torchkiln.lowering.ir.scalar import Scalar, maximum, minimum, scalar, where
from torchkiln.lowering.ir.tensor import Tensor, compute, permute
from torchkiln.lowering.patterns.lines import counted, stored_once
from torchkiln.lowering.patterns.matrices import Work
from torchkiln.lowering.patterns.movement.selection import count_true, true_places
from torchkiln.lowering.patterns.ordering.sorting import bisect, by_value, sorted_places
from torchkiln.lowering.registry import Op, pattern

_LARGEST_BIN = 1 << 14  # pixels; the work grows with its square
_LARGEST_FLOAT = 3.4028234663852886e38


@pattern("torchvision.nms")
def nms(op: Op, boxes: Tensor, scores: Tensor, threshold: Any) -> Tensor:
    order = sorted_places(by_value(scores, descending=True))
    return _chosen(op, order, _survivors(boxes, order, threshold, lambda _: scores.numel))


@pattern("torchkiln.nms_in_groups")
def nms_in_groups(op: Op, boxes: Tensor, scores: Tensor, groups: Tensor, threshold: Any) -> Tensor:
    count, order = scores.numel, sorted_places(by_value(scores, descending=True))
    ranks = sorted_places(by_value(_taken(groups, order)))
    by_group = stored_once(_taken(order, ranks))
    sorted_groups = stored_once(_taken(groups, by_group))

    def end(i: Size) -> Scalar:
        return bisect(count, lambda j: sorted_groups.at(j) > sorted_groups.at(i))

    survives = _survivors(boxes, by_group, threshold, end)
    with Routine([count]) as routine:
        by_score = routine.output([count], dtypes.bool_)
        routine.write(by_score, [ranks.at(*routine.position)], survives.at(*routine.position))
    return _chosen(op, order, by_score)


def _taken(values: Tensor, places: Tensor) -> Tensor:
    return compute(places.shape, values.dtype, lambda i: values.stored(places.at(i)))


def _chosen(op: Op, values: Tensor, flags: Tensor) -> Tensor:
    return _taken(values, true_places(flags, counted(count_true(flags), op.shape[0])))


def _survivors(boxes: Tensor, order: Tensor, threshold: Any, end_of: Callable[[Size], Any]) -> Tensor:
    """For each place of `order`, whether its box stays. A box suppresses later ones up to `end_of` its place."""
    count = order.numel
    corners = stored_once(compute([4, count], boxes.dtype.arithmetic, lambda side, i: boxes.at(order.at(i), side)))

    def overlap(i: Size, j: Size) -> Scalar:
        a, b = ([corners.at(side, box) for side in range(4)] for box in (i, j))
        sides = [minimum(a[axis + 2], b[axis + 2]) - maximum(a[axis], b[axis]) for axis in (0, 1)]
        width, height = (where(side > 0, side, 0) for side in sides)
        first, second = ((box[2] - box[0]) * (box[3] - box[1]) for box in (a, b))
        return width * height / (first + second - width * height)

    with Routine() as routine:
        kept = Work(routine, [count], dtypes.bool_, lambda _: True)
        with routine.loop(count) as i, routine.when(kept[i]):
            end = routine.bind(scalar(end_of(i))).as_index()
            kept.assign((), i + 1, end, lambda j: kept[j] & ~(overlap(i, j).to(dtypes.float64) > threshold))
    return kept.tensor


def _images_of(regions: Tensor, count: Size) -> Tensor:
    numbers = compute(regions.shape[:1], dtypes.int64, lambda i: regions.at(i, 0))
    return checked_indices(numbers, count, what="a region's image")


class _Bins:
    """How RoIAlign cuts regions into bins, and samples each bin on a grid."""

    def __init__(self, regions: Tensor, plane: Any, scale: Any, pooled: Any, ratio: int, is_aligned: bool) -> None:
        self.regions, self.plane, self.scale, self.pooled = regions, plane, scale, pooled
        self.ratio, self.is_aligned = ratio, is_aligned
        if ratio <= 0:
            for axis in (0, 1):
                message = "a region is too large, or not finite"
                require(regions.shape[:1], lambda i, axis=axis: self._span(i, axis)[1] <= _LARGEST_BIN, message)

    def _span(self, region: Size, axis: int) -> tuple[Scalar, Scalar]:
        """Where the first bin starts, and each bin's length."""
        start, end = (self.regions.at(region, side - axis) * self.scale - 0.5 * self.is_aligned for side in (2, 4))
        return start, (end - start if self.is_aligned else maximum(end - start, 1)) / self.pooled[axis]

    def _neighbours(self, at: Scalar, size: Size) -> list[tuple[Size, Scalar]]:
        inside = minimum(where(at > 0, at, 0), size - 1)
        low = floor(inside)
        place = low.to(dtypes.int64).as_index()
        return [(clamp(place, 0, size - 1), 1 - (inside - low)), (clamp(place + 1, 0, size - 1), inside - low)]

    def taps(self, routine: Routine, region: Size, bin_: tuple[Size, Size]) -> Iterator[list[tuple[Any, Any, Scalar]]]:
        """Opens the loops over a bin's samples, and gives the four pixels around a sample with their weights."""
        spans = [[routine.bind(each) for each in self._span(region, axis)] for axis in (0, 1)]
        grid = [where((step > 0) & (step <= _LARGEST_BIN), ceil(step), 0) for _, step in spans]
        grid = [scalar(self.ratio, each.dtype) for each in grid] if self.ratio > 0 else grid
        with routine.loop(grid[0]) as row, routine.loop(grid[1]) as column:
            y, x = (
                start + step * index + (scalar(sample, step.dtype) + 0.5) * step / count
                for (start, step), index, sample, count in zip(spans, bin_, (row, column), grid, strict=True)
            )
            with routine.when((y >= -1) & (y <= self.plane[0]) & (x >= -1) & (x <= self.plane[1])):
                pairs = itertools.product(self._neighbours(y, self.plane[0]), self._neighbours(x, self.plane[1]))
                share, bind = 1 / (grid[0] * grid[1]), routine.bind
                yield [(bind(scalar(i)), bind(scalar(j)), bind(a * b * share)) for (i, a), (j, b) in pairs]


@pattern("torchvision.roi_align")
def roi_align(op: Op, x: Tensor, regions: Tensor, scale: Any, height: Size, width: Size, *settings: Any) -> Tensor:
    images, channels = _images_of(regions, x.shape[0]), x.shape[1]
    require((), lambda: scalar(x.shape[2] * x.shape[3]) > 0, "the images are empty")
    bins, pixels = _Bins(regions, x.shape[2:], scale, (height, width), *settings), stored_once(permute(x, [0, 2, 3, 1]))
    with Routine([regions.shape[0], height, width]) as routine:
        region, row, column = routine.position
        image, sums = routine.bind(images.at(region)), Work(routine, [channels], x.dtype.arithmetic, lambda _: 0)
        for taps in bins.taps(routine, region, (row, column)):
            with routine.loop(channels, independent=True) as c:
                sums[c] = sum((weight * pixels.at(image, i, j, c) for i, j, weight in taps), sums[c])
    return permute(sums.tensor, [0, 3, 1, 2])


@pattern("torchvision._roi_align_backward")
def roi_align_backward(op: Op, gradient: Tensor, regions: Tensor, scale: Any, *rest: Any) -> Tensor:
    (count, channels, *plane), pooled = op.shape, rest[:2]
    images, bins = _images_of(regions, count), _Bins(regions, plane, scale, pooled, *rest[-2:])
    zeros = compute([count, *plane, channels], gradient.dtype.arithmetic, lambda *_: 0)
    with Routine([count]) as routine:
        (image,), sums = routine.position, routine.output(zeros.shape, zeros.dtype, initial=zeros)
        with routine.loop(regions.shape[0]) as region, routine.when(images.at(region).eq(image)):
            with routine.loop(pooled[0]) as row, routine.loop(pooled[1]) as column:
                for taps in bins.taps(routine, region, (row, column)):
                    with routine.loop(channels, independent=True) as c:
                        for i, j, weight in taps:
                            added = weight * gradient.at(region, c, row, column)
                            routine.write(sums, (image, i, j, c), routine.read(sums, image, i, j, c) + added)
    return permute(sums, [0, 3, 1, 2])


@pattern("torchvision.roi_pool")
def roi_pool(op: Op, x: Tensor, regions: Tensor, scale: Any, *pooled: Size) -> list[Tensor]:
    images, plane = _images_of(regions, x.shape[0]), x.shape[2:]

    def span(region: Size, axis: int, index: Size) -> tuple[Size, Size]:
        corners = (regions.at(region, side - axis) * scale for side in (2, 4))
        start, end = (trunc(at + where(at < 0, -0.5, scalar(0.5, at.dtype))) for at in corners)
        step = maximum(end - start + 1, 1) / pooled[axis]
        ends = floor(step * index) + start, ceil(step * (index + 1)) + start
        low, high = (routine.bind(minimum(where(at > 0, at, 0), plane[axis]).to(dtypes.int64)) for at in ends)
        return low.as_index(), (high - low).as_index()

    with Routine(op.shape) as routine:
        region, channel, *bin_ = routine.position
        (top, height), (left, width) = (span(region, axis, index) for axis, index in enumerate(bin_))
        best, place = Work(routine, [], x.dtype), Work(routine, [], dtypes.int32)
        best[()], place[()] = where((height > 0) & (width > 0), -_LARGEST_FLOAT, 0.0), -1
        with routine.loop(height) as i, routine.loop(width) as j:
            value = x.at(images.at(region), channel, top + i, left + j)
            with routine.when(value > best[()]):
                best[()], place[()] = value, (top + i) * plane[1] + left + j
    return [best.tensor, place.tensor]
