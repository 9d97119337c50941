"""A model's generation config as plain data, for a runtime without transformers."""

from __future__ import annotations

import json
from typing import Any

import transformers

from torchkiln.errors import ExportError

_SPEECH = ("lang_to_id", "task_to_id", "no_timestamps_token_id", "forced_decoder_ids")
_SPEECH_KEYWORDS = ("language", "task", "return_timestamps")


def generation_defaults(model: Any) -> dict[str, Any]:
    """The keywords of `generate` that the model sets. A config's other entries mean nothing to transformers either."""
    config = json.loads(model.generation_config.to_json_string(use_diff=False))
    known = {*vars(transformers.GenerationConfig()), *_SPEECH_KEYWORDS} - {"transformers_version"}
    return {name: value for name, value in config.items() if name in known and name[0] != "_" and value is not None}


def speech_tokens(model: Any) -> dict[str, Any] | None:
    """The special tokens of a model that is told its language and task, as Whisper is."""
    if not hasattr(model, "detect_language"):
        return None
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    tokens = {name: getattr(model.generation_config, name, None) for name in _SPEECH}
    forced: Any = tokens["forced_decoder_ids"]
    if forced is None:  # A checkpoint from before generation configs has them in its own.
        forced = getattr(model.config, "forced_decoder_ids", None)
    is_followed = bool(forced) and forced[0][0] == 1
    if is_followed and [place for place, _ in forced] != list(range(1, len(forced) + 1)):
        raise ExportError(f"forced_decoder_ids must name a token for each place from 1 on, but it is {forced}")
    return tokens | {"forced_decoder_ids": forced if is_followed else None, "codes": TO_LANGUAGE_CODE}
