"""Where buffers lie. Those that are never needed at the same time share memory."""

from __future__ import annotations

import bisect
import collections
import heapq
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from torchkiln.lowering.ir.index import Size, ceildiv, named, product, terms_of
from torchkiln.lowering.ir.steps import Buffer

ALIGNMENT = 64
_SLIGHTLY_PADDED = 16 * ALIGNMENT  # From this many bytes on, rounding them up wastes little.

# IREE's names for scratch, results and arguments, state, weights, and what the host reads.
Lifetime = Literal["transient", "external", "variable", "constant", "staging"]


@dataclass(eq=False)
class Memory:
    """One allocation. Unless the function makes it, it is in the global `name`, or else comes with a buffer `view`."""

    lifetime: Lifetime
    size: Size
    name: str = ""
    view: Any = None


class Place(NamedTuple):
    memory: Memory
    offset: Size = 0


def aligned(size: Size) -> Size:
    return ceildiv(size, ALIGNMENT) * ALIGNMENT


def _in_units(size: Size) -> tuple[Size, int]:
    """A unit and a count of them, which together are at least `size` bytes, and keep what follows aligned."""
    if isinstance(size, int):
        return ALIGNMENT, max(ceildiv(size, ALIGNMENT), 1)
    ((monomial, factor),) = terms_of(named(size) if len(size.terms) > 1 else size).items()
    if factor % ALIGNMENT and factor < _SLIGHTLY_PADDED:
        return named(aligned(size)), 1
    return product(atom.index for atom in monomial) * ALIGNMENT, ceildiv(factor, ALIGNMENT)


class _Gaps:
    """The unused stretches of a range that grows at its end."""

    def __init__(self) -> None:
        self.end, self._gaps = 0, list[tuple[int, int]]()

    def take(self, length: int) -> int:
        if fitting := [(end - start, at) for at, (start, end) in enumerate(self._gaps) if end - start >= length]:
            start, end = self._gaps.pop(at := min(fitting)[1])
            self._gaps[at:at] = [(start + length, end)] if start + length < end else []
            return start
        start = self._gaps.pop()[0] if self._gaps and self._gaps[-1][1] == self.end else self.end
        self.end = start + length
        return start

    def give_back(self, start: int, end: int) -> None:
        at = bisect.bisect(self._gaps, (start, end))
        if at < len(self._gaps) and self._gaps[at][0] == end:
            end = self._gaps.pop(at)[1]
        if at and self._gaps[at - 1][1] == start:
            start = self._gaps.pop(at := at - 1)[0]
        self._gaps.insert(at, (start, end))


def _starts(requests: Sequence[tuple[Buffer, int, range]], gaps: _Gaps) -> Iterator[tuple[Buffer, int]]:
    live: list[tuple[int, int, int]] = []  # when each stretch is free again, and where it lies
    for buffer, count, needed in requests:
        while live and live[0][0] <= needed.start:
            gaps.give_back(*heapq.heappop(live)[1:])
        heapq.heappush(live, (needed.stop, start := gaps.take(count), start + count))
        yield buffer, start


def lay_out(lifetime: Lifetime, needed: Mapping[Buffer, range], name: str = "") -> dict[Buffer, Place]:
    """Places in one allocation. Each buffer comes with the times at which it is needed, in the order of their starts.

    Only buffers whose sizes are multiples of one unit can take turns, as nothing says which of two units is larger.
    """
    by_unit: dict[Size, list[tuple[Buffer, int, range]]] = collections.defaultdict(list)
    for buffer, times in needed.items():
        unit, count = _in_units(buffer.bytes)
        by_unit[unit].append((buffer, count, times))
    memory, places = Memory(lifetime, 0, name), dict[Buffer, Place]()
    for unit, requests in by_unit.items():
        gaps = _Gaps()
        places |= {buffer: Place(memory, memory.size + start * unit) for buffer, start in _starts(requests, gaps)}
        memory.size = named(memory.size + gaps.end * unit)
    return places
