"""Large constants that go around IREE's compiler.

Within `withholding`, the lowering gives such a constant's global no value, but the attribute ATTRIBUTE. The compiler
process puts a blank in its place, which starts with a marker. Afterwards each constant is made, written over its blank
in the compiler's output, and let go, so that no two of them are in memory at once.
"""

from __future__ import annotations

import contextlib
import contextvars
import mmap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # The compiler process does without NumPy.
    import numpy as np

ATTRIBUTE = "torchkiln.withheld"  # an array of the constant's number and its bytes

_SMALLEST_BYTES = 64 << 10
_MARKER = bytes.fromhex("f7c19a3be05d84a6d2ff1b6c93e8407dba25c8f1")  # which is no text, and no likely number
_NUMBER_BYTES = 4


def marker(number: int) -> bytes:
    return _MARKER + number.to_bytes(_NUMBER_BYTES, "little")


class Withheld:
    def __init__(self) -> None:
        self._constants: list[tuple[Callable[[], np.ndarray], int]] = []

    def add(self, make: Callable[[], np.ndarray], size: int) -> int:
        self._constants.append((make, size))
        return len(self._constants) - 1

    def fill_in(self, path: Path) -> None:
        """Replaces the blanks in the compiler's output. It has dropped those that nothing reads."""
        if not self._constants:
            return
        with open(path, "rb+") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as blanks:
            end = 0
            while (start := blanks.find(_MARKER, end)) >= 0:
                number = blanks[start + len(_MARKER) : start + len(_MARKER) + _NUMBER_BYTES]
                make, size = self._constants[int.from_bytes(number, "little")]
                data = make().ravel().view("u1")
                assert data.size == size, "a constant's bytes do not fit its type"
                file.seek(start)
                file.write(data.data)
                end = start + size


_current: contextvars.ContextVar[Withheld | None] = contextvars.ContextVar("withheld", default=None)


@contextlib.contextmanager
def withholding() -> Iterator[Withheld]:
    token = _current.set(withheld := Withheld())
    try:
        yield withheld
    finally:
        _current.reset(token)


def withhold(make: Callable[[], np.ndarray], size: int) -> list[int] | None:
    """The value of ATTRIBUTE for a constant of `size` bytes, or None if the module has to hold it."""
    withheld = _current.get()
    return None if withheld is None or size < _SMALLEST_BYTES else [withheld.add(make, size), size]
