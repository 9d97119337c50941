"""How far one result is from another."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from torchkiln.common.arrays import dtype_name

# Shares of a tensor's largest magnitude: room for sums taken in another order.
_TOLERANCES = {"float64": 1e-9, "complex128": 1e-9, "float16": 1e-2, "bfloat16": 5e-2}
_F32_TOLERANCE = 1e-4
_PIECE = 1 << 17  # elements that are compared at a time, so that they stay in a cache


@dataclass(frozen=True)
class Difference:
    name: str
    max_error: float  # infinite if shapes, dtypes, NaNs or infinities differ
    relative_error: float  # as a share of the largest magnitude in eager's tensor
    ok: bool

    def __str__(self) -> str:
        verdict = "agrees" if self.ok else "DIFFERS"
        return f"{self.name}: {verdict}, largest error {self.max_error:.3g} ({self.relative_error:.3g} relative)"


def is_equal(a: torch.Tensor, b: torch.Tensor) -> bool:
    """`torch.equal` has no kernel for 8-bit floats or complex32."""
    return a.shape == b.shape and bool((a == b).all())


def usual_tolerance(expected: Any) -> float:
    return (
        _TOLERANCES.get(dtype_name(expected), _F32_TOLERANCE) if isinstance(expected, torch.Tensor) else _F32_TOLERANCE
    )


def difference(name: str, actual: Any, expected: Any, tolerance: float | None = None) -> Difference:
    if not all(isinstance(x, torch.Tensor | np.ndarray | int | float) for x in (actual, expected)):
        is_same = type(actual) is type(expected) and actual == expected
        return Difference(name, 0.0, 0.0, True) if is_same else Difference(name, math.inf, math.inf, False)
    actual, expected = (
        torch.tensor(x, dtype=torch.float64) if isinstance(x, float) else torch.as_tensor(x).detach().to_dense()
        for x in (actual, expected)
    )
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        return Difference(name, math.inf, math.inf, False)
    is_exact = not (expected.is_floating_point() or expected.is_complex())
    if tolerance is None or is_exact:
        tolerance = 0 if is_exact else usual_tolerance(expected)
    pieces = list(zip(actual.flatten().split(_PIECE), expected.flatten().split(_PIECE), strict=True))
    error = max((_largest_error(*pair) for pair in pieces if not is_equal(*pair)), default=None)
    if error is None:
        return Difference(name, 0.0, 0.0, True)
    relative = error / (max(_widened(each).abs().nan_to_num(0, 0).max().item() for _, each in pieces) or 1)
    return Difference(name, error, relative, not is_exact and relative <= tolerance)


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def _largest_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    actual, expected = _widened(actual), _widened(expected)
    errors = (actual - expected).abs()
    if math.isfinite(largest := errors.max().item()):
        return largest
    same = (actual == expected) | (actual.isnan() & expected.isnan())
    return errors.masked_fill(same, 0).nan_to_num(math.inf, math.inf).max().item()
