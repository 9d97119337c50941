"""Layers that hold their weight as integer codes or in 16 bits, and widen it when it is read.

The compiler recognises the widening by its arithmetic, and keeps the codes narrow.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

_WIDENED_AT_ONCE = 1 << 19  # weights
_LEAST_ROWS = 64


class Codes(NamedTuple):
    """A weight is code * scale + offset. int8 has a scale for each row; int4 has both for each group."""

    codes: Tensor  # int8 or 16-bit floats [rows, columns], or uint8 from 0 to 15 [rows, groups, group size]
    scales: Tensor | None = None
    offsets: Tensor | None = None


class _Narrow(nn.Module):
    def widened(self, codes: Tensor, scales: Tensor | None, offsets: Tensor | None = None) -> Tensor:
        if scales is None:
            return codes.to(self.like.dtype)
        if offsets is None:
            return (codes.float() * scales).to(self.like.dtype)
        return (codes.float() * scales.float() + offsets.float()).flatten(1).to(self.like.dtype)

    @property
    def weight(self) -> Tensor:
        return self.widened(self.codes, self.scales, self.offsets)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """pickle cannot name a class that `_narrow_class` made."""
        return _blank, (self.float_class,), self.__dict__


class NarrowLinear(_Narrow, nn.Linear):
    float_class = nn.Linear

    def forward(self, input: Tensor) -> Tensor:
        """In eager, a few rows are widened at a time. That keeps them in the cache, and is several times as fast."""
        is_traced = torch.compiler.is_compiling() or type(self.codes) is not Tensor or type(input) is not Tensor
        if is_traced or self.codes.numel() <= 2 * _WIDENED_AT_ONCE:
            return nn.functional.linear(input, self.weight, self.bias)
        rows, results = max(_WIDENED_AT_ONCE // self.in_features, _LEAST_ROWS), []
        for start in range(0, self.out_features, rows):
            whole = self.codes, self.scales, self.offsets, self.bias
            *weight, bias = (None if each is None else each[start : start + rows] for each in whole)
            results.append(nn.functional.linear(input, self.widened(*weight), bias))  # type: ignore[arg-type]
        return torch.cat(results, -1)


class NarrowEmbedding(_Narrow, nn.Embedding):
    float_class = nn.Embedding

    def forward(self, input: Tensor) -> Tensor:
        scales = None if self.scales is None else nn.functional.embedding(input, self.scales)
        return self.widened(nn.functional.embedding(input, self.codes), scales)


@functools.cache
def _narrow_class(float_class: Any) -> type:
    """A subclass, such as an embedding that scales its rows, keeps its own methods."""
    narrow = NarrowLinear if issubclass(float_class, nn.Linear) else NarrowEmbedding
    if float_class is narrow.float_class:
        return narrow
    return type(f"Narrow{float_class.__name__}", (float_class, narrow), {"float_class": float_class})


def _blank(float_class: Any) -> Any:
    return object.__new__(_narrow_class(float_class))


def make_narrow(layer: nn.Module, codes: Codes) -> None:
    """Replaces the weight of a linear layer or an embedding. Layers that are given the same codes share them."""
    layer.register_buffer("like", layer.weight.new_zeros(()), persistent=False)  # follows `model.to(dtype)`
    del layer.weight
    layer.__class__ = _narrow_class(layer.__class__)
    for name, tensor in codes._asdict().items():
        layer.register_buffer(name, tensor)
