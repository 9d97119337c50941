"""Supplies the weights that an artifact leaves outside itself, as IREE parameters."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from iree.runtime import _binding as rt

from torchkiln.common.files import StrPath
from torchkiln.errors import ArgumentError, ArtifactError
from torchkiln.runtime_bridge.files import tensor_files
from torchkiln.runtime_bridge.metadata import ExternalWeight, Metadata
from torchkiln.runtime_bridge.tensors import Port, aligned_empty, as_bytes, describe_spec, is_tensor, to_numpy

Weights = StrPath | Mapping[str, Any]

_NOTABLE_COPY_BYTES = 16 << 20


def find_weights(metadata: Metadata, weights: Weights | None) -> dict[ExternalWeight, np.ndarray]:
    """Each external weight in aligned memory: a file's own pages where possible, and a copy of anything else."""
    if not metadata.external:
        if weights is not None:
            raise ArgumentError("this artifact holds its own weights; export with external_weights=True to swap them")
        return {}
    if weights is None:
        raise ArgumentError("this artifact's weights are external: give their .irpa or .safetensors file as weights")
    is_file = isinstance(weights, str | os.PathLike)
    if not is_file and not isinstance(weights, Mapping):
        raise ArgumentError(f"weights must be a file's path or a state dict, not a {type(weights).__name__}")
    named: Any = weights if isinstance(weights, Mapping) else tensor_files.read_tensors(weights)
    found, problems, copied = {}, [], 0
    for weight in metadata.external:
        port = Port(metadata.signature.state[weight.slot].spec)
        value = next((named[key] for key in weight.keys if key in named), None)
        if value is None:
            problems.append(f"{weight.keys[0]}: missing; expected {describe_spec(port.spec)}")
        elif (array := _typed(value, port)) is None:
            problems.append(str(port.refuse(value)))
        elif is_file:
            found[weight] = port.dense_numpy(array)[0]
            copied += array.nbytes * (found[weight] is not array)
        else:
            found[weight] = _aligned_copy(array)
    if problems:
        more = [f"and {len(problems) - 8} more"] if len(problems) > 8 else []
        raise ArtifactError("\n  ".join(["the weights do not fit the artifact:", *problems[:8], *more]))
    if copied >= _NOTABLE_COPY_BYTES:
        warnings.warn(
            f"{copied >> 20} MiB of {weights!r} is not aligned, so it was copied and is not shared between processes. "
            "torchkiln.repack_weights(source, destination) writes an aligned file",
            stacklevel=5,
        )
    return found


def _aligned_copy(array: np.ndarray) -> np.ndarray:
    copy = aligned_empty(array.shape, array.dtype)
    copy[...] = array
    return copy


def _typed(value: Any, port: Port) -> np.ndarray | None:
    if not is_tensor(value):
        return None
    array, shape = to_numpy(value), tuple(map(int, port.spec.shape))
    if array.dtype == tensor_files.UNTYPED and array.size == math.prod(shape) * port.numpy_dtype.itemsize:
        return array.view(port.numpy_dtype).reshape(shape)
    return array if array.dtype == port.numpy_dtype and array.shape == shape else None


def by_scope(found: Mapping[ExternalWeight, np.ndarray]) -> dict[str, dict[str, np.ndarray]]:
    scopes: dict[str, dict[str, np.ndarray]] = {}
    for weight, array in found.items():
        scopes.setdefault(weight.scope, {})[weight.keys[0]] = array
    return scopes


def parameter_module(instance: rt.VmInstance, found: Mapping[ExternalWeight, np.ndarray]) -> rt.VmModule:
    # IREE uses the memory that it is given, also for a weight that the model changes.
    own = {weight: array if weight.read_only else _aligned_copy(array) for weight, array in found.items()}
    providers = []
    for scope, arrays in by_scope(own).items():
        index = rt.ParameterIndex()
        for key, array in arrays.items():
            index.add_buffer(key, as_bytes(array))
        providers.append(index.create_provider(scope=scope))
    return rt.create_io_parameters_module(instance, *providers)


def repack_weights(source: StrPath, destination: StrPath) -> None:
    """Rewrites a weights file as .irpa or safetensors, by `destination`'s name, aligned for use in place."""
    tensor_files.write_tensors(destination, tensor_files.read_tensors(source))
