"""Takes over an optimizer's settings and its state so far, and leaves the original alone."""

from __future__ import annotations

import collections
import inspect
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchkiln.common.timing import timed
from torchkiln.common.training import TrainingPlan, numeric_settings
from torchkiln.errors import ExportError
from torchkiln.frontend import torch_internals
from torchkiln.frontend.tracing.graph import Location, OpCall, TensorValue, fingerprint, leaves, type_of
from torchkiln.frontend.tracing.methods import HeldTensor, HeldTensors
from torchkiln.frontend.tracing.tracer import Tracer
from torchkiln.frontend.training.optimizer_trace import (
    GRADIENT,
    LOCATION,
    PARAMETER,
    SETTING,
    STATE,
    UPDATES,
    Member,
    TracedUpdate,
    as_tensor,
    changeable_settings,
)
from torchkiln.frontend.training.paths import Label

HeldValues = dict[HeldTensor, TensorValue]


@dataclass
class Listed:
    """A parameter that the optimizer is to train."""

    held: HeldTensor
    group: int
    state: dict[str, Any]


def listed_parameters(optimizer: Any, parameters: dict[Tensor, HeldTensor]) -> list[Listed]:
    """Also refuses an optimizer that does more than its class's `step` shows."""
    if not isinstance(optimizer, torch.optim.Optimizer):
        name = optimizer.__name__ + " itself" if isinstance(optimizer, type) else type(optimizer).__name__
        raise ExportError(f"optimizer must be an instance of a torch.optim.Optimizer, got {name}")
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    if closure and closure.default is closure.empty:
        raise ExportError(f"the step of {type(optimizer).__name__} needs a closure, which a compiled step cannot call")
    if torch_internals.has_step_hooks(optimizer):
        raise ExportError("the optimizer has step hooks, its own or global ones, which a compiled step cannot run")
    if "step" in vars(optimizer) and not _is_schedulers_wrapper(optimizer):
        raise ExportError("the optimizer's step has been replaced on the instance; override it in a subclass instead")
    for name, value in vars(optimizer).items():
        if name not in ("state", "param_groups", "defaults"):
            if any(isinstance(leaf, Tensor | torch.optim.Optimizer | torch.nn.Module) for leaf in leaves(value)):
                raise ExportError(f"the optimizer keeps tensors in its attribute {name}; only its `state` is compiled")
    found: dict[HeldTensor, Listed] = {}
    for index, group in enumerate(optimizer.param_groups):
        for position, parameter in enumerate(group["params"]):
            if not parameter.requires_grad:
                continue
            if (held := parameters.get(parameter)) is None:
                raise ExportError(
                    f"the optimizer's parameter {position} of group {index}, of shape {tuple(parameter.shape)}, "
                    "is not one of the model's; make the optimizer from this model's parameters"
                )
            if held in found:
                raise ExportError(f"the optimizer lists {held.names[0]} twice, so eager would update it twice a step")
            state = optimizer.state.get(parameter, {})
            found[held] = Listed(held, index, {key: value for key, value in state.items() if value is not None})
    return list(found.values())


def _is_schedulers_wrapper(optimizer: Any) -> bool:
    """A scheduler wraps `step` only to warn about the order of calls."""
    step = optimizer.step
    is_theirs = inspect.isfunction(step) and step.__code__.co_filename == torch.optim.lr_scheduler.__file__
    return is_theirs and step.__wrapped__ is type(optimizer).step


class Optimizer:
    """PyTorch's own optimizers update each parameter by itself, so one trace serves all parameters that are alike.

    Any other is traced with all its parameters at once.
    """

    def __init__(
        self, optimizer: Any, listed: Sequence[Listed], used: Collection[HeldTensor], held: HeldTensors, tracer: Tracer
    ) -> None:
        self._optimizer, self._held_tensors, self._tracer = optimizer, held, tracer
        self.is_pytorchs = inspect.unwrap(type(optimizer).step).__module__.startswith("torch.optim.")
        self._settings = {
            name: self._hold(name, as_tensor(value), "hyperparameter")
            for name, value in changeable_settings(optimizer).items()
        }
        self._traces: dict[Any, TracedUpdate] = {}
        self._shared: dict[Any, HeldTensor] = {}
        self._shared_counts: collections.Counter[str] = collections.Counter()
        units = [[each] for each in listed] if self.is_pytorchs else [[each for each in listed if each.held in used]]
        traced = [(unit, self._trace(unit)) for unit in units if unit]
        self._units = [(trace, self._bind(unit, trace)) for unit, trace in traced]

    def describe(self, plan: TrainingPlan) -> None:
        groups = [{key: group.get(key) for key in self._optimizer.defaults} for group in self._optimizer.param_groups]
        plan.fixed = {name: value for name, value in numeric_settings(groups).items() if name not in self._settings}
        plan.positive = sorted({name for trace in self._traces.values() for name in trace.positive})
        plan.counters = sorted({bound[UPDATES,].names[0] for _, bound in self._units if (UPDATES,) in bound})

    def update(self, gradients: HeldValues, values: HeldValues, nodes: list[OpCall]) -> HeldValues:
        """Appends the update to `nodes`, and returns the new value of all that it changes."""
        changed: HeldValues = {}
        for trace, bound in self._units:
            if (first := bound[PARAMETER, 0]) not in gradients:
                continue
            location = Location(first.names[0], LOCATION.file) if self.is_pytorchs else LOCATION
            operands = [
                _cast((gradients if label[0] == GRADIENT else values)[bound[label]], like.dtype, nodes)
                for label, like in trace.paths.inputs.items()
            ]
            results = trace.paths.graph(trace.outputs).inline(operands, location, nodes)
            for label, value in zip(trace.outputs, results, strict=True):
                changed.setdefault(bound[label], _cast(value, bound[label].tensor.dtype, nodes))
        return {held: value for held, value in changed.items() if value is not values[held]}

    @timed("trace the optimizer")
    def _trace(self, unit: Sequence[Listed]) -> TracedUpdate:
        # PyTorch's make their state in the first update, so that a checkpoint of any age can be resumed.
        members = [Member(x.group, TensorValue.like(x.held.tensor), {} if self.is_pytorchs else x.state) for x in unit]
        key = tuple((member.group, type_of(member.like)) for member in members)
        if key not in self._traces:
            try:
                self._traces[key] = TracedUpdate(self._optimizer, members, self._tracer)
            except Exception as error:
                subject = f" for {unit[0].held.names[0]}" if len(unit) == 1 else ""
                reason = str(error).strip().split("\n")[0]
                name = type(self._optimizer).__name__
                raise ExportError(f"the step of {name} cannot be compiled{subject}: {reason}") from error
        return self._traces[key]

    def _bind(self, unit: Sequence[Listed], trace: TracedUpdate) -> dict[Any, HeldTensor]:
        """The held tensor behind each input of the trace."""
        starts = {
            label: self._start(label, unit, trace) for label in trace.paths.inputs if label[0] in (STATE, UPDATES)
        }
        bound: dict[Any, HeldTensor] = {}
        for label in trace.paths.inputs:
            if label[0] in (PARAMETER, GRADIENT):
                bound[label] = unit[label[1]].held
            elif label[0] == SETTING:
                bound[label] = self._settings[label[1]]
            else:
                key = label[2] if label[0] == STATE else "step"
                if (course := _course(label, trace, starts)) is None:
                    bound[label] = self._hold(f"optimizer.{unit[label[1]].held.names[0]}.{key}", starts[label])
                    continue
                if course not in self._shared:
                    self._shared[course] = self._hold(f"optimizer.{key}.{self._shared_counts[key]}", starts[label])
                    self._shared_counts[key] += 1
                bound[label] = self._shared[course]
        return bound

    def _start(self, label: Any, unit: Sequence[Listed], trace: TracedUpdate) -> Tensor:
        if label[0] == UPDATES:
            return torch.tensor(int(self.is_pytorchs and bool(unit[0].state)))
        like, (_, position, key) = trace.paths.inputs[label], label
        if key in unit[position].state:
            tensor = as_tensor(unit[position].state[key]).detach().to(like.dtype).reshape(like.shape)
        else:
            tensor = trace.initial[label]() if label in trace.initial else torch.zeros(like.shape, dtype=like.dtype)
        return tensor.long() if key == "step" and self.is_pytorchs else tensor

    def _hold(self, name: str, tensor: Tensor, role: str = "optimizer") -> HeldTensor:
        held = self._held_tensors.add(name, tensor, role)
        held.is_state = True
        return held


class _DependsOnData(Exception):
    pass


def _course(label: Label, trace: TracedUpdate, starts: dict[Any, Tensor]) -> Any:
    """Where a number such as a step count starts and how it goes on, if no parameter or gradient has a say in that.

    Parameters for which this is equal share the number, and so all the arithmetic that follows from it.
    """
    labels = {value: each for each, value in trace.paths.inputs.items()}

    def of_state(label: Any, within: tuple[Any, ...]) -> Any:
        if label in within:
            return within.index(label)
        if label not in starts or starts[label].dim():
            raise _DependsOnData
        return starts[label].item(), of_value(trace.outputs[label], (*within, label))

    def of_value(value: TensorValue, within: tuple[Any, ...]) -> Any:
        if value in labels:
            return labels[value] if labels[value][0] == SETTING else of_state(labels[value], within)
        if value.data is not None:
            return value.dtype, repr(value.data.tolist())
        node = trace.paths.producers[value]
        if node.is_random:
            raise _DependsOnData
        operands = fingerprint((node.args, node.kwargs), lambda operand: of_value(operand, within))
        return node.op, node.results.index(value), operands

    try:
        return trace.paths.inputs[label].dtype, of_state(label, ())
    except _DependsOnData:
        return None


def _cast(value: TensorValue, dtype: torch.dtype, nodes: list[OpCall]) -> TensorValue:
    if value.dtype == dtype:
        return value
    result = TensorValue(dtype, value.shape)
    nodes.append(OpCall(torch.ops.aten._to_copy.default, (value,), {"dtype": dtype}, [result], LOCATION))
    return result
