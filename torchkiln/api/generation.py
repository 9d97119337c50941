"""`aot.export_generator`."""

from __future__ import annotations

import copy
import dataclasses
import numbers
from typing import Any

import torch
from iree.compiler import ir

from torchkiln import lowering
from torchkiln.api.exported import ExportOutput
from torchkiln.errors import ArgumentError, ExportError
from torchkiln.runtime_bridge.generation.description import KEY, Description


def export_generator(
    model: Any, *, max_length: int | None = None, max_batch: int = 1, verify: bool = True
) -> ExportOutput:
    """Captures a transformers decoder or encoder-decoder with its cache, for `torchkiln.load_generator`.

    `max_length` bounds a prompt and its new tokens together; it defaults to the model's positions, up to 2,048.
    `max_batch` prompts run side by side. `verify` checks in eager that the model gives its own logits over our cache.
    """
    return export_steps(model, max_length, max_batch, verify=verify)


def export_steps(
    model: Any, max_length: int | None, max_batch: int, reorders: bool = False, verify: bool = True
) -> ExportOutput:
    """With `reorders`, there is also the method that beam search needs."""
    if not (isinstance(model, torch.nn.Module) and hasattr(model, "can_generate") and model.can_generate()):
        raise ExportError(
            f"export_generator needs a transformers model that has `generate`, such as one from AutoModelForCausalLM, "
            f"not a {type(model).__name__}"
        )
    from torchkiln.frontend.generation import defaults, importing, rehearsal, steps, survey  # They import transformers.

    length = survey.checked_length(model, None if max_length is None else _count("max_length", max_length, 2))
    batch = _count("max_batch", max_batch, 1)
    is_quantized = _is_quantized(model)
    if is_quantized and model.dtype != torch.float32:  # Rounding each activation to 16 bits as well would only cost.
        model = copy.deepcopy(model).float()
    with importing.in_eval_mode(model):
        found = survey.survey(model)
        if verify:
            rehearsal.rehearse(model, found, length, is_quantized)
        root = steps.Steps(model, found, length, batch, is_quantized)
        imported, programs = importing.import_steps(root, reorders, lowering.supported_ops())
    imported.module.operation.attributes["torchkiln.round_activations"] = ir.UnitAttr.get(imported.module.context)
    exported = ExportOutput(imported, {}, programs)
    description = Description(
        max_length=length,
        max_batch=batch,
        vocabulary=found.vocabulary,
        source_vocabulary=found.source_vocabulary,
        takes_positions=found.positions_keyword is not None,
        defaults=defaults.generation_defaults(model),
        speech=defaults.speech_tokens(model),
    )
    exported.extras[KEY] = dataclasses.asdict(description)
    return exported


def _count(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ArgumentError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return int(value)


def _is_quantized(model: torch.nn.Module) -> bool:
    """Whether some weights are bytes, in buffers as ours are, or in a tensor subclass as torchao's are."""
    has_codes = any(each.dtype in (torch.int8, torch.uint8) and each.dim() > 1 for each in model.buffers())
    return has_codes or any(type(each).__module__.startswith("torchao.") for each in model.parameters())
