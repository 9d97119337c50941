"""What a transformers model takes and what it caches, found by running it once on one token."""

from __future__ import annotations

import inspect
import math
from dataclasses import dataclass
from typing import Any

import torch
from transformers import cache_utils

from torchkiln.errors import ExportError

_DEFAULT_LENGTH = 2048
_KEYS_AND_VALUES = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)

Pair = tuple[torch.Tensor, torch.Tensor]


@dataclass(frozen=True)
class Survey:
    vocabulary: int
    source_vocabulary: int
    cache_keyword: str
    positions_keyword: str | None
    own: dict[int, Pair]  # by layer, a sample of self-attention's keys and values
    cross: dict[int, Pair]
    source: torch.Tensor | None  # an input of the encoder
    encoded: torch.Tensor | None  # its output

    @property
    def reads_features(self) -> bool:
        """Whether the encoder takes floats of a fixed shape, and not tokens."""
        return self.source is not None and self.source.is_floating_point()


def survey(model: Any) -> Survey:
    parameters = inspect.signature(model.forward).parameters
    cache_keyword = next((name for name in ("cache", "past_key_values") if name in parameters), None)
    if cache_keyword is None:
        raise ExportError(f"{type(model).__name__} takes no key-value cache, so it cannot be a generator")
    token = torch.zeros(1, 1, dtype=torch.int64)
    source = _example_source(model) if model.config.is_encoder_decoder else None
    inputs = {"input_ids": token} if source is None else {model.main_input_name: source, "decoder_input_ids": token}
    with torch.no_grad():
        output = model(**inputs, use_cache=True, return_dict=True)
    cache = getattr(output, cache_keyword)
    positions_keyword = "position_ids" if source is None else "decoder_position_ids"
    reads_tokens = source is not None and not source.is_floating_point()
    return Survey(
        vocabulary=output.logits.shape[-1],
        source_vocabulary=model.get_encoder().config.vocab_size if reads_tokens else 0,
        cache_keyword=cache_keyword,
        positions_keyword=positions_keyword if positions_keyword in parameters else None,
        own=_samples(model, cache if source is None else cache.self_attention_cache),
        cross={} if source is None else _samples(model, cache.cross_attention_cache),
        source=source,
        encoded=None if source is None else output.encoder_last_hidden_state,
    )


def _samples(model: Any, cache: Any) -> dict[int, Pair]:
    layers = getattr(cache, "layers", [cache])
    for layer in layers:
        if type(layer) not in _KEYS_AND_VALUES:
            raise ExportError(
                f"{type(model).__name__} keeps its past in a {type(layer).__name__}; a generator holds only the keys "
                "and values of full or sliding attention"
            )
    return {index: (layer.keys, layer.values) for index, layer in enumerate(layers) if layer.keys is not None}


def _example_source(model: Any) -> torch.Tensor:
    encoder, name = model.get_encoder(), model.main_input_name
    config = encoder.config
    if name == "input_ids":
        return torch.zeros(1, 2, dtype=torch.int64)
    if name == "input_features" and hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        stride = math.prod(each.stride[0] for each in encoder.modules() if isinstance(each, torch.nn.Conv1d))
        return torch.zeros(1, config.num_mel_bins, stride * config.max_source_positions, dtype=model.dtype)
    if name == "pixel_values" and hasattr(config, "image_size"):
        sizes = [config.image_size] * 2 if isinstance(config.image_size, int) else config.image_size
        return torch.zeros(1, config.num_channels, *sizes, dtype=model.dtype)
    raise ExportError(
        f"the encoder of {type(model).__name__} takes {name} of a shape that its config does not fix; a generator's "
        "encoder takes tokens, or spectrograms or images of one size"
    )


def checked_length(model: Any, max_length: int | None) -> int:
    """`max_length`, or its default, if the model treats that many positions alike."""
    config = model.config.get_text_config(decoder=True)
    limits = [getattr(config, name, None) for name in ("max_position_embeddings", "max_target_positions")]
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":  # Past this, every cached key would have to be computed again.
        limits.append(rope["original_max_position_embeddings"])
    limit = min((each for each in limits if isinstance(each, int) and each > 0), default=None)
    if max_length is None:
        return min(_DEFAULT_LENGTH, limit or _DEFAULT_LENGTH)
    if limit is not None and max_length > limit:
        raise ExportError(f"max_length is {max_length}, but this {type(model).__name__} has only {limit} positions")
    return max_length
