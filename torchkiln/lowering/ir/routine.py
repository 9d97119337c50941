"""Loops that write memory in an order of their own: sorting, scattering, factorizations, and every tuned kernel.

with Routine([rows]) as routine:              # the body runs once for each position, in parallel
    (row,) = routine.position
    sums = routine.output(x.shape, x.dtype)
    running = routine.variable(const(0, x.dtype.arithmetic))
    with routine.loop(x.shape[1]) as i:
        running.set(running.get() + x.at(row, i))
        routine.write(sums, (row, i), running.get())
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from torchkiln.lowering.ir import dtypes
from torchkiln.lowering.ir.dtypes import DType
from torchkiln.lowering.ir.index import Size, Var, named
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.scalar import Complex, Scalar, const, convert, local, loop_variables, scalar
from torchkiln.lowering.ir.tensor import Node, Tensor, given, real_parts

# How many f32 sums fit the CPU's registers. A pattern may choose its loops by it; the planner fills it in.
SUMS_IN_REGISTERS = Var(None)


class Action(Enum):
    STORE = auto()  # values: the place (a load), and the value
    BIND = auto()  # values: a local, and the value that it takes now
    RAISE = auto()  # values: a local for the old value, a place that other workers use too, and its least new value
    LET = auto()  # `variable` takes values[0]
    LOOP = auto()  # `variable` counts from 0 to values[0]
    LANES = auto()  # all of `variable`'s values at once, as vectors
    IF = auto()  # values: the condition; two bodies
    WHILE = auto()  # values: the condition, which is tested after bodies[0] and before bodies[1]
    HOIST = auto()  # computes its values here, ahead of their use
    PREFETCH = auto()  # values: a place that will be needed soon, the locality, and whether it will be written


@dataclass
class Statement:
    kind: Action
    values: tuple[Scalar, ...] = ()
    bodies: tuple[list[Statement], ...] = ()
    variable: Var | None = None
    independent: bool = False


def statements_in(body: Sequence[Statement]) -> Iterator[Statement]:
    for statement in body:
        yield statement
        for inner in statement.bodies:
            yield from statements_in(inner)


def values_in(body: Sequence[Statement]) -> list[Scalar]:
    return [value for statement in statements_in(body) for value in statement.values]


def map_values(body: Sequence[Statement], change: Callable[[Scalar], Scalar]) -> list[Statement]:
    return [
        Statement(
            s.kind,
            tuple(map(change, s.values)),
            tuple(map_values(inner, change) for inner in s.bodies),
            s.variable,
            s.independent,
        )
        for s in body
    ]


class Private(Tensor):
    """Memory of a fixed, small size that one position of a routine has to itself."""


class Register:
    def __init__(self, routine: Routine, dtype: DType) -> None:
        self._routine, self._dtype = routine, dtype
        self._cells = [Private((), dtype.real) for _ in range(2 if dtype.is_complex else 1)]

    def get(self) -> Any:
        parts = [self._routine.read(cell) for cell in self._cells]
        return Complex(*parts) if self._dtype.is_complex else parts[0]

    def set(self, value: Any) -> None:
        value = convert(value, self._dtype)
        for cell, part in zip(self._cells, _parts(value), strict=True):
            self._routine.write(cell, (), part)


def _parts(value: Any) -> list[Scalar]:
    return [value.real, value.imag] if isinstance(value, Complex) else [value]


class Routine(Node):
    """Statements that run once for each position in `shape`. No two positions may write one element.

    Other tensors are read with `.at`. The routine's own outputs change, so they are read with `read`.
    """

    cycles: Size = 0  # roughly its time, where its builder knows that
    touched: dict[Tensor, bool] | None = None  # what a dispatch has found in the finished body

    def __init__(self, shape: Sequence[Size] = ()) -> None:
        super().__init__()
        self.shape = tuple(map(named, shape))
        self.axes, self.position = loop_variables(self.shape)
        self.outputs: dict[Tensor, Tensor | None] = {}  # with the tensor that each starts as
        self.reads_once = False  # whether each load stands in no loop that it does not depend on
        self.turn = Var(None)  # how many positions this worker has just run, one after the other, before this one
        self.body: list[Statement] = []
        self._open = [self.body]

    def __enter__(self) -> Routine:
        return self

    def __exit__(self, *_: object) -> None:
        for made in (self, *self.outputs):
            made.renumber()  # the body may have made tensors that it reads

    def output(self, shape: Sequence[Size], dtype: DType, initial: Tensor | None = None) -> Tensor:
        """A result, or working memory. It starts as `initial` (in place, if nothing else needs that), or undefined."""
        assert initial is None or initial.dtype is dtype
        tensor = given(shape, dtype, self)
        self.outputs[real_parts(tensor)] = real_parts(initial) if initial else None
        return tensor

    def add(self, statement: Statement) -> None:
        self._open[-1].append(statement)

    def bind(self, value: Scalar) -> Scalar:
        """`value` as it is at this point."""
        if value.op is Opcode.CONST:
            return value
        held = local(value.dtype)
        self.add(Statement(Action.BIND, (held, value)))
        return held

    def index(self, size: Size) -> Size:
        """`size`, computed once here. Expressions built on it stay small."""
        return size if isinstance(size, int) else self.bind(scalar(size)).as_index()

    def let(self, variable: Var, size: Size) -> None:
        self.add(Statement(Action.LET, (scalar(size),), variable=variable))

    def read(self, tensor: Tensor, *indices: Any) -> Any:
        """The element of an output as it is at this point, ready for arithmetic."""
        parts = [self.bind(part) for part in _parts(tensor.at(*indices))]
        return Complex(*parts) if tensor.dtype.is_complex else parts[0]

    def write(self, tensor: Tensor, indices: Sequence[Any], value: Any) -> None:
        if 0 not in tensor.shape:
            for place, part in zip(_parts(tensor.stored(*indices)), _parts(convert(value, tensor.dtype)), strict=True):
                self.add(Statement(Action.STORE, (place, part)))

    def raised(self, tensor: Tensor, indices: Sequence[Any], least: Any) -> Scalar:
        """Raises an integer to `least` in one indivisible step, and gives what it was.

        Whoever sees the new value also sees all that this worker has written before.
        """
        old = local(tensor.dtype)
        self.add(Statement(Action.RAISE, (old, tensor.stored(*indices), scalar(least, tensor.dtype))))
        return old

    def prefetch(self, place: Scalar, locality: int = 2, to_write: bool = False) -> None:
        """`locality` 3 asks for the first cache, and 2 for the second. Any address is harmless."""
        self.add(Statement(Action.PREFETCH, (place, const(locality, dtypes.int32), const(to_write, dtypes.bool_))))

    def variable(self, initial: Any) -> Register:
        """A changing value, of `initial`'s dtype. It may not be set inside an independent loop."""
        initial = initial if isinstance(initial, Complex) else scalar(initial)
        variable = Register(self, initial.dtype)
        variable.set(initial)
        return variable

    @contextlib.contextmanager
    def inside(self, body: list[Statement]) -> Iterator[None]:
        self._open.append(body)
        yield
        self._open.pop()

    @contextlib.contextmanager
    def loop(self, count: Any, independent: bool = False) -> Iterator[Size]:
        """Counts from 0 to `count`, a size or integer Scalar. Turns that are `independent` may run as vector lanes."""
        count = scalar(count, dtypes.int64)
        if count.op is Opcode.CONST and count.number == 1:
            yield 0
            return
        variable = Var(count.as_index())
        statement = Statement(Action.LOOP, (count,), ([],), variable, independent)
        self.add(statement)
        with self.inside(statement.bodies[0]):
            yield variable.index

    @contextlib.contextmanager
    def lanes(self, count: int) -> Iterator[Size]:
        """Gives all of range(count) at once: whatever depends on it is a vector."""
        lane = Var(count)
        statement = Statement(Action.LANES, (), ([],), lane)
        self.add(statement)
        with self.inside(statement.bodies[0]):
            yield lane.index

    @contextlib.contextmanager
    def when(self, condition: Any) -> Iterator[None]:
        statement = Statement(Action.IF, (scalar(condition, dtypes.bool_),), ([], []))
        self.add(statement)
        with self.inside(statement.bodies[0]):
            yield

    def otherwise(self) -> contextlib.AbstractContextManager[None]:
        """Follows a `when` directly."""
        assert self._open[-1][-1].kind is Action.IF
        return self.inside(self._open[-1][-1].bodies[1])

    @contextlib.contextmanager
    def loop_while(self, condition: Callable[[], Any]) -> Iterator[None]:
        """Repeats while `condition()`, which may read variables and outputs, holds."""
        statement = Statement(Action.WHILE, (), ([], []))
        self.add(statement)
        with self.inside(statement.bodies[0]):
            statement.values = (scalar(condition(), dtypes.bool_),)
        with self.inside(statement.bodies[1]):
            yield
