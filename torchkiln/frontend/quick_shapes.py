"""Results without data for the commonest layers, which PyTorch takes up to a quarter of a second each to work out.

A call that is not plainly well-formed is left to PyTorch.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torchkiln.frontend.torch_internals import FakeTensor


def result_of(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | tuple[Tensor, ...] | None:
    """None unless there is a rule here, and no gradient or autocast is involved."""
    rule = _RULES.get(function) if callable(function) else None
    if rule is None or not args or torch.is_autocast_enabled("cpu"):
        return None
    tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
    if type(args[0]) is not FakeTensor or not all(map(_is_plain, tensors)) or not args[0].is_floating_point():
        return None
    if any(each.dtype != args[0].dtype or (each.requires_grad and torch.is_grad_enabled()) for each in tensors):
        return None
    if any(isinstance(each, torch.SymInt | torch.SymFloat) for each in (*args, *kwargs.values())):
        return None
    try:
        return rule(*args, **kwargs)
    except TypeError:
        return None


def _is_plain(tensor: Tensor) -> bool:
    """Dense and row-major, as the result then is."""
    if type(tensor) is not FakeTensor or tensor.layout is not torch.strided or not tensor.is_cpu:
        return False
    step: Any = 1
    for size, stride in zip(reversed(tensor.shape), reversed(tensor.stride())):
        if (
            _expression(stride) != step
            or (isinstance(size, torch.SymInt) and size.node.hint is None)
            or _expression(size) == 0
        ):
            return False
        step = step * _expression(size)
    return True


def _expression(size: Any) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else size


def _empty(like: Tensor, shape: list[Any]) -> Tensor:
    strides: list[Any] = [1] * len(shape)
    for axis in reversed(range(len(shape) - 1)):
        strides[axis] = strides[axis + 1] * shape[axis + 1]
    return torch.empty_strided(shape, strides, dtype=like.dtype, device=like.device)


def _elementwise(x: Tensor, inplace: bool = False, approximate: str = "none") -> Tensor:
    if not inplace:
        return _empty(x, list(x.shape))
    torch.autograd.graph.increment_version(x)
    return x


def _clamped(x: Tensor, min_val: float = -1, max_val: float = 1, inplace: bool = False) -> Tensor | None:
    return _elementwise(x, inplace) if min_val <= max_val else None


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    fits = x.dim() > 0 and weight.dim() == 2 and (bias is None or _same(bias.shape, weight.shape[:1]))
    return _empty(x, [*x.shape[:-1], weight.shape[0]]) if fits and x.shape[-1] == weight.shape[1] else None


def _same(first: Any, second: Any) -> bool:
    return list(map(_expression, first)) == list(map(_expression, second))


def _batch_norm(
    x: Tensor, mean: Any, variance: Any, weight: Any = None, bias: Any = None, training: bool = False, *_: float
) -> Tensor | None:
    if training or mean is None or variance is None or x.dim() < 2:
        return None
    fits = all(each is None or _same(each.shape, x.shape[1:2]) for each in (mean, variance, weight, bias))
    return _elementwise(x) if fits else None


def _layer_norm(x: Tensor, shape: Any, weight: Any = None, bias: Any = None, eps: float = 0) -> Tensor | None:
    fits = all(each is None or _same(each.shape, shape) for each in (weight, bias))
    return _elementwise(x) if fits and len(shape) and _same(x.shape[-len(shape) :], shape) else None


def _convolution(rank: int) -> Callable[..., Tensor | None]:
    def rule(
        x: Tensor,
        weight: Tensor,
        bias: Any = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Tensor | None:
        settings = [[each] * rank if type(each) is int else list(each) for each in (stride, padding, dilation)]
        numbers = [*weight.shape, *(number for each in settings for number in each)]
        if (
            {x.dim(), weight.dim()} != {rank + 2}
            or set(map(len, settings)) != {rank}
            or set(map(type, numbers)) != {int}
        ):
            return None
        if min(groups, *settings[0], *settings[2]) < 1 or min(settings[1]) < 0 or weight.shape[0] % groups:
            return None
        if x.shape[1] != weight.shape[1] * groups or not (bias is None or _same(bias.shape, weight.shape[:1])):
            return None
        sizes = []
        for size, taps, step, pad, gap in zip(x.shape[2:], weight.shape[2:], *settings):
            room = size + (2 * pad - gap * (taps - 1) - 1)
            if not statically_known_true(room >= 0) and room < 0:
                return None
            sizes.append(room // step + 1)
        return _empty(x, [x.shape[0], weight.shape[0], *sizes])

    return rule


def _recurrence(x: Tensor, first: Any, weights: list[Tensor], *settings: Any) -> tuple[Tensor, ...] | None:
    """nn.RNNBase has checked the sizes."""
    states = [first] if isinstance(first, Tensor) else list(first)
    needs_gradient = torch.is_grad_enabled() and any(each.requires_grad for each in (*states, *weights))
    if (
        needs_gradient
        or x.dim() != 3
        or len(settings) != 6
        or any(each.dtype != x.dtype for each in (*states, *weights))
    ):
        return None
    *_, is_bidirectional, is_batch_first = settings
    steps, rows = (x.shape[1], x.shape[0]) if is_batch_first else x.shape[:2]
    if states[0].shape[2] != weights[1].shape[1] or any(each.shape[1] != rows for each in states):
        return None
    output = _empty(x, [steps, rows, weights[1].shape[1] * (1 + is_bidirectional)])
    return output.transpose(0, 1) if is_batch_first else output, *(_empty(x, list(each.shape)) for each in states)


_RULES: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((F.relu, F.relu6, F.silu, F.gelu, F.hardswish, F.hardsigmoid, F.mish), _elementwise),
    **dict.fromkeys((torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu), _recurrence),
    F.hardtanh: _clamped,
    F.linear: _linear,
    F.batch_norm: _batch_norm,
    F.layer_norm: _layer_norm,
    **{function: _convolution(rank) for rank, function in enumerate((F.conv1d, F.conv2d, F.conv3d), 1)},
}
