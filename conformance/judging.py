"""Whether a result is eager's."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import mpmath
import torch

from conformance.cases import Sample
from conformance.comparing import TOLERANCES, assert_same

_WIDER = {dtype: torch.complex128 if dtype.is_complex else torch.float64 for dtype in TOLERANCES}

# Even in float64, eager has only about six digits of these, so their exact values come from elsewhere.
_ROUGH_IN_EAGER = {
    "special.airy_ai": mpmath.airyai,
    **{f"special.bessel_j{order}": functools.partial(mpmath.besselj, order) for order in (0, 1)},
    **{f"special.bessel_y{order}": functools.partial(mpmath.bessely, order) for order in (0, 1)},
}


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(_WIDER.get(tensor.dtype, tensor.dtype))


def _singular(sample: Sample, results: list[Any]) -> list[Any]:
    u, s, v, *rest = results
    if not u.numel() or not v.numel():
        return results
    v, k = v if sample.case.op == "svd" else v.mH, s.shape[-1]
    return [s, (u[..., :k] * s.unsqueeze(-2)) @ v[..., :k].mH, u.mH @ u, v.mH @ v, *rest]


def _eigen(sample: Sample, results: list[Any]) -> list[Any]:
    values, vectors, *rest = results
    return [values, (vectors * values.unsqueeze(-2)) @ vectors.mH, vectors.mH @ vectors, *rest]


def _unordered_eigen(sample: Sample, results: list[Any]) -> list[Any]:
    values, *rest = results
    if sample.case.op == "linalg.eig":
        vectors = rest.pop(0)
        rest += [
            (vectors * values.unsqueeze(-2)) @ torch.linalg.inv(vectors),
            torch.linalg.vector_norm(vectors, dim=-2),
        ]
    return [values.gather(-1, (values.real + 0.3 * values.imag).argsort()), *rest]


def _tied(dim_place: int) -> Callable[[Sample, list[Any]], list[Any]]:
    """Among equal values any may be chosen, so indices are judged by the values that they point at."""

    def canonical(sample: Sample, results: list[Any]) -> list[Any]:
        x, args, kwargs = sample.arguments(sample.tensors)
        if len(results) != 2 + len(sample.tensors) or not x.dim():
            return results
        values, indices, *rest = results
        dim = kwargs.get("dim", args[dim_place] if len(args) > dim_place else -1)
        if indices.dim() < x.dim():
            values, indices = values.unsqueeze(dim), indices.unsqueeze(dim)
        chosen = [values, x.gather(dim, indices)]
        if sample.case.op == "topk" and not kwargs.get("sorted", args[3] if len(args) > 3 else True):
            chosen = [each.sort(dim).values for each in chosen]
        return [*chosen, (indices.sort(dim).values.diff(dim=dim) == 0).any(), *rest]

    return canonical


# For results that are only defined up to signs, order or ties: what all right answers have in common.
_CANONICAL = {
    "svd": _singular,
    "linalg.svd": _singular,
    "linalg.eigh": _eigen,
    "linalg.eig": _unordered_eigen,
    "linalg.eigvals": _unordered_eigen,
    "topk": _tied(1),
    "kthvalue": _tied(1),
    "median": _tied(0),
    "nanmedian": _tied(0),
    "mode": _tied(0),
}


def _canonical(sample: Sample, results: list[Any]) -> list[Any]:
    rule = _CANONICAL.get(sample.case.op)
    return rule(sample, results) if rule and sample.case.suite != "gradients" else results


def _as_near_as_eager(actual: torch.Tensor, expected: torch.Tensor, exact: torch.Tensor) -> bool:
    """Where a sum cancels, eager's own rounding errors exceed any fixed tolerance. Ours may be 4 times its largest."""
    rtol, atol = TOLERANCES.get(expected.dtype, TOLERANCES[torch.float16])
    actual, expected, exact = _widened(actual), _widened(expected), _widened(exact)
    errors = (expected - exact).abs()
    errors = errors[errors.isfinite()]
    slack = 4 * errors.max().item() if errors.numel() else 0
    near_exact = torch.isclose(actual, exact.to(actual.dtype), rtol, atol + slack, equal_nan=True)
    return bool((near_exact | torch.isclose(actual, expected, rtol, atol, equal_nan=True)).all())


def _kinds(results: list[Any]) -> list[Any]:
    return [(r.dtype, tuple(r.shape)) if isinstance(r, torch.Tensor) else type(r) for r in results]


def fault_in(sample: Sample, actual: list[Any], expected: list[Any], values_count: bool) -> str | None:
    """What is wrong with `actual`, if anything."""
    if _kinds(actual) != _kinds(expected):
        return f"gave {_kinds(actual)}, not {_kinds(expected)}"
    if not values_count:
        return None
    for place, (ours, theirs) in enumerate(zip(_canonical(sample, actual), _canonical(sample, expected))):
        try:
            if isinstance(ours, torch.Tensor) and ours.dtype == torch.complex32:
                rtol, atol = TOLERANCES[torch.float16]
                assert_same(ours.cfloat(), theirs.cfloat(), rtol=rtol, atol=atol)
            else:
                assert_same(ours, theirs, at=f"result {place}")
        except AssertionError as difference:
            if not _rounding_explains(sample, place, ours, theirs):
                return " ".join(str(difference).replace("Tensor-likes are not ", "not ").split())
    return None


def _rounding_explains(sample: Sample, place: int, ours: Any, theirs: Any) -> bool:
    if not isinstance(ours, torch.Tensor) or not (ours.is_floating_point() or ours.is_complex()):
        return False
    widened = [tensor.cdouble() if tensor.is_complex() else _widened(tensor) for tensor in sample.tensors]
    try:
        exact = _canonical(sample, sample.expected(widened))[place]
    except (RuntimeError, TypeError, ValueError):  # another argument names the narrow dtype
        return False
    if (function := _ROUGH_IN_EAGER.get(sample.case.op)) and sample.case.suite != "gradients":
        x = sample.tensors[0].to(theirs.dtype).double()
        true = x.where(x.isfinite() & exact.isfinite(), 1).apply_(lambda value: float(function(value)))
        exact = true.where(x.isfinite() & exact.isfinite(), exact)
    return _as_near_as_eager(*(x.cfloat() if x.dtype == torch.complex32 else x for x in (ours, theirs)), exact)
