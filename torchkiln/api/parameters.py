"""Marks a model's weights as external, and saves them."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from torchkiln.common.arrays import to_numpy
from torchkiln.common.files import StrPath
from torchkiln.errors import ArgumentError
from torchkiln.runtime_bridge.files.tensor_files import write_tensors

_MARK = "_torchkiln_external"  # on a tensor: its scope, and its keys in a weights file
_DEFAULT_SCOPE = "model"  # as in iree-turbine, and so in IREE's guides

Marks = dict[str, tuple[str, tuple[str, ...]]]  # by the name in the exported model


def _weights(module: torch.nn.Module, prefix: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """Parameters and persistent buffers, a tied one under each of its names."""
    if not isinstance(module, torch.nn.Module):
        raise ArgumentError(f"expected an nn.Module, got a {type(module).__name__}")
    for name, value in module.state_dict(keep_vars=True).items():
        if isinstance(value, torch.Tensor):
            yield f"{prefix}.{name}" if prefix else name, value


def _keys_by_tensor(named: Iterable[tuple[str, torch.Tensor]]) -> dict[torch.Tensor, tuple[str, ...]]:
    keys: dict[torch.Tensor, tuple[str, ...]] = {}
    for name, tensor in named:
        keys[tensor] = (*keys.get(tensor, ()), name)
    return keys


def externalize_module_parameters(module: torch.nn.Module, *, external_scope: str = "", prefix: str = "") -> None:
    """Marks parameters and persistent buffers, so that later exports leave their values out of the artifact."""
    for tensor, keys in _keys_by_tensor(_weights(module, prefix)).items():
        setattr(tensor, _MARK, (external_scope or _DEFAULT_SCOPE, keys))


def save_module_parameters(file_path: StrPath, module: torch.nn.Module, *, prefix: str = "") -> None:
    """Writes parameters and persistent buffers. ".irpa" is appended unless the name ends in that or ".safetensors"."""
    path = os.fspath(file_path)
    path += "" if path.endswith((".irpa", ".safetensors")) else ".irpa"
    write_tensors(path, {name: to_numpy(tensor) for name, tensor in _weights(module, prefix)})


def external_marks(model: Any, everything: bool) -> Marks:
    """The marked weights of anything that `aot.export` takes, or with `everything` all of its weights."""
    model = getattr(model, "root_module", model)
    if isinstance(model, torch.export.ExportedProgram):
        named = list(model.state_dict.items())
    elif isinstance(model, torch.nn.Module):
        model = getattr(model, "_orig_mod", model)
        named = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
        named = list(_weights(model)) if everything else named
    else:
        return {}
    keys = _keys_by_tensor(named)
    return {name: getattr(t, _MARK, (_DEFAULT_SCOPE, keys[t])) for name, t in named if everything or hasattr(t, _MARK)}
