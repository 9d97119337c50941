"""Lets the user's own model run, and then undoes all that it did. Only tensors that get written are copied."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from torchkiln.frontend import torch_internals
from torchkiln.frontend.isolation import PrivateDraws, is_random
from torchkiln.frontend.proof.generators import foreign_sources
from torchkiln.frontend.proof.snapshot import Snapshot
from torchkiln.frontend.torch_internals import OpOverload, outside_tracing, storage_id
from torchkiln.frontend.tracing.graph import Location, leaves
from torchkiln.frontend.tracing.locations import users_location
from torchkiln.frontend.tracing.mutation import written_arguments

SUMMING = re.compile("mm$|mv$|dot$|conv|attention|softmax|_norm|^sum$|^mean$|linear|rnn")
_MEMO = type(functools.cache(len))


def has_memory(tensor: Any) -> bool:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return is_plain and tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta)


def _layout(tensor: torch.Tensor) -> Any:
    return storage_id(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


class Sandbox:
    def __init__(self, *roots: Any) -> None:
        self._roots = roots
        self.before = self._latest = Snapshot(*roots)
        self.sources = list(foreign_sources(self.before))
        self._seed = torch.get_rng_state()
        self._tensors: dict[int, tuple[torch.Tensor, torch.Tensor, bool, torch.Tensor | None]] = {}
        self._storages: set[int] = set()
        self._copies: dict[int, tuple[torch.UntypedStorage, torch.UntypedStorage]] = {}
        memos = [place.value for place in self.before.places.values() if type(place.value) is _MEMO]
        self._memos = [(memo, memo.cache_info().misses) for memo in memos]
        self.include(self.before.tensors().values())

    def include(self, tensors: Iterable[Any]) -> None:
        for tensor in filter(has_memory, tensors):
            gradient = tensor.grad if tensor.is_leaf else None
            self._tensors.setdefault(id(tensor), (tensor, tensor.data, tensor.requires_grad, gradient))
            self._storages.add(storage_id(tensor))

    def now(self) -> Snapshot:
        known = (each for each in dict.fromkeys([self._latest, self.before]) if each.still_holds())
        self._latest = next(known, None) or Snapshot(*self._roots)
        return self._latest

    def clear_gradients(self) -> None:
        for tensor, _, _, gradient in self._tensors.values():
            if gradient is not None:
                tensor.grad = None

    def about_to_write(self, tensor: Any) -> None:
        if has_memory(tensor) and storage_id(tensor) in self._storages and storage_id(tensor) not in self._copies:
            with outside_tracing(), torch_internals.without_function_modes():
                self._copies[storage_id(tensor)] = tensor.untyped_storage(), tensor.untyped_storage().clone()

    def is_written(self, tensor: torch.Tensor) -> bool:
        if id(tensor) not in self._tensors:
            return False
        return storage_id(tensor) in self._copies or _layout(tensor) != _layout(self._tensors[id(tensor)][1])

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._latest = self.before
            self.before.restore()
            for storage, copy in self._copies.values():
                if storage.nbytes() != copy.nbytes():
                    storage.resize_(copy.nbytes())
                storage.copy_(copy)
            self._copies.clear()
            for tensor, data, requires_grad, gradient in self._tensors.values():
                if _layout(tensor) != _layout(data):
                    tensor.data = data
                if tensor.is_leaf and (tensor.requires_grad != requires_grad or tensor.grad is not gradient):
                    tensor.requires_grad_(requires_grad).grad = gradient
            for index, (memo, misses) in enumerate(self._memos):
                if memo.cache_info().misses != misses:  # It may hold a fake tensor now.
                    memo.cache_clear()
                    self._memos[index] = memo, 0
            for source in self.sources:
                source.restore()
            torch.set_rng_state(self._seed)
            torch.clear_autocast_cache()


class OpWatch(PrivateDraws):
    """Sees each op of a run on real tensors. With `jitter`, sums come out as another order of addition might."""

    def __init__(self, sandbox: Sandbox, jitter: bool = False) -> None:
        super().__init__()
        self._sandbox = sandbox
        self._jitter = torch.Generator().manual_seed(0) if jitter else None
        self._seed = torch.get_rng_state()
        self._last_draw: Location | None = None
        self._reseeded: Location | None = None

    def reseeded_draw(self) -> Location | None:
        """A draw before or after which the model has set PyTorch's generator."""
        with outside_tracing():
            return self._reseeded or (None if torch.equal(self._seed, torch.get_rng_state()) else self._last_draw)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(func, OpOverload):
            return self.run(func, args, kwargs)
        for tensor in written_arguments(func, args, kwargs):
            self._sandbox.about_to_write(tensor)
        if draws := is_random(func):
            self._last_draw = users_location()
            self._reseeded = self.reseeded_draw()
        result = self.run(func, args, kwargs)
        if draws:
            self._seed = torch.get_rng_state()
        name = torch_internals.base_name(func)
        if name.removeprefix("new_").startswith("empty") and has_memory(result):
            result.untyped_storage().fill_(0)  # so that two runs agree
        elif self._jitter and SUMMING.search(name):
            for tensor in filter(has_memory, leaves(result)):
                if tensor.is_floating_point() and tensor.itemsize > 1:
                    noise = torch.randn(tensor.shape, dtype=tensor.dtype, generator=self._jitter)
                    tensor += noise * tensor * torch.finfo(tensor.dtype).eps
        return result
