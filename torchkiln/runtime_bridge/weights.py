"""Finds and checks the weights that an artifact leaves outside itself."""

from __future__ import annotations

import math
import os
import re
import warnings
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from torchkiln.common.arrays import numpy_dtype, to_numpy
from torchkiln.common.files import StrPath
from torchkiln.common.signature import TensorSpec
from torchkiln.errors import ArgumentError, ArtifactError
from torchkiln.runtime_bridge.files import tensor_files
from torchkiln.runtime_bridge.files.contents import Contents
from torchkiln.runtime_bridge.files.stored import UNTYPED, Stored
from torchkiln.runtime_bridge.metadata import ExternalWeight, Metadata
from torchkiln.runtime_bridge.tensors import (
    ALIGNMENT,
    address_of,
    aligned_copy,
    as_bytes,
    checksum,
    describe,
    describe_spec,
    is_tensor,
)

Weights = StrPath | Mapping[str, Any]

_NOTABLE_COPY_BYTES = 16 << 20


class LentWeights(dict[str, np.ndarray]):
    """Arrays that are used where they lie. Their owner keeps them alive and unchanged while it calls the module."""

    panels: Mapping[str, np.ndarray] = {}  # packed forms of them, by their keys


class FoundWeights(dict[ExternalWeight, np.ndarray]):
    files: Collection[Contents] = ()  # the mapped ones that the arrays lie in

    def checksums(self) -> list[int]:
        for file in self.files:
            file.check_unchanged()
        return [checksum(array) for array in self.values()]


def find_weights(metadata: Metadata, weights: Weights | None, verify: bool | None = None) -> FoundWeights:
    """Each external weight in aligned memory: a file's own pages where possible, and a copy of anything else."""
    if not metadata.external:
        if weights is not None:
            raise ArgumentError("this artifact holds its own weights; export with external_weights=True to swap them")
        return FoundWeights()
    if weights is None:
        raise ArgumentError("this artifact's weights are external: give their .irpa or .safetensors file as weights")
    is_file = isinstance(weights, str | os.PathLike)
    if not is_file and not isinstance(weights, Mapping):
        raise ArgumentError(f"weights must be a file's path or a state dict, not a {type(weights).__name__}")
    named: Any = weights if isinstance(weights, Mapping) else tensor_files.open_tensors(weights, verify)
    found, problems, copied = FoundWeights(), [], 0
    for weight in metadata.external:
        spec = metadata.signature.state[weight.slot].spec
        try:
            array = _one_value(spec, weight.keys, named)
        except ArgumentError as problem:
            problems.append(str(problem))
            continue
        stays = (is_file or isinstance(weights, LentWeights)) and not address_of(array) % ALIGNMENT
        found[weight] = array if stays else aligned_copy(array)
        copied += array.nbytes * (is_file and found[weight] is not array)
    if problems:
        more = [f"and {len(problems) - 8} more"] if len(problems) > 8 else []
        if is_file and re.search(r"-\d+-of-\d+\.safetensors$", str(weights)):
            more.append("this file is one shard: give the folder, or the .index.json file in it")
        raise ArtifactError("\n  ".join(["the weights do not fit the artifact:", *problems[:8], *more]))
    for key, array in weights.panels.items() if isinstance(weights, LentWeights) else ():
        found[ExternalWeight(-1, metadata.external[0].scope, (key,), read_only=True)] = array
    if is_file and copied < sum(array.nbytes for array in found.values()):
        found.files = {stored.source for stored in named.values() if stored.source.is_mapped}
    if copied >= _NOTABLE_COPY_BYTES:
        warnings.warn(
            f"{copied >> 20} MiB of {weights!r} is not aligned, so it was copied and is not shared between processes. "
            "torchkiln.repack_weights(source, destination) writes an aligned file",
            stacklevel=5,
        )
    return found


def _one_value(spec: TensorSpec, keys: tuple[str, ...], named: Mapping[str, Any]) -> np.ndarray:
    """What all the names of a weight hold."""
    values = {key: _typed(named[key], spec) for key in keys if named.get(key) is not None}
    if not values:
        raise ArgumentError(f"{keys[0]}: missing; expected {describe_spec(spec)}")
    (first, array), *tied = values.items()
    for key, other in tied:
        is_same_memory = other.__array_interface__ == array.__array_interface__
        if not is_same_memory and not _same_bytes(as_bytes(array), as_bytes(other)):
            raise ArgumentError(f"{key} is tied to {first} in the model, but their values differ")
    return array


def _same_bytes(a: np.ndarray, b: np.ndarray, step: int = 1 << 20) -> bool:
    return all(np.array_equal(a[at : at + step], b[at : at + step]) for at in range(0, a.size, step))


def _typed(value: Any, spec: TensorSpec) -> np.ndarray:
    dtype, shape = numpy_dtype(spec.dtype), tuple(map(int, spec.shape))
    if isinstance(value, Stored):
        is_whole = value.data.size == math.prod(shape) * dtype.itemsize
        if not is_whole or (value.dtype != UNTYPED and (value.dtype, value.shape) != (spec.dtype, shape)):
            got = f"{value.dtype}{list(value.shape)} in {value.data.size} bytes"
            raise ArgumentError(f"{spec.name}: expected {describe_spec(spec)}, got {got}")
        return value.data.view(dtype).reshape(shape)
    if not is_tensor(value) or (array := to_numpy(value)).dtype != dtype or array.shape != shape:
        raise ArgumentError(f"{spec.name}: expected {describe_spec(spec)}, got {describe(value)}")
    return array


def by_scope(found: Mapping[ExternalWeight, np.ndarray]) -> dict[str, dict[str, np.ndarray]]:
    scopes: dict[str, dict[str, np.ndarray]] = {}
    for weight, array in found.items():
        scopes.setdefault(weight.scope, {})[weight.keys[0]] = array
    return scopes


def repack_weights(source: StrPath, destination: StrPath) -> None:
    """Rewrites weights as one .irpa or safetensors file, by `destination`'s name, aligned and with checksums."""
    tensor_files.write_tensors(destination, tensor_files.open_tensors(source))
