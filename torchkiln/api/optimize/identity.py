"""Tells what a model computes now, so that a generator's steps, which Dynamo does not run, are never stale.

Dynamo traces one small call, which is never run. Its guards then answer for the code and the settings, and the graph's
inputs are the weights to watch.
"""

from __future__ import annotations

import dataclasses
import hashlib
import secrets
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch.fx import GraphModule

from torchkiln.api.jit import keys, weights
from torchkiln.api.jit.settings import Settings
from torchkiln.api.optimize.dense import DenseCalls
from torchkiln.api.optimize.frames import CallFails, Frames, new_entry
from torchkiln.errors import ExportError
from torchkiln.frontend import dynamo_internals
from torchkiln.frontend.torch_internals import is_traceable_wrapper_subclass, pytree

# Globals of transformers and of its `kernels`, which a call sets and sets back.
_BOOKKEEPING = ("G['__import_transformers_", "G['__import_kernels_")


@dataclasses.dataclass
class _Trace:
    code: str  # a hash
    changes_objects: bool | None = None  # It is known only once Dynamo has finished.


class _Reached(Exception):
    """Ends the call where its graph would start, before anything has changed."""

    def __init__(self, trace: _Trace, inputs: Sequence[torch.Tensor]) -> None:
        self.trace, self.inputs = trace, inputs


def _instructions(code: types.CodeType) -> Any:
    """With the branches that the trace has not taken, and without source lines."""
    constants = [_instructions(each) if isinstance(each, types.CodeType) else each for each in code.co_consts]
    return code.co_code, code.co_names, [sorted(map(repr, c)) if type(c) is frozenset else c for c in constants]


def _stop_at_graph(module: GraphModule, _: Sequence[Any]) -> Callable[..., NoReturn]:
    texts = sorted({repr(_instructions(each)) for each in dynamo_internals.traced_code()})
    trace = _Trace(hashlib.sha256(repr((keys.graph_key(module) or secrets.token_hex(), texts)).encode()).hexdigest())

    def stop(*inputs: torch.Tensor) -> NoReturn:
        raise _Reached(trace, inputs)

    return stop


def _plain_tensors(values: Sequence[Any]) -> Iterator[torch.Tensor]:
    for value in values:
        if is_traceable_wrapper_subclass(value):
            yield from _plain_tensors([getattr(value, name) for name in value.__tensor_flatten__()[0]])
        elif isinstance(value, torch.Tensor):
            yield value


class Identity:
    """Of one model."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._entry = settings, new_entry()
        options = dynamo_internals.TraceOptions(
            whole=True, sizes_vary=False, numbers_vary=False, unseen_mode=DenseCalls, shows_appends=True
        )
        self._frames = Frames(_stop_at_graph, options, lambda *_: None)
        self._is_traceable = True
        self._latest: tuple[str, list[int], weights.WeightsSeen, str] | None = None

    def close(self) -> None:
        self._frames.discard_all()

    def now(self, forward: Callable[..., Any], example: dict[str, Any]) -> str | None:
        """A key, also for the disk. None if the call is not one graph, or changes Python objects as a hook may."""
        if not self._is_traceable:
            return None
        try:
            with torch.no_grad():
                self._frames.run(self._entry, forward, (), example)
            return None
        except (ExportError, CallFails):
            self._is_traceable = False
            return None
        except _Reached as reached:
            trace, inputs = reached.trace, reached.inputs
        if trace.changes_objects is None:
            changed = self._frames.latest(self._entry).changed_objects
            trace.changes_objects = not all(each.startswith(_BOOKKEEPING) for each in changed)
        if trace.changes_objects:
            return None
        given = set(map(id, pytree.tree_leaves(example)))
        with dynamo_internals.without_function_modes():
            return self._with_weights(trace.code, [each for each in _plain_tensors(inputs) if id(each) not in given])

    def _with_weights(self, code: str, tensors: list[torch.Tensor]) -> str:
        """Watched weights are read again only once one has changed, and the others on each call."""
        latest = self._latest
        if latest is None or latest[0] != code or latest[2].changed([tensors[at] for at in latest[1]]):
            weights.move_out_of_files(tensors)
            watched = [at for at, tensor in enumerate(tensors) if weights.start_watching(tensor)]
            seen = weights.WeightsSeen([tensors[at] for at in watched])
            key = keys.disk_key(self._settings, code, tensors={str(at): tensors[at] for at in watched})
            latest = self._latest = code, watched, seen, key
        if len(latest[1]) == len(tensors):
            return latest[3]
        others = sorted(set(range(len(tensors))).difference(latest[1]))
        return keys.disk_key(self._settings, latest[3], tensors={str(at): tensors[at] for at in others})
