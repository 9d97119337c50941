"""Other arguments and other pasts than the example's, with which hidden state shows."""

from __future__ import annotations

import collections
import itertools
import operator
from collections.abc import Callable
from typing import Any

import torch

from torchkiln.frontend.proof.differences import is_equal
from torchkiln.frontend.proof.sandbox import has_memory
from torchkiln.frontend.torch_internals import pytree
from torchkiln.frontend.tracing.strides import copy_with_layout

_MANY_CALLS = 100_800  # past most warm-ups and a multiple of most periods, yet small enough to be a size
_LIES = 64
_ARITHMETIC = ("add", "sub", "mul", "mod", "floordiv", "truediv")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_LONG_HISTORY = 2000
_HUGE = 1e15


def _lacks_arithmetic(x: torch.Tensor) -> bool:
    return x.dtype is torch.complex32 or (x.dtype.itemsize == 1 and x.is_floating_point())


def varied(arguments: Any, first_turn: int, boldness: int, tells_apart: bool = False) -> Any:
    """At a boldness of 2 values change within their sign and range, at 1 they change places, at 0 they stay.

    With `tells_apart`, equal tensors come out different.
    """
    generator, turns = torch.Generator().manual_seed(first_turn), itertools.count(first_turn)

    def vary(x: torch.Tensor) -> torch.Tensor:
        if not (boldness and has_memory(x) and x.numel()) or _lacks_arithmetic(x):
            return x
        turn = next(turns) if tells_apart else first_turn
        new = x.detach().flatten().roll(turn).view(x.shape)
        is_uniform = is_equal(new, x)
        if boldness > 1 and (x.is_floating_point() or x.is_complex()):
            noise = torch.rand(x.shape, generator=generator) / 2
            new = x.detach() * (1 - noise) if x.any() else noise
        elif boldness > 1 and is_uniform and x.dtype in (torch.int32, torch.int64):
            new = (x + turn) % (x.clamp(min=1) + 1)
        return torch.empty_like(x).copy_(new).requires_grad_(x.requires_grad)

    return pytree.tree_map_only(torch.Tensor, vary, arguments)


def tamed(arguments: Any) -> Any:
    """Without the NaNs and huge numbers of a `torch.empty`, on which the order of a sum decides what overflows."""

    def tame(x: torch.Tensor) -> torch.Tensor:
        if not (has_memory(x) and x.is_floating_point()) or _lacks_arithmetic(x):
            return x
        is_wild = ~(x.abs() < min(_HUGE, torch.finfo(x.dtype).max)) & ~x.isneginf()
        return (
            copy_with_layout(x.detach()).masked_fill_(is_wild, 0).requires_grad_(x.requires_grad)
            if is_wild.any()
            else x
        )

    return pytree.tree_map_only(torch.Tensor, tame, arguments)


def relaid(x: torch.Tensor) -> torch.Tensor:
    """The same values with the axes in reverse order in memory, gaps between them, and an offset; or else dense."""
    if not x.is_contiguous() or x.storage_offset():
        return x.clone(memory_format=torch.contiguous_format)
    axes = list(reversed(range(x.dim())))
    return x.new_zeros((*reversed(x.shape), 2))[..., 1].permute(axes).copy_(x)


def _contrary(number: int | float) -> Any:
    """It computes as usual, but answers comparisons wrongly: only so many, or a loop on it might never end."""
    lies = iter(range(_LIES))

    def computing(kind: type, name: str) -> Callable[..., Any]:
        def method(self: Any, other: Any) -> Any:
            result = getattr(kind, name)(self, other)
            return classes[type(result)](result) if type(result) in classes else result

        return method

    def comparing(kind: type, test: Callable[..., Any]) -> Callable[..., Any]:
        def method(self: Any, other: Any = 0) -> Any:
            if not isinstance(other, int | float):
                return NotImplemented
            return test(kind(self), other.real) != (next(lies, None) is not None)

        return method

    def class_of(kind: type) -> type:
        methods = {
            f"__{side}{name}__": computing(kind, f"__{side}{name}__") for name in _ARITHMETIC for side in ("", "r")
        }
        methods |= {f"__{name}__": comparing(kind, getattr(operator, name)) for name in _COMPARISONS}
        return type(
            kind.__name__, (kind,), methods | {"__bool__": comparing(kind, operator.ne), "__hash__": kind.__hash__}
        )

    classes = {kind: class_of(kind) for kind in (int, float)}
    return classes[type(number)](number)


def other_pasts(first: Any, second: Any) -> list[Any]:
    """For a value that went from `first` to `second` in one call: what it might be, or decide, many calls later."""
    if type(first) in (int, float) and type(second) in (int, float) and first != second:
        return [type(second)(_MANY_CALLS), type(second)(_MANY_CALLS - 1), _contrary(first)]
    if type(second) in (list, collections.deque) and type(first) is type(second) and len(first) < len(second):
        longer = second.copy()
        longer.extend([second[-1]] * _LONG_HISTORY)
        return [longer]
    return []
