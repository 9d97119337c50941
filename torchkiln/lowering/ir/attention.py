"""Attention as one tensor, and the softmax by which it is found where a model writes it out."""

from __future__ import annotations

from dataclasses import dataclass

from torchkiln.lowering.ir.index import Var
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.scalar import Scalar
from torchkiln.lowering.ir.tensor import Computed, Tensor


@dataclass(frozen=True)
class Scores:
    """`value` is an expression of `product`, which stands for the sum over `features` of `scale * query * key`."""

    features: Var
    query: Scalar
    key: Scalar
    scale: Scalar
    product: Scalar
    value: Scalar
    causal: bool = False  # whether query i sees only keys 0 to i


def _from_narrow(value: Scalar) -> Scalar:
    """`value`, read from behind views and widenings, so that a cache is used where and as it lies."""
    if type(source := value.detail) is Computed:
        inner = source.body.args[0] if source.body.op is Opcode.CAST else source.body
        if inner.op is Opcode.LOAD and inner.dtype.is_float and inner.dtype.bits <= source.dtype.bits:
            return _from_narrow(source.expanded(value.sizes))
    return value


class Attention(Computed):
    """softmax(scores) @ value. If it `is_safe`, a row whose scores are all -inf gives zeros, and not NaN.

    The operands are expressions of `axes` [..., query, output feature] and of `keys`.
    """

    def __init__(self, plain: Computed, keys: Var, scores: Scores, value: Scalar, is_safe: bool) -> None:
        super().__init__(plain.shape, plain.axes, plain.body)
        self.keys, self.scores, self.value, self.is_safe = keys, scores, value, is_safe
        self.skips_padding = False  # whether hidden keys have no values of their own, having never been computed
        self.is_wanted: Scalar | None = None  # whether anything reads a query's result, if that is not always so

    @property
    def stored_key(self) -> Scalar:
        return _from_narrow(self.scores.key)

    @property
    def stored_value(self) -> Scalar:
        return _from_narrow(self.value)


class AttentionGradients(Computed):
    """The gradients of the queries, keys and values of `forward`, along a first axis. Rows that one lacks are not read.

    `forward` only describes the operands, and is in no graph. `gradient` is of its result, in its axes.
    """

    def __init__(self, plain: Computed, forward: Attention, gradient: Scalar) -> None:
        super().__init__(plain.shape, plain.axes, plain.body)
        self.forward, self.gradient = forward, gradient


class Softmax(Computed):
    """Of `source`, along the last axis."""

    def __init__(self, plain: Computed, source: Tensor, is_safe: bool) -> None:
        super().__init__(plain.shape, plain.axes, plain.body)
        self.source, self.is_safe = source, is_safe
