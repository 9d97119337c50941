"""The product of a mixture of experts with narrow weights."""

from __future__ import annotations

from collections.abc import Sequence

from torchkiln.lowering.ir.dtypes import float32
from torchkiln.lowering.ir.index import Size
from torchkiln.lowering.ir.products import contract
from torchkiln.lowering.ir.program import checked_indices
from torchkiln.lowering.ir.scalar import Scalar
from torchkiln.lowering.ir.tensor import Tensor
from torchkiln.lowering.patterns.lines import stored_once
from torchkiln.lowering.registry import Op, pattern


@pattern("torchkiln.routed_linear")
def routed_linear(
    op: Op, rows: Tensor, experts: Tensor, codes: Tensor, scales: Tensor, offsets: Tensor | None
) -> Tensor:
    """The weights are widened inside the sum, so a row reads only those of its own expert."""
    chosen, group = stored_once(checked_indices(experts, codes.shape[0], what="an expert")), codes.shape[3]

    def factors(position: Sequence[Size], inner: Sequence[Size]) -> tuple[Scalar, Scalar]:
        (row, column), (k,) = position, inner
        at = chosen.at(row).as_index(), column, k // group
        weight = codes.at(*at, k % group).to(float32) * scales.at(*at, 0).to(float32)
        return rows.at(row, k), weight if offsets is None else weight + offsets.at(*at, 0).to(float32)

    return contract(op.shape, float32, [rows.shape[1]], factors)
