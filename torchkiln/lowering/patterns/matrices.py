"""Helpers for routines that work on a batch of dense matrices, real or complex."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from torchkiln.lowering.functions.floats import sqrt
from torchkiln.lowering.ir.dtypes import DType
from torchkiln.lowering.ir.index import Size
from torchkiln.lowering.ir.program import require
from torchkiln.lowering.ir.routine import Private, Routine
from torchkiln.lowering.ir.scalar import Complex, Scalar, convert, maximum, minimum, scalar, where
from torchkiln.lowering.ir.tensor import Tensor, compute

_MOST_PRIVATE_BYTES = 192 << 10


def conjugate(value: Any) -> Any:
    return value.conjugate() if isinstance(value, Complex) else value


def real(value: Any) -> Scalar:
    return value.real if isinstance(value, Complex) else value


def squared(value: Any) -> Scalar:
    return real(value * conjugate(value))


def rough_size(value: Any) -> Scalar:
    """Within a factor of two of the magnitude, and LAPACK's measure for choosing pivots."""
    return abs(value.real) + abs(value.imag) if isinstance(value, Complex) else abs(value)


def transposed(x: Tensor, conjugated: bool = False) -> Tensor:
    def element(*at: Size) -> Any:
        value = x.stored(*at[:-2], at[-1], at[-2])
        return conjugate(value) if conjugated else value

    return compute([*x.shape[:-2], x.shape[-1], x.shape[-2]], x.dtype, element)


def require_success(info: Tensor, function: str) -> None:
    reason = "not positive-definite" if "linalg.cholesky" in function else "singular"
    require(info.shape, lambda *at: info.at(*at).eq(0), f"{function}: the matrix is {reason}")


class Work:
    """The vector or matrix that one position of a routine owns. It starts as `fill(*position)`, or undefined."""

    def __init__(self, routine: Routine, shape: Sequence[Size], dtype: DType, fill: Any = None) -> None:
        self.routine, self.tensor = routine, routine.output([*routine.shape, *shape], dtype)
        self.position = routine.position
        if fill and len(shape) == 1:
            self.assign((), 0, shape[0], fill)
        elif fill:
            with routine.loop(shape[0]) as i:
                self.assign((i,), 0, shape[1], lambda j: fill(i, j))

    def __getitem__(self, at: Any) -> Any:
        return self.routine.read(self.tensor, *self.position, *(at if isinstance(at, tuple) else (at,)))

    def __setitem__(self, at: Any, value: Any) -> None:
        self.routine.write(self.tensor, (*self.position, *(at if isinstance(at, tuple) else (at,))), value)

    def assign(self, row: tuple[Any, ...], start: Any, end: Any, value: Callable[[Size], Any]) -> None:
        """Sets a run of a row. No element's `value` may read another that is being set."""
        with self.routine.loop(end - start, independent=True) as j:
            self[(*row, start + j)] = value(start + j)

    def subtract(self, i: Any, start: Any, end: Any, term: Callable[[Size], Any]) -> None:
        self.assign((i,), start, end, lambda j: self[i, j] - term(j))

    def exchange(self, i: Any, other: Any) -> None:
        with self.routine.loop(self.tensor.shape[-1], independent=True) as j:
            self[i, j], self[other, j] = self[other, j], self[i, j]

    def largest_below(self, column: Any, top: Any, end: Size) -> Scalar:
        """The first row from `top` on with the largest element in `column`; the last row if there is none."""
        routine, first = self.routine, minimum(scalar(top), end - 1)
        chosen, largest = routine.variable(first), routine.variable(rough_size(self[first, column]))
        with routine.loop(end - top - 1) as below:
            candidate = rough_size(self[top + 1 + below, column])
            with routine.when(candidate > largest.get()):
                chosen.set(top + 1 + below)
                largest.set(candidate)
        return chosen.get()


class _PrivateWork(Work):
    def __init__(self, routine: Routine, shape: Sequence[Size], dtype: DType) -> None:
        self.routine, self.tensor, self.position = routine, Private(shape, dtype), []


def small_work(routine: Routine, shape: Sequence[int], dtype: DType) -> Work:
    """Real numbers that only the routine reads. If they fit, a worker's positions all use the same memory."""
    fits = math.prod(shape) * dtype.bytes <= _MOST_PRIVATE_BYTES
    return _PrivateWork(routine, shape, dtype) if fits else Work(routine, shape, dtype)


def copy_of(routine: Routine, x: Tensor) -> Work:
    return Work(routine, x.shape[len(routine.shape) :], x.dtype, lambda *at: x.at(*routine.position, *at))


def held(routine: Routine, value: Any) -> Any:
    """Computes `value` here, once."""
    return Complex(*map(routine.bind, (value.real, value.imag))) if isinstance(value, Complex) else routine.bind(value)


def summed(routine: Routine, start: Any, end: Any, dtype: DType, term: Callable[[Size], Any]) -> Any:
    total = routine.variable(convert(0, dtype))
    with routine.loop(end - start) as i:
        total.set(total.get() + term(start + i))
    return total.get()


def make_reflector(work: Work, top: Size, end: Size, column: Size) -> Any:
    """Finds I - tau v v^H, whose adjoint zeroes `column` below `top`, as LAPACK does. Gives tau, and stores v there."""
    routine, first, dtype = work.routine, work[top, column], work.tensor.dtype
    largest = routine.variable(rough_size(first - real(first)))
    with routine.loop(end - top - 1) as i:
        largest.set(maximum(largest.get(), rough_size(work[top + 1 + i, column])))
    tau = routine.variable(convert(0, dtype))
    with routine.when(largest.get().ne(0)):
        scale = routine.bind(maximum(largest.get(), abs(real(first))))  # keeps the squares in range
        norm = scale * sqrt(summed(routine, top, end, dtype.real, lambda i: squared(work[i, column] / scale)))
        image = routine.bind(where(real(first) >= 0, -norm, norm))
        with routine.loop(end - top - 1) as i:
            work[top + 1 + i, column] = work[top + 1 + i, column] / (first - image)
        work[top, column] = image
        tau.set((image - first) / image)
    return tau.get()


def reflector_element(stored: Callable[[Size], Any], top: Size) -> Callable[[Size], Any]:
    """A reflector's first element is 1, and is not stored."""
    return lambda i: where(scalar(i).eq(top), 1, stored(i))


def reflect(work: Work, sums: Work, rows: tuple[Any, Any], columns: tuple[Any, Any], v: Any, tau: Any) -> None:
    """Multiplies a block of `work` by I - tau v v^H from the left. `sums` is scratch."""
    routine, (top, end) = work.routine, rows
    sums.assign((), *columns, lambda _: 0)
    with routine.loop(end - top) as i:
        weight = held(routine, conjugate(v(top + i)))
        sums.assign((), *columns, lambda j: sums[j] + weight * work[top + i, j])
    with routine.loop(end - top) as i:
        weight = held(routine, tau * v(top + i))
        work.subtract(top + i, *columns, lambda j: weight * sums[j])
