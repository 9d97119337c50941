"""PyTorch to the torch dialect: capture a model, trace it, decompose and simplify the graph, and import it."""

from __future__ import annotations

from typing import Any

from torchkiln.errors import ExportError
from torchkiln.frontend.assemble import Imported, assemble
from torchkiln.frontend.capture import capture
from torchkiln.frontend.decompositions import decomposition as register_decomposition
from torchkiln.frontend.methods import Holdings, trace_method
from torchkiln.frontend.programs import FxProgramsBuilder

__all__ = ["FxProgramsBuilder", "Imported", "import_model", "register_decomposition"]


def import_model(
    model: Any,
    args: Any = None,
    kwargs: Any = None,
    dynamic_shapes: Any = None,
    *,
    supported: frozenset[str],
    function_name: str = "main",
    module_name: str = "module",
    strict: bool = False,
) -> Imported:
    """Imports an nn.Module, a function, an ExportedProgram or an FxProgramsBuilder. Ops in `supported` stay whole."""
    if isinstance(model, FxProgramsBuilder):
        if args or kwargs or dynamic_shapes:
            raise ExportError("the methods of an FxProgramsBuilder already have their arguments; give none with it")
        if not model.programs:
            raise ExportError("the FxProgramsBuilder has no method; add one with its export_program decorator")
        programs = model.programs
    else:
        programs = {function_name: capture(model, args, kwargs, dynamic_shapes, strict)}
    holdings = Holdings()
    methods = [trace_method(name, program, holdings, supported) for name, program in programs.items()]
    return assemble(methods, holdings, module_name)
