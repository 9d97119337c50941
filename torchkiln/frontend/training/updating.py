"""The methods that take the outputs of `gradients` and change state: the model's own changes, and the update."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from torchkiln.common.training import COMMIT, UPDATE
from torchkiln.frontend.torch_internals import FakeTensorMode
from torchkiln.frontend.tracing import structure
from torchkiln.frontend.tracing.graph import TensorValue
from torchkiln.frontend.tracing.methods import HeldTensor, HeldTensors, TracedMethod
from torchkiln.frontend.tracing.tracer import Tracer
from torchkiln.frontend.training.optimizer_trace import LOCATION
from torchkiln.frontend.training.optimizers import HeldValues, Optimizer


@dataclass(frozen=True)
class Clipping:
    max_value: float | None
    max_norm: float | None

    def __call__(self, *given: Tensor) -> list[Tensor]:
        gradients = [x if self.max_value is None else x.clamp(-self.max_value, self.max_value) for x in given]
        if self.max_norm is None or not gradients:
            return gradients
        norm = torch.linalg.vector_norm(torch.stack([torch.linalg.vector_norm(each) for each in gradients]))
        scale = (self.max_norm / (norm + 1e-6)).clamp(max=1.0)
        return [each * scale for each in gradients]


def new_tracer(supported: frozenset[str]) -> Tracer:
    return Tracer(FakeTensorMode(shape_env=ShapeEnv()), supported)


def update_method(
    backward: TracedMethod,
    gradients: Mapping[HeldTensor, str],
    clipping: Clipping,
    optimizer: Optimizer,
    held_tensors: HeldTensors,
) -> TracedMethod:
    method = _method(UPDATE, backward, gradients, [held for held in held_tensors if held.is_state])
    graph, count = method.graph, len(gradients)
    clip, _ = method.tracer.trace(clipping, graph.inputs[:count], LOCATION)
    clipped = dict(zip(gradients, clip.inline(graph.inputs[:count], LOCATION, graph.nodes), strict=True))
    _write(method, optimizer.update(clipped, dict(zip(method.held, graph.inputs[count:], strict=True)), graph.nodes))
    return method


def commit_method(backward: TracedMethod, changes: Mapping[HeldTensor, str]) -> TracedMethod:
    method = _method(COMMIT, backward, changes, list(changes))
    _write(method, dict(zip(changes, method.graph.inputs, strict=False)))
    return method


def _method(
    name: str, backward: TracedMethod, inputs: Mapping[HeldTensor, str], held: list[HeldTensor]
) -> TracedMethod:
    """Each input is named as an output of `backward`, and has the type of a held tensor."""
    method = TracedMethod(name, backward.program, new_tracer(backward.tracer.supported), held=held)
    method.input_names, method.positional = list(inputs.values()), len(inputs)
    method.arguments = {each: {"kind": "tensor", "index": at} for at, each in enumerate(method.input_names)}
    method.result = structure.constant(None)
    method.graph.inputs = [TensorValue.like(each.tensor) for each in (*inputs, *held)]
    return method


def _write(method: TracedMethod, values: HeldValues) -> None:
    positions = {held: position for position, held in enumerate(method.held, len(method.input_names))}
    method.changed = [positions[held] for held in values]
    method.graph.outputs = list(values.values())
    for held in values:
        held.is_changed = True
