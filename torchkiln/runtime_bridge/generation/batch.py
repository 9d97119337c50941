"""Decides which sequences share each step, and in which rows."""

from __future__ import annotations

import numpy as np

from torchkiln.runtime_bridge.generation.description import Description
from torchkiln.runtime_bridge.generation.drafts import LONGEST_DRAFT
from torchkiln.runtime_bridge.generation.rows import Row, Rows, are_finite
from torchkiln.runtime_bridge.generation.sequence import UNKNOWN_LANGUAGE, Sequence


class Batch:
    """The running sequences all end in one column. The longest goes first, so that any other fits to its left."""

    def __init__(self, rows: Rows, description: Description, sequences: list[Sequence]) -> None:
        self._rows, self._description = rows, description
        self._running: dict[Row, Sequence] = {}
        self._waiting: list[Sequence] = []
        self._wait([sequence for sequence in sequences if not sequence.is_done])

    @property
    def is_done(self) -> bool:
        return not (self._running or self._waiting)

    def draft(self) -> list[int]:
        """Guesses what follows, if one sequence runs alone. Rows that share a step could not each go back."""
        if len(self._running) != 1 or self._waiting:
            return []
        ((row, sequence),) = self._running.items()
        room = min(sequence.limit - 1, self._description.max_length - row.offset) - len(sequence.tokens)
        return sequence.drafter.draft(sequence.tokens, max(min(room, LONGEST_DRAFT), 0)) if sequence.drafter else []

    def advance(self, draft: list[int]) -> list[int]:
        """Extends as many sequences as there are rows, by a token each and what holds of `draft`, and gives those."""
        logits = self._forward(draft)
        if not all(map(are_finite, logits)):  # The cause may be what an earlier prompt left behind.
            self._rows.wipe()
            logits = self._forward([])
        tokens = []
        for (row, sequence), scores in zip(self._running.items(), logits, strict=True):
            for each, guess in zip(scores, [*draft, None]):
                tokens.append(sequence.extend(each))
                if sequence.is_done or tokens[-1] != guess:
                    break
            if len(scores) > 1:
                del row.tokens[len(sequence.tokens) - 1 :]
        self._running = {row: sequence for row, sequence in self._running.items() if not sequence.is_done}
        return [token for token in tokens if token is not None]

    def _forward(self, draft: list[int]) -> list[np.ndarray]:
        """For each running sequence, the logits after its last token and after each token of `draft`."""
        # Another call may have taken a row, or padding may have used up its columns. Such a sequence starts again.
        lost = [row for row, each in self._running.items() if row.user is not each or self._overflows(row, each)]
        self._wait([self._running.pop(row) for row in lost])
        logits: list[np.ndarray] = []
        if self._running:
            last = [sequence.tokens[-1:] + draft for sequence in self._running.values()]
            logits += list(self._rows.append(list(self._running), last, np.arange(len(draft) + 1, dtype=np.int64)))
        return logits + self._admit()

    def _wait(self, sequences: list[Sequence]) -> None:
        if sequences:
            self._waiting = sorted([*sequences, *self._waiting], key=lambda sequence: -len(sequence.tokens))

    def _overflows(self, row: Row, sequence: Sequence) -> bool:
        return row.offset + len(sequence.tokens) > self._description.max_length

    def _admit(self) -> list[np.ndarray]:
        capacity, is_late, logits = self._description.max_length, bool(self._running), []
        while self._waiting and (free := [row for row in self._rows.all if row not in self._running]):
            sequence = self._waiting[0]
            tokens, source = sequence.tokens, sequence.source
            if self._running:
                leader = next(iter(self._running))
                offset = leader.offset + len(leader.tokens) - len(tokens)
                can_shift = self._description.takes_positions and not (is_late and offset + sequence.limit > capacity)
                if offset < 0 or (offset > 0 and not can_shift):
                    break
                row = max(free, key=lambda row: (row.is_idle, row.offset == offset and row.reusable(tokens, source)))
            else:
                row = max(free, key=lambda row: (row.is_idle, row.reusable(tokens, source)))
                is_worth_it = (
                    row.reusable(tokens, source) > len(tokens) // 2 and row.offset + sequence.limit <= capacity
                )
                offset = row.offset if is_worth_it else 0
            logits.append(first_logits(self._rows, self._description, row, sequence, offset))
            self._running[row] = row.user = self._waiting.pop(0)
        return logits


def first_logits(rows: Rows, description: Description, row: Row, sequence: Sequence, offset: int) -> np.ndarray:
    """Reads the tokens of `sequence` into `row`, and gives the logits that follow them, as [1, vocabulary]."""

    def logits_after(tokens: list[int]) -> np.ndarray:
        return rows.fill(row, tokens, sequence.source, offset, sequence.settings.prefill_chunk_size)

    if (speech := description.speech) and sequence.tokens[1:2] == [UNKNOWN_LANGUAGE]:
        languages = list(speech["lang_to_id"].values())
        if not are_finite(logits := logits_after(sequence.tokens[:1])):
            return logits
        sequence.tokens[1] = languages[logits[0, languages].argmax()]
    return logits_after(sequence.tokens)
