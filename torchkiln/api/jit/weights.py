"""Lends a model's own memory to programs, and sees every write to it, also through `.data` or NumPy."""

from __future__ import annotations

import ctypes
import itertools
import math
import weakref
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch

from torchkiln.common.arrays import dtype_name, numpy_dtype, to_numpy
from torchkiln.common.panels import Panels
from torchkiln.frontend import dynamo_internals
from torchkiln.frontend.dynamo_internals import is_marked
from torchkiln.runtime_bridge.tensors import ALIGNMENT, aligned_empty

address = torch.Tensor.const_data_ptr  # `data_ptr` counts as a write.

_MAPPINGS = Path("/proc/self/maps")

# A write takes a storage's mark off. Whoever puts it back draws a new number, which tells the others who watch it.
_numbers = itertools.count(1)
_latest_number = 0
_mark_numbers: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()
_left_memory: weakref.WeakKeyDictionary[torch.UntypedStorage, torch.UntypedStorage] = weakref.WeakKeyDictionary()
_packed: weakref.WeakValueDictionary[str, np.ndarray] = weakref.WeakValueDictionary()


def move_out_of_files(tensors: Iterable[torch.Tensor], may_be_in_use: bool = True) -> None:
    """Gives memory of PyTorch's own to weights that lie in a private mapping, as `from_pretrained` leaves them.

    There they are neither aligned nor can they be watched.
    """
    foreign = [each for each in tensors if _is_plain(each) and not each.untyped_storage().resizable()]
    if not foreign or not _MAPPINGS.exists():
        return
    rows = [line.split() for line in _MAPPINGS.read_bytes().splitlines()]
    files = [[int(end, 16) for end in row[0].split(b"-")] for row in rows if row[1].endswith(b"p") and row[4] != b"0"]
    for tensor in foreign:
        if any(start <= address(tensor) < end for start, end in files):
            storage = tensor.untyped_storage()
            dynamo_internals.swap_memory(storage, other := storage.clone())
            if may_be_in_use or dynamo_internals.has_other_holders(storage):
                _left_memory[storage] = other


def _is_plain(tensor: torch.Tensor) -> bool:
    is_dense = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    return is_dense and not tensor.is_nested and not tensor.is_quantized and tensor.numel() > 0


def start_watching(tensor: torch.Tensor) -> bool:
    """False if a write could go unseen, because NumPy or another process holds the same memory."""
    global _latest_number
    if not _is_plain(tensor):
        return False
    storage = tensor.untyped_storage()
    if is_marked(tensor) and storage in _mark_numbers:
        return True
    if not storage.resizable() and dynamo_internals.has_other_holders(storage):
        return False
    _latest_number = _mark_numbers[storage] = next(_numbers)
    try:
        dynamo_internals.mark(tensor)
    except RuntimeError:
        return False
    return True


class WeightsSeen:
    """What some watched tensors were at one time. It keeps none of them alive."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._checked_at = _latest_number
        self._addresses = list(map(address, tensors))
        self._numbers = [_mark_numbers.get(tensor.untyped_storage()) for tensor in tensors]

    def changed(self, tensors: Sequence[torch.Tensor]) -> list[int]:
        """The positions of those that have been written to, or are other tensors now."""
        now = _latest_number
        if all(map(is_marked, tensors)) and now == self._checked_at and list(map(address, tensors)) == self._addresses:
            return []
        found = [
            position
            for position, (tensor, at, number) in enumerate(zip(tensors, self._addresses, self._numbers, strict=True))
            if not is_marked(tensor) or address(tensor) != at or _mark_numbers.get(tensor.untyped_storage()) != number
        ]
        self._checked_at = -1 if found else now
        return found


def borrowed(tensor: torch.Tensor) -> np.ndarray:
    """The tensor's elements in row-major order, in its own memory where it can be. `numpy()` would count as a write."""
    if not _is_plain(tensor) or not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
        return to_numpy(tensor.detach().clone(memory_format=torch.contiguous_format))
    memory = (ctypes.c_char * tensor.nbytes).from_address(address(tensor))
    return np.frombuffer(memory, numpy_dtype(dtype_name(tensor))).reshape(tuple(tensor.shape))


def in_panels(weights: Mapping[str, torch.Tensor], recipes: Iterable[Panels]) -> dict[str, np.ndarray]:
    """By their keys. The weights are being watched. All programs that need the same panels get one copy of them."""
    names = {recipe: _name_of(weights[recipe.weight], recipe) for recipe in recipes}
    found = {name: known for name in names.values() if (known := _packed.get(name)) is not None}
    missing = {name: recipe for recipe, name in names.items() if name not in found}
    sizes = [math.prod(each.packed_shape) * weights[each.weight].itemsize for each in missing.values()]
    # One block gets huge pages, which are several times quicker to fill.
    starts = [0, *itertools.accumulate(size + -size % ALIGNMENT for size in sizes)]
    block = aligned_empty((starts[-1],), np.dtype(np.uint8))
    for (name, recipe), start, size in zip(missing.items(), starts, sizes):
        elements = borrowed(weights[recipe.weight]).reshape(-1)
        found[name] = _packed[name] = block[start : start + size].view(elements.dtype).reshape(recipe.packed_shape)
        _pack(elements, recipe, found[name])
    return {recipe.key: found[name] for recipe, name in names.items()}


def _name_of(weight: torch.Tensor, recipe: Panels) -> str:
    view = address(weight), weight.shape, weight.stride(), weight.dtype, weight.is_neg()
    return repr((_mark_numbers[weight.untyped_storage()], view, recipe[1:]))


def _pack(elements: np.ndarray, recipe: Panels, result: np.ndarray) -> None:
    source, panels = (torch.from_numpy(each.view(f"i{each.itemsize}")) for each in (elements, result))
    columns, whole = source.as_strided(recipe.shape, recipe.steps, recipe.start), recipe.shape[0] // recipe.width
    panels[:whole] = columns[: whole * recipe.width].unflatten(0, (whole, recipe.width)).movedim(1, -1)
    panels[whole:] = columns[-recipe.width :].movedim(0, -1)
