"""Traces the model once more, in eval mode, as the method `evaluate`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import nn
from torch.export import ExportedProgram

from torchkiln.common.training import EVALUATE
from torchkiln.errors import ExportError
from torchkiln.frontend.proof.differences import is_equal
from torchkiln.frontend.tracing.methods import HeldTensors, TracedMethod, trace_method


def trace_evaluation(
    model: nn.Module, capture: Callable[[], ExportedProgram], held_tensors: HeldTensors, supported: frozenset[str]
) -> TracedMethod:
    buffers = set(model.buffers())
    attributes = [x for x in held_tensors if x.role == "transient" and x.is_changed and x.tensor not in buffers]
    with _in_eval_mode(model, held_tensors), torch.inference_mode(False), torch.no_grad():
        method = trace_method(EVALUATE, capture(), held_tensors, supported)
    # An attribute that is None until the first step would be None for ever in this trace.
    used, values = method.graph.used_values(), method.graph.inputs[len(method.input_names) :]
    for held, value in zip(method.held, values, strict=True):
        if held in attributes and value not in used:
            raise ExportError(f"training assigns the attribute {held.names[0]}; make it a buffer")
    return method


@contextlib.contextmanager
def _in_eval_mode(model: nn.Module, held_tensors: HeldTensors) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    if any(isinstance(module, torch.fx.GraphModule) and "train" in vars(module) for module in modes):
        raise ExportError("the model holds an exported graph, whose mode was fixed when it was exported")
    # Some layers merge an adapter into their weights when they leave training mode.
    has_own_way = any(type(module).train is not nn.Module.train for module in modes)
    before = {held: held.tensor.detach().clone() for held in held_tensors if has_own_way and held.role == "parameter"}
    changed = []
    try:
        model.eval()
        changed = [held for held, copy in before.items() if not is_equal(held.tensor, copy)]
        if changed:
            raise ExportError(f"the model's eval() changes {changed[0].names[0]}")
        before.clear()
        yield
    finally:
        for module, mode in modes.items():  # parents come first
            if module.training != mode:
                module.train(mode)
        for held in changed:
            held.tensor.detach().copy_(before[held])
