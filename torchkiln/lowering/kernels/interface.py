"""What a kernel is, and all that it may ask of the planner. See docs/adding-a-kernel.md."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import ClassVar, Protocol, Self, TypeVar

from torchkiln.common.cpus import Cpu
from torchkiln.lowering.ir.dtypes import DType
from torchkiln.lowering.ir.index import Size, Var
from torchkiln.lowering.ir.products import Epilogue
from torchkiln.lowering.ir.routine import Routine
from torchkiln.lowering.ir.scalar import Scalar
from torchkiln.lowering.ir.steps import Buffer, Dispatch, Layout
from torchkiln.lowering.ir.tensor import Computed, Constant, Node, Tensor
from torchkiln.lowering.kernels.parts.output import Output
from torchkiln.lowering.kernels.parts.packing import ConstantView

Derived = TypeVar("Derived")


class KernelContext(Protocol):
    cpu: Cpu
    shares_weights: bool  # with the code for other CPUs, so that what is stored must not depend on this one

    def resolved(self, value: Scalar) -> Scalar:
        """`value`, reading only tensors that are stored."""

    def addressed(self, value: Scalar) -> Scalar:
        """`value`, reading buffers at flat addresses."""

    def output(self, tensor: Computed, layout: Layout) -> Output:
        """How the kernel that `tensor` follows writes it to `layout`."""

    def packs_now(self, view: ConstantView, form: Hashable) -> bool:
        """Whether to pack a constant into `form` at compile time. If not, a `temporary` of it is made once, at load."""

    def lent_panels(self, value: Scalar, axes: Sequence[Var], width: int) -> Buffer | None:
        """`value` in panels of its first axis, if it reads a weight that the model's owner packs."""

    def once(self, key: Hashable, make: Callable[[], Derived]) -> Derived:
        """Shares what is derived from a constant among all that need it, in every method."""

    def temporary(
        self, shape: Sequence[Size], dtype: DType, element: Callable[..., Scalar], kind: str, shared: bool = False
    ) -> Layout:
        """A row-major buffer of `element(*position)`. If it is `shared`, kernels that ask for an equal one get this."""

    def fill(self, axes: Sequence[Var], place: Scalar, value: Scalar, kind: str) -> None:
        """Stores `value`, which is on buffers, at each position."""

    def dispatch(
        self,
        routine: Routine,
        outputs: Sequence[Tensor],
        kind: str,
        flops: Size = 0,
        dtype: str = "float32",
        cycles: Size = 0,
    ) -> Dispatch:
        """Runs `routine`, whose positions may be fine. `cycles` is its time beyond the `flops` and the writing."""


class Kernel(Protocol):
    """Computes one tensor, and whatever follows it element by element."""

    reads_often: list[Scalar]  # what these read is stored
    reads_once: list[Scalar]  # what these read may be computed on the spot
    row_axes: frozenset[Var] | None = None  # if set, a reduction that depends only on these may be, too

    def __str__(self) -> str:
        """How the printed graph names it."""
        return type(self).__name__

    def build(self, context: KernelContext, output: Output) -> None:
        """Adds the steps, which end by passing each element to `output.write`."""

    def packed_weights(self, context: KernelContext) -> tuple[Constant, Callable[[], Layout | None]] | None:
        """A constant that it packs, and how others could read it from the packed form."""
        return None


class MatchedKernel(Kernel, Protocol):
    keeps_exact_zeros: ClassVar[bool] = True  # and sums of small whole numbers, as adding term by term does

    @classmethod
    def match(cls, node: Node, cpu: Cpu) -> Self | None:
        """The kernel for `node`, if this kind computes it well."""


class JoinedKernel(Kernel, Protocol):
    """Takes the place of a kernel, and also runs the one before it, so that the tensor between them is never whole."""

    layout: Layout  # of that tensor

    @classmethod
    def join(cls, first: Kernel, middle: Computed, epilogue: Epilogue | None, second: Kernel, cpu: Cpu) -> Self | None:
        """`second` is the only reader of `middle`, which `first` computes, through `epilogue` if there is one."""
