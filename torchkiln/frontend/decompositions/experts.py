"""The grouped product of mixture-of-experts layers."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torchkiln.frontend.decompositions import decomposition
from torchkiln.frontend.tracing.control_flow import while_loop


@decomposition("aten._grouped_mm.default", "transformers.grouped_mm_fallback.default")
def grouped_mm(
    rows: Tensor, weights: Tensor, ends: Tensor | None = None, bias: Any = None, out_dtype: Any = None
) -> Tensor:
    """Multiplies each run of rows by its own matrix. Rows after the last run give zeros."""
    if rows.dim() != 2 or weights.dim() != 3 or ends is None or bias is not None:
        raise NotImplementedError("only runs of rows times a stack of matrices, without a bias, are supported")

    def multiply(group: Tensor, result: Tensor, rows: Tensor, weights: Tensor, bounds: Tensor) -> tuple[Tensor, Tensor]:
        start, end = bounds[group + torch.arange(2)]
        count: Any = (end - start).clamp(min=0).item()
        torch._check(count >= 0)
        members = start + torch.arange(count)
        return group + 1, result.index_put((members,), rows[members] @ weights[group].squeeze(0))

    bounds = torch.nn.functional.pad(ends.long(), (1, 0)).clamp(0, rows.shape[0])
    start = torch.zeros(1, dtype=torch.int64), rows.new_zeros(rows.shape[0], weights.shape[2])
    return while_loop(lambda group, *_: group < weights.shape[0], multiply, start, (rows, weights, bounds))[1]
