"""For `optimize(quantize=...)`: a twin of the model with narrow layers, which follows the model's float weights."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch.nn import Module

from torchkiln.api.jit import weights
from torchkiln.frontend.dynamo_internals import WEIGHT_TABLES
from torchkiln.frontend.versions import Versions
from torchkiln.quantization import quantize


def _kinds(module: Module) -> tuple[type, list[tuple[str, type]]]:
    return type(module), [(name, type(each)) for name, each in module.named_parameters(recurse=False)]


class QuantizedTwin:
    """`root` has the model's own modules, but for narrow layers and copies of the modules that hold them."""

    def __init__(self, model: Module, mode: str) -> None:
        self._model, self._mode = model, mode
        self.narrow: list[tuple[str, Module, Module]] = []  # each layer's path, its narrow form and its float form
        self.root = self._merged("", model, quantize(model, mode=mode), {})
        self._watch()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_seen": None, "_versions": None}

    def _merged(self, path: str, wide: Module, narrow: Module, done: dict[int, Module]) -> Module:
        if id(wide) in done:
            return done[id(wide)]
        children = {
            name: self._merged(f"{path}.{name}".lstrip("."), child, narrow.get_submodule(name), done)
            for name, child in vars(wide)["_modules"].items()
            if child is not None and next(child.parameters(), None) is not None
        }
        twin = wide
        if _kinds(wide) != _kinds(narrow):
            twin = narrow
            vars(twin).update({name: each for name, each in vars(wide).items() if name not in WEIGHT_TABLES})
            self.narrow.append((path, narrow, wide))
        elif any(child is not getattr(wide, name) for name, child in children.items()):
            twin = copy.copy(wide)
        if twin is not wide:
            vars(twin)["_modules"] = vars(wide)["_modules"] | children
        done[id(wide)] = twin
        return twin

    def _watch(self) -> None:
        tables = [vars(wide)["_parameters"] for _, _, wide in self.narrow]
        self._versions = Versions(tables)
        floats = [each for table in tables for each in table.values() if each is not None]
        self._watched = [each for each in floats if weights.start_watching(each)]
        self._copied = [(each, each.detach().clone()) for each in floats if not weights.start_watching(each)]
        self._seen: weights.WeightsSeen | None = weights.WeightsSeen(self._watched)  # None in a copy

    def refresh(self) -> None:
        """Rounds the weights again if one has changed."""
        is_same = self._seen is not None and not self._seen.changed(self._watched) and self._versions.still_hold()
        if is_same and all(torch.equal(*pair) for pair in self._copied):
            return
        again = quantize(self._model, mode=self._mode)
        for path, narrow, _ in self.narrow:
            vars(narrow).update({name: vars(again.get_submodule(path))[name] for name in WEIGHT_TABLES})
        self._watch()
