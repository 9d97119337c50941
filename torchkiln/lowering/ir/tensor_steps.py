"""The steps of a portable plan. Each is one op of the linalg or tensor dialect, and makes a new row-major tensor."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from torchkiln.lowering.ir.index import Size, Symbol, Var, product
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.scalar import Scalar
from torchkiln.lowering.ir.steps import Buffer, Step, Steps
from torchkiln.lowering.ir.tensor import Origin, Tensor


@dataclass(eq=False)
class TensorStep(Step):
    buffer: Buffer
    operands: Sequence[Buffer]
    origin: Origin
    is_isolated: bool = field(default=False, kw_only=True)  # whether a compiler must not fuse it into its readers

    @property
    def reads(self) -> Sequence[Tensor]:
        return self.operands

    @property
    def writes(self) -> Sequence[Tensor]:
        return [self.buffer]


@dataclass(eq=False)
class Generic(TensorStep):
    """`value` at each position of `axes`; with a `kind`, combined over `reduced`."""

    axes: Sequence[Var]
    reduced: Sequence[Var]
    kind: Opcode | None
    value: Scalar
    sources: Mapping[Tensor, Buffer]  # where each tensor that `value` reads lies
    mapped: Sequence[Scalar]  # the loads that become the op's inputs; the body extracts the others


class Reshape(TensorStep):
    """Only joins neighbouring axes, or only splits them."""


class Empty(TensorStep):
    """A tensor whose elements nothing reads."""


@dataclass(eq=False)
class Copy(TensorStep):
    """Gives a value memory of its own. `number` sets it apart from equal copies; None means that it has that."""

    number: int | None


@dataclass(eq=False)
class Fill(TensorStep):
    value: Scalar


@dataclass(eq=False)
class Transpose(TensorStep):
    order: Sequence[int]


@dataclass(eq=False)
class Broadcast(TensorStep):
    added: Sequence[int]


@dataclass(eq=False)
class Slice(TensorStep):
    offsets: Sequence[Size]
    steps: Sequence[Size]


@dataclass(eq=False)
class Insert(TensorStep):
    """Its operands are the part and the whole."""

    offsets: Sequence[Size]
    steps: Sequence[Size]


@dataclass(eq=False)
class Pad(TensorStep):
    before: Sequence[Size]
    after: Sequence[Size]
    fill: Scalar


@dataclass(eq=False)
class Concat(TensorStep):
    axis: int


@dataclass(eq=False)
class Softmax(TensorStep):
    axis: int


@dataclass(eq=False)
class Accumulate(TensorStep):
    """A matrix product, convolution or pooling, by its name in linalg. The last operand holds the starting values."""

    name: str
    stride: Sequence[int] = ()
    dilation: Sequence[int] = ()


@dataclass(eq=False)
class Scatter(TensorStep):
    """Its operands are the new rows, their numbers and the whole. Rows that share a number take effect in order."""

    kind: Opcode | None
    is_unique: bool


@dataclass(eq=False)
class Loop(Step):
    """Runs `body` `count` times, first on `operands` and then on its own results."""

    count: Size
    counter: Symbol
    operands: Sequence[Buffer]
    body: Steps
    outputs: Sequence[Buffer]
    skips_its_start: bool  # as a Repeat

    def inner_blocks(self) -> Sequence[Steps]:
        return [self.body]

    @property
    def reads(self) -> Sequence[Tensor]:
        return [*self.operands, *self.body.captured]

    @property
    def writes(self) -> Sequence[Tensor]:
        return self.outputs


def runs_of(fine: Sequence[Size], coarse: Sequence[Size]) -> list[list[int]] | None:
    """For each axis of `coarse`, the neighbouring axes of `fine` that it joins; None if it is no such reshape."""
    runs: list[list[int]] = []
    axis = 0
    for size in coarse:
        runs.append([])
        while not runs[-1] or product(fine[each] for each in runs[-1]) != size:
            if axis == len(fine):
                return None
            runs[-1].append(axis)
            axis += 1
    if any(size != 1 for size in fine[axis:]):
        return None
    for last in runs[-1:]:
        last += range(axis, len(fine))
    return runs
