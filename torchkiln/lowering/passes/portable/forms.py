"""Storing a node by the op that its form names."""

from __future__ import annotations

from collections.abc import Sequence

from torchkiln.lowering.ir import forms, tensor_steps
from torchkiln.lowering.ir.dtypes import DType, float32, int64
from torchkiln.lowering.ir.index import estimate, flatten, named, product, sole_atom, total, variables_of
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.scalar import Complex, convert, identity, loop_variables, scalar, where
from torchkiln.lowering.ir.tensor import Form, Tensor, as_position, real_parts
from torchkiln.lowering.passes.portable.expressions import Expressions
from torchkiln.lowering.passes.portable.nests import memory_order

# For each axis of a stored tensor, the axes of the lazy one that it holds.
Arrangement = Sequence[Sequence[int]]
_POOLING_NAMES = {1: "pooling_nwc", 2: "pooling_nhwc", 3: "pooling_ndhwc"}


def stored_by_form(tensors: Expressions, form: Form, result: Tensor) -> tuple[Tensor, Arrangement]:
    match form:
        case forms.Padding():
            arrangement = _as_it_lies(tensors, form.source)
            return padded(tensors, form, arrangement, result.dtype), arrangement
        case forms.Concatenation():
            return _concatenated(tensors, form, result)
        case forms.Pooling():
            return _pooled(tensors, form, result)
        case forms.SoftmaxAlong():
            arrangement = _as_it_lies(tensors, form.source)
            source = _arranged(tensors, form.source, arrangement, result.dtype)
            axis = arrangement.index([form.axis])
            return tensors.add(tensor_steps.Softmax, source.shape, source.dtype, [source], axis), arrangement
        case forms.Insertion():
            return _inserted(tensors, form)
    assert isinstance(form, forms.Scattering)
    return _scattered(tensors, form)


def _as_it_lies(tensors: Expressions, tensor: Tensor) -> list[list[int]]:
    axes, position = loop_variables(tensor.shape)
    return [[axes.index(axis)] for axis in memory_order(axes, tensors.planner.resolved(tensor.stored(*position)))]


def _arranged(
    tensors: Expressions, tensor: Tensor, arrangement: Arrangement, dtype: DType, skipped: Sequence[int] = ()
) -> Tensor:
    """`tensor` in memory, less the first `skipped` elements of each axis."""
    starts = skipped or [0] * tensor.rank
    axes, position = loop_variables([named(size - start) for size, start in zip(tensor.shape, starts, strict=True)])
    value = tensor.stored(*(index + start for index, start in zip(position, starts, strict=True))).to(dtype)
    return tensors.arranged([[axes[axis] for axis in group] for group in arrangement], tensors.planner.resolved(value))


def padded(tensors: Expressions, form: forms.Padding, arrangement: Arrangement, dtype: DType) -> Tensor:
    """Only an axis that `arrangement` holds by itself may have padding."""
    cropped = [-size if isinstance(size, int) and size < 0 else 0 for size in form.before]
    source = _arranged(tensors, form.source, arrangement, dtype, cropped)
    before = [total(form.before[axis] + cropped[axis] for axis in group) for group in arrangement]
    after = [total(form.after[axis] for axis in group) for group in arrangement]
    if all(size == 0 for size in (*before, *after)):
        return source
    shape = [total(sizes) for sizes in zip(before, source.shape, after, strict=True)]
    return tensors.add(tensor_steps.Pad, shape, dtype, [source], before, after, form.fill.to(dtype))


def _concatenated(tensors: Expressions, form: forms.Concatenation, result: Tensor) -> tuple[Tensor, Arrangement]:
    arrangement = _as_it_lies(tensors, max(form.pieces, key=lambda piece: estimate(piece.numel)))
    pieces = [_arranged(tensors, piece, arrangement, result.dtype) for piece in form.pieces]
    shape, axis = [result.shape[axis] for (axis,) in arrangement], arrangement.index([form.axis])
    return tensors.add(tensor_steps.Concat, shape, result.dtype, pieces, axis), arrangement


def _pooled(tensors: Expressions, form: forms.Pooling, result: Tensor) -> tuple[Tensor, Arrangement]:
    channel, dtype = result.rank - len(form.kernel) - 1, result.dtype
    arrangement = [list(range(channel)), *([axis] for axis in range(channel + 1, result.rank)), [channel]]
    shape = [product(result.shape[axis] for axis in group) for group in arrangement]
    operands = [
        padded(tensors, form.padded, arrangement, dtype),
        tensors.add(tensor_steps.Empty, form.kernel, float32, []),  # it gives only the window's shape
        tensors.fill(shape, identity(form.kind, dtype)),
    ]
    name = f"{_POOLING_NAMES[len(form.kernel)]}_{'max' if form.kind is Opcode.MAX else 'sum'}"
    return tensors.add(tensor_steps.Accumulate, shape, dtype, operands, name, form.stride, form.dilation), arrangement


def _inserted(tensors: Expressions, form: forms.Insertion) -> tuple[Tensor, Arrangement]:
    arrangement = _as_it_lies(tensors, form.destination)
    part, whole = (_arranged(tensors, each, arrangement, each.dtype) for each in (form.source, form.destination))
    offsets, steps = ([sizes[axis] for (axis,) in arrangement] for sizes in (form.offsets, form.steps))
    return tensors.add(tensor_steps.Insert, whole.shape, whole.dtype, [part, whole], offsets, steps), arrangement


def _scattered(tensors: Expressions, form: forms.Scattering) -> tuple[Tensor, Arrangement]:
    """The last axes that are written whole form a row, and the others a row's number."""
    axes, at = loop_variables(form.shape)
    place, value = list(as_position(form.place(*at))), convert(form.value(*at), form.destination.dtype)
    destination = real_parts(form.destination)
    if isinstance(value, Complex):
        (part,), (index,) = loop_variables([2])
        axes, place, value = [*axes, part], [*place, index], where(index < 1, value.real, value.imag)

    def is_written_whole(back: int) -> bool:
        loop, index = axes[-back], place[-back]
        is_alone = all(loop not in variables_of(other) for other in place[:-back])
        is_in_step = loop.extent == 1 or sole_atom(index) is loop
        return is_alone and is_in_step and loop.extent == destination.shape[-back]

    width = 0
    while width < min(len(axes), len(place)) and is_written_whole(width + 1):
        width += 1
    lead, count = destination.rank - width, len(axes) - width
    arrangement = [list(range(lead)), *([list(range(lead, destination.rank))] if width else [])]
    number = scalar(flatten(place[:lead], destination.shape[:lead]), int64)
    resolved = tensors.planner.resolved
    operands = [
        tensors.arranged([axes[:count], *([axes[count:]] if width else [])], resolved(value)),
        tensors.arranged([axes[:count], []], resolved(number)),
        whole := _arranged(tensors, destination, arrangement, destination.dtype),
    ]
    is_unique = all(form.shape[axis] == 1 for axis in form.ordered)
    return tensors.add(tensor_steps.Scatter, whole.shape, whole.dtype, operands, form.kind, is_unique), arrangement
