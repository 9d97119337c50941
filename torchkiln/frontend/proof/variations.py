"""Other arguments and other pasts than the example's, with which hidden state shows."""

from __future__ import annotations

import collections
import operator
from collections.abc import Callable
from typing import Any

import torch

from torchkiln.frontend.proof.sandbox import has_memory
from torchkiln.frontend.torch_internals import pytree

# Past any warm-up, and a multiple of most periods.
_MANY_CALLS = 7_207_200_000
_LONG_HISTORY = 2000


def varied(arguments: Any, turn: int, boldness: int) -> Any:
    """At a boldness of 2 values change within their sign and range, at 1 they change places, at 0 they stay."""
    generator = torch.Generator().manual_seed(turn)

    def vary(x: torch.Tensor) -> torch.Tensor:
        if not (boldness and has_memory(x) and x.numel()) or x.dtype.itemsize == 1 and x.is_floating_point():
            return x
        new = x.detach().flatten().roll(turn).view(x.shape)
        is_uniform = torch.equal(new, x)
        if boldness > 1 and (x.is_floating_point() or x.is_complex()):
            noise = torch.rand(x.shape, generator=generator) / 2
            new = x.detach() * (1 - noise) if x.any() else noise
        elif boldness > 1 and is_uniform and x.dtype in (torch.int32, torch.int64):
            new = (x + turn) % (x.clamp(min=1) + 1)
        return torch.empty_like(x).copy_(new).requires_grad_(x.requires_grad)

    return pytree.tree_map_only(torch.Tensor, vary, arguments)


def relaid(x: torch.Tensor) -> torch.Tensor:
    """The same values with the axes in reverse order in memory, gaps between them, and an offset; or else dense."""
    if not x.is_contiguous() or x.storage_offset():
        return x.clone(memory_format=torch.contiguous_format)
    axes = list(reversed(range(x.dim())))
    return x.new_zeros((*reversed(x.shape), 2))[..., 1].permute(axes).copy_(x)


def _contrary(kind: type) -> type:
    """Numbers that compute as usual, but answer every comparison wrongly."""

    def computing(name: str) -> Callable[..., Any]:
        def method(self: Any, *others: Any) -> Any:
            result = getattr(kind, name)(self, *others)
            return _CONTRARY[type(result)](result) if type(result) in _CONTRARY else result

        return method

    def comparing(name: str) -> Callable[..., Any]:
        def method(self: Any, other: Any) -> Any:
            is_number = isinstance(other, int | float)
            return not getattr(operator, name)(kind(self), other) if is_number else NotImplemented

        return method

    arithmetic = [
        f"__{side}{name}__" for name in ("add", "sub", "mul", "mod", "floordiv", "truediv") for side in ("", "r")
    ]
    methods = {name: computing(name) for name in arithmetic}
    methods |= {f"__{name}__": comparing(name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
    return type(kind.__name__, (kind,), methods | {"__bool__": lambda self: kind(self) == 0, "__hash__": kind.__hash__})


_CONTRARY = {kind: _contrary(kind) for kind in (int, float)}


def other_pasts(first: Any, second: Any) -> list[Any]:
    """For a value that went from `first` to `second` in one call: what it might be, or decide, many calls later."""
    if type(second) in _CONTRARY and type(first) in _CONTRARY and first != second:
        later = [type(second)(_MANY_CALLS - shift) for shift in (0, 1)]
        return [*later, _CONTRARY[type(second)](first)]
    if type(second) in (list, collections.deque) and type(first) is type(second) and len(first) < len(second):
        longer = second.copy()
        longer.extend([second[-1]] * _LONG_HISTORY)
        return [longer]
    return []
