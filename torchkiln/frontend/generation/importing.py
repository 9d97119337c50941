"""Imports the steps as the methods of one module."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from transformers.integrations import sdpa_attention

from torchkiln.common.signature import Method
from torchkiln.errors import ExportError
from torchkiln.frontend import FxProgramsBuilder, Imported, import_model, torch_patches
from torchkiln.frontend.generation.direct import Argument, add_method
from torchkiln.frontend.generation.steps import Steps

_EXAMPLE_LENGTH = 128  # what tiles are chosen for
_FIXED = torch.export.Dim.STATIC


@contextlib.contextmanager
def in_eval_mode(model: torch.nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


@contextlib.contextmanager
def _traceable(model: torch.nn.Module) -> Iterator[None]:
    """Rotary embeddings that adapt to the length test it on each call, though never within `checked_length`."""
    kinds = {module: getattr(module, "rope_type", None) for module in model.modules()}
    adapting = {module: kind for module, kind in kinds.items() if kind in ("dynamic", "longrope")}
    try:
        for module in adapting:
            module.rope_type = "default"
        # Otherwise, masked attention is given a copy of each shared head.
        with torch_patches.patched(sdpa_attention, "use_gqa_in_sdpa", lambda *_: True):
            yield
    finally:
        for module, kind in adapting.items():
            module.rope_type = kind


def _size(name: str, most: int) -> Any:
    """Tracing takes a size to be at least 2, and so would fix one that is also at most 2."""
    return torch.export.Dim(name, min=1, max=max(most, 3))


def import_steps(
    steps: Steps, supported: frozenset[str], *, reorders: bool, transfers: bool
) -> tuple[Imported, FxProgramsBuilder]:
    programs, found = FxProgramsBuilder(steps), steps.found
    count, width = min(2, steps.max_batch), min(_EXAMPLE_LENGTH, steps.longest_step)
    batch = _size("batch", steps.max_batch) if steps.max_batch > 1 else _FIXED
    length, kept = _size("length", steps.max_length), _size("kept", steps.max_length)
    tokens = torch.zeros(count, width, dtype=torch.int64), (batch, _size("length", steps.longest_step))
    rows = torch.arange(count), (batch,)
    mask = torch.ones(count, steps.max_length, dtype=torch.bool), (batch, _FIXED)
    arguments = [tokens, rows, (torch.tensor(0), None), tokens, mask, (torch.arange(1), (kept,))]
    arguments += [] if found.source is None else [rows]

    def blank_logits(*given: torch.Tensor) -> torch.Tensor:
        return torch.zeros(given[0].shape[0], given[5].shape[0], found.vocabulary, dtype=torch.float32)

    add_method(programs, Steps.step, arguments, blank_logits)
    if found.source is not None:
        text = torch.zeros(1, width, dtype=torch.int64)
        sizes = None if found.reads_features else (_FIXED, length)
        source, like = (found.source.float(), text[:, :1]) if found.reads_features else (text, text)
        add_method(programs, Steps.encode, [(source, sizes), (like == 0, sizes), (torch.arange(1), None)])
    if reorders:
        add_method(programs, Steps.reorder, [rows, (torch.arange(width), (length,))])
    if transfers:
        _add_transfers(programs, steps, rows, (torch.arange(width), (length,)))
    with _traceable(steps.model):
        imported = import_model(programs, supported=supported, verify=False)
    for method in imported.signature.methods:
        _require_every_size(method, steps)
    return imported, programs


def _add_transfers(programs: FxProgramsBuilder, steps: Steps, rows: Argument, columns: Argument) -> None:
    """The methods that move a cache's contents in and out."""
    (batch,), (length,) = rows[1], columns[1]
    samples, has_columns = steps.contents(rows[0], columns[0]), [number is None for *_, number in steps.places]

    def blank(like: torch.Tensor, rows: torch.Tensor, columns: torch.Tensor | None) -> torch.Tensor:
        inner = like.shape[1:] if columns is None else (like.shape[1], columns.shape[0], like.shape[3])
        return torch.zeros(rows.shape[0], *inner, dtype=like.dtype)

    def blank_contents(rows: torch.Tensor, columns: torch.Tensor) -> list[torch.Tensor]:
        return [blank(like, rows, columns if has else None) for like, has in zip(samples, has_columns, strict=True)]

    add_method(programs, Steps.contents, [rows, columns], blank_contents)
    sizes = [{0: batch, 2: length} if has else {0: batch} for has in has_columns]
    add_method(programs, Steps.restore, [(blank_contents(rows[0], columns[0]), sizes)])
    if steps.found.source is not None:
        cross = steps.cross_contents(rows[0])
        add_method(programs, Steps.cross_contents, [rows], lambda rows: [blank(like, rows, None) for like in cross])


def _require_every_size(method: Method, steps: Steps) -> None:
    """A generator that refused some lengths would fail in the midst of a text."""
    whole = {(1, max(most, 3)) for most in (steps.max_length, steps.longest_step, steps.max_batch)}
    narrowed = [f"{size} from {span[0]} to {span[1]}" for size, span in method.ranges.items() if span not in whole]
    if conditions := [*narrowed, *method.guards]:
        name = type(steps.model).__name__
        raise ExportError(f"{name} runs other code for other sizes: a trace holds only for {', '.join(conditions)}")
