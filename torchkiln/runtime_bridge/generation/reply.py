"""What `chat` and `complete` return."""

from __future__ import annotations

from collections.abc import Iterator

from torchkiln.runtime_bridge.generation.sequence import Sequence


def _without_stop_string(pieces: Iterator[str], sequence: Sequence) -> Iterator[str]:
    """Holds back whatever may be the start of a stop string, and drops everything from the first on."""
    held, strings = "", sequence.settings.stop_strings
    for piece in pieces:
        held += piece
        if found := [(place, each) for each in strings if (place := held.find(each)) >= 0]:
            place, sequence.stop_string = min(found)
            sequence.is_done, sequence.finish_reason = True, "stop"  # It may not have seen one around a special token.
            yield held[:place]
            return
        starts = (at for at in range(len(held)) if any(each.startswith(held[at:]) for each in strings))
        free = next(starts, len(held))
        yield held[:free]
        held = held[free:]
    yield held


class Reply:
    """Generated text. Iterating gives it piece by piece, as it is made; `str(reply)` gives all of it."""

    def __init__(self, sequence: Sequence, pieces: Iterator[str]) -> None:
        self._sequence, self._pieces = sequence, list[str]()
        self._coming = filter(None, _without_stop_string(pieces, sequence))

    def __iter__(self) -> Iterator[str]:
        given = 0
        while given < len(self._pieces) or self._fetch():
            yield self._pieces[given]
            given += 1

    def _fetch(self) -> bool:
        if (piece := next(self._coming, None)) is not None:
            self._pieces.append(piece)
        return piece is not None

    @property
    def text(self) -> str:
        """The whole text, without a stop string. Of a stream, this waits for the end."""
        return "".join(self)

    @property
    def tokens(self) -> list[int]:
        """The new token ids so far."""
        return self._sequence.new_tokens

    @property
    def finish_reason(self) -> str | None:
        """Why it ended: "stop" for a stop token, a stop string or whole JSON; "length" for a limit; None until then."""
        return self._sequence.finish_reason

    @property
    def stop_string(self) -> str | None:
        """The one of `stop_strings` that ended it."""
        return self._sequence.stop_string

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        return f"<torchkiln reply {''.join(self._pieces)!r}, finish_reason={self.finish_reason!r}>"
