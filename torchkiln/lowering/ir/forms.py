"""Ops on whole tensors that MLIR has a name for. A node's `form` is such an op, and equals the node's own definition.

Portable linalg uses the form, and our own kernels use the definition.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from torchkiln.lowering.ir.dtypes import DType
from torchkiln.lowering.ir.index import Size
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.scalar import Complex, Scalar
from torchkiln.lowering.ir.tensor import Computed, Form, Node, Tensor, compute, real_parts


@dataclass(frozen=True)
class Padding(Form):
    """`source` amid `fill`. A negative number `before` an axis crops it, and `after` may be more than is needed."""

    source: Tensor
    before: Sequence[Size]
    after: Sequence[Size]
    fill: Scalar


@dataclass(frozen=True)
class Concatenation(Form):
    pieces: Sequence[Tensor]
    axis: int


@dataclass(frozen=True)
class Pooling(Form):
    """The maximum or the sum of each window over the last axes of `padded`."""

    kind: Opcode
    padded: Padding
    kernel: Sequence[int]
    stride: Sequence[int]
    dilation: Sequence[int]


@dataclass(frozen=True)
class SoftmaxAlong(Form):
    source: Tensor
    axis: int


@dataclass(frozen=True)
class Insertion(Form):
    """`destination` with the elements of `source` at `offsets + steps * position`. Both have one rank and dtype."""

    destination: Tensor
    source: Tensor
    offsets: Sequence[Size]
    steps: Sequence[Size]


@dataclass(frozen=True)
class Scattering(Form):
    """`destination` after `value(*at)` is put at `place(*at)`, or combined by `kind`, for each position in `shape`.

    Only positions that differ in nothing but the `ordered` axes may share a place.
    """

    destination: Tensor
    shape: Sequence[Size]
    ordered: Collection[int]
    place: Callable[..., Sequence[Any]]
    value: Callable[..., Scalar | Complex]
    kind: Opcode | None


def compute_as(form: Form | None, shape: Sequence[Size], dtype: DType, element: Callable[..., Any]) -> Tensor:
    """As `compute`, for a tensor that equals `form`. For a complex tensor, the form is that of its parts."""
    before = Node()
    parts = real_parts(tensor := compute(shape, dtype, element))
    # A view needs no op, and `compute` hands back a tensor that the new one would only repeat.
    if isinstance(parts, Computed) and parts.serial > before.serial and not parts.is_view:
        parts.form = form
    return tensor
