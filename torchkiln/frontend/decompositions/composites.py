"""Our own definitions of composite ops, in force from capture on.

PyTorch's would run before any decomposition of ours, and fix a dynamic size or unroll a loop.
"""

from __future__ import annotations

from typing import Any

import torch

from torchkiln.frontend import torch_patches
from torchkiln.frontend.decompositions import ctc, recurrence
from torchkiln.frontend.decompositions.linear_algebra import least_squares
from torchkiln.frontend.tracing import registry

aten = torch.ops.aten

registry.composites.update(recurrence.NETWORKS)
registry.composites.update(dict.fromkeys((aten.ctc_loss.IntList, aten.ctc_loss.Tensor), ctc.ctc_loss))


def _least_squares_shapes(fake_mode: Any, _op: Any, *args: Any, **kwargs: Any) -> Any:
    with fake_mode:
        return least_squares(*args, **kwargs)


def _masked_select_shapes(fake_mode: Any, op: Any, x: torch.Tensor, mask: torch.Tensor) -> Any:
    with fake_mode:
        x, mask = torch.broadcast_tensors(x, mask)
    return torch_patches.masked_select_shapes(fake_mode, op, x, mask)


registry.shape_rules[aten.linalg_lstsq.default] = _least_squares_shapes  # PyTorch has none
registry.shape_rules[aten.masked_select.default] = _masked_select_shapes  # PyTorch's counts x before broadcasting
