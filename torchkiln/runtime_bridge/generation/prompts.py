"""Checks what a caller gives as a prompt, and finds the tokens that a decoder starts from."""

from __future__ import annotations

from typing import Any

import numpy as np

from torchkiln.common.arrays import is_torch, to_numpy
from torchkiln.errors import ArgumentError, IndexOutOfRangeError
from torchkiln.runtime_bridge.generation.sequence import UNKNOWN_LANGUAGE
from torchkiln.runtime_bridge.generation.settings import Settings


def _array(name: str, value: Any, expected: str) -> np.ndarray:
    if isinstance(value, str):
        raise ArgumentError(f"{name} must be {expected}, not text; pass it through the model's tokenizer or processor")
    try:
        return to_numpy(value) if is_torch(value) else np.asarray(value)
    except (ValueError, TypeError):
        raise ArgumentError(f"{name} must be {expected}, but it is a {type(value).__name__} of uneven parts") from None


def checked_tokens(name: str, value: Any, vocabulary: int, max_length: int) -> list[int]:
    expected = "a list of token ids"
    array = _array(name, value, expected)
    if array.ndim == 1 and not array.size:
        raise ArgumentError(f"{name} is empty; it needs at least one token")
    if array.ndim != 1 or array.dtype.kind not in "iu":
        raise ArgumentError(f"{name} must be {expected}, but it holds {array.dtype} in the shape {array.shape}")
    if len(array) > max_length:
        raise ArgumentError(
            f"{name} has {len(array)} tokens, but the generator was exported with max_length={max_length}"
        )
    if (bad := np.flatnonzero((array < 0) | (array >= vocabulary))).size:
        raise IndexOutOfRangeError(
            f"{name} has the token {array[bad[0]]} at position {bad[0]}, but the vocabulary has {vocabulary} tokens"
        )
    return array.tolist()


def checked_features(name: str, value: Any, shape: tuple[Any, ...]) -> np.ndarray:
    expected = f"an array of floats in the shape {shape}"
    array = _array(name, value, expected)
    if array.shape != shape or array.dtype.kind not in "fV":  # NumPy has no kind for bfloat16.
        raise ArgumentError(f"{name} must be {expected}, but it holds {array.dtype} in the shape {array.shape}")
    if not np.isfinite(array).all():
        raise ArgumentError(f"{name} has values that are not finite")
    return array.astype(np.float32)


def first_tokens(settings: Settings, speech: dict[str, Any] | None, language: str | None) -> list[int]:
    """What an encoder-decoder's decoder is given before it chooses any token."""
    start = settings.bos_token_id if settings.decoder_start_token_id is None else settings.decoder_start_token_id
    if start is None:
        raise ArgumentError("the model's generation config has no decoder_start_token_id; pass one")
    if speech is None:
        return [start]
    tokens, task = [start], settings.task
    if language is not None:
        tokens.append(_language_token(speech, language))
        task = task or ("transcribe" if speech["task_to_id"] else None)
    elif task is None:
        tokens += [token for _, token in speech["forced_decoder_ids"] or ()]
    if speech["lang_to_id"] and tokens[1:2] in ([], [None]):
        tokens[1:2] = [UNKNOWN_LANGUAGE]
    if task is not None:
        tasks = speech["task_to_id"] or {}
        if task not in tasks:
            raise ArgumentError(f"task must be one of {', '.join(map(repr, tasks))}, not {task!r}")
        tokens.append(tasks[task])
    if tokens[-1] != speech["no_timestamps_token_id"]:
        tokens.append(speech["no_timestamps_token_id"])
    return [token for token in tokens if token is not None]


def _language_token(speech: dict[str, Any], language: str) -> int:
    """`language` is a code, a name in English, or the token's own text."""
    tokens, name = speech["lang_to_id"], language.lower()
    token = tokens.get(name, tokens.get(f"<|{speech['codes'].get(name, name)}|>"))
    if token is None:
        raise ArgumentError(f"language must be one of {', '.join(each[2:-2] for each in tokens)}, not {language!r}")
    return token
