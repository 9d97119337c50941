"""Holds a result against eager's."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch

# (rtol, atol). Ours and eager's sums run in different orders, so these are wider than one rounding.
TOLERANCES = {
    torch.float16: (2e-3, 2e-3),
    torch.bfloat16: (1.6e-2, 1.6e-2),
    torch.float32: (1e-4, 1e-5),
    torch.complex64: (1e-4, 1e-5),
    torch.float64: (1e-9, 1e-10),
    torch.complex128: (1e-9, 1e-10),
}


def assert_same(actual: Any, expected: Any, *, rtol: float | None = None, atol: float | None = None, at="result"):
    """Compares structure, dtypes, shapes and values. Integers and bools must be equal, and NaN equals NaN."""
    if isinstance(expected, torch.Tensor):
        assert isinstance(actual, torch.Tensor), f"{at}: expected a tensor, got {type(actual)}"
        default_rtol, default_atol = TOLERANCES.get(expected.dtype, (0, 0))
        is_inexact = expected.dtype in TOLERANCES
        torch.testing.assert_close(
            actual,
            expected.detach(),
            rtol=rtol if is_inexact and rtol is not None else default_rtol,
            atol=atol if is_inexact and atol is not None else default_atol,
            equal_nan=True,
            msg=lambda text: f"{at}: {text}",
        )
    elif isinstance(expected, Mapping):
        assert list(actual.keys()) == list(expected.keys()), at
        for key in expected:
            assert_same(actual[key], expected[key], rtol=rtol, atol=atol, at=f"{at}[{key!r}]")
    elif dataclasses.is_dataclass(expected):
        assert type(actual) is type(expected), at
        assert_same(vars(actual), vars(expected), rtol=rtol, atol=atol, at=at)
    elif isinstance(expected, tuple | list):
        assert isinstance(actual, list if isinstance(expected, list) else tuple), f"{at}: got {type(actual)}"
        assert len(actual) == len(expected), at
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same(*pair, rtol=rtol, atol=atol, at=f"{at}[{index}]")
    elif isinstance(expected, float):
        assert isinstance(actual, float), f"{at}: got {type(actual)}"
        assert_same(torch.tensor(actual), torch.tensor(expected), rtol=rtol, atol=atol, at=at)
    else:
        assert (type(actual), actual) == (type(expected), expected), f"{at}: {actual!r} is not {expected!r}"
