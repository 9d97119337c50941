"""Helpers for ops that work along one axis, and treat each line of a tensor by itself."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torchkiln.lowering.ir import dtypes
from torchkiln.lowering.ir.backend import is_portable, unless_portable
from torchkiln.lowering.ir.index import Size, larger, named
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.program import require
from torchkiln.lowering.ir.routine import Routine
from torchkiln.lowering.ir.scalar import Scalar, reduce, scalar
from torchkiln.lowering.ir.tensor import Tensor, compute, kept, permute, real_parts, reshape, size_from


def flat(x: Tensor) -> Tensor:
    return reshape(x, [x.numel])


def with_an_axis(x: Tensor) -> Tensor:
    """PyTorch lets a 0-d tensor stand for a line of one element."""
    return x if x.rank else reshape(x, [1])


def moved(x: Tensor, source: int, destination: int) -> Tensor:
    order = [axis for axis in range(x.rank) if axis != source % x.rank]
    order.insert(destination % x.rank, source)
    return permute(x, order)


def as_lines(x: Tensor, axis: int) -> Tensor:
    """`x` with `axis` last."""
    return moved(with_an_axis(x), axis, -1)


def from_lines(lines: Tensor, axis: int, shape: Sequence[Size]) -> Tensor:
    """Undoes `as_lines`, for a result of `shape`."""
    result = moved(lines, -1, axis)
    return result if result.rank == len(shape) else reshape(result, shape)


@unless_portable(compute)
def by_element(shape: Sequence[Size], dtype: dtypes.DType, element: Callable[..., Any]) -> Tensor:
    """As `compute`, for elements whose loops differ in length, and so cannot be the lanes of a vector."""
    with Routine(shape) as routine:
        routine.write(result := routine.output(shape, dtype), routine.position, element(*routine.position))
    return result


def stored_once(x: Tensor) -> Tensor:
    """`x` in memory and in row-major order, for a routine that reads it many times."""
    if is_portable():
        kept(real_parts(x))
        return x
    with Routine(x.shape) as routine:
        result = routine.output(x.shape, x.dtype)
        routine.write(result, routine.position, x.stored(*routine.position))
    return result


def counted(count: Scalar, expected: Any = None) -> Size:
    """`count` as a size. Where the export already has an `expected` size for it, the two must agree."""
    size = size_from(count)
    if expected is None:
        return size
    require((), lambda: scalar(size).eq(expected), "a size that depends on data is not what the model states")
    return expected


def bit_length(value: Scalar) -> Scalar:
    """How many bits a size takes."""
    if value.op is Opcode.CONST:
        return scalar(int(value.number).bit_length())
    return reduce(Opcode.ADD, [48], lambda bit: ((value >> bit) > 0).to(dtypes.int64))


def doublings(length: Size) -> Size:
    """How often a run of one element must double to span `length`."""
    return named(bit_length(scalar(larger(length - 1, 0))).as_index())


def power_of_two(exponent: Size) -> Size:
    return 1 << exponent if isinstance(exponent, int) else named((1 << scalar(exponent)).as_index())


def replaced(position: Sequence[Size], axis: int, index: Size) -> list[Size]:
    changed = list(position)
    changed[axis] = index
    return changed
