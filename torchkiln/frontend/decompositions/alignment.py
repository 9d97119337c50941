"""Connectionist temporal classification: the loss, and its gradient.

A path visits the target's labels with a blank before, between and after them. These are its states.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.nn.functional import pad

from torchkiln.frontend.control_flow import scan
from torchkiln.frontend.decompositions import decomposition

aten = torch.ops.aten


def _lengths(lengths: Any, most: Any, what: str) -> torch.Tensor:
    lengths = (lengths.reshape(-1) if isinstance(lengths, torch.Tensor) else torch.tensor(lengths)).long()
    aten._assert_async.msg(((lengths >= 0) & (lengths <= most)).all(), f"ctc_loss got {what} out of range")
    return lengths


def _states(targets: torch.Tensor, lengths: torch.Tensor, longest: int, blank: int) -> torch.Tensor:
    """Each state's class. Targets are either padded rows or joined end to end."""
    place = torch.arange(longest)
    used = place < lengths[:, None]
    if targets.dim() == 1:
        targets = targets[torch.where(used, (lengths.cumsum(0) - lengths)[:, None] + place, 0)]
    labels = torch.where(used, targets[:, :longest].long(), blank)
    return pad(torch.stack([torch.full_like(labels, blank), labels], -1).flatten(1), (0, 1), value=blank)


def _paths(scores: torch.Tensor, states: torch.Tensor, first: torch.Tensor, active: torch.Tensor) -> list[torch.Tensor]:
    """The log-probability of reaching each state from state `first`: after the last active step, and after each."""
    skips = states != pad(states, (2, 0), value=-1)[:, :-2]

    def step(before: torch.Tensor, score: torch.Tensor, is_active: torch.Tensor, may_skip: torch.Tensor) -> Any:
        padded = pad(before, (2, 0), value=-math.inf)
        skipped = torch.where(may_skip, padded[:, :-2], -math.inf)
        after = torch.logaddexp(torch.logaddexp(before, padded[:, 1:-1]), skipped) + score
        return torch.where(is_active, after, before), after

    start = torch.where(torch.arange(states.shape[1]) == first[:, None], 0, -math.inf).to(scores.dtype)
    return scan(step, [start], [scores, active], [skips])


def _problem(log_probs: torch.Tensor, targets: torch.Tensor, steps: Any, lengths: Any, blank: int) -> Any:
    longest = targets.shape[-1] if isinstance(lengths, torch.Tensor) else max(lengths)
    steps, lengths = (
        _lengths(steps, log_probs.shape[0], "an input length"),
        _lengths(lengths, longest, "a target length"),
    )
    states = _states(targets, lengths, longest, blank)
    scores = log_probs.gather(2, states.expand(log_probs.shape[0], -1, -1))
    return scores, states, lengths, (torch.arange(log_probs.shape[0])[:, None] < steps)[..., None]


@decomposition(aten._ctc_loss)
def forward(log_probs: torch.Tensor, targets: torch.Tensor, steps: Any, lengths: Any, blank: int = 0, *_: Any) -> Any:
    scores, states, lengths, active = _problem(log_probs, targets, steps, lengths, blank)
    last, reached = _paths(scores, states, torch.zeros_like(lengths), active)
    ends = pad(last, (1, 0), value=-math.inf).gather(1, 2 * lengths[:, None] + torch.arange(2))
    return -ends.logsumexp(1), reached.transpose(0, 1)


@decomposition(aten._ctc_loss_backward)
def backward(
    gradient: torch.Tensor,
    log_probs: torch.Tensor,
    targets: torch.Tensor,
    steps: Any,
    lengths: Any,
    loss: torch.Tensor,
    reached: torch.Tensor,
    blank: int,
    zero_infinity: bool = False,
) -> torch.Tensor:
    scores, states, lengths, active = _problem(log_probs, targets, steps, lengths, blank)
    first = states.shape[1] - 1 - 2 * lengths
    remaining = _paths(scores.flip(0, 2), states.flip(1), first, active.flip(0))[1].flip(0, 2)
    visits = (reached.transpose(0, 1) + remaining + loss[:, None] - scores).exp()
    by_class = torch.zeros_like(log_probs).scatter_add(2, states.expand_as(visits), visits)
    by_class = torch.where(loss.isinf()[:, None], math.nan, by_class)
    counts = active & ~loss.isinf()[:, None] if zero_infinity else active
    return torch.where(counts, (log_probs.exp() - by_class) * gradient[:, None], 0)
