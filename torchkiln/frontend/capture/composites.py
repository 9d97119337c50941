"""Our own definitions of composite ops, in force from capture on.

PyTorch's would run before any decomposition of ours, and fix a dynamic size or unroll a loop.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import torch._decomp
from torch._library.fake_impl import FakeImplCtx
from torch._subclasses import fake_impls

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
    return fake_impls.masked_select(fake_mode, op, x, mask)


_SHAPE_RULES = {
    torch.ops.aten.linalg_lstsq.default: _least_squares_shapes,  # PyTorch has none
    torch.ops.aten.masked_select.default: _masked_select_shapes,  # PyTorch's bounds the count by x before broadcasting
}


@contextlib.contextmanager
def our_composites() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for op, definition in _DEFINITIONS.items():
            stack.callback(op._dispatch_cache.clear)
            stack.enter_context(mock.patch.dict(op.py_kernels, dict.fromkeys(_keys(op), definition)))
            op._dispatch_cache.clear()
        stack.enter_context(mock.patch.dict(torch._decomp.decomposition_table, _DEFINITIONS))
        # Older custom ops, such as torchvision's nms, declare by default that a size is at least 2, which is not so.
        stack.enter_context(mock.patch.object(FakeImplCtx, "create_unbacked_symint", FakeImplCtx.new_dynamic_size))
        stack.enter_context(mock.patch.dict(fake_impls.op_implementations_dict, _SHAPE_RULES))
        yield


def _keys(op: torch._ops.OpOverload) -> list[torch._C.DispatchKey]:
    keys = torch._C.DispatchKey
    return [keys.CompositeImplicitAutograd, *(key for key in (keys.Autograd, keys.Meta) if key in op.py_kernels)]
