"""Which pattern lowers which op."""

from __future__ import annotations

import functools
import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from torchkiln.lowering.ir.dtypes import DType
from torchkiln.lowering.ir.index import Size

Pattern = TypeVar("Pattern", bound=Callable[..., Any])
_patterns: dict[str, Callable[..., Any]] = {}


class Refused(Exception):
    """Raised by a pattern for a form of its op that it cannot lower. The message is the reason that users read."""


@dataclass(frozen=True)
class Op:
    """The op being lowered, and the results that PyTorch gives it.

    A size that depends on data is None in `shapes`; the pattern's result defines it. An absent result's dtype is None.
    """

    packet: str  # such as "aten.add"
    overload: str  # such as "Tensor" or "default"
    shapes: tuple[tuple[Size, ...], ...]
    dtypes: tuple[Any, ...]

    @property
    def shape(self) -> tuple[Size, ...]:
        return self.shapes[0]

    @property
    def dtype(self) -> DType:
        return self.dtypes[0]


def pattern(*names: str) -> Callable[[Pattern], Pattern]:
    """Registers `function(op, *operands)` for whole packets ("aten.add") or single overloads ("aten.var.default").

    Operands come in schema order as Tensors, Python values, lists, Indexes (SymInt) and Scalars (SymFloat, SymBool).
    The function returns a Tensor, or a sequence with an entry for each result; each is converted to its result's dtype.
    """

    def register(function: Pattern) -> Pattern:
        for name in names:
            _patterns[name] = function
        return function

    return register


@functools.cache
def _load_patterns() -> None:
    earlier = dict(_patterns)
    package = importlib.import_module("torchkiln.lowering.patterns")
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        importlib.import_module(module.name)
    _patterns.update(earlier)  # a user's pattern outranks ours


def find_pattern(packet: str, overload: str) -> Callable[..., Any] | None:
    _load_patterns()
    return _patterns.get(f"{packet}.{overload}") or _patterns.get(packet)


def supported_ops() -> frozenset[str]:
    _load_patterns()
    return frozenset(_patterns)
