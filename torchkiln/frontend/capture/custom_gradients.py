"""Keeps the user's own gradient rules, which torch.export drops, or refuses them."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointFunction

from torchkiln.errors import ExportError
from torchkiln.frontend import torch_internals, torch_patches

# By the number that stands for each call of a torch.autograd.Function in the exported graph.
_calls: weakref.WeakValueDictionary[int, Callable[[list[Tensor]], list[Tensor]]] = weakref.WeakValueDictionary()
_numbers = itertools.count()
_running = contextvars.ContextVar("running", default=False)

_library = torch.library.Library("torchkiln", "FRAGMENT")
_library.define("autograd_function(Tensor[] inputs, int number) -> Tensor[]")
_library.impl("autograd_function", lambda inputs, number: _calls[number](inputs), "CompositeImplicitAutograd")


def _refuse_hook(*_: Any) -> None:
    raise ExportError("the model registers a hook on a tensor's gradient; use a torch.autograd.Function instead")


@contextlib.contextmanager
def preserving(model: torch.nn.Module) -> Iterator[list[Any]]:
    """A graph that is captured within it calls each torch.autograd.Function again, while the yielded list lives."""
    kept: list[Any] = []
    members = (*model.named_parameters(), *model.named_modules())
    hooked = [name for name, member in members if torch_internals.has_backward_hooks(member)]
    if hooked:
        raise ExportError(f"{hooked[0] or 'the model'} has a backward hook, which a compiled step cannot run")
    with contextlib.ExitStack() as stack:

        def replacement(cls: Any) -> Any:
            if cls is CheckpointFunction:
                return functools.partial(_without_checkpoint, cls.forward)
            if cls.__module__.startswith("torch."):
                return None
            return _marked(cls, getattr(cls.forward, "unmarked", cls.forward), kept.append)

        stack.enter_context(torch_patches.autograd_functions_replaced(replacement))
        stack.enter_context(torch_patches.gradient_hooks_replaced(_refuse_hook))
        yield kept


def _without_checkpoint(forward: Any, context: Any, function: Any, preserve_rng_state: bool, *args: Any) -> Any:
    return function(*args) if torch.compiler.is_exporting() else forward(context, function, preserve_rng_state, *args)


def _tensors_in(values: Any) -> list[Tensor]:
    return [value for value in (values if isinstance(values, tuple) else (values,)) if isinstance(value, Tensor)]


def _with_tensors(values: Any, tensors: list[Tensor]) -> Any:
    remaining = iter(tensors)
    if not isinstance(values, tuple):
        return next(remaining, values)
    return tuple(next(remaining) if isinstance(value, Tensor) else value for value in values)


def _marked(cls: Any, forward: Any, keep: Callable[[Any], None]) -> Any:
    """`forward`, as one op of the captured graph. It holds no list, which the sandbox would empty after a trace."""

    @functools.wraps(forward)
    def marked(*args: Any) -> Any:
        if not torch.compiler.is_exporting() or _running.get():
            return forward(*args)
        results = []

        def call(tensors: list[Tensor]) -> list[Tensor]:
            if not torch.compiler.is_exporting():
                has_context = isinstance(args[0], torch.autograd.function.FunctionCtx)
                return _tensors_in(cls.apply(*_with_tensors(args, tensors)[has_context:]))
            token = _running.set(True)
            try:
                results.append(forward(*_with_tensors(args, tensors)))
            finally:
                _running.reset(token)
            return _tensors_in(results[-1])

        number = next(_numbers)
        _calls[number] = call
        keep(call)
        outputs = torch.ops.torchkiln.autograd_function(_tensors_in(args), number)
        return _with_tensors(results[-1], outputs)

    marked.unmarked = forward  # type: ignore[attr-defined]
    return marked
