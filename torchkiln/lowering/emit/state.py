"""State as globals, and the functions through which the runtime reads and replaces it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

import numpy as np
from iree.compiler import ir

from torchkiln.common.signature import SLOTS_PER_ACCESSOR, state_key
from torchkiln.lowering.emit.builder import encoding, function, make, one, segments, tensor_type
from torchkiln.lowering.emit.host import Host, load_global, store_global
from torchkiln.lowering.emit.host_values import HostValues
from torchkiln.lowering.ir.dtypes import DType
from torchkiln.lowering.ir.program import Program
from torchkiln.lowering.ir.steps import Buffer
from torchkiln.lowering.ir.tensor import Constant, real_parts


def as_callers_see(buffer: Buffer, dtype: DType) -> Buffer:
    """Complex numbers are whole there."""
    return Buffer(buffer.dims[:-1], dtype) if dtype.is_complex else buffer


def switch(host: HostValues, entry: ir.Block, slots: Sequence[int], case: Callable[[int], list[ir.Value]]) -> None:
    """In blocks of the function itself: IREE does not see a store inside an scf op when it merges equal globals."""
    blocks = [entry.region.blocks.append() for _ in slots]
    for slot, block in zip(slots, blocks, strict=True):
        with host.scope(block):
            make("func.return", case(slot))
    cases = ir.VectorType.get([len(slots)], entry.arguments[0].type)
    attributes = {
        "case_values": ir.DenseElementsAttr.get(np.array(slots, np.int32), type=cases),
        "case_operand_segments": segments(*[0] * len(slots)),
        "operandSegmentSizes": segments(1, 0, 0),
    }
    ir.Operation.create("cf.switch", [], [entry.arguments[0]], attributes, successors=[blocks[0], *blocks])


def emit_state(host: Host, program: Program) -> None:
    """Slots share their accessors, as each function costs IREE's compiler about a tenth of a second."""
    view, number = ir.Type.parse("!hal.buffer_view"), ir.IntegerType.get_signless(32)
    buffers: dict[int, tuple[Buffer, Buffer]] = {}
    for slot, initial in sorted(program.state.items()):
        parts, parameter = real_parts(initial), program.parameters.get(slot)
        assert isinstance(parts, Constant)
        stored, may_change = tensor_type(parts.shape, parts.dtype), not (parameter and parameter.read_only)
        host.shared.declare(state_key(slot), parameter or parts.array, stored, may_change, parts.name)
        if may_change:
            inside = Buffer(parts.shape, parts.dtype)
            buffers[slot] = inside, as_callers_see(inside, initial.dtype)

    def read(slot: int) -> list[ir.Value]:
        inside, outside = buffers[slot]
        value = host.retyped(load_global(state_key(slot), tensor_type(inside.dims, inside.dtype)), inside, outside)
        return [one("hal.tensor.export", view, value, source_encoding=encoding(outside.dims, outside.dtype))]

    def write(slot: int) -> list[ir.Value]:
        inside, outside = buffers[slot]
        seen = tensor_type(outside.dims, outside.dtype)
        given = {"target_encoding": encoding(outside.dims, outside.dtype), "operandSegmentSizes": segments(1, 0, 0, 0)}
        store_global(
            state_key(slot), host.retyped(one("hal.tensor.import", seen, setter.arguments[1], **given), outside, inside)
        )
        return []

    for group, members in itertools.groupby(buffers, lambda slot: slot // SLOTS_PER_ACCESSOR):
        slots = list(members)
        with host.scope(getter := function(f"state$read.{group}", [number], [view])):
            switch(host, getter, slots, read)
        with host.scope(setter := function(f"state$write.{group}", [number, view], [])):
            switch(host, setter, slots, write)
