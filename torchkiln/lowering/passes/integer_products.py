"""Finding the products of two dequantized operands, which can be summed in integers."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from torchkiln.lowering.ir.dtypes import float32, int8, int32, int64
from torchkiln.lowering.ir.index import Size, Var, Variable, product, variables_of
from torchkiln.lowering.ir.known import precomputed
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.products import Contraction, convolve
from torchkiln.lowering.ir.quantized import FEW_CHANNELS, NO_ZERO_POINT, Affine, IntegerProduct, affine_form
from torchkiln.lowering.ir.rewrite import Rewriter, substitute
from torchkiln.lowering.ir.scalar import Scalar, loop_variables, node, reduction
from torchkiln.lowering.ir.tensor import Computed, Constant, Tensor, tensor_of
from torchkiln.lowering.passes.graph import Graph, redefine

_LONGEST_SUM = (1 << 31) // (255 * 255)  # terms that cannot overflow an int32


def _signed(form: Affine) -> Affine:
    if form.codes.dtype is int8:
        return form
    source = tensor_of(form.codes)
    if isinstance(source, Constant):
        flipped: Tensor = Constant((source.array ^ 0x80).view(np.int8))
    else:
        axes, position = loop_variables(source.shape)
        flipped = Computed(source.shape, axes, (source.stored(*position) ^ 0x80).bitcast(int8))
    return replace(form, codes=node(Opcode.LOAD, int8, sizes=form.codes.sizes, detail=flipped), zero=form.zero - 128)


def _is_factor(form: Affine | None, summed: set[Variable]) -> bool:
    """Whether its scale and zero point can be moved out of the sum."""
    return form is not None and not form.has_offset and summed.isdisjoint(form.scale.variables | form.zero.variables)


def _keep_together(codes: Scalar, summed: Var) -> None:
    """Asks for a layout in which neighbours along `summed` are neighbours in memory."""
    source = tensor_of(codes)
    if isinstance(source, Computed) and source.order is None and summed.extent >= FEW_CHANNELS:
        source.order = sorted(range(source.rank), key=lambda axis: summed in variables_of(codes.sizes[axis]))


def _matrices(plain: Contraction) -> tuple[IntegerProduct, Affine, Affine] | None:
    right = affine_form(plain.right)
    left = right and affine_form(plain.left)
    if not (left and right and _is_factor(left, set(plain.depth)) and _is_factor(right, set(plain.depth))):
        return None
    right, zero = _signed(right), precomputed(left.zero)
    for summed in plain.depth[-1:]:
        _keep_together(left.codes, summed)
    factors = left.codes.to(int32) - zero, right.codes.to(int32)
    sums = Contraction(plain.shape, plain.axes, plain.depth, *factors, plain.column)
    return IntegerProduct(sums, left.codes, zero, right.codes), left, right


def _convolution(plain: Contraction) -> tuple[IntegerProduct, Affine, Affine] | None:
    window = plain.window
    assert window is not None
    (pixels, pixel), (taps, tap) = (loop_variables(tensor.shape) for tensor in (window.image, window.filters))
    right = affine_form(window.filters.stored(*tap))
    left = right and affine_form(window.image.stored(*pixel))
    if not (left and right and _is_factor(left, set(pixels[1:])) and _is_factor(right, set(taps[1:]))):
        return None
    right = _signed(right)
    _keep_together(left.codes, pixels[1])
    filters = Computed(window.filters.shape, taps, right.codes)
    centred = Computed(window.image.shape, pixels, left.codes.to(int32) - left.zero)
    sums = convolve(replace(window, image=centred, filters=filters), plain.shape, int32)
    assert isinstance(sums, Contraction)
    image = Computed(window.image.shape, pixels, left.codes)
    in_product = Rewriter({pixels[0]: sums.position[0], taps[0]: sums.position[1]})
    left, right = left.moved(in_product), right.moved(in_product)
    result = IntegerProduct(sums, None, precomputed(left.zero), sums.right.args[0])
    result.window = replace(window, image=image, filters=filters)
    return result, left, right


def _in_integers(plain: Contraction) -> Computed | None:
    """An equal tensor that sums in int32, if `plain` is a product of two dequantized operands."""
    if plain.dtype not in (float32, int32, int64):
        return None
    terms = product(axis.extent for axis in plain.depth)
    if not isinstance(terms * plain.shape[plain.column], int) or (terms > _LONGEST_SUM and plain.dtype is not int32):
        return None
    found = _convolution(plain) if plain.window else _matrices(plain)
    if found is None:
        return None
    sums, left, right = found
    total = sums.stored(*sums.position)
    if (weight_zero := precomputed(right.zero)) is not NO_ZERO_POINT:
        shape = [size if axis in sums.left.variables else 1 for axis, size in zip(sums.axes, sums.shape, strict=True)]
        row_sums = reduction(Opcode.ADD, sums.depth, [axis.extent for axis in sums.depth], sums.left)
        total = total - weight_zero * _with_own_axes(shape, sums, row_sums).stored(*sums.position)
    value = total.to(plain.dtype)
    if plain.dtype.is_float:
        value = value * precomputed(left.scale * right.scale)
    return _with_own_axes(list(sums.shape), sums, value)


def _with_own_axes(shape: list[Size], like: Computed, body: Scalar) -> Computed:
    axes, position = loop_variables(shape)
    return Computed(shape, axes, substitute(body, dict(zip(like.axes, position, strict=True))))


def recognise(graph: Graph) -> bool:
    """Returns whether it found any."""
    return any([redefine(graph, node, _in_integers(node)) for node in graph.nodes if type(node) is Contraction])
