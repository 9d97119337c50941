"""The stub that stands for a kernel which is compiled apart.

It is called as any kernel of IREE's is. It makes a dispatch state of its own, with a binding for each of the kernel's
buffers and two constants for each of its sizes, and calls the kernel with that. It is built in three steps, so that
IREE's passes over the host code have little of it to walk.
"""

from __future__ import annotations

from typing import Any

from iree.compiler import ir

from torchkiln.runtime_bridge.compiling.ops import children, constant, create

_STAND_IN, _PLACE_OF_THE_CALL = "util.optimization_barrier", "llvm.inline_asm"
# In words of 64 bits: where a dispatch state points to its constants and to its bindings, and its size.
_CONSTANTS, _BINDINGS, _STATE_WORDS = 3, 4, 6


def replace_body(executable: Any, number: int) -> None:
    """Leaves in the kernel one op that takes its buffers and then its sizes."""
    (old,) = children(executable, "builtin.module", "func.func")
    attributes = {name: old.attributes[name] for name in old.attributes}
    with old.location:
        new = ir.Operation.create("func.func", attributes=attributes, regions=1, ip=ir.InsertionPoint(old))
        entry = new.regions[0].blocks.append(*(argument.type for argument in old.regions[0].blocks[0].arguments))
        index, bytes_ = ir.IndexType.get(), ir.Type.parse("memref<?xi8>")
        with ir.InsertionPoint(entry):
            sizes = [argument for argument in entry.arguments if argument.type == index]
            extent = [constant(0, index), constant(1 << 40, index)]
            bindings = (argument for argument in entry.arguments if argument.type != index)
            values = [*(create("stream.binding.subspan", [binding, *extent], bytes_) for binding in bindings), *sizes]
            # Its own number keeps IREE from merging stubs that look alike.
            values.append(constant(number, index))
            ir.Operation.create(_STAND_IN, [value.type for value in values], values)
            create("func.return", [])
    old.erase()


def fill_in(module: Any) -> None:
    """Once IREE has settled where the buffers lie, has each stub store their addresses and the sizes."""
    index, word = ir.IndexType.get(), ir.IntegerType.get_signless(64)

    def address(memory: Any) -> Any:
        return create("memref.extract_aligned_pointer_as_index", [memory], index)

    for stand_in in list(
        children(module, "hal.executable", "hal.executable.variant", "builtin.module", "func.func", _STAND_IN)
    ):
        values = list(stand_in.operands)[:-1]
        bindings = sum(value.type != index for value in values)
        with stand_in.location, ir.InsertionPoint(stand_in):
            layout = {
                "alignment": ir.IntegerAttr.get(word, 16),
                "operandSegmentSizes": ir.DenseI32ArrayAttr.get([0, 0]),
            }
            state = create("memref.alloca", [], ir.MemRefType.get([_STATE_WORDS + len(values)], word), **layout)
            start = address(state)
            words = {
                place: create("arith.addi", [start, constant(8 * target, index)], index)
                for place, target in ((_BINDINGS, _STATE_WORDS), (_CONSTANTS, _STATE_WORDS + bindings))
            }
            words |= {
                at: value if value.type == index else address(value) for at, value in enumerate(values, _STATE_WORDS)
            }
            for place, value in words.items():
                create("memref.store", [create("arith.index_cast", [value], word), state, constant(place, index)])
            texts = {"asm_string": ir.StringAttr.get(""), "constraints": ir.StringAttr.get("r,~{memory}")}
            operands = [create("arith.index_cast", [start], word)]
            create(_PLACE_OF_THE_CALL, operands, has_side_effects=ir.UnitAttr.get(), **texts)
        stand_in.erase()


def call(variant: Any, symbol: str) -> None:
    """Puts the call in a stub that is in the LLVM dialect. Any earlier, IREE would make it a call into its runtime."""
    (stub,) = children(variant, "builtin.module", "llvm.func")
    (place,) = children(stub, _PLACE_OF_THE_CALL)
    environment, _, workgroup = stub.regions[0].blocks[0].arguments
    with ir.Location.unknown():
        declared = {"sym_name": ir.StringAttr.get(symbol), "function_type": stub.attributes["function_type"]}
        ir.Operation.create("llvm.func", attributes=declared, regions=1, ip=ir.InsertionPoint(stub))
    with place.location, ir.InsertionPoint(place):
        create(
            "llvm.call",
            [environment, create("llvm.inttoptr", [place.operands[0]], environment.type), workgroup],
            ir.IntegerType.get_signless(32),
            callee=ir.FlatSymbolRefAttr.get(symbol),
            op_bundle_sizes=ir.DenseI32ArrayAttr.get([]),
            operandSegmentSizes=ir.DenseI32ArrayAttr.get([3, 0]),
        )
    place.erase()
