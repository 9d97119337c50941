"""Taking rounded rows through one run of a strip of narrow weights: the inner loops of `rounded_gemm.py`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from torchkiln.common.cpus import Cpu
from torchkiln.lowering.ir.dtypes import float16, float32, int32
from torchkiln.lowering.ir.index import Size, smaller
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.quantized import RUN
from torchkiln.lowering.ir.routine import Private, Routine
from torchkiln.lowering.ir.scalar import Scalar, const, fma, node
from torchkiln.lowering.ir.steps import Buffer
from torchkiln.lowering.targets.dots import DOTS, Repeated, as_halves
from torchkiln.lowering.targets.registers import free_vector_registers, pinned
from torchkiln.lowering.targets.run_dots import RunDot, RunOfTwoRows

STRIP = 32  # columns that are packed together
WORDS = RUN // 4  # of four bytes, in a run
TILE_ROWS = 4
_TILE_VECTORS = 2

Factors = tuple[Scalar, Scalar]  # a vector of columns' scales, and of their offsets


@dataclass(frozen=True)
class RunOfWeights:
    """One run of a strip, which begins at `start` of the packed weights."""

    packed: Buffer
    start: Size
    dot: RunDot
    steady_offset: float | None

    @property
    def order(self) -> Sequence[int]:
        """In which `words` gives them."""
        return (0, 4, 1, 5, 2, 6, 3, 7) if self.dot.bits == 4 else range(WORDS)

    def words(self, routine: Routine, columns: Size) -> Iterator[Scalar]:
        """Unpacks each word only when it is asked for."""
        for number in range(self.dot.bits):
            word = routine.bind(self.packed.stored(self.start + number * STRIP + columns))
            if self.dot.bits == 4:
                yield from (routine.bind(half & 0x0F0F0F0F) for half in (word, word >> 4))
            else:
                yield routine.bind(word ^ 0x80808080) if self.dot.needs_signed_weights else word

    def factors(self, routine: Routine, first: Size, lane: Size, half_lane: Size) -> Factors:
        """Of the columns `first + lane`. `half_lane` counts half as many."""
        tables = self.start + self.dot.bits * STRIP
        if self.steady_offset is not None:  # a column's one scale is left for the end
            scale, offset = const(1, float32), const(self.steady_offset, float32)
        elif self.packed.dims[2] == self.dot.bits + 2:
            scale, offset = (self.packed.stored(tables + at + first + lane).bitcast(float32) for at in (0, STRIP))
        else:
            pairs = (self.packed.stored(tables + at + first // 2 + half_lane) for at in (0, STRIP // 2))
            scale, offset = (node(Opcode.INTRINSIC, float16, (x,), detail=as_halves).to(float32) for x in pairs)
        return routine.bind(scale), routine.bind(offset + scale * 128 if self.dot.needs_signed_weights else offset)


@dataclass(frozen=True)
class Rows:
    """Rounded rows, whose codes and factors for one run lie from `slot` on, and whose sums from `first`."""

    codes: Private
    factors: Private
    sums: Private
    slot: Size
    first: Size

    def word(self, routine: Routine, row: Size, number: Size) -> Scalar:
        return routine.read(self.codes, (self.slot + row) * WORDS + number)

    def add(self, routine: Routine, row: Size, columns: Size, dots: Scalar, factors: Factors) -> None:
        """Scales a run's `dots`, which are whole numbers as floats, and adds them to a row's sums."""
        step, total = (routine.read(self.factors, 2 * (self.slot + row) + which) for which in range(2))
        (scale, offset), place = factors, (self.first + row) * STRIP + columns
        routine.write(self.sums, [place], fma(dots, scale * step, fma(offset, total, routine.read(self.sums, place))))


def multiply_run(routine: Routine, cpu: Cpu, run: RunOfWeights, rows: Rows, count: Size) -> None:
    with routine.lanes(cpu.lanes) as lane, routine.lanes(cpu.lanes // 2) as half_lane:
        loops = _Loops(routine, cpu, run, rows, lane, half_lane)
        (loops.row_by_row if cpu.run_vectors > 1 else loops.in_tiles)(count)


@dataclass(frozen=True)
class _Loops:
    routine: Routine
    cpu: Cpu
    run: RunOfWeights
    rows: Rows
    lane: Size
    half_lane: Size

    def _words(self, first: Size) -> Iterator[Scalar]:
        return self.run.words(self.routine, first + self.lane)

    def _factors(self, first: Size) -> Factors:
        return self.run.factors(self.routine, first, self.lane, self.half_lane)

    def _codes(self, row: Size) -> list[Scalar]:
        if not DOTS[self.run.dot.instruction].picks_a_lane:
            return [self.rows.word(self.routine, row, number) for number in range(WORDS)]
        vectors = [self.rows.word(self.routine, row, at + self.lane) for at in range(0, WORDS, self.cpu.lanes)]
        return [node(Opcode.INTRINSIC, int32, (x,), detail=Repeated(n)) for x in vectors for n in range(self.cpu.lanes)]

    def row_by_row(self, count: Size) -> None:
        """Takes each row through a few vectors of columns, whose whole run stays in registers."""
        routine, rows, lanes, width = self.routine, self.rows, self.cpu.lanes, self.cpu.lanes * self.cpu.run_vectors
        with routine.loop(STRIP // width) as part:
            firsts = [part * width + offset for offset in range(0, width, lanes)]
            words = [[word for _, word in sorted(zip(self.run.order, self._words(first)))] for first in firsts]
            vectors = list(zip((first + self.lane for first in firsts), words, map(self._factors, firsts)))
            paired = count - count % 2 if self.cpu.byte_matrix else 0
            if self.cpu.byte_matrix:
                with routine.loop(count // 2) as pair:
                    parts = [(2 * pair + row, at + self.lane) for row in range(2) for at in range(0, WORDS, lanes)]
                    codes = [rows.word(routine, *each) for each in parts]
                    for columns, weights, factors in vectors:
                        both = [
                            node(Opcode.INTRINSIC, int32, (*codes, *weights), detail=RunOfTwoRows(n)) for n in (0, 1)
                        ]
                        for down, dots in enumerate(both):
                            rows.add(routine, 2 * pair + down, columns, dots.to(float32), factors)
            with routine.loop(count - paired) as row:
                codes = self._codes(paired + row)
                for columns, weights, factors in vectors:
                    dots = node(Opcode.INTRINSIC, int32, (*codes, *weights), detail=self.run.dot)
                    rows.add(routine, paired + row, columns, dots.to(float32), factors)

    def in_tiles(self, count: Size) -> None:
        """Where registers hold only one vector's run, the sums stay in them, and the weights pass through.

        The first tile of 4-bit weights leaves them unpacked in memory, for the whole tiles after it.
        """
        routine, tiles = self.routine, count // TILE_ROWS
        if self.run.dot.bits == 8:
            self._tiles(0, tiles, TILE_ROWS, self._words, self._factors)
        else:
            unpacked, tables = Private([WORDS * STRIP], int32), Private([2 * STRIP], float32)

            def saving_words(first: Size) -> Iterator[Scalar]:
                for number, word in enumerate(self._words(first)):
                    routine.write(unpacked, [number * STRIP + first + self.lane], word)
                    yield word

            def saving_factors(first: Size) -> Factors:
                for number, factor in enumerate(factors := self._factors(first)):
                    routine.write(tables, [number * STRIP + first + self.lane], factor)
                return factors

            def saved_words(first: Size) -> Iterator[Scalar]:
                return (routine.read(unpacked, number * STRIP + first + self.lane) for number in range(WORDS))

            def saved_factors(first: Size) -> Factors:
                return routine.read(tables, first + self.lane), routine.read(tables, STRIP + first + self.lane)

            self._tiles(0, smaller(tiles, 1), TILE_ROWS, saving_words, saving_factors)
            self._tiles(TILE_ROWS, tiles - 1, TILE_ROWS, saved_words, saved_factors)
        self._tiles(tiles * TILE_ROWS, count % TILE_ROWS // 2, 2, self._words, self._factors)
        self._tiles(count - 1, count % 2, 1, self._words, self._factors)

    def _tiles(
        self,
        first_row: Size,
        count: Size,
        height: int,
        words_of: Callable[[Size], Iterator[Scalar]],
        factors_of: Callable[[Size], Factors],
    ) -> None:
        routine, cpu, dot, parts = self.routine, self.cpu, self.run.dot, STRIP // (_TILE_VECTORS * self.cpu.lanes)
        # As two loops, LLVM would move the inner one's broadcasts out of it, and spill them.
        with routine.loop(count * parts) as turn:
            rows = [first_row + turn // parts * height + down for down in range(height)]
            firsts = [(turn % parts * _TILE_VECTORS + across) * cpu.lanes for across in range(_TILE_VECTORS)]
            sums: dict[tuple[Size, Size], Scalar] = {}
            free_vector_registers(routine, cpu)
            for number, *words in zip(self.run.order, *map(words_of, firsts), strict=True):
                for row in rows:
                    codes = self.rows.word(routine, row, number)
                    for first, word in zip(firsts, words, strict=True):
                        given = (codes, word, sums[row, first]) if (row, first) in sums else (codes, word)
                        sums[row, first] = pinned(routine, cpu, node(Opcode.INTRINSIC, int32, given, detail=dot.step))
            factors = {first: factors_of(first) for first in firsts}
            # Each stage is done for all sums before the next, so that none waits for the one before.
            for place, partial in sums.items():
                sums[place] = pinned(routine, cpu, node(Opcode.INTRINSIC, int32, (partial,), detail=dot.total))
            for place, total in sums.items():
                sums[place] = pinned(routine, cpu, total.to(float32))
            for (row, first), dots in sums.items():
                self.rows.add(routine, row, first + self.lane, dots, factors[first])
