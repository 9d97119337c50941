"""What patterns may know of the back end that they are run for."""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Callable
from typing import NamedTuple, ParamSpec, TypeVar

from torchkiln.lowering.ir.dtypes import DType, float32, float64

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Backend(NamedTuple):
    is_portable: bool = False  # linalg for any target, as opposed to our own kernels for one CPU
    # Stock compilers turn f64 into f32 by default, so the linalg of a model without f64 tensors has no f64 at all.
    # What is still an f64 there is computed in integers, which is exact but slow.
    emulates_doubles: bool = False
    # IREE's runtime counts subnormal floats as zero, and so do its exp and log. Our own runtime keeps them.
    may_flush_subnormals: bool = False


TUNED = Backend()
current_backend: contextvars.ContextVar[Backend] = contextvars.ContextVar("backend", default=TUNED)


def is_portable() -> bool:
    return current_backend.get().is_portable


def unless_portable(
    other: Callable[Arguments, Result],
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Makes a function give way to `other`, where patterns are run for portable linalg."""

    def decorate(own: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        @functools.wraps(own)
        def function(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            return (other if is_portable() else own)(*args, **kwargs)

        return function

    return decorate


def may_flush_subnormals() -> bool:
    return current_backend.get().may_flush_subnormals


def widest_float() -> DType:
    """For a pattern to which f64 is welcome, but that is right in f32 too."""
    return float32 if current_backend.get().emulates_doubles else float64
