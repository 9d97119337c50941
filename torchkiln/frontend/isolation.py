"""Keeps an export apart from the other threads of its process.

PyTorch's tracing patches global state, so exports take turns. A trace and a proof also seed and rewind the random
generators. The exporting thread therefore gets generators of its own, and no other thread's numbers ever repeat.
"""

from __future__ import annotations

import contextlib
import functools
import random
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any

import numpy as np
import torch

from torchkiln.common.collector import only_new_garbage
from torchkiln.frontend import torch_internals, torch_patches
from torchkiln.frontend.torch_internals import OpOverload, TorchDispatchMode, schema

_CONTROL_FLOW = ("cond", "while_loop", "scan", "map_impl")


class _Private(threading.local):
    generator: torch.Generator | None = None
    others: Mapping[ModuleType, Any] = {}  # the copy of each library's global generator


_private = _Private()


@contextlib.contextmanager
def isolated(runs_users_code: bool = True) -> Iterator[None]:
    """Within it, no other thread exports, and this thread's use of the random generators leaves no trace."""
    if _private.generator is not None:
        yield
        return
    with torch_internals.compile_lock(), only_new_garbage(), contextlib.ExitStack() as stack:
        stack.callback(vars(_private).clear)
        _private.generator, _private.others = torch.default_generator.clone_state(), _copies()
        stack.enter_context(torch_patches.default_generator_chosen_by(lambda: _private.generator))
        if runs_users_code:
            _redirect_everywhere(_redirected_functions(), stack)
        yield


def _copies() -> dict[ModuleType, Any]:
    python, numpy = random.Random(), np.random.RandomState()
    python.setstate(random.getstate())
    if (state := np.random.get_state(legacy=False))["bit_generator"] == "MT19937":
        numpy.set_state(state)
    return {random: python, np.random: numpy}


@functools.cache
def _redirected_functions() -> dict[int, Callable[..., Any]]:
    """By the id of each function of Python's and NumPy's global generators: one that prefers this thread's copy."""

    def redirected(module: ModuleType, name: str) -> Callable[..., Any]:
        shared = getattr(module, name)
        return lambda *args, **kwargs: getattr(_private.others.get(module), name, shared)(*args, **kwargs)

    kinds = (random, random.Random), (np.random, np.random.RandomState)
    names = ((module, name) for module, kind in kinds for name in module.__all__ if hasattr(kind, name))
    return {id(getattr(module, name)): redirected(module, name) for module, name in names}


def _redirect_everywhere(replacements: Mapping[int, Callable[..., Any]], stack: contextlib.ExitStack) -> None:
    """After `from random import random`, any module may hold such a function under a name of its own."""
    for scope in [vars(module) for module in list(sys.modules.values()) if type(module) is ModuleType]:
        if not replacements.keys().isdisjoint(map(id, list(scope.values()))):
            for name, value in list(scope.items()):
                if id(value) in replacements:
                    stack.callback(scope.__setitem__, name, value)
                    scope[name] = replacements[id(value)]


def _argument_names(op: OpOverload) -> list[str]:
    return [argument.name for argument in schema(op).arguments]


def _with_generator(op: OpOverload) -> OpOverload | None:
    """The overload that differs from `op` at most in that it takes a generator."""

    def others(each: OpOverload) -> list[tuple[str, str]]:
        return [
            (argument.name, str(argument.type)) for argument in schema(each).arguments if argument.name != "generator"
        ]

    overloads = (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads())
    return next(
        (each for each in overloads if "generator" in _argument_names(each) and others(each) == others(op)), None
    )


def is_random(op: OpOverload) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags and "attention" not in op.name()


class PrivateDraws(TorchDispatchMode):
    """Within `isolated`, makes ops on real tensors draw from this thread's generator."""

    supports_higher_order_operators = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.run(func, args, kwargs or {})

    def run(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if not isinstance(func, OpOverload):
            if func.name() in _CONTROL_FLOW:
                args = [self._watching(each) if callable(each) else each for each in args]
            return func(*args, **kwargs)
        if not is_random(func):
            with torch_internals.lazy_conjugates_resolved():
                return func(*args, **kwargs)
        if func is torch.ops.aten.native_dropout.default:  # It has no overload with a generator.
            return self._watching(torch_internals.decomposition_tables()[1][func])(*args, **kwargs)
        given = dict(zip(_argument_names(func), args)) | kwargs
        if given.get("generator") is not None or (seeded := _with_generator(func)) is None:
            return func(*args, **kwargs)
        return seeded(*args[: _argument_names(seeded).index("generator")], **kwargs | {"generator": _private.generator})

    def _watching(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def watched(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        return watched
