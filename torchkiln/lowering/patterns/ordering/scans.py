"""Running sums, products and extremes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from torchkiln.lowering.functions import complex_math, exponential, floats
from torchkiln.lowering.ir import dtypes
from torchkiln.lowering.ir.backend import is_portable, unless_portable
from torchkiln.lowering.ir.dtypes import DType
from torchkiln.lowering.ir.index import Size, ceildiv, fixed, larger, smaller
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.program import refine
from torchkiln.lowering.ir.routine import Private, Routine
from torchkiln.lowering.ir.scalar import Complex, Scalar, convert, identity, maximum, where
from torchkiln.lowering.ir.tensor import Tensor, cast, compute, reshape
from torchkiln.lowering.patterns.lines import as_lines, doublings, from_lines, power_of_two, replaced, with_an_axis
from torchkiln.lowering.registry import Op, pattern

_ROWS, _COLUMNS = 4, 32  # lines that go together, if they lie far apart and if they lie side by side


def _accumulator(dtype: DType) -> DType:
    """As in eager, a long run of f32 is carried in f64."""
    return {dtypes.float32: dtypes.float64, dtypes.complex64: dtypes.complex128}.get(dtype, dtype.arithmetic)


def _scan_in_lanes(x: Tensor, axis: int, start: Scalar, combine: Callable[[Any, Any], Any]) -> Tensor:
    """Several lines at once, as each of a line's steps must wait for the one before."""
    across = x.rank - 2 if axis == x.rank - 1 else x.rank - 1
    count = fixed(x.shape[across])
    width = min(_ROWS if axis > across else _COLUMNS, 1 << (count.bit_length() - 1))
    with Routine(replaced(replaced(x.shape, axis, 1), across, ceildiv(count, width))) as routine:
        result, running = routine.output(x.shape, x.dtype), Private([width], start.dtype)
        with routine.lanes(width) as lane:
            routine.write(running, [lane], start)
            line = replaced(routine.position, across, smaller(routine.position[across] * width, count - width) + lane)
            with routine.loop(x.shape[axis]) as i:
                at = replaced(line, axis, i)
                total = routine.bind(combine(routine.read(running, lane), x.at(*at).to(start.dtype)))
                routine.write(running, [lane], total)
                routine.write(result, at, total)
    return result


def _by_doubling(x: Tensor, axis: int, combine: Callable[[Sequence[Size], Any, Any], Any]) -> Tensor:
    """For portable linalg: in pass k, each element becomes `combine(position, the one 2^k before it, itself)`."""

    def step(turn: Size, runs: Tensor) -> Tensor:
        gap = power_of_two(turn)

        def element(*at: Size) -> Any:
            earlier, own = runs.at(*replaced(at, axis, larger(at[axis] - gap, 0))), runs.at(*at)
            return where(at[axis] >= gap, combine(at, earlier, own), own)

        return compute(x.shape, x.dtype, element)

    return refine(doublings(x.shape[axis]), x, step)


def _portable_scan(x: Tensor, axis: int, start: float, combine: Callable[[Any, Any], Any]) -> Tensor:
    # The partial products of a pass may overflow an f32 where the running product does not.
    wide = _accumulator(x.dtype) if start == 1 else x.dtype.arithmetic
    totals = _by_doubling(cast(with_an_axis(x), wide), axis, lambda _, a, b: combine(a, b))
    return reshape(cast(totals, x.dtype), x.shape)


def _compensated_sums(x: Tensor, axis: int) -> Tensor:
    """About as exact as eager's f64: each sum is a complex number, whose imaginary part holds its rounding error."""

    def add(_: Sequence[Size], a: Complex, b: Complex) -> Complex:
        total = a.real + b.real
        taken = total - a.real
        error = (a.real - (total - taken)) + (b.real - taken) + (a.imag + b.imag)
        return Complex(total, where(floats.is_finite(error), error, 0))

    totals = _by_doubling(cast(x, dtypes.complex64), axis, add)
    return compute(x.shape, x.dtype, lambda *at: totals.at(*at).real + totals.at(*at).imag)


@unless_portable(_portable_scan)
def scan(x: Tensor, axis: int, start: float, combine: Callable[[Any, Any], Any]) -> Tensor:
    lines, wide = as_lines(x, axis), _accumulator(x.dtype)
    if lines.rank > 1 and isinstance(lines.shape[-2], int) and lines.shape[-2] >= _ROWS and not x.dtype.is_complex:
        return _scan_in_lanes(x, axis % x.rank, convert(start, wide), combine)
    with Routine(lines.shape[:-1]) as routine:
        result, running = routine.output(lines.shape, x.dtype), routine.variable(convert(start, wide))
        with routine.loop(lines.shape[-1]) as i:
            running.set(combine(running.get(), lines.at(*routine.position, i).to(wide)))
            routine.write(result, (*routine.position, i), running.get())
    return from_lines(result, axis, x.shape)


def running_sum(x: Tensor, axis: int = -1) -> Tensor:
    if is_portable() and x.rank and x.dtype is dtypes.float32:
        return _compensated_sums(x, axis)
    return scan(x, axis, 0, lambda total, value: total + value)


@pattern("aten.cumsum.default")
def cumsum(op: Op, x: Tensor, axis: int, *_: Any) -> Tensor:
    return running_sum(cast(x, op.dtype), axis)


@pattern("aten.cumprod.default")
def cumprod(op: Op, x: Tensor, axis: int, *_: Any) -> Tensor:
    return scan(cast(x, op.dtype), axis, 1, lambda total, value: total * value)


def log_of_sum(a: Any, b: Any) -> Any:
    """log(exp(a) + exp(b))."""
    if isinstance(a, Complex):
        large, small = where(a.real < b.real, b, a), where(a.real < b.real, a, b)
        return where(small.real.eq(-math.inf), large, large + complex_math.log1p(complex_math.exp(small - large)))
    return where(floats.is_inf(a) & a.eq(b), a, maximum(a, b) + exponential.log1p(exponential.exp(-abs(a - b))))


@pattern("aten.logcumsumexp.default", "aten._logcumsumexp.default")
def logcumsumexp(op: Op, x: Tensor, axis: int) -> Tensor:
    return scan(x, axis, -math.inf, log_of_sum)


@pattern("aten.cummax.default", "aten.cummin.default")
def running_extreme(op: Op, x: Tensor, axis: int) -> list[Tensor]:
    lines, kind = as_lines(x, axis), Opcode(op.packet[-3:])

    def is_better(value: Scalar, old: Scalar) -> Scalar:
        return value.ne(value) | (value >= old if kind == Opcode.MAX else value <= old)

    def better(at: Sequence[Size], earlier: Scalar, later: Scalar) -> Scalar:
        return where(is_better(lines.at(*at[:-1], later), lines.at(*at[:-1], earlier)), later, earlier)

    if is_portable():
        places = _by_doubling(compute(lines.shape, dtypes.int64, lambda *at: at[-1]), -1, better)
        values = compute(lines.shape, x.dtype, lambda *at: lines.stored(*at[:-1], places.at(*at)))
        return [from_lines(result, axis, x.shape) for result in (values, places)]
    with Routine(lines.shape[:-1]) as routine:
        results = routine.output(lines.shape, x.dtype), routine.output(lines.shape, dtypes.int64)
        best, place = routine.variable(identity(kind, x.dtype.arithmetic)), routine.variable(0)
        with routine.loop(lines.shape[-1]) as i:
            value, old = lines.at(*routine.position, i), best.get()
            wins = is_better(value, old)
            best.set(where(wins, value, old))
            place.set(where(wins, i, place.get()))
            for result, variable in zip(results, (best, place), strict=True):
                routine.write(result, (*routine.position, i), variable.get())
    return [from_lines(result, axis, x.shape) for result in results]
