"""`aot.export_training`."""

from __future__ import annotations

from typing import Any

from torchkiln import lowering
from torchkiln.api import parameters
from torchkiln.api.exported import ExportOutput
from torchkiln.api.exporting import example_arguments
from torchkiln.frontend.training.step import import_training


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
    imported = import_training(
        model,
        example_arguments(example_args, args),
        kwargs,
        dynamic_shapes,
        supported=lowering.supported_ops(),
        optimizer=optimizer,
        max_grad_norm=max_grad_norm,
        max_grad_value=max_grad_value,
        module_name=module_name or "module",
    )
    return ExportOutput(imported, parameters.external_marks(model, everything=False), model)
