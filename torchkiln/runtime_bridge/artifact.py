"""A compiled model: one ordinary .vmfb file with our metadata inside.

The metadata is a reflection string of one function. It starts with a marker, so it can be found, and a refusal
explained, even when this IREE runtime cannot parse the file.
"""

from __future__ import annotations

import mmap
import os
import zlib
from pathlib import Path
from typing import Any

from torchkiln.common.files import StrPath, replacing
from torchkiln.errors import ArtifactError
from torchkiln.runtime_bridge.metadata import Metadata

METADATA_FUNCTION = "torchkiln.metadata"

_MARKER = b"torchkiln-artifact:"
_SEAL_LENGTH = 24  # hexadecimal digits: the file's size, then a checksum
_CHECKED_BYTES = 4 << 20  # at each end of the file; reading all of the weights would make loading slow
_SEARCHED_BYTES = 256 << 20


def reflection_text(metadata: Metadata) -> str:
    """What to compile into the module, with room for `seal`."""
    return _MARKER.decode() + "0" * _SEAL_LENGTH + metadata.to_json()


def seal(path: Path) -> None:
    """Records a newly compiled file's size and checksum inside it."""
    with open(path, "rb+") as file, mmap.mmap(file.fileno(), 0) as data:
        start = _find_seal(data)
        data[start : start + _SEAL_LENGTH] = _compute_seal(data, start)


def _find_seal(data: mmap.mmap) -> int:
    found = data.find(_MARKER + b"00", 0, _SEARCHED_BYTES) if b"IREE" in data[:4096] else -1
    if found < 0:
        raise ArtifactError("it is not a torchkiln artifact, or only the beginning of one")
    return found + len(_MARKER)


def _compute_seal(data: mmap.mmap, start: int) -> bytes:
    after = start + _SEAL_LENGTH
    head_end = after + _CHECKED_BYTES
    checksum = 0
    for part in (data[:start], data[after:head_end], data[max(head_end, len(data) - _CHECKED_BYTES) :]):
        checksum = zlib.crc32(part, checksum)
    return b"%016x%08x" % (len(data), checksum)


def _read_metadata(data: mmap.mmap) -> Metadata:
    start = _find_seal(data)
    after = start + _SEAL_LENGTH
    recorded = data[start:after]
    if recorded != _compute_seal(data, start):
        size = int(recorded[:16], 16) if not recorded.strip(b"0123456789abcdef") and recorded.isalnum() else 0
        cause = f"cut short: it has {len(data):,} of {size:,} bytes" if len(data) < size else "damaged"
        raise ArtifactError(f"it is {cause}. Copy it again, or compile the model again")
    return Metadata.from_json(data[after : data.find(b"\0", after)])


class Artifact:
    """A compiled model, as `compile` returns it and `torchkiln.load` takes it."""

    def __init__(self, data: mmap.mmap, name: str) -> None:
        self._data = data
        self.name = name
        try:
            self.metadata = _read_metadata(data)
        except (ValueError, KeyError) as error:
            raise ArtifactError(f"cannot load {name}: {error}") from None

    @classmethod
    def open(cls, path: StrPath, name: str | None = None) -> Artifact:
        """Maps a file, which may be read-only. The mapping outlives the file's name."""
        name = name or repr(os.fspath(path))
        with open(path, "rb") as file:
            if os.fstat(file.fileno()).st_size == 0:
                return cls.from_bytes(file.read(), name)
            return cls(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), name)

    @classmethod
    def from_bytes(cls, content: bytes | bytearray | memoryview, name: str = "the artifact") -> Artifact:
        size = memoryview(content).nbytes
        if not size:
            raise ArtifactError(f"cannot load {name}: it is empty")
        data = mmap.mmap(-1, size)  # IREE needs aligned memory
        data.write(content)
        return cls(data, name)

    def map_memory(self) -> memoryview:
        """The file's bytes, aligned as `iree.runtime.VmModule.wrap_buffer` needs them."""
        return memoryview(self._data)

    def save(self, path: StrPath) -> None:
        with replacing(path) as scratch:
            scratch.write_bytes(self.map_memory())

    def __len__(self) -> int:
        return len(self._data)

    def __reduce__(self) -> tuple[Any, ...]:
        return Artifact.from_bytes, (self._data[:], self.name)

    def __repr__(self) -> str:
        methods = ", ".join(method.name for method in self.metadata.signature.methods)
        return f"<torchkiln.Artifact {methods} for {self.metadata.target.cpu}, {len(self):,} bytes>"
