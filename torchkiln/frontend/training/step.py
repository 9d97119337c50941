"""Joins a model's backward pass, its optimizer's update and its evaluation into one module."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torchkiln.common.signature import Method
from torchkiln.common.training import ACCUMULATE, COMMIT, EVALUATE, GRADIENTS, STEP, UPDATE, TrainingPlan
from torchkiln.errors import ExportError
from torchkiln.frontend import torch_internals
from torchkiln.frontend.assemble import Imported, import_methods, optimize
from torchkiln.frontend.capture.exporting import capture_program, describe
from torchkiln.frontend.proof.reference import Reference, reference_for
from torchkiln.frontend.proof.running import GRADIENT
from torchkiln.frontend.tracing.methods import HeldTensor, HeldTensors, TracedMethod
from torchkiln.frontend.training.backward import Backward
from torchkiln.frontend.training.evaluation import trace_evaluation
from torchkiln.frontend.training.optimizers import Optimizer, listed_parameters
from torchkiln.frontend.training.update_reference import UpdateReference
from torchkiln.frontend.training.updating import Clipping, commit_method, new_tracer, update_method

_OF_THE_MODEL = ("parameter", "buffer", "transient")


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
    evaluate: bool = True,
    keep_results: bool = False,
    verify: bool = True,
    module_name: str = "module",
) -> tuple[Imported, TrainingPlan]:
    """The two limits clip gradients as `clip_grad_value_` and then `clip_grad_norm_` do."""
    if not isinstance(model, torch.nn.Module):
        raise ExportError(f"export_training needs an nn.Module whose first result is the loss, got {describe(model)}")
    for name, limit in (("max_grad_norm", max_grad_norm), ("max_grad_value", max_grad_value)):
        if limit is not None and not (isinstance(limit, int | float) and 0 < limit <= math.inf):
            raise ExportError(f"{name} must be a positive number, got {limit!r}")
    model = torch_internals.uncompiled(model)
    held_tensors, plan = HeldTensors(), TrainingPlan()
    parameters = _hold_as_state(model, held_tensors)
    listed = listed_parameters(optimizer, parameters)

    def capture(gradients: bool) -> torch.export.ExportedProgram:
        return capture_program(model, args, kwargs, dynamic_shapes, strict=False, verify=verify, gradients=gradients)

    trainable = [held for tensor, held in parameters.items() if tensor.requires_grad]
    backward = Backward(model, lambda: capture(True), trainable, held_tensors, supported, keep_results)
    gradients = {
        each.held: backward.gradient_names[each.held] for each in listed if each.held in backward.gradient_names
    }
    if not gradients and not backward.is_refused:
        raise ExportError("the loss depends on no parameter that the optimizer updates and that requires grad")
    with torch.inference_mode(False), torch.autocast("cpu", enabled=False):
        traced = Optimizer(optimizer, listed, gradients, held_tensors, new_tracer(supported))
        clipping = Clipping(max_grad_value, max_grad_norm)
        methods = [backward.method, update_method(backward.method, gradients, clipping, traced, held_tensors)]
    traced.describe(plan)
    try:
        if not evaluate:
            raise ExportError("it was exported with evaluate=False")
        methods.append(trace_evaluation(model, lambda: capture(False), held_tensors, supported))
    except ExportError as error:
        plan.no_evaluation = str(error)
    optimize(methods, held_tensors)
    if changes := backward.finish():
        methods.append(commit_method(backward.method, changes))
    references = _references(backward, changes, methods) if verify else []
    if (
        verify
        and gradients
        and not backward.is_refused
        and not any(held.role == "generator" for held in methods[1].held)
    ):
        with torch.inference_mode(False), torch.autocast("cpu", enabled=False):
            references.append(UpdateReference(optimizer, list(gradients), clipping, traced.is_pytorchs))
    plan.results = backward.results
    plan.frozen = [x.names[0] for x in held_tensors if x.role in _OF_THE_MODEL and x.is_state and not x.is_changed]
    return _with_steps(import_methods(methods, held_tensors, module_name, references), backward.result_count), plan


def _references(
    backward: Backward, changes: Mapping[HeldTensor, str], methods: Sequence[TracedMethod]
) -> list[Reference]:
    """Of `gradients`, whose outputs include the new values of buffers, and of `evaluate`."""
    indices = {name: index for index, name in enumerate(backward.method.output_names)}
    outputs = {indices[name]: GRADIENT.format(held.names[0]) for held, name in backward.gradient_names.items()}
    outputs |= {indices[name]: held.names[0] for held, name in changes.items()}
    evaluations = [reference for each in methods if each.name == EVALUATE for reference in reference_for(each)]
    return [*reference_for(backward.method, outputs), *evaluations]


def _hold_as_state(model: torch.nn.Module, held_tensors: HeldTensors) -> dict[Tensor, HeldTensor]:
    """Even frozen weights are, so that they can be replaced, and that one copy serves forward and backward."""
    parameters = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if torch_internals.is_traceable_wrapper_subclass(tensor):
            if tensor.requires_grad:
                raise ExportError(f"{name} is a {type(tensor).__name__}, which cannot be trained; freeze it")
            for part in tensor.__tensor_flatten__()[0]:
                if not torch_internals.is_traceable_wrapper_subclass(inner := getattr(tensor, part)):
                    held_tensors.add(f"{name}.{part}", inner, "transient").is_state = True
        elif isinstance(tensor, Tensor):
            held = held_tensors.add(name, tensor, "parameter" if isinstance(tensor, torch.nn.Parameter) else "buffer")
            held.is_state = True
            if held.role == "parameter":
                parameters[tensor] = held
    return parameters


def _with_steps(imported: Imported, result_count: int) -> Imported:
    """Adds the methods that the runtime makes of the compiled ones."""
    methods = {method.name: method for method in imported.signature.methods}

    def made_of(name: str, *parts: str) -> Method:
        backward = methods[GRADIENTS]
        return dataclasses.replace(
            backward,
            name=name,
            result=backward.result["items"][0],
            outputs=backward.outputs[:result_count],
            parts=tuple(part for part in parts if part in methods),
        )

    every = made_of(STEP, GRADIENTS, COMMIT, UPDATE), made_of(ACCUMULATE, GRADIENTS, COMMIT), *methods.values()
    return dataclasses.replace(imported, signature=dataclasses.replace(imported.signature, methods=every))
