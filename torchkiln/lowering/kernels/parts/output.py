"""Where a product's elements go, and what is applied to them on the way."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from torchkiln.lowering.ir.index import Size, Var, estimate
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.rewrite import Rewriter, loads_in, replace_all, walk
from torchkiln.lowering.ir.routine import Action, Routine, Statement
from torchkiln.lowering.ir.scalar import Scalar
from torchkiln.lowering.ir.steps import Buffer
from torchkiln.lowering.ir.tensor import tensor_of
from torchkiln.lowering.kernels.parts.reductions import distance
from torchkiln.lowering.kernels.parts.tiles import FIRST_CACHE, prefetch


@dataclass
class Output:
    """`value`, an expression of the product's axes and of its element `element`, is stored at `place`."""

    place: Scalar
    value: Scalar
    element: Scalar

    @property
    def buffer(self) -> Buffer:
        assert isinstance(self.place.detail, Buffer)
        return self.place.detail

    @property
    def is_light(self) -> bool:
        """Whether it is short enough to repeat for each row of a tile."""
        return sum(value.op is not Opcode.CONST for value in walk([self.value])) <= 14

    def prefetch(self, routine: Routine, positions: Sequence[Mapping[Var, Size]], along: Var) -> None:
        """Asks for the lines of the result and of a residual, which lie too far apart for the hardware."""
        for load in loads_in([self.place, self.value]):
            is_large = (
                isinstance(tensor_of(load), Buffer) and estimate(tensor_of(load).numel) * load.dtype.bytes > FIRST_CACHE
            )
            if is_large and distance(load, along) == 1 and len(load.variables) > 1 and len(loads_in([load])) == 1:
                for position in positions:
                    prefetch(
                        routine, tensor_of(load), Rewriter(position).size(load.sizes[0]), 3, to_write=load is self.place
                    )

    def write(self, routine: Routine, position: Mapping[Var, Size], element: Scalar) -> None:
        moved = Rewriter(position)
        routine.add(
            Statement(Action.STORE, (moved(self.place), replace_all(moved(self.value), {self.element: element})))
        )

    def after(self, element: Scalar) -> Output:
        """For a kernel whose sum must first become `element`."""
        return replace(self, value=replace_all(self.value, {self.element: element}))
