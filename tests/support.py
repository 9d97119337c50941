"""Compiles through the public API, and holds the result against eager PyTorch."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

import torchkiln
from conformance.comparing import TOLERANCES, assert_same
from torchkiln import aot

__all__ = ["TOLERANCES", "assert_matches_eager", "assert_same", "compiled", "products_of"]


def compiled(model: Callable[..., Any], *args: Any, tuned: bool = True, **options: Any) -> Any:
    """The loaded module for an nn.Module or a function. `options` go to `aot.export`."""
    return torchkiln.load(aot.export(model, args=args, **options).compile(tuned=tuned))


def _copied(arguments: Any) -> Any:
    return pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), arguments)


def assert_matches_eager(
    model: Callable[..., Any],
    *args: Any,
    kwargs: dict[str, Any] | None = None,
    dynamic_shapes: Any = None,
    more_args: Sequence[tuple[Any, ...]] = (),
    rtol: float | None = None,
    atol: float | None = None,
    portable: bool = False,
    flags: Sequence[str] = (),
) -> Any:
    """Calls the compiled `model` on `args` and then each of `more_args`, comparing results and changed arguments.

    With `portable`, the portable linalg is checked as well as the tuned path. Returns the tuned module.
    """
    exported = aot.export(model, args=_copied(args), kwargs=_copied(kwargs), dynamic_shapes=dynamic_shapes)
    if flags:
        exported.session.set_flags(*flags)
    for tuned in (False, True) if portable else (True,):
        run = torchkiln.load(exported.compile(tuned=tuned))
        reference = model
        if isinstance(model, torch.nn.Module):  # Its buffers may change.
            reference = copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})
        for call, arguments in enumerate([args, *more_args]):
            ours, theirs = _copied((arguments, kwargs or {})), _copied((arguments, kwargs or {}))
            with torch.no_grad():
                expected = reference(*theirs[0], **theirs[1])
            at = f"{'tuned' if tuned else 'portable'} call {call}"
            assert_same(run(*ours[0], **ours[1]), expected, rtol=rtol, atol=atol, at=f"{at}: result")
            assert_same(ours, theirs, rtol=rtol, atol=atol, at=f"{at}: (args, kwargs)")
    return run


def products_of(artifact):
    """The kind and the arithmetic of each kernel that multiplies."""
    return [(kernel.kind, kernel.dtype) for kernel in artifact.metadata.kernels["main"] if kernel.flops]
