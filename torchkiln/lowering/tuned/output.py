"""Where a product's elements go, and what is applied to them on the way."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torchkiln.lowering.fusion import Epilogue
from torchkiln.lowering.ir.index import Size, Var, estimate
from torchkiln.lowering.ir.rewrite import Rewriter, loads_in, walk
from torchkiln.lowering.ir.routine import Routine, Statement
from torchkiln.lowering.ir.scalar import Scalar, local
from torchkiln.lowering.ir.steps import Buffer
from torchkiln.lowering.ir.tensor import Computed
from torchkiln.lowering.plan import Planner
from torchkiln.lowering.tuned.reductions import distance
from torchkiln.lowering.tuned.tiles import FIRST_CACHE, prefetch


@dataclass
class Output:
    """`value`, an expression of the product's axes and of its element `element`, is stored at `place`."""

    place: Scalar
    value: Scalar
    element: Scalar

    @staticmethod
    def of(planner: Planner, tensor: Computed, layout: Any, epilogue: Epilogue | None) -> Output:
        if epilogue is None:
            element = local(tensor.dtype)
            return Output(layout.at(tensor.position), element, element)
        element = local(epilogue.product.dtype)
        body = Rewriter({}, lambda v: element if v.op == "load" and v.detail is epilogue.product else v)
        moved = Rewriter(dict(zip(tensor.axes, epilogue.position, strict=True)))
        value = planner.addressed(moved(body(planner.resolved(tensor.body))))
        return Output(layout.at(epilogue.position), value, element)

    @property
    def buffer(self) -> Buffer:
        return self.place.detail

    @property
    def is_light(self) -> bool:
        """Whether it is short enough to repeat for each row of a tile."""
        return sum(value.op != "const" for value in walk([self.value])) <= 14

    def prefetch(self, routine: Routine, positions: Sequence[Mapping[Any, Size]], along: Var) -> None:
        """Asks for the lines of the result and of a residual, which lie too far apart for the hardware."""
        for load in loads_in([self.place, self.value]):
            is_large = isinstance(load.detail, Buffer) and estimate(load.detail.numel) * load.dtype.bytes > FIRST_CACHE
            if is_large and distance(load, along) == 1 and len(load.variables) > 1 and len(loads_in([load])) == 1:
                for position in positions:
                    prefetch(
                        routine, load.detail, Rewriter(position).size(load.sizes[0]), 3, to_write=load is self.place
                    )

    def write(self, routine: Routine, position: Mapping[Any, Size], element: Scalar) -> None:
        rewrite = Rewriter(position, lambda value: element if value is self.element else value)
        routine.add(Statement("store", (rewrite(self.place), rewrite(self.value))))
