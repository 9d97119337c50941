"""What the kernels for small convolution windows share: a view of any 1-d or 2-d convolution as a 2-d one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torchkiln.lowering.ir import dtypes
from torchkiln.lowering.ir.index import Size, Var
from torchkiln.lowering.ir.products import Contraction, Window
from torchkiln.lowering.ir.scalar import Scalar, loop_variables
from torchkiln.lowering.ir.tensor import Node
from torchkiln.lowering.tuned.reductions import distance

if TYPE_CHECKING:
    from torchkiln.lowering.tuned.planner import TunedPlanner


def window_of(node: Node) -> Window | None:
    usable = isinstance(node, Contraction) and node.dtype is dtypes.float32 and node.rank in (3, 4)
    window = node.window if isinstance(node, Contraction) and usable else None
    return window if window and all(isinstance(size, int) for size in window.filters.shape) else None


class Planar:
    """A convolution with rows and columns. A 1-d one has a single row."""

    def __init__(self, product: Contraction, window: Window) -> None:
        self.product, self.window, self.missing = product, window, 4 - product.rank
        self.batch, self.outputs = product.shape[:2]
        self.channels = window.image.shape[1]
        self.taps, self.extent = self._pair(window.filters.shape[2:], 1), self._pair(window.image.shape[2:], 1)
        self.stride, self.dilation = self._pair(window.stride, 1), self._pair(window.dilation, 1)
        self.padding, self.pixels = self._pair(window.padding, 0), self._pair(product.shape[2:], 1)
        self.reads_often = [window.image.at(*loop_variables(window.image.shape)[1])]
        self.reads_once = [window.filters.at(*loop_variables(window.filters.shape)[1])]
        self._image: Any = window.image.at

    def _pair(self, sizes: Sequence[Size], filler: int) -> tuple[Size, ...]:
        return (filler,) * self.missing + tuple(sizes)

    def prepare(self, planner: TunedPlanner) -> None:
        """Makes sure that the image's channels lie side by side."""
        image = self.window.image
        axes, position = loop_variables(image.shape)
        self._image = lambda *at: planner.addressed(image.at(*at))
        if distance(self._image(*position), axes[1]) != 1:
            shape = [image.shape[0], *image.shape[2:], self.channels]
            copy = planner.temporary(
                shape, image.dtype.arithmetic, lambda n, *at: image.at(n, at[-1], *at[:-1]), "channels last"
            )
            self._image = lambda n, channel, *at: copy.at([n, *at, channel])

    def pixel(self, batch: Size, channel: Size, row: Size, column: Size) -> Scalar:
        return self._image(batch, channel, *(row, column)[self.missing :]).to(dtypes.float32)

    def weight(self, output: Size, channel: Size, row: Size, column: Size) -> Scalar:
        return self.window.filters.at(output, channel, *(row, column)[self.missing :]).to(dtypes.float32)

    def position(self, batch: Size, output: Size, row: Size, column: Size) -> dict[Var, Size]:
        return dict(zip(self.product.axes, (batch, output, *(row, column)[self.missing :]), strict=True))

    def inside(self, axis: int, index: Size) -> Any:
        return (index >= 0) & (index < self.extent[axis])
