"""Samples that the database lacks: each elementwise op and reduction on all the awkward values of a dtype at once."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, ReductionOpInfo, SampleInput, UnaryUfuncInfo

KINDS = (UnaryUfuncInfo, BinaryUfuncInfo, ReductionOpInfo)
_FINITE = [0.0, -0.0, 1.0, -1.0, 0.5, -0.3, 2.0, -2.5, 3.0, 1e-3, 11.25, -30.5]


def _values(dtype: torch.dtype) -> torch.Tensor:
    if dtype.is_complex:  # eager's own vector and scalar code disagree on complex infinities
        return torch.tensor([complex(a, b) for a in _FINITE[:8] for b in (0.0, -1.5, 0.25)]).to(dtype)
    if dtype.is_floating_point:
        return torch.tensor([*_FINITE, 200.5, math.inf, -math.inf, math.nan], dtype=dtype)
    if dtype == torch.bool:
        return torch.tensor([False, True])
    limits = torch.iinfo(dtype)
    values = [0, 1, -1, 2, 3, -7, 8, 64, 100, limits.max, limits.min + 1]  # the lowest over -1 ends eager's process
    return torch.tensor([value for value in values if value >= limits.min], dtype=dtype)


def samples(op: Any, dtype: torch.dtype) -> Iterator[SampleInput]:
    values = _values(dtype)
    if isinstance(op, UnaryUfuncInfo):
        usual, *_ = op.sample_inputs("cpu", dtype, set_seed=False)
        yield SampleInput(values, args=usual.args, kwargs=usual.kwargs)
    elif isinstance(op, ReductionOpInfo):
        rows = torch.stack([values, values.roll(1), values.roll(3)], 1)
        args, kwargs = next(op.generate_args_kwargs(rows, dim=1))
        yield SampleInput(rows, args=args, kwargs={"dim": 1, **kwargs})
    else:
        kwargs = op.sample_kwargs("cpu", dtype, values)[0]
        is_exact = not (dtype.is_floating_point or dtype.is_complex)
        others = values[1:] if is_exact and op.rhs_make_tensor_kwargs.get("exclude_zero") else values
        if "polynomial" in op.name:  # its time grows with the degree
            others = torch.tensor([0, 1, 2, 5, 9]).to(dtype)
        yield SampleInput(values[:, None], args=(others,), kwargs=kwargs)
        if op.supports_rhs_python_scalar:
            yield SampleInput(values, args=(3 if is_exact else 0.3,), kwargs=kwargs)
