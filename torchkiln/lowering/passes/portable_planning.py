"""Planning for stock compilers: each stored tensor becomes named ops of linalg and tensor, or a linalg.generic.

Every buffer is row-major. A lazy tensor with another layout, such as a channels-last image, is a view of one.
"""

from __future__ import annotations

from torchkiln.lowering.ir.index import flatten, product
from torchkiln.lowering.ir.products import Contraction
from torchkiln.lowering.ir.program import Block, Branch, Function, Repeat
from torchkiln.lowering.ir.rewrite import Rewriter
from torchkiln.lowering.ir.routine import Private, Routine, map_values
from torchkiln.lowering.ir.scalar import Scalar, loop_variables
from torchkiln.lowering.ir.steps import Buffer, Dispatch, Layout, Plan, Step, Steps
from torchkiln.lowering.ir.tensor import Computed, Node, Tensor
from torchkiln.lowering.ir.tensor_steps import Empty, Loop
from torchkiln.lowering.passes.fusion import Fusion
from torchkiln.lowering.passes.planning import Constants, Planner
from torchkiln.lowering.passes.portable import cleanup
from torchkiln.lowering.passes.portable.expressions import Expressions
from torchkiln.lowering.passes.portable.forms import stored_by_form
from torchkiln.lowering.passes.portable.ownership import Ownership
from torchkiln.lowering.passes.portable.products import product_of


class PortablePlanner(Planner):
    def __init__(self, function: Function, fusion: Fusion, constants: Constants) -> None:
        super().__init__(function, fusion, constants)
        self._tensors = Expressions(self)
        self._ownership = Ownership()
        self._views: dict[Tensor, Computed] = {}  # how each stored tensor is read from its buffer

    def plan(self) -> Plan:
        plan = super().plan()
        cleanup.drop_unread(plan.block)
        self._ownership.protect(plan.block, state=plan.replaced_state)
        cleanup.isolate_from_products(plan.block)
        cleanup.isolate_sliced_widenings(plan.block)
        cleanup.isolate_selections(plan.block)
        cleanup.isolate_shared_rows(plan.block)
        return plan

    def store(self, tensor: Computed) -> None:
        if tensor.form:
            self._store_by_form(tensor, tensor)
        elif isinstance(tensor, Contraction) and (load := product_of(self._tensors, tensor)) is not None:
            self._views[tensor] = Computed(tensor.shape, tensor.axes, load)
        elif (value := self.resolved(tensor.body)).detail in self.layouts and tensor.numel != 1:
            self._views[tensor] = Computed(tensor.shape, tensor.axes, value)
        else:
            self._views[tensor] = Computed(tensor.shape, tensor.axes, self._tensors.anywhere(tensor.axes, value))

    def _store_by_form(self, node: Node, tensor: Tensor) -> None:
        assert node.form
        stored, arrangement = stored_by_form(self._tensors, node.form, tensor)
        axes, position = loop_variables(tensor.shape)
        place = (
            flatten(*([each[axis] for axis in group] for each in (position, tensor.shape))) for group in arrangement
        )
        self._views[tensor] = Computed(tensor.shape, axes, stored.stored(*place))

    def _inline(self, value: Scalar) -> Scalar:
        if isinstance(value.detail, Tensor) and value.detail in self._views:
            return self._views[value.detail].expanded(value.sizes)
        return super()._inline(value)

    def _address(self, value: Scalar) -> Scalar:
        if isinstance(value.detail, Tensor) and value.detail in self._views:
            return self.addressed(self._inline(value))
        return super()._address(value)

    def layout(self, tensor: Tensor) -> Layout:
        if tensor not in self._views:
            return super().layout(tensor)
        view, made = self._views[tensor], self._tensors.made
        if tensor not in made:
            outer, self.origin = self.origin, tensor.origin
            made[tensor] = self._tensors.arranged([[axis] for axis in view.axes], view.body)
            self.origin = outer
        return super().layout(made[tensor])

    def _block(self, block: Block, owner: Branch | None = None) -> Steps:
        self._tensors.made = self._tensors.made.new_child()
        planned = super()._block(block, owner)
        self._tensors.made = self._tensors.made.parents
        return planned

    def _node(self, current: Node) -> None:
        if isinstance(current, Repeat):
            starts = current.operands
            if current.skips_its_start:
                starts = [self._tensors.add(Empty, tensor.shape, tensor.dtype, []) for tensor in starts]
            operands, body = [*map(self.row_major, starts)], self._block(current.blocks[0], current)
            outputs = [self.allocate(tensor).buffer for tensor in current.outputs]
            self.steps.append(Loop(current.count, current.counter, operands, body, outputs, current.skips_its_start))
        elif isinstance(current, Routine) and current.form and 0 not in current.shape:
            self._store_by_form(current, *current.outputs)
        else:
            super()._node(current)

    def run(self, routine: Routine) -> None:
        """One workgroup for each position. Its variables lie in memory, as not every target has a stack."""
        number, memory = flatten(routine.position, routine.shape), dict[Tensor, Buffer]()

        def in_memory(value: Scalar) -> Scalar:
            if not isinstance(private := value.detail, Private):
                return value
            if private not in memory:
                memory[private] = Buffer([product(routine.shape), private.numel], private.dtype)
            return memory[private].stored(number * private.numel + value.sizes[0])

        routine.body = map_values(routine.body, Rewriter({}, in_memory))
        routine.outputs.update(dict.fromkeys(memory.values()))
        self.steps.append(Dispatch(routine, routine.origin.op.removeprefix("aten.")))

    def copier(self, buffer: Buffer) -> Step:
        return self._ownership.copy(buffer)
