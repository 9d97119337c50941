"""The table of our own decompositions, which the modules of `frontend.decompositions` fill on first use."""

from __future__ import annotations

import contextlib
import functools
import importlib
import pkgutil
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from torchkiln.frontend import fake_results, torch_internals, torch_patches
from torchkiln.frontend.torch_internals import OpOverload, OpOverloadPacket, schema

Function = TypeVar("Function", bound=Callable[..., Any])

_PACKAGE = "torchkiln.frontend.decompositions"
_registry: dict[Any, list[Callable[..., Any]]] = {}
users_decompositions: set[str] = set()  # the ops for which a user has registered one
# By op. PyTorch's own would run before any decomposition of ours.
composites: dict[Any, Callable[..., Any]] = {}
shape_rules: dict[Any, Callable[..., Any]] = {}


def decomposition(*ops: Any) -> Callable[[Function], Function]:
    """Registers a function for overloads (`aten.add.Tensor`) or for packets without their out= forms (`aten.add`)."""
    overloads = [overload for op in ops for overload in _overloads(op)]
    is_users = not sys._getframe(1).f_globals.get("__name__", "").startswith(_PACKAGE)

    def register(function: Function) -> Function:
        if is_users:
            users_decompositions.update(map(str, overloads))
            _load_modules()  # so that a user's function comes last, and wins
        for overload in overloads:
            _registry.setdefault(overload, []).insert(0, function)
        return function

    return register


def registered_for(op: Any) -> list[Callable[..., Any]]:
    """The decompositions of `op`, latest first."""
    _load_modules()
    return _registry.get(op) or _registry.get(str(op), [])


@contextlib.contextmanager
def our_shapes() -> Iterator[None]:
    """Ops on fake tensors get their shapes by our rules, which fix fewer sizes than PyTorch's."""
    _load_modules()
    with (
        torch_patches.composites_defined_as(composites),
        torch_patches.data_dependent_sizes_from_zero(),
        torch_patches.shape_rules(shape_rules),
        torch_patches.fake_results_from(fake_results.result_of),
        torch_patches.size_arithmetic_remembered(),
        torch_patches.without_layout_records(),
        torch_patches.settings_read_quickly(),
    ):
        yield


@contextlib.contextmanager
def our_composites() -> Iterator[None]:
    """In force from capture on."""
    with our_shapes(), torch_patches.flex_attention_with_parameters():
        yield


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
    with torch_patches.registering_quickly():
        for module in pkgutil.iter_modules(importlib.import_module(_PACKAGE).__path__):
            importlib.import_module(f"{_PACKAGE}.{module.name}")
