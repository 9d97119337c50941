"""One prompt and its continuation: how the next token is chosen, and when to stop. The rules are transformers'."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from torchkiln.errors import ArgumentError, ExecutionError
from torchkiln.runtime_bridge.generation.description import Description
from torchkiln.runtime_bridge.generation.drafts import Drafter
from torchkiln.runtime_bridge.generation.settings import Settings
from torchkiln.runtime_bridge.text.guides import Schema, StopStrings

_DEFAULT_NEW_TOKENS = 20
UNKNOWN_LANGUAGE = -1  # stands among the first tokens until the language is detected


class Sequence:
    def __init__(
        self,
        name: str,
        tokens: list[int],
        source: np.ndarray | None,
        settings: Settings,
        description: Description,
        seed: np.random.SeedSequence,
    ) -> None:
        self.name, self.tokens, self.source, self.settings = name, tokens, source, settings
        self._start, self._random = len(tokens), np.random.default_rng(seed)
        self._is_speech, self._vocabulary = description.speech is not None, description.vocabulary
        self._has_f16_cache = description.has_f16_cache
        self.drafter: Drafter | None = None
        self.stops: StopStrings | None = None
        self.schema: Schema | None = None
        self.stop_string: str | None = None
        if settings.max_new_tokens is not None:
            self._asked_length = self._start + settings.max_new_tokens
        elif settings.max_length is None or self._is_speech:  # Whisper's first tokens do not count.
            self._asked_length = self._start + (settings.max_length or _DEFAULT_NEW_TOKENS)
        elif settings.max_length > self._start:
            self._asked_length = settings.max_length
        else:
            raise ArgumentError(
                f"{name} has {self._start} tokens, and the setting max_length is {settings.max_length}; "
                "pass max_new_tokens"
            )
        least = settings.min_new_tokens
        self._least_length = settings.min_length if least is None else self._start + least
        needed = min(max(least or 0, 1), self._asked_length - self._start)
        if self._start + needed > description.max_length:
            raise ArgumentError(
                f"{name} has {self._start} tokens, which leaves no room for {needed} more: the generator was exported "
                f"with max_length={description.max_length}"
            )
        self.limit = min(self._asked_length, description.max_length)
        self.is_done = self._start == self.limit  # It is also done when its stream is abandoned.
        self.finish_reason = "length" if self.is_done else None
        self._suppressed = self._known(settings.suppress_tokens)

    @property
    def new_tokens(self) -> list[int]:
        return self.tokens[self._start :]

    @property
    def is_cut_short(self) -> bool:
        """Whether it filled the cache before it had the length that was asked for."""
        return self.finish_reason == "length" and self.limit < self._asked_length

    def extend(self, logits: np.ndarray) -> int | None:
        """Chooses and appends the next token, changing `logits`. A transcript does not end in its stop token."""
        self.require_finite(logits, len(self.tokens))
        self.constrain(logits, self.tokens)
        best = int(logits.argmax())
        if logits[best] == -np.inf:
            raise ExecutionError(f"the settings forbid every token after {len(self.tokens)} tokens of {self.name}")
        token = self._sample(logits) if self.settings.do_sample else best
        stops = token in self.settings.eos_token_id
        self.stop_string = self.stops.completed_by(token) if self.stops else None
        if stops or self.stop_string or (self.schema and self.schema.is_completed_by(token)):
            self.finish_reason = "stop"
        elif len(self.tokens) + 1 == self.limit:
            self.finish_reason = "length"
        self.is_done = self.finish_reason is not None
        if stops and self._is_speech:
            return None
        self.tokens.append(token)
        return token

    def finish(self, tokens: list[int] | None) -> None:
        """Takes the whole text that a search has found, if it has found any."""
        if tokens is None:
            raise ExecutionError(f"the settings forbid every continuation of {self.name}")
        stops = tokens[-1] in self.settings.eos_token_id
        self.tokens = tokens[:-1] if stops and self._is_speech else tokens
        self.is_done, self.finish_reason = True, "stop" if stops else "length"

    def require_finite(self, logits: np.ndarray, length: int) -> None:
        if not logits.max() < np.inf:
            raise not_finite(f"after {length} tokens of {self.name}", self._has_f16_cache)

    def _known(self, tokens: Iterable[int]) -> np.ndarray:
        """A config may name tokens that the model cannot give."""
        return np.array([token for token in tokens if token < self._vocabulary], np.int64)

    def constrain(self, logits: np.ndarray, tokens: list[int]) -> None:
        """Applies the settings to the logits that follow `tokens`."""
        settings, length = self.settings, len(tokens)
        if (penalty := settings.repetition_penalty) != 1:
            seen = logits[tokens]
            logits[tokens] = np.where(seen < 0, seen * penalty, seen / penalty)
        if 0 < (size := settings.no_repeat_ngram_size) <= length:
            grams = np.lib.stride_tricks.sliding_window_view(np.array(tokens), size)
            logits[grams[(grams[:, :-1] == grams[-1, 1:]).all(1), -1]] = -np.inf
        for *before, last in settings.bad_words_ids:
            follows = tokens[-len(before) :] == before if before else last not in settings.eos_token_id
            if follows:
                logits[self._known([last])] = -np.inf
        if length < self._least_length:
            logits[self._known(settings.eos_token_id)] = -np.inf
        if self.schema:
            self.schema.constrain(logits)
        elif length == 1 and settings.forced_bos_token_id is not None:
            _force(logits, [settings.forced_bos_token_id])
        if length + 1 == self._asked_length and settings.forced_eos_token_id and not self.schema:
            _force(logits, list(settings.forced_eos_token_id))
        logits[self._suppressed] = -np.inf
        if length == self._start + (self._start == 1 and settings.forced_bos_token_id is not None):
            logits[self._known(settings.begin_suppress_tokens)] = -np.inf

    def _sample(self, logits: np.ndarray) -> int:
        settings = self.settings
        least = np.partition(logits, -settings.top_k)[-settings.top_k] if 0 < settings.top_k < len(logits) else -np.inf
        tokens = np.flatnonzero(logits >= least)
        weights = np.exp((logits[tokens].astype(np.float64) - logits.max()) / settings.temperature)
        if settings.top_p < 1:
            order = np.argsort(-weights)
            totals = np.cumsum(weights[order])
            order = order[: np.searchsorted(totals, settings.top_p * totals[-1]) + 1]
            tokens, weights = tokens[order], weights[order]
        totals = np.cumsum(np.where(weights < settings.min_p, 0, weights))  # The greatest weight is 1.
        return int(tokens[np.searchsorted(totals, self._random.random() * totals[-1], side="right")])


def not_finite(where: str, has_f16_cache: bool) -> ExecutionError:
    hint = '. A key or value may be too large for the f16 cache: export with cache_dtype="float32"'
    return ExecutionError(f"the model's logits are not finite {where}{hint if has_f16_cache else ''}")


def _force(logits: np.ndarray, tokens: list[int]) -> None:
    logits[:] = -np.inf
    logits[tokens] = 0
