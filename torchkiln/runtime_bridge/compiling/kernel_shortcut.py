"""Takes our own kernels past the parts of IREE's pipeline that do nothing to them, which is over half of its time.

Dozens of passes that schedule the host's work each walk every kernel, so the bodies are set aside until those are done.
IREE's code generator then runs some sixty passes on each kernel, of which code in the vector dialect needs a few.
The worker runs this file, so it too imports nothing of torchkiln.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from iree.compiler import ir

_INTERFACE = ("stream.binding.subspan", "stream.dispatch.workgroup.id")
_STAND_IN = "util.optimization_barrier"
_TO_LLVM = """
hal.executable(hal.executable.variant(
  iree-codegen-create-dispatch-config,
  builtin.module(
    iree-codegen-reconcile-translation-info,
    func.func(
      iree-util-drop-compiler-hints,
      canonicalize,
      cse,
      iree-codegen-erase-hal-descriptor-type-from-memref,
      iree-llvmcpu-assign-workgroup-local-memory,
      iree-llvmcpu-check-ir-before-llvm-conversion,
      convert-scf-to-cf
    ),
    iree-convert-to-llvm,
    reconcile-unrealized-casts,
    iree-llvmcpu-synchronize-symbol-visibility,
    llvm.func(iree-codegen-add-fast-math-flags)
  ),
  iree-codegen-propagate-dispatch-config
))
"""


def children(op: Any, *names: str) -> Iterator[Any]:
    """The ops that are nested in `op` by this path."""
    for child in (view.operation for view in op.regions[0].blocks[0].operations):
        if child.name == names[0]:
            yield from children(child, *names[1:]) if names[1:] else [child]


def has_only_our_kernels(module: Any) -> bool:
    return "torchkiln.tuned" in module.attributes


def set_bodies_aside(module: Any) -> list[Any]:
    """Leaves in each kernel one op that takes all that the body did, and the body's number."""
    bodies: list[Any] = []
    for function in children(module, "stream.executable", "builtin.module", "func.func"):
        entry = function.regions[0].blocks[0]
        *ops, end = (view.operation for view in entry.operations)
        interface = [op for op in ops if op.name in _INTERFACE]
        staying = {*interface, *(operand.owner.operation for op in interface for operand in op.operands[1:])}
        sizes = [argument for argument in entry.arguments if isinstance(argument.type, ir.IndexType)]
        values = [*sizes, *(op.result for op in interface)]
        holder = ir.Operation.create("builtin.module", regions=1, loc=function.location, ip=False)
        block = holder.regions[0].blocks.append(
            *(value.type for value in values), arg_locs=[function.location] * len(values)
        )
        for value, argument in zip(values, block.arguments, strict=True):
            value.replace_all_uses_with(argument)
        for op in ops:
            if op not in staying:
                block.append(op)
        with function.location, ir.InsertionPoint(end):
            number = ir.IntegerAttr.get(ir.IndexType.get(), len(bodies))
            values.append(ir.Operation.create("arith.constant", [number.type], attributes={"value": number}).result)
            ir.Operation.create(_STAND_IN, [value.type for value in values], values)
        bodies.append(holder)
    return bodies


def lower_to_llvm(invocation: Any, module: Any, bodies: list[Any]) -> bool:
    """Takes the module from IREE's phase "executable-sources" to "executable-targets"."""
    for function in children(module, "hal.executable", "hal.executable.variant", "builtin.module", "func.func"):
        for stand_in in list(children(function, _STAND_IN)):
            *values, number = stand_in.operands
            block = bodies[number.owner.attributes["value"].value].clone(ip=False).regions[0].blocks[0]
            for argument, value in zip(block.arguments, values, strict=True):
                argument.replace_all_uses_with(value)
            for op in list(block.operations):
                op.move_before(stand_in)
            stand_in.erase()
    return bool(invocation.execute_text_pass_pipeline(" ".join(_TO_LLVM.split())))
