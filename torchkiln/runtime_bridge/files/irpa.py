"""IREE's parameter archives."""

from __future__ import annotations

import json
import mmap
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from torchkiln.runtime_bridge.binding import IREE_ERRORS, rt
from torchkiln.runtime_bridge.files.contents import Contents
from torchkiln.runtime_bridge.files.stored import UNTYPED, Stored


def write(path: Path, tensors: Mapping[str, Stored]) -> None:
    index = rt.ParameterIndex()
    for name, tensor in tensors.items():
        # The form that iree.runtime and iree-turbine read.
        described = {"type": "Tensor", "dtype": tensor.dtype, "shape": tensor.shape, "checksum": tensor.checksum}
        kind = "TORCHKILN" if tensor.dtype == UNTYPED else "PYTORCH"
        index.add_buffer(name, tensor.data, metadata=f"{kind}:{json.dumps(described)}")
    try:
        index.create_archive_file(str(path))
        # IREE sizes the file first, and does not report a write that fails as the file is closed.
        written = read(Contents(path).data)
    except IREE_ERRORS as error:
        raise OSError(f"the disk may be full: {error}") from None
    if written.keys() != tensors.keys() or not all(tensor.is_intact(name) for name, tensor in written.items()):
        raise OSError("the disk may be full: what was written does not read back")


def read(data: mmap.mmap) -> dict[str, Stored]:
    index = rt.ParameterIndex()
    index.load_from_file_handle(rt.FileHandle.wrap_memory(data), "irpa")
    tensors = {}
    for name, entry in index.items():
        if entry.is_splat:
            raw = np.frombuffer(entry.splat_pattern * (entry.length // len(entry.splat_pattern)), np.uint8)
        else:
            raw = np.frombuffer(data, np.uint8, entry.length, entry.file_storage[1])
        kind, _, description = entry.metadata.partition(b":")
        if kind in (b"PYTORCH", b"TENSORv0", b"TORCHKILN"):
            described = json.loads(description)
            dtype = described["dtype"].removeprefix("torch.")
            tensors[name] = Stored(dtype, tuple(described["shape"]), raw, described.get("checksum"))
        else:
            tensors[name] = Stored(UNTYPED, raw.shape, raw)
    return tensors
