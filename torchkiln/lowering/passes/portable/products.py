"""Sums of products as linalg's matrix products and channels-last convolutions."""

from __future__ import annotations

from collections.abc import Sequence

from torchkiln.lowering.ir import dtypes
from torchkiln.lowering.ir.backend import widest_float
from torchkiln.lowering.ir.index import Size, Var, estimate, product
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.products import Contraction, Window, padding_of
from torchkiln.lowering.ir.rewrite import loads_in
from torchkiln.lowering.ir.scalar import Scalar, const, loop_variables
from torchkiln.lowering.ir.tensor import Tensor, tensor_of
from torchkiln.lowering.ir.tensor_steps import Accumulate
from torchkiln.lowering.passes.portable.expressions import Expressions, extents, is_plain_reduction
from torchkiln.lowering.passes.portable.forms import padded
from torchkiln.lowering.passes.portable.nests import Nest, memory_order

_LARGEST_FACTOR = 1 << 27  # elements that are worth storing for a matrix product
_FEW_CHANNELS = 8
_PIXEL_AXES = {1: "w", 2: "hw", 3: "dhw"}


def product_of(tensors: Expressions, tensor: Contraction) -> Scalar | None:
    """Stores `tensor` by a named op if one fits, and gives the load that reads it back."""
    is_emulated = tensor.dtype is dtypes.float64 and widest_float() is not dtypes.float64
    if tensor.dtype is dtypes.bool_ or is_emulated:
        return None
    window = tensor.window if type(tensor) is Contraction else None
    if window and len(window.stride) in _PIXEL_AXES and _is_direct(window, tensor):
        return _convolution(tensors, tensor, window)
    return _matrix_product(tensors, tensor.axes, tensors.planner.resolved(tensor.body))


def _is_depthwise(window: Window) -> bool:
    return window.groups > 1 and window.filters.shape[:2] == (window.groups, 1)


def _is_direct(window: Window, tensor: Contraction) -> bool:
    """With more than a few input channels, IREE's convolution takes up to ten times as long as a matrix product."""
    if window.groups > 1:
        return _is_depthwise(window)
    channels, taps = estimate(window.filters.shape[1]), estimate(product(window.filters.shape[2:]))
    pixels = estimate(tensor.shape[0] * product(tensor.shape[2:]))
    return taps > 1 and (channels < _FEW_CHANNELS or pixels * taps * channels > _LARGEST_FACTOR)


def _convolution(tensors: Expressions, tensor: Contraction, window: Window) -> Scalar:
    rank, dtype = len(window.stride), tensor.dtype
    order, pixel = [0, *range(2, rank + 2), 1], _PIXEL_AXES[rank]
    image = padded(tensors, padding_of(window, tensor.shape[2:]), [[axis] for axis in order], dtype)
    (outputs, inputs, *taps), position = loop_variables(window.filters.shape)
    weights = tensors.planner.resolved(window.filters.at(*position).to(dtype))
    if _is_depthwise(window):
        name, channels = f"depthwise_conv_{rank}d_n{pixel}c_{pixel}c", [[outputs]]
    else:
        name, channels = f"conv_{rank}d_n{pixel}c_{pixel}cf", [[inputs], [outputs]]
    filters = tensors.arranged([*([tap] for tap in taps), *channels], weights)
    shape = [tensor.shape[axis] for axis in order]
    operands = [image, filters, tensors.fill(shape, const(0, dtype))]
    result = tensors.add(Accumulate, shape, dtype, operands, name, window.stride, window.dilation)
    return result.stored(*(tensor.position[axis] for axis in order))


def _matrix_product(tensors: Expressions, axes: Sequence[Var], value: Scalar) -> Scalar | None:
    if not is_plain_reduction(value) or value.args[0].op is not Opcode.MUL:
        return None
    nest = Nest([axes, value.loops], value.args[0])
    (outer, depth), (left, right) = nest.groups, nest.value.args
    outer = [axis for axis in outer if axis.extent != 1]
    batch = memory_order([axis for axis in outer if axis in left.variables and axis in right.variables], left)
    rows = memory_order([axis for axis in outer if axis not in right.variables], left)
    columns = memory_order([axis for axis in outer if axis not in (*batch, *rows)], right)
    depth = memory_order(depth, left)
    if batch and not rows and not columns or not {*depth} <= left.variables & right.variables:
        return None
    if max(_count([*batch, *rows, *depth]), _count([*batch, *depth, *columns])) > _LARGEST_FACTOR:
        if not all(map(_is_whole, (left, right))):
            return None
    left, right = _narrowed(left, right)
    leading, name = ([batch], "batch_matmul") if batch else ([], "matmul")
    if len(batch) > 1 and not isinstance(product(extents([*outer, *depth])), int):
        # IREE's data tiling fails on the reshapes that would join these axes, and leaves this form alone.
        leading, name = [[axis] for axis in batch], "contract"
    shape: list[Size] = [product(extents(group)) for group in (*leading, rows, columns)]
    operands = [
        tensors.arranged([*leading, rows, depth], left),
        tensors.arranged([*leading, depth, columns], right),
        tensors.fill(shape, const(0, value.dtype)),
    ]
    result: Tensor = tensors.add(Accumulate, shape, value.dtype, operands, name)
    return result.stored(*nest.position([*leading, rows, columns]))


def _count(axes: Sequence[Var]) -> int:
    return estimate(product(extents(axes)))


def _is_whole(factor: Scalar) -> bool:
    """Whether storing `factor` repeats no element, as the windows of a convolution do."""
    count = _count([axis for axis in factor.variables if isinstance(axis, Var)])
    return any(count <= 2 * estimate(tensor_of(load).numel) for load in loads_in([factor]))


def _narrowed(left: Scalar, right: Scalar) -> tuple[Scalar, Scalar]:
    """The factors from before they were widened, since a named product widens floats and signed integers itself."""
    if left.op is right.op is Opcode.CAST and (narrow := left.args[0].dtype) is right.args[0].dtype:
        if narrow.kind == left.dtype.kind != "unsigned" and narrow.bits < left.dtype.bits and not narrow.is_float8:
            return left.args[0], right.args[0]
    return left, right
