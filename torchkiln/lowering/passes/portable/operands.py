"""Turning a load into a linalg op's input, by slicing and reshaping the tensor until each axis follows one loop."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from typing import NamedTuple

from torchkiln.lowering.ir.index import (
    Size,
    Symbol,
    Var,
    atoms_of,
    estimate,
    interval,
    product,
    sole_atom,
    stride_of,
    terms_of,
    total,
    variables_of,
)
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.rewrite import loads_in, walk
from torchkiln.lowering.ir.scalar import Scalar, scalar
from torchkiln.lowering.ir.tensor import Tensor, tensor_of
from torchkiln.lowering.passes.portable.tensors import Tensors


class _Range(NamedTuple):
    """An axis of `size`, from which `loops` together read every `step`th element from `offset` on."""

    size: Size
    offset: Size
    step: Size
    loops: Sequence[Var]


def exact_quotient(top: Size, bottom: Size) -> Size | None:
    """`top / bottom`, where both are products of sizes and the one is a multiple of the other."""
    quotient = top // bottom
    is_product = len(terms_of(quotient)) == 1 and all(isinstance(atom, Symbol) for atom in atoms_of(quotient))
    return quotient if is_product and quotient * bottom == top else None


def computed_everywhere(value: Scalar) -> list[Scalar]:
    """The parts of `value` that stand under no guard and in no loop of its own."""

    def below(each: Scalar) -> list[Scalar]:
        return [] if each.binds else each.below[:1] if each.op is Opcode.GUARD else each.below

    return list(walk([value], below))


def loops_of(load: Scalar) -> list[Var | None] | None:
    """If each axis of a load follows one loop from end to end, those loops; None for an axis of 1."""
    loops: list[Var | None] = []
    for index, size in zip(load.sizes, tensor_of(load).shape, strict=True):
        axis = sole_atom(index)
        if size == 1:
            loops.append(None)
        elif isinstance(axis, Var) and axis.extent == size and axis not in loops:
            loops.append(axis)
        else:
            return None
    return loops


def _strides(index: Size, loops: Collection[Var]) -> dict[Var, Size] | None:
    """How far each loop moves `index`, longest step first, if all of them move it forwards by even steps."""
    strides: dict[Var, Size] = {}
    for loop in (loop for loop in loops if loop in variables_of(index)):
        stride = stride_of(index, loop)
        if stride is None or variables_of(stride) or len(terms_of(stride)) > 1 or interval(stride)[0] < 0:
            return None
        strides[loop] = stride
    return dict(sorted(strides.items(), key=lambda pair: -estimate(pair[1])))


def _ranges(size: Size, index: Size, strides: dict[Var, Size]) -> list[_Range] | None:
    loops = list(strides)
    offset = index - total(loop.index * stride for loop, stride in strides.items())
    if variables_of(offset) or loads_in([scalar(offset)]):
        return None
    if all(strides[outer] == strides[inner] * inner.extent for outer, inner in itertools.pairwise(loops)):
        return [_Range(size, offset, strides[loops[-1]] if loops else 1, loops)]
    # As where one of query, key and value is read from heads that hold all three: the axis is split first.
    row = strides.pop(loops[0])
    rows, start = exact_quotient(size, row), offset // row
    if rows is None or index // row != loops[0].index + start:
        return None
    inner = _ranges(row, index - (loops[0].index + start) * row, strides)
    return inner and [_Range(rows, start, 1, loops[:1]), *inner]


def as_input(tensors: Tensors, load: Scalar, loops: Collection[Var]) -> Scalar | None:
    """An equal load of which `loops_of` is not None, if slices and reshapes can give one."""
    source = tensor_of(load)
    if not load.variables <= {*loops}:
        return None
    if loops_of(load) is not None:
        return load
    ranges: list[_Range] = []
    size: Size = 1
    index: Size = 0
    for axis in range(source.rank):
        # Axes that a reshape has split are joined again, which cancels its divisions.
        size, index = size * source.shape[axis], index * source.shape[axis] + load.sizes[axis]
        is_apart = all(variables_of(index).isdisjoint(variables_of(later)) for later in load.sizes[axis + 1 :])
        if is_apart and (strides := _strides(index, loops)) is not None:
            if (found := _ranges(size, index, strides)) is None:
                return None
            ranges += found
            size, index = 1, 0
        elif axis == source.rank - 1:
            return None
    sizes, offsets, steps, _ = zip(*ranges, strict=True)
    counts = [product(loop.extent for loop in each.loops) for each in ranges]
    if counts != [*sizes] or any(offset != 0 for offset in offsets):
        source = tensors.slice(tensors.reshape(source, sizes), offsets, counts, steps)
    used = [loop for each in ranges for loop in each.loops]
    extents = [loop.extent for loop in used]
    if [size for size in source.shape if size != 1] != extents:
        source = tensors.reshape(source, extents)
    position = iter(used)
    return Tensor._element(source, tuple(0 if size == 1 else next(position).index for size in source.shape))


def is_window(load: Scalar, loops: Collection[Var]) -> bool:
    """Whether an indexing map can say where a load reads, as it can for a convolution's windows."""
    for index, size in zip(load.sizes, tensor_of(load).shape, strict=True):
        strides = _strides(index, loops)
        if strides is None or not all(isinstance(stride, int) for stride in strides.values()):
            return False
        if index != total(loop.index * stride for loop, stride in strides.items()):
            return False
        # A loop that stands alone takes its length from the axis, and a fixed position reads an axis of 1.
        if (isinstance(alone := sole_atom(index), Var) and alone.extent != size) or (not strides and size != 1):
            return False
    return True
