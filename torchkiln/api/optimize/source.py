"""The network behind a stand-in: what it is now, and the programs that were compiled from it."""

from __future__ import annotations

import copy
import itertools
import pickle
import secrets
import threading
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch

from torchkiln.api import fingerprint
from torchkiln.api.exported import ExportOutput
from torchkiln.api.optimize.replacement import Replacement
from torchkiln.api.optimize.survey import Survey
from torchkiln.api.optimize.watch import Watch, exporting
from torchkiln.common.progress import step
from torchkiln.errors import ArgumentError
from torchkiln.frontend.torch_internals import uncompiled
from torchkiln.frontend.tracing import registry
from torchkiln.quantization import quantize
from torchkiln.runtime_bridge.artifact import Artifact
from torchkiln.runtime_bridge.compiling.cache import Cache
from torchkiln.runtime_bridge.compiling.targets import resolve_target
from torchkiln.runtime_bridge.module import LoadedModule, load

# torch.export changes global state, so only one thread may trace.
COMPILING = threading.RLock()
_THIS_PROCESS = secrets.token_hex()


def plain_copy(model: torch.nn.Module, shared: Iterable[torch.Tensor] = ()) -> torch.nn.Module:
    """A deep copy with no compiled methods."""
    model = uncompiled(model)
    memo: dict[int, Any] = {id(tensor): tensor for tensor in shared}
    with torch.inference_mode(False):
        for value in (value for module in model.modules() for value in vars(module).values()):
            if isinstance(value, torch.Tensor):
                if not value.is_leaf:  # such as weight_norm's, which deepcopy refuses
                    memo.setdefault(id(value), value.detach().clone())
            elif not callable(value) and not _can_be_copied(value):
                memo[id(value)] = value
        try:
            twin = copy.deepcopy(model, memo)
        except (TypeError, RuntimeError, pickle.PicklingError) as error:
            raise ArgumentError(f"optimize works on a copy of the model, but copy.deepcopy fails: {error}") from error
    for module in twin.modules():
        for value in list(vars(module).values()):
            if isinstance(value, Replacement):
                value.remove()
    return twin


def _can_be_copied(value: Any) -> bool:
    try:
        copy.copy(value)
    except TypeError:  # a lock, a file or a Python module
        return False
    return True


def _extensions() -> tuple[Any, ...]:
    """What the user has taught the compiler. A program that one of their patterns has lowered is never stored."""
    decompositions = Survey(registry)
    return decompositions.digest, decompositions.obstacle and _THIS_PROCESS, sorted(fingerprint.users_ops)


class Source:
    def __init__(self, network: torch.nn.Module, mode: str | None, threads: int | None, options: dict[str, Any]):
        self.network, self.mode, self.threads, self.options = network, mode, threads, options
        self.programs: dict[tuple[Any, ...], list[Any]] = {}
        self._watch: Watch | None = None
        self._survey: Survey | None = None
        self._traced: torch.nn.Module | None = None

    def __getstate__(self) -> tuple[Any, ...]:
        return self.network, self.mode, self.threads, self.options

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        Source.__init__(self, *state)

    def refresh(self) -> None:
        """Forgets every program if the network is no longer what they were compiled from."""
        if self._watch is None or not self._watch.is_unchanged():
            with COMPILING:
                survey = Survey(self.network)
                if self._survey is None or survey.obstacle or survey.digest != self._survey.digest:
                    self.programs, self._traced = {}, None
                for programs in self.programs.values():  # Their state may now lie in other, equal tensors.
                    programs[:] = [each for each in programs if not (each and each.state)]
                self._survey, self._watch = survey, survey.watch()

    def is_shared(self, tensor: torch.Tensor) -> bool:
        """Whether the network holds its memory in more than one place."""
        assert self._survey is not None
        return self._survey.places[tensor.untyped_storage().data_ptr()] > 1

    def accept_state(self, changed: Iterable[torch.Tensor]) -> None:
        """After a program has changed the network's buffers, which other programs may have compiled in."""
        assert self._watch is not None
        self._watch.accept_tensors()
        self._survey = self._traced = None
        needed = set(map(id, changed))
        for programs in self.programs.values():
            programs[:] = [each for each in programs if each and needed <= set(map(id, each.state.values()))]

    def load(
        self,
        module: torch.nn.Module,
        name: str,
        layout: Any,
        accepts: Callable[[Artifact], bool],
        export: Callable[[torch.nn.Module], ExportOutput],
    ) -> LoadedModule:
        """A program for a method of one of the network's modules: from the disk cache, or else from `export`."""
        path = next((path for path, each in self.network.named_modules() if each is module), None)
        if path is None:
            raise ArgumentError(f"this {type(module).__name__} was taken out of an optimized model; optimize it anew")
        survey = self._survey = self._survey or Survey(self.network)
        key, cache = self._key(survey, path, name, layout), Cache()
        # The programs of one layout differ in the sizes that they take, and are numbered.
        for number in itertools.count():
            entry = f"{key}{number:x}"
            artifact = cache.get(entry) if key else None
            if artifact is None or accepts(artifact):
                break
        if artifact is None:
            reason = f" (it is traced in each process, because {survey.obstacle})" if survey.obstacle else ""
            with step(f"torchkiln: compiling {type(module).__name__}.{name}{reason}"):
                assert self._watch is not None
                token = exporting.set(self._watch)
                try:
                    exported = export(self._for_tracing(survey).get_submodule(path))
                finally:
                    exporting.reset(token)
                options: dict[str, Any] = {**self.options, "cache": False} if key else self.options
                artifact = exported.compile(**options)
            if self._watch.leaks_tensors:
                warnings.warn(
                    f"a hook or method of {type(module).__name__} stores tensors outside the model, which compiled "
                    "calls will not update. Return them from forward instead",
                    stacklevel=6,
                )
            elif key and not fingerprint.uses_foreign_patterns(exported.mlir_module):
                cache.put(entry, artifact)
        return load(artifact, threads=self.threads)

    def _key(self, survey: Survey, *call: Any) -> str | None:
        wanted = self.options.get("cache", True) and self.options.get("keep_ir") is None and Cache().capacity > 0
        if not wanted or survey.obstacle:
            return None
        settings = self.mode, sorted(self.options.items()), repr(resolve_target("host"))
        whole = Survey(survey.digest, call, settings, _extensions())
        return None if whole.obstacle else whole.digest

    def _for_tracing(self, survey: Survey) -> torch.nn.Module:
        """Tracing leaves caches and hooks on a model, so each export gets a copy of all but the weights."""
        if self.mode is None:
            return plain_copy(self.network, survey.tensors)
        if self._traced is None:
            self._traced = quantize(plain_copy(self.network, survey.tensors), mode=self.mode)
        return plain_copy(self._traced, (*self._traced.parameters(), *self._traced.buffers()))
