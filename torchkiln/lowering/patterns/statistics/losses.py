"""Losses over class labels. A label out of range fails the call."""

from __future__ import annotations

from torchkiln.lowering.ir import dtypes
from torchkiln.lowering.ir.index import Size
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.program import checked_indices
from torchkiln.lowering.ir.scalar import Scalar, scalar, where
from torchkiln.lowering.ir.tensor import Tensor, compute, reshape
from torchkiln.lowering.patterns.reducing import ReducedAxes
from torchkiln.lowering.registry import Op, pattern

_NONE, _MEAN, _SUM = range(3)


@pattern("aten.nll_loss_forward", "aten.nll_loss2d_forward")
def nll_loss(op: Op, x: Tensor, target: Tensor, weights: Tensor | None, reduction: int, ignored: Size) -> list[Tensor]:
    batched = x.rank > 1
    if not batched:
        x, target = reshape(x, [1, *x.shape]), reshape(target, [1])
    dtype = x.dtype.arithmetic

    def counts(*at: Size) -> Scalar:
        return target.at(*at).to(dtypes.int64).ne(ignored)

    counted = compute(target.shape, dtypes.int64, lambda *at: where(counts(*at), target.at(*at), 0))
    labels = checked_indices(counted, x.shape[1], what="a class label")

    def weight(*at: Size) -> Scalar:
        return where(counts(*at), scalar(1, dtype) if weights is None else weights.at(labels.at(*at)), 0)

    def loss(*at: Size) -> Scalar:
        return where(counts(*at), -x.at(at[0], labels.at(*at), *at[1:]) * weight(*at), 0)

    if reduction == _NONE and batched:
        return [compute(op.shape, dtype, loss), compute((), dtype, lambda: 0)]
    over = ReducedAxes(target.shape)
    total, total_weight = over.reduce(Opcode.ADD, dtype, loss), over.reduce(Opcode.ADD, dtype, weight)
    if reduction == _MEAN:
        total = over.map(lambda value, count: value / count, total, total_weight)
    return [over.result(total, ()), over.result(total_weight, ())]
