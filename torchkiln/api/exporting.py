"""`aot.export`."""

from __future__ import annotations

import contextlib
from typing import Any

from torchkiln import frontend, lowering
from torchkiln.api import parameters
from torchkiln.api.exported import ExportOutput
from torchkiln.common.timing import timed
from torchkiln.errors import ExportError
from torchkiln.frontend.capture import meta_models
from torchkiln.frontend.isolation import isolated


def example_arguments(positional: tuple[Any, ...], args: Any) -> Any:
    if positional and args is not None:
        raise ExportError("give the example arguments either by position or as args=, not both")
    return positional if args is None else args


@timed("export")
def export(
    model: Any,
    /,
    *example_args: Any,
    args: tuple[Any, ...] | None = None,
    kwargs: dict[str, Any] | None = None,
    dynamic_shapes: Any = None,
    external_weights: bool = False,
    module_name: str | None = None,
    function_name: str | None = None,
    strict_export: bool = False,
    verify: bool = True,
    fix_values: bool = False,
    import_symbolic_shape_expressions: bool = False,
    arg_device: Any = None,
) -> ExportOutput:
    """Captures an nn.Module with example arguments, an ExportedProgram, or the methods of an FxProgramsBuilder.

    `external_weights` leaves all weights out of the artifact. With `fix_values`, a tensor's value that Python code
    needs is fixed to the example's, and checked on each call. The last two keywords are iree-turbine's: size
    expressions are always imported, and every argument is on the CPU.
    """
    if arg_device:
        raise ExportError("arg_device is not supported: every argument is on the CPU")
    marks = parameters.external_marks(model, external_weights)
    args = example_arguments(example_args, args)
    if is_meta := meta_models.is_meta(model):
        args, kwargs = meta_models.with_memory((args, kwargs))
    with isolated(), meta_models.materialized(model, marks) if is_meta else contextlib.nullcontext():
        imported = frontend.import_model(
            model,
            args,
            kwargs,
            dynamic_shapes,
            supported=lowering.supported_ops(),
            function_name=function_name or "main",
            module_name=module_name or "module",
            strict=strict_export,
            verify=verify,
            fix_values=fix_values,
            external=marks.keys(),
        )
    return ExportOutput(imported, marks, model, has_weights=not is_meta)
