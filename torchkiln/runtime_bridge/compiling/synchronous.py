"""Makes the host code synchronous, between IREE's stream and HAL phases.

IREE schedules for a GPU's queue: allocating and freeing are submissions of their own, from a pool that holds 64 MiB,
and a function may return while work still reads its arguments. Here, memory comes straight from the device's allocator,
which can keep it between calls, and the host waits for each submission.
"""

from __future__ import annotations

from typing import Any

from iree.compiler import ir

from torchkiln.common.mlir_names import ZEROS
from torchkiln.runtime_bridge.compiling.ops import constant, create, host_ops

FRESH_RESULTS = "torchkiln.fresh"  # read by calling.py
# IREE's bits for a buffer's memory, and for its use: transfers, storage, and export, which keeps it out of the cache.
_DEVICE_LOCAL, _UNCACHED_USAGE = 0x30, 0x3 | 0xC00 | 0x10000


def _producer(value: Any) -> Any:
    return None if isinstance(value.owner, ir.Block) else value.owner.operation


def _size_class(size: Any) -> Any:
    """The allocator reuses only equal sizes, so dynamic ones are rounded up to a power of two."""
    if (producer := _producer(size)) is not None and producer.name == "arith.constant":
        return size
    wide = ir.IntegerType.get_signless(64)
    bits = create("arith.subi", [create("arith.index_cast", [size], wide), constant(1, wide)], wide)
    for shift in (1, 2, 4, 8, 16, 32):
        bits = create("arith.ori", [bits, create("arith.shrui", [bits, constant(shift, wide)], wide)], wide)
    return create("arith.index_cast", [create("arith.addi", [bits, constant(1, wide)], wide)], size.type)


def _wait_for(timepoint: Any) -> None:
    i32, i64 = ir.IntegerType.get_signless(32), ir.IntegerType.get_signless(64)
    fence = create("stream.timepoint.export", [timepoint], ir.Type.parse("!hal.fence"))
    status = create("hal.fence.await", [constant(-1, i32), fence], i32, flags=ir.IntegerAttr.get(i64, 0))
    create("util.status.check_ok", [status])


def _allocate_directly(op: Any) -> None:
    attributes = {"uninitialized": ir.UnitAttr.get()}
    if "affinity" in op.attributes:
        attributes["affinity"] = op.attributes["affinity"]
    resource = op.results[0]
    size = _size_class(op.operands[0])
    resource.replace_all_uses_with(create("stream.resource.alloc", [size], resource.type, **attributes))


def _allocate_zeros(op: Any) -> None:
    """Memory that bypasses the allocator's cache comes from calloc, whose pages are not resident until written."""
    i32, i64 = ir.IntegerType.get_signless(32), ir.IntegerType.get_signless(64)
    resource, size = op.results[0], op.operands[0]
    device = create("hal.devices.get", [constant(0, size.type)], ir.Type.parse("!hal.device"))
    allocator = create("hal.device.allocator", [device], ir.Type.parse("!hal.allocator"))
    parameters = [constant(-1, i64), constant(_DEVICE_LOCAL, i32), constant(_UNCACHED_USAGE, i32)]
    buffer = create("hal.allocator.allocate", [allocator, *parameters, size], ir.Type.parse("!hal.buffer"))
    attributes = {"result_encoding": ir.TypeAttr.get(ir.Type.parse("tensor<?xi8>"))}
    if "affinity" in op.attributes:
        attributes["affinity"] = op.attributes["affinity"]
    resource.replace_all_uses_with(create("stream.tensor.import", [buffer, size, size], resource.type, **attributes))


def zero_fills(op: Any) -> list[Any]:
    """The commands that clear a new allocation of state, if filling it is all that happens to it at first."""
    resource = op.results[0]
    executes = [use for use in resource.uses if use.owner.operation.name == "stream.cmd.execute"]
    if "variable" not in str(resource.type) or len(executes) != 1:
        return []
    inside = executes[0].owner.regions[0].blocks[0].arguments[executes[0].operand_number]
    commands = [use.owner.operation for use in inside.uses]
    if any(command.name != "stream.cmd.fill" for command in commands):
        return []
    patterns = (_producer(command.operands[len(command.operands) - 1]) for command in commands)
    return [command for command, pattern in zip(commands, patterns) if _is_zero(pattern)]


def _is_zero(op: Any) -> bool:
    value = op.attributes["value"] if op is not None and op.name == "arith.constant" else None
    return isinstance(value, ir.IntegerAttr) and value.value == 0


def _make_synchronous(function: Any) -> None:
    for op in host_ops(function):
        if op.name == "stream.cmd.execute":
            with op.location, ir.InsertionPoint.after(op):
                _wait_for(op.result)
        elif op.name in ("stream.resource.alloca", "stream.resource.dealloca"):
            with op.location, ir.InsertionPoint(op):
                if op.name == "stream.resource.alloca":
                    fills = zero_fills(op) if function.name == "util.initializer" else []
                    (_allocate_zeros if fills or ZEROS in op.attributes else _allocate_directly)(op)
                    for fill in fills:
                        fill.erase()
                done = op.results[len(op.results) - 1]
                awaited = [operand for operand in op.operands if operand.type == done.type]
                done.replace_all_uses_with(
                    awaited[0] if awaited else create("stream.timepoint.immediate", [], done.type)
                )
            op.erase()


def _is_fresh(value: Any) -> bool:
    """Whether a result lies in memory that this call allocated for results."""
    while (op := _producer(value)) is not None:
        if op.name == "stream.timepoint.await":
            value = op.operands[ir.OpResult(value).result_number]
        elif op.name in ("stream.tensor.export", "stream.resource.subview"):
            value = op.operands[0]
        else:
            return op.name == "stream.resource.alloc" and "external" in str(value.type)
    return False


def _mark_fresh_results(function: Any) -> None:
    ops = list(host_ops(function))
    returns = [op for op in ops if op.name == "util.return"]
    keeps_results = any(op.name == "util.global.store" and "external" in str(op.operands[0].type) for op in ops)
    if len(returns) == 1 and not keeps_results:
        fresh = ",".join(str(index) for index, value in enumerate(returns[0].operands) if _is_fresh(value))
        reflection = {item.name: item.attr for item in function.attributes["iree.reflection"]}
        if fresh:
            reflection[FRESH_RESULTS] = ir.StringAttr.get(fresh)
        function.attributes["iree.reflection"] = ir.DictAttr.get(reflection)


def rewrite_host_code(module: Any) -> None:
    for op in module.regions[0].blocks[0].operations:
        if op.operation.name in ("util.func", "util.initializer"):
            _make_synchronous(op.operation)
            if "iree.reflection" in op.attributes:
                _mark_fresh_results(op.operation)
