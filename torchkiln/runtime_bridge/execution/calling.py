"""One call of a compiled method: check the arguments, run, hand back the results."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from torchkiln.common.arrays import is_torch, to_numpy
from torchkiln.common.signature import Method, Tree
from torchkiln.errors import ArgumentError
from torchkiln.runtime_bridge import trees
from torchkiln.runtime_bridge.binding import rt
from torchkiln.runtime_bridge.changes import Changes
from torchkiln.runtime_bridge.execution import autograd
from torchkiln.runtime_bridge.execution.devices import release_scratch
from torchkiln.runtime_bridge.execution.placement import Placement
from torchkiln.runtime_bridge.execution.ports import Port, leased
from torchkiln.runtime_bridge.execution.session import Session, argument_list
from torchkiln.runtime_bridge.shapes import bind_sizes, check_layouts, check_limit
from torchkiln.runtime_bridge.tensors import address_of, aligned_empty, to_torch

Route = tuple[Session, rt.VmFunction]
# Buffers for one call's arguments, which IREE already knows.
Tray = tuple[Route, list[np.ndarray], rt.VmVariantList]

_REMEMBERED_SHAPES = 512

# Copying arguments of this size to a tray is quicker than telling IREE where they are.
_TRAY_BYTES = 16 << 10

# A smaller result is copied: that is cheap, and spares it from holding on to a block that it shares with others.
_SHARED_RESULT_BYTES = 64 << 10


class Caller:
    """Each line of `call_flat` and `_run` is paid on every call, and a tiny model's call takes microseconds."""

    def __init__(self, method: Method, placement: Placement) -> None:
        self.method = method
        self._placement = placement
        self._inputs = [Port(spec) for spec in method.inputs]
        self._results = [Port(spec) for spec in method.outputs] + [self._inputs[i] for i in method.mutated_inputs]
        self._function = method.parts[0] if method.parts else method.name
        fresh = placement.home.function(self._function).reflection.get("torchkiln.fresh", "")
        self._fresh = {int(index) for index in fresh.split(",") if index}
        # For shapes that have passed their checks.
        self._routes: dict[tuple[Any, ...], tuple[Route, dict[str, int]]] = {}
        self._idle_trays: dict[tuple[Any, ...], list[Tray]] = {}
        self._largest_call = -1
        plain = [{"kind": "tensor", "index": index} for index in range(len(method.inputs))]
        is_plain = list(method.arguments.values()) == plain and method.positional == len(plain)
        self._plain_count = len(plain) if is_plain else -1
        self._scalars = set().union(*map(_scalar_indices, method.arguments.values()))
        self._takes_trays = len(self._scalars) < len(plain) and not method.mutated_inputs and not method.layouts

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        method = self.method
        if not kwargs and len(args) == self._plain_count:
            return trees.unflatten(method.result, self.call_flat(args))
        flat = trees.flatten_arguments(method, args, kwargs)
        changes = Changes(method, trees.by_name(method, args, kwargs)) if method.changes else None
        outputs = self.call_flat(flat)
        if changes:
            changes.apply(outputs)
        return trees.unflatten(method.result, outputs)

    def call_flat(self, flat: Sequence[Any]) -> list[Any]:
        key: list[Any] = []
        for value in flat:
            if type(value) is not np.ndarray:
                return self._call_in_place(flat)
            key += value.dtype, value.shape
        try:
            idle = self._idle_trays[tuple(key)]
            tray = idle.pop()
        except LookupError:
            results = self._call_in_place(flat)
            if self._takes_trays and sum(value.nbytes for value in flat) <= _TRAY_BYTES:
                self._idle_trays.setdefault(tuple(key), []).append(self._new_tray(flat))
            return results
        route, arrays, inputs = tray
        for array, value in zip(arrays, flat):
            array[...] = value
        results = self._run(route, inputs, False)
        idle.append(tray)
        return results

    def _new_tray(self, flat: Sequence[np.ndarray]) -> Tray:
        arrays = [aligned_empty(value.shape, port.numpy_dtype) for port, value in zip(self._inputs, flat)]
        route = self._route(tuple(array.shape for array in arrays))[0]
        return route, arrays, self._lend(route[0], [(array, address_of(array)) for array in arrays])

    def prepare(self, flat: Sequence[Any]) -> tuple[list[tuple[Any, int]], Route, bool]:
        """The checked inputs in dense memory with their addresses, where to run, and whether results are torch's."""
        torch = sys.modules.get("torch")
        has_tensor = has_array = False
        dense, shapes = [], []
        for index, value in enumerate(flat):
            if torch is not None and isinstance(value, torch.Tensor):
                has_tensor = True
                dense.append(self._inputs[index].dense_torch(value))
            else:
                has_array |= hasattr(value, "dtype") and index not in self._scalars
                dense.append(self._inputs[index].dense_numpy(value))
            shapes.append(dense[-1][0].shape)
        route, sizes = self._route(tuple(shapes))
        if self.method.layouts:
            check_layouts(self.method, flat, sizes)
        return dense, route, has_tensor or (torch is not None and not has_array)

    def _route(self, shapes: tuple[Any, ...]) -> tuple[Route, dict[str, int]]:
        if (known := self._routes.get(shapes)) is not None:
            return known
        sizes = bind_sizes(self.method, shapes)
        check_limit(self.method, self._placement.kernels.get(self._function, ()), sizes)
        session = self._placement.session_for(self._function, sizes)
        if (magnitude := sum(map(math.prod, shapes)).bit_length()) > self._largest_call:
            self._largest_call = magnitude
            release_scratch()  # what smaller calls have left is of no use to this one, and could starve it
        if len(self._routes) >= _REMEMBERED_SHAPES:
            self._routes.clear()
            self._idle_trays.clear()
        known = self._routes[shapes] = (session, session.function(self._function)), sizes
        return known

    def _lend(self, session: Session, dense: Sequence[tuple[Any, int]]) -> rt.VmVariantList:
        pairs = zip(self._inputs, dense)
        return argument_list(
            [port.borrow(session.device, at, value.nbytes, value.shape) for port, (value, at) in pairs]
        )

    def _call_in_place(self, flat: Sequence[Any]) -> list[Any]:
        dense, route, as_torch = self.prepare(flat)
        mutated = self.method.mutated_inputs
        if mutated:
            self._check_mutable(flat)
        results = self._run(route, self._lend(route[0], dense), as_torch)
        for value in flat if as_torch else ():
            if getattr(value, "requires_grad", False):
                results = autograd.refusing_backward(self.method, flat, results)
                break
        if mutated:
            for index, value in zip(mutated, results[-len(mutated) :], strict=True):
                _write_back(flat[index], value)
            del results[-len(mutated) :]
        return results

    def _run(self, route: Route, inputs: rt.VmVariantList, as_torch: bool) -> list[Any]:
        session, function = route
        if session.has_state:
            with session.lock:
                results = self._collect(session, session.invoke(function, inputs, len(self._results)))
        else:
            results = self._collect(session, session.invoke(function, inputs, len(self._results)))
        return list(map(to_torch, results)) if as_torch else results

    def _collect(self, session: Session, outputs: rt.VmVariantList) -> list[np.ndarray]:
        results: list[np.ndarray] = []
        for index, port in enumerate(self._results):
            array = port.array_over(outputs.get_as_object(index, rt.HalBufferView))
            # Any other result may be an input, a constant or state, or the same tensor as an earlier one.
            if (
                array.nbytes >= _SHARED_RESULT_BYTES
                and index in self._fresh
                and not any(np.may_share_memory(array, earlier) for earlier in results)
            ):
                results.append(leased(array, session.device.memory))
            else:
                results.append(array.copy())
        return results

    def _check_mutable(self, flat: Sequence[Any]) -> None:
        specs = self.method.inputs
        for index in self.method.mutated_inputs:
            array = to_numpy(flat[index])
            repeats = any(stride == 0 and size > 1 for stride, size in zip(array.strides, array.shape, strict=True))
            if np.isscalar(flat[index]) or not array.flags.writeable or (repeats and array.size):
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
    if getattr(value, "requires_grad", False) and not (argument.is_leaf and argument.requires_grad):
        argument.copy_(value)  # Its old gradient no longer holds.
        return
    with sys.modules["torch"].inference_mode(argument.is_inference()):
        argument.detach().copy_(value.detach() if is_torch(value) else to_torch(value))


def _scalar_indices(tree: Tree) -> set[int]:
    if tree["kind"] == "scalar":
        return {tree["index"]}
    return set().union(*map(_scalar_indices, tree.get("items", ())))
