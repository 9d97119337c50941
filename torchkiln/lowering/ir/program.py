"""A whole converted program: its methods, control flow and run-time checks."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torchkiln.lowering.ir import dtypes
from torchkiln.lowering.ir.backend import Backend
from torchkiln.lowering.ir.index import Size, Symbol, clamp
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.rewrite import has_floats, loads_in
from torchkiln.lowering.ir.scalar import Scalar, loop_variables, reduce, scalar, where
from torchkiln.lowering.ir.tensor import (
    Computed,
    Node,
    Tensor,
    compute,
    current_nesting,
    current_origin,
    given,
    real_parts,
)


class Check(Node):
    """Fails the call with `failures[code - 1]`, a kind and a message, unless `code` is 0.

    The code is a 0-d tensor, or a Scalar of sizes that the host tests at once.
    """

    def __init__(self, code: Tensor | Scalar, failures: Sequence[tuple[str, str]]) -> None:
        super().__init__()
        self.code, self.failures = code, list(failures)


@dataclass
class Block:
    """Straight-line code. It holds the nodes made between `start` and `end`."""

    start: Node = field(default_factory=Node)
    end: Node = field(default_factory=Node)
    arguments: list[Tensor] = field(default_factory=list)
    results: list[Tensor] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    positions: dict[tuple[Size, ...], list[Size]] = field(default_factory=dict)  # on which equal tensors read alike
    shared: dict[Hashable, Any] = field(default_factory=dict)  # what several ops make of the same operands


class Branch(Node):
    """Runs blocks[0] if `operands[0]` is true, else blocks[1]."""

    def __init__(self, operands: Sequence[Tensor], blocks: Sequence[Block]) -> None:
        super().__init__()
        self.operands, self.blocks = list(operands), list(blocks)
        self.outputs: list[Tensor] = []


class While(Branch):
    """Starts from `operands`, and replaces them by blocks[1]'s results while blocks[0]'s result is true."""


class Repeat(Branch):
    """Starts from `operands`, and `count` times replaces them by its block's results. `counter` numbers the turns."""

    def __init__(self, operands: Sequence[Tensor], body: Block, count: Size, counter: Symbol) -> None:
        super().__init__(operands, [body])
        self.count, self.counter = count, counter
        self.skips_its_start = False  # whether nothing depends on the values of `operands`; see `refine`


class InputSize(NamedTuple):
    """The argument's axis has the size `factor * symbol + offset`."""

    argument: int
    axis: int
    factor: int = 1
    offset: int = 0


@dataclass
class Function:
    """A method. Complex tensors appear as their real parts, and the `*_dtypes` say which those are."""

    name: str
    block: Block
    argument_dtypes: list[dtypes.DType]
    result_dtypes: list[dtypes.DType]
    symbols: dict[Symbol, InputSize]
    state_read: dict[int, Tensor]  # by slot
    state_written: list[int]  # the slots of the block's last results


class Parameter(NamedTuple):
    """Where a slot's initial value comes from, if it is outside the artifact."""

    scope: str
    key: str
    read_only: bool
    is_lent: bool = False  # Its owner also gives it packed, in whatever panels we ask for.


@dataclass
class Program:
    name: str
    functions: list[Function]
    state: dict[int, Tensor]  # each slot's initial value
    parameters: Mapping[int, Parameter]
    may_round_activations: bool  # before products with narrow weights
    backend: Backend  # that the patterns were run for
    state_is_a_cache: bool = False  # If so, a call that is refused may have changed it.


current_block: contextvars.ContextVar[Block] = contextvars.ContextVar("block")


@contextlib.contextmanager
def setting(variable: contextvars.ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def repeat(count: Size, initial: Sequence[Tensor], step: Callable[..., Sequence[Tensor]]) -> list[Tensor]:
    """Runs `tensors = step(i, *tensors)` for i in range(count), as a loop between ops. Only portable linalg has one.

    `step` keeps the shapes and dtypes, and makes no checks.
    """
    if isinstance(count, int) and count < 2:
        return list(step(0, *initial) if count == 1 else initial)
    body, counter = Block(), Symbol(name="turn", typical=1)
    carried = [given(tensor.shape, tensor.dtype) for tensor in initial]
    with setting(current_nesting, current_nesting.get() + 1):
        results = step(counter.index, *carried)
    assert [(new.shape, new.dtype) for new in results] == [(old.shape, old.dtype) for old in initial]
    body.arguments, body.results, body.end = [*map(real_parts, carried)], [*map(real_parts, results)], Node()
    loop = Repeat([*map(real_parts, initial)], body, count, counter)
    outputs = [given(tensor.shape, tensor.dtype, loop) for tensor in initial]
    loop.outputs = [*map(real_parts, outputs)]
    return outputs


def refine(count: Size, initial: Tensor, step: Callable[[Size, Tensor], Tensor]) -> Tensor:
    """As `repeat`, for one tensor that each turn computes anew.

    The first turn reads `initial` itself, and not what the loop carries in. That spares the loop the barrier which
    IREE needs for dynamic sizes, and which is in no upstream dialect.
    """

    def after(turns: Size, carried: Tensor) -> Tensor:
        return compute(
            initial.shape, initial.dtype, lambda *at: where(turns > 0, carried.stored(*at), initial.stored(*at))
        )

    (result,) = repeat(count, [initial], lambda turn, carried: [step(turn, after(turn, carried))])
    if isinstance(loop := real_parts(result).producer, Repeat) and result is not initial:
        loop.skips_its_start = True
    return after(count, result)


def require(shape: Sequence[Size], holds: Callable[..., Any], message: str, kind: str = "value") -> None:
    """Fails the call unless `holds(*position)` everywhere in `shape`; `kind` is "value" or "index".

    A check on data is tested late, so kernels still run on the bad values and must stay in bounds.
    """
    condition = reduce(Opcode.MIN, shape, lambda *position: scalar(holds(*position), dtypes.bool_))
    if condition.op is Opcode.CONST and condition.number:
        return
    on_host = not shape and not loads_in([condition]) and not has_floats(condition)
    code, origin = (~condition).to(dtypes.int32), current_origin.get()
    place = f" ({origin.op} in {origin.module_path or 'the top module'}, at {origin.portable_source})"
    failure = kind, message + place if origin.op else message
    current_block.get().checks.append(Check(code if on_host else Computed((), (), code), [failure]))


def merged(checks: Sequence[Check]) -> list[Check]:
    """The same checks with all those on data as one, so that the host waits for a result only once."""
    on_data = [check for check in checks if isinstance(check.code, Tensor)]
    if len(on_data) < 2:
        return list(checks)
    first_failure: Tensor = Computed((), (), scalar(0, dtypes.int32))
    for number, check in reversed(list(enumerate(on_data, 1))):
        assert isinstance(check.code, Tensor)
        first_failure = Computed((), (), where(check.code.at().ne(0), number, first_failure.at()))
    failures = [check.failures[0] for check in on_data]
    return [*(check for check in checks if not isinstance(check.code, Tensor)), Check(first_failure, failures)]


def checked_indices(indices: Tensor, size: Size, wrap: bool = False, what: str = "an index") -> Tensor:
    """`indices` as int64 that are safe to use on an axis of `size`; any out of range fails the call.

    With `wrap`, negative ones count from the end.
    """

    block = current_block.get()
    position = block.positions.setdefault(indices.shape, loop_variables(indices.shape)[1])
    key = indices.shape, indices.stored(*position), size, wrap
    if key in block.shared:
        return block.shared[key]

    def index(*position: Size) -> Scalar:
        value = indices.at(*position).to(dtypes.int64)
        return where(value < 0, value + size, value) if wrap else value

    message = f"{what} is out of range" + (f" for an axis of size {size}" if isinstance(size, int) else "")
    require((), lambda: scalar(size).ne(0) | scalar(indices.numel).eq(0), message, "index")
    require(indices.shape, lambda *at: (index(*at) >= 0) & (index(*at) < size), message, "index")
    block.shared[key] = compute(indices.shape, dtypes.int64, lambda *at: clamp(index(*at).as_index(), 0, size - 1))
    return block.shared[key]
