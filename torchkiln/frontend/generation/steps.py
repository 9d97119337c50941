"""The methods of a generator. One trace, dynamic in batch and length, serves prompts and single tokens alike.

A call writes the same columns of the rows that it is given, so shorter prompts are padded on the left, as in
transformers' own loop. The methods keep no lengths: the caller says where to write and what to attend to.
"""

from __future__ import annotations

import contextlib
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput

from torchkiln.frontend.generation.cache import Store, StoredLayer, cache_of, filled_layer
from torchkiln.frontend.generation.survey import Pair, Survey


class Steps(torch.nn.Module):
    def __init__(self, model: Any, found: Survey, max_length: int, max_batch: int, narrow_cache: bool) -> None:
        super().__init__()
        self.model, self.found, self.max_length, self.max_batch = model, found, max_length, max_batch

        def stores(samples: dict[int, Pair], columns: int) -> torch.nn.ModuleDict:
            return torch.nn.ModuleDict(
                {str(index): Store(sample, max_batch, columns, narrow_cache) for index, sample in samples.items()}
            )

        self.cache = stores(found.own, max_length)
        if found.encoded is not None:
            self.source_length = found.encoded.shape[1] if found.reads_features else max_length
            self.cross_cache = stores(found.cross, self.source_length)
            self.register_buffer("source_mask", torch.zeros(max_batch, self.source_length, dtype=torch.bool))
        self.eval()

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
        found, columns = self.found, start + torch.arange(tokens.shape[1])
        cache = cache_of({int(index): StoredLayer(store, rows, start, columns) for index, store in self.cache.items()})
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

        with contextlib.nullcontext() if head is None else head.register_forward_pre_hook(narrow):
            logits = self.model(**inputs, use_cache=True, return_dict=True).logits
        return (logits if kept else logits.index_select(1, keep)).float()

    def _encoded_inputs(self, cache: Any, sources: Tensor) -> dict[str, Any]:
        """With cross-attention's keys in the cache, the model reads only the shape of the encoder's output."""
        found = self.found
        assert found.encoded is not None
        cross = cache_of({int(index): filled_layer(store.read(sources)) for index, store in self.cross_cache.items()})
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
        rows = torch.arange(sources.shape[0])
        for buffer in self.cache.buffers():
            buffer[rows[:, None], :, columns] = buffer[sources[:, None], :, columns]
