"""Files of named tensors: safetensors, whole or in shards, and IREE's .irpa."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from torchkiln.common.files import StrPath, replacing
from torchkiln.errors import ArtifactError
from torchkiln.runtime_bridge.binding import IREE_ERRORS
from torchkiln.runtime_bridge.files import irpa, safetensors
from torchkiln.runtime_bridge.files.contents import Contents
from torchkiln.runtime_bridge.files.kinds import Kind, refuse_other_kinds
from torchkiln.runtime_bridge.files.stored import Stored

_MALFORMED = (*IREE_ERRORS, KeyError, TypeError, AttributeError, ArithmeticError, MemoryError)


def write_tensors(path: StrPath, tensors: Mapping[str, np.ndarray | Stored]) -> None:
    """Writes an .irpa archive if the name says so, and safetensors otherwise, with a checksum for each tensor."""
    stored = {
        name: (tensor if isinstance(tensor, Stored) else Stored.of(tensor)).with_checksum(name)
        for name, tensor in tensors.items()
    }
    with replacing(path) as scratch:
        (irpa if os.fspath(path).endswith(".irpa") else safetensors).write(scratch, stored)


def read_tensors(path: StrPath) -> dict[str, np.ndarray]:
    """Arrays over the file, checked against any checksums that it has."""
    tensors = open_tensors(path)
    return {name: as_array(path, name, tensor) for name, tensor in tensors.items()}


def open_tensors(path: StrPath, verify: bool | None = None) -> dict[str, Stored]:
    """The tensors of a file, an index of shards, or a model's folder. `verify` is as for `load`."""
    source = _in_folder(Path(path)) if os.path.isdir(path) else Path(path)
    is_index = refuse_other_kinds(source, Kind.WEIGHTS, Kind.SHARD_INDEX) is Kind.SHARD_INDEX
    tensors = _open_shards(source) if is_index else _open_file(source)
    if verify is not False:
        _check_intact(path, tensors)
        for contents in {tensor.source for tensor in tensors.values() if tensor.source}:
            contents.note_checksum()
    if verify and any(tensor.checksum is None for tensor in tensors.values()):
        raise ArtifactError(
            f"{os.fspath(path)!r} has no checksums to verify: another tool or an earlier torchkiln wrote it. "
            "torchkiln.repack_weights(source, destination) adds them"
        )
    return tensors


def _check_intact(path: StrPath, tensors: Mapping[str, Stored]) -> None:
    for name, tensor in tensors.items():
        if not tensor.is_intact(name):
            raise ArtifactError(f"{os.fspath(path)!r} is damaged: {name!r} does not match its checksum")


def as_array(path: StrPath, name: str, tensor: Stored) -> np.ndarray:
    try:
        return tensor.array()
    except _MALFORMED:
        raise ArtifactError(
            f"{os.fspath(path)!r}: cannot read the {tensor.data.size} bytes of {name!r} "
            f"as {tensor.dtype}{list(tensor.shape)}"
        ) from None


def _open_file(path: Path) -> dict[str, Stored]:
    try:
        contents = Contents(path)
        tensors = (irpa if contents.data[:4] == b"IRPA" else safetensors).read(contents.data)
    except _MALFORMED as error:
        cause = str(error).partition("\n")[0][:200]
        raise ArtifactError(f"{str(path)!r} is not a whole safetensors or .irpa file: {cause}") from None
    return {name: dataclasses.replace(tensor, source=contents) for name, tensor in tensors.items()}


def _in_folder(folder: Path) -> Path:
    found = sorted(folder.glob("*.safetensors.index.json")) or sorted(folder.glob("*.safetensors"))
    if len(found) != 1:
        names = ", ".join(path.name for path in found) or "no safetensors file"
        raise ArtifactError(f"{str(folder)!r} is a folder that holds {names}; name one weights file or index of shards")
    return found[0]


def _open_shards(index: Path) -> dict[str, Stored]:
    try:
        homes = {name: index.with_name(shard) for name, shard in json.loads(index.read_bytes())["weight_map"].items()}
    except _MALFORMED as error:
        raise ArtifactError(f"{str(index)!r} is not a whole index of the shards beside it: {error}") from None
    shards = {}
    for shard in dict.fromkeys(homes.values()):
        if not shard.is_file():
            raise ArtifactError(f"{str(index)!r} names the shard {shard.name!r}, which is missing")
        refuse_other_kinds(shard, Kind.WEIGHTS)
        shards[shard] = _open_file(shard)
    for name, shard in homes.items():
        if name not in shards[shard]:
            raise ArtifactError(f"{str(index)!r} places {name!r} in {shard.name!r}, which does not hold it")
    return {name: shards[shard][name] for name, shard in homes.items()}
