"""Pooling in one to three dimensions. Gradients are gathers, so they vectorise over channels as the poolings do."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torchkiln.lowering.ir import dtypes
from torchkiln.lowering.ir.backend import is_portable, widest_float
from torchkiln.lowering.ir.forms import Padding, Pooling, compute_as
from torchkiln.lowering.ir.index import Size, ceildiv, clamp, estimate, fixed, flatten, larger, product, smaller
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.program import checked_indices, require
from torchkiln.lowering.ir.rewrite import substitute
from torchkiln.lowering.ir.scalar import Scalar, identity, maximum, reduce, scalar, where
from torchkiln.lowering.ir.tensor import Computed, Tensor, cast, compute, kept, reshape
from torchkiln.lowering.patterns.movement.scatter import scatter_into
from torchkiln.lowering.registry import Op, pattern

_LONG_WINDOW = 5


@dataclass(frozen=True)
class Sliding:
    """An axis of `size` under `count` evenly spaced windows."""

    size: Size
    count: Size
    kernel: Size
    stride: Size
    padding: Size
    dilation: Size = 1
    counts_padding: bool = False

    def start(self, window: Size) -> Size:
        return window * self.stride - self.padding

    def taps(self, window: Size) -> Size:
        return self.kernel

    def divisor(self, window: Size) -> Size:
        margin = self.padding if self.counts_padding else 0
        return smaller(self.start(window) + self.kernel, self.size + margin) - larger(self.start(window), -margin)

    def overlap(self, at: Size) -> Size:
        """How many windows, counted down from `last_window`, may hold position `at`."""
        return ceildiv((self.kernel - 1) * self.dilation + 1, self.stride)

    def last_window(self, at: Size) -> Size:
        return (at + self.padding) // self.stride


@dataclass(frozen=True)
class Adaptive:
    """An axis of `size` under `count` windows that differ in length."""

    size: Size
    count: Size
    dilation: Size = 1

    def start(self, window: Size) -> Size:
        return window * self.size // self.count

    def taps(self, window: Size) -> Size:
        if isinstance(self.size, int) and isinstance(self.count, int):
            return max((fixed(self.divisor(each)) for each in range(self.count)), default=0)
        return (self.size - 1) // self.count + 2

    def divisor(self, window: Size) -> Size:
        return ceildiv((window + 1) * self.size, self.count) - self.start(window)

    def overlap(self, at: Size) -> Size:
        return self.count // self.size + 2

    def last_window(self, at: Size) -> Size:
        return ceildiv((at + 1) * self.count, self.size) - 1


Axis = Sliding | Adaptive

# For the indices that a max pooling has made, the windows that they are known to lie in.
_windows_of: weakref.WeakKeyDictionary[Tensor, list[Axis]] = weakref.WeakKeyDictionary()


def _dimensions(op: Op) -> int:
    return int(op.packet.split("pool")[1][0])


def _sliding(op: Op, x: Tensor, pooled: Sequence[Size], *settings: Any, counts_padding: bool = False) -> list[Axis]:
    """`settings` are the kernel, stride, padding and dilation as PyTorch takes them."""
    count = _dimensions(op)
    lists = [list(each) if isinstance(each, (list, tuple)) else [each] for each in settings]
    kernel, stride, padding, dilation = (each * count if len(each) == 1 else each for each in lists)
    rows = zip(x.shape[-count:], pooled[-count:], kernel, stride or kernel, padding, dilation, strict=True)
    return [replace(Sliding(*row), counts_padding=counts_padding) for row in rows]


def _adaptive(op: Op, x: Tensor, pooled: Sequence[Size]) -> list[Axis]:
    def axis(size: Size, count: Size) -> Axis:
        if (
            count == 1
            or size == count
            or (isinstance(size, int) and isinstance(count, int) and size % (count or 1) == 0)
        ):
            length = 1 if size == count else size // count
            return Sliding(size, count, length, larger(length, 1), 0)
        return Adaptive(size, count)

    count = _dimensions(op)
    require((), lambda: product(x.shape[-count:]) > 0, "adaptive pooling needs an input that is not empty")
    return list(map(axis, x.shape[-count:], pooled[-count:]))


def _holds(axis: Axis, window: Size, at: Size) -> Any:
    """Whether `at`, which is not before the window's start, is a real position in the window."""
    if isinstance(axis, Adaptive):
        return at - axis.start(window) < axis.divisor(window)
    return (at >= 0) & (at < axis.size)


def _over_window(
    kind: Opcode, axes: Sequence[Axis], at: Sequence[Size], term: Callable[..., Any], repeats: bool
) -> Any:
    """Reduces `term(position)` over a window. With `repeats`, a tap outside may count as the nearest one inside."""
    leading, windows = at[: -len(axes)], at[-len(axes) :]

    def body(*taps: Size) -> Any:
        position = list(leading)
        inside: Any = True
        for axis, window, tap in zip(axes, windows, taps, strict=True):
            source = axis.start(window) + tap * axis.dilation
            position.append(clamp(source, 0, axis.size - 1))
            if not (repeats and isinstance(axis, Sliding) and axis.dilation == 1):
                inside = inside & _holds(axis, window, source)
        value = term(position)
        return where(inside, value, identity(kind, value.dtype) if repeats else 0)

    return reduce(kind, [axis.taps(window) for axis, window in zip(axes, windows, strict=True)], body)


def _place_dtype(plane: Sequence[Size]) -> dtypes.DType:
    """Narrow places take half the memory and fill a vector as floats do."""
    count = product(plane)
    return dtypes.int32 if isinstance(count, int) and count < 1 << 30 else dtypes.int64


def _as_named_op(kind: Opcode, x: Tensor, axes: Sequence[Axis]) -> Pooling | None:
    """For portable linalg, where the windows are evenly spaced. A single window is a plain reduction."""
    even = [axis for axis in axes if isinstance(axis, Sliding) and axis.stride != 0]
    settings = [size for axis in even for size in (axis.kernel, axis.stride, axis.padding, axis.dilation)]
    if not is_portable() or len(even) < len(axes) or not all(isinstance(size, int) for size in settings):
        return None
    if all(axis.count == 1 for axis in even) or not (
        x.dtype.is_float and x.dtype.arithmetic in (dtypes.float32, widest_float())
    ):
        return None

    def after(axis: Sliding) -> Size:
        missing = axis.start(axis.count - 1) + (axis.kernel - 1) * axis.dilation + 1 - axis.size
        return larger(missing, 0) if isinstance(missing, int) else axis.padding + axis.stride - 1

    leading = [0] * (x.rank - len(even))
    before, behind = [*leading, *(axis.padding for axis in even)], [*leading, *map(after, even)]
    kernel, stride, dilation = (
        [fixed(getattr(axis, name)) for axis in even] for name in ("kernel", "stride", "dilation")
    )
    return Pooling(kind, Padding(x, before, behind, identity(kind, x.dtype.arithmetic)), kernel, stride, dilation)


def _maxima(x: Tensor, shape: Sequence[Size], axes: Callable[[Sequence[Size]], Sequence[Axis]]) -> Tensor:
    """Large windows that overlap are taken an axis at a time, so that they share their work."""
    first, *rest = axes([0] * len(shape))

    def whole(*at: Size) -> Any:
        return _over_window(Opcode.MAX, axes(at), at, lambda p: x.at(*p), True)

    if form := _as_named_op(Opcode.MAX, x, [first, *rest]):
        return cast(compute_as(form, shape, x.dtype.arithmetic, whole), x.dtype)
    if (
        not rest
        or not isinstance(first, Sliding)
        or estimate(first.kernel) < max(_LONG_WINDOW, 2 * estimate(first.stride))
    ):
        return compute(shape, x.dtype, whole)
    lead = len(shape) - len(rest)

    def down(*at: Size) -> Any:
        return _over_window(Opcode.MAX, [first], at[:lead], lambda p: x.at(*p, *at[lead:]), True)

    columns = kept(compute([*shape[:lead], *x.shape[lead:]], x.dtype, down))
    return _maxima(columns, shape, lambda at: axes(at)[1:])


def _max_pool(op: Op, x: Tensor, axes: Callable[[Sequence[Size]], Sequence[Axis]]) -> Tensor | list[Tensor]:
    values = _maxima(x, op.shape, axes)
    if len(op.shapes) == 1:
        return values
    plane = x.shape[-_dimensions(op) :]
    narrow = _place_dtype(plane)

    def place(*at: Size) -> Scalar:
        # PyTorch names the first maximum, or the last NaN.
        def rank(position: Sequence[Size]) -> Scalar:
            value, offset = x.at(*position), scalar(flatten(position[-len(plane) :], plane), narrow)
            return where(value.ne(value), -1 - offset, where(value.eq(values.at(*at)), offset, narrow.highest))

        best = _over_window(Opcode.MIN, axes(at), at, rank, True)
        return maximum(best, -1 - best)

    indices = cast(compute(op.shape, narrow, place), dtypes.int64)
    _windows_of[indices] = list(axes([0] * len(op.shape)))
    return [values, indices]


def _divisor(axes: Sequence[Axis], windows: Sequence[Size], override: int | None) -> Size:
    return override or product(axis.divisor(window) for axis, window in zip(axes, windows, strict=True))


def _average_pool(op: Op, x: Tensor, axes: Sequence[Axis], override: int | None = None) -> Tensor:
    def summed(*at: Size) -> Any:
        return _over_window(Opcode.ADD, axes, at, lambda position: x.at(*position), False)

    form = _as_named_op(Opcode.ADD, x, axes)
    total_at = compute_as(form, op.shape, x.dtype.arithmetic, summed).at if form else summed

    def element(*at: Size) -> Any:
        total = total_at(*at)
        divisor = scalar(_divisor(axes, at[-len(axes) :], override), total.dtype.real)
        return total / divisor

    return compute(op.shape, x.dtype, element)


def _gathered(x: Tensor, axes: Sequence[Axis], term: Callable[..., Any]) -> Tensor:
    """Sums `term(at, pooled position)` over the windows that span each position of `x`."""

    def element(*at: Size) -> Any:
        leading, places = at[: -len(axes)], at[-len(axes) :]

        def body(*steps: Size) -> Any:
            pooled = list(leading)
            spans: Any = True
            for axis, place, step in zip(axes, places, steps, strict=True):
                window = axis.last_window(place) - step
                length = (axis.kernel - 1) * axis.dilation + 1 if isinstance(axis, Sliding) else axis.divisor(window)
                spans = spans & (window >= 0) & (window < axis.count) & (place - axis.start(window) < length)
                pooled.append(clamp(window, 0, axis.count - 1))
            return where(spans, term(at, pooled), 0)

        return reduce(Opcode.ADD, [axis.overlap(place) for axis, place in zip(axes, places, strict=True)], body)

    return compute(x.shape, x.dtype, element)


def _scattered_gradient(gradient: Tensor, x: Tensor, indices: Tensor, plane: Sequence[Size]) -> Tensor:
    """For indices from elsewhere, which may name any place of the plane."""
    lead, places = x.rank - len(plane), checked_indices(indices, product(plane), what="a pooling index")
    zeros = compute([*x.shape[:lead], product(plane)], x.dtype.arithmetic, lambda *_: 0)
    pooled = range(lead, x.rank)
    sums = scatter_into(
        zeros, gradient.shape, pooled, lambda *at: [*at[:lead], places.at(*at)], gradient.at, Opcode.ADD
    )
    return reshape(sums, x.shape)


def _max_gradient(gradient: Tensor, x: Tensor, indices: Tensor, axes: Sequence[Axis]) -> Tensor:
    plane = x.shape[-len(axes) :]
    if _windows_of.get(indices) != list(axes):
        return _scattered_gradient(gradient, x, indices, plane)
    narrow = _place_dtype(plane)

    def place(pooled: Sequence[Size]) -> Scalar:
        """From before it was widened, if we made it, so that the wide indices need not be stored."""
        if isinstance(indices, Computed) and indices.body.op is Opcode.CAST and indices.body.args[0].dtype is narrow:
            return substitute(indices.body.args[0], dict(zip(indices.axes, pooled, strict=True)))
        return indices.at(*pooled).to(narrow)

    def term(at: Sequence[Size], pooled: Sequence[Size]) -> Any:
        chosen = place(pooled).eq(scalar(flatten(at[-len(axes) :], plane), narrow))
        return where(chosen, gradient.at(*pooled), 0)

    return _gathered(x, axes, term)


def _average_gradient(gradient: Tensor, x: Tensor, axes: Sequence[Axis], override: int | None = None) -> Tensor:
    def term(at: Sequence[Size], pooled: Sequence[Size]) -> Any:
        divisor = _divisor(axes, pooled[-len(axes) :], override)
        return gradient.at(*pooled) / scalar(divisor, gradient.dtype.arithmetic.real)

    return _gathered(x, axes, term)


def _each(*names: str, dimensions: str = "123") -> list[str]:
    return [f"aten.{name.format(count)}" for name in names for count in dimensions]


@pattern(*_each("max_pool{}d", "max_pool{}d_with_indices"))
def max_pool(op: Op, x: Tensor, kernel: Any, stride: Any, padding: Any, dilation: Any, *_: Any) -> Any:
    return _max_pool(op, x, lambda _: _sliding(op, x, op.shape, kernel, stride, padding, dilation))


@pattern(*_each("adaptive_max_pool{}d"))
def adaptive_max_pool(op: Op, x: Tensor, *_: Any) -> Any:
    axes = _adaptive(op, x, op.shape)
    return _max_pool(op, x, lambda _: axes)


@pattern(*_each("fractional_max_pool{}d", dimensions="23"))
def fractional_max_pool(op: Op, x: Tensor, kernel: list[int], _: Any, samples: Tensor) -> Any:
    def axis(at: Sequence[Size], number: int) -> Axis:
        size, count, length, window = x.shape[number], op.shape[number], kernel[number], at[number]
        sample = samples.at(*(0, *at[: -len(kernel)])[-2:], -1 - number if len(kernel) == 2 else 3 + number)

        def rounded(value: Scalar) -> Scalar:
            return value.to(x.dtype).to(sample.dtype)

        step = rounded(rounded(scalar(size - length, sample.dtype)) / rounded(scalar(count - 1, sample.dtype)))
        start = rounded(rounded(sample + window) * step).to(dtypes.int64) - rounded(sample * step).to(dtypes.int64)
        return Sliding(size, count, length, 0, -where(window < count - 1, start, size - length).as_index())

    return _max_pool(op, x, lambda at: [axis(at, number) for number in range(-len(kernel), 0)])


@pattern(*_each("avg_pool{}d"))
def average_pool(op: Op, x: Tensor, kernel: Any, stride: Any, padding: Any, _: bool, counted: bool, *rest: Any) -> Any:
    axes = _sliding(op, x, op.shape, kernel, stride, padding, 1, counts_padding=counted)
    return _average_pool(op, x, axes, *rest)


@pattern(*_each("adaptive_avg_pool{}d"), *_each("_adaptive_avg_pool{}d", dimensions="23"))
def adaptive_average_pool(op: Op, x: Tensor, *_: Any) -> Tensor:
    return _average_pool(op, x, _adaptive(op, x, op.shape))


@pattern(*_each("max_pool{}d_with_indices_backward", dimensions="23"))
def max_pool_backward(op: Op, gradient: Tensor, x: Tensor, *rest: Any) -> Tensor:
    *settings, _, indices = rest
    return _max_gradient(gradient, x, indices, _sliding(op, x, gradient.shape, *settings))


@pattern(*_each("adaptive_max_pool{}d_backward", dimensions="23"))
def adaptive_max_pool_backward(op: Op, gradient: Tensor, x: Tensor, indices: Tensor) -> Tensor:
    return _max_gradient(gradient, x, indices, _adaptive(op, x, gradient.shape))


@pattern(*_each("avg_pool{}d_backward", dimensions="23"))
def average_pool_backward(op: Op, gradient: Tensor, x: Tensor, *rest: Any) -> Tensor:
    *settings, _, counted, override = rest
    axes = _sliding(op, x, gradient.shape, *settings, 1, counts_padding=counted)
    return _average_gradient(gradient, x, axes, override)


@pattern(*_each("_adaptive_avg_pool{}d_backward", dimensions="23"))
def adaptive_average_pool_backward(op: Op, gradient: Tensor, x: Tensor) -> Tensor:
    return _average_gradient(gradient, x, _adaptive(op, x, gradient.shape))
