"""Gives a saved ExportedProgram back what it knew about its sizes."""

from __future__ import annotations

import math

import torch
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

from torchkiln.errors import ExportError
from torchkiln.frontend import torch_internals
from torchkiln.frontend.torch_internals import pytree
from torchkiln.frontend.tracing.methods import traced_inputs
from torchkiln.frontend.tracing.symbols import assume


def restore_guards(program: ExportedProgram) -> None:
    """A program that was loaded from a file has its guards only as Python code."""
    examples = traced_inputs(program)
    fake_mode = torch_internals.detect_fake_mode(examples)
    if not torch_internals.saved_guards(program) or (fake_mode and fake_mode.shape_env and fake_mode.shape_env.guards):
        return
    args, kwargs = pytree.tree_unflatten(examples, program.call_spec.in_spec)
    names = program.module_call_graph[0].signature.forward_arg_names or []
    scope = {"flat_args": examples, "args": args, "kwargs": kwargs, **dict(zip(names, args, strict=False)), **kwargs}
    functions = {**SYMPY_INTERP, "math": math, "inf": math.inf, "min": torch.sym_min, "max": torch.sym_max}
    for code in torch_internals.saved_guards(program):
        try:
            condition = eval(code, {**functions, "L": scope})
        except (LookupError, NameError, AttributeError, TypeError):
            condition = False
        if condition is False:
            raise ExportError(f"the saved program's guard {code} cannot be restored; export the nn.Module instead")
        assume(condition)


def restore_least_sizes(program: ExportedProgram) -> None:
    """Loading forgets that sizes were traced as at least 2. Each test of a stride would then rule out a size of 1."""
    for example in traced_inputs(program):
        for size in example.shape if isinstance(example, torch.Tensor) else ():
            if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol and (size.node.hint or 0) >= 2:
                torch_internals.assume_at_least(size, 2)
