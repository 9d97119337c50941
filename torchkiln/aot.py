"""Export a PyTorch model and compile it ahead of time."""

from __future__ import annotations

from typing import Any

from torchkiln import frontend, lowering
from torchkiln.errors import ExportError
from torchkiln.exported import ExportOutput

__all__ = ["ExportOutput", "export", "export_training"]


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
    module_name: str | None = None,
    function_name: str | None = None,
    strict_export: bool = False,
) -> ExportOutput:
    """Captures an nn.Module with example arguments, an ExportedProgram, or the methods of an FxProgramsBuilder."""
    imported = frontend.import_model(
        model,
        _example_arguments(example_args, args),
        kwargs or {},
        dynamic_shapes,
        supported=lowering.supported_ops(),
        function_name=function_name or "main",
        module_name=module_name or "module",
        strict=strict_export,
    )
    return ExportOutput(imported)


def export_training(
    model: Any,
    /,
    *example_args: Any,
    optimizer: Any,
    args: tuple[Any, ...] | None = None,
    kwargs: dict[str, Any] | None = None,
    dynamic_shapes: Any = None,
    **options: Any,
) -> ExportOutput:
    """Captures forward, backward and update of a model whose first result is its loss, as `step` and `gradients`."""
    imported = frontend.import_training(
        model,
        _example_arguments(example_args, args),
        kwargs or {},
        dynamic_shapes,
        supported=lowering.supported_ops(),
        optimizer=optimizer,
        **options,
    )
    return ExportOutput(imported)


def __getattr__(name: str) -> Any:
    if name in ("FxProgramsBuilder", "FxPrograms", "register_decomposition"):
        return getattr(frontend, name)
    raise AttributeError(name)
