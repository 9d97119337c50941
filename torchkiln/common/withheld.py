"""Large constants that go around IREE's compiler.

Within `withholding`, the lowering gives such a constant's op no value, but the attribute ATTRIBUTE. The compiler
process puts a blank in its place, which starts with a marker. Afterwards each part of a constant is made, written over
its blank in the compiler's output, and let go, so that at most two are in memory at once.
"""

from __future__ import annotations

import contextlib
import contextvars
import mmap
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from torchkiln.common.threads import Helpers

if TYPE_CHECKING:  # The compiler process does without NumPy.
    import numpy as np

ATTRIBUTE = "torchkiln.withheld"  # an array of the constant's number and its bytes

Part = tuple[int, int, Callable[[], "np.ndarray"]]  # its offset, its size, and what makes its bytes

# An artifact's compiler writes no more than this of a module's one block of weights. The rest is added behind it.
LONGEST_BLANK = 1 << 20

_MARKER = bytes.fromhex("f7c19a3be05d84a6d2ff1b6c93e8407dba25c8f1")  # which is no text, and no likely number
_NUMBER_BYTES = 4


def marker(number: int) -> bytes:
    return _MARKER + number.to_bytes(_NUMBER_BYTES, "little")


class Withheld:
    def __init__(self) -> None:
        self.constants: list[Sequence[Part]] = []
        self.sizes: list[int] = []

    def fill_in(self, path: Path) -> None:
        """Replaces the blanks in the compiler's output. It has dropped those that nothing reads."""
        if not self.constants:
            return
        with open(path, "rb+") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as blanks:
            end, parts = 0, list[Part]()
            while (start := blanks.find(_MARKER, end)) >= 0:
                number = int.from_bytes(blanks[start + len(_MARKER) : start + len(marker(0))], "little")
                parts += [(start + offset, size, make) for offset, size, make in self.constants[number]]
                end = start + self.sizes[number]
            _write(file, parts)


def _write(file: BinaryIO, parts: Sequence[Part]) -> None:
    """Each part is written while the next is made."""

    def write(offset: int, data: np.ndarray) -> None:
        file.seek(offset)
        file.write(data.data)

    with Helpers("write the weights") as writer:
        written = None
        for offset, size, make in parts:
            data = make().ravel().view("u1")
            assert data.size == size, "a constant's bytes do not fit its type"
            if written:
                written.result()
            written = writer.submit(write, offset, data)
        if written:
            written.result()


_current: contextvars.ContextVar[Withheld | None] = contextvars.ContextVar("withheld", default=None)


@contextlib.contextmanager
def withholding() -> Iterator[Withheld]:
    token = _current.set(withheld := Withheld())
    try:
        yield withheld
    finally:
        _current.reset(token)


def withhold(parts: Sequence[Part], size: int) -> list[int] | None:
    """The value of ATTRIBUTE for a constant of these parts, in order, or None if the module has to hold it."""
    if (withheld := _current.get()) is None:
        return None
    withheld.constants.append(parts)
    withheld.sizes.append(size)
    return [len(withheld.constants) - 1, size]
