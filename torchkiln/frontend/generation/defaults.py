"""A model's generation config as plain data, for a runtime without transformers."""

from __future__ import annotations

import json
from typing import Any

import transformers

_SPEECH = ("lang_to_id", "task_to_id", "no_timestamps_token_id", "forced_decoder_ids")
_SPEECH_KEYWORDS = ("language", "task", "return_timestamps")


def generation_defaults(model: Any) -> dict[str, Any]:
    """The keywords of `generate` that the model sets. A config's other entries mean nothing to transformers either."""
    config = json.loads(model.generation_config.to_json_string(use_diff=False))
    known = {*vars(transformers.GenerationConfig()), *_SPEECH_KEYWORDS} - {"transformers_version"}
    return {name: value for name, value in config.items() if name in known and name[0] != "_" and value is not None}


def speech_tokens(model: Any) -> dict[str, Any] | None:
    """The special tokens of a model that is told its language and task, as Whisper is."""
    if not any(getattr(model.generation_config, name, None) for name in _SPEECH[:3]):
        return None
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    return {name: getattr(model.generation_config, name, None) for name in _SPEECH} | {"codes": TO_LANGUAGE_CODE}
