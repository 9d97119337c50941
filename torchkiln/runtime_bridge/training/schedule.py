"""Keeps a trainer's settings equal to those that a learning-rate scheduler gives its optimizer."""

from __future__ import annotations

import inspect
import math
import warnings
from typing import Any

import numpy as np

from torchkiln.common.training import TrainingPlan, numeric_settings
from torchkiln.errors import ArgumentError
from torchkiln.runtime_bridge.execution.state import State


class Schedule:
    """Some loops step the scheduler themselves, and others leave it to us. The first update shows which."""

    def __init__(self, scheduler: Any, may_step: bool, plan: TrainingPlan, state: State) -> None:
        if not hasattr(getattr(scheduler, "optimizer", None), "param_groups") or not hasattr(scheduler, "step"):
            raise ArgumentError(f"follow takes a torch.optim.lr_scheduler, not a {type(scheduler).__name__}")
        self.scheduler, self.may_step, self._plan, self._state = scheduler, may_step, plan, state
        self._slots = {state.entries[slot].spec.name: slot for slot in state.slots("hyperparameter")}
        self.restart()
        self.settle()

    def restart(self) -> None:
        """Forgets the updates so far, as after a checkpoint has been loaded."""
        parameters = inspect.signature(self.scheduler.step).parameters.values()
        needs_metric = any(
            each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD for each in parameters
        )
        self._we_step: bool | None = None if self.may_step and not needs_metric else False
        self._left_at: str | None = None  # the scheduler's state after the latest update
        self._written: dict[str, float] = {}

    def advance(self) -> None:
        """Follows an update."""
        if self._we_step:
            self._step()
        elif self._we_step is None:
            self._left_at = self._position()

    def settle(self) -> None:
        if self._we_step is None and self._left_at is not None:
            self._we_step = self._position() == self._left_at
            if self._we_step:
                self._step()
        elif self._we_step and self._position() != self._left_at:
            raise ArgumentError(
                "the trainer steps the scheduler after each update, and it has been stepped besides. "
                "To step it yourself, as once an epoch, call follow(scheduler, step=False)"
            )
        settings = self._settings()
        changed = {name: value for name, value in settings.items() if value != self._written.get(name)}
        if changed:
            self._state.write({self._slots[name]: np.array(value) for name, value in changed.items()})
        self._written = settings

    def _step(self) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r".*optimizer\.step\(\)")  # PyTorch's optimizer never steps
            self.scheduler.step()
        self._left_at = self._position()

    def _position(self) -> str:
        return repr(self.scheduler.state_dict())

    def _settings(self) -> dict[str, float]:
        groups = self.scheduler.optimizer.param_groups
        settings, compiled = numeric_settings(groups), {*self._slots, *self._plan.fixed}
        if len(groups) != sum(name.endswith(".lr") for name in self._slots) or not compiled <= settings.keys():
            raise ArgumentError("the scheduler's optimizer has other parameter groups than the one that was exported")
        for name, fixed in self._plan.fixed.items():
            if settings[name] != fixed:
                raise ArgumentError(
                    f"the scheduler has set {name} to {settings[name]}, which is compiled in as {fixed}. "
                    "Only the learning rate can change, and a momentum, betas or weight decay that were not zero"
                )
        for name in self._slots:
            if not 0 <= settings[name] < math.inf or (name in self._plan.positive and not settings[name]):
                least = "above zero, as it was at the export" if name in self._plan.positive else "not negative"
                raise ArgumentError(f"the scheduler has set {name} to {settings[name]}; it must be finite and {least}")
        return {name: settings[name] for name in self._slots}
