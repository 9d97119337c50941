"""The updates of torch.optim's SGD, Adam and AdamW, as functions of held tensors."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchkiln.errors import ExportError
from torchkiln.frontend import torch_internals
from torchkiln.frontend.tracing.methods import HeldTensor, HeldTensors


class Optimizer:
    """Takes over an optimizer's settings and its state so far, and leaves the original alone."""

    def __init__(self, optimizer: Any, parameters: dict[Tensor, HeldTensor], held_tensors: HeldTensors) -> None:
        step = inspect.unwrap(getattr(type(optimizer), "step", len))
        self._is_sgd = step is inspect.unwrap(torch.optim.SGD.step)
        if not self._is_sgd and step is not inspect.unwrap(torch.optim.Adam.step):
            name = optimizer.__name__ + " itself" if isinstance(optimizer, type) else type(optimizer).__name__
            raise ExportError(f"optimizer must be an instance of torch.optim.SGD, Adam or AdamW, got {name}")
        if torch_internals.has_step_hooks(optimizer):
            raise ExportError("the optimizer has step hooks, which a compiled step cannot run")
        self._held_tensors = held_tensors
        self._groups = optimizer.param_groups
        self._rates = [
            self._hold(
                f"param_groups.{index}.lr", torch.tensor(float(group["lr"]), dtype=torch.float64), "hyperparameter"
            )
            for index, group in enumerate(self._groups)
        ]
        self._counters: dict[int, HeldTensor] = {}  # Parameters that have taken equally many steps share one.
        self._members: dict[HeldTensor, tuple[int, dict[str, HeldTensor]]] = {}  # each one's group and state
        for index, group in enumerate(self._groups):
            for position, parameter in enumerate(group["params"]):
                if parameter not in parameters:
                    raise ExportError(
                        f"the optimizer's parameter {position} of group {index}, of shape {tuple(parameter.shape)}, "
                        "is not one of the model's; make the optimizer from this model's parameters"
                    )
                if parameter.requires_grad:
                    held = parameters[parameter]
                    self._members[held] = index, self._state(held, group, optimizer.state.get(parameter, {}))

    def _hold(self, name: str, tensor: Tensor, role: str = "optimizer") -> HeldTensor:
        held = self._held_tensors.add(name, tensor, role)
        held.is_state = True
        return held

    def _state(self, held: HeldTensor, group: dict[str, Any], so_far: dict[str, Any]) -> dict[str, HeldTensor]:
        if self._is_sgd:
            keys = ["momentum_buffer"] if group["momentum"] else []
            steps = int(so_far.get("momentum_buffer") is not None) if keys and group["dampening"] else None
        else:
            if held.tensor.is_complex():
                raise ExportError(f"{held.names[0]} is complex, which the compiled Adam does not support")
            keys = ["exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if group["amsgrad"] else [])]
            steps = int(so_far.get("step", 0))
        state = {}
        for key in keys:
            value = torch.zeros_like(held.tensor) if so_far.get(key) is None else so_far[key]
            state[key] = self._hold(f"optimizer.{held.names[0]}.{key}", value.detach())
        if steps is not None:
            if steps not in self._counters:
                self._counters[steps] = self._hold(f"optimizer.step.{len(self._counters)}", torch.tensor(steps))
            state["step"] = self._counters[steps]
        return state

    def updates(self, held: HeldTensor) -> bool:
        return held in self._members

    def step(
        self, gradients: dict[HeldTensor, Tensor], tensors: dict[HeldTensor, Tensor], at: Callable[[HeldTensor], None]
    ) -> None:
        """Changes `tensors` in place. `at` is told whose update comes next."""
        for counter in self._counters.values():
            tensors[counter].add_(1)
        corrections = functools.cache(lambda index, counter: self._corrections(index, tensors[counter], tensors))
        for held, gradient in gradients.items():
            at(held)
            index, state = self._members[held]
            group, rate, weight = self._groups[index], tensors[self._rates[index]], tensors[held]
            gradient = -gradient if group["maximize"] else gradient
            decay = float(group["weight_decay"])
            if decay and group.get("decoupled_weight_decay"):
                weight.mul_(1 - rate * decay)
            elif decay:
                gradient = gradient.add(weight, alpha=decay)
            current = {key: tensors[each] for key, each in state.items()}
            if self._is_sgd:
                weight.sub_(rate * _sgd_direction(gradient, current, group))
            else:
                step_size, spread = corrections(index, state["step"])
                weight.sub_(step_size * _adam_direction(gradient, current, group, spread))

    def _corrections(self, index: int, step: Tensor, tensors: dict[HeldTensor, Tensor]) -> tuple[Tensor, Tensor]:
        """Adam's step size and the correction of its spread, in double precision as in eager."""
        first, second = (1 - float(beta) ** step.double() for beta in self._groups[index]["betas"])
        return tensors[self._rates[index]] / first, second.sqrt()


def _sgd_direction(gradient: Tensor, state: dict[str, Tensor], group: dict[str, Any]) -> Tensor:
    if not state:
        return gradient
    momentum, velocity = float(group["momentum"]), state["momentum_buffer"]
    velocity.mul_(momentum).add_(gradient, alpha=1 - group["dampening"])
    if "step" in state:  # The first gradient is not damped.
        velocity.copy_(torch.where(state["step"] == 1, gradient, velocity))
    return gradient.add(velocity, alpha=momentum) if group["nesterov"] else velocity


def _adam_direction(gradient: Tensor, state: dict[str, Tensor], group: dict[str, Any], spread: Tensor) -> Tensor:
    first, second = map(float, group["betas"])
    mean, square = state["exp_avg"], state["exp_avg_sq"]
    mean.lerp_(gradient, 1 - first)
    square.mul_(second).addcmul_(gradient, gradient, value=1 - second)
    if group["amsgrad"]:
        square = state["max_exp_avg_sq"].copy_(torch.maximum(state["max_exp_avg_sq"], square))
    return mean / (square.sqrt() / spread + group["eps"])
