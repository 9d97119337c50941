"""Making a portable plan's row-major tensors, and moving their elements without arithmetic."""

from __future__ import annotations

import itertools
import operator
from collections import ChainMap
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from torchkiln.lowering.ir import tensor_steps
from torchkiln.lowering.ir.dtypes import DType
from torchkiln.lowering.ir.index import Size, fixed, named
from torchkiln.lowering.ir.scalar import Scalar
from torchkiln.lowering.ir.steps import Buffer
from torchkiln.lowering.ir.tensor import Constant, Tensor
from torchkiln.lowering.passes.planning import Planner

_SMALL = 1 << 12  # elements of a constant that may be kept in several arrangements


def _cuts(shape: Sequence[Size]) -> list[Size]:
    """How many elements the first axis spans, the first two, and so on."""
    return list(itertools.accumulate((size for size in shape if size != 1), operator.mul))


class Tensors:
    """Adds steps to `planner`. A constant with one reader is rearranged here, and needs none."""

    def __init__(self, planner: Planner) -> None:
        self.planner = planner
        self.made: ChainMap[Hashable, Tensor] = ChainMap()  # a map for each block that is open
        self._before_reshape: dict[Tensor, Tensor] = {}

    def buffer(self, tensor: Tensor) -> Buffer:
        return self.planner.layout(tensor).buffer

    def add(
        self,
        kind: type[tensor_steps.TensorStep],
        shape: Sequence[Size],
        dtype: DType,
        operands: Sequence[Tensor],
        *settings: Any,
    ) -> Tensor:
        result = Tensor(shape, dtype)
        buffers = [*map(self.buffer, operands)]
        self.planner.steps.append(kind(self.planner.allocate(result).buffer, buffers, self.planner.origin, *settings))
        return result

    def _moved(
        self,
        kind: type[tensor_steps.TensorStep],
        source: Tensor,
        shape: Sequence[Size],
        on_array: Callable[[np.ndarray], np.ndarray],
        *settings: tuple[Size, ...],
    ) -> Tensor:
        key = kind, source, tuple(shape), settings
        is_static = all(isinstance(size, int) for size in itertools.chain(shape, *settings))
        if isinstance(source, Constant) and is_static and self._may_rearrange(source):
            derived = self.planner.constants.derived
            if key not in derived:
                derived[key] = Constant(on_array(source.array), source.name)
            folded = derived[key]
            assert isinstance(folded, Constant)
            return folded
        if key not in self.made:
            self.made[key] = self.add(kind, shape, source.dtype, [source], *settings)
        return self.made[key]

    def _may_rearrange(self, constant: Constant) -> bool:
        """A weight stays in the file once, though it has several readers or the code for several CPUs shares it."""
        has_one_reader = len(self.planner.fusion.readers.get(constant, ())) < 2
        return constant.array.size <= _SMALL or (has_one_reader and not self.planner.constants.are_shared)

    def before_reshape(self, tensor: Tensor) -> Tensor:
        return self._before_reshape.get(tensor, tensor)

    def reshape(self, source: Tensor, shape: Sequence[Size]) -> Tensor:
        shape = tuple(map(named, shape))
        if shape == source.shape:
            return source
        source = self.before_reshape(source)
        result = source
        if tensor_steps.runs_of(source.shape, shape) is None and tensor_steps.runs_of(shape, source.shape) is None:
            shared = [cut for cut in _cuts(source.shape) if cut in _cuts(shape)]
            result = self._reshaped_once(source, [end // start for start, end in itertools.pairwise([1, *shared])])
        result = self._reshaped_once(result, shape)
        if result is not source and not isinstance(result, Constant):
            self._before_reshape[result] = source
        return result

    def _reshaped_once(self, source: Tensor, shape: Sequence[Size]) -> Tensor:
        if tuple(shape) == source.shape:
            return source
        return self._moved(tensor_steps.Reshape, source, shape, lambda array: array.reshape([*map(fixed, shape)]))

    def transpose(self, source: Tensor, order: Sequence[int]) -> Tensor:
        shape = [source.shape[axis] for axis in order]
        moving = [axis for axis in order if source.shape[axis] != 1]
        if moving == sorted(moving):
            return self.reshape(source, shape)
        return self._moved(tensor_steps.Transpose, source, shape, lambda array: array.transpose(order), tuple(order))

    def slice(self, source: Tensor, offsets: Sequence[Size], shape: Sequence[Size], steps: Sequence[Size]) -> Tensor:
        if tuple(shape) == source.shape and all(offset == 0 for offset in offsets):
            return source

        def on_array(array: np.ndarray) -> np.ndarray:
            ranges = zip(offsets, shape, steps, strict=True)
            return array[tuple(slice(start, start + count * step, step) for start, count, step in ranges)]

        return self._moved(tensor_steps.Slice, source, shape, on_array, tuple(offsets), tuple(steps))

    def fill(self, shape: Sequence[Size], value: Scalar) -> Tensor:
        return self.add(tensor_steps.Fill, shape, value.dtype, [], value)
