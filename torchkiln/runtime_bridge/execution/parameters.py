"""Hands external weights to IREE, as its parameters."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Mapping

import numpy as np

from torchkiln.runtime_bridge.binding import rt
from torchkiln.runtime_bridge.execution.devices import never_free
from torchkiln.runtime_bridge.metadata import ExternalWeight
from torchkiln.runtime_bridge.tensors import ALIGNMENT, address_of, aligned_copy
from torchkiln.runtime_bridge.weights import by_scope


def own_changing(found: Mapping[ExternalWeight, np.ndarray]) -> dict[ExternalWeight, np.ndarray]:
    """IREE uses the memory that it is given, also for a weight that the model changes."""
    return {weight: array if weight.read_only else aligned_copy(array) for weight, array in found.items()}


@functools.cache
def _address_space() -> rt.FileHandle:
    """All memory from ALIGNMENT on, as one file that is never closed.

    A handle holds a Python object, and IREE's workers let go of a buffer only after the call has returned. If that
    closed a handle, they would free the object without the GIL.
    """
    handle = rt.FileHandle.wrap_memory((ctypes.c_char * 2**60).from_address(ALIGNMENT))
    never_free(handle)
    return handle


def parameter_module(instance: rt.VmInstance, found: Mapping[ExternalWeight, np.ndarray]) -> rt.VmModule:
    """Lends IREE the arrays, which the caller keeps alive for as long as it makes calls."""
    providers = []
    for scope, arrays in by_scope(found).items():
        index = rt.ParameterIndex()
        for key, array in arrays.items():
            index.add_from_file_handle(key, _address_space(), array.nbytes, address_of(array) - ALIGNMENT)
        providers.append(index.create_provider(scope=scope))
    return rt.create_io_parameters_module(instance, *providers)
