"""The stub that stands for a kernel which is compiled apart. IREE lists it as any kernel, and it calls the real one."""

from __future__ import annotations

from typing import Any

from iree.compiler import ir

from torchkiln.runtime_bridge.compiling.ops import children, create


def call(stub: Any, symbol: str) -> None:
    """Puts the call in a stub that is in the LLVM dialect. Any earlier, IREE would make it a call into its runtime."""
    (end,) = children(stub, "llvm.return")
    with ir.Location.unknown():
        declared = {"sym_name": ir.StringAttr.get(symbol), "function_type": stub.attributes["function_type"]}
        ir.Operation.create("llvm.func", attributes=declared, regions=1, ip=ir.InsertionPoint(stub))
    with end.location, ir.InsertionPoint(end):
        end.operands[0] = create(
            "llvm.call",
            list(stub.regions[0].blocks[0].arguments),
            ir.IntegerType.get_signless(32),
            callee=ir.FlatSymbolRefAttr.get(symbol),
            op_bundle_sizes=ir.DenseI32ArrayAttr.get([]),
            operandSegmentSizes=ir.DenseI32ArrayAttr.get([3, 0]),
        )
