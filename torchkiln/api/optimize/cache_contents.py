"""Moves what a generator's steps keep out of an ordinary transformers cache, and into one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchkiln.common.signature import TensorSpec

# For each tensor of the contents: its layer, the layer's attribute that holds it, and for a state its number there.
Places = Sequence[Sequence[Any]]


def _held(cache: Any) -> dict[tuple[Any, ...], Tensor]:
    found: dict[tuple[Any, ...], Any] = {}
    for index, layer in enumerate(cache.layers):
        found |= {(index, name, None): getattr(layer, name, None) for name in ("keys", "values")}
        for name in ("conv_states", "recurrent_states"):
            found |= {(index, name, number): state for number, state in getattr(layer, name, {}).items()}
    return {place: tensor for place, tensor in found.items() if tensor is not None}


def read(cache: Any, places: Places, specs: Sequence[TensorSpec]) -> list[Tensor] | None:
    """None if `cache` holds anything else, such as the keys of a picture in layers of their own."""
    held, length, contents = _held(cache), int(cache.get_seq_length()), []
    if held.keys() != set(map(tuple, places)):
        return None
    for (index, name, number), spec in zip(places, specs, strict=True):
        tensor = held[index, name, number]
        if number is None:
            if cache.layers[index].get_seq_length() != length:
                return None
            tensor = F.pad(tensor, (0, 0, length - tensor.shape[2], 0))  # A sliding layer has dropped its oldest.
        if any(isinstance(size, int) and size != given for size, given in zip(spec.shape[1:], tensor.shape[1:])):
            return None
        contents.append(tensor.detach().to(getattr(torch, spec.dtype)))
    return contents


def write(cache: Any, places: Places, contents: Sequence[Tensor], length: int) -> None:
    """`cache` is empty, and gets what `length` tokens have left."""
    held = dict(zip(map(tuple, places), contents, strict=True))
    for (index, name, number), tensor in held.items():
        if name == "keys":
            cache.update(tensor, held[index, "values", None], index)
        elif name == "conv_states":
            cache.update_conv_state(tensor, index, number)
            cache.layers[index].cumulative_length_linear.fill_(length)
        elif name == "recurrent_states":
            cache.update_recurrent_state(tensor, index, number)
