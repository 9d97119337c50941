"""Exports a published model for its own task, and measures the result against eager."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.export import Dim

from torchkiln import aot
from torchkiln.cli import data_files
from torchkiln.cli.hub import Inputs, Pretrained
from torchkiln.cli.tasks import text_extras
from torchkiln.common.progress import step
from torchkiln.errors import ArgumentError, ExportError, UnsupportedError
from torchkiln.frontend.proof.differences import difference
from torchkiln.quantization import quantize as quantized
from torchkiln.runtime_bridge.generation import Generator
from torchkiln.runtime_bridge.module import LoadedModule

Differences = dict[str, dict[str, float]]

# Kernels are tuned for the example. Texts come in batches; pictures and sounds are large, and often come alone.
_TEXT_BATCH, _OTHER_BATCH = 8, 2
_TEXT_INPUTS = ("input_ids", "attention_mask", "token_type_ids")


def export_pretrained(
    name: str,
    *,
    quantize: str | None,
    calibration: tuple[Path, ...],
    max_length: int | None,
    max_batch: int | None,
    cache_dtype: str | None,
    prompt: str | None,
    trust_remote_code: bool | None,
    external_weights: bool,
) -> tuple[aot.ExportOutput, Callable[[LoadedModule], Differences]]:
    with step(f"Loading {name!r}"):
        source = Pretrained(name, trust_remote_code, prompt, borrows=(quantize or "").startswith("weight_"))
    model = source.model
    generates = hasattr(model, "can_generate") and model.can_generate()
    if generates and (external_weights or calibration):
        raise ArgumentError(f"{name!r} becomes a generator, which takes no --external-weights or --quantize static")
    if not generates and (max_length or max_batch or cache_dtype):
        raise ArgumentError(f"--max-length, --max-batch and --cache-dtype are for generators, and {name!r} is none")
    example = {} if generates else source.example(_OTHER_BATCH, 0)
    if example and not any(tensor.is_floating_point() for tensor in example.values()):
        example = source.example(_TEXT_BATCH, 0)
    if quantize:
        batches = [data_files.read_batch(list(example), path, source.unused_inputs) for path in calibration]
        with step("Quantizing"):
            tensors = [{key: torch.tensor(array) for key, array in batch.items()} for batch in batches]
            model = quantized(model, tensors or None, mode=quantize)
    with step("Exporting"):
        if generates:
            tokenizer = source.tokenizer if hasattr(source.tokenizer, "backend_tokenizer") else None
            options: dict[str, Any] = {"max_batch": max_batch, "tokenizer": tokenizer, "cache_dtype": cache_dtype}
            exported = aot.export_generator(model, max_length=max_length, **options)
            return exported, functools.partial(_compare_logits, source)
        exported = _export_dynamic(model, example, source.positions, external_weights)
    exported.ignore_arguments(*source.unused_inputs)
    exported.extras |= text_extras(source, exported.signature.methods[0])
    return exported, functools.partial(_compare_results, source)


def _export_dynamic(
    model: torch.nn.Module, example: Inputs, positions: int | None, external_weights: bool
) -> aot.ExportOutput:
    """Every axis that the model does not fix is dynamic; or else, if that cannot be compiled, only the batch.

    Inputs share the named sizes `batch` and `length`, unless the model has conditions that a name cannot state.
    """
    batch, length = Dim("batch"), Dim("length", max=positions)
    texts = _TEXT_INPUTS if "input_ids" in example else ()  # A model of texts and pictures may take any number of each.

    def shapes(named: list[Any], count: int | None) -> dict[str, dict[int, Any]]:
        found = {name: dict.fromkeys(range(tensor.dim())[:count], Dim.AUTO) for name, tensor in example.items()}
        for name in found.keys() & (texts or found):
            found[name] |= dict(enumerate(named))
        return found

    def export(dynamic_shapes: Any) -> aot.ExportOutput:
        return aot.export(model, kwargs=example, dynamic_shapes=dynamic_shapes, external_weights=external_weights)

    attempts = [shapes([batch, length], None)] if texts else []
    for attempt in (*attempts, shapes([batch], None), shapes([], None), shapes([batch], 1)):
        with contextlib.suppress(ExportError, UnsupportedError):
            return export(attempt)
    return export(shapes([], 1))


def _difference(ours: Any, eager: torch.Tensor) -> dict[str, float]:
    found = difference("", torch.as_tensor(ours).double(), eager.double())
    return {"largest": found.max_error, "share": found.relative_error}


@torch.no_grad()
def _compare_results(source: Pretrained, loaded: LoadedModule) -> Differences:
    """On other inputs than were traced, and against the model before it was quantized."""
    inputs = source.example(3, 1)
    try:
        ours = loaded(**inputs)
    except ArgumentError:  # The model has fixed a size.
        inputs = source.example(int(_traced_batch(loaded)), 0)
        ours = loaded(**inputs)
    eager = source.model(**inputs)
    if not isinstance(eager, Mapping):
        ours, eager = {"the result": ours}, {"the result": eager}
    return {name: _difference(ours[name], x) for name, x in eager.items() if isinstance(x, torch.Tensor) and x.numel()}


def _traced_batch(loaded: LoadedModule) -> int:
    size = loaded["main"].signature.inputs[0].shape[0]
    return size if isinstance(size, int) else _OTHER_BATCH


@torch.no_grad()
def _compare_logits(source: Pretrained, loaded: LoadedModule) -> Differences:
    model, generator = source.model, Generator(loaded)
    tokens = source.prose()[: generator.max_length]
    ids = torch.tensor([tokens])
    if not model.config.is_encoder_decoder:
        return {"logits": _difference(generator.logits(tokens), model(ids).logits[0])}
    spec = loaded["encode"].signature.inputs[0]
    given = ids if spec.dtype == "int64" else torch.randn(spec.shape, generator=torch.Generator().manual_seed(0))
    eager = model(**{model.main_input_name: given}, decoder_input_ids=ids).logits[0]
    return {"logits": _difference(generator.logits(given[0], decoder_input_ids=tokens), eager)}
