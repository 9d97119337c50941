"""Sorting a product's axes into the batch, the rows and the column of a matrix product."""

from __future__ import annotations

from collections.abc import Sequence

from torchkiln.lowering.ir.index import Size, estimate
from torchkiln.lowering.ir.products import Contraction
from torchkiln.lowering.ir.scalar import Scalar
from torchkiln.lowering.kernels.parts.axes import Nest
from torchkiln.lowering.kernels.parts.output import Output


def shared_columns(product: Contraction) -> Size:
    """How many neighbouring results share their left operand."""
    nest = Nest([product.axes[product.column]], [product.left]).split()
    return nest.axes[-1].extent if nest.axes and nest.axes[-1] not in nest.values[0].variables else 1


def has_columns(product: Contraction) -> bool:
    return estimate(shared_columns(product)) >= 3


def kind_of(product: Contraction) -> str:
    return f"conv {'x'.join(map(str, product.window.filters.shape[2:]))}" if product.window else "matmul"


class Arrangement:
    """The groups of a convolution become a batch axis, so `left`, `rights` and `output` are given in the new axes."""

    def __init__(self, product: Contraction, left: Scalar, rights: Sequence[Scalar], output: Output) -> None:
        nest = Nest([product.axes[product.column]], [product.left], [left, output.place, output.value, *rights]).split()
        *groups, self.column = nest.axes
        self.left, place, value, *self.rights = nest.followers
        self.output = Output(place, value, output.element)
        others = [*(a for n, a in enumerate(product.axes) if n != product.column and a.extent != 1), *groups]
        self.batch = [axis for axis in others if any(axis in right.variables for right in self.rights)]
        self.rows = [axis for axis in others if axis not in self.batch]
