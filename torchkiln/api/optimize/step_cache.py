"""A transformers cache whose keys and values stay inside a generator's compiled steps."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache

from torchkiln.runtime_bridge.generation.description import Description
from torchkiln.runtime_bridge.module import LoadedModule, load

# The encoder's inputs, their mask, and for each row the number of the input that it attends to.
Sources = tuple[Tensor, Tensor | None, Tensor]


class Steps:
    """Each running `generate` borrows a loaded module. They share the weights, and each has its own cache."""

    def __init__(self, loaded: LoadedModule) -> None:
        self.artifact, self._threads, self._idle = loaded.artifact, loaded.threads, [loaded]
        self.max_length = Description.of(loaded.artifact).max_length
        self.source_shape = loaded["encode"].signature.inputs[0].shape[1:] if "encode" in loaded.methods else None
        self.state: dict[str, Tensor] = {}  # of the model's own

    def lend(self, borrower: object) -> LoadedModule:
        try:
            loaded = self._idle.pop()
        except IndexError:
            loaded = load(self.artifact, threads=self._threads)
        weakref.finalize(borrower, self._idle.append, loaded)
        return loaded


class StepCache(Cache):
    """Remembers its tokens, so that it can move to steps with more room, which `larger` finds for a length."""

    is_croppable = True

    def __init__(
        self, steps: Steps, larger: Callable[[int], Any], keeps_all_logits: bool, sources: Sources | None = None
    ) -> None:
        super().__init__(layers=[])
        self._larger, self._keeps_all_logits, self._sources = larger, keeps_all_logits, sources
        self._history: Tensor | None = None  # [2, rows, length]: tokens and positions
        self._move_to(steps)

    def _move_to(self, steps: Steps) -> None:
        self._module, self._capacity = steps.lend(self), steps.max_length
        if self._sources is None:
            return
        inputs, masks, _ = self._sources
        for number, source in enumerate(inputs.split(1)):
            if source.is_floating_point():
                source, mask = source.float(), torch.ones(1, 1)
            else:
                source, mask = source.long(), torch.ones_like(source) if masks is None else masks[number, None]
            self._module["encode"](source, mask.bool(), torch.tensor([number]))

    def append(self, tokens: Tensor, mask: Tensor | None, positions: Tensor | None, keep: Any) -> Tensor:
        """Gives the logits of the last `keep` tokens, or of those that `keep` lists."""
        start, (rows, count) = self.get_seq_length(), tokens.shape
        positions = torch.arange(start, start + count) if positions is None else positions
        new = torch.stack([tokens.long(), positions.long().expand(rows, count)])
        history = new if self._history is None else torch.cat([self._history, new], 2)
        if not isinstance(keep, Tensor):
            kept = (0 if self._keeps_all_logits else 1) if keep is None else keep
            keep = torch.arange(count)[-kept:]
        if start + count > self._capacity:
            self._move_to(self._larger(start + count))
            new, keep, start = history, keep + start, 0
        length = history.shape[2]
        mask = torch.ones(rows, length, dtype=torch.bool) if mask is None else mask[:, :length].bool()
        mask = F.pad(mask, (0, self._capacity - length))
        sources = () if self._sources is None else (self._sources[2],)
        logits = self._module["step"](new[0], torch.arange(rows), torch.tensor(start), new[1], mask, keep, *sources)
        self._history = history
        return logits

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return 0 if self._history is None else self._history.shape[2]

    def reorder_cache(self, beam_idx: Tensor) -> None:
        """Beams of one prompt hold the same keys up to their first different token."""
        assert self._history is not None
        before, self._history = self._history, self._history[:, beam_idx]
        if len(differing := (before[0] != self._history[0]).any(0).nonzero()):
            self._module["reorder"](beam_idx.long(), torch.arange(int(differing[0]), before.shape[2]))

    def crop(self, tokens_to_remove: int) -> None:
        """transformers gives a count that is not positive."""
        assert self._history is not None and tokens_to_remove <= 0
        self._history = self._history[:, :, : self.get_seq_length() + tokens_to_remove]
