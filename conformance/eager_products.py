"""Finds, with PyTorch's profiler, the products, convolutions and attention that have run in eager."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import torch

_DENSE = re.compile(r"aten::(\w*(mm|mv|matmul|convolution|attention\w*|rnn_layer)|linear|dot|_trilinear)")


def with_eager_products(function: Callable[[], Any]) -> tuple[Any, set[str]]:
    """The function's result, and the names of those ops."""
    with torch.autograd.profiler.profile() as profile:
        result = function()
    return result, {event.name for event in profile.function_events if _DENSE.fullmatch(event.name)}
