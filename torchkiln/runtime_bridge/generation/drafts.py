"""Guesses of the next few tokens, which one step can check together.

A guess is kept only if it is the token that the model then chooses, so guesses change the speed and nothing else.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Protocol

# With the token before them they are 8 rows. More cost as much as they save, and take another attention kernel.
LONGEST_DRAFT = 7
# By how many tokens match before it, the chance that a looked-up token is right, until the text itself shows better.
_FIRST_CHANCES = (0.0, 0.15, 0.3, 0.45, 0.6, 0.7, 0.8, 0.85, 0.93)
_LONGEST_MATCH = len(_FIRST_CHANCES) - 1
_FIRST_WEIGHT = 3  # as many observations
_WORTH_A_ROW = 0.45  # A further row costs a fifth to a third of a step.
_PLACES_TRIED = 16  # the latest at which an n-gram stands
_LONGEST_PAUSE = 64  # tokens


class Drafter(Protocol):
    def draft(self, tokens: list[int], most: int) -> list[int]:
        """Up to `most` tokens that may follow `tokens`, which extend those of the last call."""


class PromptLookup:
    """Continues an earlier place where the last tokens stood. It guesses only as far as such guesses have held."""

    def __init__(self, most: int, ngram_size: int, source: list[int]) -> None:
        self._most, self._size = most, min(ngram_size, 2)  # Longer matches are found by looking back from these.
        self._text: list[int] = []
        self._places: dict[tuple[int, ...], list[int]] = defaultdict(list)  # where the token after an n-gram stands
        self._hits = [chance * _FIRST_WEIGHT for chance in _FIRST_CHANCES]
        self._trials = [_FIRST_WEIGHT] * len(_FIRST_CHANCES)
        self._guess, self._matched = list[int](), 0
        self._extend(source)
        self._start = len(source)

    def _extend(self, tokens: list[int]) -> None:
        for token in tokens:
            self._places[tuple(self._text[-self._size :])].append(len(self._text))
            self._text.append(token)

    def _learn(self, new: list[int]) -> None:
        """A guess shows its worth even if it was not tried, so learning costs no step."""
        for further, (guessed, token) in enumerate(zip(self._guess, new)):
            matched = min(self._matched + further, _LONGEST_MATCH)
            self._trials[matched] += 1
            self._hits[matched] += guessed == token
            if guessed != token:
                return

    def _match_length(self, place: int) -> int:
        text, most = self._text, min(place, _LONGEST_MATCH)
        return next((back for back in range(most) if text[place - 1 - back] != text[-1 - back]), most)

    def draft(self, tokens: list[int], most: int) -> list[int]:
        new, text = tokens[len(self._text) - self._start :], self._text
        self._learn(new)
        self._extend(new)
        places = self._places.get(tuple(text[-self._size :]), [])[-_PLACES_TRIED:]
        self._matched, place = max(((self._match_length(each), each) for each in places), default=(0, len(text)))
        self._guess = (text[place : place + LONGEST_DRAFT] * LONGEST_DRAFT)[:LONGEST_DRAFT]  # A short loop repeats.
        chance, allowed = 1.0, self._guess[: min(most, self._most)]
        for count in range(len(allowed)):
            matched = min(self._matched + count, _LONGEST_MATCH)
            chance *= self._hits[matched] / self._trials[matched]
            if chance < _WORTH_A_ROW:
                return allowed[:count]
        return allowed


class Assistant:
    """Asks a smaller model, for more tokens while they hold, and less often while they do not."""

    def __init__(self, continuation: Callable[[list[int], int], list[int]], most: int) -> None:
        self._continuation, self._most = continuation, most
        self._count, self._pause, self._resume_at = min(most, 3), 0, 0
        self._guess, self._guessed_at = list[int](), 0

    def draft(self, tokens: list[int], most: int) -> list[int]:
        if self._guess:
            following = tokens[self._guessed_at :]
            if following[: len(self._guess)] == self._guess:
                self._count, self._pause = min(self._count + 2, self._most), 0
            elif following[:1] == self._guess[:1] or self._count > 1:
                self._count = max(self._count - 1, 1)
            else:
                self._pause = min(2 * self._pause + 1, _LONGEST_PAUSE)
                self._resume_at = len(tokens) + self._pause - 1
        count = min(self._count, most) if len(tokens) >= self._resume_at else 0
        self._guess, self._guessed_at = self._continuation(tokens, count) if count > 0 else [], len(tokens)
        return self._guess
