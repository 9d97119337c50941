"""torch.special: the gamma family, Bessel functions and orthogonal polynomials."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torchkiln.lowering.elementwise import element_of, map_elements, pointwise
from torchkiln.lowering.functions import bessel, gamma
from torchkiln.lowering.functions.floats import in_double, is_finite
from torchkiln.lowering.ir import dtypes
from torchkiln.lowering.ir.index import Size
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.scalar import Scalar, const, fold, maximum, reduce, scalar, where
from torchkiln.lowering.ir.tensor import Tensor, size_from
from torchkiln.lowering.registry import Op, pattern

pointwise("aten.lgamma")(gamma.lgamma)
pointwise("aten.digamma")(gamma.digamma)
pointwise("aten.special_zeta")(gamma.zeta)
pointwise("aten.igamma")(functools.partial(gamma.incomplete_gamma, upper=False))
pointwise("aten.igammac")(functools.partial(gamma.incomplete_gamma, upper=True))
pointwise("aten.special_airy_ai")(in_double(bessel.airy))
pointwise("aten.special_spherical_bessel_j0")(bessel.spherical)


@pattern("aten.polygamma")
def polygamma(op: Op, order: int, x: Tensor) -> list[Tensor]:
    return map_elements(op, functools.partial(gamma.polygamma, order), [x])


def _of_both_orders(name: str, function: Callable[..., Scalar], **options: bool) -> None:
    for order in (0, 1):
        pointwise(f"aten.special_{name.format(order)}")(in_double(functools.partial(function, order, **options)))


_of_both_orders("bessel_j{}", bessel.first_kind)
_of_both_orders("bessel_y{}", bessel.second_kind)
_of_both_orders("i{}", bessel.modified_first_kind)
_of_both_orders("i{}e", bessel.modified_first_kind, scaled=True)
_of_both_orders("modified_bessel_i{}", bessel.modified_first_kind)
_of_both_orders("modified_bessel_k{}", bessel.modified_second_kind)
_of_both_orders("scaled_modified_bessel_k{}", bessel.modified_second_kind, scaled=True)
pointwise("aten.i0")(in_double(functools.partial(bessel.modified_first_kind, 0)))


def _degree(n: Scalar) -> Scalar:
    return where(is_finite(n), n, -1).to(dtypes.int64)


def _polynomials(name: str, first: Callable[..., Scalar], following: Callable[..., Scalar], shifted: bool) -> None:
    """Registers the family with p0 = 1, p1 = first(x) and p(k + 1) = following(x, k, p(k), p(k - 1))."""

    @pattern(f"aten.special_{'shifted_' * shifted}{name}")
    def lower(op: Op, points: Any, degrees: Any) -> list[Tensor]:
        shape = degrees.shape if isinstance(degrees, Tensor) else ()
        highest = size_from(
            maximum(reduce(Opcode.MAX, shape, lambda *at: _degree(element_of(degrees, at, op.dtype))), 0)
        )

        def rule(x: Scalar, n: Scalar) -> Scalar:
            x = x + x - 1 if shifted else x

            def step(k: Size, value: Scalar, ahead: Scalar) -> list[Scalar]:
                further = following(x, scalar(k + 1, x.dtype), ahead, value)
                return [where(_degree(n) > k, ahead, value), further]

            return where(_degree(n) < 0, 0, fold(highest, [const(1, x.dtype), first(x)], step)[0])

        return map_elements(op, rule, (points, degrees))


_CHEBYSHEV = {"t": lambda x: x, "u": lambda x: x + x, "v": lambda x: x + x - 1, "w": lambda x: x + x + 1}
for _kind, _first in _CHEBYSHEV.items():
    for _shifted in (False, True):
        _polynomials(f"chebyshev_polynomial_{_kind}", _first, lambda x, k, p, q: (x + x) * p - q, _shifted)
_polynomials("hermite_polynomial_h", lambda x: x + x, lambda x, k, p, q: (x + x) * p - (k + k) * q, False)
_polynomials("hermite_polynomial_he", lambda x: x, lambda x, k, p, q: x * p - k * q, False)
_polynomials(
    "laguerre_polynomial_l", lambda x: 1 - x, lambda x, k, p, q: ((k + k + (1 - x)) * p - k * q) / (k + 1), False
)
_polynomials("legendre_polynomial_p", lambda x: x, lambda x, k, p, q: ((k + k + 1) * x * p - k * q) / (k + 1), False)
