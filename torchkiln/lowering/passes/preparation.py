"""Moving the steps that depend only on weights out of a method, to run once when it is loaded.

With this, weights have three times to be folded and packed: at compile time, at load, and on each call if they change.
"""

from __future__ import annotations

from torchkiln.lowering.ir.rewrite import symbols_in
from torchkiln.lowering.ir.routine import values_in
from torchkiln.lowering.ir.scalar import scalar
from torchkiln.lowering.ir.steps import Buffer, Control, Dispatch, Plan, Step, Steps
from torchkiln.lowering.ir.tensor import Tensor
from torchkiln.lowering.ir.workgroups import depends_on_a_call


def prepare_at_load(plan: Plan) -> None:
    fixed: set[Tensor] = {plan.state[slot] for slot, tensor in plan.function.state_read.items() if tensor.is_frozen}

    def is_fixed(buffer: Tensor) -> bool:
        return buffer in fixed or (isinstance(buffer, Buffer) and buffer.is_constant)

    def can_move(step: Step, block: Steps) -> bool:
        if not isinstance(step, Dispatch) or step.overwrites or not step.reads or not all(map(is_fixed, step.reads)):
            return False
        values = [*values_in(step.routine.body), *map(scalar, step.routine.shape)]
        is_sized = all(isinstance(buffer.numel, int) and buffer not in block.results for buffer in step.writes)
        return is_sized and not any(map(depends_on_a_call, symbols_in(values)))

    def visit(block: Steps) -> None:
        staying = []
        for step in block.steps:
            if isinstance(step, Dispatch) and can_move(step, block):
                plan.preparation.append(step)
                fixed.update(step.writes)
                continue
            staying.append(step)
            for inner in step.blocks if isinstance(step, Control) else ():
                visit(inner)
        block.steps = staying

    visit(plan.block)
