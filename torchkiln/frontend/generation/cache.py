"""Keys and values in buffers, behind the interface of transformers' caches."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from transformers import cache_utils

from torchkiln.frontend.generation.survey import Pair


def _untouched_zeros(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """NumPy's zeros take no memory until they are written."""
    return torch.from_numpy(np.zeros((*shape[:-1], shape[-1] * dtype.itemsize), np.uint8)).view(dtype)


class Store(torch.nn.Module):
    """One layer's keys and values, each [rows, heads, columns, features]."""

    def __init__(self, sample: Pair, rows: int, columns: int, is_narrow: bool) -> None:
        super().__init__()
        self.dtype = sample[0].dtype
        stored = torch.float16 if is_narrow and self.dtype == torch.float32 else self.dtype
        for name, like in zip(("keys", "values"), sample, strict=True):
            self.register_buffer(name, _untouched_zeros((rows, like.shape[1], columns, like.shape[3]), stored))

    def write(self, new: Pair, rows: torch.Tensor, columns: torch.Tensor) -> None:
        for buffer, part in zip((self.keys, self.values), new, strict=True):
            if buffer.dtype != part.dtype:  # An infinity would spoil even the later prompts that mask it.
                largest = torch.finfo(buffer.dtype).max
                part = part.clamp(-largest, largest).to(buffer.dtype)
            if len(buffer) == 1:
                buffer.index_copy_(2, columns, part)
            else:
                buffer[rows[:, None], :, columns] = part.transpose(1, 2)

    def read(self, rows: torch.Tensor) -> Pair:
        keys, values = (
            (buffer if len(buffer) == 1 else buffer.index_select(0, rows)).to(self.dtype)
            for buffer in (self.keys, self.values)
        )
        return keys, values


class StoredLayer(cache_utils.CacheLayerMixin):
    """Some rows of a store, during one call. A sliding layer is kept whole too, and the model's mask narrows it."""

    is_compileable, is_sliding = True, False

    def __init__(self, store: Store, rows: torch.Tensor, start: torch.Tensor, columns: torch.Tensor) -> None:
        super().__init__()
        self.store, self.rows, self.start, self.columns, self.is_initialized = store, rows, start, columns, True

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        """The store is allocated already."""

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any) -> Pair:
        self.store.write((key_states, value_states), self.rows, self.columns)
        self.keys, self.values = self.store.read(self.rows)
        return self.keys, self.values

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_max_length(), 0

    def get_seq_length(self) -> torch.Tensor:
        return self.start

    def get_max_length(self) -> int:
        return self.store.keys.shape[2]


def filled_layer(pair: Pair) -> Any:
    layer = cache_utils.DynamicLayer()
    layer.keys, layer.values, layer.is_initialized = *pair, True
    return layer


def cache_of(layers: dict[int, Any]) -> Any:
    """A layer that the survey found empty stays so."""
    return cache_utils.Cache([layers.get(index) or cache_utils.DynamicLayer() for index in range(max(layers) + 1)])
