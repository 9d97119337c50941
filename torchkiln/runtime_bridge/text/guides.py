"""What watches a text as it is generated: stop strings, and a JSON schema."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from torchkiln.errors import ArgumentError, ExecutionError
from torchkiln.runtime_bridge.text.libraries import library
from torchkiln.runtime_bridge.text.tokenizer import Decoder, Text

# With free white space, a model could write nothing else for ever.
_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class StopStrings:
    """Finds the token that completes one of `strings`. With `from_prompt`, a string may begin in `before`."""

    def __init__(self, text: Text, strings: tuple[str, ...], before: list[int], from_prompt: bool) -> None:
        self._strings, self._decoder = strings, Decoder(text.tokenizer, before, skip_special_tokens=False)
        self._tail = text.tokenizer.decode(before, skip_special_tokens=False) if from_prompt else ""

    def completed_by(self, token: int) -> str | None:
        old = self._tail[-max(map(len, self._strings)) :]
        self._tail = old + self._decoder.add(token)
        places = {each: self._tail.find(each, max(len(old) - len(each) + 1, 0)) for each in self._strings}
        return min((each for each, place in places.items() if place >= 0), key=places.__getitem__, default=None)


class SchemaVocabulary:
    """A tokenizer as llguidance needs it. It takes about a second to build, so a generator keeps it."""

    def __init__(self, text: Text, vocabulary: int, stop_tokens: tuple[int, ...]) -> None:
        llguidance, size = library("llguidance"), max(vocabulary, text.tokenizer.get_vocab_size())
        stops = [token for token in stop_tokens or [text.stop_token] if token is not None and token < size]
        try:
            self.tokenizer = llguidance.LLTokenizer(text.tokenizer.to_str(), n_vocab=size, eos_token=stops or None)
        except ValueError as error:
            raise ArgumentError(f"json_schema needs a tokenizer whose tokens are bytes or text: {error}") from None


class Schema:
    """Allows only the tokens that keep a text on the way to JSON of this schema."""

    def __init__(self, vocabulary: SchemaVocabulary, schema: Any) -> None:
        matcher = library("llguidance").LLMatcher
        schema = schema.model_json_schema() if hasattr(schema, "model_json_schema") else schema
        if not isinstance(schema, Mapping | str):
            raise ArgumentError(f"json_schema must be a dict, JSON text or a pydantic model, not {schema!r}")
        try:
            source = schema if isinstance(schema, str) else json.dumps(dict(schema))
            grammar = matcher.grammar_from_json_schema(source, defaults=_JSON_LAYOUT)
        except (ValueError, TypeError) as error:
            raise ArgumentError(f"json_schema is not JSON: {error}") from None
        self._matcher = matcher(vocabulary.tokenizer, grammar, log_level=0)
        if self._matcher.is_error():
            raise ArgumentError(f"json_schema cannot be followed: {self._matcher.get_error()}")

    def constrain(self, logits: np.ndarray) -> None:
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)[: len(logits)]
        self._require_no_error()
        logits[allowed == 0] = -np.inf

    def is_completed_by(self, token: int) -> bool:
        self._matcher.consume_token(token)
        self._require_no_error()
        return bool(self._matcher.is_stopped())

    def _require_no_error(self) -> None:
        if self._matcher.is_error():
            raise ExecutionError(f"json_schema cannot be followed further: {self._matcher.get_error()}")
