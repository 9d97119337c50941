"""Traces forward, backward and the optimizer's update as the methods `step` and `gradients`."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from torchkiln.errors import ExportError
from torchkiln.frontend import torch_internals
from torchkiln.frontend.assemble import Imported, assemble
from torchkiln.frontend.capture import custom_gradients
from torchkiln.frontend.capture.exporting import capture_program, describe
from torchkiln.frontend.tracing.graph import Location
from torchkiln.frontend.tracing.methods import HeldTensor, HeldTensors, trace_method
from torchkiln.frontend.tracing.tracer import current_recorder
from torchkiln.frontend.training.optimizers import Optimizer

Forward = Callable[[], list[Any]]


def import_training(
    model: Any,
    args: Any = None,
    kwargs: Any = None,
    dynamic_shapes: Any = None,
    *,
    supported: frozenset[str],
    optimizer: Any,
    max_grad_norm: float | None = None,
    max_grad_value: float | None = None,
    module_name: str = "module",
) -> Imported:
    """The two limits clip gradients as `clip_grad_value_` and then `clip_grad_norm_` do."""
    if not isinstance(model, torch.nn.Module):
        raise ExportError(f"export_training needs an nn.Module whose first result is the loss, got {describe(model)}")
    for name, limit in (("max_grad_norm", max_grad_norm), ("max_grad_value", max_grad_value)):
        if limit is not None and not (isinstance(limit, int | float) and 0 < limit <= math.inf):
            raise ExportError(f"{name} must be a positive number, got {limit!r}")
    model = torch_internals.uncompiled(model)
    held_tensors = HeldTensors()
    parameters = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if isinstance(tensor, Tensor):
            held = held_tensors.add(name, tensor, "parameter" if isinstance(tensor, torch.nn.Parameter) else "buffer")
            held.is_state = True
            if held.role == "parameter":
                parameters[tensor] = held
    trainable = [held for tensor, held in parameters.items() if tensor.requires_grad]
    trainer = _Trainer(trainable, Optimizer(optimizer, parameters, held_tensors), max_grad_norm, max_grad_value)

    with custom_gradients.preserving(model), torch.inference_mode(False), torch.enable_grad():
        program = capture_program(model, args, kwargs, dynamic_shapes, strict=False)
        # The fused attention kernel that PyTorch would pick has a backward op of its own.
        with sdpa_kernel(SDPBackend.MATH):
            step = trace_method("step", program, held_tensors, supported, trainer.step)
            gradients = trace_method("gradients", program, held_tensors, supported, trainer.gradients)
    gradients.discard_state_changes()
    return assemble([step, gradients], held_tensors, module_name)


@dataclass
class _Trainer:
    trainable: list[HeldTensor]
    optimizer: Optimizer
    max_norm: float | None
    max_value: float | None

    def _backward(
        self, forward: Forward, tensors: dict[HeldTensor, Tensor], wanted: list[HeldTensor]
    ) -> tuple[Tensor, Any]:
        for held in wanted:
            tensors[held].requires_grad_()
        loss = next(iter(forward()), None)
        if not isinstance(loss, Tensor) or not loss.is_floating_point() or loss.numel() != 1:
            raise ExportError(f"the model's first result must be the loss, a single number, but it is {describe(loss)}")
        if any(node.refusal for node in current_recorder().graph.nodes):
            return loss.detach(), [None] * len(wanted)  # The refusals are reported later, all at once.
        if not loss.requires_grad:
            raise ExportError("the loss depends on no parameter that the optimizer updates and that requires grad")
        try:
            with torch.autograd.set_multithreading_enabled(False):
                return loss.detach(), torch.autograd.grad(loss, [tensors[held] for held in wanted], allow_unused=True)
        except RuntimeError as error:
            raise ExportError(f"PyTorch cannot trace the model's backward pass: {error}") from error

    def gradients(self, forward: Forward, tensors: dict[HeldTensor, Tensor]) -> Any:
        loss, gradients = self._backward(forward, tensors, self.trainable)
        return loss, {held.names[0]: gradient for held, gradient in zip(self.trainable, gradients, strict=True)}

    def step(self, forward: Forward, tensors: dict[HeldTensor, Tensor]) -> Tensor:
        wanted = list(filter(self.optimizer.updates, self.trainable))
        loss, found = self._backward(forward, tensors, wanted)
        loss = loss.clone()
        recorder = current_recorder()
        recorder.location = Location("optimizer", "<optimizer>")

        def at(held: HeldTensor) -> None:
            recorder.location = Location(held.names[0], "<optimizer>")

        with torch.no_grad():
            gradients = {held: each for held, each in zip(wanted, found, strict=True) if each is not None}
            self.optimizer.step(self._clipped(gradients), tensors, at)
        return loss

    def _clipped(self, gradients: dict[HeldTensor, Tensor]) -> dict[HeldTensor, Tensor]:
        if self.max_value is not None:
            gradients = {held: each.clamp(-self.max_value, self.max_value) for held, each in gradients.items()}
        if self.max_norm is not None and gradients:
            norm = torch.linalg.vector_norm(torch.stack([torch.linalg.vector_norm(x) for x in gradients.values()]))
            scale = (self.max_norm / (norm + 1e-6)).clamp(max=1.0)
            gradients = {held: each * scale for held, each in gradients.items()}
        return gradients
