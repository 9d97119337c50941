"""A whole converted program: its methods, control flow and run-time checks."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torchkiln.lowering.graph import dtypes
from torchkiln.lowering.graph.index import Size, Symbol, clamp
from torchkiln.lowering.graph.rewrite import loads_in
from torchkiln.lowering.graph.scalar import Scalar, reduce, scalar, where
from torchkiln.lowering.graph.tensor import Computed, Node, Tensor, compute


class Check(Node):
    """Fails the call unless `condition` holds: a 0-d bool tensor, or a Scalar of sizes that the host tests at once."""

    def __init__(self, condition: Tensor | Scalar, kind: str, message: str) -> None:
        super().__init__()
        self.condition, self.kind, self.message = condition, kind, message


@dataclass
class Block:
    """Straight-line code. Tensors made before `start` belong to an enclosing block."""

    start: Node = field(default_factory=Node)
    arguments: list[Tensor] = field(default_factory=list)
    results: list[Tensor] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)


class Branch(Node):
    """Runs blocks[0] if `operands[0]` is true, else blocks[1]."""

    def __init__(self, operands: Sequence[Tensor], blocks: Sequence[Block]) -> None:
        super().__init__()
        self.operands, self.blocks = list(operands), list(blocks)
        self.outputs: list[Tensor] = []


class While(Branch):
    """Starts from `operands`, and replaces them by blocks[1]'s results while blocks[0]'s result is true."""


@dataclass
class Function:
    """A method. Complex tensors appear as their real parts, and the `*_dtypes` say which those are."""

    name: str
    block: Block
    argument_dtypes: list[dtypes.DType]
    result_dtypes: list[dtypes.DType]
    symbols: dict[Symbol, tuple[int, int, int, int]]  # argument, axis, a and b, where the axis has size a * symbol + b
    state_read: dict[int, Tensor]  # by slot
    state_written: list[int]  # the slots of the block's last results


@dataclass
class Program:
    name: str
    functions: list[Function]
    state: dict[int, Tensor]  # each slot's initial value


current_block: contextvars.ContextVar[Block] = contextvars.ContextVar("block")


def require(shape: Sequence[Size], holds: Callable[..., Any], message: str, kind: str = "value") -> None:
    """Fails the call unless `holds(*position)` everywhere in `shape`; `kind` is "value" or "index".

    A check on data is tested late, so kernels still run on the bad values and must stay in bounds.
    """
    condition = reduce("min", shape, lambda *position: scalar(holds(*position), dtypes.bool_))
    if condition.op == "const" and condition.detail:
        return
    on_host = not shape and not loads_in([condition])
    current_block.get().checks.append(Check(condition if on_host else Computed((), (), condition), kind, message))


def checked_indices(indices: Tensor, size: Size, wrap: bool = False, what: str = "an index") -> Tensor:
    """`indices` as int64 that are safe to use on an axis of `size`; any out of range fails the call.

    With `wrap`, negative ones count from the end.
    """

    def index(*position: Size) -> Scalar:
        value = indices.at(*position).to(dtypes.int64)
        return where(value < 0, value + size, value) if wrap else value

    message = f"{what} is out of range" + (f" for an axis of size {size}" if isinstance(size, int) else "")
    require((), lambda: scalar(size).ne(0) | scalar(indices.numel).eq(0), message, "index")
    require(indices.shape, lambda *at: (index(*at) >= 0) & (index(*at) < size), message, "index")
    return compute(indices.shape, dtypes.int64, lambda *at: clamp(index(*at).as_index(), 0, size - 1))
