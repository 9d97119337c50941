"""Describing and converting tensors and arrays. torch is used only if the caller has imported it."""

from __future__ import annotations

import re
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from zlib_ng import zlib_ng

from torchkiln.common.arrays import dtype_name, is_torch, to_numpy
from torchkiln.common.signature import TensorSpec

ALIGNMENT = 64  # what compiled kernels assume of a buffer

_BYTE = np.dtype(np.uint8)
_ADDED_TO_NUMPY = 2  # a dtype's `isbuiltin`


def imported_torch() -> Any:
    return sys.modules.get("torch")


def is_tensor(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic) or is_torch(value)


def tool_type(shape: Sequence[int], dtype: str) -> str:
    """A tensor's type as IREE's command-line tools write it, such as "1x3xf32"."""
    kind, bits = re.findall(r"([a-z]+)(\d*)", dtype)[0]
    prefix = {"bool": "i1", "int": "i", "uint": "ui", "float": "f", "bfloat": "bf", "complex": "cf"}[kind]
    return "x".join([*map(str, shape), prefix + bits + dtype.partition("_")[2].upper()])


def as_bytes(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def checksum(value: Any) -> int:
    return zlib_ng.crc32(as_bytes(to_numpy(value)).data, zlib_ng.crc32(describe(value).encode()))


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = dtype.itemsize
    for extent in shape:
        size *= extent
    block = np.empty(size + ALIGNMENT, _BYTE)
    return np.ndarray(shape, dtype, block, -address_of(block) % ALIGNMENT)


def aligned_copy(array: np.ndarray) -> np.ndarray:
    copy = aligned_empty(array.shape, array.dtype)
    copy[...] = array
    return copy


def address_of(array: np.ndarray) -> int:
    return array.__array_interface__["data"][0]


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
