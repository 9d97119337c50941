"""Depthwise convolution: a run of pixels by one vector of channels, with each input loaded once for each row of taps."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from torchkiln.lowering.graph import dtypes
from torchkiln.lowering.graph.index import Size, ceildiv, estimate, smaller
from torchkiln.lowering.graph.products import Contraction
from torchkiln.lowering.graph.routine import Routine
from torchkiln.lowering.graph.scalar import Scalar, const, fma, guard, loop_variables
from torchkiln.lowering.graph.tensor import Node
from torchkiln.lowering.plan import Buffer
from torchkiln.lowering.tuned.machine import Machine
from torchkiln.lowering.tuned.output import Output
from torchkiln.lowering.tuned.packing import constant_view
from torchkiln.lowering.tuned.tiles import Accumulators, Tile
from torchkiln.lowering.tuned.windows import Planar, window_of

if TYPE_CHECKING:
    from torchkiln.lowering.tuned.planner import TunedPlanner

_WIDEST_WINDOW = 33


class Depthwise(Planar):
    arithmetic = "float32"

    @classmethod
    def match(cls, node: Node, machine: Machine) -> Depthwise | None:
        window = window_of(node)
        if not window or not window.groups == window.filters.shape[0] == window.image.shape[1] >= 4:
            return None
        assert isinstance(node, Contraction)
        return cls(node, window) if window.filters.shape[-1] <= _WIDEST_WINDOW else None

    def _weights(self, planner: TunedPlanner) -> Buffer:
        shape = [*self.taps, self.channels]
        axes, (row, column, channel) = loop_variables(shape)
        if found := constant_view(planner.resolved(self.weight(channel, 0, row, column)), axes):
            key, view = found
            return planner.once(key, lambda: Buffer(shape, dtypes.float32, lambda: view.astype(np.float32, order="C")))
        return planner.temporary(shape, dtypes.float32, lambda i, j, c: self.weight(c, 0, i, j), "pack").buffer

    def build(self, planner: TunedPlanner, output: Output) -> None:
        self.prepare(planner)
        weights, (height, width) = self._weights(planner), self.pixels
        lanes = min(planner.machine.lanes, 1 << (self.channels.bit_length() - 1))
        longest = 8 if planner.machine.registers == 16 else 14
        run = ceildiv(estimate(width), ceildiv(estimate(width), longest)) if estimate(width) else 1
        runs, work = ceildiv(width, run), self.product.numel * self.taps[0] * self.taps[1]
        with Routine([self.batch, height, runs]) as routine:
            batch, row, number = routine.position
            first = routine.index(smaller(number * run, width - run) if isinstance(width, int) else number * run)
            with routine.loop(ceildiv(self.channels, lanes)) as block, routine.lanes(lanes) as lane:
                channel = smaller(block * lanes, self.channels - lanes) + lane
                totals = Accumulators(
                    routine, lane, Tile(run, lanes, lanes), run, lambda *_: const(0, self.product.dtype)
                )
                self._sum_taps(routine, totals, weights, (batch, channel, row, first))

                def write(step: Size, _: Size, total: Scalar) -> None:
                    with routine.when(isinstance(width, int) or first + step < width):
                        output.write(routine, self.position(batch, channel, row, first + step), total)

                totals.each(write, unrolled=output.is_light)
        planner.dispatch(
            routine,
            [output.buffer],
            f"depthwise {self.taps[0]}x{self.taps[1]}",
            2 * work,
            self.arithmetic,
            cycles=work // lanes,
        )

    def _sum_taps(self, routine: Routine, totals: Accumulators, weights: Buffer, at: tuple[Size, ...]) -> None:
        batch, channel, row, first = at
        run, stride, dilation, taps = len(totals.cells), self.stride[1], self.dilation[1], self.taps[1]
        left = first * stride - self.padding[1]
        # How far the last run of a row reaches beyond the image.
        beyond = (self.pixels[1] - 1) * stride + (taps - 1) * dilation + 1 - self.padding[1] - self.extent[1]
        span = (run - 1) * stride + (taps - 1) * dilation + 1
        with routine.loop(self.taps[0]) as tap_row:
            source = row * self.stride[0] + tap_row * self.dilation[0] - self.padding[0]
            with routine.when(self.inside(0, source)):
                sums = totals.get()
                factors = [weights.stored((tap_row * taps + tap) * self.channels + channel) for tap in range(taps)]
                for offset in range(span):
                    uses = [(i, t) for i in range(run) for t in range(taps) if i * stride + t * dilation == offset]
                    if not uses:
                        continue
                    value = self.pixel(batch, channel, source, left + offset)
                    if offset < self.padding[1] or not isinstance(beyond, int) or offset >= span - beyond:
                        value = guard(self.inside(1, left + offset), value, 0)
                    for step, tap in uses:
                        sums[step] = routine.bind(fma(value, factors[tap], sums[step]))
                totals.set(sums)
