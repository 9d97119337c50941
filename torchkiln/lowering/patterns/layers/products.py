"""Matrix products."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torchkiln.lowering.ir.dtypes import DType
from torchkiln.lowering.ir.index import Size, estimate
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.products import contract
from torchkiln.lowering.ir.scalar import convert
from torchkiln.lowering.ir.tensor import Computed, Tensor, compute, permute
from torchkiln.lowering.registry import Op, pattern

_FEW_COLUMNS = 16


def matrix_product(a: Tensor, b: Tensor, shape: Sequence[Size], dtype: DType) -> Tensor:
    """`a @ b` as torch.matmul defines it, in the arithmetic type."""

    def factors(position: Sequence[Size], inner: Sequence[Size]) -> tuple[Any, Any]:
        batch = list(position)
        column = [batch.pop()] if b.rank > 1 else []
        row = [batch.pop()] if a.rank > 1 else []
        return a.broadcast_at(*batch, *row, *inner), b.broadcast_at(*batch, *inner, *column)

    if _is_transposed(a) and b.rank > 1 and estimate(shape[-1]) <= _FEW_COLUMNS < estimate(shape[-2]) // 4:
        # As in the gradient of a low-rank adapter. The lanes then run along the rows, which lie side by side.
        return contract(shape, dtype, [a.shape[-1]], lambda *at: factors(*at)[::-1], column=-2)
    return contract(shape, dtype, [a.shape[-1]], factors)


def _is_transposed(matrix: Tensor) -> bool:
    if not isinstance(matrix, Computed) or matrix.rank < 2 or matrix.body.op is not Opcode.LOAD:
        return False
    return matrix.body.sizes[-1:] == (matrix.position[-2],)


@pattern("aten.mm.default", "aten.bmm.default", "aten.matmul", "aten.mv", "aten.dot", "aten._int_mm")
def matmul(op: Op, a: Tensor, b: Tensor) -> Tensor:
    return matrix_product(a, b, op.shape, op.dtype)


@pattern("aten.addmm.default", "aten.baddbmm.default", "aten.addmv")
def add_product(op: Op, addend: Tensor, a: Tensor, b: Tensor, beta: Any, alpha: Any) -> Tensor:
    dtype, product = op.dtype.arithmetic, matrix_product(a, b, op.shape, op.dtype)

    def scaled(value: Any, factor: Any) -> Any:
        return value if factor == 1 else value * convert(factor, dtype)

    def element(*at: Size) -> Any:
        value = scaled(product.at(*at), alpha)
        return value if beta == 0 else value + scaled(addend.broadcast_at(*at).to(dtype), beta)  # beta 0 drops NaN

    return compute(op.shape, op.dtype, element)


@pattern("aten.linear")
def linear(op: Op, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    weight = permute(weight, range(weight.rank - 1, -1, -1))
    return matmul(op, x, weight) if bias is None else add_product(op, bias, x, weight, 1, 1)
