"""Checks on sizes that are compiled in, so that every caller of the artifact gets them, and not only our runtime."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Iterable, Mapping
from typing import Any

from torchkiln.common.signature import MAX_TENSOR_BYTES, Method
from torchkiln.lowering.conversion import symbols
from torchkiln.lowering.ir.dtypes import bool_, int64
from torchkiln.lowering.ir.index import Atom, Monomial, Size, Symbol, atoms_of, terms_of
from torchkiln.lowering.ir.program import InputSize, require
from torchkiln.lowering.ir.scalar import Data, Scalar, const, maximum, scalar
from torchkiln.lowering.ir.tensor import Tensor
from torchkiln.lowering.registry import Refused


def _all(conditions: Iterable[Any]) -> Scalar:
    return functools.reduce(operator.and_, conditions, const(True, bool_))


def require_exported_sizes(method: Method, known: dict[str, Any], inputs: dict[Symbol, InputSize]) -> None:
    """The arguments' sizes must keep the export's relations, ranges and guards. What is read goes into `inputs`."""
    for place, spec in enumerate(method.inputs):
        conditions: list[Scalar | bool] = []
        solved = {size.axis: (symbol, size) for symbol, size in inputs.items() if size.argument == place}
        for axis, text in ((axis, text) for axis, text in enumerate(spec.shape) if isinstance(text, str)):
            inputs[actual := Symbol(name=f"{spec.name}.shape[{axis}]")] = InputSize(place, axis)
            with contextlib.suppress(Refused):  # it is refused as an argument
                conditions.append(scalar(actual.index).eq(symbols.evaluate(text, known)))
            if axis in solved:
                symbol, size = solved[axis]
                low, high = method.ranges.get(symbol.name, (0, None))
                conditions += [actual.index >= low * size.factor + size.offset, high is None or symbol.index <= high]
        message = f"{spec.name} must have the shape [{', '.join(map(str, spec.shape))}], with each size in its range"
        require((), functools.partial(_all, conditions), message)
    for guard in method.guards:
        with contextlib.suppress(Refused):  # a power that the host cannot take; our runtime still checks it
            require((), functools.partial(symbols.evaluate, guard, known), f"the export holds only if {guard}")


def _parts(atom: Atom) -> tuple[Size, ...]:
    return (atom.formula,) if isinstance(atom, Symbol) and atom.formula is not None else atom.operands


def _depends_on_data(atom: Atom) -> bool:
    if isinstance(atom, Data) or (isinstance(atom, Symbol) and atom.read_from):
        return True
    return any(_depends_on_data(inner) for size in _parts(atom) for inner in atoms_of(size))


def _fits(products: Mapping[Monomial, int]) -> Scalar:
    """By division, which cannot overflow."""

    def fits(monomial: Monomial, factor: int) -> Scalar:
        sizes = [abs(scalar(atom.index)) for atom in monomial]
        room = functools.reduce(
            lambda left, size: left / maximum(size, 1), sizes, const(MAX_TENSOR_BYTES // factor, int64)
        )
        return functools.reduce(operator.or_, (size.eq(0) for size in sizes), room > 0)

    return _all(fits(*pair) for pair in products.items())


class SizeLimit:
    """Refuses a call in which a tensor of one block would be so large that its size overflows."""

    _MESSAGE = f"a tensor would take more than 2**{MAX_TENSOR_BYTES.bit_length() - 1} bytes, which is the limit"

    def __init__(self) -> None:
        self._largest: dict[Monomial, int] = {}  # each product of sizes, with the largest factor seen on it
        self._of_arguments: dict[Monomial, int] = {}

    def note(self, tensor: Tensor) -> None:
        if not isinstance(tensor.numel, int):
            self._note(tensor.numel * 16)  # as the widest dtype, which also leaves room for a kernel's padded copy

    def _note(self, size: Size) -> None:
        for monomial, factor in terms_of(size).items():
            if not monomial or abs(factor) <= self._largest.get(monomial, 0):
                continue
            is_new, self._largest[monomial] = monomial not in self._largest, abs(factor)
            for atom in monomial if is_new else ():
                for inner in _parts(atom):
                    self._note(inner)
            if any(map(_depends_on_data, monomial)):
                require((), functools.partial(_fits, {monomial: abs(factor)}), self._MESSAGE)
            else:
                self._of_arguments[monomial] = abs(factor)

    def close(self) -> None:
        """One check covers all that follows from the arguments' sizes alone."""
        require((), functools.partial(_fits, self._of_arguments), self._MESSAGE)
