"""Makes `step`, `accumulate` and `update` of the compiled methods."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from torchkiln.common.arrays import numpy_dtype
from torchkiln.common.signature import Method, TensorSpec
from torchkiln.common.training import COMMIT, GRADIENTS, UPDATE, TrainingPlan
from torchkiln.errors import ArgumentError
from torchkiln.runtime_bridge import trees
from torchkiln.runtime_bridge.binding import rt
from torchkiln.runtime_bridge.execution.calling import Caller
from torchkiln.runtime_bridge.execution.placement import Placement
from torchkiln.runtime_bridge.execution.ports import Port
from torchkiln.runtime_bridge.execution.session import Session, argument_list
from torchkiln.runtime_bridge.tensors import ALIGNMENT, aligned_empty
from torchkiln.runtime_bridge.training.schedule import Record, Schedule


class GradientSums:
    """One flat array, so that a collective reduces it in one call. It takes no memory until it is used."""

    def __init__(self, specs: Sequence[TensorSpec]) -> None:
        self._ports = [Port(spec) for spec in specs]
        dtype = np.result_type(*(np.promote_types(numpy_dtype(spec.dtype), np.float32) for spec in specs), np.float32)
        self._shapes = [tuple(map(int, spec.shape)) for spec in specs]
        block = ALIGNMENT // dtype.itemsize
        sizes = (math.ceil(math.prod(shape) / block) * block for shape in self._shapes)
        self._starts = list(itertools.accumulate(sizes, initial=0))
        self.spec = TensorSpec("accumulated", dtype.name, (self._starts[-1] + 1,))
        self._array: np.ndarray | None = None

    @property
    def array(self) -> np.ndarray:
        if self._array is None:
            array = aligned_empty((self._starts[-1] + 1,), np.dtype(self.spec.dtype))
            array.fill(0)
            self._array = array
        return self._array

    @property
    def count(self) -> float:
        return 0 if self._array is None else float(self._array[-1].real)

    def _parts(self) -> list[np.ndarray]:
        parts = []
        for port, shape, start in zip(self._ports, self._shapes, self._starts):
            part = self.array[start : start + math.prod(shape)].reshape(shape)
            parts.append(part if "complex" in port.spec.dtype else part.real)
        return parts

    def add(self, views: Sequence[rt.HalBufferView]) -> None:
        sums = [*self._parts(), self.array[-1:]]
        terms: list[Any] = [*(port.array_over(view) for port, view in zip(self._ports, views, strict=True)), 1]
        with np.errstate(all="ignore"):  # No Python code runs between the additions, so Ctrl-C cannot part them.
            collections.deque(map(np.add, sums, terms, sums), maxlen=0)

    def means(self) -> list[np.ndarray]:
        """They take the place of the sums, as if of one batch."""
        with np.errstate(all="ignore"):
            np.divide(self.array, self.count, out=self.array)
            return [part.astype(port.numpy_dtype, copy=False) for port, part in zip(self._ports, self._parts())]

    def clear(self) -> None:
        if self._array is not None:
            self._array.fill(0)


class Loop:
    """`gradients` changes nothing, so a batch that it refuses leaves no trace."""

    def __init__(self, plan: TrainingPlan, callers: Mapping[str, Caller], placement: Placement) -> None:
        self.plan, self._placement, self._session = plan, placement, placement.home
        self._update = callers[UPDATE]
        self.output_count = len(outputs := callers[GRADIENTS].method.outputs)
        places = {spec.name: place for place, spec in enumerate(outputs)}
        self._takes = {
            name: (self._session.function(name), [places[spec.name] for spec in callers[name].method.inputs])
            for name in (COMMIT, UPDATE)
            if name in callers
        }
        self.sums = GradientSums(self._update.method.inputs)
        self.schedule: Schedule | None = None
        self.saved_schedule: Record | None = None  # from a checkpoint, until a scheduler is followed
        self.results: Any = None

    def caller(self, method: Method) -> Caller:
        return _BatchCaller(method, self._placement, self)

    def settle(self) -> None:
        """Brings the optimizer's settings up to date with the scheduler."""
        if self.schedule:
            self.schedule.settle()

    def take(self, outputs: Sequence[rt.HalBufferView], parts: Sequence[str]) -> None:
        """Goes on from the outputs of `gradients`. With nothing accumulated, they reach the update without a copy."""
        if updates := UPDATE in parts:
            self.settle()
        is_direct = updates and not self.sums.count
        if not is_direct:
            self.sums.add([outputs[place] for place in self._takes[UPDATE][1]])
        calls = [call for name, call in self._takes.items() if is_direct or name != UPDATE]
        self._session.invoke_uninterrupted(
            (function, argument_list([outputs[place] for place in places])) for function, places in calls
        )
        if is_direct:
            self._updated()
        elif updates:
            self.update()

    def update(self) -> None:
        with self._session.lock:
            if not self.sums.count:
                raise ArgumentError("there is nothing to update on: call accumulate first")
            self.settle()
            means = self.sums.means()
            try:
                self._update.call_flat(means)
            finally:
                self.sums.clear()
            self._updated()

    def _updated(self) -> None:
        self.saved_schedule = None
        if self.schedule:
            self.schedule.advance()

    def resume(self, pending: np.ndarray | None, saved: Record | None) -> None:
        if pending is None:
            self.sums.clear()
        else:
            self.sums.array[...] = pending
        if self.schedule:
            self.schedule.restart(saved or {})
        else:
            self.saved_schedule = saved or {}


class _BatchCaller(Caller):
    def __init__(self, method: Method, placement: Placement, loop: Loop) -> None:
        super().__init__(method, placement)
        self._loop = loop
        self._fresh = set()  # a result that was not copied would keep the memory of all gradients

    def call_flat(self, flat: Sequence[Any]) -> list[Any]:
        results = super().call_flat(flat)
        if self._loop.plan.results:
            self._loop.results = trees.unflatten(self._loop.plan.results, results)
        return results

    def _collect(self, session: Session, outputs: rt.VmVariantList) -> list[np.ndarray]:
        views = [outputs.get_as_object(place, rt.HalBufferView) for place in range(len(outputs))]
        own = argument_list(views[: len(self.method.outputs)] + views[self._loop.output_count :])
        results = super()._collect(session, own)
        self._loop.take(views, self.method.parts)
        return results
