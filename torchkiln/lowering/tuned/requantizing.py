"""Shortening what follows an integer product, which is often more work than the product itself."""

from __future__ import annotations

from torchkiln.lowering.graph.rewrite import Rewriter
from torchkiln.lowering.graph.scalar import Scalar, fma
from torchkiln.lowering.tuned.output import Output


def _is_scaled_integer(value: Scalar) -> bool:
    return value.op == "mul" and value.args[0].op == "cast" and value.args[0].args[0].dtype.is_integer


def _shorter(value: Scalar) -> Scalar:
    if value.op == "add" and value.dtype.is_float:
        for term, other in (value.args[::-1], value.args):
            if _is_scaled_integer(term):
                return fma(*term.args, other)
    return value


def shortened(output: Output) -> Output:
    return Output(output.place, Rewriter({}, _shorter)(output.value), output.element)
