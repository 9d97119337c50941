"""Watches a model's plain Python attributes during an export, which can keep state only in tensors changed in place."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch

from torchkiln.errors import ExportError
from torchkiln.frontend import torch_internals
from torchkiln.frontend.torch_internals import pytree

Name = tuple[str, str]  # a module's path, and its attribute


def _attributes(model: torch.nn.Module) -> dict[Name, Any]:
    return {
        (path, name): value
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if isinstance(value, torch.Tensor | int | float | None)
    }


@contextlib.contextmanager
def watching(model: torch.nn.Module) -> Iterator[list[Name]]:
    """Yields a list that a call of `model` fills with the attributes it assigns. Undoes its changes in place."""
    tensors = [value for value in _attributes(model).values() if isinstance(value, torch.Tensor)]
    saved = [
        (x, torch_internals.version(x), x.detach().clone())
        for x in tensors
        if not (x.is_inference() or x.requires_grad)
    ]
    before: dict[Name, Any] = {}
    assigned: list[Name] = []

    def compare(*_: Any) -> None:
        assigned.extend(name for name, value in _attributes(model).items() if before.get(name) is not value)

    try:
        with (
            model.register_forward_pre_hook(lambda *_: before.update(_attributes(model))),
            model.register_forward_hook(compare),
        ):
            yield assigned
    finally:
        for tensor, version, original in saved:
            if torch_internals.version(tensor) != version:
                tensor.copy_(original)


def refuse_hidden_state(model: torch.nn.Module, args: Any, kwargs: Any, assigned: list[Name]) -> None:
    """Most assignments only cache a value. They are state if undoing them changes a second call in eager."""

    def call(module: torch.nn.Module) -> list[Any]:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            arguments = copy.deepcopy((args, kwargs))
            results = pytree.tree_leaves(module(*arguments[0], **arguments[1]))
        return [result for result in results if isinstance(result, torch.Tensor | int | float)]

    try:
        remembering = copy.deepcopy(model)
        call(remembering)
        forgetting, original = copy.deepcopy(remembering), _attributes(model)
        for path, name in assigned:
            attributes = vars(forgetting.get_submodule(path))
            attributes[name] = copy.deepcopy(original.get((path, name)))
            if (path, name) not in original:
                del attributes[name]
        results = call(remembering), call(forgetting)
    except Exception:  # The model cannot be copied or run on its examples, so there is no way to tell.
        return
    try:
        torch.testing.assert_close(*results, equal_nan=True)
    except (AssertionError, ValueError):
        names = ", ".join(".".join(filter(None, name)) for name in assigned)
        raise ExportError(
            f"the model keeps state between calls by assigning to {names}, which a compiled model cannot do; "
            "hold that state in a buffer (register_buffer) of a fixed shape"
        ) from None
