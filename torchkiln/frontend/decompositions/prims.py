"""Takes the primitives in which PyTorch's reference decompositions end back to ATen."""

from __future__ import annotations

import math
from typing import Any

import torch

from torchkiln.frontend.decompositions import decomposition

aten = torch.ops.aten
prims = torch.ops.prims

_SAME_NAME = """abs acos acosh asin asinh atan atanh cos cosh bitwise_not ceil conj_physical digamma erf erfc exp expm1
exp2 floor imag isfinite lgamma log log1p log2 log10 real reciprocal neg round rsqrt sign signbit sin sinh sqrt tan tanh
trunc add atan2 bitwise_and bitwise_or bitwise_xor eq fmax fmin fmod gcd ge gt hypot igamma igammac le lt maximum
minimum mul ne nextafter pow remainder sub where frexp""".split()  # noqa: SIM905
_RENAMED = {
    "bessel_i0": "i0",
    "bessel_i0e": "special_i0e",
    "bessel_i1": "special_i1",
    "bessel_i1e": "special_i1e",
    "bessel_j0": "special_bessel_j0",
    "bessel_j1": "special_bessel_j1",
    "spherical_bessel_j0": "special_spherical_bessel_j0",
    "erf_inv": "erfinv",
    "erfcx": "special_erfcx",
    "ndtri": "special_ndtri",
    "zeta": "special_zeta",
    "shift_left": "bitwise_left_shift",
    "shift_right_arithmetic": "bitwise_right_shift",
}


def _as_tensors(operands: tuple[Any, ...]) -> list[torch.Tensor]:
    """Operands of a primitive share one dtype, which that of the last tensor shows even for `where`."""
    tensors = [operand for operand in operands if isinstance(operand, torch.Tensor)]
    dtype = tensors[-1].dtype
    return [x if isinstance(x, torch.Tensor) else torch.scalar_tensor(x, dtype=dtype) for x in operands]


def _forward_to(name: str) -> Any:
    def forward(*operands: Any) -> Any:
        return getattr(aten, name)(*_as_tensors(operands))

    return forward


for _prim, _name in ({name: name for name in _SAME_NAME} | _RENAMED).items():
    decomposition(getattr(prims, _prim))(_forward_to(_name))


@decomposition("prims.fma.default")
def fused_multiply_add(a: Any, b: Any, c: Any) -> torch.Tensor:
    """Dynamo's form of `addcmul_` and `add_` with a factor. It defines the op only once it needs it."""
    return a * b + c


@decomposition(prims.div)
def div(a: Any, b: Any) -> torch.Tensor:
    a, b = _as_tensors((a, b))
    return a / b if a.is_floating_point() or a.is_complex() else torch.div(a, b, rounding_mode="trunc")


@decomposition(prims.convert_element_type)
def convert_element_type(a: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return a.to(dtype)


@decomposition(prims.clone, prims.view_of, prims.device_put, prims.copy_strided)
def identity(a: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
    return a


@decomposition(prims.broadcast_in_dim)
def broadcast_in_dim(a: torch.Tensor, shape: list[int], dimensions: list[int]) -> torch.Tensor:
    sizes = dict(zip(dimensions, a.shape, strict=True))
    return a.reshape([sizes.get(axis, 1) for axis in range(len(shape))]).expand(shape)


@decomposition(prims.collapse_view, prims.collapse)
def collapse(a: torch.Tensor, start: int, end: int) -> torch.Tensor:
    return a.reshape([*a.shape[:start], math.prod(a.shape[start : end + 1]), *a.shape[end + 1 :]])


@decomposition(prims.split_dim)
def split_dim(a: torch.Tensor, dim: int, outer_length: int) -> torch.Tensor:
    return a.reshape([*a.shape[:dim], outer_length, a.shape[dim] // outer_length, *a.shape[dim + 1 :]])


@decomposition(prims.squeeze)
def squeeze(a: torch.Tensor, dimensions: list[int]) -> torch.Tensor:
    return a.reshape([size for axis, size in enumerate(a.shape) if axis not in dimensions])


@decomposition(prims.iota)
def iota(length: int, *, start: int, step: int, dtype: torch.dtype, **_: Any) -> torch.Tensor:
    return (torch.arange(length) * step + start).to(dtype)


@decomposition(prims.fill)
def fill(a: torch.Tensor, value: Any) -> torch.Tensor:
    return torch.full(a.shape, value, dtype=a.dtype)


@decomposition(prims.empty_strided, prims.empty_permuted)
def empty(shape: list[int], _layout: list[int], *, dtype: torch.dtype, **_: Any) -> torch.Tensor:
    return torch.full(shape, 0, dtype=dtype)


@decomposition(prims.sum)
def sum_(a: torch.Tensor, dims: list[int], *, output_dtype: torch.dtype | None = None) -> torch.Tensor:
    return a.sum(dims, dtype=output_dtype or a.dtype) if dims else a


@decomposition(prims.prod)
def prod(a: torch.Tensor, dims: list[int], *, output_dtype: torch.dtype | None = None) -> torch.Tensor:
    for dim in sorted(dims, reverse=True):
        a = a.prod(dim, dtype=output_dtype or a.dtype)
    return a


@decomposition(prims.var)
def var(a: torch.Tensor, dims: list[int], correction: float | None = 1, **_: Any) -> torch.Tensor:
    count = math.prod(a.shape[dim] for dim in dims)
    deviation = (a - a.sum(dims, keepdim=True) / count).abs()
    return (deviation * deviation).sum(dims) / torch.sym_max(count - (1 if correction is None else correction), 0)


decomposition(prims.amax)(lambda a, dims, **_: a.amax(dims) if dims else a)
decomposition(prims.amin)(lambda a, dims, **_: a.amin(dims) if dims else a)
decomposition(prims.transpose)(lambda a, permutation: a.permute(permutation))
decomposition(prims.reshape)(lambda a, shape: a.reshape(shape))
decomposition(prims.rev)(lambda a, dims: a.flip(dims))
decomposition(prims.cat)(lambda tensors, dim: torch.cat(tensors, dim))
decomposition(prims.conj)(lambda a: a.conj_physical())
