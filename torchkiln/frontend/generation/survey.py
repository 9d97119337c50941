"""What a transformers model takes and what it caches, found by running it once on a few tokens."""

from __future__ import annotations

import inspect
import math
from dataclasses import dataclass
from typing import Any

import torch
from transformers import cache_utils

from torchkiln.errors import ExportError, TorchkilnError

_DEFAULT_LENGTH = 2048
_SAMPLE_LENGTH = 8  # tokens, which show how large keys and values are
_KNOWN_LAYERS = (
    cache_utils.DynamicLayer,
    cache_utils.DynamicSlidingWindowLayer,
    cache_utils.LinearAttentionLayer,
    cache_utils.LinearAttentionAndFullAttentionLayer,
    cache_utils.LinearAttentionAndSlidingWindowAttentionLayer,
    cache_utils.DummyLayer,
)

Pair = tuple[torch.Tensor, torch.Tensor]


@dataclass(frozen=True)
class States:
    """Samples of the states of a layer, by transformers' number for each."""

    convolution: dict[int, torch.Tensor]
    recurrent: dict[int, torch.Tensor]


@dataclass(frozen=True)
class Survey:
    vocabulary: int
    source_vocabulary: int
    cache_keyword: str
    positions_keyword: str | None
    layer_count: int
    own: dict[int, Pair]  # by layer, a sample of self-attention's keys and values
    windows: dict[int, int]  # of the layers that slide
    states: dict[int, States]
    cross: dict[int, Pair]
    source: torch.Tensor | None  # an input of the encoder
    encoded: torch.Tensor | None  # its output

    @property
    def reads_features(self) -> bool:
        """Whether the encoder takes floats of a fixed shape, and not tokens."""
        return self.source is not None and self.source.is_floating_point()

    @property
    def can_shift(self) -> bool:
        """Whether a text may start in any column of the cache."""
        return self.positions_keyword is not None or not self.own


def survey(model: Any, max_length: int) -> Survey:
    try:
        return _survey(model, min(_SAMPLE_LENGTH, max_length))
    except (TorchkilnError, MemoryError):
        raise
    except Exception as error:  # whatever the model's own code raises
        raise ExportError(
            f"{type(model).__name__} cannot be a generator: it does not take tokens and give a cache as "
            f"transformers' models do ({type(error).__name__}: {error})"
        ) from error


def _survey(model: Any, length: int) -> Survey:
    inner = model.get_base_model() if hasattr(model, "peft_config") and hasattr(model, "get_base_model") else model
    parameters = inspect.signature(inner.forward).parameters
    cache_keyword = next((name for name in ("cache", "past_key_values") if name in parameters), None)
    if cache_keyword is None:
        raise ExportError(f"{type(model).__name__} takes no cache, so it cannot be a generator")
    tokens = sample_tokens(model.get_decoder() if model.config.is_encoder_decoder else model, length)
    source = _example_source(model, length) if model.config.is_encoder_decoder else None
    inputs = {"input_ids": tokens} if source is None else {model.main_input_name: source, "decoder_input_ids": tokens}
    if source is None and "position_ids" in parameters:
        inputs["position_ids"] = torch.arange(length)[None]
    with torch.no_grad():
        output = model(**inputs, use_cache=True, return_dict=True)
    cache: Any = getattr(output, cache_keyword, None)
    layers = _known_layers(model, cache if source is None else cache.self_attention_cache)
    own, states = _keys_and_values(layers), _states(layers)
    if not (own or states):
        raise ExportError(f"{type(model).__name__} keeps nothing in its cache, so it cannot be a generator")
    positions_keyword = "position_ids" if source is None else "decoder_position_ids"
    reads_tokens = source is not None and not source.is_floating_point()
    # Attention in chunks has the same kind of layer, but its mask depends on where a text starts.
    slides = getattr(model.config.get_text_config(decoder=True), "attention_chunk_size", None) is None
    return Survey(
        vocabulary=output.logits.shape[-1],
        source_vocabulary=_table_size(model.get_encoder()) if reads_tokens else 0,
        cache_keyword=cache_keyword,
        positions_keyword=positions_keyword if positions_keyword in parameters else None,
        layer_count=len(layers),
        own=own,
        windows={index: layers[index].sliding_window for index in own if slides and layers[index].is_sliding},
        states=states,
        cross={} if source is None else _keys_and_values(_known_layers(model, cache.cross_attention_cache)),
        source=source,
        encoded=None if source is None else output.encoder_last_hidden_state,
    )


def _known_layers(model: Any, cache: Any) -> list[Any]:
    if cache is None:
        raise ExportError(f"{type(model).__name__} keeps its past outside a cache, so it cannot be a generator")
    layers = getattr(cache, "layers", [cache])
    for layer in layers:
        if type(layer) not in _KNOWN_LAYERS:
            raise ExportError(
                f"{type(model).__name__} keeps its past in a {type(layer).__name__}; a generator holds the keys and "
                "values of full or sliding attention, and the states of convolutions and recurrences"
            )
    return list(layers)


def _keys_and_values(layers: list[Any]) -> dict[int, Pair]:
    return {at: (each.keys, each.values) for at, each in enumerate(layers) if getattr(each, "keys", None) is not None}


def _states(layers: list[Any]) -> dict[int, States]:
    def present(layer: Any, kind: str) -> dict[int, torch.Tensor]:
        return {number: state for number, state in getattr(layer, kind, {}).items() if state is not None}

    found = (States(present(layer, "conv_states"), present(layer, "recurrent_states")) for layer in layers)
    return {index: states for index, states in enumerate(found) if states.convolution or states.recurrent}


def _table(part: Any) -> Any:
    """The embedding of the tokens of a model, or of its encoder or decoder."""
    return part.get_input_embeddings() if hasattr(part, "get_input_embeddings") else part.embed_tokens


def _table_size(part: Any) -> int:
    return getattr(_table(part), "num_embeddings", None) or part.config.get_text_config().vocab_size


@torch.no_grad()
def sample_tokens(part: Any, count: int) -> torch.Tensor:
    """[1, count]: always the same random tokens. None is padding, or a token whose embedding is not finite."""
    table = _table(part)
    tokens = torch.randint(_table_size(part), (1, 2 * count + 16), generator=torch.Generator().manual_seed(0))
    is_usable = table(tokens).isfinite().flatten(2).all(2)
    if (padding := getattr(table, "padding_idx", None)) is not None:
        is_usable &= tokens != padding
    return torch.cat([tokens[is_usable], tokens[0]])[None, :count]


def _example_source(model: Any, length: int) -> torch.Tensor:
    encoder, name = model.get_encoder(), model.main_input_name
    if name == "input_ids":
        return sample_tokens(encoder, length)
    config, random = encoder.config, torch.Generator().manual_seed(0)
    if name == "input_features" and hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        stride = math.prod(each.stride[0] for each in encoder.modules() if isinstance(each, torch.nn.Conv1d))
        return torch.randn(1, config.num_mel_bins, stride * config.max_source_positions, generator=random).to(
            model.dtype
        )
    if name == "pixel_values" and hasattr(config, "image_size"):
        sizes = [config.image_size] * 2 if isinstance(config.image_size, int) else config.image_size
        return torch.randn(1, config.num_channels, *sizes, generator=random).to(model.dtype)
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
