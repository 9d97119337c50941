"""What a loaded module offers beyond calls and state if `aot.export_training` made it."""

from __future__ import annotations

import abc
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from torchkiln.common.files import StrPath
from torchkiln.common.training import EVALUATE, EXTRA, TrainingPlan
from torchkiln.errors import ArgumentError
from torchkiln.runtime_bridge.artifact import Artifact
from torchkiln.runtime_bridge.execution.calling import Caller
from torchkiln.runtime_bridge.execution.placement import Placement
from torchkiln.runtime_bridge.execution.state import State
from torchkiln.runtime_bridge.training import checkpoints
from torchkiln.runtime_bridge.training.loop import Loop
from torchkiln.runtime_bridge.training.schedule import Record, Schedule


class Trainer(abc.ABC):
    """A base of `LoadedModule`.

    Any model may have a method named `update` or `results`. So those here are properties that are missing from other
    modules, which then look among their own methods.
    """

    artifact: Artifact
    methods: tuple[str, ...]
    _callers: dict[str, Caller]
    _plan: TrainingPlan
    _live_loop: Loop | None = None

    @property
    @abc.abstractmethod
    def _state(self) -> State: ...

    def _start_training(self, placement: Placement) -> None:
        extras = self.artifact.metadata.extras
        self._plan = TrainingPlan(**extras.get(EXTRA, {}))
        if EXTRA in extras:
            self._live_loop = Loop(self._plan, self._callers, placement)
            methods = self.artifact.metadata.signature.methods
            self._callers |= {method.name: self._live_loop.caller(method) for method in methods if method.parts}

    @property
    def _loop(self) -> Loop:
        if self._live_loop is None or not self._state:  # asking for the state refuses a forked process
            raise AttributeError
        return self._live_loop

    @property
    def update(self) -> Callable[[], None]:
        """Clips the mean of the accumulated gradients, and takes the optimizer's step on it."""
        return self._loop.update

    @property
    def accumulated(self) -> np.ndarray:
        """The sums of all gradients since the last update, and last their count, as one flat array.

        It is no copy: add it up over all workers in place, and each then updates on the mean of all their batches.
        """
        return self._loop.sums.array

    @property
    def results(self) -> Any:
        """All that the model returned in the latest `step` or `accumulate`."""
        if self._loop.plan.results is None:
            raise ArgumentError("a step keeps the model's other results only after export_training(keep_results=True)")
        return self._loop.results

    @property
    def evaluate(self) -> Any:
        if EVALUATE in self.methods:
            raise AttributeError
        reason = self._loop.plan.no_evaluation

        def refuse(*_: Any, **__: Any) -> None:
            raise ArgumentError(f"this trainer cannot evaluate: {reason}")

        return refuse

    @property
    def follow(self) -> Callable[..., None]:
        return functools.partial(self._follow, self._loop)

    def _follow(self, loop: Loop, scheduler: Any, *, step: bool = True) -> None:
        """From now on, each update uses the settings that a `torch.optim.lr_scheduler` gives. None ends that.

        The scheduler is stepped once for each update, unless you do that yourself or `step` is false.
        """
        if scheduler is None:
            loop.settle()
            loop.schedule = None
        elif loop.schedule and (loop.schedule.scheduler, loop.schedule.may_step) == (scheduler, step):
            loop.settle()
        else:
            loop.schedule = Schedule(scheduler, step, loop.plan, self._state, loop.saved_schedule)
            loop.saved_schedule = None

    def _settled_state(self) -> State:
        if self._live_loop:
            self._loop.settle()
        return self._state

    def _learning_rate_slots(self) -> list[int]:
        state = self._settled_state()
        return [slot for slot in state.slots("hyperparameter") if state.entries[slot].spec.name.endswith(".lr")]

    @property
    def learning_rates(self) -> list[float]:
        """The learning rate of each parameter group."""
        return [value.item() for value in self._state.read(self._learning_rate_slots()).values()]

    def set_learning_rate(self, rate: float | Sequence[float], group: int | None = None) -> None:
        """Sets the learning rate of one parameter group or of all, or from a list that of each."""
        slots = self._learning_rate_slots()
        if not slots:
            raise ArgumentError("this module has no learning rate: it was not made by aot.export_training")
        if group is not None and group not in range(len(slots)):
            raise ArgumentError(f"there is no parameter group {group!r}: the optimizer has {len(slots)}")
        slots = slots if group is None else [slots[group]]
        is_list = isinstance(rate, list | tuple) or getattr(rate, "ndim", 0) == 1
        rates: list[Any] = list(rate) if is_list else [rate] * len(slots)  # type: ignore[arg-type]
        if len(rates) != len(slots):
            raise ArgumentError(f"got {len(rates)} learning rates for {len(slots)} parameter groups")
        for each in rates:
            if not (hasattr(each, "__float__") and math.prod(np.shape(each)) == 1 and 0 <= float(each) < math.inf):
                raise ArgumentError(f"the learning rate must be a finite number that is not negative, not {each!r}")
        self._state.write({slot: np.array(float(each)) for slot, each in zip(slots, rates, strict=True)})

    def save_checkpoint(self, path: StrPath, *, frozen: bool = True) -> None:
        """Writes all state to a safetensors file, atomically. `frozen=False` leaves out what never changes."""
        state = self._settled_state()
        checkpoints.save(path, state, [] if frozen else self._plan.frozen, self._pending(), self._schedule_record())

    def load_checkpoint(self, path: StrPath) -> None:
        loop = self._live_loop
        self._resume(*checkpoints.load(path, self._state, self._plan, loop.sums.spec if loop else None))

    def _schedule_record(self) -> Record | None:
        if (loop := self._live_loop) is None:
            return None
        return loop.schedule.record() if loop.schedule else loop.saved_schedule

    def _pending(self) -> np.ndarray | None:
        return self._live_loop.sums.array if self._live_loop and self._live_loop.sums.count else None

    def _resume(self, pending: np.ndarray | None, schedule: Record | None) -> None:
        if self._live_loop:
            self._live_loop.resume(pending, schedule)
