"""Builds equal routines once. Each layer after the first gets that routine with its own buffers."""

from __future__ import annotations

import contextvars
import enum
import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from torchkiln.lowering.ir.dtypes import DType
from torchkiln.lowering.ir.index import Applied, Index, Symbol, Var, ordered_terms
from torchkiln.lowering.ir.rewrite import Rewriter, loads_in
from torchkiln.lowering.ir.routine import Private, Routine, Statement, map_values, values_in
from torchkiln.lowering.ir.scalar import Data, Local, Scalar, node
from torchkiln.lowering.ir.tensor import Computed, Node, Tensor, tensor_of

# By outline: the routine, and the tensors that its ingredients mention.
built_routines: contextvars.ContextVar[dict[Hashable, tuple[Routine, list[Tensor]]]] = contextvars.ContextVar("built")
_BESIDE_THE_POINT = ("context", "origin", "serial", "nesting", "form")  # attributes on which no loop depends


class Repeated(Routine):
    """`first`, on the tensors that `own` gives for its own. The body is written out only if something asks for it."""

    def __init__(self, first: Routine, own: Mapping[Tensor, Tensor]) -> None:
        Node.__init__(self)
        self.first, self.own, self.outputs = first, own, {}
        self.shape, self.axes, self.position, self.turn = first.shape, first.axes, first.position, first.turn

    @functools.cached_property
    def body(self) -> list[Statement]:  # type: ignore[override]
        def moved(value: Scalar) -> Scalar:
            if not isinstance(tensor := value.detail, Tensor) or tensor not in self.own:
                return value
            return node(value.op, value.dtype, sizes=value.sizes, detail=self.own[tensor])

        is_first = all(theirs is own for theirs, own in self.own.items())
        return list(self.first.body) if is_first else map_values(self.first.body, Rewriter({}, moved))


def first_of(routine: Routine) -> tuple[Routine, Mapping[Tensor, Tensor]]:
    """The routine whose body serves for this one, and this one's tensor for each of that one's which differs."""
    is_unchanged = isinstance(routine, Repeated) and "body" not in vars(routine)
    return (routine.first, routine.own) if is_unchanged else (routine, {})  # type: ignore[attr-defined]


def built_once(build: Callable[[], Routine], *ingredients: Any) -> Routine:
    """What `build` returns, which must follow from `ingredients`: sizes, expressions on buffers, and objects of those.

    The routine is not to be changed afterwards.
    """
    outline, built = _Outline(), built_routines.get({})
    key = build.__qualname__, outline.number(ingredients), *outline.parts
    if key not in built:
        built[key] = (routine := build()), outline.tensors
        touched = map(tensor_of, loads_in(values_in(routine.body)))
        assert {each for each in touched if not isinstance(each, Private)}.issubset(outline.tensors), key[0]
    first, tensors = built[key]
    return Repeated(first, dict(zip(tensors, outline.tensors, strict=True)))


class _Outline:
    """Equal for values that differ only in which variables and tensors they use."""

    def __init__(self) -> None:
        self.parts: list[Hashable] = []
        self.tensors: list[Tensor] = []
        self._numbers: dict[int, tuple[int, Any]] = {}  # holding a part keeps its id its own

    def number(self, part: Any) -> Hashable:
        if part is None or isinstance(part, int | float | str):
            return repr(part)
        if isinstance(part, Symbol | DType | enum.Enum | frozenset):
            return part
        if isinstance(part, tuple | list):
            return tuple(map(self.number, part))
        if isinstance(part, Index):
            return tuple((self.number(monomial), factor) for monomial, factor in ordered_terms(part))
        if id(part) not in self._numbers:
            self.parts.append(self._described(part))
            self._numbers[id(part)] = len(self.parts), part
        return self._numbers[id(part)][0]

    def _described(self, part: Any) -> Any:
        if isinstance(part, Scalar) and isinstance(part.detail, Computed):  # Its definition does not count here.
            return part.op, part.dtype, self.number(part.sizes)
        if isinstance(part, Scalar):
            return part.op, part.dtype, self.number((part.binds, part.detail, part.args, part.sizes))
        if isinstance(part, Tensor) and not isinstance(part, Computed):
            self.tensors.append(part)
            return type(part), part.dtype, part.is_frozen, self.number(getattr(part, "dims", part.shape))
        if isinstance(part, Var):
            return Var, self.number(part.extent)
        if isinstance(part, Applied):
            return part.op, self.number(part.operands)
        if isinstance(part, Data):
            return Data, self.number(part.value)
        if isinstance(part, Local):
            return Local
        if isinstance(part, dict):
            return self.number(list(part.items()))
        if callable(part):  # an instruction
            return part
        return type(part), self.number(
            {name: each for name, each in vars(part).items() if name not in _BESIDE_THE_POINT}
        )
