"""Putting a program's stored tensors in buffers, and its work in order. The two back ends supply the kernels."""

from __future__ import annotations

import abc
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from torchkiln.common.panels import Panels
from torchkiln.lowering.ir.index import flatten
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.program import Block, Branch, Check, Function, Parameter, While
from torchkiln.lowering.ir.rewrite import Rewriter, has_loop, loads_in
from torchkiln.lowering.ir.routine import SUMS_IN_REGISTERS, Private, Routine, map_values
from torchkiln.lowering.ir.scalar import Scalar, loop_variables, node
from torchkiln.lowering.ir.steps import Blank, Buffer, Control, Dispatch, Layout, Plan, Step, Steps, Verify
from torchkiln.lowering.ir.tensor import NOWHERE, Computed, Constant, Node, Tensor, tensor_of
from torchkiln.lowering.passes.fusion import Fusion


@dataclass
class Constants:
    """What the methods of one program share."""

    are_shared: bool  # by the code for several CPUs
    lent: Mapping[int, Parameter] = field(default_factory=dict)  # by slot: weights that their owner packs for us
    panels: dict[Panels, Buffer] = field(default_factory=dict)  # what is asked of that owner
    readers: Counter[Node] = field(default_factory=Counter)  # how many kernels read each
    packed: dict[Tensor, Hashable] = field(default_factory=dict)  # how each was first packed
    layouts: dict[Tensor, Layout] = field(default_factory=dict)
    derived: dict[Hashable, object] = field(default_factory=dict)
    on_dispatch: Callable[[Dispatch], object] = lambda _: None  # is shown each as soon as its kernel is settled


class Planner(abc.ABC):
    sums_in_registers = 64  # on a CPU that we know nothing of

    def __init__(self, function: Function, fusion: Fusion, constants: Constants) -> None:
        self.function, self.fusion, self.graph, self.constants = function, fusion, fusion.graph, constants
        self.layouts: dict[Tensor, Layout] = {}
        self.steps: list[Step] = []
        self.origin = NOWHERE  # of the node that is being planned
        self.wanted_row_major: set[Tensor] = set()
        self._addressed, self._resolved = Rewriter({}, self._address), Rewriter({}, self._inline)
        new_values = zip(function.block.results[len(function.result_dtypes) :], function.state_written, strict=True)
        self._replaces = {new: function.state_read.get(slot) for new, slot in new_values}
        # State may change in place only once no check can fail.
        self._before_checks = self._needed_by_checks() if function.state_written else set()

    def share_packed_weights(self) -> None:  # noqa: B027
        """Gives constants their layouts, before any method is planned."""

    @abc.abstractmethod
    def store(self, tensor: Computed) -> None:
        """Adds the steps that compute `tensor`, and gives it a layout."""

    @abc.abstractmethod
    def run(self, routine: Routine) -> None:
        """Adds the steps that run `routine`, which is on buffers."""

    @abc.abstractmethod
    def copier(self, buffer: Buffer) -> Step:
        """A step that makes a copy of `buffer`."""

    def plan(self) -> Plan:
        state = {slot: self.allocate(tensor).buffer for slot, tensor in self.function.state_read.items()}
        return Plan(self.function, self._block(self.function.block), state, self.addressed)

    def allocate(self, tensor: Tensor, order: Sequence[int] | None = None) -> Layout:
        self.layouts[tensor] = Layout(Buffer(tensor.shape, tensor.dtype), tuple(order or range(tensor.rank)))
        return self.layouts[tensor]

    def layout(self, tensor: Tensor) -> Layout:
        if isinstance(tensor, Constant) and tensor not in self.layouts:
            buffer = Buffer(tensor.shape, tensor.dtype, lambda: tensor.array, tensor.name)
            self.layouts[tensor] = self.constants.layouts.setdefault(tensor, Layout(buffer, tuple(range(tensor.rank))))
        return self.layouts[tensor]

    def resolved(self, value: Scalar) -> Scalar:
        return self._resolved(value)

    def addressed(self, value: Scalar) -> Scalar:
        return self._addressed(value)

    def _inline(self, value: Scalar) -> Scalar:
        if isinstance(tensor := value.detail, Computed) and tensor in self.fusion.inlined:
            return self._resolved(tensor.expanded(value.sizes))
        return value

    def _address(self, value: Scalar) -> Scalar:
        if not isinstance(tensor := value.detail, Tensor) or isinstance(tensor, Buffer):
            return value
        if isinstance(tensor, Computed) and tensor in self.fusion.inlined:
            return self._addressed(tensor.expanded(value.sizes))
        if isinstance(tensor, Private):
            flat = flatten(value.sizes, tensor.shape) if len(value.sizes) == tensor.rank else value.sizes[0]
            return node(Opcode.LOAD, value.dtype, sizes=(flat,), detail=tensor)
        return self.layout(tensor).at(value.sizes)

    def copy(self, tensor: Tensor) -> Buffer:
        """A new row-major buffer with `tensor`'s values."""
        axes, position = loop_variables(tensor.shape)
        copied = Computed(tensor.shape, axes, Tensor._element(tensor, tuple(position)))
        self.origin = copied.origin = replace(tensor.origin, op="")
        self.wanted_row_major.add(copied)
        self._node(copied)
        return self.layouts[copied].buffer

    def replaceable_state(self, tensor: Computed) -> Buffer | None:
        """The state that `tensor` is the new value of, if each element needs only its own old value."""
        old = self._replaces.get(tensor)
        if old is None or not self.layout(tensor).is_row_major:
            return None
        value = self.resolved(tensor.body)
        reads = [load for load in loads_in([value]) if tensor_of(load) is old]
        is_local = reads and not has_loop(value) and all(list(load.sizes) == tensor.position for load in reads)
        return self.layout(old).buffer if is_local else None

    def row_major(self, tensor: Tensor) -> Buffer:
        layout = self.layout(tensor)
        return layout.buffer if layout.is_row_major else self.copy(tensor)

    def _needed_by_checks(self) -> set[Node]:
        pending: list[Node] = [node for node in self.graph.nodes if isinstance(node, (Check, Branch))]
        needed: set[Node] = set()
        while pending:
            if (current := pending.pop()) not in needed:
                needed.add(current)
                pending += self.graph.operands[current]
        return needed

    def _urgency(self, current: Node) -> int:
        """A check ends a batch of dispatches, so those on the arguments' sizes alone come first."""
        if isinstance(current, Check) and not self.graph.operands[current]:
            return 0
        return 1 if current in self._before_checks else 2

    def _block(self, block: Block, owner: Branch | None = None) -> Steps:
        planned = Steps([self.allocate(tensor).buffer for tensor in block.arguments])
        outer, self.steps = self.steps, planned.steps
        self.wanted_row_major.update(block.results)
        nesting = owner.nesting + 1 if owner else 0
        inside = [
            n for n in self.graph.nodes if block.start.serial < n.serial < block.end.serial and n.nesting == nesting
        ]
        for current in sorted(inside, key=self._urgency):
            if current not in self.fusion.inlined and current not in self.fusion.absorbed:
                self.origin = current.origin
                self._node(current)
        planned.results = [self.row_major(tensor) for tensor in block.results]
        self.steps = outer
        return planned

    def _node(self, current: Node) -> None:
        if isinstance(current, Computed) and 0 in current.shape:
            self.allocate(current)
        elif isinstance(current, Computed):
            self.store(current)
        elif isinstance(current, Routine):
            self._routine(current)
        elif isinstance(current, Check):
            code = current.code if isinstance(current.code, Scalar) else self.layout(current.code).at(())
            self.steps.append(Verify(code, current.failures))
        elif isinstance(current, Branch):
            operands = [self.row_major(tensor) for tensor in current.operands]
            blocks = [self._block(block, current) for block in current.blocks]
            outputs = [self.allocate(tensor).buffer for tensor in current.outputs]
            self.steps.append(Control(isinstance(current, While), operands, blocks, outputs))

    def _routine(self, routine: Routine) -> None:
        placed = Routine(routine.shape)
        placed.axes, placed.position, placed.origin = routine.axes, routine.position, routine.origin
        for output, initial in routine.outputs.items():
            start = self.layout(initial) if initial else None
            if initial and start and start.buffer.dims != initial.shape:  # packed for a product
                start = Layout(self.copy(initial), tuple(range(initial.rank)))
            if start and 0 in routine.shape:
                self.layouts[output] = start
                continue
            buffer = self.allocate(output, start.order if start else None).buffer
            if 0 in routine.shape:
                self.steps.append(Blank(buffer))
            elif 0 not in output.shape:
                placed.outputs[buffer] = start.buffer if start else None
        if placed.outputs:
            sized = Rewriter({SUMS_IN_REGISTERS: self.sums_in_registers})
            placed.body = map_values(routine.body, lambda value: self.addressed(sized(value)))
            self.run(placed)
