"""Moves torch tensors and NumPy arrays to and from IREE's buffers. torch is used only if the caller has imported it."""

from __future__ import annotations

import ctypes
import functools
import re
import sys
import zlib
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
from iree.runtime import _binding as rt

from torchkiln.common.signature import TensorSpec
from torchkiln.errors import ArgumentError
from torchkiln.runtime_bridge.execution.devices import Device

ALIGNMENT = 64  # what compiled kernels assume of a buffer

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
_BYTE = np.dtype(np.uint8)
_NOT_IN_NUMPY = ("bfloat16", "float8", "complex32")
_ADDED_TO_NUMPY = 2  # a dtype's `isbuiltin`


def imported_torch() -> Any:
    return sys.modules.get("torch")


def is_torch(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def dtype_name(value: Any) -> str:
    return str(value.dtype).removeprefix("torch.")


def is_tensor(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic) or is_torch(value)


def numpy_dtype(name: str) -> np.dtype:
    return np.dtype(getattr(ml_dtypes, name, name))


def tool_type(shape: Sequence[int], dtype: str) -> str:
    """A tensor's type as IREE's command-line tools write it, such as "1x3xf32"."""
    kind, bits = re.findall(r"([a-z]+)(\d*)", dtype)[0]
    prefix = {"bool": "i1", "int": "i", "uint": "i", "float": "f", "bfloat": "bf", "complex": "cf"}[kind]
    return "x".join([*map(str, shape), prefix + bits + dtype.partition("_")[2].upper()])


def as_bytes(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def checksum(value: Any) -> int:
    return zlib.crc32(as_bytes(to_numpy(value)).data, zlib.crc32(describe(value).encode()))


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = dtype.itemsize
    for extent in shape:
        size *= extent
    block = np.empty(size + ALIGNMENT, _BYTE)
    return np.ndarray(shape, dtype, block, -address_of(block) % ALIGNMENT)


def address_of(array: np.ndarray) -> int:
    return array.__array_interface__["data"][0]


def to_numpy(value: Any) -> np.ndarray:
    """A tensor or array as an array, sharing its memory where it can."""
    if not is_torch(value):
        return np.asarray(value)
    plain = value.detach().cpu().resolve_conj().resolve_neg()
    if dtype_name(plain).startswith(_NOT_IN_NUMPY):
        bits = plain.view(getattr(imported_torch(), f"int{plain.itemsize * 8}"))
        return bits.numpy().view(numpy_dtype(dtype_name(plain)))
    return plain.numpy()


def to_torch(array: np.ndarray) -> Any:
    torch = sys.modules["torch"]
    if array.dtype.isbuiltin == _ADDED_TO_NUMPY:
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))
    return torch.from_numpy(array)


def describe(value: Any) -> str:
    if is_tensor(value):
        return f"{dtype_name(value)}{list(value.shape)}"
    return "None" if value is None else f"a value of type {type(value).__name__}"


def describe_spec(spec: TensorSpec) -> str:
    return f"{spec.dtype}[{', '.join(map(str, spec.shape))}]"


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
            raise self.refuse(array)
        native = array.dtype == self.numpy_dtype
        if not native and array.dtype.newbyteorder() != self.numpy_dtype:
            raise self.refuse(array)
        if native and isinstance(array, np.ndarray) and array.flags.c_contiguous:
            address = address_of(array)
            if not address % ALIGNMENT:
                return array, address
        copy = aligned_empty(array.shape, self.numpy_dtype)
        copy[...] = array
        return copy, address_of(copy)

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
        buffer = device.allocator.allocate_buffer(_MEMORY_TYPE, _USAGE, max(array.nbytes, ALIGNMENT))
        np.ndarray(array.shape, self.numpy_dtype, buffer.map())[...] = array
        return rt.HalBufferView(buffer, array.shape, self._element_type)

    def array_over(self, view: rt.HalBufferView) -> np.ndarray:
        """An array that shares the view's memory and keeps it alive."""
        shape = view.shape
        return np.ndarray(shape, self.numpy_dtype, None if 0 in shape else view.map())


@functools.lru_cache(maxsize=256)
def _bytes_type(size: int) -> Any:
    return ctypes.c_char * size
