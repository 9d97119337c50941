"""Storing each tensor with a linalg.generic. Routines become scalar loops, which any CPU target compiles."""

from __future__ import annotations

from collections.abc import Sequence

from torchkiln.lowering.ir.index import Var, estimate, product, variables_of
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.products import Contraction
from torchkiln.lowering.ir.program import Function
from torchkiln.lowering.ir.rewrite import loads_in
from torchkiln.lowering.ir.routine import Routine
from torchkiln.lowering.ir.scalar import Scalar
from torchkiln.lowering.ir.steps import Buffer, Dispatch, Generic, loops_of
from torchkiln.lowering.ir.tensor import Computed, Origin, Tensor, tensor_of
from torchkiln.lowering.ir.workgroups import in_workgroups, routine_cycles
from torchkiln.lowering.passes.fusion import Fusion
from torchkiln.lowering.passes.planning import Constants, Planner

_LARGEST_FACTOR = 1 << 27  # elements


class PortablePlanner(Planner):
    def __init__(self, function: Function, fusion: Fusion, constants: Constants) -> None:
        super().__init__(function, fusion, constants)
        self._from_positions: set[Tensor] = set()

    def store(self, tensor: Computed) -> None:
        buffer, value = self.allocate(tensor).buffer, self.resolved(tensor.body)
        if all(tensor_of(load) in self._from_positions for load in loads_in([value])):
            self._from_positions.add(tensor)
        # IREE's vectorizer miscompiles a linalg reduction that reads no tensor, so that one becomes a loop.
        if value.op is not Opcode.REDUCE or any(map(variables_of, value.sizes)) or tensor in self._from_positions:
            self._add(buffer, tensor.axes, (), None, value, tensor.origin)
            return
        reduced, (body,) = list(value.loops), value.args
        if isinstance(tensor, Contraction) and body.op is Opcode.MUL:
            # With the depth in one order in both factors, IREE sees a matrix product, and a convolution becomes one.
            order = next(filter(None, (loops_of(factor) for factor in body.args[::-1])), [])
            reduced.sort(key=lambda axis: order.index(axis) if axis in order else -1)
            left, right = (self._as_operand(factor, [*tensor.axes, *reduced]) for factor in body.args)
            body = left * right
        self._add(buffer, tensor.axes, reduced, value.combiner, body, tensor.origin)

    def _add(
        self,
        buffer: Buffer,
        axes: Sequence[Var],
        reduced: Sequence[Var],
        kind: Opcode | None,
        value: Scalar,
        origin: Origin,
    ) -> None:
        operands = {tensor_of(load): self.layout(tensor_of(load)).buffer for load in loads_in([value])}
        self.steps.append(Generic(buffer, axes, reduced, kind, value, operands, origin))

    def _as_operand(self, factor: Scalar, loops: Sequence[Var]) -> Scalar:
        """Stores a factor that is used many times over, unless it already is a plain operand."""
        axes = [axis for axis in loops if axis in factor.variables]
        size, whole = (estimate(product(axis.extent for axis in each)) for each in (axes, loops))
        if not axes or loops_of(factor) is not None or size == whole or size > _LARGEST_FACTOR:
            return factor
        stored = Tensor([axis.extent for axis in axes], factor.dtype)
        self._add(self.allocate(stored).buffer, axes, (), None, factor, self.origin)
        return stored.stored(*(axis.index for axis in axes))

    def run(self, routine: Routine) -> None:
        self.steps.append(
            Dispatch(in_workgroups(routine, routine_cycles(routine)), routine.origin.op.removeprefix("aten."))
        )

    def copier(self, buffer: Buffer) -> Dispatch:
        """By a routine, since IREE would remove a linalg.generic that only copies."""
        target = Buffer(buffer.dims, buffer.dtype)
        with Routine(buffer.shape) as routine:
            routine.outputs[target] = None
            routine.write(target, routine.position, buffer.stored(*routine.position))
        return Dispatch(in_workgroups(routine, routine_cycles(routine)), "copy")
