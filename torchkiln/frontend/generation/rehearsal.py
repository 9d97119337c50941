"""Runs the steps in eager on a small cache, to refuse a model that a fixed, padded cache would change."""

from __future__ import annotations

from typing import Any

import torch

from torchkiln.errors import ExportError
from torchkiln.frontend.generation.steps import Steps
from torchkiln.frontend.generation.survey import Survey

_COLUMNS = 12
# Of the logits' spread. Where activations are rounded, one flipped rounding changes all that follows it.
_TOLERANCE, _ROUNDED_TOLERANCE = 0.01, 0.3


@torch.no_grad()
def rehearse(model: Any, found: Survey, max_length: int, is_quantized: bool) -> None:
    columns = min(_COLUMNS, max_length)
    count, offset = columns // 2 + 1, 0 if found.positions_keyword is None else columns // 4
    tokens = torch.randint(found.vocabulary, (1, count), generator=torch.Generator().manual_seed(0))
    steps, row, places = Steps(model, found, columns, 2, False), torch.tensor([1]), torch.arange(columns)
    if found.source is None:
        expected, sources = model(input_ids=tokens).logits, None
    else:
        expected, sources = model(**{model.main_input_name: found.source}, decoder_input_ids=tokens).logits, row
    parts = []
    try:
        if found.source is not None:
            steps.encode(found.source, torch.ones(found.source.shape[:2], dtype=torch.bool), row)
        for part in torch.arange(count).tensor_split(2):
            start, mask = offset + part[0], (places >= offset) & (places <= offset + part[-1])
            parts.append(steps.step(tokens[:, part], row, start, part[None], mask[None], part - part[0], sources))
    except Exception as error:
        raise ExportError(f"{type(model).__name__} does not run on a cache of fixed capacity: {error}") from error
    expected = expected.float()
    errors = (torch.cat(parts, 1) - expected).norm(dim=-1) / (expected - expected.mean(-1, keepdim=True)).norm(dim=-1)
    is_rounded = is_quantized or model.dtype in (torch.float16, torch.bfloat16)
    if errors.max() > (_ROUNDED_TOLERANCE if is_rounded else _TOLERANCE):
        raise ExportError(
            f"{type(model).__name__} gives other logits on a cache of fixed capacity than it does without one "
            f"(by {errors.max():.0%} of their spread), so a generator would not follow it"
        )
