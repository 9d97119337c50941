"""An artifact's live IREE context, which holds its state and scratch memory."""

from __future__ import annotations

import os
import re
import threading
import weakref
from collections.abc import Mapping

import numpy as np
from iree.runtime import _binding as rt

from torchkiln.errors import ArtifactError, ExecutionError, IndexOutOfRangeError
from torchkiln.runtime_bridge.artifact import Artifact
from torchkiln.runtime_bridge.execution.devices import Device, get_device, never_free
from torchkiln.runtime_bridge.metadata import ExternalWeight
from torchkiln.runtime_bridge.weights import parameter_module

_FAILED_CHECK = re.compile(r"torchkiln:(index|value):(.*?):torchkiln", re.DOTALL)

_sessions: weakref.WeakSet[Session] = weakref.WeakSet()


class Session:
    """Callers hold `lock` around `invoke` and for as long as they read its results."""

    def __init__(
        self, artifact: Artifact, threads: int, weights: Mapping[ExternalWeight, np.ndarray] | None = None
    ) -> None:
        self.lock = threading.RLock()
        self.threads = threads
        self.forked = False
        self.device: Device = get_device(threads)
        try:
            self._module = rt.VmModule.wrap_buffer(self.device.instance, artifact.map_memory())
            parameters = [parameter_module(self.device.instance, weights)] if weights else []
            self._context = rt.VmContext(self.device.instance, [self.device.hal_module, *parameters, self._module])
        except (ValueError, RuntimeError, IndexError) as error:
            raise ArtifactError(f"cannot load {artifact.name}: IREE's runtime refuses it: {error}") from None
        _sessions.add(self)
        weakref.finalize(self, _release, self.device, os.getpid(), [self._context]).atexit = False

    def function(self, name: str) -> rt.VmFunction:
        function = self._module.lookup_function(name)
        if function is None:
            raise ArtifactError(f"the artifact has no function {name!r}")
        return function

    def invoke(self, function: rt.VmFunction, views: list[rt.HalBufferView], count: int) -> list[rt.HalBufferView]:
        inputs, outputs = rt.VmVariantList(len(views)), rt.VmVariantList(count)
        for view in views:
            inputs.push_ref(view)
        try:
            self._context.invoke(function, inputs, outputs)
        except (ValueError, RuntimeError, IndexError) as error:
            raise translate_status(str(error)) from None
        return [outputs.get_as_object(index, rt.HalBufferView) for index in range(count)]


def _release(device: Device, owner: int, context: list[rt.VmContext]) -> None:
    """Gives back the scratch memory that the allocator has kept for a module that is gone."""
    if os.getpid() == owner:
        context.clear()
        device.allocator.trim()


def translate_status(status: str) -> ExecutionError:
    if found := _FAILED_CHECK.search(status):
        return (IndexOutOfRangeError if found[1] == "index" else ExecutionError)(found[2])
    return ExecutionError(f"IREE's runtime failed: {status}")


def _abandon_sessions() -> None:
    """In a forked child, using or even freeing a context would wait for threads that are gone."""
    for session in _sessions:
        session.forked = True
        never_free(session)
    _sessions.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon_sessions)
