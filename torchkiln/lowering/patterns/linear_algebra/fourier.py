"""The discrete Fourier transform: Stockham's algorithm for a length with small factors, else Bluestein's."""

from __future__ import annotations

import cmath
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from torchkiln.lowering.functions.floats import sqrt
from torchkiln.lowering.functions.trigonometry import sin_and_cos_of_pi_times
from torchkiln.lowering.ir import dtypes
from torchkiln.lowering.ir.backend import is_portable, unless_portable, widest_float
from torchkiln.lowering.ir.dtypes import DType
from torchkiln.lowering.ir.index import Size, ceildiv, estimate, fixed, flatten, named, product, smaller, unflatten
from torchkiln.lowering.ir.products import contract
from torchkiln.lowering.ir.program import refine, require
from torchkiln.lowering.ir.routine import Routine
from torchkiln.lowering.ir.scalar import Complex, Scalar, fold, guard, scalar, where
from torchkiln.lowering.ir.tensor import Tensor, cast, compute, constant, size_from
from torchkiln.lowering.patterns.lines import as_lines, bit_length, moved, power_of_two, replaced, stored_once
from torchkiln.lowering.patterns.matrices import Work, held, small_work
from torchkiln.lowering.registry import Op, pattern

_RADICES = (4, 2, 3, 5, 7)
_LONGEST_PRODUCT = 512  # up to here, a matrix product's speed makes up for its extra arithmetic
_SHORTEST_HALVED = 96  # from here, a real transform at half the length is faster still
_UNROLLED_PASSES = 3  # of one radix, in portable linalg; more form a loop
_MANY_LINES = 32
_LINES_AT_ONCE = 8  # interleaved, so that even the first pass fills a vector
_REAL_LINES_AT_ONCE = 16  # their last pass runs across the lines, and should fill any CPU's vector


def _wide(dtype: DType) -> DType:
    return dtypes.complex128 if dtypes.float64 in (dtype.real, widest_float()) else dtypes.complex64


def _turn(numerator: Any, denominator: Size, dtype: DType) -> Complex:
    """exp(-i pi numerator / denominator)."""
    wide = _wide(dtype).real
    sine, cosine = sin_and_cos_of_pi_times(scalar(numerator, wide) / scalar(denominator, wide))
    return Complex(cosine, -sine).to(dtype)


def _small_factors(length: Size) -> dict[int, int] | None:
    if not isinstance(length, int) or length < 1:
        return None
    counts: dict[int, int] = {}
    for radix in _RADICES:
        while length % radix == 0:
            length, counts[radix] = length // radix, counts.get(radix, 0) + 1
    return counts if length == 1 else None


def _butterfly(values: Sequence[Complex]) -> list[Complex]:
    radix = len(values)
    if radix == 2:
        return [values[0] + values[1], values[0] - values[1]]
    if radix == 4:
        (a, b), (c, d) = _butterfly(values[::2]), _butterfly(values[1::2])
        d = Complex(d.imag, -d.real)
        return [a + c, b + d, a - c, b - d]
    pairs = {k: _butterfly([values[k], values[radix - k]]) for k in range(1, radix // 2 + 1)}
    results = [sum((pair[0] for pair in pairs.values()), values[0])] * radix
    for j in pairs:
        roots = {k: cmath.exp(2j * math.pi * j * k / radix) for k in pairs}
        even = sum((pairs[k][0] * root.real for k, root in roots.items()), values[0])
        odd, *others = (pairs[k][1] * root.imag for k, root in roots.items())
        odd = sum(others, odd)
        results[j], results[radix - j] = _butterfly([even, Complex(odd.imag, -odd.real)])
    return results


def _pass_by_pass(lines: Tensor, passes: dict[int, Any]) -> Tensor:
    """For portable linalg: each of Stockham's passes is an op, in which every element gathers its own terms."""
    length, dtype = lines.shape[-1], lines.dtype
    twiddles = _roots(length, length, dtype)

    def after_pass(data: Tensor, radix: int, stride: Size) -> Tensor:
        def element(*at: Size) -> Complex:
            group, j, q = at[-1] // stride // radix, at[-1] // stride % radix, at[-1] % stride
            terms = [data.at(*at[:-1], group * stride + k * (length // radix) + q) for k in range(radix)]
            chosen, *others = _butterfly(terms)
            for number, other in enumerate(others, 1):
                chosen = where(scalar(j).eq(number), other * twiddles.at(number * group * stride), chosen)
            return chosen

        return stored_once(compute(data.shape, dtype, element))

    def after_passes(data: Tensor, radix: int, times: int, done: int) -> Tensor:
        def stride(turn: Size) -> Size:
            return named(fold(turn, [scalar(done)], lambda _, size: [size * radix])[0].as_index())

        if times > _UNROLLED_PASSES:
            return refine(times, data, lambda turn, earlier: after_pass(earlier, radix, stride(turn)))
        return functools.reduce(lambda earlier, k: after_pass(earlier, radix, done * radix**k), range(times), data)

    if isinstance(length, int):
        done = 1
        for radix, times in passes.items():
            lines, done = after_passes(lines, radix, times, done), done * radix**times
        return lines
    fours, twos = (passes[radix].as_index() for radix in (4, 2))
    lines = refine(fours, lines, lambda turn, data: after_pass(data, 4, power_of_two(2 * turn)))
    halved = after_pass(lines, 2, named(length // 2))
    return compute(lines.shape, dtype, lambda *at: where(twos > 0, halved.at(*at), lines.at(*at)))


class _Interleaved:
    """The lines that one position of a routine transforms together, each in a lane. `memory` holds them twice."""

    def __init__(self, routine: Routine, memory: Work, length: Size, lanes: int) -> None:
        self.routine, self.memory, self.length, self.lanes = routine, memory, length, lanes

    def get(self, half: Any, place: Size) -> Complex:
        return Complex(self.memory[half, 0, place], self.memory[half, 1, place])

    def _put(self, half: Any, place: Size, value: Complex) -> None:
        self.memory[half, 0, place], self.memory[half, 1, place] = value.real, value.imag

    def transform(self, element: Callable[[Size, Size], Complex], passes: dict[int, Any], twiddles: Tensor) -> None:
        """Takes `element(lane, i)`. Each pass moves the data to the other half, and the last to the first."""
        routine, length, lanes = self.routine, self.length, self.lanes
        half, done = routine.variable(scalar(sum(passes.values())) & 1), routine.variable(1)
        first = half.get()
        with routine.loop(lanes) as lane, routine.loop(length) as i:
            self._put(first, i * lanes + lane, element(lane, i))
        for radix, times in passes.items():
            with routine.loop(times):
                source, stride = half.get().as_index(), done.get().as_index()
                with routine.loop(scalar(length // radix) / stride) as group:
                    factors = [held(routine, twiddles.at(j * group * stride)) for j in range(1, radix)]
                    with routine.loop(stride * lanes, independent=True) as q:
                        places = [(group * stride + k * (length // radix)) * lanes + q for k in range(radix)]
                        for j, result in enumerate(_butterfly([self.get(source, at) for at in places])):
                            place = (radix * group + j) * stride * lanes + q
                            self._put(1 - source, place, result * factors[j - 1] if j else result)
                half.set(1 - source)
                done.set(stride * radix)


def _roots(count: Size, length: Size, dtype: DType) -> Tensor:
    """The first `count` of the `length` roots of unity."""
    return stored_once(compute([count], dtype, lambda k: _turn(2 * k, length, dtype)))


@unless_portable(_pass_by_pass)
def _stockham(lines: Tensor, passes: dict[int, Any]) -> Tensor:
    """The transform of each line. `passes` says how often each radix divides the length."""
    outer, length, dtype = lines.shape[:-1], lines.shape[-1], lines.dtype
    count = product(outer)
    lanes = _LINES_AT_ONCE if estimate(count) >= _LINES_AT_ONCE - 1 else 1
    twiddles = _roots(length, length, dtype)
    with Routine([ceildiv(count, lanes)]) as routine:
        (tile,), halves = routine.position, Work(routine, [2, 2, length * lanes], dtype.real)
        _Interleaved(routine, halves, length, lanes).transform(
            lambda lane, i: lines.at(*unflatten(smaller(tile * lanes + lane, count - 1), outer), i), passes, twiddles
        )

    def element(*at: Size) -> Complex:
        line = flatten(at[:-1], outer)
        return Complex(*(halves.tensor.at(line // lanes, 0, part, at[-1] * lanes + line % lanes) for part in (0, 1)))

    return compute(lines.shape, dtype, element)


def _of_half_length(x: Tensor, passes: dict[int, int]) -> Tensor:
    """Half of the spectrum of many real lines, from complex ones whose parts are the even and the odd samples."""
    outer, length, lanes = x.shape[:-1], fixed(x.shape[-1]) // 2, _REAL_LINES_AT_ONCE
    count, dtype = product(outer), dtypes.complex64
    twiddles, turns = _roots(length, length, dtype), _roots(length + 1, 2 * length, dtype)
    with Routine([ceildiv(count, lanes)]) as routine:
        (tile,), spectra = routine.position, routine.output([2, length + 1, routine.shape[0] * lanes], x.dtype)
        lines = _Interleaved(routine, small_work(routine, [2, 2, length * lanes], x.dtype), length, lanes)

        def pair(lane: Size, i: Size) -> Complex:
            line = unflatten(smaller(tile * lanes + lane, count - 1), outer)
            return Complex(x.at(*line, 2 * i), x.at(*line, 2 * i + 1))

        lines.transform(pair, passes, twiddles)
        with routine.loop(length + 1) as k:
            turn, places = held(routine, turns.at(k)), [routine.index(at % length * lanes) for at in (k, length - k)]
            with routine.loop(lanes, independent=True) as lane:
                own, mirrored = (lines.get(0, place + lane) * 0.5 for place in places)
                even, odd = own + mirrored.conjugate(), own - mirrored.conjugate()
                value = even + Complex(odd.imag, -odd.real) * turn
                for part, number in enumerate((value.real, value.imag)):
                    routine.write(spectra, [part, k, tile * lanes + lane], number)

    def element(*at: Size) -> Complex:
        return Complex(*(spectra.at(part, at[-1], flatten(at[:-1], outer)) for part in (0, 1)))

    return compute([*outer, length + 1], dtype, element)


def _bluestein(lines: Tensor) -> Tensor:
    """The transform as a convolution with a chirp, taken at a length that is a power of two."""
    outer, length, dtype = lines.shape[:-1], lines.shape[-1], _wide(lines.dtype)
    bits = bit_length(scalar(2 * length - 1))
    padded = size_from(scalar(1) << bits)
    passes: dict[int, Any] = {4: bits >> 1, 2: bits & 1}
    if isinstance(padded, int):
        passes = _small_factors(padded) or {}

    def square_turn(k: Size) -> Complex:
        square = scalar(k) * k
        return _turn(square - square / (2 * length) * (2 * length), length, dtype)

    chirp = stored_once(compute([length], dtype, square_turn))

    def mirrored(k: Size) -> Any:
        distance = smaller(k, padded - k)
        return guard(distance < length, chirp.at(distance).conjugate(), 0)

    def modulated(*at: Size) -> Any:
        return guard(at[-1] < length, lines.at(*at).to(dtype) * chirp.at(at[-1]), 0)

    kernel = _stockham(compute([padded], dtype, mirrored), passes)
    spectra = _stockham(compute([*outer, padded], dtype, modulated), passes)
    back = _stockham(
        compute(spectra.shape, dtype, lambda *at: (spectra.at(*at) * kernel.at(at[-1])).conjugate()), passes
    )
    size = scalar(padded, dtype.real)
    return compute(lines.shape, lines.dtype, lambda *at: back.at(*at).conjugate() * chirp.at(at[-1]) / size)


def _along(x: Tensor, axes: Sequence[int]) -> Tensor:
    """The forward transform, not scaled."""
    for axis in axes:
        lines = as_lines(x, axis)
        require((), lambda size=lines.shape[-1]: scalar(size) > 0, "a Fourier transform needs at least one point")
        passes = _small_factors(lines.shape[-1])
        x = moved(_bluestein(lines) if passes is None else _stockham(lines, passes), -1, axis)
    return x


def _conjugated(x: Tensor) -> Tensor:
    return compute(x.shape, x.dtype.arithmetic, lambda *at: x.at(*at).conjugate())


def _scaled(op: Op, x: Tensor, sizes: Sequence[Size], normalization: int) -> Tensor:
    count: Scalar = scalar(product(sizes), _wide(x.dtype).real)
    factor = (1 / (sqrt(count) if normalization == 1 else count)).to(x.dtype.real)
    return compute(op.shape, op.dtype, lambda *at: x.at(*at) * factor if normalization else x.at(*at))


def _by_products(x: Tensor) -> Tensor:
    """Half of the spectrum of many short real lines: their even and odd parts times two matrices."""
    length = fixed(x.shape[-1])
    half = [*x.shape[:-1], length // 2 + 1]

    def part(sign: int, wave: Callable[[np.ndarray], np.ndarray]) -> Tensor:
        def folded(*at: Size) -> Scalar:
            k, is_paired = at[-1], (at[-1] > 0) & (2 * at[-1] < length)
            return x.at(*at) + guard(is_paired, x.at(*at[:-1], length - k), 0) * sign

        lines = compute(half, x.dtype, folded)
        waves = constant(wave(np.exp(-2j * np.pi / length * (np.outer(*[np.arange(length // 2 + 1)] * 2) % length))))
        return contract(half, x.dtype, half[-1:], lambda at, k: (lines.at(*at[:-1], *k), waves.at(*k, at[-1])))

    # Rounded, so that what is zero by symmetry is exactly zero.
    real = part(1, lambda roots: roots.real.round(15).astype(np.float32))
    imag = part(-1, lambda roots: roots.imag.round(15).astype(np.float32))
    return compute(half, dtypes.complex64, lambda *at: Complex(real.at(*at), imag.at(*at)))


@pattern("aten._fft_c2c.default")
def complex_to_complex(op: Op, x: Tensor, axes: list[int], normalization: int, forward: bool) -> Tensor:
    result = _along(cast(x, x.dtype.arithmetic), axes) if forward else _conjugated(_along(_conjugated(x), axes))
    return _scaled(op, result, [x.shape[axis] for axis in axes], normalization)


@pattern("aten._fft_r2c.default")
def real_to_complex(op: Op, x: Tensor, axes: list[int], normalization: int, _: bool) -> Tensor:
    length = x.shape[axes[-1]]
    is_usual = x.dtype is dtypes.float32 and axes[-1] == x.rank - 1 and op.shape[-1] == length // 2 + 1
    are_many = is_usual and isinstance(length, int) and length >= 16 and estimate(x.numel // length) >= _MANY_LINES
    may_halve = are_many and length % 2 == 0 and fixed(length) >= _SHORTEST_HALVED and not is_portable()
    if may_halve and (passes := _small_factors(length // 2)):
        full = _of_half_length(x, passes)
    elif are_many and fixed(length) <= _LONGEST_PRODUCT:
        full = _by_products(x)
    else:
        full = _along(cast(x, op.dtype.arithmetic), axes[-1:])
    result = _along(compute(op.shape, full.dtype, full.at), axes[:-1])
    return _scaled(op, result, [x.shape[axis] for axis in axes], normalization)


@pattern("aten._fft_c2r.default")
def complex_to_real(op: Op, x: Tensor, axes: list[int], normalization: int, _: Size) -> Tensor:
    half, last = _along(_conjugated(x), axes[:-1]), axes[-1]

    def extended(*at: Size) -> Complex:
        k, mirror = at[last], op.shape[last] - at[last]
        value = half.at(*replaced(at, last, smaller(k, mirror)))
        is_real = scalar(k).eq(0) | scalar(k).eq(mirror)
        return Complex(value.real, where(is_real, 0, where(k < mirror, value.imag, -value.imag)))

    result = _along(compute(op.shape, half.dtype, extended), [last])
    return _scaled(op, result, [op.shape[axis] for axis in axes], normalization)
