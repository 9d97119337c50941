"""Runs the steps in eager, to find an arrangement of the cache with which a model gives its own logits."""

from __future__ import annotations

import itertools
from typing import Any

import torch

from torchkiln.errors import ExportError
from torchkiln.frontend.generation.reference import Reference
from torchkiln.frontend.generation.steps import Arrangement, CacheShape, Steps, ring_sizes
from torchkiln.frontend.generation.survey import Survey

_LAST_PART = 4  # tokens
_MOST_COLUMNS = 4096  # Eager attention reads them all. The compiled generator is checked at any capacity.


def arrangement_for(
    model: Any, found: Survey, reference: Reference, max_length: int, allows_rings: bool, verify: bool
) -> Arrangement:
    has_rings = allows_rings and ring_sizes(found, max_length) is not None
    choices = [*[Arrangement.RINGS] * has_rings, Arrangement.WHOLE, *[Arrangement.NEWEST_LAST] * bool(found.own)]
    if not reference.is_finite and verify:
        raise ExportError(
            f"{type(model).__name__} gives logits that are not finite, in PyTorch itself, so a generator cannot be "
            "checked against it. Pass verify=False to export it all the same"
        )
    faults = {}
    for choice in choices if reference.is_finite else ():
        columns = min(max_length, _MOST_COLUMNS + max(found.windows.values(), default=0))
        if (fault := _fault(Steps(model, found, CacheShape(columns, 2, False, choice)), reference)) is None:
            return choice
        faults[choice] = fault
    if verify:
        raise ExportError(f"{type(model).__name__} {faults[Arrangement.WHOLE]}")
    return Arrangement.WHOLE


@torch.no_grad()
def _fault(steps: Steps, reference: Reference) -> str | None:
    """Gives the prompt in parts, in the second row, and after padding if the model allows that.

    Single tokens are left to the check of the compiled steps: in eager they may take a branch that the trace does not.
    """
    length, source, row = reference.prompt_length, reference.source, torch.tensor([1])
    offset, columns = min(3, steps.max_length // 4) * steps.found.can_shift, torch.arange(steps.max_length)
    cuts = [*range(0, last_part := max(length - _LAST_PART, 0), steps.longest_step), last_part, length]
    logits: dict[int, torch.Tensor] = {}
    try:
        if source is not None:
            steps.encode(source, torch.ones(source.shape[:2], dtype=torch.bool), row)
        for start, end in itertools.pairwise(cuts):
            kept = [at for at in reference.positions if start <= at < end] or [start]
            mask = (columns >= offset) & (columns < offset + end)
            arguments = reference.tokens[:, start:end], row, torch.tensor(offset + start), columns[None, start:end]
            result = steps.step(*arguments, mask[None], torch.tensor(kept) - start, None if source is None else row)
            logits |= dict(zip(kept, result[0], strict=True))
    except Exception as error:  # whatever the model's own code raises
        return f"does not run on a cache of fixed capacity ({type(error).__name__}: {error})"
    if disagreement := reference.disagreement(logits, torch.finfo(torch.float32).eps):
        return f"gives other logits on a cache of fixed capacity than on its own: {disagreement}"
    return None
