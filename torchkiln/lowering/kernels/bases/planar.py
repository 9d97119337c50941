"""What the kernels for small convolution windows share: a view of a 1-d, 2-d or 3-d convolution as a 2-d one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torchkiln.lowering.ir import dtypes
from torchkiln.lowering.ir.index import Size, Var, fixed
from torchkiln.lowering.ir.products import Contraction, Window
from torchkiln.lowering.ir.scalar import Scalar, loop_variables
from torchkiln.lowering.ir.tensor import Node
from torchkiln.lowering.kernels.interface import KernelContext, MatchedKernel
from torchkiln.lowering.kernels.parts.reductions import distance

_Length = TypeVar("_Length", bound=Size)


def window_of(node: Node, most_axes: int = 2) -> Window | None:
    usable = isinstance(node, Contraction) and node.dtype is dtypes.float32 and 3 <= node.rank <= 2 + most_axes
    window = node.window if isinstance(node, Contraction) and usable else None
    return (
        window
        if window and all(isinstance(size, int) for size in (*window.filters.shape, window.image.shape[1]))
        else None
    )


class Planar(MatchedKernel):
    """A convolution with rows and columns. A 1-d one has a single row, and a 3-d one's frames count as its batch."""

    def __init__(self, product: Contraction, window: Window) -> None:
        self.product, self.window, self.axes = product, window, product.rank - 2
        self.frames, self.frame_taps = (product.shape[2], fixed(window.filters.shape[2])) if self.axes == 3 else (1, 1)
        self.batch, self.outputs, self.channels = (
            product.shape[0] * self.frames,
            fixed(window.filters.shape[0]),
            fixed(window.image.shape[1]),
        )
        self.taps, self.extent = (
            self._pair([*map(fixed, window.filters.shape[2:])], 1),
            self._pair(window.image.shape[2:], 1),
        )
        self.stride, self.dilation = self._pair(window.stride, 1), self._pair(window.dilation, 1)
        self.padding, self.pixels = self._pair(window.padding, 0), self._pair(product.shape[2:], 1)
        self.reads_often = [window.image.at(*loop_variables(window.image.shape)[1])]
        self.reads_once = [window.filters.at(*loop_variables(window.filters.shape)[1])]
        self._image: Callable[..., Scalar] = window.image.at

    def _pair(self, sizes: Sequence[_Length], filler: _Length) -> tuple[_Length, ...]:
        return (filler, *sizes)[-2:]

    def prepare(self, context: KernelContext) -> None:
        """Makes sure that the image's channels lie side by side."""
        image = self.window.image
        axes, position = loop_variables(image.shape)
        self._image = lambda *at: context.addressed(image.at(*at))
        if distance(self._image(*position), axes[1]) != 1:
            shape = [image.shape[0], *image.shape[2:], self.channels]
            copy = context.temporary(
                shape, image.dtype.arithmetic, lambda n, *at: image.at(n, at[-1], *at[:-1]), "channels last"
            )
            self._image = lambda n, channel, *at: copy.at([n, *at, channel])

    def outline(self) -> tuple[Any, ...]:
        """Once it is prepared: all that its loops take from the convolution, for `built_once`."""
        window, (axes, position) = self.window, loop_variables(self.window.image.shape)
        settings = window.filters.shape, window.stride, window.padding, window.dilation, window.groups
        return self.product.axes, axes, self._image(*position), *settings

    def pixel(self, batch: Size, channel: Size, row: Size, column: Size, frame_tap: Size = 0) -> Scalar:
        place = (self._frame(batch, frame_tap), row, column)[-self.axes :]
        return self._image(batch // self.frames, channel, *place).to(dtypes.float32)

    def weight(self, output: Size, channel: Size, row: Size, column: Size, frame_tap: Size = 0) -> Scalar:
        return self.window.filters.at(output, channel, *(frame_tap, row, column)[-self.axes :]).to(dtypes.float32)

    def position(self, batch: Size, output: Size, row: Size, column: Size) -> dict[Var, Size]:
        place = (batch % self.frames, row, column)[-self.axes :]
        return dict(zip(self.product.axes, (batch // self.frames, output, *place), strict=True))

    def _frame(self, batch: Size, tap: Size) -> Size:
        window = self.window
        return batch % self.frames * window.stride[0] + tap * window.dilation[0] - window.padding[0]

    def has_frame(self, batch: Size, tap: Size) -> Any:
        frame = self._frame(batch, tap)
        return self.axes < 3 or (frame >= 0) & (frame < self.window.image.shape[2])

    def inside(self, axis: int, index: Size) -> Any:
        return (index >= 0) & (index < self.extent[axis])
