"""`aot.export_training`."""

from __future__ import annotations

import dataclasses
from typing import Any

from torchkiln import lowering
from torchkiln.api import parameters
from torchkiln.api.exported import ExportOutput
from torchkiln.api.exporting import example_arguments
from torchkiln.common.timing import timed
from torchkiln.common.training import EXTRA
from torchkiln.errors import UnsupportedError
from torchkiln.frontend.isolation import isolated
from torchkiln.frontend.training.observers import observers_sized
from torchkiln.frontend.training.step import import_training


@timed("export_training")
@isolated()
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
    evaluate: bool = True,
    keep_results: bool = False,
    verify: bool = True,
    module_name: str | None = None,
) -> ExportOutput:
    """Captures forward, backward and update of a model whose first result is its loss.

    `evaluate=False` leaves out that method. With `keep_results`, a step keeps all of the model's results.
    """
    args = example_arguments(example_args, args)

    def build(evaluate: bool, why_not: str = "") -> ExportOutput:
        imported, plan = import_training(
            model,
            args,
            kwargs,
            dynamic_shapes,
            supported=lowering.supported_ops(),
            optimizer=optimizer,
            max_grad_norm=max_grad_norm,
            max_grad_value=max_grad_value,
            evaluate=evaluate,
            keep_results=keep_results,
            verify=verify,
            module_name=module_name or "module",
        )
        exported = ExportOutput(imported, parameters.external_marks(model, everything=False), model)
        plan.no_evaluation = why_not or plan.no_evaluation
        exported.extras[EXTRA] = dataclasses.asdict(plan)
        return exported

    with observers_sized(model, args, kwargs):
        try:
            return build(evaluate)
        except UnsupportedError as error:
            if not evaluate:
                raise
            refusal = str(error)
        return build(False, refusal)  # A model can be trained even if only its eval mode has ops that we lack.
