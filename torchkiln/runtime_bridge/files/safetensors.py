"""The safetensors format: a JSON header, and the bytes.

Its own package copies what it reads and does not align what it writes, so kernels could not use its files in place.
"""

from __future__ import annotations

import json
import math
import mmap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from torchkiln.errors import ArgumentError
from torchkiln.runtime_bridge.files.stored import UNTYPED, Stored
from torchkiln.runtime_bridge.tensors import ALIGNMENT

FORMAT_KEY, CHECKSUMS_KEY, _UNTYPED_KEY = "torchkiln.format", "torchkiln.checksums", "torchkiln.untyped"
FORMAT_VERSION = "1"
CODES = {
    "bool": "BOOL",
    **{f"{name}{bits}": f"{name[0].upper()}{bits}" for name in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "bfloat16": "BF16",
    "float8_e5m2": "F8_E5M2",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "complex64": "C64",
}
_DTYPES = {code: dtype for dtype, code in CODES.items()}


def _code(name: str, dtype: str) -> str:
    if dtype == UNTYPED:
        return "U8"
    if dtype not in CODES and not dtype.isupper():
        raise ArgumentError(f"{name}: safetensors cannot hold {dtype}; use a name that ends in .irpa")
    return CODES.get(dtype, dtype)


def write(path: Path, tensors: Mapping[str, Stored]) -> None:
    notes = {"format": "pt", FORMAT_KEY: FORMAT_VERSION}
    notes[CHECKSUMS_KEY] = json.dumps({name: tensor.checksum for name, tensor in tensors.items()})
    if untyped := [name for name, tensor in tensors.items() if tensor.dtype == UNTYPED]:
        notes[_UNTYPED_KEY] = json.dumps(untyped)
    # The format allows no gaps, so tensors whose size would misalign the rest go last.
    names = sorted(tensors, key=lambda name: -math.gcd(tensors[name].data.size, ALIGNMENT))
    header: dict[str, Any] = {"__metadata__": notes}
    offset = 0
    for name in names:
        tensor = tensors[name]
        span = [offset, offset := offset + tensor.data.size]
        header[name] = {"dtype": _code(name, tensor.dtype), "shape": tensor.shape, "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-(len(text) + 8) % ALIGNMENT)
    with open(path, "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            file.write(tensors[name].data.data)


def read(data: mmap.mmap) -> dict[str, Stored]:
    start = 8 + int.from_bytes(data[:8], "little")
    if start > len(data):
        raise ValueError("its header runs past its end")
    header = json.loads(data[8:start])
    notes = header.pop("__metadata__", None) or {}
    if (version := notes.get(FORMAT_KEY, FORMAT_VERSION)) != FORMAT_VERSION:
        raise ValueError(f"it has torchkiln's format version {version}; upgrade torchkiln")
    checksums = json.loads(notes[CHECKSUMS_KEY]) if CHECKSUMS_KEY in notes else dict.fromkeys(header)
    untyped = set(json.loads(notes.get(_UNTYPED_KEY, "[]")))
    tensors = {}
    for name, entry in header.items():
        begin, end = entry["data_offsets"]
        if not 0 <= begin <= end <= len(data) - start:
            raise ValueError(f"{name} lies past its end")
        dtype = UNTYPED if name in untyped else _DTYPES.get(entry["dtype"], entry["dtype"].upper())
        raw = np.frombuffer(data, np.uint8, end - begin, start + begin)
        # A name that the checksums lack has been damaged.
        tensors[name] = Stored(dtype, tuple(entry["shape"]), raw, checksums.get(name, -1))
    return tensors
