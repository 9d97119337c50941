"""Several IREE modules in one file, which stores the constants that they have in common once.

A module is a FlatBuffer followed by its large constants, which it finds by their offsets from its own end. A bundle is
a header, all the FlatBuffers, and then each distinct constant. Only the offsets change, so IREE runs a module where
it lies, and one can be taken out again without the compiler.
"""

from __future__ import annotations

import hashlib
import itertools
import json
import mmap
import struct
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from torchkiln.runtime_bridge.files import seal
from torchkiln.runtime_bridge.metadata import FORMAT_VERSION
from torchkiln.version import __version__

# IREE joins constants into blocks of up to this size, so with this flag each large one is stored by itself.
SEPARATE_CONSTANTS_FLAG = "--iree-stream-resource-max-allocation-size=4096"

_ALIGNMENT = 64
# Field numbers in IREE's bytecode_module_def.fbs.
_RODATA_SEGMENTS, _EXTERNAL_OFFSET, _EXTERNAL_LENGTH = 9, 3, 4
# A RodataSegmentDef of our own: a vtable with only those two fields, and a table that points back to it.
_SEGMENT = struct.Struct("<7H2x i4xQQ")
_VTABLE, _TABLE_START = (14, 24, 0, 0, 0, 8, 16), 16

Pieces = list[bytes | bytearray | memoryview]


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


class _Module:
    def __init__(self, data: memoryview) -> None:
        self._data = data
        self._flatbuffer_end = 4 + self._number("I", 0)
        self.constants = dict(self._external_constants())  # by the place of the pointer to their table

    def _number(self, code: str, at: int) -> int:
        return struct.unpack_from(f"<{code}", self._data, at)[0]

    def _follow(self, pointer: int) -> int:
        return pointer + self._number("I", pointer)

    def _field(self, table: int, number: int) -> int | None:
        vtable, entry = table - self._number("i", table), 4 + 2 * number
        offset = self._number("H", vtable + entry) if entry < self._number("H", vtable) else 0
        return table + offset if offset else None

    def _external_constants(self) -> Iterator[tuple[int, memoryview]]:
        if (field := self._field(self._follow(4), _RODATA_SEGMENTS)) is None:
            return
        vector = self._follow(field)
        for pointer in range(vector + 4, vector + 4 + 4 * self._number("I", vector), 4):
            offset, length = (self._field(self._follow(pointer), each) for each in (_EXTERNAL_OFFSET, _EXTERNAL_LENGTH))
            if length is not None:
                start = _aligned(self._flatbuffer_end) + (0 if offset is None else self._number("Q", offset))
                yield pointer, self._data[start : start + self._number("Q", length)]

    @property
    def relocated_size(self) -> int:
        return _aligned(_aligned(self._flatbuffer_end) + _SEGMENT.size * len(self.constants))

    def relocated(self, offsets: Sequence[int], lengths: Mapping[int, int] | None = None) -> bytearray:
        """The FlatBuffer, for constants at these offsets from its end. Some may get other `lengths`.

        New tables are appended, because one whose offset was 0 has no room for another.
        """
        head = bytearray(self._data[: self._flatbuffer_end]).ljust(_aligned(self._flatbuffer_end), b"\0")
        for (pointer, constant), offset in zip(self.constants.items(), offsets, strict=True):
            struct.pack_into("<I", head, pointer, len(head) + _TABLE_START - pointer)
            head += _SEGMENT.pack(*_VTABLE, _TABLE_START, offset, (lengths or {}).get(pointer, len(constant)))
        struct.pack_into("<I", head, 0, len(head) - 4)
        return head


def _link(modules: Sequence[_Module]) -> Pieces:
    starts: dict[bytes, int] = {}
    constants = []
    places: list[list[int]] = []
    end = sum(module.relocated_size for module in modules)
    for module in modules:
        places.append([])
        for constant in module.constants.values():
            if (digest := hashlib.sha256(constant).digest()) not in starts:
                starts[digest], end = end, end + _aligned(len(constant))
                constants.append(constant)
            places[-1].append(starts[digest])
    ends = itertools.accumulate(module.relocated_size for module in modules)
    heads = [module.relocated([at - end for at in own]) for module, own, end in zip(modules, places, ends)]
    return [*heads, *constants]


def lengthen_constant(path: Path, beginning: bytes, length: int) -> None:
    """Moves the module's constant that has this beginning to the end of its file, where it goes on as zeros."""
    module = _Module(memoryview(path.read_bytes()))
    (long,) = (pointer for pointer, data in module.constants.items() if data[: len(beginning)] == beginning)
    order = sorted(module.constants, key=lambda pointer: pointer == long)
    starts = dict(zip(order, itertools.accumulate((_aligned(len(module.constants[p])) for p in order), initial=0)))
    with open(path, "rb+") as file:
        file.write(module.relocated([starts[pointer] for pointer in module.constants], {long: length}))
        for pointer in order:
            file.seek(module.relocated_size + starts[pointer])
            file.write(module.constants[pointer])
        file.truncate(module.relocated_size + starts[long] + length)


def _sealed(pieces: Pieces) -> mmap.mmap:
    data = mmap.mmap(-1, sum(_aligned(len(piece)) for piece in pieces))
    for piece in pieces:
        data.write(piece)
        data.seek(_aligned(data.tell()))
    seal.apply(data)
    return data


def join(contents: Sequence[memoryview]) -> mmap.mmap:
    modules = list(map(_Module, contents))
    header = {"format": FORMAT_VERSION, "torchkiln_version": __version__, "sizes": [m.relocated_size for m in modules]}
    return _sealed([b"IREE" + seal.blank(json.dumps(header)).encode() + b"\0", *_link(modules)])


def module_offsets(data: mmap.mmap) -> list[int]:
    """Where each module starts. An ordinary artifact is its one module."""
    if data[:4] != b"IREE" or (header := json.loads(seal.read_json(data)))["format"] > FORMAT_VERSION:
        return [0]
    return list(itertools.accumulate(header["sizes"][:-1], initial=_aligned(data.find(b"\0", 0) + 1)))


def extract(module: memoryview) -> mmap.mmap:
    """An ordinary artifact, from a bundle's bytes as of one of its modules."""
    return _sealed(_link([_Module(module)]))
