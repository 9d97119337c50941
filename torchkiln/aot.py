"""Export a PyTorch model, to compile it ahead of time."""

from __future__ import annotations

from typing import Any

from torchkiln import frontend, lowering, parameters
from torchkiln.elements import register_pattern
from torchkiln.errors import ExportError
from torchkiln.exported import ExportOutput
from torchkiln.frontend import FxPrograms, FxProgramsBuilder, register_decomposition
from torchkiln.parameters import externalize_module_parameters, save_module_parameters

__all__ = [
    "ExportOutput",
    "FxPrograms",
    "FxProgramsBuilder",
    "export",
    "export_training",
    "externalize_module_parameters",
    "register_decomposition",
    "register_pattern",
    "save_module_parameters",
]


def _example_arguments(positional: tuple[Any, ...], args: Any) -> Any:
    if positional and args is not None:
        raise ExportError("give the example arguments either by position or as args=, not both")
    return positional if args is None else args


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
    import_symbolic_shape_expressions: bool = False,
    arg_device: Any = None,
) -> ExportOutput:
    """Captures an nn.Module with example arguments, an ExportedProgram, or the methods of an FxProgramsBuilder.

    `external_weights` leaves all weights out of the artifact. The last two keywords are iree-turbine's: size
    expressions are always imported, and every argument is on the CPU.
    """
    if arg_device:
        raise ExportError("arg_device is not supported: every argument is on the CPU")
    marks = parameters.external_marks(model, external_weights)
    imported = frontend.import_model(
        model,
        _example_arguments(example_args, args),
        kwargs,
        dynamic_shapes,
        supported=lowering.supported_ops(),
        function_name=function_name or "main",
        module_name=module_name or "module",
        strict=strict_export,
        external=marks.keys(),
    )
    return ExportOutput(imported, marks, model)


def export_training(
    model: Any,
    /,
    *example_args: Any,
    optimizer: Any,
    args: tuple[Any, ...] | None = None,
    kwargs: dict[str, Any] | None = None,
    dynamic_shapes: Any = None,
    max_grad_norm: float | None = None,
    max_grad_value: float | None = None,
    module_name: str | None = None,
) -> ExportOutput:
    """Captures forward, backward and update of a model whose first result is its loss, as `step` and `gradients`."""
    imported = frontend.import_training(
        model,
        _example_arguments(example_args, args),
        kwargs,
        dynamic_shapes,
        supported=lowering.supported_ops(),
        optimizer=optimizer,
        max_grad_norm=max_grad_norm,
        max_grad_value=max_grad_value,
        module_name=module_name or "module",
    )
    return ExportOutput(imported, parameters.external_marks(model, everything=False), model)
