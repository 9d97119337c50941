"""Gets an ExportedProgram from a model, and explains what went wrong if there is none."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import inspect
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from torchkiln.errors import ExportError
from torchkiln.frontend import containers
from torchkiln.frontend.replay import is_users_file


class _Function(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = function


def capture(model: Any, args: Any, kwargs: Any, dynamic_shapes: Any, strict: bool) -> ExportedProgram:
    if isinstance(model, ExportedProgram):
        if args or kwargs or dynamic_shapes:
            raise ExportError("an ExportedProgram already has its arguments and shapes; give none with it")
        return model
    if isinstance(model, torch.jit.ScriptModule):
        raise ExportError("a TorchScript module cannot be exported; give the nn.Module that it was made from")
    if not isinstance(model, torch.nn.Module):
        if not inspect.isroutine(model):
            raise ExportError(f"expected an nn.Module, a function or an ExportedProgram, got {_describe(model)}")
        model = _Function(model)
    model = getattr(model, "_orig_mod", model)  # what torch.compile wraps
    args, kwargs = _examples(model, args, kwargs)
    try:
        with containers.registering(model, args, kwargs), _all_frames_recorded(), torch.inference_mode(False):
            args, kwargs = _distinct((args, kwargs))
            return torch.export.export(model, args, kwargs, dynamic_shapes=dynamic_shapes, strict=strict)
    except ExportError:
        raise
    except Exception as error:
        raise _explain(error, model, args, kwargs) from error


def _examples(model: torch.nn.Module, args: Any, kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(args, torch.Tensor | np.ndarray):
        raise ExportError(f"args must be a tuple of arguments, but it is a bare {_describe(args)}; write args=(x,)")
    if not isinstance(args, tuple | list | None):
        raise ExportError(f"args must be a tuple of arguments, got {_describe(args)}")
    if not isinstance(kwargs, Mapping | None):
        raise ExportError(f"kwargs must be a dict of arguments, got {_describe(kwargs)}")
    args, kwargs = tuple(args or ()), dict(kwargs or {})
    try:
        inspect.signature(model.forward).bind(*args, **kwargs)
    except TypeError as error:
        raise ExportError(_misfit(model, args, kwargs, str(error))) from None
    return args, kwargs


def _distinct(examples: Any) -> Any:
    """torch.export takes one tensor that is given twice for one argument, whatever later calls pass."""
    seen: set[int] = set()

    def own(leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray):
            return torch.from_numpy(leaf.copy())
        if not isinstance(leaf, torch.Tensor) or leaf.layout != torch.strided:
            return leaf
        storage = leaf.untyped_storage()._cdata
        is_shared = storage in seen or leaf._base is not None
        seen.add(storage)
        return leaf.detach().clone() if is_shared or leaf.requires_grad or leaf.is_inference() else leaf

    return pytree.tree_map(own, examples)


@contextlib.contextmanager
def _all_frames_recorded() -> Iterator[None]:
    """torch.export keeps only frames of methods named forward, and so would miss the line inside a helper."""
    tracer = torch.fx.proxy.TracerBase
    original = tracer._filter_traceback_frames

    def keep_users_frames(self: Any, frames: traceback.StackSummary) -> traceback.StackSummary:
        start = max((index for index, frame in enumerate(frames) if frame.filename == __file__), default=-1)
        kept = [frame for frame in frames[start + 1 :] if is_users_file(frame.filename)]
        kept = [frame for frame in kept if not frame.filename.endswith("contextlib.py")]
        return traceback.StackSummary.from_list(kept[-1:]) if kept else original(self, frames)

    tracer._filter_traceback_frames = keep_users_frames  # type: ignore[method-assign]
    try:
        yield
    finally:
        tracer._filter_traceback_frames = original  # type: ignore[method-assign]


def _describe(value: Any) -> str:
    if isinstance(value, torch.Tensor | np.ndarray):
        return f"{str(value.dtype).removeprefix('torch.')} tensor of shape {tuple(value.shape)}"
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_describe, value))})"
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = vars(value)
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key!r}: {_describe(item)}" for key, item in value.items()) + "}"
    return repr(value) if isinstance(value, bool | int | float | str | type | None) else type(value).__name__


def _misfit(model: torch.nn.Module, args: Any, kwargs: Any, reason: str) -> str:
    given = [*map(_describe, args), *(f"{name}={_describe(value)}" for name, value in kwargs.items())]
    name = model.forward.__name__ if isinstance(model, _Function) else type(model).__name__
    return f"the example arguments do not fit {name}: {reason}\n  given: {', '.join(given) or 'no arguments'}"


def _where(error: BaseException) -> str:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users_file(frame.filename)]
    frames = [frame for frame in frames if not frame.filename.endswith("contextlib.py")]
    return f"\n  at {frames[-1].filename}:{frames[-1].lineno}: {frames[-1].line}" if frames else ""


def _eager_failure(model: torch.nn.Module, args: Any, kwargs: Any) -> Exception | None:
    """Runs the model on copies of all that it might change."""
    try:
        shared = {id(parameter): parameter for parameter in model.parameters()}
        model, args, kwargs = copy.deepcopy((model, args, kwargs), shared)
    except Exception:  # Then there is no safe way to tell.
        return None
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            model(*args, **kwargs)
    except Exception as error:
        return error
    return None


def _explain(error: Exception, model: torch.nn.Module, args: Any, kwargs: Any) -> ExportError:
    if (failure := _eager_failure(model, args, kwargs)) is not None:
        return ExportError(_misfit(model, args, kwargs, f"{failure}{_where(failure)}"))
    reason = "\n".join(str(error).strip().split("\n")[:12])
    if "DataDependent" in type(error).__name__:
        reason = (
            "Python code branches on, or needs the value of, a tensor's data. Use torch.cond, torch.while_loop or "
            f"torch.where, or state what is known with torch._check. ({reason.splitlines()[0]})"
        )
    return ExportError(f"torch.export cannot capture the model, which does run in eager: {reason}{_where(error)}")
