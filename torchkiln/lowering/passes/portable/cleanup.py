"""What is done to a portable plan once all of its steps are known."""

from __future__ import annotations

from collections import defaultdict

from torchkiln.lowering.ir.index import product, terms_of
from torchkiln.lowering.ir.steps import Step, Steps
from torchkiln.lowering.ir.tensor import Tensor
from torchkiln.lowering.ir.tensor_steps import Accumulate, Broadcast, Generic, Reshape, Slice, TensorStep, Transpose

_SHORT_ROW = 128  # elements; eight such rows fit IREE's stack several times


def drop_unread(block: Steps) -> None:
    """Removes the ops that a form has made needless. The host may take a size from a single value, so those stay."""
    read: set[Tensor] = {*block.results}
    kept: list[Step] = []
    for step in reversed(block.steps):
        if isinstance(step, TensorStep) and step.buffer not in read and step.buffer.numel != 1:
            continue
        for inner in step.inner_blocks():
            drop_unread(inner)
        kept.append(step)
        read.update(step.reads)
    block.steps = kept[::-1]


def _joins_fixed_axes_of_dynamic_tensor(step: Reshape) -> bool:
    factors = (factor for size in step.buffer.dims for monomial, factor in terms_of(size).items() if monomial)
    is_batched = len(step.buffer.dims) == 3 and not isinstance(step.buffer.numel, int)
    return is_batched or any(factor != 1 for factor in factors)


def isolate_from_products(block: Steps) -> None:
    """Keeps apart what IREE, with data tiling, would fuse with a matrix product and then fail to compile.

    That is a reshape that joins a dynamic axis with others before it, and what follows a batch of products.
    """
    makers = {step.buffer: step for step in block.steps if isinstance(step, TensorStep)}
    for step in block.steps:
        for inner in step.inner_blocks():
            isolate_from_products(inner)
        if isinstance(step, Accumulate) and step.name.endswith("matmul"):
            step.is_isolated = step.name == "batch_matmul"
            for maker in map(makers.get, step.operands):
                if isinstance(maker, Reshape):
                    maker.is_isolated = _joins_fixed_axes_of_dynamic_tensor(maker)


def isolate_sliced_widenings(block: Steps) -> None:
    """IREE repeats an op that widens its elements in each reader, and keeps all of it on the stack for a slice."""
    sliced: set[Tensor] = set()
    for step in reversed(block.steps):
        for inner in step.inner_blocks():
            isolate_sliced_widenings(inner)
        if isinstance(step, Slice) or (isinstance(step, Reshape) and step.buffer in sliced):
            sliced.update(step.operands)
        elif isinstance(step, Generic) and step.buffer in sliced:
            step.is_isolated |= any(load.dtype.bits < step.buffer.dtype.bits for load in step.mapped)


def isolate_selections(block: Steps) -> None:
    """Keeps a slice that picks one place of an inner axis out of its readers, if that axis has a dynamic stride.

    A reader may give the slice another axis of size 1. IREE tells the two apart only by fixed strides, and otherwise
    drops the wrong one and reads other elements.
    """
    for step in block.steps:
        for inner in step.inner_blocks():
            isolate_selections(inner)
        if isinstance(step, Slice):
            sizes, whole = step.buffer.dims, step.operands[0].dims
            picked = (axis for axis, size in enumerate(sizes) if size == 1 and product(sizes[:axis]) != 1)
            step.is_isolated |= any(not isinstance(product(whole[axis + 1 :]), int) for axis in picked)


def isolate_shared_rows(block: Steps) -> None:
    """Keeps a tensor that a long reduction and something else both read, as in a layer norm, out of the reduction.

    From O2 on, IREE would compute it there, keep whole rows of it on the stack, and refuse the kernel for that.
    """
    readers: dict[Tensor, int] = defaultdict(int, dict.fromkeys(block.results, 1))
    reduced: set[Tensor] = set()
    for step in reversed(block.steps):
        for inner in step.inner_blocks():
            isolate_shared_rows(inner)
        count, is_reduced = 1, False
        if isinstance(step, Generic) and step.kind:
            length = product(axis.extent for axis in step.reduced)
            is_reduced = not isinstance(length, int) or length > _SHORT_ROW
        elif isinstance(step, Reshape):
            count, is_reduced = readers[step.buffer], step.buffer in reduced
        elif isinstance(step, Generic | Transpose | Broadcast) and step.buffer in reduced:
            step.is_isolated |= readers[step.buffer] > 1 and _has_rows(step)
            is_reduced = not step.is_isolated
        for buffer in step.reads:
            readers[buffer] += count
        reduced.update(step.reads if is_reduced else ())


def _has_rows(step: TensorStep) -> bool:
    return not isinstance(step.buffer.numel, int) or step.buffer.numel > _SHORT_ROW
