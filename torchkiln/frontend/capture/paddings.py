"""TensorFlow's padding, `max((ceil(size / stride) - 1) * stride + taps - size, 0)`, seldom needs its maximum.

With it, each layer's size holds the one before several times, and SymPy's time grows exponentially with the layers.
"""

from __future__ import annotations

from typing import Any

import sympy
import torch


def is_never_negative(size: Any) -> bool:
    """Whether it is a multiple of a rounded quotient, less the dividend, plus a constant that covers the rounding."""
    if not isinstance(size, torch.SymInt):
        return False
    expression = size.node.expr
    for term in sympy.Add.make_args(expression):
        factor, rounded = term.as_coeff_Mul()
        is_up = type(rounded).__name__ == "CeilToInt" and type(rounded.args[0]).__name__ == "IntTrueDiv"
        if factor > 0 and (is_up or type(rounded).__name__ == "FloorDiv"):
            dividend, divisor = rounded.args[0].args if is_up else rounded.args
            if divisor == factor:
                least = expression - term + dividend - (0 if is_up else divisor - 1)
                if least.is_Integer and least >= 0:
                    return True
    return False
