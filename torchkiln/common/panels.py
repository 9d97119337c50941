"""A weight that its owner packs for a product, so that all programs over one model can share the packed copy."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

KEY = "panels"  # among an artifact's extras: the fields of each that it needs


class Panels(NamedTuple):
    """A view [column, depth...] of a weight's elements, as [panel, depth..., column]. The last panel may overlap."""

    weight: str
    start: int
    steps: tuple[int, ...]
    shape: tuple[int, ...]
    width: int

    @staticmethod
    def from_json(fields: list[Any]) -> Panels:
        weight, start, steps, shape, width = fields
        return Panels(weight, start, tuple(steps), tuple(shape), width)

    @property
    def packed_shape(self) -> tuple[int, ...]:
        return math.ceil(self.shape[0] / self.width), *self.shape[1:], self.width

    @property
    def key(self) -> str:
        """The name of the parameter that holds them."""
        return ".".join(map(str, (self.weight, self.start, *self.steps, *self.shape, self.width)))
