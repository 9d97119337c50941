"""Depthwise convolution of 8-bit values, summed in int32."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from torchkiln.lowering.ir.dtypes import int8, int32
from torchkiln.lowering.ir.index import Size
from torchkiln.lowering.ir.products import Window
from torchkiln.lowering.ir.quantized import IntegerProduct
from torchkiln.lowering.ir.scalar import Scalar, loop_variables
from torchkiln.lowering.ir.steps import Buffer
from torchkiln.lowering.ir.tensor import Node, Tensor
from torchkiln.lowering.tuned.depthwise import Depthwise
from torchkiln.lowering.tuned.machine import Machine
from torchkiln.lowering.tuned.output import Output
from torchkiln.lowering.tuned.packing import constant_view
from torchkiln.lowering.tuned.requantizing import shortened

if TYPE_CHECKING:
    from torchkiln.lowering.tuned.planner import TunedPlanner

_MOST_TAPS = 1024


class _Widened(Buffer):
    def __init__(self, narrow: Tensor) -> None:
        super().__init__(narrow.shape, int32)
        self.narrow = narrow

    def _element(self, position: tuple[Size, ...]) -> Scalar:
        return self.narrow.stored(*position).to(int32)


class IntegerDepthwise(Depthwise):
    arithmetic = "int8"

    def __init__(self, product: IntegerProduct, window: Window) -> None:
        super().__init__(product, window)
        self.zero = product.zero
        self.reads_often.append(product.zero)

    @classmethod
    def match(cls, node: Node, machine: Machine) -> IntegerDepthwise | None:
        if not isinstance(node, IntegerProduct) or not (window := node.window) or node.rank not in (3, 4):
            return None
        is_depthwise = window.groups == window.filters.shape[0] == window.image.shape[1] >= 4
        is_small = window.filters.numel <= _MOST_TAPS * window.groups and window.filters.shape[-1] <= 33
        return cls(node, window) if is_depthwise and is_small and not node.zero.variables else None

    def pixel(self, batch: Size, channel: Size, row: Size, column: Size) -> Scalar:
        return super().pixel(batch, channel, row, column).args[0].to(int32) - self.zero

    def _weights(self, planner: TunedPlanner) -> Buffer:
        def weight(row: Size, column: Size, channel: Size) -> Scalar:
            return self.window.filters.stored(channel, 0, *(row, column)[self.missing :])

        shape = [*self.taps, self.channels]
        axes, position = loop_variables(shape)
        if found := constant_view(planner.resolved(weight(*position)), axes):
            key, view = found
            return _Widened(planner.once((key, int8), lambda: Buffer(shape, int8, lambda: np.ascontiguousarray(view))))
        return _Widened(planner.temporary(shape, int8, weight, "pack").buffer)

    def build(self, planner: TunedPlanner, output: Output) -> None:
        self.zero = planner.addressed(self.zero)
        super().build(planner, shortened(output))
