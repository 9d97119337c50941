"""A module's state as a safetensors file, under the names of its entries."""

from __future__ import annotations

import json
import os
from collections.abc import Collection

import numpy as np

from torchkiln.common.files import StrPath
from torchkiln.common.signature import TensorSpec
from torchkiln.common.training import TrainingPlan
from torchkiln.errors import ArgumentError
from torchkiln.runtime_bridge.execution.state import State
from torchkiln.runtime_bridge.files import tensor_files
from torchkiln.runtime_bridge.tensors import checksum
from torchkiln.runtime_bridge.training.schedule import Record

_PENDING = "trainer.accumulated"  # only in the midst of an accumulation
_SCHEDULE = "trainer.schedule"  # JSON, if a scheduler is followed
_LEFT_OUT = "trainer.frozen_checksums"  # in place of the frozen weights


def _slots(state: State) -> dict[str, int]:
    return {state.entries[slot].spec.name: slot for slot in state.slots()}


def _checksums(state: State, names: Collection[str]) -> np.ndarray:
    slots = [slot for name, slot in _slots(state).items() if name in names]
    return np.array([checksum(state.read([slot])[slot]) for slot in slots], np.int64)


def save(
    path: StrPath, state: State, left_out: Collection[str], pending: np.ndarray | None, schedule: Record | None
) -> None:
    tensors = state.by_name(state.read([x for name, x in _slots(state).items() if name not in left_out]), aliases=False)
    if left_out:
        tensors[_LEFT_OUT] = _checksums(state, left_out)
    if pending is not None:
        tensors[_PENDING] = pending
    if schedule:
        tensors[_SCHEDULE] = np.frombuffer(json.dumps(schedule).encode(), np.uint8)
    tensor_files.write_tensors(path, tensors)


def load(
    path: StrPath, state: State, plan: TrainingPlan, sums: TensorSpec | None
) -> tuple[np.ndarray | None, Record | None]:
    """Replaces all of the state or none. Returns any accumulated gradients, and the scheduler's record."""
    tensors, required = tensor_files.read_tensors(path), _slots(state)
    pending = tensors.pop(_PENDING, None)
    schedule = json.loads(tensors.pop(_SCHEDULE).tobytes()) if _SCHEDULE in tensors else None
    if pending is not None and (sums is None or (pending.dtype.name, pending.shape) != (sums.dtype, sums.shape)):
        raise ArgumentError(f"{os.fspath(path)!r} holds accumulated gradients of another model")
    if (expected := tensors.pop(_LEFT_OUT, None)) is not None:
        if not np.array_equal(expected, _checksums(state, plan.frozen)):
            raise ArgumentError(
                f"{os.fspath(path)!r} leaves out frozen weights, and this module's differ, so nothing was changed"
            )
        required = {name: slot for name, slot in required.items() if name not in plan.frozen}
    # Earlier releases had every setting but the learning rate compiled in, and no counter where zeros did as well.
    settings = state.slots("hyperparameter")
    slots = [slot for name, slot in required.items() if slot not in settings or name.endswith(".lr")]
    tensors = dict.fromkeys(plan.counters, np.array(1)) | tensors
    state.write(state.match(tensors, slots, ignore_unknown=False))
    return pending, schedule
