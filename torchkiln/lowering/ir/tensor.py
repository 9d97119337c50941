"""Tensors as patterns see them: a shape, a PyTorch dtype and a rule for each element. Nothing has a layout yet."""

from __future__ import annotations

import contextvars
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchkiln.common.files import portable_path
from torchkiln.lowering.ir import dtypes
from torchkiln.lowering.ir.dtypes import DType
from torchkiln.lowering.ir.index import Size, Source, Symbol, Var, estimate, fixed, flatten, named, product, unflatten
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.rewrite import loads_in, substitute
from torchkiln.lowering.ir.scalar import Complex, Scalar, const, convert, loop_variables, node, scalar, where


@dataclass(frozen=True)
class Origin:
    """The op, and the place in the user's model, that something was made for."""

    op: str = ""
    module_path: str = ""
    file: str = "unknown"
    line: int = 0

    @property
    def source(self) -> str:
        return f"{self.file}:{self.line}"

    @property
    def portable_source(self) -> str:
        """For what is compiled in, which must not name this machine's folders."""
        return f"{portable_path(self.file)}:{self.line}"


NOWHERE = Origin()
current_origin: contextvars.ContextVar[Origin] = contextvars.ContextVar("origin", default=NOWHERE)
current_nesting: contextvars.ContextVar[int] = contextvars.ContextVar("nesting", default=0)
_serials = itertools.count()


class Form:
    """An op on whole tensors that equals a node. forms.py lists them."""


class Node:
    """Anything that a program orders. Operands are made before their users, so serials sort topologically."""

    form: Form | None = None

    def __init__(self) -> None:
        self.origin = current_origin.get()
        self.nesting = current_nesting.get()  # how many branches and loops enclose it
        self.renumber()

    def renumber(self) -> None:
        self.serial: tuple[int, ...] = (next(_serials),)


def as_position(indices: Sequence[Any]) -> tuple[Size, ...]:
    return tuple(index.as_index() if isinstance(index, Scalar) else index for index in indices)


class Tensor(Node, Source):
    """A plain Tensor is given from outside: an argument, or the result of `producer`."""

    def __init__(self, shape: Sequence[Size], dtype: DType, producer: Node | None = None) -> None:
        super().__init__()
        self.shape: tuple[Size, ...] = tuple(map(named, shape))
        self.dtype, self.producer = dtype, producer
        self.is_state = False
        self.is_frozen = False  # whether it keeps the value that it has at load

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> Size:
        return product(self.shape)

    def stored(self, *indices: Any) -> Any:
        """The element at a position (sizes or integer Scalars, in range), in the tensor's own dtype."""
        assert len(indices) == self.rank, f"{len(indices)} indices for shape {self.shape}"
        if 0 in self.shape:
            return const(0, self.dtype)
        position = tuple(0 if size == 1 else at for at, size in zip(as_position(indices), self.shape, strict=True))
        return self._element(position)

    def at(self, *indices: Any) -> Any:
        """The element at a position, ready for arithmetic: f16 and bf16 come as f32."""
        return self.stored(*indices).to(self.dtype.arithmetic)

    def broadcast_at(self, *indices: Any) -> Any:
        """The element that broadcasting puts at this position of a result."""
        return self.at(*indices[len(indices) - self.rank :])

    def _element(self, position: tuple[Size, ...]) -> Scalar:
        return node(Opcode.LOAD, self.dtype, sizes=position, detail=self)


def tensor_of(load: Scalar) -> Tensor:
    assert isinstance(load.detail, Tensor)
    return load.detail


class Constant(Tensor):
    def __init__(self, array: np.ndarray, name: str = "") -> None:
        super().__init__(array.shape, dtypes.BY_NAME[array.dtype.name])
        self.array, self.name, self.is_frozen = array, name, True

    def _element(self, position: tuple[Size, ...]) -> Scalar:
        if all(isinstance(index, int) and 0 <= index < size for index, size in zip(position, self.shape, strict=True)):
            return const(self.array[tuple(map(fixed, position))].item(), self.dtype)
        return super()._element(position)


class Computed(Tensor):
    """Each element is `body`, an expression of `axes`. Fusion decides whether it is ever stored."""

    def __init__(self, shape: Sequence[Size], axes: Sequence[Var], body: Scalar) -> None:
        super().__init__(shape, body.dtype)
        self.axes, self.body = tuple(axes), body
        self.order: Sequence[int] | None = None  # the layout that its reader would like, outermost axis first
        self.is_kept = False  # whether it is stored even if it looks cheap

    @property
    def position(self) -> list[Size]:
        return [0 if size == 1 else axis.index for axis, size in zip(self.axes, self.shape, strict=True)]

    def parts(self) -> list[Tensor]:
        """Every tensor that any of its definitions reads."""
        return [*map(tensor_of, loads_in([self.body]))]

    def become(self, equal: Computed, made: Sequence[Node]) -> None:
        """Turns into `equal` for all its readers. The nodes `made` for that take their place just before it."""
        origin, nesting, serial = self.origin, self.nesting, self.serial
        self.__class__, self.__dict__ = type(equal), {**vars(equal), "order": self.order, "is_kept": self.is_kept}
        for number, each in enumerate([*made, self]):
            each.origin, each.nesting, each.serial = origin, nesting, (*serial, number)

    def expanded(self, position: Sequence[Size]) -> Scalar:
        return substitute(self.body, dict(zip(self.axes, position, strict=True)))

    @property
    def is_view(self) -> bool:
        return type(self) is Computed and self.body.op in (Opcode.LOAD, Opcode.CONST, Opcode.INDEX)

    def _element(self, position: tuple[Size, ...]) -> Scalar:
        return self.expanded(position) if self.is_view else super()._element(position)


class ComplexTensor(Tensor):
    """A view of `parts`, whose last axis holds the real and the imaginary part. Only patterns meet one."""

    def __init__(self, parts: Tensor) -> None:
        super().__init__(parts.shape[:-1], dtypes.BY_NAME[f"complex{2 * parts.dtype.bits}"])
        self.parts = parts

    def stored(self, *indices: Any) -> Any:
        return Complex(self.parts.stored(*indices, 0), self.parts.stored(*indices, 1))


def real_parts(tensor: Tensor) -> Tensor:
    return tensor.parts if isinstance(tensor, ComplexTensor) else tensor


def given(shape: Sequence[Size], dtype: DType, producer: Node | None = None) -> Tensor:
    if dtype.is_complex:
        return ComplexTensor(Tensor([*shape, 2], dtype.real, producer))
    return Tensor(shape, dtype, producer)


def constant(array: np.ndarray, name: str = "") -> Tensor:
    if (dtype := dtypes.BY_NAME[array.dtype.name]).is_complex:
        return ComplexTensor(Constant(array.reshape(-1).view(dtype.real.numpy).reshape(*array.shape, 2), name))
    return Constant(array, name)


def _part_of(value: Complex, part: Size) -> Scalar:
    """Where the parts are neighbours along one axis of a tensor, it is one load, so that a view stays a view."""
    real, imag = value.real, value.imag
    if real.op is imag.op is Opcode.LOAD and real.detail is imag.detail:
        gaps = [after - before for before, after in zip(real.sizes, imag.sizes, strict=True)]
        if [gap for gap in gaps if gap != 0] == [1]:
            return tensor_of(real).stored(*(at + gap * part for at, gap in zip(real.sizes, gaps, strict=True)))
    return where(part < 1, real, imag)


def compute(shape: Sequence[Size], dtype: DType, element: Callable[..., Any]) -> Tensor:
    """The tensor whose element at each position is `element(*position)`, converted to `dtype`."""
    shape = [named(size) for size in shape]
    axes, position = loop_variables(shape)
    value = convert(0 if 0 in shape else element(*position), dtype)
    if isinstance(value, Complex):
        part = Var(2)
        return ComplexTensor(Computed([*shape, 2], [*axes, part], _part_of(value, part.index)))
    if value.op is Opcode.LOAD and value.sizes == tuple(position) and tensor_of(value).shape == tuple(shape):
        return tensor_of(value)
    return Computed(shape, axes, value)


def kept(tensor: Tensor) -> Tensor:
    if isinstance(tensor, Computed):
        tensor.is_kept = True
    return tensor


def cast(tensor: Tensor, dtype: DType) -> Tensor:
    return tensor if tensor.dtype is dtype else compute(tensor.shape, dtype, tensor.stored)


def reshape(tensor: Tensor, shape: Sequence[Size]) -> Tensor:
    shape = [named(size) for size in shape]
    if tuple(shape) == tensor.shape:
        return tensor
    return compute(shape, tensor.dtype, lambda *at: tensor.stored(*unflatten(flatten(at, shape), tensor.shape)))


def permute(tensor: Tensor, order: Sequence[int]) -> Tensor:
    order = [axis % tensor.rank for axis in order]
    shape = [tensor.shape[axis] for axis in order]
    return compute(shape, tensor.dtype, lambda *at: tensor.stored(*(at[order.index(a)] for a in range(tensor.rank))))


def expand(tensor: Tensor, shape: Sequence[Size]) -> Tensor:
    return compute(shape, tensor.dtype, lambda *at: tensor.stored(*at[len(at) - tensor.rank :]))


def size_from(value: Scalar, signed: bool = False, at_most: Size | None = None) -> Size:
    """A size that depends on data, such as a count. The host waits for it, so it must not depend on a position."""
    assert not value.variables
    value = scalar(value, dtypes.int64)
    if value.op is Opcode.CONST:
        return int(value.number)
    typical = 64 if at_most is None else estimate(at_most)
    return Symbol(read_from=Computed((), (), value), typical=typical, signed=signed, at_most=at_most).index
