"""Catches the products, convolutions and attention that Python calls between graphs, so that none runs in eager."""

from __future__ import annotations

import functools
import re
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from torchkiln.frontend.dynamo_internals import never_traced
from torchkiln.frontend.torch_internals import pytree

_DENSE = re.compile(
    r"_*(linear|bilinear|(linalg_|chain_|r|i)?matmul|(add|badd)?b?mm|(add)?mv|v?dot|inner|einsum|tensordot|int_mm"
    r"|linalg_multi_dot|(linalg_)?matrix_power|linear_cross_entropy|cdist|euclidean_dist|trilinear|grouped_mm"
    r"|conv(_transpose)?\dd|conv_tbc|convolution(_backward)?|deform_conv2d|affine_grid(_generator)?"
    r"|scaled_dot_product_.*|(native_)?multi_head_attention(_forward)?|transformer_encoder_layer_fwd"
    r"|(lstm|gru|rnn_tanh|rnn_relu)(_cell)?)_*"
)


@functools.lru_cache(maxsize=4096)
def _is_dense_name(name: str) -> bool:
    return _DENSE.fullmatch(name.partition(".")[0]) is not None


def is_dense(target: Any) -> bool:
    """`target` is a function of PyTorch's, an operator, or the name of a tensor's method."""
    return _is_dense_name(target if isinstance(target, str) else getattr(target, "__name__", ""))


def _can_be_compiled(leaf: Any) -> bool:
    """A product with a sparse tensor is no dense one, and one under `vmap` or `grad` cannot be reached."""
    if not isinstance(leaf, torch.Tensor):
        return True
    return leaf.layout is torch.strided and leaf.is_cpu and not leaf.is_nested and torch.func.debug_unwrap(leaf) is leaf


class _Thread(threading.local):
    # Runs one call of a dense function, compiled. None while no optimized model is running in this thread.
    run_compiled: Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any] | None = None
    has_paused_gradients = False  # The caller had them on, and the model in eval mode has turned them off.


thread = _Thread()


class DenseCalls(TorchFunctionMode):
    """Is active in a thread for as long as an optimized model runs there."""

    @never_traced
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not torch.compiler.is_dynamo_compiling():
            if (
                is_dense(func)
                and thread.run_compiled
                and all(map(_can_be_compiled, pytree.tree_leaves((args, kwargs))))
            ):
                if func in _RECURRENCES and len(args) > 1 and getattr(args[1], "dtype", None) is torch.int64:
                    return _over_packed_sequences(thread.run_compiled, func, *args)
                return thread.run_compiled(func, args, kwargs)
            if thread.has_paused_gradients and func in _ASKS_FOR_GRADIENTS and args[1:] != (False,):
                torch.set_grad_enabled(True)  # The model takes gradients of its own, such as forces from an energy.
        return func(*args, **kwargs)


_ASKS_FOR_GRADIENTS = (torch.Tensor.requires_grad_, torch.Tensor.requires_grad.__set__)
_RECURRENCES = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)


def _over_packed_sequences(
    run: Callable[..., Any], recurrence: Any, data: torch.Tensor, batch_sizes: torch.Tensor, first: Any, *settings: Any
) -> tuple[torch.Tensor, ...]:
    """Their shapes depend on data. Sequences of one length run together, as a plain batch."""
    is_there = torch.arange(int(batch_sizes[0])) < batch_sizes[:, None]
    padded = data.new_zeros(*is_there.shape, data.shape[1]).index_put((is_there,), data)
    lengths, counts = is_there.sum(0).unique_consecutive(return_counts=True)
    outputs, states, start = [], [], 0
    for length, count in zip(lengths.tolist(), counts.tolist()):
        rows = slice(start, start := start + count)
        own = pytree.tree_map(lambda state, rows=rows: state[:, rows].contiguous(), first)
        output, *last = run(recurrence, (padded[:length, rows].contiguous(), own, *settings, False), {})
        outputs.append(torch.nn.functional.pad(output, (0, 0, 0, 0, 0, len(padded) - length)))
        states.append(last)
    return torch.cat(outputs, 1)[is_there], *(torch.cat(each, 1) for each in zip(*states))
