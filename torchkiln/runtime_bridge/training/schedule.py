"""Keeps a trainer's settings equal to those that a learning-rate scheduler gives its optimizer."""

from __future__ import annotations

import inspect
import math
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from torchkiln.common.training import TrainingPlan, numeric_settings, setting_name
from torchkiln.errors import ArgumentError
from torchkiln.runtime_bridge.execution.state import State

Record = dict[str, Any]

# The entries of PyTorch's schedulers that say how far they are. The others are settings, which a user may change.
_POSITION = re.compile(r"(last_epoch|_step_count|_last_lr/\d+|T_cur|T_i|best|num_bad_epochs|cooldown_counter)$")


class Schedule:
    """Some loops step the scheduler themselves, and others leave it to us. The first update shows which."""

    def __init__(self, scheduler: Any, may_step: bool, plan: TrainingPlan, state: State, saved: Record | None) -> None:
        if not hasattr(getattr(scheduler, "optimizer", None), "param_groups") or not hasattr(scheduler, "step"):
            raise ArgumentError(f"follow takes a torch.optim.lr_scheduler, not a {type(scheduler).__name__}")
        self.scheduler, self.may_step, self._plan, self._state = scheduler, may_step, plan, state
        self._slots = {state.entries[slot].spec.name: slot for slot in state.slots("hyperparameter")}
        self.restart(saved, may_rewind=False)
        self.settle()

    def record(self) -> Record:
        """What a checkpoint keeps of the scheduler, as JSON."""
        found = ((path, value) for path, value in _leaves(self.scheduler.state_dict()) if _POSITION.search(path))
        position = {path: value if isinstance(value, int) else float(value) for path, value in found}
        return {"kind": self._kind(), "position": position}

    def _kind(self) -> str:
        rates = [float(group.get("initial_lr", 0)) for group in self.scheduler.optimizer.param_groups]
        return f"{type(self.scheduler).__name__} from {rates}"

    def restart(self, saved: Record | None, may_rewind: bool = True) -> None:
        """Forgets the updates so far. `saved` is given after a checkpoint has been loaded, and may be empty."""
        parameters = inspect.signature(self.scheduler.step).parameters.values()
        needs_metric = any(
            each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD for each in parameters
        )
        self._we_step: bool | None = None if self.may_step and not needs_metric else False
        self._left_at: str | None = None  # the scheduler's state after the latest update
        self._written: dict[str, float] = {}
        if saved is not None:
            self._resume(saved, may_rewind)
        self._reported = self._reported_rates()

    def _resume(self, saved: Record, may_rewind: bool) -> None:
        """Puts the scheduler and its optimizer where the checkpoint's were. Any other scheduler starts anew."""
        state, groups = self.scheduler.state_dict(), self.scheduler.optimizer.param_groups
        epochs = {path: value for path, value in _leaves(state) if path.endswith("last_epoch")}
        is_restored = any(value > 0 for value in epochs.values())  # by the user, unless we follow it already
        is_the_same = saved.get("kind") == self._kind()
        if is_the_same and (may_rewind or not is_restored):
            self.scheduler.load_state_dict(_with_leaves(state, saved["position"]))
        if is_the_same or is_restored:
            values = self._state.read(list(self._slots.values()))
            for name, slot in self._slots.items():
                _set_setting(groups, name, values[slot].item())
        if is_the_same and is_restored and not may_rewind and not epochs.items() <= saved["position"].items():
            for index, rate in enumerate(self._reported_rates()):  # It was stepped once more before it was saved.
                _set_setting(groups, setting_name(index, "lr"), rate)

    def _reported_rates(self) -> list[float]:
        """What `get_last_lr` gives, which some schedulers cannot before their first step."""
        return [float(rate) for rate in self.scheduler.state_dict().get("_last_lr", ())]

    def _follow_loaded_state(self) -> None:
        """A scheduler's `load_state_dict` leaves its optimizer at the old rates, from which most would go on."""
        groups, reported = self.scheduler.optimizer.param_groups, self._reported_rates()
        for index, (group, rate) in enumerate(zip(groups, reported) if reported != self._reported else ()):
            name = setting_name(index, "lr")
            if float(group["lr"]) == self._written.get(name, float(group["lr"])):  # or something else has set it
                _set_setting(groups, name, rate)
        self._reported = reported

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
        self._follow_loaded_state()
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


def _leaves(nest: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if type(nest) in (dict, list):
        for key, item in nest.items() if isinstance(nest, dict) else enumerate(nest):
            yield from _leaves(item, f"{path}/{key}")
    else:
        yield path, nest


def _with_leaves(nest: Any, leaves: Mapping[str, Any], path: str = "") -> Any:
    if type(nest) is dict:
        return {key: _with_leaves(item, leaves, f"{path}/{key}") for key, item in nest.items()}
    if type(nest) is list:
        return [_with_leaves(item, leaves, f"{path}/{key}") for key, item in enumerate(nest)]
    return leaves.get(path, nest)


def _set_setting(groups: Sequence[dict[str, Any]], name: str, value: float) -> None:
    _, index, key, *position = name.split(".")
    if int(index) >= len(groups) or key not in (group := groups[int(index)]):
        return  # `_settings` refuses such an optimizer.
    if position:
        group[key] = tuple(value if at == int(position[0]) else old for at, old in enumerate(group[key]))
    elif hasattr(group[key], "fill_"):
        group[key].fill_(value)
    else:
        group[key] = value
