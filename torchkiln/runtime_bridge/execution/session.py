"""An artifact's live IREE context, which holds its state and its prepared weights."""

from __future__ import annotations

import collections
import contextlib
import itertools
import os
import re
import threading
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from torchkiln.errors import ArtifactError, ExecutionError, IndexOutOfRangeError
from torchkiln.runtime_bridge.artifact import Artifact
from torchkiln.runtime_bridge.binding import IREE_ERRORS, rt
from torchkiln.runtime_bridge.execution.devices import Device, get_device, never_free, release_scratch
from torchkiln.runtime_bridge.execution.parameters import own_changing, parameter_module
from torchkiln.runtime_bridge.metadata import ExternalWeight

_FAILED_CHECK = re.compile(r"torchkiln:(index|value):(.*?):torchkiln", re.DOTALL)
_OUT_OF_MEMORY = "RESOURCE_EXHAUSTED"

_sessions: weakref.WeakSet[Session] = weakref.WeakSet()


class Session:
    """With state, callers hold `lock` around `invoke` and while they read its results.

    Without state, a call writes to nothing in the context, so that any number of threads may be inside it.
    """

    def __init__(
        self, artifact: Artifact, threads: int, weights: Mapping[ExternalWeight, np.ndarray] | None = None
    ) -> None:
        self.has_state = artifact.metadata.has_state
        self.lock = threading.RLock()
        self.threads = threads
        self.forked = False
        self.device: Device = get_device(threads)
        self._weights = own_changing(weights or {})  # IREE knows them only by address
        self._handles: list[Any] = []
        self._files = [*artifact.mapped_files, *getattr(weights, "files", ())]
        self._check_files()
        weakref.finalize(self, _release, self._handles, self.device).atexit = False
        release_scratch()
        try:
            self._handles.append(self.device.wrap_module(artifact.module_memory()))
            parameters = [parameter_module(self.device.instance, self._weights)] if weights else []
            self._handles.append(self.device.new_context([*parameters, self._handles[0]]))
        except IREE_ERRORS as error:
            if _OUT_OF_MEMORY in str(error):
                raise translate_status(str(error)) from None
            raise ArtifactError(f"cannot load {artifact.name}: IREE's runtime refuses it: {error}") from None
        _sessions.add(self)

    def has_function(self, name: str) -> bool:
        return self._handles[0].lookup_function(name) is not None

    def function(self, name: str) -> rt.VmFunction:
        function = self._handles[0].lookup_function(name)
        if function is None:
            raise ArtifactError(f"the artifact has no function {name!r}")
        return function

    def _check_files(self) -> None:
        for file in self._files:
            file.check_unchanged()

    def invoke(self, function: rt.VmFunction, inputs: rt.VmVariantList, count: int) -> rt.VmVariantList:
        if not self._files:
            return self._invoke(function, inputs, count)
        self._check_files()
        try:
            return self._invoke(function, inputs, count)
        finally:
            self._check_files()

    def _invoke(self, function: rt.VmFunction, inputs: rt.VmVariantList, count: int) -> rt.VmVariantList:
        outputs = rt.VmVariantList(count)
        try:
            self._handles[1].invoke(function, inputs, outputs)
        except IREE_ERRORS as error:
            status = str(error)
        else:
            return outputs
        if _OUT_OF_MEMORY in status:
            release_scratch()
            if not self.has_state:  # with state, a part of the call may have taken effect
                with contextlib.suppress(*IREE_ERRORS):
                    self._handles[1].invoke(function, inputs, outputs)
                    return outputs
        raise translate_status(status)

    def invoke_uninterrupted(self, calls: Iterable[tuple[rt.VmFunction, rt.VmVariantList]]) -> None:
        """No Python code runs between these calls, so neither does a signal's handler, such as Ctrl-C's."""
        self._check_files()
        arguments = [(function, inputs, rt.VmVariantList(0)) for function, inputs in calls]
        try:
            collections.deque(itertools.starmap(self._handles[1].invoke, arguments), maxlen=0)
        except IREE_ERRORS as error:
            raise translate_status(str(error)) from None


def argument_list(values: Sequence[rt.HalBufferView | int]) -> rt.VmVariantList:
    inputs = rt.VmVariantList(len(values))
    for value in values:
        if type(value) is int:
            inputs.push_int(value)
        else:
            inputs.push_ref(value)
    return inputs


def _release(handles: list[Any], device: Device) -> None:
    """Frees the context and its scratch memory while the device is still there."""
    handles.clear()
    device.allocator.trim()


def translate_status(status: str) -> ExecutionError:
    if found := _FAILED_CHECK.search(status):
        return (IndexOutOfRangeError if found[1] == "index" else ExecutionError)(found[2])
    if _OUT_OF_MEMORY in status:
        return ExecutionError(f"out of memory: {status}")
    return ExecutionError(f"IREE's runtime failed: {status}")


def _abandon_sessions() -> None:
    """In a forked child, using or even freeing a context would wait for threads that are gone."""
    for session in _sessions:
        session.forked = True
        never_free(session)
    _sessions.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon_sessions)
