"""Quantizing a model, in the forms that our kernels run fastest."""

from __future__ import annotations

import copy
import importlib.util
from collections.abc import Iterable
from typing import Any

import torch

from torchkiln.common.options import QUANTIZE_MODES
from torchkiln.errors import ArgumentError, TorchkilnError

__all__ = ["quantize"]


class _MissingExtra(TorchkilnError, ImportError):
    pass


def quantize(
    model: torch.nn.Module,
    calibration: Iterable[Any] | None = None,
    *,
    mode: str = "static",
    keep_float: Iterable[str | torch.nn.Module] = (),
    group_size: int = 32,
) -> torch.nn.Module:
    """A quantized copy of `model`, in eval mode, that runs in PyTorch and is ready for `aot.export`.

    `mode` is "static" (int8, with ranges from `calibration`, an iterable of argument tuples), "dynamic" (int8 linear
    layers, with ranges found on each call), "weight_int8", or "weight_int4" (a scale and an offset for each
    `group_size` weights, fitted to `calibration` if there is any). Each makes a vocabulary's table int8.
    "weight_16bit" rounds nothing: the model computes in f32, and weights that fit bf16 or f16 are held so.
    Modules in `keep_float`, given by name or themselves, stay as they are with all that they contain.
    """
    if importlib.util.find_spec("torchao") is None:
        raise _MissingExtra(
            "torchkiln.quantize needs torchao: install torchkiln's `quantize` extra, or `pip install torchao`"
        )
    if not isinstance(model, torch.nn.Module):
        raise ArgumentError(f"quantize needs an nn.Module, got {type(model).__name__}")
    if mode not in QUANTIZE_MODES:
        raise ArgumentError(f"mode must be one of {', '.join(map(repr, QUANTIZE_MODES))}, not {mode!r}")
    if type(group_size) is not int or group_size < 2 or group_size % 2:
        raise ArgumentError(f"group_size must be a positive even number, not {group_size!r}")
    from torchkiln.quantization import layers, static

    kept = _paths_within(model, keep_float)
    with torch.inference_mode(False), torch.no_grad():
        twin = _in_eval_mode(copy.deepcopy(model))
        if mode == "static":
            layers.narrow_tables(twin, kept)
            return static.quantize_graph(twin, calibration, kept)
        if mode == "weight_16bit":
            return layers.keep_16_bits(twin, kept)
        return layers.quantize_layers(twin, mode, calibration, kept, group_size)


def _in_eval_mode(model: torch.nn.Module) -> torch.nn.Module:
    """An exported module refuses `eval()`; its mode was fixed when it was exported."""
    return model if isinstance(model, torch.fx.GraphModule) else model.eval()


def _paths_within(model: torch.nn.Module, chosen: Iterable[str | torch.nn.Module]) -> frozenset[str]:
    """Every path of the chosen modules and of those inside them."""
    modules = dict(model.named_modules(remove_duplicate=False))
    inside: set[torch.nn.Module] = set()
    for entry in [chosen] if isinstance(chosen, str | torch.nn.Module) else chosen:
        module = modules.get(entry) if isinstance(entry, str) else entry
        if module is None or not any(module is candidate for candidate in modules.values()):
            shown = repr(entry) if isinstance(entry, str) else f"a {type(entry).__name__}"
            raise ArgumentError(f"keep_float has {shown}, which is not among the model's named_modules()")
        inside.update(module.modules())
    return frozenset(path for path, module in modules.items() if module in inside)
