"""The initializer that prepares weights, and the globals in which methods find them."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from iree.compiler import ir

from torchkiln.common.signature import state_key
from torchkiln.lowering.emit.builder import make
from torchkiln.lowering.emit.executables import Interface
from torchkiln.lowering.emit.host import Globals, store_global
from torchkiln.lowering.ir.steps import Plan
from torchkiln.lowering.ir.tensor import Tensor


def emit_preparation(shared: Globals, plans: Sequence[Plan]) -> None:
    """Methods that prepare the same weights in the same way share the result."""
    if not any(plan.preparation for plan in plans):
        return
    host, done, names = shared.host(), dict[Hashable, Sequence[Tensor]](), dict[Tensor, str]()
    signature = ir.TypeAttr.get(ir.FunctionType.get([], []))
    with host.scope(make("util.initializer", (), (), 1, function_type=signature).regions[0].blocks.append()):
        for plan in plans:
            same: dict[Tensor, Hashable] = {buffer: slot for slot, buffer in plan.state.items()}
            shared.names.update((buffer, state_key(slot)) for slot, buffer in plan.state.items())
            first: dict[Tensor, Tensor] = {}
            for step in plan.preparation:
                key = (
                    Interface(step, shared.bodies).digest,
                    *(each.shape for each in step.writes),
                    *(same.get(buffer, buffer) for buffer in step.reads),
                )
                if key not in done:
                    host.step(step)
                for buffer, made in zip(step.writes, done.setdefault(key, step.writes), strict=True):
                    same[buffer], first[buffer], host.known[buffer] = made, made, host.known[made]
            read = set(plan.block.captured)
            # The host may take a size from a single value, which no step then lists.
            for buffer in (buffer for buffer in first if buffer in read or buffer.numel == 1):
                if (made := first[buffer]) not in names:
                    names[made], value = f"prepared{len(names)}", host.known[made]
                    shared.declare(names[made], None, value.type)
                    store_global(names[made], value)
                shared.names[buffer] = names[made]
        make("util.return")
