"""The scans of recurrent layers, as one op whose graph does not grow with the length.

transformers writes each kind of scan as a function that loops in Python, and that every model with such a layer has
under one name. While a step runs, the functions here stand in for those.
"""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.activations import ACT2FN

from torchkiln.frontend import torch_patches

torch.library.define(
    "torchkiln::state_scan",
    "(Tensor state, Tensor query, Tensor key, Tensor value, Tensor decay, Tensor? rate) -> (Tensor, Tensor)",
)


@torch.library.impl("torchkiln::state_scan", "cpu")
def _scan(
    state: Tensor, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, rate: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Each token fades `state`, adds the outer product of its key and value, and reads the sum with its query.

    `state` is [batch, head, key feature, value feature], and the rest are [batch, token, head, ...]. The last two axes
    of `decay` broadcast to those of `state`. With a `rate`, this is the delta rule: a token adds only that share of
    what the state does not yet give for its key.
    """
    results = []
    for token in range(query.shape[1]):
        state, keys, added = state * decay[:, token], key[:, token, :, :, None], value[:, token]
        if rate is not None:
            added = (added - (state * keys).sum(-2)) * rate[:, token, :, None]
        state = state + keys * added[:, :, None]
        results.append((state * query[:, token, :, :, None]).sum(-2))
    return torch.stack(results, 1), state.contiguous()


@torch.library.register_fake("torchkiln::state_scan")
def _shapes(state: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return value.new_empty(value.shape), state.new_empty(state.shape)


def _for_each_head(shared: Tensor, heads: int) -> Tensor:
    return shared.float()[:, :, :, None].expand(-1, -1, -1, heads // shared.shape[2], -1).flatten(2, 3)


def _delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    initial_state: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, Tensor]:
    """`g` is the logarithm of the decay, for each head or for each of its key features."""
    dtype, heads, query, key = query.dtype, value.shape[2], query.float(), key.float()
    if use_qk_l2norm_in_kernel:
        query, key = (x * torch.rsqrt((x * x).sum(-1, keepdim=True) + 1e-6) for x in (query, key))
    query, key = _for_each_head(query * query.shape[-1] ** -0.5, heads), _for_each_head(key, heads)
    decay = g.float().exp().view(*g.shape, *[1] * (5 - g.dim()))
    result, state = torch.ops.torchkiln.state_scan(
        initial_state.float(), query, key, value.float(), decay, beta.float()
    )
    return result.to(dtype), state


def _state_space_by_head(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    *,
    D: Tensor,
    dt_bias: Tensor,
    dt_softplus: bool,
    initial_states: Tensor,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    **_: Any,
) -> tuple[Tensor, Tensor]:
    """Mamba 2's scan, in which a head has one decay."""
    dt = dt + dt_bias.to(dt.dtype)
    dt = F.softplus(dt) if dt_softplus else dt
    if dt_limit[0] > 0 or dt_limit[1] < math.inf or not dt_softplus:  # transformers limits only a prompt's steps.
        dt = torch.where(torch.full((), x.shape[1]) > 1, dt.clamp(*dt_limit), dt)
    x, dt, heads = x.float(), dt.float()[..., None], x.shape[2]
    query, key, decay = _for_each_head(C, heads), _for_each_head(B, heads), (A[:, None] * dt).exp()[..., None]
    result, state = torch.ops.torchkiln.state_scan(initial_states.float().mT, query, key, x * dt, decay, None)
    return result + D[..., None] * x, state.mT


def _state_space_by_element(
    module: Any, x: Tensor, dt: Tensor, B: Tensor, C: Tensor, gate: Tensor, cache: Any, **_: Any
) -> Tensor:
    """Mamba's scan, in which each element of the state has its own decay. `x`, `dt` and `gate` have tokens last."""
    bias, dtype, x, dt = module.dt_proj.bias, x.dtype, x.mT.float(), dt.mT.float()
    dt = F.softplus(dt if bias is None else dt + bias.float())[:, :, None]
    decay = (-module.A_log.float().exp().mT * dt[:, :, :, None]).exp()
    before = cache.get_recurrent_state(module.layer_idx).float().mT[:, None]
    query, key = C.float()[:, :, None], B.float()[:, :, None]
    result, state = torch.ops.torchkiln.state_scan(before, query, key, x[:, :, None] * dt, decay, None)
    cache.update_recurrent_state(state[:, 0].mT, module.layer_idx)
    return ((result[:, :, 0] + x * module.D.float()).mT * F.silu(gate)).to(dtype)


def _causal_convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None, dilation: int = 1, **_: Any
) -> Tensor:
    """A sum of shifted copies, which fuses with what is around it. `x` is [batch, channel, token]."""
    taps, length = weight.shape[-1], x.shape[-1]
    padded = F.pad(x.mT.float(), (0, 0, (taps - 1) * dilation, 0))
    total: Tensor = sum(padded.narrow(1, tap * dilation, length) * weight[:, tap].float() for tap in range(taps))
    result = (total if bias is None else total + bias.float()).to(weight.dtype)
    return (result if activation is None else ACT2FN[activation](result)).to(x.dtype).mT


_STATE_SPACES: dict[str, Callable[..., Any]] = {
    "mamba2_chunk_scan": _state_space_by_head,
    "mamba_scan_forward": _state_space_by_element,
}
_OURS: dict[str, Callable[..., Any]] = {
    **_STATE_SPACES,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "causal_conv1d_fn": _causal_convolution,
}


def _files_of(model: torch.nn.Module) -> set[ModuleType]:
    classes = {base for module in model.modules() for base in type(module).__mro__}
    return {sys.modules[each.__module__] for each in classes if each.__module__.startswith("transformers.models.")}


def turns_its_state(model: torch.nn.Module) -> bool:
    """Whether the model's recurrent states have their key features last, where the op has the values'."""
    return any(name in vars(file) for file in _files_of(model) for name in _STATE_SPACES)


@contextlib.contextmanager
def in_place_of_those_in(model: torch.nn.Module) -> Iterator[None]:
    """Other threads go on with transformers' own functions."""
    with contextlib.ExitStack() as stack:
        for file in _files_of(model):
            for name in _OURS.keys() & vars(file):
                stack.enter_context(torch_patches.patched(file, name, _OURS[name]))
        yield
