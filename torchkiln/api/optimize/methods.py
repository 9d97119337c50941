"""What a stand-in holds in place of its class's methods."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any

import torch

from torchkiln.api.optimize import dense
from torchkiln.api.optimize.frames import Entry, new_entry
from torchkiln.api.optimize.runner import Runner
from torchkiln.api.optimize.stand_ins import Pair
from torchkiln.errors import ArgumentError
from torchkiln.frontend import dynamo_internals

_MAX_DEPTH = 8  # of the containers in which an argument that requires a gradient is looked for


class PythonMethod:
    """Runs as Python on the stand-in, so the layers that it calls are compiled, and so are its own products."""

    _runs_on_original = False

    def __init__(self, runner: Runner, pair: Pair, name: str) -> None:
        self.runner, self.pair, self.__name__ = runner, pair, name
        self.overridden = vars(pair.original).get(name)  # a method that has been set on the instance

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The method that it replaces. Libraries read the signature of `forward` to choose what to pass."""
        return self._bound_to(self.pair.stand_in)

    def _bound_to(self, module: torch.nn.Module) -> Callable[..., Any]:
        return self.overridden or types.MethodType(getattr(type(module), self.__name__), module)

    @dynamo_internals.between_graphs
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if dynamo_internals.is_being_traced():
            raise ArgumentError("an optimized model cannot be traced. To export or quantize a model, give the original")
        is_outermost = dense.thread.run_compiled != self.runner.run_single_op
        if is_outermost and self.pair.family.twin is not None:
            self.pair.family.twin.refresh()
        if is_outermost or self._runs_on_original:
            self.pair.family.reconcile()
        try:
            if dynamo_internals.stance() == "force_eager":
                return self._run_eagerly(args, kwargs)
            with self.runner.watching(f"{type(self.pair.original).__name__}.{self.__name__}"):
                return self._run(args, kwargs)
        finally:
            if is_outermost or self._runs_on_original:
                self.pair.family.reconcile()

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.__wrapped__(*args, **kwargs)

    def _run_eagerly(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.__wrapped__(*args, **kwargs)


class LibraryMethod(PythonMethod):
    """One that is known to leave all products to its layers, so its many small ops need not be watched."""

    @dynamo_internals.between_graphs
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        self.pair.family.reconcile()
        return self.__wrapped__(*args, **kwargs)


class CallWithHooks(PythonMethod):
    """nn.Module's own method that calls `forward`. Only hooks, which may have products, are worth watching there."""

    @dynamo_internals.between_graphs
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if dynamo_internals.has_forward_hooks(self.pair.stand_in):
            return super().__call__(*args, **kwargs)
        return self.__wrapped__(*args, **kwargs)


class TracedMethod(PythonMethod):
    """Runs on the model's own module, under TorchDynamo."""

    _runs_on_original = True
    _entry: Entry | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_entry": None}

    def _run_eagerly(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._bound_to(self.pair.original)(*args, **kwargs)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        module = self.pair.original
        self._entry = self._entry or new_entry()
        if module.training or not torch.is_grad_enabled() or _requires_gradient((args, kwargs), _MAX_DEPTH):
            return self.runner.run_traced(self._entry, self._bound_to(module), args, kwargs)
        outer, dense.thread.has_paused_gradients = dense.thread.has_paused_gradients, True
        try:
            with torch.no_grad():
                return self.runner.run_traced(self._entry, self._bound_to(module), args, kwargs)
        finally:
            dense.thread.has_paused_gradients = outer


def _requires_gradient(value: Any, depth: int) -> bool:
    if isinstance(value, torch.Tensor):
        return value.requires_grad
    if not depth or isinstance(value, torch.nn.Module | type | types.ModuleType):
        return False
    held = value if isinstance(value, tuple | list | dict) else getattr(value, "__dict__", ())
    return any(_requires_gradient(each, depth - 1) for each in (held.values() if isinstance(held, dict) else held))
