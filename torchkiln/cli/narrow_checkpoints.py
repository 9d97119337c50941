"""Has transformers build a model in f32, and yet leave its 16-bit matrices mapped from the checkpoint."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch import nn

_NARROW = {"BF16": torch.bfloat16, "F16": torch.float16}


def matrix_dtype(shards: Iterable[Path]) -> torch.dtype:
    """The narrowest type that holds all the matrices of these safetensors files exactly."""
    from safetensors import safe_open

    found: set[torch.dtype] = set()
    for shard in shards:
        with safe_open(shard, "pt") as file:
            tensors = map(file.get_slice, file.keys())
            found |= {_NARROW.get(each.get_dtype(), torch.float32) for each in tensors if len(each.get_shape()) > 1}
    return found.pop() if len(found) == 1 else torch.float32


@contextlib.contextmanager
def matrices_in(dtype: torch.dtype) -> Iterator[None]:
    """transformers loads each weight in the type of its placeholder. Loading all in 16 bits would round constants."""

    def placeholder(module: nn.Module, name: str, weight: nn.Parameter | None) -> nn.Parameter | None:
        if weight is not None and weight.is_meta and weight.dim() > 1 and weight.dtype == torch.float32 != dtype:
            return nn.Parameter(weight.to(dtype))
        return None

    with nn.modules.module.register_module_parameter_registration_hook(placeholder):
        yield
