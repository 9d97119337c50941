"""A matrix that is both multiplied and looked up in, such as a tied embedding, is stored only as packed panels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torchkiln.lowering.ir.index import Size, ceildiv, smaller, sole_atom
from torchkiln.lowering.ir.scalar import Scalar
from torchkiln.lowering.ir.steps import Layout
from torchkiln.lowering.ir.tensor import Constant
from torchkiln.lowering.tuned.gemm import Gemm

if TYPE_CHECKING:
    from torchkiln.lowering.tuned.planner import TunedPlanner

_SMALLEST = 4096  # elements; a smaller matrix is cheaper to keep twice


@dataclass(frozen=True)
class InPanels(Layout):
    """`order` names the matrix's column axis and then its depth axis."""

    columns: int

    def address(self, position: Sequence[Size]) -> Size:
        (column, k), (_, depth, width) = (position[axis] for axis in self.order), self.buffer.dims
        panel = column // width
        return (panel * depth + k) * width + column - smaller(panel * width, self.columns - width)

    @property
    def is_row_major(self) -> bool:
        return False


def share_panels(planner: TunedPlanner) -> None:
    """Gives such matrices their layout, before any kernel reads them."""
    for recipe in planner.fusion.recipes.values():
        if type(recipe) is not Gemm or len(recipe.product.depth) != 1:
            continue
        source = recipe.product
        right: Scalar = planner.resolved(source.right)
        load = right.args[0] if right.op == "cast" else right
        matrix, column, (depth,) = load.detail, source.axes[source.column], source.depth
        if not isinstance(matrix, Constant) or matrix in planner.layouts or matrix.numel < _SMALLEST:
            continue
        axes = [sole_atom(index) for index in load.sizes]
        if axes not in ([column, depth], [depth, column]) or matrix.numel != column.extent * depth.extent:
            continue
        width = recipe.tile_for(planner.machine, column.extent).width
        if ceildiv(column.extent, width) > 1 and planner.fusion.readers[matrix] - planner.fusion.recipes.keys():
            panels = recipe.panels(planner, right, [], column, [depth], width)
            planner.layouts[matrix] = InPanels(panels, (axes.index(column), axes.index(depth)), column.extent)
