"""A library's weights file: a header of 64 bytes, and then each distinct piece at a multiple of 64.

The header is a signature, a digest that stands for the model, a checksum of all that follows it, and the file's size.
c/kiln_files.c reads it.
"""

from __future__ import annotations

import hashlib
import struct
from pathlib import Path

import numpy as np

from torchkiln.runtime_bridge.tensors import ALIGNMENT

SIGNATURE = b"torchkiln-c-v1\n\0"

_CHUNK, _LANES = 256 << 10, 4
_WORD = 2**64 - 1


def _mixed(hash_: int, value: int) -> int:
    hash_ = (hash_ ^ value) * 0x9E3779B97F4A7C15 & _WORD
    return hash_ ^ hash_ >> 32


def _checksum(data: np.ndarray) -> int:
    total = 0
    for start in range(0, data.size, _CHUNK):
        lanes = np.ascontiguousarray(data[start : start + _CHUNK].view("<u4").reshape(-1, _LANES).T)
        running, hash_ = lanes.cumsum(1, np.uint64), start
        for last, summed in zip(running[:, -1].tolist(), running.sum(1).tolist()):
            hash_ = _mixed(_mixed(hash_, last), summed)
        total += hash_
    return total & _WORD


class WeightsFile:
    """Its digest leaves out the values of external weights, so that a library opens a file with other ones too."""

    def __init__(self, description: str) -> None:
        self._digest = hashlib.sha256(description.encode(errors="backslashreplace"))
        self._numbers: dict[bytes, int] = {}
        self._pieces: list[np.ndarray] = []
        self.offsets: list[int] = []
        self.size = ALIGNMENT

    def add(self, data: np.ndarray, external_name: str | None = None) -> int:
        """The number of the piece that holds these bytes."""
        key = hashlib.sha256(data.data).digest() if external_name is None else repr(external_name).encode()
        if key not in self._numbers:
            self._numbers[key] = len(self._pieces)
            self._digest.update(key + struct.pack("<Q", data.size))
            self._pieces.append(data)
            self.offsets.append(self.size)
            self.size += data.size + -data.size % ALIGNMENT
        return self._numbers[key]

    @property
    def identity(self) -> bytes:
        return SIGNATURE + self._digest.digest()

    def write(self, path: Path) -> None:
        with open(path, "wb") as file:
            file.write(bytes(ALIGNMENT))
            for piece in self._pieces:
                file.write(piece.data)
                file.write(bytes(-piece.size % ALIGNMENT))
            file.flush()
            checksum = _checksum(np.asarray(np.memmap(path, np.uint8, "r"))[ALIGNMENT:])
            file.seek(0)
            file.write(self.identity + struct.pack("<QQ", checksum, self.size))
