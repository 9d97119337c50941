"""Quantization-aware training's per-channel observers size their buffers in their first call, which state cannot."""

from __future__ import annotations

import contextlib
import copy
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from torchkiln.frontend.isolation import PrivateDraws

_STARTS = {"min_val": math.inf, "max_val": -math.inf, "scale": 1, "zero_point": 0}


@contextlib.contextmanager
def observers_sized(model: Any, args: Any, kwargs: Any) -> Iterator[None]:
    """Within it, their buffers are as that call would make them before it observes anything."""
    unsized = [
        path
        for path, module in (model.named_modules() if isinstance(model, nn.Module) else ())
        if hasattr(module, "fake_quant_enabled") and getattr(module, "is_per_channel", False)
        if not module.activation_post_process.min_val.numel()
    ]
    with contextlib.ExitStack() as stack:
        if unsized:
            twin, args, kwargs = copy.deepcopy((model, args or (), kwargs or {}))
            # If the arguments do not fit, the capture explains why.
            with torch.no_grad(), PrivateDraws(), contextlib.suppress(Exception):
                twin(*args, **kwargs)
        for path in unsized:
            for name, sized in twin.get_submodule(path).named_buffers(path):
                owner, _, key = name.rpartition(".")
                if key in _STARTS:
                    stack.callback(setattr, model.get_submodule(owner), key, model.get_buffer(name))
                    setattr(model.get_submodule(owner), key, torch.full_like(sized, _STARTS[key]))
        yield
