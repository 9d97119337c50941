"""Runs a model on calibration data, and measures what its linear layers read."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchkiln.errors import ArgumentError
from torchkiln.frontend.torch_internals import pytree

Batch = tuple[tuple[Any, ...], dict[str, Any]]

_RANDOM_TOKENS = 4, 96
_MOMENTS_BYTES = 1 << 30  # for the layers that are measured in one pass over the data


def batches_of(calibration: Any) -> Iterator[Batch]:
    """Copies of the arguments of each call. A tokenizer's or processor's output alone is one call."""
    if isinstance(calibration, Mapping) and calibration:
        calibration = [calibration]
    if not isinstance(calibration, Iterable) or isinstance(calibration, Tensor | np.ndarray | str):
        raise ArgumentError(
            "this quantization needs calibration data: an iterable of argument tuples such as [(x,)], not "
            + ("None" if calibration is None else f"a {type(calibration).__name__}")
        )
    is_empty = True
    for entry in calibration:
        is_empty = False
        if isinstance(entry, Mapping):
            yield (), _copied(dict(entry))
        else:
            yield _copied(tuple(entry) if isinstance(entry, tuple | list) else (entry,)), {}
    if is_empty:
        raise ArgumentError("the calibration data is empty; give at least one tuple of arguments")


def _copied(arguments: Any) -> Any:
    """A mapping of another class, such as a BatchEncoding, becomes a dict, as it does in an export."""

    def own(leaf: Any) -> Any:
        if isinstance(leaf, Tensor | np.ndarray):
            return torch.as_tensor(leaf).detach().clone()
        return _copied(dict(leaf)) if isinstance(leaf, Mapping) else leaf

    return pytree.tree_map(own, arguments)


@contextlib.contextmanager
def blaming_batch(number: int) -> Iterator[None]:
    try:
        yield
    except (AssertionError, RuntimeError, TypeError, ValueError, IndexError, KeyError, AttributeError) as error:
        reason = str(error).strip().split("\n")[0]
        raise ArgumentError(f"calibration batch {number} does not fit the model: {reason}") from error


def squares_on_random_tokens(model: Any, layers: dict[str, nn.Module]) -> dict[str, Tensor]:
    """The inputs that are large on text are large on any tokens. Other models than transformers' say nothing."""
    if getattr(model, "main_input_name", None) != "input_ids" or not hasattr(model, "get_input_embeddings"):
        return {}
    count, length = _RANDOM_TOKENS
    length = min(length, getattr(model.config, "max_position_embeddings", None) or length)
    sums: dict[str, Tensor] = {}

    def add(path: str, x: Tensor) -> None:
        x = x[:, 1:] if x.dim() == 3 else x  # The first position's values are huge, and unlike any other's.
        sums[path] = sums.get(path, 0) + x.reshape(-1, x.shape[-1]).float().square().sum(0)

    # A model that needs more than tokens is fitted without weights, from the layer on at which it says so.
    with _watching(layers, add), contextlib.suppress(NotImplementedError, AttributeError, ValueError, IndexError):
        vocabulary = model.get_input_embeddings().num_embeddings
        tokens = torch.randint(vocabulary, (count, length), generator=torch.Generator().manual_seed(0))
        model(input_ids=tokens, **({"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}))
    return {path: squares for path, squares in sums.items() if squares.isfinite().all()}


def passes(layers: dict[str, nn.Module]) -> Iterator[dict[str, nn.Module]]:
    """Runs of layers whose moments fit in memory together."""
    run: dict[str, nn.Module] = {}
    for path, layer in layers.items():
        if run and sum(4 * each.in_features**2 for each in (*run.values(), layer)) > _MOMENTS_BYTES:
            yield run
            run = {}
        run[path] = layer
    yield run


def input_moments(model: nn.Module, layers: dict[str, nn.Module], batches: list[Batch]) -> dict[str, Tensor]:
    """For each layer that the data reaches, the summed products of each pair of its inputs."""
    sums: dict[str, Tensor] = {}

    def add(path: str, x: Tensor) -> None:
        rows = x.reshape(-1, x.shape[-1]).float()
        sums[path] = sums[path].addmm_(rows.t(), rows) if path in sums else rows.t() @ rows

    with _watching(layers, add):
        for number, batch in enumerate(map(_copied, batches)):
            with blaming_batch(number):
                model(*batch[0], **batch[1])
            if bad := [path for path, moments in sums.items() if not moments.diagonal().isfinite().all()]:
                where = bad[0] or "the model"
                raise ArgumentError(f"the range of the input of {where} is not finite on calibration batch {number}")
    return sums


@contextlib.contextmanager
def _watching(layers: dict[str, nn.Module], add: Callable[[str, Tensor], None]) -> Iterator[None]:
    paths = {layer: path for path, layer in layers.items()}

    def watch(layer: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        add(paths[layer], [*args, *kwargs.values()][0])

    with contextlib.ExitStack() as hooks:
        for layer in paths:
            hooks.enter_context(layer.register_forward_pre_hook(watch, with_kwargs=True))
        yield
