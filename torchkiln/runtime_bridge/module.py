"""`load`, and the callable module that it returns."""

from __future__ import annotations

import dataclasses
import numbers
import os
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from torchkiln.common.arrays import numpy_dtype, to_numpy
from torchkiln.common.files import StrPath
from torchkiln.common.signature import Method
from torchkiln.common.timing import timed
from torchkiln.errors import ArgumentError, ArtifactError, ExecutionError
from torchkiln.runtime_bridge import cpu, trees
from torchkiln.runtime_bridge.artifact import Artifact
from torchkiln.runtime_bridge.compatibility import check_compatible
from torchkiln.runtime_bridge.execution.calling import Caller
from torchkiln.runtime_bridge.execution.placement import Placement
from torchkiln.runtime_bridge.execution.state import MODEL_ROLES, State
from torchkiln.runtime_bridge.profiling import timing
from torchkiln.runtime_bridge.profiling.report import Profile
from torchkiln.runtime_bridge.tensors import imported_torch
from torchkiln.runtime_bridge.training import Trainer
from torchkiln.runtime_bridge.weights import Weights, find_weights


def check_threads(threads: Any) -> None:
    if threads is not None and not (isinstance(threads, numbers.Integral) and 1 <= int(threads) <= cpu.MAX_THREADS):
        raise ArgumentError(f"threads must be a whole number from 1 to {cpu.MAX_THREADS}, or None, not {threads!r}")


def _fresh_seed() -> int:
    """From PyTorch's generator where there is one, so that `torch.manual_seed` repeats a run."""
    torch = imported_torch()
    return int(torch.randint(2**62, (), device="cpu")) if torch else secrets.randbits(62)


@timed("load")
def load(
    artifact: Artifact | StrPath | bytes | memoryview,
    *,
    threads: int | None = None,
    weights: Weights | None = None,
    verify: bool | None = None,
) -> LoadedModule:
    """Loads a compiled model, with state of its own. An artifact is code: load only what you trust.

    `threads` defaults to the physical cores that the process's affinity and container quota allow.
    `weights` is for an artifact with external weights: an .irpa or safetensors file, shards, or a state dict.
    The artifact and a weights file are checked against any checksums that they have. `verify=True` also refuses a file
    that has none, and `verify=False` saves reading them.
    """
    check_threads(threads)
    if isinstance(artifact, str | os.PathLike):
        artifact = Artifact.open(artifact)
    elif isinstance(artifact, bytes | bytearray | memoryview):
        artifact = Artifact.from_bytes(artifact)
    elif not isinstance(artifact, Artifact):
        hint = "; call its compile() first" if hasattr(artifact, "save_mlir") else ""
        raise ArgumentError(f"load takes an artifact or its path, not a {type(artifact).__name__}{hint}")
    return LoadedModule(artifact, threads, weights, verify)


class LoadedMethod:
    """One entry point of a loaded module."""

    def __init__(self, module: LoadedModule, name: str) -> None:
        self._module = module
        self.name = name

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._module._caller(self.name)(args, kwargs)

    @property
    def signature(self) -> Method:
        return self._module._caller(self.name).method

    def call_flat(self, inputs: Sequence[Any]) -> list[Any]:
        """Takes a tensor for each of `signature.inputs`, and returns one for each of `signature.outputs`."""
        if len(inputs) != len(self.signature.inputs):
            names = ", ".join(spec.name for spec in self.signature.inputs)
            raise ArgumentError(f"{self.name} takes {len(self.signature.inputs)} inputs ({names}), got {len(inputs)}")
        return self._module._caller(self.name).call_flat(inputs)

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Times each kernel of a call with these arguments. The module's state is neither used nor changed."""
        return self.profile_flat(trees.flatten_arguments(self.signature, args, kwargs))

    def profile_flat(self, inputs: Sequence[Any], repeat: int = 10) -> Profile:
        module = self._module
        dense, (session, _), _ = module._caller(self.name).prepare(inputs)
        arrays = [to_numpy(value) for value, _ in dense]
        first, *others = (module[name].signature for name in self.signature.parts or [self.name])
        profile = timing.profile(module.artifact, first, arrays, module._weights, session.threads, repeat)
        kernels = list(profile.kernels)
        for part in others:  # They take what the first returns, and their time does not depend on its values.
            ones = [np.ones(tuple(map(int, spec.shape)), numpy_dtype(spec.dtype)) for spec in part.inputs]
            kernels += module[part.name].profile_flat(ones, repeat).kernels
        return dataclasses.replace(profile, method=self.name, kernels=kernels)

    def __repr__(self) -> str:
        return f"<torchkiln method {self.name}({', '.join(self.signature.arguments)})>"


class LoadedModule(Trainer):
    """A compiled model. Call it for its only or `main` method; each method is also an attribute and an item."""

    def __init__(
        self,
        artifact: Artifact,
        threads: int | None,
        weights: Weights | None,
        verify: bool | None = None,
        seed: int | None = None,
    ) -> None:
        check_compatible(artifact)
        if verify is not False:
            artifact.verify(insist=bool(verify))
        self._weights = find_weights(artifact.metadata, weights, verify)
        self._weights_file = os.path.abspath(weights) if isinstance(weights, str | os.PathLike) else None
        self.artifact = artifact
        self._asked_threads = threads
        self.methods = tuple(method.name for method in artifact.metadata.signature.methods)
        self._default = self.methods[0] if len(self.methods) == 1 else "main"
        self._start()
        if self._live_state.slots("generator"):
            self.manual_seed(_fresh_seed() if seed is None else seed)

    def _start(self) -> None:
        metadata = self.artifact.metadata
        self.threads = int(self._asked_threads or cpu.default_threads())
        placement = Placement(self.artifact, self.threads, self._weights)
        self._callers = {each.name: Caller(each, placement) for each in metadata.signature.methods if not each.parts}
        self._live_state = State(metadata, placement.home)
        self._session = placement.home
        self._start_training(placement)
        if metadata.has_state:  # whose first values have been copied out of the file
            self.artifact._unmap_read_pages()

    def _restart_after_fork(self) -> None:
        if self.artifact.metadata.has_state:
            raise ExecutionError(
                "this module has state and was loaded before the process forked. "
                "Load it in the child process, or pickle it in the parent and send that"
            )
        self._start()

    def _caller(self, name: str) -> Caller:
        if self._session.forked:
            self._restart_after_fork()
        try:
            return self._callers[name]
        except KeyError:
            raise ArgumentError(f"this module has no method {name!r}; call one of {', '.join(self.methods)}") from None

    @property
    def _state(self) -> State:
        if self._session.forked:
            self._restart_after_fork()
        return self._live_state

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._caller(self._default)(args, kwargs)

    def __getitem__(self, name: str) -> LoadedMethod:
        self._caller(name)
        return LoadedMethod(self, name)

    def __getattr__(self, name: str) -> LoadedMethod:
        methods = self.__dict__.get("methods", ())
        if name not in methods:
            raise AttributeError(f"this module has no attribute or method {name!r}; its methods: {', '.join(methods)}")
        return LoadedMethod(self, name)

    def __repr__(self) -> str:
        return f"<torchkiln.LoadedModule {', '.join(self.methods)} on {self.threads} threads>"

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Times each kernel of a call. For another method, use `module.name.profile`."""
        return self[self._default].profile(*args, **kwargs)

    def state_dict(self, *, everything: bool = False) -> dict[str, Any]:
        """Copies of the parameters and buffers that live in the module, under the model's own names.

        `everything` adds optimizer state, hyperparameters and the random generator.
        The values are torch tensors if torch has been imported, and NumPy arrays otherwise.
        """
        state = self._settled_state() if everything else self._state
        slots = state.slots() if everything else state.slots(*MODEL_ROLES)
        return state.by_name(state.read(slots, as_torch=imported_torch() is not None))

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> None:
        """Replaces state, all of it or none. Unless `strict`, names may be missing or unknown."""
        state = self._state
        state.write(state.match(state_dict, state.slots(*MODEL_ROLES) if strict else (), ignore_unknown=not strict))

    def manual_seed(self, seed: int) -> None:
        """Restarts the generator that dropout and other random ops draw from."""
        if not isinstance(seed, numbers.Integral):
            raise ArgumentError(f"the seed must be a whole number, not {seed!r}")
        state = self._state
        values = state.read(state.slots("generator"))
        for value in values.values():
            value[...] = 0
            value.flat[0] = np.array(int(seed) % 2**64, np.uint64).astype(value.dtype)
        state.write(values)

    def __getstate__(self) -> dict[str, Any]:
        state = self._settled_state()
        arrays = {weight.keys[0]: array for weight, array in self._weights.items()}
        return {
            "artifact": self.artifact,
            "threads": self._asked_threads,
            "weights": self._weights_file or arrays or None,
            "checksums": self._weights.checksums() if self._weights_file else None,
            "schedule": self._schedule_record(),
            "state": state.read(state.slots()),
            "accumulated": self._pending(),
        }

    def __setstate__(self, saved: dict[str, Any]) -> None:
        LoadedModule.__init__(self, saved["artifact"], saved["threads"], saved["weights"], seed=0)
        if saved.get("checksums") is not None and saved["checksums"] != self._weights.checksums():
            raise ArtifactError(f"{saved['weights']!r} holds other weights than the module had that was pickled")
        self._state.write(saved["state"])
        self._resume(saved.get("accumulated"), saved.get("schedule"))
