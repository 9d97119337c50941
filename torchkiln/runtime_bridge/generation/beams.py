"""Beam search, by transformers' rules."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from torchkiln.runtime_bridge.generation.batch import first_logits
from torchkiln.runtime_bridge.generation.description import Description
from torchkiln.runtime_bridge.generation.rows import Rows, are_finite
from torchkiln.runtime_bridge.generation.sequence import Sequence


class _Beam(NamedTuple):
    score: float
    tokens: list[int]
    row: int  # that holds all but its last token


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max()
    return shifted - np.log(np.exp(shifted).sum())


def _continuations(sequence: Sequence, beams: list[_Beam], logits: np.ndarray) -> list[_Beam]:
    """The best, best first: so many that enough go on even if every stop token is among them."""
    settings, scores = sequence.settings, []
    for beam, each in zip(beams, logits, strict=True):
        sequence.require_finite(each, len(beam.tokens))
        sequence.constrain(chances := _log_softmax(each), beam.tokens)
        scores.append((_log_softmax(chances) if settings.renormalize_logits else chances) + np.float32(beam.score))
    flat, vocabulary = np.concatenate(scores), logits.shape[1]
    count = min(max(2, 1 + len(settings.eos_token_id)) * settings.num_beams, len(flat))
    best = sorted(np.argpartition(flat, -count)[-count:].tolist(), key=lambda at: -flat[at])
    best = [at for at in best if flat[at] > -np.inf]
    return [_Beam(flat[at], [*beams[at // vocabulary].tokens, at % vocabulary], at // vocabulary) for at in best]


def search(rows: Rows, description: Description, sequence: Sequence) -> None:
    """Ends `sequence` with its best continuation. Each beam takes a row."""
    logits = first_logits(rows, description, rows.all[0], sequence, 0)
    if not are_finite(logits):  # The cause may be what an earlier prompt left behind.
        rows.wipe()
        logits = first_logits(rows, description, rows.all[0], sequence, 0)
    settings, start = sequence.settings, len(sequence.tokens)
    width, penalty = settings.num_beams, settings.length_penalty
    beams, finished = [_Beam(0.0, sequence.tokens, 0)], list[_Beam]()
    rows.forget(width)
    held: list[list[int]] = [sequence.tokens]  # by row
    for length in range(start + 1, sequence.limit + 1):
        found, beams = _continuations(sequence, beams, logits), []
        for rank, beam in enumerate(found):
            if beam.tokens[-1] not in settings.eos_token_id and length < sequence.limit:
                beams += [beam] * (len(beams) < width)
            elif rank < width:
                finished.append(beam._replace(score=beam.score / (length - start) ** penalty))
        finished = sorted(finished, key=lambda beam: -beam.score)[:width]
        hoped_length = sequence.limit if settings.early_stopping == "never" and penalty > 0 else length
        can_improve = beams and finished and beams[0].score / (hoped_length - start) ** penalty > finished[-1].score
        if not beams or (len(finished) == width and (settings.early_stopping is True or not can_improve)):
            break
        logits = rows.branch([beam.row for beam in beams], _first_difference(held, beams), [b.tokens for b in beams])
        held = [beam.tokens for beam in beams]
    sequence.finish(finished[0].tokens if finished else None)


def _first_difference(held: list[list[int]], beams: list[_Beam]) -> int:
    """The first column in which some row does not hold what its beam needs."""
    if len(held) < len(beams):
        return 0
    differs = np.array(held[: len(beams)]) != np.array([held[beam.row] for beam in beams])
    return int(np.append(differs.any(0), True).argmax())
