"""PyTorch to the torch dialect: capture a model, trace it, decompose and simplify the graph, and import it."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from torchkiln.errors import ExportError
from torchkiln.frontend.assemble import Imported, assemble
from torchkiln.frontend.capture.exporting import capture_program
from torchkiln.frontend.capture.programs import FxPrograms, FxProgramsBuilder
from torchkiln.frontend.capture.training_mode import warn_if_training
from torchkiln.frontend.decompositions import decomposition as register_decomposition
from torchkiln.frontend.isolation import isolated
from torchkiln.frontend.passes.held import drop_unread_attributes
from torchkiln.frontend.tracing.methods import HeldTensors, trace_method

__all__ = ["FxPrograms", "FxProgramsBuilder", "Imported", "import_model", "register_decomposition"]


@isolated()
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
    verify: bool = True,
    fix_values: bool = False,
    external: Collection[str] = (),
    is_blank: bool = False,
) -> Imported:
    """Imports an nn.Module, a function, an ExportedProgram or an FxProgramsBuilder. Ops in `supported` stay whole.

    Parameters and buffers named in `external` become state, even if nothing changes them. If the model
    `is_blank`, their values mean nothing, and are neither copied nor watched.
    """
    if isinstance(model, FxPrograms):
        if args or kwargs or dynamic_shapes:
            raise ExportError("the methods of an FxProgramsBuilder already have their arguments; give none with it")
        if not model.programs:
            raise ExportError("the FxProgramsBuilder has no method; add one with its export_program decorator")
        programs = model.programs
    else:
        programs = {
            function_name: capture_program(
                model, args, kwargs, dynamic_shapes, strict, verify=verify, fix_values=fix_values
            )
        }
    held_tensors = HeldTensors()
    methods = [trace_method(name, program, held_tensors, supported) for name, program in programs.items()]
    drop_unread_attributes(methods)
    for held in held_tensors:
        if any(name in external for name in held.names):
            held.is_state, held.is_blank = True, is_blank
    warn_if_training(getattr(model, "root_module", model), programs.values())
    return assemble(methods, held_tensors, module_name, verify)
