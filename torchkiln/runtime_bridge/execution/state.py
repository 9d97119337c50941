"""Reads and writes the tensors that live in a loaded module."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from torchkiln.common.arrays import dtype_name, to_numpy
from torchkiln.common.signature import SLOTS_PER_ACCESSOR
from torchkiln.errors import ArgumentError
from torchkiln.runtime_bridge.binding import rt
from torchkiln.runtime_bridge.execution.devices import release_scratch
from torchkiln.runtime_bridge.execution.ports import Port
from torchkiln.runtime_bridge.execution.session import Session, argument_list
from torchkiln.runtime_bridge.metadata import Metadata
from torchkiln.runtime_bridge.tensors import checksum, is_tensor, to_torch

MODEL_ROLES = ("parameter", "buffer")

_LARGE_COPY_BYTES = 16 << 20


class State:
    def __init__(self, metadata: Metadata, session: Session) -> None:
        self.entries = entries = metadata.signature.state
        self._read_only = {weight.slot for weight in metadata.external if weight.read_only}
        self._fixed = metadata.fixed
        self._session = session
        self._ports = [Port(entry.spec) for entry in entries]
        self._slots = {
            name: slot for slot in self.slots() for name in (entries[slot].spec.name, *entries[slot].aliases)
        }

    def slots(self, *roles: str) -> list[int]:
        """The slots that can change and have any of the roles, or all that can change if no role is given."""
        chosen = (slot for slot, entry in enumerate(self.entries) if not roles or entry.role in roles)
        return [slot for slot in chosen if slot not in self._read_only]

    def _accessor(self, slot: int, shared: str, own: str, *values: rt.HalBufferView) -> tuple[Any, rt.VmVariantList]:
        """A function and its arguments. Format 1 has one for each slot, and format 2 has a dot for the dollar."""
        session = self._session
        if session.has_function(name := f"state.{own}.{slot}"):
            return session.function(name), argument_list(values)
        name = f"state${shared}.{slot // SLOTS_PER_ACCESSOR}"
        name = name if session.has_function(name) else name.replace("$", ".")
        return session.function(name), argument_list([slot, *values])

    def view(self, slot: int) -> np.ndarray:
        """The slot's value without a copy of ours. It is valid while the caller holds the session's lock."""
        outputs = self._session.invoke(*self._accessor(slot, "read", "get"), 1)
        return self._ports[slot].array_over(outputs.get_as_object(0, rt.HalBufferView))

    def read(self, slots: Collection[int], as_torch: bool = False) -> dict[int, Any]:
        with self._session.lock:
            values = {slot: self.view(slot).copy() for slot in slots}
        _tidy(values)
        return {slot: to_torch(array) for slot, array in values.items()} if as_torch else values

    def tensor(self, name: str) -> Any:
        """A copy of the slot of that name as a torch tensor, or None if there is no such slot."""
        return self.read([self._slots[name]], as_torch=True)[self._slots[name]] if name in self._slots else None

    def write(self, values: Mapping[int, np.ndarray]) -> None:
        """Replaces all of these slots, or if it is interrupted, none."""
        session = self._session
        _tidy(values)
        views = {slot: self._ports[slot].own(session.device, value) for slot, value in values.items()}
        with session.lock:
            session.invoke_uninterrupted(self._accessor(slot, "write", "set", view) for slot, view in views.items())
        views.clear()
        _tidy(values)

    def by_name(self, values: Mapping[int, Any], aliases: bool = True) -> dict[str, Any]:
        if aliases:
            return {name: values[slot] for name, slot in self._slots.items() if slot in values}
        return {self.entries[slot].spec.name: value for slot, value in values.items()}

    def match(self, named: Mapping[str, Any], required: Collection[int], ignore_unknown: bool) -> dict[int, np.ndarray]:
        """Values by slot. Raises one error for all that is wrong with `named`, before anything is written."""
        if not isinstance(named, Mapping):
            raise ArgumentError(f"expected a mapping from names to tensors, got a {type(named).__name__}")
        values: dict[int, np.ndarray] = {}
        problems, changed = [], []
        for name, value in named.items():
            if (slot := self._slots.get(name)) is None:
                if name in self._fixed and not (is_tensor(value) and checksum(value) == self._fixed[name]):
                    changed.append(name)
                continue
            port = self._ports[slot]
            if (
                not is_tensor(value)
                or dtype_name(value) != port.spec.dtype
                or tuple(value.shape) != tuple(port.spec.shape)
            ):
                problems.append(str(port.refuse(value)))
                continue
            array = to_numpy(value)
            if slot in values and values[slot].tobytes() != array.tobytes():
                problems.append(f"{name} is tied to {port.spec.name}, but their values differ")
            values[slot] = array
        given = {self._slots.get(name) for name in named}
        if missing := [self.entries[slot].spec.name for slot in required if slot not in given]:
            problems.append(f"missing: {_listed(missing)}")
        if not ignore_unknown and (
            unknown := [name for name in named if name not in self._slots and name not in self._fixed]
        ):
            problems.append(f"not state of this module: {_listed(unknown)}")
        if changed:
            problems.append(f"compiled in with other values, so export again or leave them out: {_listed(changed)}")
        if problems:
            raise ArgumentError("\n  ".join(["the tensors do not fit, and nothing was changed:", *problems]))
        return values


def _tidy(values: Mapping[int, np.ndarray]) -> None:
    """Large copies need room, and the allocator would keep the buffers that they pass through."""
    if sum(value.nbytes for value in values.values()) >= _LARGE_COPY_BYTES:
        release_scratch()


def _listed(names: list[str], limit: int = 8) -> str:
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(map(repr, names[:limit])) + more
