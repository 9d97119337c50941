"""Cholesky, LU and QR factorizations, and triangular solves. Each inner loop runs along a row."""

from __future__ import annotations

from typing import Any

from torchkiln.lowering.functions.floats import sqrt
from torchkiln.lowering.ir import dtypes
from torchkiln.lowering.ir.backend import is_portable, unless_portable
from torchkiln.lowering.ir.index import Size, smaller
from torchkiln.lowering.ir.program import checked_indices
from torchkiln.lowering.ir.routine import Routine
from torchkiln.lowering.ir.scalar import scalar, where
from torchkiln.lowering.ir.tensor import Tensor, compute, expand
from torchkiln.lowering.patterns.linear_algebra import stepwise
from torchkiln.lowering.patterns.matrices import (
    Work,
    conjugate,
    copy_of,
    held,
    make_reflector,
    real,
    reflect,
    reflector_element,
    require_success,
    transposed,
)
from torchkiln.lowering.registry import Op, Refused, pattern


@pattern("aten._linalg_check_errors")
def check_errors(op: Op, info: Tensor, function: str, *_: Any) -> list[Tensor]:
    require_success(info, function)
    return []


@pattern("aten.linalg_cholesky_ex.default")
def cholesky(op: Op, x: Tensor, upper: bool, checks: bool) -> list[Tensor]:
    factor, info = _upper_cholesky(x if upper else transposed(x))
    if checks:
        require_success(info, "linalg.cholesky_ex")
    return [factor if upper else transposed(factor), info]


@unless_portable(stepwise.cholesky)
def _upper_cholesky(x: Tensor) -> list[Tensor]:
    size = x.shape[-1]
    with Routine(x.shape[:-2]) as routine:
        factor = Work(routine, [size, size], x.dtype, lambda i, j: where(i <= j, x.at(*routine.position, i, j), 0))
        info = Work(routine, [], dtypes.int32)
        info[()] = 0
        with routine.loop(size) as k, routine.when(info[()].eq(0)):
            diagonal = real(factor[k, k])
            with routine.when(diagonal > 0):
                root = routine.bind(sqrt(diagonal))
                factor[k, k] = root
                factor.assign((k,), k + 1, size, lambda j: factor[k, j] / root)
                with routine.loop(size - k - 1) as below:
                    weight = conjugate(factor[k, k + 1 + below])
                    factor.subtract(k + 1 + below, k + 1 + below, size, lambda j: weight * factor[k, j])
            with routine.otherwise():
                info[()] = k + 1
    return [factor.tensor, info.tensor]


@pattern("aten.linalg_lu_factor_ex.default")
def lu_factor(op: Op, x: Tensor, pivots_rows: bool, checks: bool) -> list[Tensor]:
    if not pivots_rows:
        raise Refused("LU without pivoting does not exist on the CPU")
    lu, pivots, info = _lu_factor(x, op.shapes[1][-1])
    if checks:
        require_success(info, "linalg.lu_factor_ex")
    return [lu, pivots, info]


@unless_portable(stepwise.lu_factor)
def _lu_factor(x: Tensor, steps: Size) -> list[Tensor]:
    rows, columns = x.shape[-2:]
    with Routine(x.shape[:-2]) as routine:
        lu, pivots, info = copy_of(routine, x), Work(routine, [steps], dtypes.int32), Work(routine, [], dtypes.int32)
        info[()] = 0
        with routine.loop(steps) as k:
            other = lu.largest_below(k, k, rows)
            pivots[k] = other + 1
            lu.exchange(k, other)
            pivot = lu[k, k]
            with routine.when(pivot.ne(0)), routine.loop(rows - k - 1) as below:
                weight = held(routine, lu[k + 1 + below, k] / pivot)
                lu[k + 1 + below, k] = weight
                lu.subtract(k + 1 + below, k + 1, columns, lambda j: weight * lu[k, j])
            with routine.when(pivot.eq(0) & info[()].eq(0)):
                info[()] = k + 1
    return [lu.tensor, pivots.tensor, info.tensor]


@pattern("aten.lu_unpack.default")
def lu_unpack(op: Op, lu: Tensor, pivots: Tensor, *_: Any) -> list[Tensor]:
    def lower(*at: Size) -> Any:
        return where(at[-2] > at[-1], lu.at(*at), scalar(at[-2]).eq(at[-1]).to(lu.dtype.real))

    def upper(*at: Size) -> Any:
        return where(at[-2] <= at[-1], lu.at(*at), 0)

    order = None if 0 in op.shape else _row_order(pivots, op.shape[-1])
    elements = (lambda *at: order and order.at(*at[:-2], at[-1]).eq(at[-2]), lower, upper)
    return [compute(shape, lu.dtype, element) for shape, element in zip(op.shapes, elements, strict=True)]


def _row_order(pivots: Tensor, rows: Size) -> Tensor:
    swaps = checked_indices(compute(pivots.shape, dtypes.int64, lambda *at: pivots.at(*at) - 1), rows, what="a pivot")
    if is_portable():
        return stepwise.row_order(swaps, rows)
    with Routine(pivots.shape[:-1]) as routine:
        order = Work(routine, [rows], dtypes.int64, lambda i: i)
        with routine.loop(smaller(pivots.shape[-1], rows)) as k:
            other = swaps.at(*routine.position, k)
            order[k], order[other] = order[other], order[k]
    return order.tensor


@pattern("aten.linalg_solve_triangular.default")
def solve_triangular(op: Op, a: Tensor, b: Tensor, upper: bool, left: bool, unit: bool) -> Tensor:
    b = expand(b, op.shape)
    if not left:
        a, b, upper = transposed(a), transposed(b), not upper
    solution = _substitute(a, b, upper, unit)
    return solution if left else transposed(solution)


@unless_portable(stepwise.substitute)
def _substitute(a: Tensor, b: Tensor, upper: bool, unit: bool) -> Tensor:
    size, columns = b.shape[-2:]
    with Routine(b.shape[:-2]) as routine:
        solution = copy_of(routine, b)
        with routine.loop(size) as done:
            i = size - 1 - done if upper else done
            with routine.loop(done) as step:
                k = size - 1 - step if upper else step
                weight = held(routine, a.broadcast_at(*routine.position, i, k))
                solution.subtract(i, 0, columns, lambda j: weight * solution[k, j])
            if not unit:
                diagonal = held(routine, a.broadcast_at(*routine.position, i, i))
                solution.assign((i,), 0, columns, lambda j: solution[i, j] / diagonal)
    return solution.tensor


@unless_portable(stepwise.householder_qr)
def householder_qr(x: Tensor, steps: Size) -> list[Tensor]:
    """R with the reflectors below it, and their factors."""
    rows, columns = x.shape[-2:]
    with Routine(x.shape[:-2]) as routine:
        packed, taus, sums = copy_of(routine, x), Work(routine, [steps], x.dtype), Work(routine, [columns], x.dtype)
        with routine.loop(steps) as k:
            taus[k] = tau = make_reflector(packed, k, rows, k)
            v = reflector_element(lambda i: packed[i, k], k)
            reflect(packed, sums, (k, rows), (k + 1, columns), v, conjugate(tau))
    return [packed.tensor, taus.tensor]


@unless_portable(stepwise.times_q)
def times_q(packed: Tensor, taus: Tensor, x: Tensor, adjoint: bool = False, shift: int = 0) -> Tensor:
    """The product of the reflectors, or its adjoint, times `x`. Reflector k starts in row k + `shift`."""
    (rows, columns), steps = x.shape[-2:], taus.shape[-1]
    with Routine(x.shape[:-2]) as routine:
        result, sums = copy_of(routine, x), Work(routine, [columns], x.dtype)
        with routine.loop(steps - shift) as step:
            k = step if adjoint else steps - shift - 1 - step
            tau = taus.at(*routine.position, k)
            v = reflector_element(lambda i: packed.at(*routine.position, i, k), k + shift)
            reflect(result, sums, (k + shift, rows), (0, columns), v, conjugate(tau) if adjoint else tau)
    return result.tensor


@pattern("aten.geqrf.default")
def geqrf(op: Op, x: Tensor) -> list[Tensor]:
    return householder_qr(x, op.shapes[1][-1])


@pattern("aten.linalg_qr.default")
def qr(op: Op, x: Tensor, mode: str) -> list[Tensor]:
    packed, taus = householder_qr(x, smaller(*x.shape[-2:]))
    q = compute(op.shape, x.dtype, lambda *at: scalar(at[-2]).eq(at[-1]))
    r = compute(op.shapes[1], x.dtype, lambda *at: where(at[-2] <= at[-1], packed.at(*at), 0))
    return [q if mode == "r" else times_q(packed, taus, q), r]


@pattern("aten.linalg_householder_product.default")
def householder_product(op: Op, packed: Tensor, taus: Tensor) -> Tensor:
    return times_q(packed, taus, compute(op.shape, op.dtype, lambda *at: scalar(at[-2]).eq(at[-1])))


@pattern("aten.ormqr.default")
def ormqr(op: Op, packed: Tensor, taus: Tensor, x: Tensor, left: bool, adjoint: bool) -> Tensor:
    if left:
        return times_q(packed, taus, x, adjoint)
    return transposed(times_q(packed, taus, transposed(x, True), not adjoint), True)
