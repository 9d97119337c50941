"""Torch tensors as NumPy arrays. torch is used only if the caller has imported it."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

_NOT_IN_NUMPY = ("bfloat16", "float8", "complex32")


def is_torch(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def dtype_name(value: Any) -> str:
    """Of a tensor, an array or anything else that has a dtype, as PyTorch spells it without its prefix."""
    return str(value.dtype).removeprefix("torch.")


def numpy_dtype(name: str) -> np.dtype:
    if not name.startswith(_NOT_IN_NUMPY):
        return np.dtype(name)
    import ml_dtypes  # slow to import, and most models do without

    return np.dtype(getattr(ml_dtypes, name, name))


def to_numpy(value: Any) -> np.ndarray:
    """A tensor or array as an array, sharing its memory where it can."""
    if not is_torch(value):
        return np.asarray(value)
    plain = value.detach().cpu().resolve_conj().resolve_neg()
    if dtype_name(plain).startswith(_NOT_IN_NUMPY):
        bits = plain.view(getattr(sys.modules["torch"], f"int{plain.itemsize * 8}"))
        return bits.numpy().view(numpy_dtype(dtype_name(plain)))
    return plain.numpy()
