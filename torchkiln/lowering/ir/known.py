"""What can be said about an expression's values at compile time."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from torchkiln.lowering.ir.index import Applied, Size, Var, ordered_terms
from torchkiln.lowering.ir.scalar import Scalar, const
from torchkiln.lowering.ir.tensor import Computed, Constant

_ON_ARRAYS: dict[str, Any] = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "floordiv": np.floor_divide}
_ON_ARRAYS |= {"min": np.minimum, "max": np.maximum}


class _Unknown(Exception):
    pass


def _position(size: Size, grid: Mapping[Any, np.ndarray]) -> Any:
    def factor(atom: Any) -> Any:
        if isinstance(atom, Applied):
            return _ON_ARRAYS[atom.op](*(_position(operand, grid) for operand in atom.operands))
        if atom not in grid:
            raise _Unknown
        return grid[atom]

    return sum(multiple * math.prod(map(factor, monomial)) for monomial, multiple in ordered_terms(size))


def _values(value: Scalar, grid: Mapping[Any, np.ndarray]) -> Any:
    if value.op == "const":
        return np.array(value.detail, value.dtype.numpy)
    if value.op == "load" and isinstance(value.detail, Constant):
        return value.detail.array[tuple(_position(size, grid) for size in value.sizes)]
    if value.op == "load" and type(value.detail) is Computed:
        return _values(value.detail.expanded(value.sizes), grid)
    if value.op == "cast":
        return _values(value.args[0], grid).astype(value.dtype.numpy)
    if value.op == "div" and value.dtype.is_float:
        return np.divide(*(_values(arg, grid) for arg in value.args))
    if value.op in _ON_ARRAYS:
        return _ON_ARRAYS[value.op](*(_values(arg, grid) for arg in value.args))
    raise _Unknown


def table_of(value: Scalar, axes: Sequence[Var]) -> np.ndarray | None:
    """`value` at each position of `axes`, if it is simple arithmetic on constants."""
    shape = [axis.extent for axis in axes]
    if not all(isinstance(extent, int) for extent in shape):
        return None
    try:
        with np.errstate(all="ignore"):
            found = _values(value, dict(zip(axes, np.indices(shape, sparse=True), strict=True)))
    except _Unknown:
        return None
    return np.broadcast_to(found, shape)


def axes_of(value: Scalar) -> list[Var]:
    return sorted(value.variables, key=lambda axis: axis.serial)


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
    if value.op == "load" and type(value.detail) is Computed:
        return integer_bounds(value.detail.body)
    if value.op == "const" or (value.op == "load" and isinstance(value.detail, Constant)):
        numbers = np.asarray(value.detail if value.op == "const" else value.detail.array, np.float64)
        return (numbers.min(), numbers.max()) if (numbers == np.floor(numbers)).all() else None
    if value.op == "cast" and (inner := integer_bounds(value.args[0])):
        return inner if own is None or (own[0] <= inner[0] and inner[1] <= own[1]) else own
    if value.op in ("min", "max") and own:
        (a, b), (c, d) = (integer_bounds(arg) or own for arg in value.args)
        return (min(a, c), min(b, d)) if value.op == "min" else (max(a, c), max(b, d))
    return own
