"""The LDL factorization of a symmetric or Hermitian matrix, with Bunch and Kaufman's pivots, in LAPACK's format."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from torchkiln.lowering.ir import dtypes
from torchkiln.lowering.ir.index import Size
from torchkiln.lowering.ir.program import require
from torchkiln.lowering.ir.routine import Routine
from torchkiln.lowering.ir.scalar import Scalar, convert, maximum, minimum, scalar, where
from torchkiln.lowering.ir.tensor import Tensor, compute, expand
from torchkiln.lowering.patterns.matrices import Work, conjugate, copy_of, held, real, require_success, rough_size
from torchkiln.lowering.registry import Op, pattern

_GROWTH = (1 + math.sqrt(17)) / 8


def _mirror(is_hermitian: bool) -> Callable[[Any], Any]:
    return conjugate if is_hermitian else lambda value: value


def _divided(block: Callable[[int, int], Any], is_pair: Scalar, first: Any, second: Any) -> tuple[Any, Any]:
    """Solves with a diagonal block of one row or two."""
    a, b, c, d = block(0, 0), block(0, 1), block(1, 0), block(1, 1)
    determinant = (a / b) * (d / c) - 1
    upper, lower = ((d / c) * first / b - second / c) / determinant, ((a / b) * second / c - first / b) / determinant
    return where(is_pair, upper, first / a), where(is_pair, lower, 0)


def _choose_pivot(a: Work, k: Scalar, size: Size) -> tuple[Scalar, Scalar]:
    """The row to bring forward, and whether it forms a block with row k."""
    routine, own = a.routine, rough_size(a[k, k])
    row, beside = a.largest_below(k, k + 1, size), routine.variable(convert(0, own.dtype))
    largest = where(row > k, rough_size(a[row, k]), 0)
    with routine.loop(size - k) as j:
        beside.set(maximum(beside.get(), where(row.eq(k + j), 0, rough_size(a[row, k + j]))))
    moves = (own < _GROWTH * largest) & (own < _GROWTH * largest * (largest / beside.get()))
    is_pair = moves & (rough_size(a[row, row]) < _GROWTH * beside.get())
    return routine.bind(where(moves, row, k)), routine.bind(is_pair)


@pattern("aten.linalg_ldl_factor_ex.default")
def ldl_factor(op: Op, x: Tensor, is_hermitian: bool, checks: bool) -> list[Tensor]:
    size, mirror = x.shape[-1], _mirror(is_hermitian)
    with Routine(x.shape[:-2]) as routine:

        def whole(i: Size, j: Size) -> Any:
            own = x.at(*routine.position, i, j)
            diagonal = convert(real(own), x.dtype) if is_hermitian else own
            return where(i > j, own, where(i < j, mirror(x.at(*routine.position, j, i)), diagonal))

        a, pivots = Work(routine, [size, size], x.dtype, whole), Work(routine, [size], op.dtypes[1])
        info, done = Work(routine, [], dtypes.int32), routine.variable(0)
        info[()] = 0
        with routine.loop_while(lambda: done.get() < size):
            k = done.get()
            row, is_pair = _choose_pivot(a, k, size)
            last = routine.bind(k + is_pair.to(dtypes.int64))
            with routine.loop(size - k) as j:
                a[last, k + j], a[row, k + j] = a[row, k + j], a[last, k + j]
            with routine.loop(size - k) as i:
                a[k + i, last], a[k + i, row] = a[k + i, row], a[k + i, last]
            pivots[k] = pivots[last] = where(is_pair, -1 - row, row + 1)
            is_singular = ~is_pair & a[k, k].eq(0)
            info[()] = where(is_singular & info[()].eq(0), (k + 1).to(dtypes.int32), info[()])
            with routine.when(~is_singular), routine.loop(size - last - 1) as below:
                later = last + 1 + below
                weights = _divided(lambda r, c: a[(k, last)[c], (k, last)[r]], is_pair, a[later, k], a[later, last])
                first, second = (held(routine, weight) for weight in weights)
                a.subtract(later, last + 1, size, lambda j: first * a[k, j] + second * a[last, j])
                a[later, last], a[later, k] = second, first
            done.set(last + 1)
    if checks:
        require_success(info.tensor, "linalg.ldl_factor_ex")
    lower = compute(x.shape, x.dtype, lambda *at: where(at[-2] >= at[-1], a.tensor.at(*at), 0))
    return [lower, pivots.tensor, info.tensor]


@pattern("aten.linalg_ldl_solve.default")
def ldl_solve(op: Op, factors: Tensor, pivots: Tensor, b: Tensor, is_hermitian: bool) -> Tensor:
    (size, columns), mirror = op.shape[-2:], _mirror(is_hermitian)
    require(pivots.shape, lambda *at: pivots.at(*at).ne(0) & (abs(pivots.at(*at)) <= size), "a pivot is out of range")
    with Routine(op.shape[:-2]) as routine:
        x, done = copy_of(routine, expand(b, op.shape)), routine.variable(0)

        def factor(i: Any, j: Any) -> Any:
            return factors.broadcast_at(*routine.position, i, j)

        def pivot(k: Scalar) -> Scalar:
            return pivots.broadcast_at(*routine.position, k).to(dtypes.int64)

        def exchange(k: Scalar) -> None:
            x.exchange(k, minimum(maximum(abs(pivot(k)) - 1, 0), size - 1))

        with routine.loop_while(lambda: done.get() < size):
            k = done.get()
            last = routine.bind(minimum(k + (pivot(k) < 0).to(dtypes.int64), size - 1))
            exchange(last)
            with routine.loop(size - last - 1) as below:
                i = last + 1 + below
                x.subtract(
                    i, 0, columns, lambda j: factor(i, k) * x[k, j] + where(last > k, factor(i, last), 0) * x[last, j]
                )
            block = [[factor(k, k), mirror(factor(last, k))], [factor(last, k), factor(last, last)]]
            with routine.loop(columns) as j:
                x[last, j], x[k, j] = _divided(lambda r, c: block[r][c], last > k, x[k, j], x[last, j])[::-1]
            done.set(last + 1)
        with routine.loop_while(lambda: done.get() > 0):
            last = done.get() - 1
            k = routine.bind(maximum(last - (pivot(last) < 0).to(dtypes.int64), 0))
            with routine.loop(last - k + 1) as row, routine.loop(scalar(size) - last - 1) as below:
                i = last + 1 + below
                x.subtract(k + row, 0, columns, lambda j: mirror(factor(i, k + row)) * x[i, j])
            exchange(last)
            done.set(k)
    return x.tensor
