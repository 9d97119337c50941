"""Convolutions with groups narrower than a vector, such as depthwise ones.

A tile is a run of pixels by one vector of channels, and loads each input once for a row of taps.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from torchkiln.common.cpus import Cpu
from torchkiln.lowering.ir import dtypes
from torchkiln.lowering.ir.index import Size, Var, ceildiv, estimate, smaller
from torchkiln.lowering.ir.products import Contraction
from torchkiln.lowering.ir.repeats import built_once
from torchkiln.lowering.ir.routine import Routine
from torchkiln.lowering.ir.scalar import Scalar, const, fma, guard, loop_variables
from torchkiln.lowering.ir.steps import Buffer
from torchkiln.lowering.ir.tensor import Node
from torchkiln.lowering.kernels.bases.planar import Planar, window_of
from torchkiln.lowering.kernels.interface import KernelContext
from torchkiln.lowering.kernels.parts.output import Output
from torchkiln.lowering.kernels.parts.packing import constant_view
from torchkiln.lowering.kernels.parts.tiles import LINE, Accumulators, Tile

_WIDEST_WINDOW = 33
_MOST_INPUTS = 8  # of a group


class Depthwise(Planar):
    arithmetic = "float32"

    @classmethod
    def match(cls, node: Node, cpu: Cpu) -> Depthwise | None:
        window = window_of(node)
        if not window or window.groups < 4 or window.filters.shape[-1] > _WIDEST_WINDOW:
            return None
        assert isinstance(node, Contraction)
        made = cls(node, window)
        share, inputs = made.outputs // window.groups, made.channels // window.groups
        # A vector of outputs is then a few whole groups, whose inputs a shuffle puts in the right lanes.
        is_narrow = cpu.lanes % (2 * share) == 0 == made.outputs % cpu.lanes and inputs <= min(4 * share, _MOST_INPUTS)
        return made if share == inputs == 1 or is_narrow else None

    @property
    def inputs(self) -> int:
        """Of one group."""
        return self.channels // self.window.groups

    def _weights(self, context: KernelContext) -> Buffer:
        shape = [self.inputs, *self.taps, self.outputs]
        axes, (source, row, column, channel) = loop_variables(shape)
        if found := constant_view(context.resolved(self.weight(channel, source, row, column)), axes):
            key, view = found
            return context.once(key, lambda: Buffer(shape, dtypes.float32, lambda: view.astype(np.float32, order="C")))
        return context.temporary(shape, dtypes.float32, lambda k, i, j, c: self.weight(c, k, i, j), "pack").buffer

    @property
    def is_plain(self) -> bool:
        return self.channels == self.outputs == self.window.groups

    @property
    def kind(self) -> str:
        return f"{'depthwise' if self.is_plain else 'grouped'} {self.taps[0]}x{self.taps[1]}"

    @property
    def multiply_adds(self) -> Size:
        return self.product.numel * self.inputs * self.taps[0] * self.taps[1]

    def prepare(self, context: KernelContext) -> None:
        super().prepare(context)
        self.weights, self.lanes = self._weights(context), context.cpu.lanes
        width, longest = max(estimate(self.pixels[1]), 1), context.cpu.depthwise_run
        self.run = ceildiv(width, ceildiv(width, longest))
        self.runs = ceildiv(self.pixels[1], self.run)

    def build(self, context: KernelContext, output: Output) -> None:
        self.prepare(context)

        def loops() -> Routine:
            routine = Routine([self.batch, self.pixels[0], self.runs])
            self.run_pixels(routine, output, routine.position, 0, self.outputs)
            return routine

        routine, work = built_once(loops, self.outline(), output), self.multiply_adds
        context.dispatch(routine, [output.buffer], self.kind, 2 * work, self.arithmetic, cycles=work // self.lanes)

    def outline(self) -> tuple[Any, ...]:
        return *super().outline(), self.weights.stored(Var(None).index)

    def run_pixels(self, routine: Routine, output: Output, at: Sequence[Size], start: Size, channels: int) -> None:
        """Computes one run of pixels (`at` is its batch, row and number), for some channels from `start`."""
        (batch, row, number), run, width = at, self.run, self.pixels[1]
        lanes = min(self.lanes, 1 << (channels.bit_length() - 1))
        first = routine.index(smaller(number * run, width - run) if isinstance(width, int) else number * run)
        if channels < self.outputs:
            lines = itertools.product(range(2 * run, 3 * run), range(0, channels, LINE // 4))
            ahead = [self.position(batch, start + offset, row, first + step) for step, offset in lines]
            output.prefetch(routine, ahead, self.product.axes[1])
        with routine.loop(ceildiv(channels, lanes)) as block, routine.lanes(lanes) as lane:
            channel = start + smaller(block * lanes, channels - lanes) + lane
            totals = Accumulators(routine, lane, Tile(run, lanes, lanes), run, lambda *_: const(0, self.product.dtype))
            self._sum_taps(routine, totals, (batch, channel, row, first))

            def write(step: Size, _: Size, total: Scalar) -> None:
                with routine.when(isinstance(width, int) or first + step < width):
                    output.write(routine, self.position(batch, channel, row, first + step), total)

            totals.finish(write, unrolled=output.is_light)

    def _sum_taps(self, routine: Routine, totals: Accumulators, at: tuple[Size, ...]) -> None:
        batch, channel, row, first = at
        run, stride, dilation, taps = len(totals.cells), self.stride[1], self.dilation[1], self.taps[1]
        left = first * stride - self.padding[1]
        span = (run - 1) * stride + (taps - 1) * dilation + 1
        # How far a run may reach beyond the image. The last one of a fixed row ends with that row.
        beyond = (self.pixels[1] - 1) * stride + (taps - 1) * dilation + 1 - self.padding[1] - self.extent[1]
        beyond = beyond if isinstance(self.pixels[1], int) and isinstance(beyond, int) else span
        with routine.loop(self.taps[0]) as tap_row, routine.loop(self.inputs) as member:
            source = row * self.stride[0] + tap_row * self.dilation[0] - self.padding[0]
            with routine.when(self.inside(0, source)):
                sums = totals.get()
                line, read = (
                    member * self.taps[0] + tap_row,
                    channel // (self.outputs // self.window.groups) * self.inputs + member,
                )
                factors = [self.weights.stored((line * taps + tap) * self.outputs + channel) for tap in range(taps)]
                for offset in range(span):
                    uses = [(i, t) for i in range(run) for t in range(taps) if i * stride + t * dilation == offset]
                    if not uses:
                        continue
                    value = self.pixel(batch, read, source, left + offset)
                    if offset < self.padding[1] or offset >= span - beyond:
                        value = guard(self.inside(1, left + offset), value, 0)
                    for step, tap in uses:
                        sums[step] = routine.bind(fma(value, factors[tap], sums[step]))
                totals.set(sums)
