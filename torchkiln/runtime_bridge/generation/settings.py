"""The keywords of `generate`: transformers' names and defaults, checked before anything runs."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchkiln.errors import ArgumentError
from torchkiln.runtime_bridge.generation.description import Description

# Settings that we do not follow, with the value at which they do nothing. For any other name, that is None or False.
_NEUTRAL = {
    **dict.fromkeys(("num_beam_groups", "num_return_sequences", "typical_p", "guidance_scale"), 1),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "penalty_alpha", "diversity_penalty"), 0),
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
}
# These change no token: they concern assistants, padded results, or how transformers runs the model.
_IRRELEVANT = {
    *("pad_token_id", "use_cache", "cache_implementation"),
    *("cache_config", "max_cache_len", "compile_config", "disable_compile"),
    *("num_assistant_tokens_schedule", "assistant_confidence_threshold", "assistant_lookbehind", "target_lookbehind"),
}
# These shape transformers' result, and a model's config cannot change ours.
_OUTPUTS = ("output_attentions", "output_hidden_states", "output_scores", "output_logits", "return_dict_in_generate")


@dataclass(frozen=True)
class Settings:
    max_new_tokens: int | None = None
    max_length: int | None = None
    min_new_tokens: int | None = None
    min_length: int = 0
    num_beams: int = 1
    length_penalty: float = 1.0
    early_stopping: bool | str = False
    renormalize_logits: bool = False
    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 50
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    eos_token_id: tuple[int, ...] = ()
    bos_token_id: int | None = None
    decoder_start_token_id: int | None = None
    forced_bos_token_id: int | None = None
    forced_eos_token_id: tuple[int, ...] = ()
    suppress_tokens: tuple[int, ...] = ()
    begin_suppress_tokens: tuple[int, ...] = ()
    bad_words_ids: tuple[tuple[int, ...], ...] = ()
    prefill_chunk_size: int = 256  # enough rows to keep a product busy, and few enough to stay in the caches
    language: str | tuple[str, ...] | None = None
    task: str | None = None
    stop_strings: tuple[str, ...] = ()
    json_schema: Any = None
    prompt_lookup_num_tokens: int = 0
    max_matching_ngram_size: int = 2
    assistant_model: Any = None
    num_assistant_tokens: int = 20


def _whole(least: int) -> Callable[[Any], int]:
    def convert(value: Any) -> int:
        if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
            raise ValueError(f"a whole number of at least {least}")
        return int(value)

    return convert


def _real(most: float = math.inf) -> Callable[[Any], float]:
    def convert(value: Any) -> float:
        if not isinstance(value, numbers.Real) or not (0 <= float(value) <= most and math.isfinite(value)):
            raise ValueError(f"a number from 0 to {most}" if most < math.inf else "a finite number, not negative")
        return float(value)

    return convert


def _signed(value: Any) -> float:
    if not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise ValueError("a finite number")
    return float(value)


def _flag(value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ValueError("True or False")
    return bool(value)


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError("a string")
    return value


def _several(convert: Callable[[Any], Any]) -> Callable[[Any], tuple[Any, ...]]:
    def convert_all(value: Any) -> tuple[Any, ...]:
        value = value.tolist() if hasattr(value, "tolist") else value
        try:
            return tuple(map(convert, value if isinstance(value, list | tuple | set | frozenset) else [value]))
        except ValueError as error:
            raise ValueError(f"{error}, or a list of such") from None

    return convert_all


_TOKEN_LISTS = ("eos_token_id", "forced_eos_token_id", "suppress_tokens", "begin_suppress_tokens")
_CONVERTERS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("max_new_tokens", "min_new_tokens", "min_length", "top_k", "no_repeat_ngram_size"), _whole(0)),
    **dict.fromkeys(("seed", "bos_token_id", "decoder_start_token_id", "forced_bos_token_id"), _whole(0)),
    **dict.fromkeys(("max_length", "prefill_chunk_size", "num_beams"), _whole(1)),
    **dict.fromkeys(("temperature", "repetition_penalty"), _real()),
    **dict.fromkeys(("top_p", "min_p"), _real(1)),
    **dict.fromkeys(_TOKEN_LISTS, _several(_whole(0))),
    "bad_words_ids": _several(_several(_whole(0))),
    **dict.fromkeys(("do_sample", "renormalize_logits"), _flag),
    "length_penalty": _signed,
    "early_stopping": lambda value: value if value == "never" else _flag(value),
    "language": lambda value: value if isinstance(value, str) else _several(_text)(value),
    "task": _text,
    "stop_strings": _several(_text),
    "prompt_lookup_num_tokens": _whole(0),
    **dict.fromkeys(("max_matching_ngram_size", "num_assistant_tokens"), _whole(1)),
    **dict.fromkeys(("json_schema", "assistant_model"), lambda value: value),  # The generator checks these.
}


def is_setting(name: str) -> bool:
    return name in _CONVERTERS


def settings_for(description: Description, keywords: Mapping[str, Any]) -> Settings:
    """The caller's keywords over the model's own. None turns a setting off, as in transformers."""
    defaults = {name: value for name, value in description.defaults.items() if name not in _OUTPUTS}
    followed: dict[str, Any] = {}
    for name, value in (defaults | dict(keywords)).items():
        origin = "" if name in keywords else " in the model's generation config"
        if name not in _CONVERTERS:
            _require_neutral(name, value, origin)
        elif value is not None:
            try:
                followed[name] = _CONVERTERS[name](value)
            except ValueError as error:
                raise ArgumentError(f"{name}{origin} must be {error}, not {value!r}") from None
        elif name == "top_k":
            followed[name] = 0
    if description.speech:  # Whisper samples if the call gives a temperature, whatever else is set.
        followed["do_sample"] = bool(keywords.get("temperature"))
    settings = Settings(**followed)
    _check_together(settings, description)
    if settings.num_beams > 1 and (obstacle := obstacle_to_beams(settings.num_beams, followed, description)):
        origin = "" if "num_beams" in keywords else " in the model's generation config"
        raise ArgumentError(
            f"the generator does not follow num_beams={settings.num_beams}{origin} {obstacle}. Pass num_beams=1"
        )
    return settings


def obstacle_to_beams(count: int, settings: Mapping[str, Any], description: Description) -> str | None:
    if count > description.max_batch or not description.reorders:
        return f"unless it is exported again with max_batch={count}"
    others = ("do_sample", "stop_strings", "json_schema", "prompt_lookup_num_tokens", "assistant_model")
    return next((f"together with {name}" for name in others if settings.get(name) or settings.get(name) == {}), None)


def _require_neutral(name: str, value: Any, origin: str) -> None:
    is_neutral = isinstance(value, numbers.Real) and value == _NEUTRAL.get(name, math.nan)
    if not (name in _IRRELEVANT or value is None or value is False or is_neutral):
        raise ArgumentError(
            f"the generator does not follow {name}={value!r}{origin}. Pass {name}={_NEUTRAL.get(name)}, or use "
            f"torchkiln.optimize, which runs transformers' own loop. It follows {', '.join(sorted(_CONVERTERS))}"
        )


def _check_together(settings: Settings, description: Description) -> None:
    if settings.do_sample and settings.temperature == 0:
        raise ArgumentError("temperature must be above 0; for the likeliest tokens, pass do_sample=False")
    if settings.repetition_penalty == 0:
        raise ArgumentError("repetition_penalty must be above 0; 1 is no penalty")
    if "" in settings.stop_strings:
        raise ArgumentError("stop_strings has an empty string")
    if () in settings.bad_words_ids:
        raise ArgumentError("bad_words_ids has an empty list of tokens")
    for name in ("language", "task"):
        if getattr(settings, name) is not None and not (description.speech or {}).get("lang_to_id"):
            raise ArgumentError(f"{name} is for multilingual speech models, and this model has no language tokens")
    forced = {"forced_bos_token_id": [settings.forced_bos_token_id or 0]}
    for name, tokens in (forced | {"forced_eos_token_id": list(settings.forced_eos_token_id)}).items():
        if max(tokens, default=0) >= description.vocabulary:
            raise ArgumentError(f"{name} is {max(tokens)}, but the vocabulary has {description.vocabulary} tokens")
