"""Depthwise convolution of 8-bit values, summed in int32."""

from __future__ import annotations

from typing import Any

import numpy as np

from torchkiln.common.cpus import Cpu
from torchkiln.lowering.ir.dtypes import int8, int32
from torchkiln.lowering.ir.index import Size
from torchkiln.lowering.ir.products import Window
from torchkiln.lowering.ir.quantized import IntegerProduct
from torchkiln.lowering.ir.scalar import Scalar, loop_variables
from torchkiln.lowering.ir.steps import Buffer
from torchkiln.lowering.ir.tensor import Node, Tensor
from torchkiln.lowering.kernels.depthwise import Depthwise
from torchkiln.lowering.kernels.interface import KernelContext
from torchkiln.lowering.kernels.parts.output import Output
from torchkiln.lowering.kernels.parts.packing import constant_view
from torchkiln.lowering.kernels.parts.requantizing import shortened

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
    def match(cls, node: Node, cpu: Cpu) -> IntegerDepthwise | None:
        if not isinstance(node, IntegerProduct) or not (window := node.window) or node.rank not in (3, 4):
            return None
        is_depthwise = window.groups == window.filters.shape[0] == window.image.shape[1] >= 4
        is_small = window.filters.numel <= _MOST_TAPS * window.groups and window.filters.shape[-1] <= 33
        return cls(node, window) if is_depthwise and is_small and not node.zero.variables else None

    def pixel(self, batch: Size, channel: Size, row: Size, column: Size, frame_tap: Size = 0) -> Scalar:
        return super().pixel(batch, channel, row, column, frame_tap).args[0].to(int32) - self.zero

    def _weights(self, context: KernelContext) -> Buffer:
        def weight(row: Size, column: Size, channel: Size) -> Scalar:
            return self.window.filters.stored(channel, 0, *(row, column)[-self.axes :])

        shape = [*self.taps, self.channels]
        axes, position = loop_variables(shape)
        if found := constant_view(context.resolved(weight(*position)), axes):
            key, view = found
            return _Widened(context.once((key, int8), lambda: Buffer(shape, int8, lambda: np.ascontiguousarray(view))))
        return _Widened(context.temporary(shape, int8, weight, "pack").buffer)

    def outline(self) -> tuple[Any, ...]:
        return *super().outline(), self.zero

    def build(self, context: KernelContext, output: Output) -> None:
        self.zero = context.addressed(self.zero)
        super().build(context, shortened(output))
