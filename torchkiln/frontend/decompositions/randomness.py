"""Every distribution in terms of `random_bits`, which frontend/generator.py later computes from the generator state."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from torchkiln.frontend.decompositions import decomposition
from torchkiln.frontend.tracing.control_flow import while_loop
from torchkiln.frontend.tracing.generator import random_bits

aten = torch.ops.aten


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _bits63(size: Any) -> Tensor:
    return ((random_bits(size).long() & 0x7FFFFFFF) << 32) | (random_bits(size).long() & 0xFFFFFFFF)


def _uniform(size: Any, dtype: torch.dtype) -> Tensor:
    """In [0, 1), with as many random digits as `dtype` holds exactly."""
    if dtype.is_complex:
        return torch.complex(_uniform(size, dtype.to_real()), _uniform(size, dtype.to_real()))
    digits = 1 - round(math.log2(torch.finfo(dtype).eps))
    bits = random_bits(size) if digits < 32 else _bits63(size)
    return ((bits & (2**digits - 1)).to(_wide(dtype)) * 2.0**-digits).to(dtype)


def _exponential(size: Any, dtype: torch.dtype) -> Tensor:
    """Above zero, with rate 1, in at least single precision."""
    return -torch.log1p(-_uniform(size, _wide(dtype)).clamp(min=torch.finfo(_wide(dtype)).eps / 4))


def _normal(size: Any, dtype: torch.dtype) -> Tensor:
    if dtype.is_complex:
        return torch.complex(_normal(size, dtype.to_real()), _normal(size, dtype.to_real())) * math.sqrt(0.5)
    return torch.sqrt(2 * _exponential(size, dtype)) * torch.cos(2 * math.pi * _uniform(size, _wide(dtype)))


def _integers(low: Any, high: Any, size: Any) -> Tensor:
    if isinstance(high - low, int) and high - low >= 2**63:
        return _bits63(size) + low
    return _bits63(size) % (high - low) + low


def _require(condition: Tensor, message: str) -> None:
    aten._assert_async.msg(condition.all(), message)


@decomposition(aten.rand.default, aten.rand.generator)
def rand(size: Any, *, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return _uniform(size, dtype or torch.get_default_dtype())


@decomposition(aten.rand_like)
def rand_like(x: Tensor, *, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return _uniform(x.shape, dtype or x.dtype)


@decomposition(aten.uniform)
def uniform(x: Tensor, low: float = 0.0, high: float = 1.0, **_: Any) -> Tensor:
    result = (_uniform(x.shape, x.dtype).to(_wide(x.dtype)) * (high - low) + low).to(x.dtype)
    return result if x.is_complex() else torch.where(result >= high, low, result)


@decomposition(aten.randn.default, aten.randn.generator)
def randn(size: Any, *, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return _normal(size, dtype or torch.get_default_dtype())


@decomposition(aten.randn_like)
def randn_like(x: Tensor, *, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return _normal(x.shape, dtype or x.dtype)


@decomposition(aten.normal_functional)
def normal_functional(x: Tensor, mean: float = 0.0, std: float = 1.0, **_: Any) -> Tensor:
    return _normal(x.shape, x.dtype) * std + mean


@decomposition(aten.normal)
def normal(mean: Any, std: Any = 1.0, size: Any = None, *, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    if isinstance(std, Tensor):
        _require(std >= 0, "normal expects all elements of std >= 0.0")
    if size is None:
        like = mean + std
        size, dtype = like.shape, like.dtype
    return _normal(size, dtype or torch.get_default_dtype()) * std + mean


@decomposition(aten.log_normal)
def log_normal(x: Tensor, mean: float = 1.0, std: float = 2.0, **_: Any) -> Tensor:
    return torch.exp(_normal(x.shape, x.dtype) * std + mean)


@decomposition(aten.exponential)
def exponential(x: Tensor, rate: float = 1.0, **_: Any) -> Tensor:
    return _exponential(x.shape, x.dtype) / rate


@decomposition(aten.cauchy)
def cauchy(x: Tensor, median: float = 0.0, sigma: float = 1.0, **_: Any) -> Tensor:
    return median + sigma * torch.tan(math.pi * (_uniform(x.shape, _wide(x.dtype)) - 0.5))


@decomposition(aten.geometric)
def geometric(x: Tensor, p: float, **_: Any) -> Tensor:
    return torch.ceil(_exponential(x.shape, torch.float64) / -math.log1p(-p))


@decomposition(aten.randint)
def randint(*args: Any, **_: Any) -> Tensor:
    low, high, size = args if len(args) == 3 else (0, *args)
    return _integers(low, high, size)


@decomposition(aten.randint_like)
def randint_like(x: Tensor, *bounds: Any, **_: Any) -> Tensor:
    low, high = bounds if len(bounds) == 2 else (0, *bounds)
    return _integers(low, high, x.shape)


@decomposition(aten.random)
def random(x: Tensor, *bounds: Any, **_: Any) -> Tensor:
    low, high = bounds if len(bounds) == 2 else (0, *(bounds or (None,)))
    if high is None and x.is_floating_point():
        high = round(2 / torch.finfo(x.dtype).eps) + 1
    elif high is None:
        high = 2 if x.dtype == torch.bool else torch.iinfo(x.dtype).max + 1
    return _integers(low, high, x.shape)


@decomposition(aten.randperm)
def randperm(count: Any, **_: Any) -> Tensor:
    return _bits63([count]).argsort()


@decomposition(aten.bernoulli)
def bernoulli(x: Tensor, p: Any = None, **_: Any) -> Tensor:
    p = x if p is None else p
    if isinstance(p, Tensor):
        _require((p >= 0) & (p <= 1), "bernoulli expects all probabilities to be between 0 and 1")
    return _uniform(x.shape, torch.float32) < p


@decomposition(aten.native_dropout)
def native_dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False or p == 0:
        return x, torch.ones_like(x, dtype=torch.bool)
    kept = _uniform(x.shape, torch.float32) >= p
    return x * kept * (0.0 if p == 1 else 1 / (1 - p)), kept


@decomposition(aten.scaled_dot_product_attention)
def attention_with_dropout(
    query: Tensor, key: Tensor, value: Tensor, mask: Any = None, dropout_p: float = 0.0, *args: Any, **kwargs: Any
) -> Any:
    if dropout_p == 0:
        return NotImplemented
    return aten.scaled_dot_product_attention.default.decompose(query, key, value, mask, dropout_p, *args, **kwargs)


@decomposition(aten.multinomial)
def multinomial(weights: Tensor, count: int, replacement: bool = False, **_: Any) -> Tensor:
    _require(weights.isfinite() & (weights >= 0), "probability tensor contains either `inf`, `nan` or element < 0")
    _require(weights.sum(-1) > 0, "invalid multinomial distribution (sum of probabilities <= 0)")
    if replacement and count > 1:
        totals = weights.double().cumsum(-1)
        draws = _uniform((*weights.shape[:-1], count), torch.float64)
        return torch.searchsorted(totals / totals[..., -1:], draws, right=True)
    # The first arrivals among exponential clocks are a sample without replacement.
    speeds = weights / _exponential(weights.shape, weights.dtype)
    return speeds.argmax(-1, keepdim=True) if count == 1 else speeds.topk(count).indices


def _by_rejection(propose: Any, parameter: Tensor, is_settled: Tensor) -> Tensor:
    """Calls `propose(parameter)`, which gives samples and which of them to accept, until each element has one."""

    def attempt(result: Tensor, done: Tensor, parameter: Tensor) -> tuple[Tensor, Tensor]:
        sample, accepted = propose(parameter)
        return torch.where(done, result, sample), done | accepted

    return while_loop(lambda _, done, __: ~done.all(), attempt, (parameter, is_settled), (parameter,))[0]


@decomposition(aten._standard_gamma)
def standard_gamma(concentration: Tensor, *_: Any, **__: Any) -> Tensor:
    """Marsaglia and Tsang's method."""

    def propose(alpha: Tensor) -> tuple[Tensor, Tensor]:
        d = torch.where(alpha < 1, alpha + 1, alpha) - 1 / 3
        x = _normal(alpha.shape, alpha.dtype)
        v = (1 + x / torch.sqrt(9 * d)) ** 3
        accepted = (v > 0) & (-_exponential(alpha.shape, alpha.dtype) < x * x / 2 + d * (1 - v + v.log()))
        boost = torch.where(alpha < 1, torch.exp(-_exponential(alpha.shape, alpha.dtype) / alpha), 1.0)
        return d * v * boost, accepted

    alpha = concentration.double()
    samples = _by_rejection(propose, alpha, ~(alpha.isfinite() & (alpha > 0)))
    return samples.clamp(min=torch.finfo(concentration.dtype).tiny)


@decomposition(aten._sample_dirichlet)
def sample_dirichlet(concentration: Tensor, *_: Any, **__: Any) -> Tensor:
    gammas, limits = standard_gamma(concentration.double()), torch.finfo(concentration.dtype)
    return (gammas / gammas.sum(-1, keepdim=True)).clamp(limits.tiny, 1 - limits.eps / 2)


@decomposition(aten.poisson)
def poisson(rates: Tensor, *_: Any, **__: Any) -> Tensor:
    """Counts arrivals for rates below 10, and uses Hoermann's transformed rejection for the others."""
    _require(rates >= 0, "invalid Poisson rate, expected rate to be non-negative")
    rates = rates.double()
    is_small = rates < 10

    def propose(rate: Tensor) -> tuple[Tensor, Tensor]:
        b = 0.931 + 2.53 * rate.sqrt()
        a = 0.02483 * b - 0.059
        u, v = _uniform(rate.shape, rate.dtype) - 0.5, _uniform(rate.shape, rate.dtype)
        margin = 0.5 - u.abs()
        count = torch.floor((2 * a / margin + b) * u + rate + 0.43)
        bound = torch.log(v * (1.1239 + 1.1328 / (b - 3.4)) / (a / (margin * margin) + b))
        is_inside = (margin >= 0.07) & (v <= 0.9277 - 3.6224 / (b - 2))
        return count, is_inside | ((count >= 0) & (bound <= count * rate.log() - rate - torch.lgamma(count + 1)))

    def arrive(count: Tensor, time_left: Tensor) -> tuple[Tensor, Tensor]:
        time_left = time_left - _exponential(count.shape, count.dtype)
        return count + (time_left > 0), time_left

    start = torch.zeros_like(rates), torch.where(is_small, rates, 0.0)
    counted = while_loop(lambda _, time_left: (time_left > 0).any(), arrive, start)[0]
    return torch.where(is_small, counted, _by_rejection(propose, rates, is_small | rates.isinf()))


@decomposition(aten.rrelu_with_noise_functional)
def rrelu(
    x: Tensor, noise: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False, *_: Any, **__: Any
) -> tuple[Tensor, Tensor]:
    if not training:
        return aten.leaky_relu(x, (lower + upper) / 2), noise
    slopes = torch.where(x <= 0, uniform(x, lower, upper), 1.0)
    return x * slopes, slopes
