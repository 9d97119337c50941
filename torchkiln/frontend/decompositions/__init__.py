"""Our own decompositions: PyTorch functions that say what an op does in terms of other ops.

Every module of this package is loaded on first use. A decomposition is called with the op's arguments as PyTorch's
dispatcher passes them (trailing defaults left out, keyword-only arguments by keyword). It takes precedence over a
pattern and over PyTorch's decomposition. It may use in-place ops, the op itself with other arguments, and
`frontend.control_flow`. It returns NotImplemented to pass, and raises NotImplementedError(reason) to refuse the op.
"""

from __future__ import annotations

import functools
import importlib
import pkgutil
from collections.abc import Callable
from typing import Any, TypeVar

from torchkiln.frontend import torch_internals
from torchkiln.frontend.torch_internals import OpOverload, OpOverloadPacket, schema

__all__ = ["decomposition", "registered_for"]

Function = TypeVar("Function", bound=Callable[..., Any])

_registry: dict[Any, list[Callable[..., Any]]] = {}


def decomposition(*ops: Any) -> Callable[[Function], Function]:
    """Registers a function for overloads (`aten.add.Tensor`) or for packets without their out= forms (`aten.add`)."""
    overloads = [overload for op in ops for overload in _overloads(op)]

    def register(function: Function) -> Function:
        if not str(getattr(function, "__module__", "")).startswith(__name__):
            _load_modules()  # so that a user's function comes last, and wins
        for overload in overloads:
            _registry.setdefault(overload, []).insert(0, function)
        return function

    return register


def registered_for(op: Any) -> list[Callable[..., Any]]:
    """The decompositions of `op`, latest first."""
    _load_modules()
    return _registry.get(op) or _registry.get(str(op), [])


def _overloads(op: Any) -> list[Any]:
    if isinstance(op, str):  # such as "library.name.default", for an op that may not be defined yet
        return [op]
    op = torch_internals.operator_of(op)
    if isinstance(op, OpOverload):
        return [op]
    if not isinstance(op, OpOverloadPacket):
        raise TypeError(f"expected an operator such as torch.ops.aten.add.Tensor, got {op!r}")
    overloads = [getattr(op, name) for name in op.overloads()]
    return [each for each in overloads if not any(argument.is_out for argument in schema(each).arguments)]


@functools.cache
def _load_modules() -> None:
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
