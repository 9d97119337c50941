"""What a loaded module offers beyond calls and state if `aot.export_training` made it."""

from __future__ import annotations

import abc
import math

import numpy as np

from torchkiln.errors import ArgumentError
from torchkiln.runtime_bridge.execution.calling import Caller
from torchkiln.runtime_bridge.execution.state import State


class Trainer(abc.ABC):
    """A base of `LoadedModule`."""

    @property
    @abc.abstractmethod
    def _state(self) -> State: ...

    @abc.abstractmethod
    def _caller(self, name: str) -> Caller: ...

    def _learning_rate_slots(self) -> list[int]:
        state = self._state
        return [slot for slot in state.slots("hyperparameter") if state.entries[slot].spec.name.endswith(".lr")]

    @property
    def learning_rates(self) -> list[float]:
        """The learning rate of each parameter group."""
        return [value.item() for value in self._state.read(self._learning_rate_slots()).values()]

    def set_learning_rate(self, rate: float, group: int | None = None) -> None:
        """Sets the learning rate of one parameter group, or of all, for the steps that follow."""
        slots = self._learning_rate_slots()
        if not slots:
            raise ArgumentError("this module has no learning rate: it was not made by aot.export_training")
        if not (hasattr(rate, "__float__") and 0 <= float(rate) < math.inf):
            raise ArgumentError(f"the learning rate must be a finite number that is not negative, not {rate!r}")
        if group is not None and group not in range(len(slots)):
            raise ArgumentError(f"there is no parameter group {group!r}: the optimizer has {len(slots)}")
        self._state.write({slot: np.array(float(rate)) for slot in (slots if group is None else [slots[group]])})
