"""The tensors of an export as NumPy arrays, each stored once."""

from __future__ import annotations

import zlib
from typing import Any

import ml_dtypes
import numpy as np
import torch

from torchkiln.errors import ExportError

# Up to this many bytes of the model's tensors are copied. The rest are shared with the model, and watched.
_COPY_BUDGET = 128 << 20
_SAME_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    if tensor._is_zerotensor():  # Autograd makes these, which have no memory.
        tensor = torch.zeros(tensor.shape, dtype=tensor.dtype)
    tensor = tensor.detach().resolve_conj().resolve_neg().contiguous()
    if tensor.dtype in (torch.bfloat16, torch.complex32) or dtype_name(tensor.dtype).startswith("float8"):
        return tensor.view(_SAME_WIDTH[tensor.itemsize]).numpy().view(getattr(ml_dtypes, dtype_name(tensor.dtype)))
    return tensor.numpy()


def _checksum(array: np.ndarray) -> int:
    return zlib.crc32(array.reshape(-1).view(np.uint8).data)


class Constants:
    def __init__(self) -> None:
        self.tensors: dict[str, np.ndarray] = {}
        self._keys: dict[Any, tuple[str, torch.Tensor]] = {}  # holds each tensor, so that its address stays its own
        self._model_storages: dict[int, str] = {}
        self._watched: list[tuple[str, np.ndarray, int]] = []
        self._budget = _COPY_BUDGET

    def belongs_to_model(self, name: str, tensor: torch.Tensor) -> None:
        self._model_storages[tensor.untyped_storage()._cdata] = name

    def key_of(self, tensor: torch.Tensor) -> str:
        memory = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj(), tensor.is_neg()
        if memory not in self._keys:
            self._keys[memory] = f"constant{len(self._keys)}", tensor
            self.store(self._keys[memory][0], tensor)
        return self._keys[memory][0]

    def store(self, key: str, tensor: torch.Tensor) -> None:
        name = self._model_storages.get(tensor.untyped_storage()._cdata) if tensor.is_contiguous() else None
        if name is not None and tensor.nbytes <= self._budget:
            self._budget -= tensor.nbytes
            name, tensor = None, tensor.detach().clone()
        array = self.tensors[key] = to_numpy(tensor)
        if name is not None:
            self._watched.append((name, array, _checksum(array)))

    def check_unchanged(self) -> None:
        for name, array, checksum in self._watched:
            if _checksum(array) != checksum:
                raise ExportError(
                    f"{name} was changed after the export, which shares a large model's weights instead of copying "
                    "them; export again, or compile before changing the model"
                )
