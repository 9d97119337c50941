"""Our own definitions of composite ops, in force from capture on.

PyTorch's would run before any decomposition of ours, and fix a dynamic size or unroll a loop.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from torchkiln.frontend import torch_internals
from torchkiln.frontend.decompositions import ctc, recurrence
from torchkiln.frontend.decompositions.linear_algebra import least_squares

_DEFINITIONS = recurrence.NETWORKS | dict.fromkeys(
    (torch.ops.aten.ctc_loss.IntList, torch.ops.aten.ctc_loss.Tensor), ctc.ctc_loss
)


def _least_squares_shapes(fake_mode: Any, _op: Any, *args: Any, **kwargs: Any) -> Any:
    with fake_mode:
        return least_squares(*args, **kwargs)


def _masked_select_shapes(fake_mode: Any, op: Any, x: torch.Tensor, mask: torch.Tensor) -> Any:
    with fake_mode:
        x, mask = torch.broadcast_tensors(x, mask)
    return torch_internals.masked_select_shapes(fake_mode, op, x, mask)


_SHAPE_RULES = {
    torch.ops.aten.linalg_lstsq.default: _least_squares_shapes,  # PyTorch has none
    torch.ops.aten.masked_select.default: _masked_select_shapes,  # PyTorch's bounds the count by x before broadcasting
}


@contextlib.contextmanager
def our_composites() -> Iterator[None]:
    with (
        torch_internals.composites_defined_as(_DEFINITIONS),
        torch_internals.data_dependent_sizes_from_zero(),
        torch_internals.shape_rules(_SHAPE_RULES),
    ):
        yield
