"""The methods of a generator. One trace, dynamic in batch and length, serves prompts and single tokens alike.

A call writes the same columns of the rows that it is given, so shorter prompts are padded on the left, as in
transformers' own loop. The methods keep no lengths: the caller says where to write and what to attend to.
"""

from __future__ import annotations

import contextlib
import enum
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput

from torchkiln.frontend.generation import cache as caches
from torchkiln.frontend.generation import scans
from torchkiln.frontend.generation.survey import Survey

_LEAST_RING_STEP, _MOST_RING_STEP = 16, 256  # tokens in one call, for which a ring has room beside its window


class Arrangement(enum.Enum):
    """How attention is given its keys. A model gets the first of these with which it gives its own logits."""

    RINGS = "a sliding layer keeps only its window"
    WHOLE = "every layer keeps all columns, and the mask hides what is not yet written"
    NEWEST_LAST = "the same, but shifted so that the newest key is last, for a model that counts from the end"


@dataclass(frozen=True)
class CacheShape:
    max_length: int
    max_batch: int
    may_narrow: bool  # whether keys and values may be kept in f16
    arrangement: Arrangement = Arrangement.WHOLE


def ring_sizes(found: Survey, max_length: int) -> tuple[int, int] | None:
    """The slots of a sliding layer's ring and the most tokens of a call, if that is less than the whole cache."""
    window = max(found.windows.values(), default=max_length)
    step = min(max(window, _LEAST_RING_STEP), _MOST_RING_STEP)
    return (window - 1 + step, step) if window - 1 + step < max_length else None


class Steps(torch.nn.Module):
    def __init__(self, model: Any, found: Survey, shape: CacheShape) -> None:
        super().__init__()
        self.model, self.found, self.arrangement = model, found, shape.arrangement
        self.max_length, self.max_batch = shape.max_length, shape.max_batch
        ring = ring_sizes(found, self.max_length) if shape.arrangement is Arrangement.RINGS else None
        self.ring_slots = ring[0] if ring else None
        self.longest_step = ring[1] if ring else self.max_length
        self.cache, self.states = torch.nn.ModuleDict(), torch.nn.ModuleDict()
        for index, sample in found.own.items():
            slots = self.ring_slots if self.ring_slots and index in found.windows else self.max_length
            self.cache[str(index)] = caches.KeyStore(sample, self.max_batch, slots, shape.may_narrow)
        for index, states in found.states.items():
            self.states[str(index)] = caches.LayerStates(states, self.max_batch, scans.turns_its_state(model))
        if found.encoded is not None:
            self.source_length = found.encoded.shape[1] if found.reads_features else self.max_length
            self.cross_cache = torch.nn.ModuleDict()
            for index, sample in found.cross.items():
                store = caches.KeyStore(sample, self.max_batch, self.source_length, shape.may_narrow)
                self.cross_cache[str(index)] = store
            self.register_buffer("source_mask", torch.zeros(self.max_batch, self.source_length, dtype=torch.bool))
        self.eval()

    @property
    def has_narrow_keys(self) -> bool:
        stores = (each for each in self.modules() if isinstance(each, caches.KeyStore))
        return any(buffer.dtype != store.dtype for store in stores for buffer in store.buffers())

    def step(
        self,
        tokens: Tensor,
        rows: Tensor,
        start: Tensor,
        positions: Tensor,
        mask: Tensor,
        keep: Tensor,
        sources: Tensor | None = None,
    ) -> Tensor:
        """Writes `tokens` from column `start` of `rows`, and gives the logits of those that `keep` lists."""
        found = self.found
        cache, mask = self._cache_and_mask(rows, start, tokens.shape[1], mask)
        if sources is None:
            inputs = {"input_ids": tokens, "attention_mask": mask.long(), found.cache_keyword: cache}
        else:
            inputs = {"decoder_input_ids": tokens, "decoder_attention_mask": mask.long()}
            inputs |= self._encoded_inputs(cache, sources)
        if found.positions_keyword:
            inputs[found.positions_keyword] = positions
        head, kept = self.model.get_output_embeddings(), []

        def narrow(_: torch.nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            kept.append(True)
            return args[0].index_select(1, keep), *args[1:]

        narrowing = contextlib.nullcontext() if head is None else head.register_forward_pre_hook(narrow)
        with narrowing, scans.in_place_of_those_in(self.model):
            logits = self.model(**inputs, use_cache=True, return_dict=True).logits
        return (logits if kept else logits.index_select(1, keep)).float()

    def _cache_and_mask(self, rows: Tensor, start: Tensor, length: int, mask: Tensor) -> tuple[Any, Tensor]:
        """The model has one mask for all layers. Those that count from the newest token read a part of their own."""
        capacity, columns = self.max_length, start + torch.arange(length)
        has_past = (mask & (torch.arange(capacity) < start)).any(1)
        whole = ring = caches.KeyView(columns, None, 0, start)
        if not self.cache:  # Without attention, only the new tokens are masked.
            mask = mask.index_select(1, columns)
        elif self.ring_slots or self.states or self.arrangement is Arrangement.NEWEST_LAST:
            width = self.ring_slots or capacity
            recent = start + length - width + torch.arange(width)
            recent_mask = mask.index_select(1, recent.clamp(min=0)) & (recent >= 0)
            if self.arrangement is Arrangement.NEWEST_LAST:
                whole, mask = caches.KeyView(columns, recent.clamp(min=0), 0, width - length), recent_mask
            else:
                mask = torch.cat([mask, recent_mask], 1)
                ring = caches.KeyView(columns % width, recent % width, capacity, capacity + width - length, True)

        def layer(name: str) -> Any:
            state = caches.StateLayer(self.states[name], rows, has_past) if name in self.states else None
            if name not in self.cache:
                return state or transformers.cache_utils.DummyLayer()
            store = self.cache[name]
            attention = caches.AttentionLayer(store, rows, start, whole if store.slots == capacity else ring)
            return caches.HybridLayer(attention, state) if state else attention

        return caches.StepCache([layer(str(index)) for index in range(self.found.layer_count)], start), mask

    def _encoded_inputs(self, cache: Any, sources: Tensor) -> dict[str, Any]:
        """With cross-attention's keys in the cache, the model reads only the shape of the encoder's output."""
        found = self.found
        assert found.encoded is not None
        cross = caches.filled_cache({int(index): store.read(sources) for index, store in self.cross_cache.items()})
        shape = sources.shape[0], self.source_length, found.encoded.shape[2]
        return {
            found.cache_keyword: transformers.EncoderDecoderCache(cache, cross),
            "encoder_outputs": BaseModelOutput(torch.zeros(shape, dtype=found.encoded.dtype)),
            **({} if found.reads_features else {"attention_mask": self.source_mask.index_select(0, sources).long()}),
        }

    def encode(self, source: Tensor, mask: Tensor, row: Tensor) -> None:
        """Stores the cross-attention keys and values of one input. The rest of the decoder's work is dead code."""
        found = self.found
        cache = transformers.EncoderDecoderCache(transformers.DynamicCache(), transformers.DynamicCache())
        inputs = {found.cache_keyword: cache, "decoder_input_ids": torch.zeros(1, 1, dtype=torch.int64)}
        if found.reads_features:
            inputs[self.model.main_input_name] = source.to(self.model.dtype)
        else:
            inputs |= {"input_ids": source, "attention_mask": mask.long()}
            blank = torch.zeros(1, self.source_length, dtype=torch.bool)
            self.source_mask.index_copy_(0, row, blank.index_copy(1, torch.arange(mask.shape[1]), mask))
        self.model(**inputs, use_cache=True)
        for index, store in self.cross_cache.items():
            layer = cache.cross_attention_cache.layers[int(index)]
            store.write((layer.keys, layer.values), row, torch.arange(layer.keys.shape[2]))

    def reorder(self, sources: Tensor, columns: Tensor) -> None:
        """Row i takes these columns of row `sources[i]`, as beam search needs."""
        for store in self.cache.values():
            store.reorder(sources, columns if store.slots == self.max_length else torch.arange(store.slots))
        for *_, states in self._state_stores():
            states.reorder(sources)

    def _state_stores(self) -> list[tuple[int, str, caches.StateStore]]:
        return [
            (int(index), name, store)
            for index, states in self.states.items()
            for name, store in (("conv_states", states.convolution), ("recurrent_states", states.recurrent))
        ]

    @property
    def places(self) -> list[tuple[int, str, int | None]]:
        """Where a transformers cache has each tensor of `contents`: the layer, its attribute, and a state's number."""
        keys = [(int(index), name, None) for index in self.cache for name in ("keys", "values")]
        return [
            *keys,
            *((index, name, number) for index, name, store in self._state_stores() for number in store.numbers),
        ]

    def contents(self, rows: Tensor, columns: Tensor) -> list[Tensor]:
        """What these rows hold: the keys and values of these columns, and then the states."""
        keys = [tensor for store in self.cache.values() for tensor in store.contents(rows, columns)]
        return keys + [state for *_, store in self._state_stores() for state in store.read(rows, rows >= 0).values()]

    def cross_contents(self, sources: Tensor) -> list[Tensor]:
        return [tensor.clone() for store in self.cross_cache.values() for tensor in store.read(sources)]

    def restore(self, contents: list[Tensor]) -> None:
        """Gives the first rows these `contents`, from the first column on."""
        rows, given = torch.arange(contents[0].shape[0]), iter(contents)
        for store in self.cache.values():
            store.restore((next(given), next(given)), rows, is_ring=store.slots < self.max_length)
        for *_, store in self._state_stores():
            for number in store.numbers:
                store.write(number, next(given), rows)
