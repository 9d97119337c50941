"""What the user asked to export, as one kind of thing."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from torchkiln.common.arrays import dtype_name
from torchkiln.errors import USE_OPTIMIZE, ExportError
from torchkiln.frontend import torch_internals
from torchkiln.frontend.capture import changes


@dataclasses.dataclass(frozen=True)
class Entry:
    root: torch.nn.Module  # whose parameters and buffers keep their names
    function: Callable[..., Any]
    signature: inspect.Signature
    name: str

    @staticmethod
    def of(model: Any) -> Entry:
        if isinstance(model, torch.jit.ScriptModule):
            raise ExportError(
                f"a TorchScript module cannot be exported; give the nn.Module that it was made from\n{USE_OPTIMIZE}"
            )
        if isinstance(model, torch.nn.Module):
            model = torch_internals.uncompiled(model)
            return Entry(model, model, inspect.signature(model.forward), type(model).__name__)
        if not inspect.isroutine(model):
            raise ExportError(f"expected an nn.Module, a function or an ExportedProgram, got {describe(model)}")
        if inspect.ismethod(model) and isinstance(model.__self__, torch.nn.Module):
            return Entry.method(model.__self__, model.__func__)
        return Entry(torch.nn.Module(), model, inspect.signature(model), model.__name__)

    @staticmethod
    def method(root: torch.nn.Module, function: Callable[..., Any]) -> Entry:
        bound = functools.partial(function, root)
        return Entry(root, bound, inspect.signature(bound), type(root).__name__)

    def call(self, args: Any, kwargs: Any) -> Any:
        """Takes packed arguments, and packs the result."""
        return changes.call_packed(self.function, args, kwargs)

    def as_module(self, function: Callable[..., Any]) -> torch.nn.Module:
        """A module that has all of the root's members under their own names, and whose forward is `function`."""

        def forward(_self: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            return function(*args, **kwargs)

        own = inspect.Parameter("_self", inspect.Parameter.POSITIONAL_ONLY)
        forward.__signature__ = inspect.Signature([own, *self.signature.parameters.values()])  # type: ignore[attr-defined]
        twin = type(type(self.root).__name__, (torch.nn.Module,), {"forward": forward})()
        torch_internals.share_members(self.root, twin)
        return twin


def describe(value: Any) -> str:
    if isinstance(value, torch.Tensor | np.ndarray):
        return f"{dtype_name(value)} tensor of shape {tuple(value.shape)}"
    if isinstance(value, tuple | list):
        return f"({', '.join(map(describe, value))})"
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = vars(value)
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key!r}: {describe(item)}" for key, item in value.items()) + "}"
    return repr(value) if isinstance(value, bool | int | float | str | type | None) else type(value).__name__
