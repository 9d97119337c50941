"""PyTorch's promotion and broadcasting, done once for every rule that maps elements to an element."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from torchkiln.lowering.ir import dtypes
from torchkiln.lowering.ir.dtypes import DType
from torchkiln.lowering.ir.index import Size
from torchkiln.lowering.ir.scalar import Complex, Scalar, convert
from torchkiln.lowering.ir.tensor import Tensor, compute
from torchkiln.lowering.registry import Op, Refused, pattern

Rule = TypeVar("Rule", bound=Callable[..., Any])
_CATEGORIES = {"bool": 0, "unsigned": 1, "signed": 1, "float": 2, "complex": 3}


def _complex_of(dtype: DType) -> DType:
    return dtypes.complex64 if dtype is dtypes.bfloat16 else dtypes.BY_NAME[f"complex{2 * dtype.real.bits}"]


def promote_types(a: DType, b: DType) -> DType:
    low, high = sorted((a, b), key=lambda dtype: (_CATEGORIES[dtype.kind], dtype.bits, dtype.kind == "signed"))
    if high.is_complex and (low.is_float or low.is_complex):
        return _complex_of(promote_types(low.real, high.real))
    if low is high or _CATEGORIES[low.kind] != _CATEGORIES[high.kind]:
        return high
    if low.bits == high.bits:  # uint8 with int8, or f16 with bf16
        return dtypes.BY_NAME[f"{'float' if high.is_float else 'int'}{min(2 * high.bits, 64)}"]
    return high


def _number_type(value: Any) -> DType:
    kind = value.dtype.kind if isinstance(value, (Scalar, Complex)) else type(value).__name__
    return {"bool": dtypes.bool_, "float": dtypes.float32, "complex": dtypes.complex64}.get(kind, dtypes.int64)


def result_type(operands: Iterable[Any]) -> DType:
    """As torch.result_type: a 0-d tensor, and after it a number, counts only if it is of a higher category."""
    tiers: dict[int, DType] = {}
    for operand in operands:
        tier, dtype = (
            (int(not operand.rank), operand.dtype) if isinstance(operand, Tensor) else (2, _number_type(operand))
        )
        tiers[tier] = promote_types(tiers.get(tier, dtype), dtype)
    result, *stronger = (tiers[tier] for tier in sorted(tiers, reverse=True))
    for dtype in stronger:
        if _CATEGORIES[dtype.kind] >= _CATEGORIES[result.kind]:
            result = dtype
        elif dtype.is_float:
            result = _complex_of(dtype)
    return result


def element_of(operand: Any, position: Sequence[Size], dtype: DType, round_numbers: bool = True) -> Any:
    """What a tensor or number gives an op that works in `dtype`, at a position of its result."""
    if operand is None or isinstance(operand, str):
        return operand
    if isinstance(operand, Tensor):
        round_numbers = round_numbers or operand.rank > 0
        operand = operand.broadcast_at(*position)
    return convert(convert(operand, dtype) if round_numbers else operand, dtype.arithmetic)


def pointwise(
    *names: str,
    operands: int | None = None,
    promote: str = "result",
    complex_: bool = False,
    round_numbers: bool = False,
) -> Callable[[Rule], Rule]:
    """Registers `rule(*elements)`, which gives one element of the result (or a tuple, one for each result).

    The first `operands` arguments (by default all) are broadcast and arrive as Scalars of one dtype, f16 and bf16 as
    f32; None, strings and later arguments arrive as they are. `promote` picks that dtype: "result", "common" (of the
    operands, as for a comparison) or "none" (each keeps its own). With `complex_`, elements may be Complex.
    With `round_numbers`, a number beside an f16 or bf16 tensor is first rounded to that type.
    """

    def register(rule: Rule) -> Rule:
        @pattern(*names)
        def lower(op: Op, *arguments: Any) -> list[Tensor]:
            return map_elements(op, rule, arguments, operands, promote, complex_, round_numbers)

        return rule

    return register


def map_elements(
    op: Op,
    rule: Callable[..., Any],
    arguments: Sequence[Any],
    operands: int | None = None,
    promote: str = "result",
    complex_: bool = False,
    round_numbers: bool = False,
) -> list[Tensor]:
    """The results of `op` under `rule`, for patterns that do more than `pointwise` does."""
    values = arguments[:operands]
    numeric = [value for value in values if value is not None and not isinstance(value, str)]
    shared = result_type(numeric) if promote == "common" else op.dtype
    types = [result_type([value]) if promote == "none" else shared for value in values]
    if not complex_ and any(dtype.is_complex for dtype in types):
        raise Refused("complex operands are not supported")

    def result(place: int) -> Tensor:
        def element(*at: Size) -> Any:
            elements = [element_of(v, at, dtype, round_numbers) for v, dtype in zip(values, types, strict=True)]
            value = rule(*elements, *arguments[len(values) :])
            return value[place] if isinstance(value, tuple) else value

        return compute(op.shapes[place], op.dtypes[place], element)

    return [result(place) for place in range(len(op.dtypes))]
