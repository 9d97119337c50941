"""Eigenvalues of Hermitian matrices, and singular values, computed in f64 where there is one.

A vector is determined only up to its sign or phase, which may differ from LAPACK's.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torchkiln.lowering.functions.floats import is_finite, sqrt
from torchkiln.lowering.ir import dtypes
from torchkiln.lowering.ir.backend import widest_float
from torchkiln.lowering.ir.index import Size, larger, named
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.program import require
from torchkiln.lowering.ir.routine import Routine
from torchkiln.lowering.ir.scalar import Scalar, convert, guard, maximum, minimum, reduce, scalar, where
from torchkiln.lowering.ir.tensor import Tensor, compute
from torchkiln.lowering.patterns.linear_algebra.factorizations import householder_qr, times_q
from torchkiln.lowering.patterns.matrices import (
    Work,
    conjugate,
    copy_of,
    held,
    make_reflector,
    real,
    reflector_element,
    rough_size,
    squared,
    summed,
)
from torchkiln.lowering.patterns.ordering.sorting import by_value, sorted_places
from torchkiln.lowering.registry import Op, pattern

# By the width of a float.
_EPSILON = {32: 2.0**-23, 64: 2.0**-52}
_NEGLIGIBLE = {32: 1e-8, 64: 1e-70}  # beside a largest element of 1; its fourth power does not underflow
_MOST_SWEEPS = 60


def _normalized(x: Tensor, function: str) -> tuple[Tensor, Tensor]:
    """Each matrix in the widest float, with its largest element near 1, and what it was divided by."""
    real_type = dtypes.float64 if x.dtype.real is dtypes.float64 else widest_float()
    wide = dtypes.BY_NAME[f"complex{2 * real_type.bits}"] if x.dtype.is_complex else real_type

    def largest(*batch: Size) -> Scalar:
        size = reduce(Opcode.MAX, x.shape[-2:], lambda i, j: rough_size(x.at(*batch, i, j).to(wide)))
        return where(size <= 0, 1, size)

    scale = compute(x.shape[:-2], real_type, largest)
    require(scale.shape, lambda *at: is_finite(scale.at(*at)), f"{function}: the matrix holds non-finite values")
    return compute(x.shape, wide, lambda *at: x.at(*at).to(wide) / scale.at(*at[:-2])), scale


def _require_convergence(converged: Work, function: str) -> None:
    require(converged.tensor.shape, converged.tensor.at, f"{function}: the algorithm failed to converge")


def _unit(i: Size, j: Size) -> Scalar:
    return scalar(i).eq(j)


def _tridiagonal(x: Tensor) -> tuple[Tensor, Tensor]:
    """A similar real tridiagonal matrix, with the reflectors that lead to it stored below; and their factors."""
    size = x.shape[-1]
    with Routine(x.shape[:-2]) as routine:
        a = copy_of(routine, x)
        taus, v, w = (Work(routine, [size], x.dtype) for _ in range(3))
        with routine.loop(size - 1) as k:
            top = k + 1
            taus[k] = tau = make_reflector(a, top, size, k)
            v.assign((), top, size, reflector_element(lambda i: a[i, k], top))
            w.assign((), top, size, lambda _: 0)
            with routine.loop(size - top) as i:
                weight = held(routine, tau * v[top + i])
                w.assign((), top, size, lambda j: w[j] + weight * conjugate(a[top + i, j]))
            overlap = summed(routine, top, size, x.dtype, lambda j: conjugate(w[j]) * v[j])
            correction = held(routine, tau * overlap * 0.5)
            w.assign((), top, size, lambda j: w[j] - correction * v[j])
            with routine.loop(size - top) as i:
                vi, wi = v[top + i], w[top + i]
                a.subtract(top + i, top, size, lambda j: vi * conjugate(w[j]) + wi * conjugate(v[j]))
    return a.tensor, taus.tensor


def _rotate(work: Work, p: Any, q: Any, cosine: Scalar, sine: Any) -> None:
    with work.routine.loop(work.tensor.shape[-1], independent=True) as j:
        a, b = work[p, j], work[q, j]
        work[p, j], work[q, j] = a * cosine + b * conjugate(sine), b * cosine - a * sine


def _chase(d: Work, e: Work, vectors: Work, low: Scalar, high: Scalar) -> None:
    """One implicit QR step with Wilkinson's shift, on rows `low` to `high` of a tridiagonal matrix."""
    routine = d.routine
    gap, corner = (d[high - 1] - d[high]) * 0.5, e[high - 1]
    radius = sqrt(gap * gap + corner * corner)
    shift = d[high] - corner * corner / (gap + where(gap < 0, -radius, radius))
    lead, bulge = routine.variable(d[low] - shift), routine.variable(e[low])
    with routine.loop(high - low) as step:
        k, x, z = low + step, lead.get(), bulge.get()
        length = routine.bind(sqrt(x * x + z * z))
        cosine, sine = routine.bind(where(length > 0, x / length, 1)), routine.bind(where(length > 0, z / length, 0))
        with routine.when(k > low):
            e[k - 1] = length
        a, b, between, following = d[k], d[k + 1], e[k], e[k + 1]
        moved = sine * (sine * (b - a) + 2 * cosine * between)
        d[k], d[k + 1] = a + moved, b - moved
        e[k], e[k + 1] = cosine * sine * (b - a) + (cosine * cosine - sine * sine) * between, cosine * following
        lead.set(e[k])
        bulge.set(sine * following)
        _rotate(vectors, k, k + 1, cosine, sine)


def _diagonalize(band: Tensor, with_vectors: bool) -> tuple[Tensor, Tensor]:
    """The eigenvalues of a real tridiagonal matrix, and its eigenvectors as rows."""
    size, dtype = band.shape[-1], band.dtype.real
    epsilon = _EPSILON[dtype.bits]
    with Routine(band.shape[:-2]) as routine:

        def below(i: Size) -> Scalar:
            return guard(i + 1 < size, real(band.at(*routine.position, i + 1, i)), 0)

        d = Work(routine, [size], dtype, lambda i: real(band.at(*routine.position, i, i)))
        e = Work(routine, [size], dtype, below)
        vectors = Work(routine, [size, size if with_vectors else 0], dtype, _unit)
        converged = Work(routine, [], dtypes.bool_)

        def is_coupled(row: Scalar) -> Scalar:
            above = maximum(row - 1, 0)
            return (row > 0) & (abs(e[above]) > (abs(d[above]) + abs(d[row])) * epsilon + epsilon**2)

        high, steps = routine.variable(size - 1), routine.variable(0)
        with routine.loop_while(lambda: (high.get() > 0) & (steps.get() < _MOST_SWEEPS * size)):
            low = routine.variable(high.get())
            with routine.loop_while(lambda: is_coupled(low.get())):
                low.set(low.get() - 1)
            with routine.when(low.get() < high.get()):
                _chase(d, e, vectors, low.get(), high.get())
            with routine.otherwise():
                high.set(high.get() - 1)
                e[high.get()] = 0
            steps.set(steps.get() + 1)
        converged[()] = high.get() <= 0
    _require_convergence(converged, "linalg.eigh")
    return d.tensor, vectors.tensor


def _in_order(values: Tensor, scale: Tensor, descending: bool) -> tuple[Tensor, Tensor]:
    order = sorted_places(by_value(values, descending))
    return order, compute(
        values.shape, values.dtype, lambda *at: values.at(*at[:-1], order.at(*at)) * scale.at(*at[:-1])
    )


@pattern("aten._linalg_eigh.default")
def eigh(op: Op, x: Tensor, triangle: str, with_vectors: bool) -> list[Tensor]:
    def hermitian(*at: Size) -> Any:
        *batch, i, j = at
        own, is_given = x.at(*at), i > j if triangle.upper() == "L" else i < j
        return where(_unit(i, j), convert(real(own), x.dtype), where(is_given, own, conjugate(x.at(*batch, j, i))))

    matrix, scale = _normalized(compute(x.shape, x.dtype, hermitian), "linalg.eigh")
    band, taus = _tridiagonal(matrix)
    values, rows = _diagonalize(band, with_vectors)
    order, values = _in_order(values, scale, False)
    vectors = compute(op.shapes[1], matrix.dtype, lambda *at: rows.at(*at[:-2], order.at(*at[:-2], at[-1]), at[-2]))
    return [values, times_q(band, taus, vectors, shift=1) if with_vectors else vectors]


def _orthogonalize(batch: tuple[Size, ...], size: Size, width: Size, dtype: dtypes.DType, fill: Any) -> Tensor:
    """Rotates pairs of rows until their first `size` elements are orthogonal: one-sided Jacobi."""
    with Routine(batch) as routine:
        rows = Work(routine, [size, width], dtype, lambda i, j: fill(*routine.position, i, j))
        converged, sweeps = Work(routine, [], dtypes.bool_), routine.variable(0)
        tolerance = (4 * _EPSILON[dtype.real.bits]) ** 2 * scalar(size, dtype.real)

        def dot(p: Size, q: Size) -> Any:
            row = functools.partial(rows.tensor.at, *routine.position)
            if p is q:
                return routine.bind(reduce(Opcode.ADD, [size], lambda j: squared(row(p, j))))
            return held(routine, reduce(Opcode.ADD, [size], lambda j: conjugate(row(p, j)) * row(q, j)))

        converged[()] = False
        with routine.loop_while(lambda: ~converged[()] & (sweeps.get() < _MOST_SWEEPS)):
            converged[()] = True
            sweeps.set(sweeps.get() + 1)
            with routine.loop(size - 1) as p, routine.loop(size - 1 - p) as after:
                q = p + 1 + after
                first, second, overlap = dot(p, p), dot(q, q), dot(p, q)
                matters = minimum(first, second) > _NEGLIGIBLE[dtype.real.bits] ** 2
                with routine.when(matters & (squared(overlap) > tolerance * first * second)):
                    converged[()] = False
                    gap = (first - second) * 0.5
                    radius = sqrt(gap * gap + squared(overlap))
                    tangent = overlap / (gap + where(gap < 0, -radius, radius))
                    cosine = routine.bind(1 / sqrt(1 + squared(tangent)))
                    _rotate(rows, p, q, cosine, held(routine, tangent * cosine))
    _require_convergence(converged, "linalg.svd")
    return rows.tensor


def _left_vectors(columns: Tensor, packed: Tensor, taus: Tensor, count: Size) -> Tensor:
    """Normalizing `columns` by QR also gives unit vectors where a singular value is zero."""
    batch, size, dtype = columns.shape[:-2], columns.shape[-1], columns.dtype
    inner, inner_taus = householder_qr(columns, size)

    def sign(*at: Size) -> Scalar:
        return where(_unit(*at[-2:]), where(real(inner.at(*at)) < 0, scalar(-1, dtype.real), 1), 0)

    small = times_q(inner, inner_taus, compute(columns.shape, dtype, sign))

    def extended(*at: Size) -> Any:
        return guard((at[-2] < size) & (at[-1] < size), small.at(*at), convert(_unit(*at[-2:]), dtype))

    return times_q(packed, taus, compute([*batch, packed.shape[-2], count], dtype, extended))


@pattern("aten._linalg_svd.default")
def svd(op: Op, x: Tensor, is_full: bool, with_vectors: bool, *_: Any) -> list[Tensor]:
    batch, (m, n) = x.shape[:-2], x.shape[-2:]
    long, short, is_tall = named(larger(m, n)), op.shapes[1][-1], m >= n

    def either(tall: Callable[..., Any], wide: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *at: guard(is_tall, tall(*at), wide(*at[:-2], at[-1], at[-2]))

    matrix, scale = _normalized(compute([*batch, long, short], x.dtype, either(x.at, x.at)), "linalg.svd")
    packed, taus = householder_qr(matrix, short)

    def column_beside_unit(*at: Size) -> Any:
        *outer, i, j = at
        return guard(j <= i, packed.at(*outer, j, i), convert(_unit(i + short, j), matrix.dtype))

    rows = _orthogonalize(batch, short, short * (2 if with_vectors else 1), matrix.dtype, column_beside_unit)
    norms = compute(
        op.shapes[1], scale.dtype, lambda *at: sqrt(reduce(Opcode.ADD, [short], lambda j: squared(rows.at(*at, j))))
    )
    order, values = _in_order(norms, scale, True)
    if not with_vectors:
        nothing = compute(op.shape, x.dtype, lambda *_: 0)
        return [nothing, values, nothing]

    def right(*at: Size) -> Any:
        return conjugate(rows.at(*at[:-2], order.at(*at[:-1]), short + at[-1]))

    def column(*at: Size) -> Any:
        return rows.at(*at[:-2], order.at(*at[:-2], at[-1]), at[-2])

    left = _left_vectors(
        compute([*batch, short, short], matrix.dtype, column), packed, taus, long if is_full else short
    )
    return [
        compute(op.shape, x.dtype, either(left.at, right)),
        values,
        compute(op.shapes[2], x.dtype, either(right, left.at)),
    ]
