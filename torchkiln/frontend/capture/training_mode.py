"""Warns when a model is exported in training mode and that changes what it computes."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterable
from typing import Any

import torch
from torch.export import ExportedProgram

from torchkiln.frontend.torch_internals import OpOverload, schema
from torchkiln.frontend.tracing.locations import warn


def warn_if_training(model: Any, programs: Iterable[ExportedProgram]) -> None:
    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    if any(module.training and _reads_mode(module.__class__) for module in modules) or any(map(_trains, programs)):
        warn(
            "the model is in training mode, and is compiled that way: dropout is active and batch norms update their "
            "statistics, as in eager. For inference, call model.eval() before exporting."
        )


@functools.lru_cache(maxsize=1024)
def _reads_mode(cls: type) -> bool:
    own = [base for base in cls.__mro__ if base not in (torch.nn.Module, torch.fx.GraphModule)]
    functions = [member for base in own for member in vars(base).values() if inspect.isfunction(member)]
    forwards = [function for function in map(inspect.unwrap, functions) if "forward" in function.__name__]
    return any("training" in function.__code__.co_names for function in forwards if inspect.isfunction(function))


def _trains(program: ExportedProgram) -> bool:
    for node in program.graph.nodes:
        if isinstance(node.target, OpOverload) and node.target.namespace == "aten":
            names = (argument.name for argument in schema(node.target).arguments)
            given = dict(zip(names, node.args, strict=False))
            drops = given.get("train") and (given.get("p") or given.get("dropout"))
            if drops or (given.get("training") and given.get("running_mean") is not None):
                return True
    return False
