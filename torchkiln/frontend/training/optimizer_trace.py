"""Traces an optimizer's own `step`, on a stand-in for it and for some of its parameters."""

from __future__ import annotations

import collections
import functools
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchkiln.common.training import numeric_settings, setting_name
from torchkiln.frontend import torch_internals
from torchkiln.frontend.passes.simplify import simplify
from torchkiln.frontend.tracing.graph import Location, OpCall, TensorValue, map_values
from torchkiln.frontend.tracing.tracer import Tracer, current_recorder
from torchkiln.frontend.training.numbers import Number, PositiveSetting, RunTimeNumbers, math_on_numbers
from torchkiln.frontend.training.paths import Label, MergedPaths, Path, Values

# A label is (PARAMETER, position), (GRADIENT, position), (STATE, position, key), (SETTING, name) or (UPDATES,).
PARAMETER, GRADIENT, STATE, SETTING, UPDATES = "parameter", "gradient", "state", "setting", "updates"
LOCATION = Location("optimizer", "<optimizer>")

_SCHEDULED = ("lr", "momentum", "betas", "weight_decay")
_IMPLEMENTATIONS = ("foreach", "fused", "capturable", "differentiable")  # they choose among ways to the same result
_FILLS = ("zeros", "ones", "full")
_COPIES = ("alias", "clone", "detach", "lift_fresh_copy")


@dataclass(frozen=True)
class Member:
    """A parameter as the trace sees it. `state` is what the optimizer is taken to hold for it at the first update."""

    group: int
    like: TensorValue
    state: dict[str, Any]


def changeable_settings(optimizer: torch.optim.Optimizer) -> dict[str, float]:
    """What schedulers change. One that is zero is not in use, and stays so."""
    groups = [{key: group[key] for key in _SCHEDULED if key in group} for group in optimizer.param_groups]
    return {name: value for name, value in numeric_settings(groups).items() if value > 0 or name.endswith(".lr")}


class _State(dict[str, Any]):
    """Notes the first tensor under each key as it is then, before the step changes it."""

    def __init__(self, items: dict[str, Any]) -> None:
        super().__init__(items)
        self.created: dict[str, TensorValue] = {}

    def __setitem__(self, key: str, value: Any) -> None:
        if key not in self and isinstance(value, Tensor):
            self.created[key] = current_recorder().value_of(value)
        super().__setitem__(key, value)


class TracedUpdate:
    """The new value of each parameter and of its state, for the first update and all later ones."""

    def __init__(self, optimizer: torch.optim.Optimizer, members: Sequence[Member], tracer: Tracer) -> None:
        self._optimizer, self._members, self._tracer = optimizer, members, tracer
        self._settings = changeable_settings(optimizer)
        self._numbers: set[Label] = set()  # state that is a Python number
        self.paths = MergedPaths()
        self.initial: dict[Label, Callable[[], Tensor]] = {}  # for state that starts as a constant
        self.positive: set[str] = set()
        given = {(STATE, at, key): x for at, member in enumerate(members) for key, x in member.state.items()}
        self._numbers.update(label for label, value in given.items() if not isinstance(value, Tensor))
        first = self._explore({label: TensorValue.like(as_tensor(value)) for label, value in given.items()})
        later = self._explore({label: value for label, value in first.items() if label[0] == STATE})
        self.outputs = later if first == later else self._by_count(first, later)
        if all(self.outputs[PARAMETER, at] is self.paths.inputs[PARAMETER, at] for at in range(len(members))):
            raise NotImplementedError("it changes no parameter")

    def _explore(self, state: Values) -> Values:
        return self.paths.explore(functools.partial(self._trace, state))

    def _by_count(self, first: Values, later: Values) -> Values:
        count = self.paths.inputs[UPDATES,] = TensorValue(torch.int64, ())
        aten = torch.ops.aten
        (is_first,) = self.paths.append(OpCall(aten.eq.Scalar, (count, 0), {}, [TensorValue(torch.bool, ())], LOCATION))
        (counted,) = self.paths.append(OpCall(aten.add.Tensor, (count, 1), {}, [count], LOCATION))
        return self.paths.choose(is_first, first, later) | {(UPDATES,): counted}

    def _trace(self, state: Values, answers: list[bool]) -> Path:
        inputs = {(kind, at): x.like for at, x in enumerate(self._members) for kind in (PARAMETER, GRADIENT)} | state
        groups = {str(member.group) for member in self._members}
        inputs |= {(SETTING, x): TensorValue(torch.float64, ()) for x in self._settings if x.split(".")[1] in groups}
        labels: list[Label] = []
        created: Values = {}
        tests: list[Tensor] = []

        def decide(test: Tensor) -> bool:
            tests.append(test)
            return len(tests) > len(answers) or answers[len(tests) - 1]

        def run(*tensors: Tensor) -> list[Tensor]:
            outputs = self._step(dict(zip(inputs, tensors, strict=True)), decide, created)
            labels.extend(outputs)
            return [*outputs.values(), *tests]

        graph, _ = self._tracer.trace(run, list(inputs.values()), LOCATION)
        bound = dict(zip(inputs, graph.inputs, strict=True))
        # State that starts as a constant is an input like any other. Mostly the first update then equals later ones.
        producers = {result: node for node in graph.nodes for result in node.results}
        replaced = {}
        for label, value in created.items():
            if value not in replaced and (make := _constant(value, producers)):
                self.initial[label] = make
                bound[label] = replaced[value] = TensorValue.like(value)
        graph.nodes = [node.with_operands(lambda value: replaced.get(value, value)) for node in graph.nodes]
        graph.outputs = map_values(lambda value: replaced.get(value, value), graph.outputs)
        simplify(graph, self._tracer.symbols)
        return Path(graph.nodes, bound, dict(zip(labels, graph.outputs)), graph.outputs[len(labels) :])

    def _step(self, tensors: dict[Any, Tensor], decide: Callable[[Tensor], bool], created: Values) -> dict[Any, Tensor]:
        parameters = [tensors[PARAMETER, at].requires_grad_() for at in range(len(self._members))]
        twin = self._twin(tensors, parameters)
        before = _bookkeeping(twin)
        with RunTimeNumbers(decide), math_on_numbers():
            twin.step()
        if changed := [name for name, value in _bookkeeping(twin).items() if before.get(name) != value]:
            raise NotImplementedError(f"it changes {changed[0]}; only what it keeps in its `state` can change")
        outputs: dict[Any, Tensor] = {}
        for at, parameter in enumerate(parameters):
            outputs[PARAMETER, at] = parameter
            state = twin.state[parameter]
            created.update(((STATE, at, key), value) for key, value in getattr(state, "created", {}).items())
            for key, value in state.items():
                if value is not None:
                    self._numbers.update([] if isinstance(value, Tensor) else [(STATE, at, key)])
                    outputs[STATE, at, key] = value.tensor if isinstance(value, Number) else as_tensor(value)
        return outputs

    def _twin(self, tensors: dict[Any, Tensor], parameters: list[Tensor]) -> Any:
        twin = object.__new__(type(self._optimizer))
        vars(twin).update({name: value for name, value in vars(self._optimizer).items() if name != "step"})
        twin.defaults = _plainest(twin.defaults)
        twin.state = collections.defaultdict(lambda: _State({}))
        groups = {member.group: self._group(member.group, tensors) for member in self._members}
        twin.param_groups = list(groups.values())
        for at, (member, parameter) in enumerate(zip(self._members, parameters, strict=True)):
            parameter.grad = tensors[GRADIENT, at]
            groups[member.group]["params"].append(parameter)
            held = {label: x for label, x in tensors.items() if label[:2] == (STATE, at)}
            if held:
                items = {label[2]: Number(x) if label in self._numbers else x for label, x in held.items()}
                twin.state[parameter] = _State(items)
        return twin

    def _group(self, index: int, tensors: dict[Any, Tensor]) -> dict[str, Any]:
        def setting(key: str, value: Any, position: int | None = None) -> Any:
            if isinstance(value, tuple | list):
                return tuple(setting(key, item, at) for at, item in enumerate(value))
            if (name := setting_name(index, key, position)) not in self._settings:
                return value
            tensor = tensors[SETTING, name]
            return Number(tensor) if key == "lr" else PositiveSetting(tensor, lambda: self.positive.add(name))

        group: dict[str, Any] = _plainest(self._optimizer.param_groups[index]) | {"params": []}
        return {key: setting(key, value) if key in _SCHEDULED else value for key, value in group.items()}


def as_tensor(value: Any) -> Tensor:
    if not isinstance(value, Tensor | int | float):
        raise NotImplementedError(f"its state holds a {type(value).__name__}, where only tensors and numbers can be")
    return value if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.float64)


def _plainest(settings: dict[str, Any]) -> dict[str, Any]:
    return settings | {key: False for key in _IMPLEMENTATIONS if key in settings}


def _bookkeeping(twin: Any) -> dict[str, Any]:
    """All that a step could change behind the back of the trace. What has no text of its own shows its address."""
    members = {f"its attribute {name}": x for name, x in vars(twin).items() if name not in ("state", "param_groups")}
    for group in twin.param_groups:
        members |= {f"the setting {key}": value for key, value in group.items() if key != "params"}
    members["a part of its state that is no parameter's"] = [key for key in twin.state if not isinstance(key, Tensor)]
    members["the state of Python's generator"] = hash(random.getstate())
    return {name: id(value) if isinstance(value, Tensor) else repr(value) for name, value in members.items()}


def _constant(value: TensorValue, producers: dict[Any, OpCall]) -> Callable[[], Tensor] | None:
    """A function that makes the tensor, if it depends on nothing but shapes."""
    if value.data is not None:
        return value.data.clone
    if (node := producers.get(value)) is None:
        return None
    name = torch_internals.base_name(node.op).removeprefix("new_").removesuffix("_like")
    if name in _COPIES:
        return _constant(node.args[0], producers)
    if name not in _FILLS:
        return None
    fill = node.named_arguments().get("fill_value", _FILLS.index(name))
    return functools.partial(torch.full, value.shape, fill, dtype=value.dtype)
