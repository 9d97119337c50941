"""What can be said about an expression's values at compile time."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from torchkiln.lowering.ir.index import Applied, Atom, Size, Var, ordered_terms
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.rewrite import loads_in
from torchkiln.lowering.ir.scalar import Scalar, const
from torchkiln.lowering.ir.tensor import Computed, Constant, Tensor, tensor_of

_ON_ARRAYS: dict[Opcode, Any] = {
    Opcode.ADD: np.add,
    Opcode.SUB: np.subtract,
    Opcode.MUL: np.multiply,
    Opcode.FLOORDIV: np.floor_divide,
}
_ON_ARRAYS |= {Opcode.MIN: np.minimum, Opcode.MAX: np.maximum}


_MOST_SOURCES = 16  # tensors that are looked through; an activation follows from the whole model


class _Unknown(Exception):
    pass


def _position(size: Size, grid: Mapping[Var, np.ndarray]) -> Any:
    def factor(atom: Atom) -> Any:
        if isinstance(atom, Applied):
            return _ON_ARRAYS[atom.op](*(_position(operand, grid) for operand in atom.operands))
        if not isinstance(atom, Var) or atom not in grid:
            raise _Unknown
        return grid[atom]

    return sum(multiple * math.prod(map(factor, monomial)) for monomial, multiple in ordered_terms(size))


def _values(value: Scalar, grid: Mapping[Var, np.ndarray]) -> Any:
    if value.op is Opcode.CONST:
        return np.array(value.number, value.dtype.numpy)
    if value.op is Opcode.LOAD and isinstance(value.detail, Constant):
        return value.detail.array[tuple(_position(size, grid) for size in value.sizes)]
    if value.op is Opcode.LOAD and type(value.detail) is Computed:
        return _values(value.detail.expanded(value.sizes), grid)
    if value.op is Opcode.CAST:
        return _values(value.args[0], grid).astype(value.dtype.numpy)
    if value.op is Opcode.DIV and value.dtype.is_float:
        return np.divide(*(_values(arg, grid) for arg in value.args))
    if value.op in _ON_ARRAYS:
        return _ON_ARRAYS[value.op](*(_values(arg, grid) for arg in value.args))
    raise _Unknown


def table_of(value: Scalar, axes: Sequence[Var]) -> np.ndarray | None:
    """`value` at each position of `axes`, if it is simple arithmetic on constants."""
    shape = [axis.extent for axis in axes if isinstance(axis.extent, int)]
    if len(shape) < len(axes):
        return None
    try:
        with np.errstate(all="ignore"):
            found = _values(value, dict(zip(axes, np.indices(shape, sparse=True), strict=True)))
    except _Unknown:
        return None
    return np.broadcast_to(found, shape)


def axes_of(value: Scalar) -> list[Var]:
    return sorted((axis for axis in value.variables if isinstance(axis, Var)), key=lambda axis: axis.serial)


def precomputed(value: Scalar) -> Scalar:
    """The same values as one number or one table, where they are known."""
    axes = axes_of(value)
    table = table_of(value, axes)
    if table is None or not table.size:
        return value
    if (table == table.flat[0]).all():
        return const(table.flat[0].item(), value.dtype)
    return Constant(np.ascontiguousarray(table)).stored(*(axis.index for axis in axes))


def integer_bounds(value: Scalar) -> tuple[float, float] | None:
    """The least and greatest that `value` may be, or None unless it is always a whole number."""
    own = (value.dtype.lowest, value.dtype.highest) if value.dtype.is_integer else None
    if value.op is Opcode.LOAD and type(value.detail) is Computed:
        return integer_bounds(value.detail.body)
    if value.op is Opcode.CONST or (value.op is Opcode.LOAD and isinstance(value.detail, Constant)):
        numbers = np.asarray(value.detail.array if isinstance(value.detail, Constant) else value.number, np.float64)
        return (numbers.min(), numbers.max()) if (numbers == np.floor(numbers)).all() else None
    if value.op is Opcode.CAST and (inner := integer_bounds(value.args[0])):
        return inner if own is None or (own[0] <= inner[0] and inner[1] <= own[1]) else own
    if value.op in (Opcode.MIN, Opcode.MAX) and own:
        (a, b), (c, d) = (integer_bounds(arg) or own for arg in value.args)
        return (min(a, c), min(b, d)) if value.op is Opcode.MIN else (max(a, c), max(b, d))
    return own


def is_frozen(value: Scalar) -> bool:
    """Whether it follows from weights alone, so that what is made of it is made only once."""
    pending, seen = [value], set[Tensor]()
    while pending:
        for tensor in set(map(tensor_of, loads_in([pending.pop()]))) - seen:
            seen.add(tensor)
            if isinstance(tensor, Computed) and len(seen) < _MOST_SOURCES:
                pending.append(tensor.body)
            elif not tensor.is_frozen:
                return False
    return bool(seen)


def is_all_zeros(tensor: Tensor) -> bool:
    """As is a new gradient, before anything is put in it."""
    if isinstance(tensor, Constant):
        return not np.ascontiguousarray(tensor.array).reshape(-1).view(np.uint8).any()
    return isinstance(tensor, Computed) and tensor.body is const(0, tensor.dtype)
