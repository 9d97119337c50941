"""Finding the parts of a concatenated or padded tensor that products can write straight to their place."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from torchkiln.lowering.ir.index import Size, estimate
from torchkiln.lowering.ir.repeats import Repeated, first_of
from torchkiln.lowering.ir.rewrite import has_loop, loads_in, substitute
from torchkiln.lowering.ir.scalar import Scalar, loop_variables
from torchkiln.lowering.ir.steps import Buffer, Dispatch, Layout
from torchkiln.lowering.ir.tensor import Computed, Tensor, tensor_of

_SMALLEST = 1 << 12  # elements; smaller parts gain more from running side by side
_WORTH_A_DISPATCH = 1 << 14  # elements that need no copy
_MOST_OPERANDS = 6  # that join those of a product's own epilogue


class Box(NamedTuple):
    start: Sequence[Size]
    shape: Sequence[Size]

    def moved(self, position: Sequence[Size]) -> list[Size]:
        return [start + index for start, index in zip(self.start, position, strict=True)]

    def along(self, axis: int, start: Size, size: Size) -> Box:
        return Box(*([*old[:axis], new, *old[axis + 1 :]] for old, new in zip(self, (start, size), strict=True)))


@dataclass(frozen=True)
class InBox(Layout):
    """A part of the tensor that the buffer holds."""

    box: Box

    def address(self, position: Sequence[Size]) -> Size:
        return super().address(self.box.moved(position))


class Versions:
    """Buffers that several dispatches fill. Each of those continues, in place, what the one before has left.

    Kernels are built on one stand-in for all versions, since a kernel may read one part while it writes another.
    """

    def __init__(self) -> None:
        self.latest: dict[Tensor, Buffer | None] = {}  # by stand-in

    def applied(self, step: Dispatch) -> Dispatch:
        if self.latest.keys().isdisjoint([*step.touched, *step.writes]):
            return step
        outputs: dict[Tensor, Tensor | None] = {}
        for output, initial in step.routine.outputs.items():
            if output in self.latest and isinstance(output, Buffer):
                initial, self.latest[output] = self.latest[output], Buffer(output.dims, output.dtype)
            outputs[self.latest.get(output) or output] = initial
        first, own = first_of(step.routine)
        current = {stand_in: version for stand_in, version in self.latest.items() if version}
        routine = Repeated(first, current | {theirs: current.get(ours, ours) for theirs, ours in own.items()})
        routine.origin, routine.outputs = step.routine.origin, outputs
        return replace(step, routine=routine, touches_a_part=True)


@dataclass
class Assembly:
    whole: Computed
    value: Scalar  # its body, reading only stored tensors
    parts: dict[Computed, Box]
    rest: list[Box]  # what no part covers
    layout: Layout | None = None  # of the stand-in for its buffer, once a part has been written

    def value_in(self, box: Box, position: Sequence[Size]) -> Scalar:
        return substitute(self.value, dict(zip(self.whole.axes, box.moved(position), strict=True)))

    def _reads_each_part_only_in_its_box(self) -> bool:
        for part, box in [*self.parts.items(), *((None, box) for box in self.rest)]:
            _, position = loop_variables(box.shape)
            loads = loads_in([self.value_in(box, position)])
            own = [] if part is None else [Tensor._element(part, tuple(position))]
            if [load for load in loads if tensor_of(load) in self.parts] != own:
                return False
            if own and len(loads) > _MOST_OPERANDS:
                return False
        return True


def assembly_of(whole: Computed, value: Scalar, can_be_part: Callable[[Computed, bool], bool]) -> Assembly | None:
    """`can_be_part` is also told whether `whole` holds the tensor unchanged, so that others could read it there."""

    def is_copied(part: Computed, box: Box) -> bool:
        position = loop_variables(box.shape)[1]
        return Assembly(whole, value, {}, []).value_in(box, position) is Tensor._element(part, tuple(position))

    parts = {
        part: box
        for load in ([] if has_loop(value) else loads_in([value]))
        if isinstance(part := tensor_of(load), Computed) and (box := _box_of(load, whole))
        if can_be_part(part, is_copied(part, box))
    }
    rest = _uncovered(whole.shape, list(parts.values())) if parts else None
    saved = sum(estimate(part.numel) for part in parts)
    if rest is None or saved < max(_SMALLEST, _WORTH_A_DISPATCH * (len(rest) - 1)):
        return None
    assembly = Assembly(whole, value, parts, rest)
    return assembly if assembly._reads_each_part_only_in_its_box() else None


def _box_of(load: Scalar, whole: Computed) -> Box | None:
    """Where `whole` holds all of the loaded tensor, if that is at fixed distances from its edges."""
    part = tensor_of(load)
    if part.rank != whole.rank or part.shape == whole.shape or 0 in part.shape:
        return None
    start = [own - index for own, index in zip(whole.position, load.sizes, strict=True)]
    after = [size - first - own for size, first, own in zip(whole.shape, start, part.shape, strict=True)]
    return Box(start, part.shape) if all(isinstance(gap, int) and gap >= 0 for gap in (*start, *after)) else None


def _uncovered(shape: Sequence[Size], boxes: list[Box]) -> list[Box] | None:
    """The rest of `shape`, if the boxes stand in one line and do not overlap."""
    spans = [{(box.start[axis], box.shape[axis]) for box in boxes} for axis in range(len(shape))]
    lines = [axis for axis, found in enumerate(spans) if len(found) > 1]
    if len(lines) > 1 or len(boxes) != max(map(len, spans)):
        return None
    remaining, rest = Box([0] * len(shape), shape), []
    for axis in sorted(range(len(shape)), key=lambda axis: axis in lines):
        for start, size in _gaps(sorted(spans[axis], key=lambda span: estimate(span[0])), shape[axis]):
            if not isinstance(size, int) or size < 0:
                return None
            rest += [remaining.along(axis, start, size)] if size else []
        remaining = remaining.along(axis, boxes[0].start[axis], boxes[0].shape[axis])
    return rest


def _gaps(spans: Sequence[tuple[Size, Size]], end: Size) -> Iterator[tuple[Size, Size]]:
    reached: Size = 0
    for start, size in [*spans, (end, 0)]:
        yield reached, start - reached
        reached = start + size
