"""The compiled steps, and a record of what each row of their cache holds."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from torchkiln.runtime_bridge.generation.description import Description
from torchkiln.runtime_bridge.generation.sequence import Sequence
from torchkiln.runtime_bridge.module import LoadedModule, load

_FIRST = np.zeros(1, np.int64)


@dataclass(eq=False)
class Row:
    """The record is cut before a call and extended after it, so it is true even if the call is interrupted."""

    index: int
    description: Description
    offset: int = 0  # the column of its first token
    tokens: list[int] = field(default_factory=list)
    written: int = 0  # the most tokens that it has held since it was empty, which is how far a ring has turned
    source: np.ndarray | None = None  # the encoder's input, whose keys it holds
    user: Sequence | None = None
    # The length of the last prompt, and its logits: in a step of its own, its last token would round otherwise.
    prompt_end: tuple[int, np.ndarray] | None = None

    @property
    def is_idle(self) -> bool:
        return self.user is None or self.user.is_done

    def has_source(self, source: np.ndarray | None) -> bool:
        return source is None or (self.source is not None and np.array_equal(self.source, source))

    def reusable(self, tokens: list[int], source: np.ndarray | None, wanted: int = 1) -> int:
        """How many of `tokens` need not be read again, if the logits of the last `wanted` are needed."""
        count = min(len(tokens) - wanted, len(self.tokens)) if self.has_source(source) else 0
        if tokens[:count] != self.tokens[:count]:
            count = next(at for at in range(count) if tokens[at] != self.tokens[at])
        return count if self._can_return_to(count) else 0

    def _can_return_to(self, count: int) -> bool:
        """A state cannot go back at all, and a ring only while it holds the window before that token."""
        slots, spare = self.description.ring_slots, self.description.longest_step
        if self.description.is_recurrent and count != len(self.tokens):
            return False
        return slots is None or spare is None or self.written <= max(slots, count + spare)


class Rows:
    def __init__(self, module: LoadedModule, description: Description) -> None:
        self.all = [Row(index, description) for index in range(description.max_batch)]
        self._description, self._columns = description, np.arange(description.max_length, dtype=np.int64)
        self._use(module)

    def _use(self, module: LoadedModule) -> None:
        self._module, self._step = module, module["step"]
        self._encode = module["encode"] if "encode" in module.methods else None

    def wipe(self) -> None:
        """Starts from an empty cache. A NaN in it spoils even the prompts that mask it, since 0 * NaN is NaN."""
        self.forget(len(self.all))
        for row in self.all:
            row.source = None
        self._use(load(self._module.artifact, threads=self._module.threads, verify=False))

    def forget(self, count: int) -> None:
        """Takes the first rows from their sequences, for a use that their records do not follow."""
        for row in self.all[:count]:
            row.user, row.tokens = None, []

    def branch(self, parents: list[int], first_changed: int, texts: list[list[int]]) -> np.ndarray:
        """Row i takes what row `parents[i]` holds, and then the last token of `texts[i]`. All read row 0's source."""
        start, count = len(texts[0]) - 1, len(texts)
        if first_changed < start:
            self._module["reorder"](np.array(parents, np.int64), self._columns[first_changed:start])
        zeros = np.zeros(count, np.int64)
        return self._run([text[-1:] for text in texts], np.arange(count, dtype=np.int64), start, zeros, _FIRST, zeros)[
            :, 0
        ]

    def _run(
        self,
        tokens: list[list[int]],
        rows: np.ndarray,
        start: int,
        offsets: np.ndarray,
        keep: np.ndarray,
        sources: np.ndarray,
    ) -> np.ndarray:
        end, offsets = start + len(tokens[0]), offsets[:, None]
        mask = (self._columns >= offsets) & (self._columns < end)
        arguments = np.array(tokens, np.int64), rows, np.array(start, np.int64), self._columns[start:end] - offsets
        return self._step(*arguments, mask, keep, *([] if self._encode is None else [sources]))

    def fill(
        self, row: Row, tokens: list[int], source: np.ndarray | None, offset: int, chunk: int, wanted: int = 1
    ) -> np.ndarray:
        """Makes `row` hold `tokens` from column `offset`, and gives the logits of the last `wanted`."""
        first_wanted, chunk = len(tokens) - wanted, min(chunk, self._description.longest_step or chunk)
        is_in_place, known = row.offset == offset, row.prompt_end
        if is_in_place and known and wanted == 1 and known[0] == len(tokens) == row.reusable(tokens, source, 0):
            row.user, row.tokens = None, row.tokens[: len(tokens)]
            return known[1].copy()
        held = row.reusable(tokens, source, wanted) if is_in_place else 0
        row.user, row.prompt_end, row.tokens = None, None, row.tokens[:held]
        row.offset, row.written = offset, row.written if held else 0
        if not row.has_source(source):
            assert self._encode is not None and source is not None
            row.source = None
            mask = np.ones((1, len(source) if source.ndim == 1 else 1), np.bool_)
            self._encode(source[None], mask, np.array([row.index], np.int64))
            row.source = source
        parts = []
        for start in range(held, len(tokens), chunk):
            part = tokens[start : start + chunk]
            keep = self._columns[max(first_wanted - start, 0) : len(part)]
            logits = self.append([row], [part], keep if keep.size else _FIRST)
            parts.append(logits[0, : keep.size])
        row.prompt_end = len(tokens), parts[-1][-1:].copy()
        return np.concatenate(parts)

    def append(self, rows: list[Row], tokens: list[list[int]], keep: np.ndarray = _FIRST) -> np.ndarray:
        """Adds equally many tokens to rows that end in the same column."""
        start = rows[0].offset + len(rows[0].tokens)
        offsets, indices = np.array([(row.offset, row.index) for row in rows], np.int64).T.copy()
        records = [(row.tokens, row.user) for row in rows]
        for row in rows:
            row.written = max(row.written, len(row.tokens) + len(tokens[0]))
            if self._description.is_recurrent:  # If the call is interrupted, its state may be before it or after.
                row.tokens, row.user = [], None
        logits = self._run(tokens, indices, start, offsets, keep, indices)
        for row, (held, user), added in zip(rows, records, tokens, strict=True):
            held += added
            row.tokens, row.user = held, user
        return logits


def are_finite(logits: np.ndarray) -> bool:
    """Whether `logits` hold no NaN and no +inf. A model may rule a token out with -inf."""
    return bool(logits.max() < np.inf)
