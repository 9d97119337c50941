"""The modes that need no calibration: torchao replaces each linear layer's weight, and the model keeps its class."""

from __future__ import annotations

import math

import torch
from torchao import quantization as ao

from torchkiln.errors import ArgumentError


def _is_transposed_linear(module: torch.nn.Module) -> bool:
    """Such as GPT-2's, from transformers."""
    return type(module).__name__ == "Conv1D" and hasattr(module, "nf")


def _as_linear(module: torch.nn.Module) -> torch.nn.Linear:
    linear = torch.nn.Linear(*module.weight.shape, device="meta")
    linear.weight, linear.bias = torch.nn.Parameter(module.weight.t().contiguous()), module.bias
    return linear.eval()


def _config(mode: str, inputs: int, group_size: int) -> object:
    if mode == "dynamic":
        return ao.Int8DynamicActivationInt8WeightConfig(set_inductor_config=False)
    if mode == "weight_int8":
        return ao.IntxWeightOnlyConfig(torch.int8, ao.PerAxis(0))
    size = math.gcd(inputs, group_size)
    granularity = ao.PerGroup(size) if size >= min(group_size, 8) else ao.PerAxis(0)
    return ao.IntxWeightOnlyConfig(torch.int4, granularity, ao.MappingType.SYMMETRIC_NO_CLIPPING_ERR)


def quantize_layers(model: torch.nn.Module, mode: str, kept: frozenset[str], group_size: int) -> torch.nn.Module:
    for path, module in list(model.named_modules()):
        if path and path not in kept and _is_transposed_linear(module):
            model.set_submodule(path, _as_linear(module))
    # It reads its output layer's weight directly, which a quantized weight does not allow.
    hidden = {module.out_proj for module in model.modules() if isinstance(module, torch.nn.MultiheadAttention)}
    modules = {path: module for path, module in model.named_modules() if path not in kept and module not in hidden}
    weights = {module.weight for module in modules.values() if isinstance(module, torch.nn.Linear)}
    for path, module in modules.items():
        if isinstance(module, torch.nn.Linear):
            if not module.weight.isfinite().all():
                raise ArgumentError(f"the weight of {path or 'the model'} is not finite, so it cannot be quantized")
            ao.quantize_(module, _config(mode, module.in_features, group_size))
        elif type(module) is torch.nn.Embedding and module.weight in weights and module.max_norm is None:
            # A float table would be stored beside the layer that it was tied to.
            ao.quantize_(module, _config("weight_int8", module.embedding_dim, group_size), lambda *_: True)
    return model
