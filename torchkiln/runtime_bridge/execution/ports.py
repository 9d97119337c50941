"""Moves torch tensors and NumPy arrays to and from IREE's buffers."""

from __future__ import annotations

import ctypes
import functools
import numbers
import sys
from typing import Any

import numpy as np

from torchkiln.common.arrays import numpy_dtype
from torchkiln.common.signature import TensorSpec
from torchkiln.errors import ArgumentError, ExecutionError
from torchkiln.runtime_bridge.binding import IREE_ERRORS, rt
from torchkiln.runtime_bridge.execution.devices import Device, Memory
from torchkiln.runtime_bridge.tensors import (
    ALIGNMENT,
    address_of,
    aligned_empty,
    as_bytes,
    describe,
    describe_spec,
    imported_torch,
)

_E = rt.HalElementType
_ELEMENT_TYPES = {
    "bool": _E.BOOL_8,
    **{f"{sign}int{bits}": _E[f"INT_{bits}"] for sign in ("", "u") for bits in (8, 16, 32, 64)},
    **{f"float{bits}": _E[f"FLOAT_{bits}"] for bits in (16, 32, 64)},
    "bfloat16": _E.BFLOAT_16,
    "float8_e5m2": _E.FLOAT_8_E5M2,
    "float8_e4m3fn": _E.FLOAT_8_E4M3_FN,
    "float8_e5m2fnuz": _E.FLOAT_8_E5M2_FNUZ,
    "float8_e4m3fnuz": _E.FLOAT_8_E4M3_FNUZ,
    "complex32": _E.COMPLEX_64 - 32,  # The low byte is the width.
    "complex64": _E.COMPLEX_64,
    "complex128": _E.COMPLEX_128,
}
_MEMORY_TYPE = int(rt.MemoryType.DEVICE_LOCAL | rt.MemoryType.HOST_VISIBLE)
_USAGE = int(rt.BufferUsage.DEFAULT | rt.BufferUsage.MAPPING)
_NUMBERS: dict[str, Any] = {"int": numbers.Integral, "float": numbers.Real, "complex": numbers.Complex}


class Port:
    """Carries the values of one input, output or state entry."""

    def __init__(self, spec: TensorSpec) -> None:
        self.spec = spec
        self.numpy_dtype = numpy_dtype(spec.dtype)
        self._element_type = int(_ELEMENT_TYPES[spec.dtype])

    @functools.cached_property
    def _torch_dtype(self) -> Any:
        return getattr(imported_torch(), self.spec.dtype)

    def refuse(self, value: Any, cause: str = "") -> ArgumentError:
        message = f"{self.spec.name}: expected {describe_spec(self.spec)}, got {describe(value)}"
        return ArgumentError(f"{message}: {cause}" if cause else message)

    def dense_torch(self, tensor: Any) -> tuple[Any, int]:
        """The tensor in dense, aligned memory, copied only if need be, and its address."""
        if tensor.dtype is not self._torch_dtype:
            raise self.refuse(tensor)
        torch = sys.modules["torch"]
        if not tensor.is_cpu or tensor.layout is not torch.strided or tensor.is_nested:
            cause = f"not a {'nested' if tensor.is_nested else tensor.layout} tensor on {tensor.device}"
            raise ArgumentError(f"{self.spec.name}: expected a dense tensor on the CPU, {cause}")
        address = tensor.data_ptr()
        if address % ALIGNMENT or not address or not tensor.is_contiguous() or tensor.is_neg() or tensor.is_conj():
            tensor = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
            address = tensor.data_ptr()
            if not address and tensor.numel():
                raise self.refuse(tensor, "it has no data")
        return tensor, address

    def dense_numpy(self, array: Any) -> tuple[np.ndarray, int]:
        """As `dense_torch`, for an array."""
        if not isinstance(array, np.ndarray | np.generic):
            array = self._from_number(array)
        native = array.dtype == self.numpy_dtype
        if not native and array.dtype.newbyteorder() != self.numpy_dtype:
            raise self.refuse(array)
        if native and isinstance(array, np.ndarray) and array.flags.c_contiguous:
            address = address_of(array)
            if not address % ALIGNMENT:
                return array, address
        try:
            copy = aligned_empty(array.shape, self.numpy_dtype)
        except MemoryError as error:
            raise ExecutionError(f"out of memory for a dense copy of {self.spec.name}: {error}") from None
        copy[...] = array
        return copy, address_of(copy)

    def _from_number(self, number: Any) -> np.ndarray:
        """A Python number stands for a 0-d tensor, as long as no more than rounding changes it."""
        dtype = self.spec.dtype
        kind = next((kind for word, kind in _NUMBERS.items() if word in dtype), bool)
        if self.spec.shape or not isinstance(number, kind):
            raise self.refuse(number)
        if kind is numbers.Integral and not np.iinfo(dtype).min <= number <= np.iinfo(dtype).max:
            raise self.refuse(number, f"{number} does not fit")
        try:
            with np.errstate(over="raise"):
                return np.array(float(number) if kind is numbers.Real else number).astype(self.numpy_dtype)
        except (OverflowError, FloatingPointError):
            raise self.refuse(number, f"{number} does not fit") from None

    def borrow(self, device: Device, address: int, size: int, shape: Any) -> rt.HalBufferView:
        """A view of memory that the caller keeps alive."""
        if size:
            # Going by address admits read-only arrays, and leaves IREE's workers no Python object to release.
            buffer = device.allocator.import_host_allocation(
                _bytes_type(size).from_address(address), _MEMORY_TYPE, _USAGE
            )
        else:
            buffer = device.allocator.allocate_buffer(_MEMORY_TYPE, _USAGE, ALIGNMENT)
        return rt.HalBufferView(buffer, shape, self._element_type)

    def own(self, device: Device, array: np.ndarray) -> rt.HalBufferView:
        """A copy of the array that IREE may keep and change."""
        try:
            buffer = device.allocator.allocate_buffer(_MEMORY_TYPE, _USAGE, max(array.nbytes, ALIGNMENT))
        except IREE_ERRORS as error:
            raise ExecutionError(f"out of memory for {self.spec.name}: {error}") from None
        np.ndarray(array.shape, self.numpy_dtype, buffer.map())[...] = array
        return rt.HalBufferView(buffer, array.shape, self._element_type)

    def array_over(self, view: rt.HalBufferView) -> np.ndarray:
        """An array that shares the view's memory and keeps it alive."""
        shape = view.shape
        return np.ndarray(shape, self.numpy_dtype, None if 0 in shape else view.map())


class _Lease:
    """The base of a result that lies in IREE's memory."""

    def __init__(self, array: np.ndarray, memory: Memory) -> None:
        self.__array_interface__ = array.__array_interface__
        self._array, self._memory = array, memory


def leased(array: np.ndarray, memory: Memory) -> np.ndarray:
    """The same array, fit to outlive its device."""
    return np.asarray(_Lease(as_bytes(array), memory)).view(array.dtype).reshape(array.shape)


@functools.lru_cache(maxsize=256)
def _bytes_type(size: int) -> Any:
    return ctypes.c_char * size
