"""Results without data for the commonest layers, which PyTorch takes up to a quarter of a second each to work out.

A call that is not plainly well-formed is left to PyTorch.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torchkiln.frontend.torch_internals import FakeTensor, OpOverload, base_name, eager_ops, fake_tensor, schema

aten = torch.ops.aten

_UNTAGGED = {"hardtanh", "hardswish", "hardsigmoid", "leaky_relu", "elu", "gelu", "mish", "softplus", "threshold"}


def result_of(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | tuple[Tensor, ...] | None:
    """For a function that a model calls. None unless there is a rule here, and no gradient or autocast is involved."""
    rule = _RULES.get(function) if callable(function) else None
    if rule is None or torch.is_autocast_enabled("cpu"):
        return None
    tensors = (each for each in (*args, *kwargs.values()) if isinstance(each, Tensor))
    return None if torch.is_grad_enabled() and any(x.requires_grad for x in tensors) else _applied(rule, args, kwargs)


def result_of_op(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | tuple[Tensor, ...] | None:
    """For an op below autograd and autocast."""
    if op in _FOR_OTHER_OPERANDS:
        return _FOR_OTHER_OPERANDS[op](*args, **kwargs)
    rule = _rule_for(op)
    return None if rule is None else _applied(rule, args, kwargs)


@functools.cache
def _rule_for(op: OpOverload) -> Callable[..., Any] | None:
    return functools.partial(_pointwise, op) if is_pointwise(op) else _OP_RULES.get(op)


def is_pointwise(op: OpOverload) -> bool:
    is_tagged = torch.Tag.pointwise in op.tags or base_name(op).removesuffix("_") in _UNTAGGED
    is_usual = op.namespace == "aten" and len(schema(op).returns) == 1 and not op.is_view
    takes_options = any(each.is_out or each.name in ("memory_format", "generator") for each in schema(op).arguments)
    return is_tagged and is_usual and not takes_options


def _applied(rule: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    given = (*args, *kwargs.values())
    tensors = [each for each in given if isinstance(each, Tensor)]
    if not args or type(args[0]) is not FakeTensor or not all(map(_is_plain, tensors)):
        return None
    if not args[0].is_floating_point() or any(each.dtype != args[0].dtype for each in tensors):
        return None
    if any(isinstance(each, torch.SymInt | torch.SymFloat) for each in given):
        return None
    try:
        return rule(*args, **kwargs)
    except TypeError:
        return None


def is_ordinary(tensor: Any) -> bool:
    """A fake tensor that is no more than a dtype, sizes and strides. One whose value is known would hand that on."""
    if type(tensor) is not FakeTensor or tensor.layout is not torch.strided or tensor.fake_device.type != "cpu":
        return False
    return tensor.constant is None and not (tensor.is_conj() or tensor.is_neg() or tensor.is_quantized)


def _has_elements(tensor: Tensor) -> bool:
    """Whether the example has some, in a number that does not depend on data."""
    return is_ordinary(tensor) and all(size if type(size) is int else size.node.hint for size in tensor.shape)


def _is_plain(tensor: Tensor) -> bool:
    """Dense and row-major, as the result then is."""
    return _has_elements(tensor) and is_row_major(*(tuple(map(expression, x)) for x in (tensor.shape, tensor.stride())))


@functools.lru_cache(4096)
def is_row_major(sizes: tuple[Any, ...], strides: tuple[Any, ...]) -> bool:
    """Of expressions. PyTorch writes a size as `max(1, size)` in a stride, which differs only for an empty tensor."""
    step: Any = 1
    for size, stride in zip(reversed(sizes), reversed(strides)):
        if stride != step and (type(stride) is int or stride.replace(_is_at_least_one, _without_limit) != step):
            return False
        step = step * size
    return True


def _is_at_least_one(part: Any) -> bool:
    return type(part).__name__ == "Max" and len(part.args) == 2 and 1 in part.args


def _without_limit(part: Any) -> Any:
    return next(each for each in part.args if each != 1)


def expression(size: Any) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else size


def row_major_strides(shape: Sequence[Any]) -> list[Any]:
    strides: list[Any] = [1] * len(shape)
    for axis in reversed(range(len(shape) - 1)):
        strides[axis] = strides[axis + 1] * shape[axis + 1]
    return strides


def _empty(like: Any, shape: list[Any], dtype: torch.dtype | None = None) -> Tensor:
    return fake_tensor(like.fake_mode, shape, row_major_strides(shape), dtype or like.dtype)


def _spreads_to(whole: Tensor, part: Tensor) -> bool:
    sizes = zip(map(expression, reversed(part.shape)), map(expression, reversed(whole.shape)))
    return part.dim() <= whole.dim() and all(size in (1, full) for size, full in sizes)


def _pointwise(op: OpOverload, x: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
    """Eager gives the dtype, and tests the other arguments, on tensors of one element."""
    operands = [each for each in (x, *args, *kwargs.values()) if isinstance(each, Tensor)]
    candidates = operands[:1] if schema(op).is_mutable else operands
    if (whole := next((one for one in candidates if all(_spreads_to(one, each) for each in operands)), None)) is None:
        return None

    def small(given: Any) -> Any:
        return torch.ones(1, dtype=given.dtype) if isinstance(given, Tensor) else given

    try:
        with eager_ops():
            dtype = op(small(x), *map(small, args), **{name: small(each) for name, each in kwargs.items()}).dtype
    except (RuntimeError, ValueError):
        return None
    return x if schema(op).is_mutable else _empty(x, list(whole.shape), dtype)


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
    return list(map(expression, first)) == list(map(expression, second))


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


def _with_statistics(result: Tensor | None, shape: list[Any]) -> tuple[Tensor, ...] | None:
    """With narrower operands, their dtypes depend on the op."""
    return None if result is None or result.itemsize < 4 else (result, _empty(result, shape), _empty(result, shape))


def _native_batch_norm(x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *rest: Any) -> Any:
    return _with_statistics(_batch_norm(x, mean, variance, weight, bias, training=rest[0] is True), [0])


def _native_layer_norm(x: Tensor, shape: Any, *rest: Any) -> tuple[Tensor, ...] | None:
    return _with_statistics(_layer_norm(x, shape, *rest), [*x.shape[: x.dim() - len(shape)], *[1] * len(shape)])


def _any_convolution(x: Tensor, *rest: Any) -> Tensor | None:
    *operands, is_transposed, _, groups = rest
    return None if is_transposed or x.dim() < 3 else _convolution(x.dim() - 2)(x, *operands, groups)


def _summed(x: Tensor, axes: Any = None, keepdim: bool = False) -> Tensor | None:
    reduced = {axis % x.dim() for axis in axes or () if -x.dim() <= axis < x.dim()}
    if not reduced or len(reduced) < len(axes):
        return None
    return _empty(x, [1 if n in reduced else size for n, size in enumerate(x.shape) if keepdim or n not in reduced])


def _concatenated(parts: Sequence[Tensor], axis: int = 0) -> Tensor | None:
    if not parts or not all(map(_is_plain, parts)) or not -parts[0].dim() <= axis < parts[0].dim():
        return None
    first, axis = parts[0], axis % parts[0].dim()
    others = [[*each.shape[:axis], *each.shape[axis + 1 :], each.dim()] for each in parts]
    if not all(each.dtype == first.dtype and _same(sizes, others[0]) for each, sizes in zip(parts, others)):
        return None
    return _empty(first, [*first.shape[:axis], sum(each.shape[axis] for each in parts), *first.shape[axis + 1 :]])


def _made_row_major(x: Tensor, memory_format: Any = None) -> Tensor | None:
    return _empty(x, list(x.shape)) if memory_format is torch.contiguous_format and _has_elements(x) else None


# These take a list of tensors, or a tensor of any layout.
_FOR_OTHER_OPERANDS: dict[Any, Callable[..., Any]] = {
    aten.cat.default: _concatenated,
    aten.clone.default: _made_row_major,
}
_OP_RULES: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((aten.mean.dim, aten.sum.dim_IntList), _summed),
    aten.linear.default: _linear,
    aten.layer_norm.default: lambda x, *rest: _layer_norm(x, *rest[:3]),
    aten.native_layer_norm.default: _native_layer_norm,
    aten.native_batch_norm.default: _native_batch_norm,
    aten._native_batch_norm_legit_no_training.default: _native_batch_norm,
    aten.convolution.default: _any_convolution,
}
