"""`aot.export_generator`."""

from __future__ import annotations

import copy
import dataclasses
import functools
import numbers
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from iree.compiler import ir

from torchkiln import lowering
from torchkiln.api.exported import ExportOutput
from torchkiln.errors import ArgumentError, ExportError
from torchkiln.frontend.isolation import isolated
from torchkiln.runtime_bridge.artifact import Artifact
from torchkiln.runtime_bridge.generation.description import KEY, Description
from torchkiln.runtime_bridge.generation.rows import Rows
from torchkiln.runtime_bridge.generation.settings import Settings
from torchkiln.runtime_bridge.module import load
from torchkiln.runtime_bridge.text import tokenizer as stored_tokenizer

if TYPE_CHECKING:
    from torchkiln.frontend.generation.reference import Reference


def export_generator(
    model: Any,
    *,
    max_length: int | None = None,
    max_batch: int | None = None,
    tokenizer: Any = None,
    cache_dtype: str | torch.dtype | None = None,
    verify: bool = True,
) -> ExportOutput:
    """Captures a transformers decoder or encoder-decoder with its cache, for `torchkiln.load_generator`.

    `max_length` bounds a prompt and its new tokens together; it defaults to the model's positions, up to 2,048.
    `max_batch` prompts or beams run side by side; by default, as many as the model's config has beams.
    A `tokenizer` goes into the artifact, for `chat` and `complete`.
    `cache_dtype="float32"` keeps a quantized model's keys and values out of f16.
    With `verify`, `compile` refuses a generator whose logits are not the model's.
    """
    if tokenizer is not None and not hasattr(tokenizer, "backend_tokenizer"):
        raise ArgumentError(f"tokenizer must be a fast tokenizer from transformers, not a {type(tokenizer).__name__}")
    if cache_dtype not in (None, "float32", torch.float32):
        raise ArgumentError(f'cache_dtype must be "float32" or None, not {cache_dtype!r}')
    beams = getattr(getattr(model, "generation_config", None), "num_beams", None)
    rows = _count("max_batch", (beams or 1) if max_batch is None else max_batch, 1)
    exported = export_steps(model, max_length, rows, rows > 1, verify=verify, may_narrow=cache_dtype is None)
    if tokenizer is not None:
        exported.extras[stored_tokenizer.KEY] = stored_tokenizer.describe_tokenizer(tokenizer)
    return exported


@isolated()
def export_steps(
    model: Any,
    max_length: int | None,
    max_batch: int,
    reorders: bool = False,
    verify: bool = True,
    *,
    rings: bool = True,
    transfers: bool = False,
    may_narrow: bool = True,
) -> ExportOutput:
    """`reorders` adds the method that beam search needs, and `transfers` those that move a cache's contents.

    Without `rings`, sliding layers keep every column, so that the cache can go back any number of tokens.
    """
    if not (isinstance(model, torch.nn.Module) and hasattr(model, "can_generate") and model.can_generate()):
        raise ExportError(
            f"export_generator needs a transformers model that has `generate`, such as one from AutoModelForCausalLM, "
            f"not a {type(model).__name__}"
        )
    # These import transformers.
    from torchkiln.frontend.generation import defaults, importing, reference, rehearsal, steps, survey

    length = survey.checked_length(model, None if max_length is None else _count("max_length", max_length, 2))
    is_quantized = _is_quantized(model)
    if is_quantized and model.dtype != torch.float32:  # Rounding each activation to 16 bits as well would only cost.
        model = copy.deepcopy(model).float()
    with importing.in_eval_mode(model):
        found = survey.survey(model, length)
        expected = reference.Reference(model, found, length)
        arrangement = rehearsal.arrangement_for(model, found, expected, length, rings, verify)
        root = steps.Steps(model, found, steps.CacheShape(length, max_batch, is_quantized and may_narrow, arrangement))
        imported, programs = importing.import_steps(
            root, lowering.supported_ops(), reorders=reorders, transfers=transfers
        )
    for name in ("torchkiln.round_activations", "torchkiln.state_is_a_cache"):
        imported.module.operation.attributes[name] = ir.UnitAttr.get(imported.module.context)
    exported = ExportOutput(imported, {}, programs)
    description = Description(
        max_length=length,
        max_batch=max_batch,
        vocabulary=found.vocabulary,
        source_vocabulary=found.source_vocabulary,
        takes_positions=found.can_shift,
        defaults=defaults.generation_defaults(model),
        speech=defaults.speech_tokens(model),
        longest_step=root.ring_slots and root.longest_step,
        ring_slots=root.ring_slots,
        is_recurrent=bool(found.states),
        has_f16_cache=root.has_narrow_keys,
        reorders=reorders,
        contents=root.places if transfers else (),
        cross_layers=list(found.cross) if transfers else (),
    )
    exported.extras[KEY] = dataclasses.asdict(description)
    exported.check = functools.partial(_check, type(model).__name__, expected, is_quantized) if verify else None
    return exported


def _check(name: str, expected: Reference, is_quantized: bool, artifact: Artifact) -> None:
    """Runs the reference's prompt and single tokens from the cache's first column, and again up to its last."""
    description = Description.of(artifact)
    rows = Rows(load(artifact, verify=False), description)
    tokens, length = expected.tokens[0].tolist(), expected.prompt_length
    source = None if expected.source is None else expected.source[0]
    source = None if source is None else (source.float() if source.is_floating_point() else source).numpy()
    narrowest = torch.float16 if description.has_f16_cache else torch.float32
    epsilon = torch.finfo(torch.bfloat16 if artifact.metadata.precision == "bf16" else narrowest).eps
    for offset in (0, description.max_length - len(tokens))[: 1 + description.takes_positions]:
        row = rows.all[-1]
        parts = [rows.fill(row, tokens[:length], source, offset, Settings.prefill_chunk_size, wanted=length)]
        parts += [rows.append([row], [[token]])[0] for token in tokens[length:]]
        logits = dict(enumerate(np.concatenate(parts)))
        if disagreement := expected.disagreement(logits, epsilon, to_bytes=is_quantized):
            raise ExportError(
                f"the compiled generator gives other logits than {name} does: {disagreement}. "
                "Export with verify=False to take it all the same"
            )


def _count(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ArgumentError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return int(value)


def _is_quantized(model: torch.nn.Module) -> bool:
    """Whether some weights are bytes, in buffers as ours are, or in a tensor subclass as torchao's are."""
    has_codes = any(each.dtype in (torch.int8, torch.uint8) and each.dim() > 1 for each in model.buffers())
    return has_codes or any(type(each).__module__.startswith("torchao.") for each in model.parameters())
