"""The fused cross-entropy and its gradients, in stock ops. Stock tools fail on `nll_loss`, so it is written out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from iree.compiler import ir

from torchkiln.frontend.stock_dialect.numbers import make, sizes_of, value_of


def _aten(name: str, sizes: Sequence[str], *operands: Any, dtype: str = "f32") -> ir.Value:
    return make(f"torch.aten.{name}", f"vtensor<[{','.join(sizes)}],{dtype}>", *map(value_of, operands))


def _log_shares(hidden: ir.Value, weight: ir.Value, bias: ir.Value) -> ir.Value:
    pairs = sizes_of(hidden)[0], sizes_of(weight)[0]
    return _aten("_log_softmax", pairs, _aten("linear", pairs, hidden, weight, bias), 1, False)


def _label_column(labels: ir.Value, ignored: ir.Value) -> tuple[ir.Value, ir.Value]:
    """The labels, with zero for those that are ignored, and which of them count."""
    column = *sizes_of(labels), "1"
    labels = _aten("unsqueeze", column, labels, 1, dtype="si64")
    counts = _aten("ne.Scalar", column, labels, ignored, dtype="i1")
    return _aten("where.ScalarOther", column, counts, labels, 0, dtype="si64"), counts


def losses(hidden: ir.Value, weight: ir.Value, bias: ir.Value, labels: ir.Value, ignored: ir.Value) -> ir.Value:
    classes, counts = _label_column(labels, ignored)
    column = sizes_of(classes)
    own = _aten("neg", column, _aten("gather", column, _log_shares(hidden, weight, bias), 1, classes, False))
    return _aten("squeeze.dim", column[:1], _aten("where.ScalarOther", column, counts, own, 0.0), 1)


def gradients(
    gradient: ir.Value, hidden: ir.Value, weight: ir.Value, bias: ir.Value, labels: ir.Value, ignored: ir.Value
) -> list[ir.Value]:
    logs, (classes, counts) = _log_shares(hidden, weight, bias), _label_column(labels, ignored)
    pairs, column, none = sizes_of(logs), sizes_of(classes), make("torch.constant.none", "none")
    count = make("torch.aten.size.int", "int", weight, value_of(0))
    is_label = _aten(
        "eq.Tensor", pairs, classes, _aten("arange", pairs[1:], count, *[none] * 4, dtype="si64"), dtype="i1"
    )
    shares = _aten("exp", pairs, logs)
    slopes = _aten("where.self", pairs, is_label, _aten("sub.Scalar", pairs, shares, 1.0, 1), shares)
    factors = _aten("where.ScalarOther", column, counts, _aten("unsqueeze", column, gradient, 1), 0.0)
    slopes, rows = (
        _aten("mul.Tensor", pairs, slopes, factors),
        make("torch.prim.ListConstruct", "list<int>", value_of(0)),
    )
    return [
        _aten("mm", sizes_of(hidden), slopes, weight),
        _aten("mm", sizes_of(weight), _aten("t", pairs[::-1], slopes), hidden),
        _aten("sum.dim_IntList", pairs[1:], slopes, rows, False, none),
    ]
