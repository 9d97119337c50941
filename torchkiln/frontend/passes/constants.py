"""The tensors of an export as NumPy arrays, each stored once."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from zlib_ng import zlib_ng

from torchkiln.common.arrays import to_numpy
from torchkiln.errors import ExportError
from torchkiln.frontend import torch_internals
from torchkiln.frontend.torch_internals import storage_id

# Up to this many bytes of the model's tensors are copied. The rest are shared with the model, and watched.
_COPY_BUDGET = 128 << 20


def _checksum(array: np.ndarray) -> int:
    return zlib_ng.crc32(array.reshape(-1).view(np.uint8).data)


class Constants:
    def __init__(self) -> None:
        self.tensors: dict[str, np.ndarray] = {}
        self._keys: dict[Any, tuple[str, torch.Tensor]] = {}  # holds each tensor, so that its address stays its own
        self._model_storages: dict[int, str] = {}
        self._watched: list[tuple[str, np.ndarray, int]] = []
        self._budget = _COPY_BUDGET

    def belongs_to_model(self, name: str, tensor: torch.Tensor) -> None:
        self._model_storages[storage_id(tensor)] = name

    def name_of(self, tensor: torch.Tensor) -> str | None:
        """The model's name for the weight that `tensor` is, or is a view of."""
        return self._model_storages.get(storage_id(tensor))

    def key_of(self, tensor: torch.Tensor) -> str:
        memory = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj(), tensor.is_neg()
        if memory not in self._keys:
            self._keys[memory] = f"constant{len(self._keys)}", tensor
            self.store(self._keys[memory][0], tensor)
        return self._keys[memory][0]

    def store(self, key: str, tensor: torch.Tensor) -> None:
        name = self._model_storages.get(storage_id(tensor)) if tensor.is_contiguous() else None
        if name is not None and tensor.nbytes <= self._budget:
            self._budget -= tensor.nbytes
            name, tensor = None, tensor.detach().clone()
        array = self.tensors[key] = to_numpy(torch_internals.with_memory(tensor).contiguous())
        if name is not None:
            self._watched.append((name, array, _checksum(array)))

    def check_unchanged(self) -> None:
        for name, array, checksum in self._watched:
            if _checksum(array) != checksum:
                raise ExportError(
                    f"{name} was changed after the export, which shares a large model's weights instead of copying "
                    "them; export again, or compile before changing the model"
                )
