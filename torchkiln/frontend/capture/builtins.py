"""`len`, `int` and `float` that let a symbolic size or a tensor's value through, which Python's own cannot."""

from __future__ import annotations

from typing import Any

import torch


def _length(value: Any) -> Any:
    return value.shape[0] if isinstance(value, torch.Tensor) and value.dim() else len(value)


def _converting(kind: type, convert: Any) -> type:
    """A class, so that `isinstance` goes on working."""

    class Standing(type):
        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, kind)

        def __call__(cls, *args: Any) -> Any:
            if len(args) == 1 and isinstance(args[0], torch.Tensor) and not args[0].is_complex():
                args = ((args[0].long() if kind is int else args[0].double()).item(),)
            is_symbolic = len(args) == 1 and isinstance(args[0], torch.SymInt | torch.SymFloat)
            return convert(args[0]) if is_symbolic else kind(*args)

    return Standing(kind.__name__, (), {})


SYMBOLIC_BUILTINS = {
    "len": _length,
    "int": _converting(int, torch.sym_int),
    "float": _converting(float, torch.sym_float),
}
