"""The compiled steps, and a record of what each row of their cache holds."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from torchkiln.runtime_bridge.generation.description import Description
from torchkiln.runtime_bridge.generation.sequence import Sequence
from torchkiln.runtime_bridge.module import LoadedModule

_FIRST = np.zeros(1, np.int64)


@dataclass(eq=False)
class Row:
    """The record is cut before a call and extended after it, so it is true even if the call is interrupted."""

    index: int
    offset: int = 0  # the column of its first token
    tokens: list[int] = field(default_factory=list)
    source: np.ndarray | None = None  # the encoder's input, whose keys it holds
    user: Sequence | None = None

    @property
    def is_idle(self) -> bool:
        return self.user is None or self.user.is_done

    def has_source(self, source: np.ndarray | None) -> bool:
        return source is None or (self.source is not None and np.array_equal(self.source, source))

    def shared(self, tokens: list[int], source: np.ndarray | None) -> int:
        """How many of `tokens` it holds already."""
        count = min(len(tokens), len(self.tokens)) if self.has_source(source) else 0
        return next((at for at in range(count) if tokens[at] != self.tokens[at]), count)


class Rows:
    def __init__(self, module: LoadedModule, description: Description) -> None:
        self.all = [Row(index) for index in range(description.max_batch)]
        self._step = module["step"]
        self._encode = module["encode"] if "encode" in module.methods else None
        self._columns = np.arange(description.max_length, dtype=np.int64)

    def fill(
        self, row: Row, tokens: list[int], source: np.ndarray | None, offset: int, chunk: int, wanted: int = 1
    ) -> np.ndarray:
        """Makes `row` hold `tokens` from column `offset`, and gives the logits of the last `wanted`."""
        first_wanted = len(tokens) - wanted
        held = min(row.shared(tokens, source), first_wanted) if row.offset == offset else 0
        row.user, row.tokens = None, row.tokens[:held]
        row.offset = offset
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
        return np.concatenate(parts)

    def append(self, rows: list[Row], tokens: list[list[int]], keep: np.ndarray = _FIRST) -> np.ndarray:
        """Adds equally many tokens to rows that end in the same column."""
        start = rows[0].offset + len(rows[0].tokens)
        end = start + len(tokens[0])
        offsets = np.array([[row.offset] for row in rows], np.int64)
        indices = np.array([row.index for row in rows], np.int64)
        mask = (self._columns >= offsets) & (self._columns < end)
        arguments = np.array(tokens, np.int64), indices, np.array(start, np.int64), self._columns[start:end] - offsets
        logits = self._step(*arguments, mask, keep, *([] if self._encode is None else [indices]))
        for row, added in zip(rows, tokens, strict=True):
            row.tokens += added
        return logits
