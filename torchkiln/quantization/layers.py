"""The modes that work layer by layer, and keep the model's class."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torchao import quantization as ao

from torchkiln.common import progress
from torchkiln.errors import ArgumentError
from torchkiln.quantization import calibration as measuring
from torchkiln.quantization import experts, rounding
from torchkiln.quantization.borrowed import Borrowed, as_stored, copy_borrowed, is_plain_weight, move_to_a_file
from torchkiln.quantization.narrow import Codes, make_narrow

_VOCABULARY_ROWS = 4096  # A smaller table, such as one of positions, saves little and is often sensitive.
_LEAST_WEIGHTS_IN_A_FILE = 1 << 22  # Each file stays open, and a process may have only so many.


def _is_transposed_linear(module: nn.Module) -> bool:
    """Such as GPT-2's, from transformers."""
    return type(module).__name__ == "Conv1D" and hasattr(module, "nf")


def _as_linear(module: nn.Module) -> nn.Linear:
    linear = nn.Linear(*module.weight.shape, device="meta")
    linear.weight, linear.bias = nn.Parameter(module.weight.t().contiguous()), module.bias
    return linear.eval()


def _require_finite(path: str, weight: torch.Tensor) -> None:
    if not torch.stack(as_stored(weight).aminmax()).isfinite().all():
        raise ArgumentError(f"the weight of {path or 'the model'} is not finite, so it cannot be quantized")


def _with_finite_scales(path: str, codes: Codes) -> Codes:
    if not all(table.isfinite().all() for table in codes[1:] if table is not None):
        raise ArgumentError(
            f"the weight of {path or 'the model'} is too large for float16 scales; put it in keep_float"
        )
    return codes


def _chosen(model: nn.Module, kind: type[nn.Module], kept: frozenset[str]) -> dict[str, nn.Module]:
    """The layers of this kind that hold a float weight."""
    # It reads its output layer's weight directly, which torchao's weights do not allow.
    hidden = {module.out_proj for module in model.modules() if isinstance(module, nn.MultiheadAttention)}
    found = {}
    for path, module in model.named_modules():
        if isinstance(module, kind) and path not in kept and module not in hidden:
            weight: Any = dict(module.named_parameters(recurse=False)).get("weight")
            if is_plain_weight(weight) and weight.numel():
                _require_finite(path, weight)
                found[path] = module
    return found


def _finish(module: nn.Module, weights: int, was_borrowed: bool) -> None:
    """Codes take a byte each, so those of a model that was never in memory stay out of it too."""
    if was_borrowed and weights >= _LEAST_WEIGHTS_IN_A_FILE:
        move_to_a_file(module)
    progress.advance(weights)


def _narrow_each(layers: dict[str, nn.Module], round_weight: Callable[[str, torch.Tensor], Codes]) -> None:
    """Layers that shared a weight share its codes."""
    users: dict[int, list[str]] = {}
    for path, layer in layers.items():
        users.setdefault(id(layer.weight), []).append(path)
    for paths in users.values():
        first = layers[paths[0]]
        is_borrowed = isinstance(first.weight, Borrowed)
        codes = _with_finite_scales(paths[0], round_weight(paths[0], as_stored(first.weight)))
        for path in paths:
            make_narrow(layers[path], codes)
        _finish(first, codes.codes.numel(), is_borrowed)


def narrow_tables(model: nn.Module, kept: frozenset[str], with_tied_layers: bool = False) -> None:
    """Makes vocabularies int8, and any table that would otherwise be stored beside the layer that it is tied to."""
    linears = _chosen(model, nn.Linear, kept)
    multiplied = {layer.weight for layer in linears.values()}
    chosen = {
        path: table
        for path, table in _chosen(model, nn.Embedding, kept).items()
        if table.max_norm is None and (table.num_embeddings >= _VOCABULARY_ROWS or table.weight in multiplied)
    }
    if with_tied_layers:
        tables = {table.weight for table in chosen.values()}
        chosen |= {path: layer for path, layer in linears.items() if layer.weight in tables}
    _narrow_each(chosen, lambda _, weight: rounding.to_int8(weight))


def _narrow_experts(path: str, module: nn.Module, group_size: int | None, squares: torch.Tensor | None) -> None:
    """To 4 bits, or without a `group_size` to 8. `squares` are those of the module's inputs."""

    def round_weight(weight: torch.Tensor, reads_the_input: bool) -> Codes:
        _require_finite(path, weight)
        if group_size is None:
            return rounding.to_int8(weight)
        return _with_finite_scales(path, rounding.to_int4(weight, group_size, squares if reads_the_input else None))

    count = sum(stack.numel() for stack in experts.stacks_of(module).values())
    is_borrowed = any(isinstance(weight, Borrowed) for weight in module.parameters())
    experts.make_narrow_experts(module, round_weight)
    _finish(module, count, is_borrowed)


def _untranspose_layers(model: nn.Module, kept: frozenset[str]) -> None:
    for path, module in list(model.named_modules()):
        if path and path not in kept and _is_transposed_linear(module):
            model.set_submodule(path, _as_linear(module))


def _exact_in_16_bits(weight: torch.Tensor) -> torch.Tensor | None:
    narrowed = (weight.to(dtype) for dtype in (torch.bfloat16, torch.float16))
    return weight if weight.itemsize == 2 else next((each for each in narrowed if (each == weight).all()), None)


def keep_16_bits(model: nn.Module, kept: frozenset[str]) -> nn.Module:
    """An f32 model whose layers hold in 16 bits each weight that loses nothing by it."""
    _untranspose_layers(model.float(), kept)
    tables = {path: table for path, table in _chosen(model, nn.Embedding, kept).items() if table.max_norm is None}
    layers = _chosen(model, nn.Linear, kept) | tables
    narrowed = {layer.weight: _exact_in_16_bits(as_stored(layer.weight)) for layer in layers.values()}
    if all(each is None for each in narrowed.values()):
        raise ArgumentError(
            "weight_16bit rounds nothing, and no layer of this model has weights that fit bf16 or f16. "
            "To round them, call model.bfloat16() first"
        )
    for layer in layers.values():
        if (narrow := narrowed[layer.weight]) is not None:
            make_narrow(layer, Codes(narrow))
    copy_borrowed(model)
    return model


def quantize_layers(model: nn.Module, mode: str, calibration: Any, kept: frozenset[str], group_size: int) -> nn.Module:
    _untranspose_layers(model, kept)
    narrow_tables(model, kept, with_tied_layers=mode != "dynamic")
    layers = _chosen(model, nn.Linear, kept)
    mixtures = {path: each for path, each in model.named_modules() if path not in kept and experts.stacks_of(each)}
    measured = {} if mode != "weight_int4" else mixtures | (layers if calibration is None else {})
    squares = measuring.squares_on_random_tokens(model, measured) if measured else {}
    weights = {weight for module in (*layers.values(), *mixtures.values()) for weight in module.parameters()}
    progress.expect(sum(weight.numel() for weight in weights))
    del weights  # so that each is freed when its codes are made

    def to_int4(chosen: dict[str, nn.Module], moments: dict[str, torch.Tensor]) -> None:
        _narrow_each(chosen, lambda path, weight: rounding.to_int4(weight, group_size, moments.pop(path, None)))

    if mode == "dynamic":
        for layer in layers.values():
            ao.quantize_(layer, ao.Int8DynamicActivationInt8WeightConfig(set_inductor_config=False))
    elif mode == "weight_int8":
        _narrow_each(layers, lambda _, weight: rounding.to_int8(weight))
    elif calibration is None:
        to_int4(layers, squares)
    else:
        batches = list(measuring.batches_of(calibration))
        for some in measuring.passes(layers):
            to_int4(some, measuring.input_moments(model, some, batches))
    for path, module in mixtures.items():
        _narrow_experts(path, module, group_size if mode == "weight_int4" else None, squares.get(path))
    copy_borrowed(model)
    return model
