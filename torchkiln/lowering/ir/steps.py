"""A planned method: buffers, and the steps that read and write them, in order."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from torchkiln.lowering.ir.dtypes import DType
from torchkiln.lowering.ir.index import Size, Symbol, Var, flatten, map_atoms, named, product
from torchkiln.lowering.ir.program import Function, Parameter
from torchkiln.lowering.ir.repeats import first_of
from torchkiln.lowering.ir.rewrite import loads_in
from torchkiln.lowering.ir.routine import Private, Routine, values_in
from torchkiln.lowering.ir.scalar import Scalar
from torchkiln.lowering.ir.tensor import Origin, Tensor, tensor_of


class Buffer(Tensor):
    """Memory, as kernels see it: one flat axis. The host gives it the type `dims`."""

    def __init__(
        self, dims: Sequence[Size], dtype: DType, data: Callable[[], np.ndarray] | None = None, name: str = ""
    ) -> None:
        self.dims = tuple(map(named, dims))
        super().__init__([product(self.dims)], dtype)
        self.data = data  # a constant's bytes, made only when they are written out
        self.name = name  # a constant's name in the model
        self.parameter: Parameter | None = None  # of a constant that is given at load

    @functools.cached_property
    def room(self) -> list[Size]:
        """The sizes that it gets memory for. One that data decides may have a limit, which no data changes."""
        return [map_atoms(size, lambda atom: atom.at_most if isinstance(atom, Symbol) else None) for size in self.dims]

    @functools.cached_property
    def bytes(self) -> Size:
        return product(self.room) * self.dtype.bytes

    @property
    def is_constant(self) -> bool:
        return self.data is not None or self.parameter is not None


@dataclass(frozen=True)
class Layout:
    """A tensor in a buffer, with its axes in `order`, outermost first."""

    buffer: Buffer
    order: tuple[int, ...]

    def address(self, position: Sequence[Size]) -> Size:
        return flatten([position[axis] for axis in self.order], [self.buffer.dims[axis] for axis in self.order])

    def at(self, position: Sequence[Size]) -> Scalar:
        return self.buffer.stored(self.address(position))

    @property
    def is_row_major(self) -> bool:
        order = [axis for axis in self.order if self.buffer.dims[axis] != 1]
        return order == sorted(order)


class Step(abc.ABC):
    @property
    @abc.abstractmethod
    def reads(self) -> Sequence[Tensor]:
        """Every buffer that it takes, those that it overwrites included."""

    @property
    def writes(self) -> Sequence[Tensor]:
        return ()

    @property
    def overwrites(self) -> Sequence[Tensor]:
        """The buffers whose memory its results take over."""
        return ()

    @property
    def may_fail(self) -> bool:
        return False

    def inner_blocks(self) -> Sequence[Steps]:
        return ()


def _touched_by(routine: Routine) -> dict[Tensor, bool]:
    if routine.touched is None:
        routine.touched = {}
        for load in loads_in(values_in(routine.body)):
            routine.touched[tensor_of(load)] = routine.touched.get(tensor_of(load)) or not loads_in(load.below)
    return routine.touched


@dataclass(eq=False)
class Dispatch(Step):
    """A routine on buffers, with a workgroup for each position."""

    routine: Routine
    kind: str
    flops: Size = 0
    dtype: str = "float32"
    pieces: Size = 1  # that workers can share
    touches_a_part: bool = False  # of its buffers, so their sizes say nothing of its traffic
    could_replace: Mapping[Tensor, Buffer] = field(default_factory=dict)  # as an Update's `replaces`
    mark: int | None = None  # an operand that keeps IREE from merging it with an equal dispatch
    waits_for: Sequence[Tensor] = ()  # operands that it never touches, which order it after their makers

    @functools.cached_property
    def touched(self) -> dict[Tensor, bool]:
        """Each tensor that it reads or writes, with whether it does so at some address that depends on no data."""
        first, own = first_of(self.routine)
        return {own.get(tensor, tensor): is_direct for tensor, is_direct in _touched_by(first).items()}

    @functools.cached_property
    def loaded(self) -> list[Tensor]:
        return [each for each in self.touched if not isinstance(each, Private) and each not in self.routine.outputs]

    @property
    def reads(self) -> Sequence[Tensor]:
        return [*self.loaded, *self.overwrites, *self.waits_for]

    @property
    def writes(self) -> Sequence[Tensor]:
        return list(self.routine.outputs)

    @property
    def overwrites(self) -> Sequence[Tensor]:
        return [initial for initial in self.routine.outputs.values() if initial]


@dataclass(eq=False)
class Update(Step):
    """New values of state, not yet a dispatch. An old element is read only to make the new one in its place."""

    axes: Sequence[Var]
    stores: dict[Scalar, Scalar]  # values by place
    replaces: dict[Tensor, Buffer]  # the old buffer of each new one
    origin: Origin

    @property
    def reads(self) -> Sequence[Tensor]:
        return list(dict.fromkeys(map(tensor_of, loads_in(self.stores.values()))))

    @property
    def writes(self) -> Sequence[Tensor]:
        return list(self.replaces)


@dataclass(eq=False)
class Blank(Step):
    """Makes a buffer that nothing writes."""

    buffer: Buffer

    @property
    def reads(self) -> Sequence[Tensor]:
        return ()

    @property
    def writes(self) -> Sequence[Tensor]:
        return [self.buffer]


@dataclass(eq=False)
class Verify(Step):
    code: Scalar
    failures: list[tuple[str, str]]

    @property
    def reads(self) -> Sequence[Tensor]:
        return [tensor_of(load) for load in loads_in([self.code]) if isinstance(tensor_of(load), Buffer)]

    @property
    def may_fail(self) -> bool:
        return True


@dataclass
class Steps:
    arguments: list[Buffer]
    steps: list[Step] = field(default_factory=list)
    results: list[Buffer] = field(default_factory=list)

    @property
    def captured(self) -> list[Tensor]:
        """What it reads from outside."""
        own = {*self.arguments, *(buffer for step in self.steps for buffer in step.writes)}
        read = [*(buffer for step in self.steps for buffer in step.reads), *self.results]
        return [buffer for buffer in dict.fromkeys(read) if buffer not in own]


@dataclass(eq=False)
class Control(Step):
    """A branch on `operands[0]`, or a loop that starts from `operands` and may change them in place."""

    is_loop: bool
    operands: list[Buffer]
    blocks: list[Steps]
    outputs: list[Buffer]

    @property
    def reads(self) -> Sequence[Tensor]:
        return [*self.operands, *(buffer for block in self.blocks for buffer in block.captured)]

    @property
    def writes(self) -> Sequence[Tensor]:
        return self.outputs

    @property
    def overwrites(self) -> Sequence[Tensor]:
        return self.operands if self.is_loop else ()

    def inner_blocks(self) -> Sequence[Steps]:
        return self.blocks

    @property
    def may_fail(self) -> bool:
        return any(step.may_fail for block in self.blocks for step in block.steps)


@dataclass
class Plan:
    function: Function
    block: Steps
    state: dict[int, Buffer]  # by slot
    addressed: Callable[[Scalar], Scalar]  # puts on buffers what the host reads for a size
    preparation: list[Dispatch] = field(default_factory=list)  # runs once, at load

    @property
    def replaced_state(self) -> list[Buffer]:
        return [self.state[slot] for slot in self.function.state_written if slot in self.state]
