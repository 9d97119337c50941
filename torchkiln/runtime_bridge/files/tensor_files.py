"""Files of named tensors: safetensors and IREE's parameter archives (.irpa). Both are read by mapping them.

The safetensors package copies what it reads and does not align what it writes, so kernels could not use its files in
place. The format is a JSON header and the bytes.
"""

from __future__ import annotations

import json
import math
import mmap
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from iree.runtime import _binding as rt

from torchkiln.common.files import StrPath, replacing
from torchkiln.errors import ArgumentError, ArtifactError
from torchkiln.runtime_bridge.tensors import ALIGNMENT, as_bytes, numpy_dtype

UNTYPED = np.dtype("V1")  # an archive's entry that does not say what it holds

_FORMAT_KEY = "torchkiln.format"
_FORMAT_VERSION = "1"
_SAFETENSORS_TYPES = {
    "bool": "BOOL",
    **{f"{name}{bits}": f"{name[0].upper()}{bits}" for name in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "bfloat16": "BF16",
    "float8_e5m2": "F8_E5M2",
    "float8_e4m3fn": "F8_E4M3",
    "complex64": "C64",
}


def write_tensors(path: StrPath, tensors: Mapping[str, np.ndarray]) -> None:
    """Writes an .irpa archive if the name says so, and safetensors otherwise."""
    with replacing(path) as scratch:
        (_write_irpa if os.fspath(path).endswith(".irpa") else _write_safetensors)(str(scratch), tensors)


def read_tensors(path: StrPath) -> dict[str, np.ndarray]:
    """Read-only arrays over the mapped file."""
    with open(path, "rb") as file:
        try:
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            return _read_irpa(data) if data[:4] == b"IRPA" else _read_safetensors(data)
        except (ValueError, KeyError, TypeError, AttributeError, RuntimeError, IndexError) as error:
            cause = str(error).partition("\n")[0][:200]
            raise ArtifactError(f"{os.fspath(path)!r} is not a whole safetensors or .irpa file: {cause}") from None


def _write_safetensors(path: str, tensors: Mapping[str, np.ndarray]) -> None:
    # The format allows no gaps, so tensors whose size would misalign the rest go last.
    names = sorted(tensors, key=lambda name: -math.gcd(tensors[name].nbytes, ALIGNMENT))
    header: dict[str, Any] = {"__metadata__": {"format": "pt", _FORMAT_KEY: _FORMAT_VERSION}}
    offset = 0
    for name in names:
        array = tensors[name]
        if array.dtype.name not in _SAFETENSORS_TYPES:
            raise ArgumentError(f"{name}: safetensors cannot hold {array.dtype.name}; use a name that ends in .irpa")
        span = [offset, offset := offset + array.nbytes]
        header[name] = {"dtype": _SAFETENSORS_TYPES[array.dtype.name], "shape": array.shape, "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-(len(text) + 8) % ALIGNMENT)
    with open(path, "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            file.write(as_bytes(tensors[name]).data)


def _read_safetensors(data: mmap.mmap) -> dict[str, np.ndarray]:
    start = 8 + int.from_bytes(data[:8], "little")
    if start > len(data):
        raise ValueError("its header runs past its end")
    header = json.loads(data[8:start])
    if (version := (header.pop("__metadata__", None) or {}).get(_FORMAT_KEY, _FORMAT_VERSION)) != _FORMAT_VERSION:
        raise ValueError(f"it has torchkiln's format version {version}; upgrade torchkiln")
    names = {code: name for name, code in _SAFETENSORS_TYPES.items()}
    tensors = {}
    for name, entry in header.items():
        begin, end = entry["data_offsets"]
        raw = np.frombuffer(data, np.uint8, end - begin, start + begin)
        tensors[name] = raw.view(numpy_dtype(names[entry["dtype"]])).reshape(entry["shape"])
    return tensors


def _write_irpa(path: str, tensors: Mapping[str, np.ndarray]) -> None:
    index = rt.ParameterIndex()
    for name, array in tensors.items():
        # The form that iree.runtime and iree-turbine read.
        description = json.dumps({"type": "Tensor", "dtype": array.dtype.name, "shape": array.shape})
        index.add_buffer(name, as_bytes(array), metadata=f"PYTORCH:{description}")
    index.create_archive_file(path)


def _read_irpa(data: mmap.mmap) -> dict[str, np.ndarray]:
    index = rt.ParameterIndex()
    index.load_from_file_handle(rt.FileHandle.wrap_memory(data), "irpa")
    tensors = {}
    for name, entry in index.items():
        if entry.is_splat:
            raw = np.frombuffer(entry.splat_pattern * (entry.length // len(entry.splat_pattern)), np.uint8)
        else:
            raw = np.frombuffer(data, np.uint8, entry.length, entry.file_storage[1])
        kind, _, description = entry.metadata.partition(b":")
        if kind in (b"PYTORCH", b"TENSORv0"):
            described = json.loads(description)
            tensors[name] = raw.view(numpy_dtype(described["dtype"].removeprefix("torch."))).reshape(described["shape"])
        else:
            tensors[name] = raw.view(UNTYPED)
    return tensors
