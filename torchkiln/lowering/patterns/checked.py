"""A run-time check that counts only if the value that it guards is used."""

from __future__ import annotations

from torchkiln.lowering.ir.program import require
from torchkiln.lowering.ir.tensor import Tensor
from torchkiln.lowering.registry import Op, pattern


@pattern("torchkiln.checked")
def checked(op: Op, x: Tensor, holds: Tensor, message: str) -> Tensor:
    require(holds.shape, holds.at, message)
    return x
