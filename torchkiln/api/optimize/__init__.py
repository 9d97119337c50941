"""`torchkiln.optimize`: a stand-in for a model, which compiles itself as it is called."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import Any

import torch

from torchkiln.api.exported import ExportOutput
from torchkiln.api.optimize.methods import CompiledMethod
from torchkiln.api.optimize.source import Source, plain_copy
from torchkiln.common.options import PRECISIONS
from torchkiln.errors import ArgumentError
from torchkiln.runtime_bridge.module import check_threads

__all__ = ["optimize"]

_QUANTIZE_MODES = ("dynamic", "weight_int8", "weight_int4")

# What timm, transformers and OpenCLIP offer in place of `forward`. Other methods call compiled layers one by one.
_WHOLE_METHODS = (
    "forward",
    "forward_features",
    "forward_head",
    "forward_intermediates",
    "get_audio_features",
    "get_image_features",
    "get_text_features",
    "encode_image",
    "encode_text",
)


def optimize(model: Any, *, quantize: str | None = None, threads: int | None = None, **options: Any) -> Any:
    """A copy of `model`, of the same class, whose layers run compiled. It compiles at first use, for any sizes.

    `quantize` is a mode of `torchkiln.quantize` that needs no calibration. `options` are keywords of `compile`.
    """
    _check_model(model)
    _check_options(quantize, threads, options)
    stand_in = plain_copy(model)
    for network in _networks(stand_in):
        source = Source(network, quantize, threads, options)
        for path, module in network.named_modules():
            has_weights = next(module.parameters(), None) is not None
            # A parametrization is called whenever its weight is read.
            if module is network or (has_weights and "parametrizations" not in path.split(".")):
                _compile_methods(source, module)
    return stand_in


def _compile_methods(source: Source, module: torch.nn.Module) -> None:
    for name in _WHOLE_METHODS:
        if name == "forward" and any(base.__name__ == "GenerationMixin" for base in type(module).__mro__):
            from torchkiln.api.optimize import generating  # It imports transformers.

            generating.install(source, module)
        elif name in vars(module) or inspect.isfunction(getattr(type(module), name, None)):
            CompiledMethod(source, module, name)


def _networks(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """sentence-transformers' own modules tokenize, route and pool around the networks that they hold."""
    if any(base.__module__.startswith("sentence_transformers.") for base in type(module).__mro__):
        pending = list(module.children())
        while pending:
            child = pending.pop()
            if type(child) in (torch.nn.Sequential, torch.nn.ModuleList, torch.nn.ModuleDict):
                pending += child.children()
            elif next(child.parameters(), None) is not None:
                yield from _networks(child)
    else:
        yield module


def _check_model(model: Any) -> None:
    if isinstance(model, torch.jit.ScriptModule):
        raise ArgumentError("a TorchScript module cannot be optimized; give the nn.Module that it was made from")
    if not isinstance(model, torch.nn.Module):
        parts = [name for name, part in getattr(model, "__dict__", {}).items() if isinstance(part, torch.nn.Module)]
        hint = f"; optimize what it holds, as in x.{parts[0]} = torchkiln.optimize(x.{parts[0]})" if parts else ""
        raise ArgumentError(f"optimize takes an nn.Module, not a {type(model).__name__}{hint}")
    if (backend := vars(model).get("backend")) in ("onnx", "openvino"):
        raise ArgumentError(f"the model was loaded with backend={backend!r}; load it with backend='torch'")
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if tensor.device.type != "cpu":
            raise ArgumentError(f"optimize needs the model on the CPU, but {name} is on {tensor.device}")


def _check_options(quantize: Any, threads: Any, options: dict[str, Any]) -> None:
    if quantize == "static":
        raise ArgumentError("quantize='static' needs data: write optimize(torchkiln.quantize(model, calibration))")
    if quantize is not None and quantize not in _QUANTIZE_MODES:
        raise ArgumentError(
            f"quantize must be None or one of {', '.join(map(repr, _QUANTIZE_MODES))}, not {quantize!r}"
        )
    check_threads(threads)
    known = [name for name in inspect.signature(ExportOutput.compile).parameters if name not in ("self", "save_to")]
    if unknown := sorted(options.keys() - set(known)):
        raise ArgumentError(f"optimize has no keyword {unknown[0]!r}; it takes quantize, threads, {', '.join(known)}")
    if (precision := options.get("precision", "f32")) not in PRECISIONS:
        raise ArgumentError(f"precision must be one of {', '.join(map(repr, PRECISIONS))}, not {precision!r}")
