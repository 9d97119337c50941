"""How far rounding can move a model's results: each op is run on operands that are off by a few last places."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import torch

from torchkiln.frontend import torch_internals
from torchkiln.frontend.proof.sandbox import SUMMING, OpWatch, Sandbox, has_memory
from torchkiln.frontend.torch_internals import OpOverload, pytree, schema, storage_id
from torchkiln.frontend.tracing.mutation import written_arguments

_NOISE = torch.rand(4099, generator=torch.Generator().manual_seed(0), dtype=torch.float64, device="cpu") * 2 - 1
# The last place that counts. Special functions of float64 agree with eager's to about nine digits.
_LAST_PLACE = {torch.float64: 1e-9, torch.complex128: 1e-9}
_F32_LAST_PLACE, _BF16_LAST_PLACE = 2.0**-23, 2.0**-7
_INEXACT_ON_WHOLE_NUMBERS = re.compile(f"{SUMMING.pattern}|linalg|fft|^var|^std|pool|upsample")
# The signs of eigenvectors and singular vectors are free, and eager has only six digits of these special functions.
_ALWAYS_FREE = re.compile("linalg_(eigh|svd)|special_(airy|bessel)")
_FREE_AMONG_EQUALS = ("topk", "kthvalue", "sort", "mode", "median", "nanmedian")


class RoundedOtherwise(OpWatch):
    """`places` is how many last places an operand may be off; its sign mirrors the noise."""

    def __init__(self, sandbox: Sandbox, places: int, multiplies_in_bf16: bool) -> None:
        super().__init__(sandbox)
        self._places, self._multiplies_in_bf16 = places, multiplies_in_bf16
        self._start = 0
        self.had_a_choice = False  # whether an op had several right answers, of which eager's is only one

    def run(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if not isinstance(func, OpOverload) or func.is_view or func is torch.ops.aten._unsafe_view.default:
            return super().run(func, args, kwargs)
        name = torch_internals.base_name(func)
        self.had_a_choice |= bool(_ALWAYS_FREE.search(name)) or (
            name in _FREE_AMONG_EQUALS and _chooses_among_equals(func, args, kwargs)
        )
        written = {storage_id(tensor) for tensor in written_arguments(func, args, kwargs) if has_memory(tensor)}

        def moved(x: torch.Tensor) -> torch.Tensor:
            is_float = (x.is_floating_point() or x.is_complex()) and x.itemsize > 1 and x.dtype is not torch.complex32
            return self._moved(x, name) if is_float and has_memory(x) and storage_id(x) not in written else x

        return super().run(func, *pytree.tree_map_only(torch.Tensor, moved, (args, kwargs)))

    def _moved(self, x: torch.Tensor, op: str) -> torch.Tensor:
        least = _BF16_LAST_PLACE if self._multiplies_in_bf16 and SUMMING.search(op) else 2 * torch.finfo(x.dtype).eps
        size = max(abs(self._places) * _LAST_PLACE.get(x.dtype, _F32_LAST_PLACE), least)
        self._start = (self._start + 977) % len(_NOISE)
        factors = (1 + _NOISE.roll(self._start) * (size if self._places > 0 else -size)).to(x.dtype)
        moved = x * factors.repeat(-(-x.numel() // len(factors)))[: x.numel()].view(x.shape)
        stays = ~moved.isfinite()
        if not (x.is_complex() or _INEXACT_ON_WHOLE_NUMBERS.search(op)):  # A whole number is often a count or an index.
            stays |= x == x.round()
        return torch.empty_like(x).copy_(torch.where(stays, x, moved))


def _chooses_among_equals(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    declared = schema(op).arguments
    given = {each.name: each.default_value for each in declared} | dict(zip((x.name for x in declared), args)) | kwargs
    if given.get("stable") or given.get("dim") is None or not args[0].dim():
        return False
    if given.get("sorted") is False:
        return True
    line = args[0].sort(given["dim"]).values.movedim(given["dim"], 0)
    return bool(((line[1:] == line[:-1]) | (line[1:].isnan() & line[:-1].isnan())).any())
