"""Size expressions as the user would write them."""

from __future__ import annotations

import ast
import re

from torchkiln.common.signature import Method, Size
from torchkiln.common.size_expressions import linear_form, symbols_in

_UNNAMED = re.compile(r"\bs\d+\b")  # PyTorch's own symbols. Any other name is that of the user's Dim.


def in_users_terms(expression: Size, method: Method) -> str:
    """`(s48 > s58)` as `image.shape[1] > image.shape[2]`."""
    text = re.sub(r"\bnegate\(", "(not ", ast.unparse(ast.parse(str(expression), mode="eval")))
    return _UNNAMED.sub(lambda symbol: _as_axis(symbol[0], method), text).replace(" & ", " and ").replace(" | ", " or ")


def _as_axis(symbol: str, method: Method) -> str:
    axes = [
        (f"{spec.name}.shape[{axis}]", size)
        for spec in method.inputs
        for axis, size in enumerate(spec.shape)
        if symbols_in(size) == {symbol}
    ]
    for axis, size in sorted(axes, key=lambda pair: pair[1] != symbol):
        if form := linear_form(size):
            _, factor, offset = form
            shifted = f"({axis} {'-' if offset > 0 else '+'} {abs(offset)})" if offset else axis
            return shifted if factor == 1 else f"({shifted} // {factor})"
    return symbol
