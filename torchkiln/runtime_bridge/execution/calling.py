"""One call of a compiled method: check the arguments, run, hand back the results."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from iree.runtime import _binding as rt

from torchkiln.common.signature import Method, Tree
from torchkiln.errors import ArgumentError
from torchkiln.runtime_bridge import trees
from torchkiln.runtime_bridge.execution.placement import Placement
from torchkiln.runtime_bridge.execution.session import Session
from torchkiln.runtime_bridge.shapes import bind_sizes
from torchkiln.runtime_bridge.tensors import Port, is_torch, to_numpy, to_torch

Route = tuple[Session, rt.VmFunction]

_REMEMBERED_SHAPES = 256

# A smaller result is copied: that is cheap, and spares it from holding on to a block that it shares with others.
_SHARED_RESULT_BYTES = 64 << 10


class Caller:
    """Each line of `call_flat` and `prepare` is paid on every call, and a tiny model's call takes microseconds."""

    def __init__(self, method: Method, placement: Placement) -> None:
        self.method = method
        self._placement = placement
        self._inputs = [Port(spec) for spec in method.inputs]
        self._results = [Port(spec) for spec in method.outputs] + [self._inputs[i] for i in method.mutated_inputs]
        fresh = placement.home.function(method.name).reflection.get("torchkiln.fresh", "")
        self._fresh = {int(index) for index in fresh.split(",") if index}
        self._routes: dict[tuple[Any, ...], Route] = {}  # for shapes that have passed their checks
        plain = [{"kind": "tensor", "index": index} for index in range(len(method.inputs))]
        is_plain = list(method.arguments.values()) == plain and method.positional == len(plain)
        self._plain_count = len(plain) if is_plain else -1
        scalars = set().union(*map(_scalar_indices, method.arguments.values()))
        self._has_tensors = len(scalars) < len(method.inputs)

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        flat = (
            args
            if len(args) == self._plain_count and not kwargs
            else trees.flatten_arguments(self.method, args, kwargs)
        )
        return trees.unflatten(self.method.result, self.call_flat(flat))

    def prepare(self, flat: Sequence[Any]) -> tuple[list[tuple[Any, int]], Route, bool]:
        """The checked inputs in dense memory with their addresses, where to run, and whether results are torch's."""
        torch = sys.modules.get("torch")
        as_torch = torch is not None and not self._has_tensors
        dense, shapes = [], []
        for port, value in zip(self._inputs, flat):
            if torch is not None and isinstance(value, torch.Tensor):
                as_torch = True
                dense.append(port.dense_torch(value))
            else:
                dense.append(port.dense_numpy(value))
            shapes.append(value.shape)
        if (route := self._routes.get(tuple(shapes))) is None:
            session = self._placement.session_for(self.method.name, bind_sizes(self.method, shapes))
            if len(self._routes) >= _REMEMBERED_SHAPES:
                self._routes.clear()
            route = self._routes[tuple(shapes)] = session, session.function(self.method.name)
        return dense, route, as_torch

    def call_flat(self, flat: Sequence[Any]) -> list[Any]:
        dense, (session, function), as_torch = self.prepare(flat)
        views = []
        for port, (value, address) in zip(self._inputs, dense):
            views.append(port.borrow(session.device, address, value.nbytes, value.shape))
        mutated = self.method.mutated_inputs
        if mutated:
            self._check_mutable(flat)
        results: list[Any] = []
        shared: list[np.ndarray] = []
        with session.lock:
            for index, view in enumerate(session.invoke(function, views, len(self._results))):
                array = self._results[index].array_over(view)
                # Any other result may be an input, a constant or state, or the same tensor as an earlier one.
                if (
                    array.nbytes >= _SHARED_RESULT_BYTES
                    and index in self._fresh
                    and not any(np.may_share_memory(array, earlier) for earlier in shared)
                ):
                    shared.append(array)
                else:
                    array = array.copy()
                results.append(to_torch(array) if as_torch else array)
        if mutated:
            for index, value in zip(mutated, results[-len(mutated) :], strict=True):
                _write_back(flat[index], value)
            del results[-len(mutated) :]
        return results

    def _check_mutable(self, flat: Sequence[Any]) -> None:
        specs = self.method.inputs
        for index in self.method.mutated_inputs:
            array = to_numpy(flat[index])
            repeats = any(stride == 0 and size > 1 for stride, size in zip(array.strides, array.shape, strict=True))
            if isinstance(flat[index], np.generic) or not array.flags.writeable or (repeats and array.size):
                raise ArgumentError(f"{specs[index].name}: the model changes it in place, but it cannot be written to")
            for other, value in enumerate(flat):
                if other != index and np.shares_memory(array, to_numpy(value)):
                    raise ArgumentError(
                        f"{specs[index].name}: the model changes it in place, but it shares memory with "
                        f"{specs[other].name}, which the export did not allow for. Pass a copy"
                    )


def _write_back(argument: Any, value: Any) -> None:
    if not is_torch(argument):
        argument[...] = to_numpy(value)
        return
    with sys.modules["torch"].inference_mode(argument.is_inference()):
        argument.detach().copy_(value if is_torch(value) else to_torch(value))


def _scalar_indices(tree: Tree) -> set[int]:
    if tree["kind"] == "scalar":
        return {tree["index"]}
    return set().union(*map(_scalar_indices, tree.get("items", ())))
