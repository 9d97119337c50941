"""A transformers cache whose contents stay inside a generator's compiled steps."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache

from torchkiln.api.optimize import cache_contents
from torchkiln.errors import ExecutionError
from torchkiln.runtime_bridge.generation.description import Description
from torchkiln.runtime_bridge.module import LoadedModule, load

# The encoder's inputs, their mask, and for each row the number of the input that it attends to.
Sources = tuple[Tensor, Tensor | None, Tensor]


class Steps:
    """Each running `generate` borrows a loaded module. They share the weights, and each has its own cache."""

    def __init__(self, loaded: LoadedModule) -> None:
        self.artifact, self._threads, self._idle = loaded.artifact, loaded.threads, [loaded]
        self.description = Description.of(loaded.artifact)
        self.source_shape = loaded["encode"].signature.inputs[0].shape[1:] if "encode" in loaded.methods else None

    def lend(self, borrower: object) -> tuple[LoadedModule, weakref.finalize]:
        """A module, and what gives it back when `borrower` is gone."""
        try:
            loaded = self._idle.pop()
        except IndexError:
            loaded = load(self.artifact, threads=self._threads, verify=False)
        return loaded, weakref.finalize(borrower, self._idle.append, loaded)


class _Step(NamedTuple):
    start: int
    tokens: Tensor
    mask: Tensor
    positions: Tensor
    contents_before: list[Tensor]  # with the states, and of keys and values only the first column


class StepCache(Cache):
    """`larger` finds steps with room for a length. If the loop `checks_drafts`, it reads all logits and may crop."""

    is_croppable = True

    def __init__(
        self, steps: Steps, larger: Callable[[int], Any], rows: int, checks_drafts: bool, sources: Sources | None = None
    ) -> None:
        super().__init__(layers=[])
        self._larger, self._checks_drafts, self._sources = larger, checks_drafts, sources
        self._rows, self._length = torch.arange(rows), 0
        self._tokens = torch.zeros(rows, 0, dtype=torch.long)  # since the steps took over
        self._last_step: _Step | None = None
        self._move_to(steps)

    def _move_to(self, steps: Steps) -> None:
        contents = self._contents(self._length) if self._length else None
        (self._module, self._loan), self._description = steps.lend(self), steps.description
        if contents is not None:
            self._restore(contents)
        if self._sources is None:
            return
        inputs, masks, _ = self._sources
        for number, source in enumerate(inputs.split(1)):
            if source.is_floating_point():
                source, mask = source.float(), torch.ones(1, 1)
            else:
                source, mask = source.long(), torch.ones_like(source) if masks is None else masks[number, None]
            self._module["encode"](source, mask.bool(), torch.tensor([number]))

    def _contents(self, length: int) -> list[Tensor]:
        return list(self._module["contents"](self._rows, torch.arange(length)))

    def _restore(self, contents: list[Tensor]) -> None:
        self._module["restore"](contents)

    def take_over(self, cache: Any) -> bool:
        """Goes on from what an ordinary cache holds. False if that is not what the steps would have kept."""
        specs = self._module["restore"].signature.inputs
        if (contents := cache_contents.read(cache, self._description.contents, specs)) is None:
            return False
        self._restore(contents)
        self._length = int(cache.get_seq_length())
        return True

    def fill(self, cache: Any) -> Any:
        """Puts the contents into the empty, ordinary `cache`."""
        own = cache if self._sources is None else cache.self_attention_cache
        cache_contents.write(own, self._description.contents, self._contents(self._length), self._length)
        if self._sources is not None:
            inputs, _, numbers = self._sources
            found = self._module["cross_contents"](numbers)
            for index, keys, values in zip(self._description.cross_layers, found[::2], found[1::2], strict=True):
                used = slice(None if inputs.is_floating_point() else inputs.shape[1])
                cache.cross_attention_cache.update(keys[:, :, used], values[:, :, used], index)
                cache.is_updated[index] = True
        return cache

    def append(self, tokens: Tensor, mask: Tensor | None, positions: Tensor | None, keep: Any) -> Tensor:
        """Gives the logits of the last `keep` tokens, or of those that `keep` lists."""
        start, (rows, count), tokens = self._length, tokens.shape, tokens.long()
        positions = (torch.arange(start, start + count) if positions is None else positions).long().expand(rows, count)
        kept = (0 if self._checks_drafts else 1) if keep is None else keep
        keep = torch.arange(count)[kept if isinstance(kept, Tensor) else slice(-kept, None)]
        if start + count > self._description.max_length:
            self._move_to(self._larger(start + count))
        mask = torch.ones(rows, start + count, dtype=torch.bool) if mask is None else mask[:, : start + count].bool()
        mask = F.pad(mask, (0, self._description.max_length - start - count))
        if self._checks_drafts and self._description.is_recurrent:
            self._last_step = _Step(start, tokens, mask, positions, self._contents(1))
        logits = self._run(start, tokens, mask, positions, keep)
        self._length, self._tokens = start + count, torch.cat([self._tokens, tokens], 1)
        if not logits.max() < torch.inf:
            self._loan.detach()  # A NaN in this cache would spoil later calls.
            if self._description.has_f16_cache:
                raise ExecutionError(
                    f"the model's logits are not finite after {self._length} tokens. A key or value may be too large "
                    "for the f16 cache of a quantized model: optimize it without quantizing"
                )
        return logits

    def _run(self, start: int, tokens: Tensor, mask: Tensor, positions: Tensor, keep: Tensor) -> Tensor:
        sources, count = () if self._sources is None else (self._sources[2],), tokens.shape[1]

        def step(part: slice, kept: Tensor) -> Tensor:
            first = torch.tensor(start + part.start)
            return self._module["step"](tokens[:, part], self._rows, first, positions[:, part], mask, kept, *sources)

        if count <= (size := self._description.longest_step or count):
            return step(slice(0, count), keep)
        ordered, places = keep.unique(return_inverse=True)
        parts = []
        for at in range(0, count, size):
            kept = ordered[(ordered >= at) & (ordered < at + size)] - at
            parts.append(step(slice(at, at + size), kept if len(kept) else ordered.new_zeros(1))[:, : len(kept)])
        return torch.cat(parts, 1)[:, places]

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._length

    def reorder_cache(self, beam_idx: Tensor) -> None:
        """Beams of one prompt hold the same keys up to their first different token."""
        before, self._tokens = self._tokens, self._tokens[beam_idx]
        if len(differing := (before != self._tokens).any(0).nonzero()):
            first = self._length - before.shape[1] + int(differing[0])
            self._module["reorder"](beam_idx.long(), torch.arange(first, self._length))

    def crop(self, tokens_to_remove: int) -> None:
        """transformers gives a count that is not positive. A state goes back a whole step, and repeats a part of it."""
        assert tokens_to_remove <= 0
        self._length += tokens_to_remove
        self._tokens = self._tokens[:, : self._tokens.shape[1] + tokens_to_remove]
        if tokens_to_remove and (last := self._last_step):
            self._restore(last.contents_before)
            if count := self._length - last.start:
                self._run(last.start, last.tokens[:, :count], last.mask, last.positions[:, :count], torch.arange(1))
