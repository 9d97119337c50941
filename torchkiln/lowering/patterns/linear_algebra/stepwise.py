"""The factorizations for portable linalg: a loop over columns, in which each turn is a few ops on whole matrices."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torchkiln.lowering.functions.floats import sqrt
from torchkiln.lowering.ir.dtypes import int32, int64
from torchkiln.lowering.ir.index import Size, smaller
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.program import refine, repeat
from torchkiln.lowering.ir.scalar import Scalar, convert, fold, maximum, reduce, scalar, where
from torchkiln.lowering.ir.tensor import Tensor, compute
from torchkiln.lowering.patterns.matrices import conjugate, real, rough_size, squared


def _is(index: Any, wanted: Any) -> Scalar:
    return scalar(index).eq(wanted)


def _like(x: Tensor, element: Callable[..., Any]) -> Tensor:
    """A batch of matrices like `x`, from `element(batch, row, column)`."""
    return compute(x.shape, x.dtype, lambda *at: element(at[:-2], *at[-2:]))


def _with_entry(vectors: Tensor, k: Size, value: Callable[..., Any]) -> Tensor:
    def element(*at: Size) -> Any:
        return where(_is(at[-1], k), convert(value(*at[:-1]), vectors.dtype.arithmetic), vectors.at(*at))

    return compute(vectors.shape, vectors.dtype, element)


def _first_failure(info: Tensor, k: Size, fails: Callable[..., Scalar]) -> Tensor:
    return compute(info.shape, int32, lambda *at: where(info.at(*at).eq(0) & fails(*at), k + 1, info.at(*at)))


def cholesky(x: Tensor) -> list[Tensor]:
    def step(k: Size, factor: Tensor, info: Tensor) -> list[Tensor]:
        def is_positive(*batch: Size) -> Scalar:
            return real(factor.at(*batch, k, k)) > 0

        def element(batch: tuple[Size, ...], i: Size, j: Size) -> Any:
            old, root = factor.at(*batch, i, j), sqrt(real(factor.at(*batch, k, k)))
            weight, row = (factor.at(*batch, k, column) / root for column in (i, j))
            new = where(i > k, old - conjugate(weight) * row, where(j > k, row, root))
            return where(info.at(*batch).eq(0) & is_positive(*batch) & (i >= k) & (j >= i), new, old)

        return [_like(factor, element), _first_failure(info, k, lambda *batch: ~is_positive(*batch))]

    upper = _like(x, lambda batch, i, j: where(i <= j, x.at(*batch, i, j), 0))
    return repeat(x.shape[-1], [upper, compute(x.shape[:-2], int32, lambda *_: 0)], step)


def lu_factor(x: Tensor, steps: Size) -> list[Tensor]:
    batches, rows = x.shape[:-2], x.shape[-2]

    def step(k: Size, lu: Tensor, pivots: Tensor, info: Tensor) -> list[Tensor]:
        def largest_below(*batch: Size) -> Scalar:
            def compare(below: Size, chosen: Scalar, largest: Scalar) -> list[Scalar]:
                candidate = rough_size(lu.at(*batch, k + 1 + below, k))
                return [
                    where(candidate > largest, k + 1 + below, chosen),
                    where(candidate > largest, candidate, largest),
                ]

            return fold(rows - k - 1, [scalar(k), rough_size(lu.at(*batch, k, k))], compare)[0]

        others = compute(batches, int64, largest_below)

        def pivot(*batch: Size) -> Any:
            return lu.at(*batch, others.at(*batch), k)

        def element(batch: tuple[Size, ...], i: Size, j: Size) -> Any:
            other = others.at(*batch)
            source = where(_is(i, k), other, where(_is(i, other), k, i))
            old, weight = lu.at(*batch, source, j), lu.at(*batch, source, k) / pivot(*batch)
            new = where(j > k, old - weight * lu.at(*batch, other, j), weight)
            return where(pivot(*batch).ne(0) & (i > k) & (j >= k), new, old)

        return [
            _like(lu, element),
            _with_entry(pivots, k, lambda *batch: others.at(*batch) + 1),
            _first_failure(info, k, lambda *batch: pivot(*batch).eq(0)),
        ]

    return repeat(steps, [x, *(compute(shape, int32, lambda *_: 0) for shape in ([*batches, steps], batches))], step)


def row_order(swaps: Tensor, rows: Size) -> Tensor:
    """Each row is followed back through the swaps."""
    count = smaller(swaps.shape[-1], rows)

    def element(*at: Size) -> Scalar:
        def undo(turn: Size, row: Scalar) -> list[Scalar]:
            k = count - 1 - turn
            other = swaps.at(*at[:-1], k)
            return [where(row.eq(k), other, where(row.eq(other), k, row))]

        return fold(count, [scalar(at[-1])], undo)[0]

    return compute([*swaps.shape[:-1], rows], int64, element)


def substitute(a: Tensor, b: Tensor, upper: bool, unit: bool) -> Tensor:
    size = b.shape[-2]

    def step(done: Size, solution: Tensor) -> Tensor:
        k = size - 1 - done if upper else done

        def element(batch: tuple[Size, ...], i: Size, j: Size) -> Any:
            old, known = solution.at(*batch, i, j), solution.at(*batch, k, j)
            known = known if unit else known / a.broadcast_at(*batch, k, k)
            rest = where(i < k if upper else i > k, old - a.broadcast_at(*batch, i, k) * known, old)
            return where(_is(i, k), known, rest)

        return _like(solution, element)

    return refine(size, b, step)


def _reflected(x: Tensor, top: Size, stored: Callable[..., Any], tau: Callable[..., Any]) -> Tensor:
    """(I - tau v v^H) x, where v is zero before row `top`, 1 there, and `stored(*batch, row)` after it."""

    def v(batch: tuple[Size, ...], i: Size) -> Any:
        return where(i > top, stored(*batch, i), 1)

    def overlap(*at: Size) -> Any:
        batch, j = at[:-1], at[-1]
        return reduce(
            Opcode.ADD, [x.shape[-2]], lambda i: where(i >= top, conjugate(v(batch, i)) * x.at(*batch, i, j), 0)
        )

    def element(batch: tuple[Size, ...], i: Size, j: Size) -> Any:
        old = x.at(*batch, i, j)
        return where(i >= top, old - tau(*batch) * v(batch, i) * overlaps.at(*batch, j), old)

    overlaps = compute([*x.shape[:-2], x.shape[-1]], x.dtype, overlap)
    return _like(x, element)


def householder_qr(x: Tensor, steps: Size) -> list[Tensor]:
    batches, rows = x.shape[:-2], x.shape[-2]

    def step(k: Size, packed: Tensor, taus: Tensor) -> list[Tensor]:
        def first(*batch: Size) -> Any:
            return packed.at(*batch, k, k)

        def over_column(kind: Opcode, term: Callable[..., Scalar]) -> Tensor:
            def element(*batch: Size) -> Scalar:
                return reduce(kind, [rows], lambda i: where(i >= k, term(batch, i, packed.at(*batch, i, k)), 0))

            return compute(batches, x.dtype.real, element)

        def scale(*batch: Size) -> Scalar:
            return maximum(largest.at(*batch), abs(real(first(*batch))))  # keeps the squares in range

        def image(*batch: Size) -> Scalar:
            norm = scale(*batch) * sqrt(squares.at(*batch))
            return where(real(first(*batch)) >= 0, -norm, norm)

        def tau(*batch: Size) -> Any:
            return where(largest.at(*batch).ne(0), (image(*batch) - first(*batch)) / image(*batch), 0)

        def column(*at: Size) -> Any:
            batch, old = at[:-1], packed.at(*at, k)
            new = where(at[-1] > k, old / (first(*batch) - image(*batch)), image(*batch))
            return where(largest.at(*batch).ne(0) & (at[-1] >= k), new, old)

        def element(batch: tuple[Size, ...], i: Size, j: Size) -> Any:
            return where(j > k, rest.at(*batch, i, j), where(j < k, packed.at(*batch, i, j), columns.at(*batch, i)))

        largest = over_column(Opcode.MAX, lambda _, i, a: rough_size(where(i > k, a, a - real(a))))
        squares = over_column(Opcode.ADD, lambda batch, _, a: squared(a / scale(*batch)))
        columns = compute(packed.shape[:-1], x.dtype, column)
        rest = _reflected(packed, k, columns.at, lambda *batch: conjugate(tau(*batch)))
        return [_like(packed, element), _with_entry(taus, k, tau)]

    return repeat(steps, [x, compute([*batches, steps], x.dtype, lambda *_: 0)], step)


def times_q(packed: Tensor, taus: Tensor, x: Tensor, adjoint: bool = False, shift: int = 0) -> Tensor:
    count = taus.shape[-1] - shift

    def step(turn: Size, result: Tensor) -> Tensor:
        k = turn if adjoint else count - 1 - turn

        def tau(*batch: Size) -> Any:
            return conjugate(taus.at(*batch, k)) if adjoint else taus.at(*batch, k)

        return _reflected(result, k + shift, lambda *at: packed.at(*at, k), tau)

    return refine(count, x, step)
