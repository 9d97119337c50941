"""Reductions over runs of rows whose bounds are data: bags of embeddings, and segments."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from torchkiln.lowering.ir import dtypes
from torchkiln.lowering.ir.backend import is_portable
from torchkiln.lowering.ir.index import Size, clamp, smaller
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.program import checked_indices, require
from torchkiln.lowering.ir.routine import Routine
from torchkiln.lowering.ir.scalar import Scalar, fold, guard, identity, maximum, reduce, scalar, where
from torchkiln.lowering.ir.tensor import Tensor, cast, compute
from torchkiln.lowering.patterns.lines import by_element, replaced
from torchkiln.lowering.patterns.matrices import Work
from torchkiln.lowering.patterns.ordering.scans import running_sum
from torchkiln.lowering.patterns.ordering.sorting import bisect
from torchkiln.lowering.registry import Op, Refused, pattern

_MEAN, _MAX = 1, 2


def _bounds(offset: Callable[..., Scalar], shape: tuple[Size, ...], length: Size) -> Callable[..., tuple[Size, Size]]:
    """For each position in `shape`, the start and the length of its run, which are checked and safe to use."""

    def ends(*at: Size) -> tuple[Scalar, Scalar]:
        return offset(*at), offset(*at[:-1], at[-1] + 1)

    def is_valid(*at: Size) -> Scalar:
        start, end = ends(*at)
        return (start >= 0) & (start <= end) & (end <= length)

    def run(*at: Size) -> tuple[Size, Size]:
        start, end = (clamp(each.as_index(), 0, length) for each in ends(*at))
        return start, end - start

    require(shape, is_valid, "the offsets must not decrease, and must lie within the input", "index")
    return run


@pattern("aten._embedding_bag.default", "aten._embedding_bag_forward_only.default")
def embedding_bag(op: Op, table: Tensor, tokens: Tensor, offsets: Tensor, _: bool, mode: int, *rest: Any) -> Any:
    _, weights, _, padding = rest
    bags, offsets = op.shape[0], cast(offsets, dtypes.int64)
    tokens = checked_indices(tokens, table.shape[0], what="an embedding's index")
    require([smaller(offsets.numel, 1)], lambda i: offsets.at(i).eq(0), "the first offset must be 0")

    def offset(i: Size) -> Scalar:
        return guard(i < offsets.numel, offsets.at(i), tokens.numel)

    run = _bounds(offset, (bags,), tokens.numel)
    combine = _combined_by_element if is_portable() else _combined
    totals, sizes, winners = combine(op.shape, run, tokens, table, weights, mode, padding)

    def size_of(bag: Size, *_: Size) -> Scalar:
        return guard(bag < bags, sizes.at(bag), 0)

    owners = compute(op.shapes[1], dtypes.int64, lambda i: bisect(bags, lambda bag: offset(bag) > i) - 1)
    last = winners if mode == _MAX else compute(op.shapes[3], dtypes.int64, size_of)
    return [totals, owners, compute(op.shapes[2], dtypes.int64, size_of), last]


def _combined_by_element(
    shape: Sequence[Size], run: Any, tokens: Tensor, table: Tensor, weights: Tensor | None, mode: int, padding: int
) -> list[Tensor]:
    """As `_combined`, for portable linalg."""

    def combined(bag: Size, j: Size) -> list[Scalar]:
        start, length = run(bag)

        def take(i: Size, total: Scalar, size: Scalar, winner: Scalar) -> list[Scalar]:
            token = tokens.at(start + i)
            value, counts = table.at(token, j), token.ne(padding)
            wins = counts & (size.eq(0) | (value > total) | (mode != _MAX))
            new = value if mode == _MAX else total + (value * weights.at(start + i) if weights else value)
            return [where(wins, new, total), size + counts.to(dtypes.int64), where(wins, token, winner)]

        total, size, winner = fold(length, [scalar(0, table.dtype.arithmetic), scalar(0), scalar(0)], take)
        return [total / maximum(size, 1).to(total.dtype) if mode == _MEAN else total, size, winner]

    return [
        compute(shape, table.dtype, lambda *at: combined(*at)[0]),
        compute(shape[:1], dtypes.int64, lambda bag: combined(bag, 0)[1]),
        compute(shape, dtypes.int64, lambda *at: combined(*at)[2]),
    ]


def _combined(
    shape: Sequence[Size], run: Any, tokens: Tensor, table: Tensor, weights: Tensor | None, mode: int, padding: int
) -> list[Tensor]:
    """Each bag's result, its number of tokens, and the token that gave each maximum."""
    (bags, width), wide = shape, table.dtype.arithmetic
    with Routine([bags]) as routine:
        start, length = (routine.bind(scalar(each)) for each in run(*routine.position))
        totals, sizes = Work(routine, [width], wide, lambda _: 0), Work(routine, [], dtypes.int64)
        winners = Work(routine, [width if mode == _MAX else 0], dtypes.int64, lambda _: 0)
        sizes[()] = 0
        with routine.loop(length) as i:
            token, earlier = routine.bind(tokens.at(start + i)), sizes[()]
            with routine.when(token.ne(padding)):
                sizes[()] = earlier + 1
                with routine.loop(width, independent=True) as j:
                    value, total = table.at(token, j), totals[j]
                    if mode == _MAX:
                        wins = earlier.eq(0) | (value > total)
                        totals[j], winners[j] = where(wins, value, total), where(wins, token, winners[j])
                    else:
                        totals[j] = total + (value * weights.at(start + i) if weights else value)
        if mode == _MEAN:
            divisor = maximum(sizes[()], 1).to(wide)
            totals.assign((), 0, width, lambda j: totals[j] / divisor)
    return [totals.tensor, sizes.tensor, winners.tensor]


@pattern("aten.segment_reduce.default")
def segment_reduce(op: Op, x: Tensor, how: str, lengths: Any, indices: Any, offsets: Any, axis: int, *rest: Any) -> Any:
    if indices is not None:
        raise Refused("segments must be given by lengths or offsets")
    axis, initial, wide = axis % x.rank, rest[-1], x.dtype.arithmetic
    kind = Opcode({"sum": "add", "mean": "add", "prod": "mul", "amax": "max", "amin": "min"}.get(how, how))
    if offsets is None:
        ends = running_sum(cast(lengths, dtypes.int64))
        shape = replaced(ends.shape, -1, ends.shape[-1] + 1)
        offsets = compute(shape, ends.dtype, lambda *at: guard(at[-1] > 0, ends.at(*at[:-1], at[-1] - 1), 0))
    run = _bounds(cast(offsets, dtypes.int64).at, op.shape[: axis + 1], x.shape[axis])

    def element(*at: Size) -> Scalar:
        start, length = run(*at[: axis + 1])
        first = identity(kind, wide) if initial is None else scalar(initial, wide)
        total = reduce(kind, [length + 1], lambda i: guard(i > 0, x.at(*replaced(at, axis, start + i - 1)), first))
        if how == "mean":
            total = where(length > 0, total / scalar(length, wide), math.nan if initial is None else first)
        return total

    return by_element(op.shape, x.dtype, element)
