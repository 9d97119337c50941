"""Ops that keep in a captured graph what torch.export would drop. Each does what the model did when it is run."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from torchkiln.frontend import torch_internals

_library = torch.library.Library("torchkiln", "FRAGMENT")
_postponed: contextvars.ContextVar[list[tuple[Tensor, Tensor]] | None] = contextvars.ContextVar(
    "postponed", default=None
)
MEANINGS: dict[Any, Callable[..., Any]] = {}


def _marker(signature: str) -> Callable[[Callable[..., Any]], Any]:
    def define(meaning: Callable[..., Any]) -> Any:
        name = _library.define(meaning.__name__ + signature)
        _library.impl(name, meaning, "CompositeImplicitAutograd")
        op = getattr(torch.ops.torchkiln, name).default
        MEANINGS[op] = meaning
        return op

    return define


@contextlib.contextmanager
def assignments_last() -> Iterator[None]:
    """An assignment leaves the old tensor as it was, and a backward pass may still need that."""
    postponed: list[tuple[Tensor, Tensor]] = []
    token = _postponed.set(postponed)
    try:
        yield
    finally:
        _postponed.reset(token)
    for target, value in postponed:
        MEANINGS[assign](target, value)


@contextlib.contextmanager
def requires_grad_kept(tensors: Iterable[Any]) -> Iterator[None]:
    """A parameter that the model leaves frozen is still one that a backward pass is asked about."""
    wanted = [tensor for tensor in tensors if isinstance(tensor, Tensor) and tensor.requires_grad and tensor.is_leaf]
    yield
    for tensor in wanted:
        tensor.requires_grad_()


@_marker("(Tensor(a!) target, Tensor value) -> ()")
def assign(target: Tensor, value: Tensor) -> None:
    """`self.target = value`."""
    if (postponed := _postponed.get()) is not None:
        postponed.append((target, value))
    elif not torch.compiler.is_exporting():
        with torch.no_grad():
            target.copy_(value)


@_marker("(Tensor(a) tensor) -> Tensor(a)")
def get_data(tensor: Tensor) -> Tensor:
    """Unlike `detach`, it may be changed even if a backward pass will read it."""
    return tensor.data


@_marker("(Tensor(a!) tensor, Tensor value) -> ()")
def set_data(tensor: Tensor, value: Tensor) -> None:
    """`tensor.data = value`."""
    if isinstance(tensor, torch_internals.FunctionalTensor):
        torch_internals.set_functional_data(tensor, value)
    elif isinstance(tensor, torch_internals.FakeTensor) or not torch.compiler.is_exporting():
        tensor.data = value


@_marker("(Tensor tensor, bool wanted) -> ()")
def set_requires_grad(tensor: Tensor, wanted: bool) -> None:
    tensor.requires_grad_(wanted)


@_marker("(Tensor[] outputs, Tensor[] inputs, Tensor?[] weights, bool create_graph) -> Tensor[]")
def gradients(outputs: list[Tensor], inputs: list[Tensor], weights: list[Any], create_graph: bool) -> list[Tensor]:
    """`torch.autograd.grad`, of inputs that the outputs all depend on."""
    with torch.autograd.set_multithreading_enabled(False):
        return list(torch.autograd.grad(outputs, inputs, weights, retain_graph=True, create_graph=create_graph))


def differentiates(module: torch.fx.GraphModule) -> bool:
    graphs = (each.graph for each in module.modules() if isinstance(each, torch.fx.GraphModule))
    return any(graph.find_nodes(op="call_function", target=gradients) for graph in graphs)
