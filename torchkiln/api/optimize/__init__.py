"""`torchkiln.optimize`: a stand-in for a model, which compiles itself as it is called."""

from __future__ import annotations

import functools
import inspect
import weakref
from typing import Any, TypeVar

import torch

from torchkiln.api.exported import ExportOutput
from torchkiln.api.jit.weights import move_out_of_files
from torchkiln.api.optimize.methods import CallWithHooks, LibraryMethod, PythonMethod, TracedMethod
from torchkiln.api.optimize.quantized import QuantizedTwin
from torchkiln.api.optimize.runner import Runner
from torchkiln.api.optimize.stand_ins import Family, Pair, pair_of
from torchkiln.common.options import PRECISIONS, QUANTIZE_WITHOUT_DATA
from torchkiln.errors import ArgumentError
from torchkiln.frontend.torch_internals import uncompiled
from torchkiln.runtime_bridge.module import check_threads

__all__ = ["optimize"]

Model = TypeVar("Model", bound=torch.nn.Module)

# `forward`, and what timm, transformers and OpenCLIP offer in its place.
_TRACED = (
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
_ENCODING = {"encode", "encode_query", "encode_document", "predict", "preprocess"}  # in sentence-transformers
_WITH_HOOKS = "_call_impl"  # nn.Module's method that runs the hooks around `forward`


def optimize(
    model: Model, *, quantize: str | None = None, threads: int | None = None, fullgraph: bool = False, **options: Any
) -> Model:
    """An object of `model`'s class that shares its weights and attributes, and whose layers run compiled.

    It compiles at first use, for any sizes. Python that cannot be traced runs between compiled graphs, or with
    `fullgraph` is refused. `quantize` is a mode of `torchkiln.quantize` that needs no calibration.
    `options` are keywords of `compile`.
    """
    _check_model(model)
    _check_options(quantize, threads, options)
    model = uncompiled(model)
    if (pair := pair_of(model)) is not None:
        pair.family.reconcile()
        if pair.family.twin is not None:
            raise ArgumentError("the model has already been optimized with quantize=; give the original")
        model = pair.original
    move_out_of_files([*model.parameters(), *model.buffers()], may_be_in_use=False)
    twin = None if quantize is None else QuantizedTwin(model, quantize)
    family = Family(_Methods(Runner(options, threads, fullgraph)), twin)
    return family.stand_in_for(model if twin is None else twin.root)


@functools.lru_cache(maxsize=1024)
def _method_names(cls: type) -> list[str]:
    """The public methods that the class adds to PyTorch's own."""
    own = [base for base in cls.__mro__ if not base.__module__.startswith("torch.nn.")]
    names = {
        name for base in own for name in vars(base) if not name.startswith("_") and not hasattr(torch.nn.Module, name)
    }
    return [*sorted(name for name in names if inspect.isfunction(inspect.getattr_static(cls, name))), "forward"]


class _Methods:
    """Equips each stand-in of one model. When the last of them is gone, so is all that was compiled for it."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        weakref.finalize(self, runner.close).atexit = False

    def __reduce__(self) -> tuple[Any, ...]:
        return _Methods, (self._runner,)

    def __call__(self, pair: Pair) -> dict[str, PythonMethod]:
        bases = type(pair.original).__mro__
        # sentence-transformers' own modules tokenize, route and pool around the networks that they hold.
        traced = () if any(base.__module__.startswith("sentence_transformers.") for base in bases) else _TRACED
        kinds = {name: TracedMethod if name in traced else PythonMethod for name in _method_names(bases[0])}
        for name in kinds.keys() & _ENCODING if isinstance(pair.original, torch.nn.Sequential) else ():
            if getattr(bases[0], name).__module__.startswith("sentence_transformers."):
                kinds[name] = LibraryMethod
        kinds[_WITH_HOOKS] = CallWithHooks
        if traced and any(base.__name__ == "GenerationMixin" for base in bases):
            from torchkiln.api.optimize import generating  # It imports transformers.

            kinds |= generating.methods_for(pair.original)
        return {name: kind(self._runner, pair, name) for name, kind in kinds.items()}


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
    if quantize is not None and quantize not in QUANTIZE_WITHOUT_DATA:
        raise ArgumentError(
            f"quantize must be None or one of {', '.join(map(repr, QUANTIZE_WITHOUT_DATA))}, not {quantize!r}"
        )
    check_threads(threads)
    known = [name for name in inspect.signature(ExportOutput.compile).parameters if name not in ("self", "save_to")]
    if unknown := sorted(options.keys() - set(known)):
        raise ArgumentError(
            f"optimize has no keyword {unknown[0]!r}; it takes quantize, threads, fullgraph, {', '.join(known)}"
        )
    if (precision := options.get("precision", "f32")) not in PRECISIONS:
        raise ArgumentError(f"precision must be one of {', '.join(map(repr, PRECISIONS))}, not {precision!r}")
