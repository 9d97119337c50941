"""Runs a compiled model beside eager PyTorch, and finds the first layer at which they part."""

from __future__ import annotations

import bisect
import copy
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram

from torchkiln.errors import ExportError, UnsupportedError
from torchkiln.frontend.capture.containers import pack
from torchkiln.frontend.isolation import PrivateDraws, isolated
from torchkiln.frontend.proof.differences import Difference, difference
from torchkiln.frontend.torch_internals import pytree
from torchkiln.frontend.tracing.graph import Location
from torchkiln.frontend.tracing.locations import node_location
from torchkiln.frontend.tracing.structure import WithChanges
from torchkiln.runtime_bridge.artifact import Artifact
from torchkiln.runtime_bridge.module import load
from torchkiln.runtime_bridge.tensors import to_torch

CompileProbe = Callable[[torch.nn.Module, list[Any]], Artifact]


@dataclass(frozen=True)
class Divergence:
    op: str
    module_path: str
    source: str
    difference: Difference

    def __str__(self) -> str:
        where = f"{self.module_path or 'the top module'}, at {self.source}"
        return f"the first layer to diverge is {self.op} (in {where}), by {self.difference.max_error:.3g}"


@dataclass(frozen=True, repr=False)
class Comparison:
    results: tuple[Difference, ...]
    first_divergence: Divergence | None = None
    note: str = ""

    @property
    def ok(self) -> bool:
        return all(result.ok for result in self.results)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return "\n".join(str(line) for line in (*self.results, self.first_divergence, self.note) if line)


class WithGradients(torch.nn.Module):
    """In eager, what the `gradients` method of a training export returns."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *args: Any, **kwargs: Any) -> tuple[torch.Tensor, dict[str, torch.Tensor | None]]:
        trainable = {name: parameter for name, parameter in self.model.named_parameters() if parameter.requires_grad}
        with torch.enable_grad():
            loss = pytree.tree_leaves(pack(self.model(*args, **kwargs)))[0]
            return loss, dict(zip(trainable, torch.autograd.grad(loss, list(trainable.values()), allow_unused=True)))


def _own_copy(model: Any, args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
    """Copies all that a call might change. Parameters are large and are not changed."""
    shared = {id(parameter): parameter for parameter in (model.parameters() if model is not None else ())}
    args, kwargs = pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs))
    return copy.deepcopy((model, args, kwargs), shared)


def _eager(model: torch.nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
    model, args, kwargs = _own_copy(model, args, kwargs)
    with torch.no_grad(), isolated(), PrivateDraws():
        return model(*args, **kwargs), (args, kwargs)


def _values(nest: Any) -> list[tuple[str, Any]]:
    leaves = pytree.tree_flatten_with_path(pack(nest))[0]
    return [(pytree.keystr(path), leaf) for path, leaf in leaves if isinstance(leaf, torch.Tensor | int | float)]


def compare(
    model: Any,
    program: ExportedProgram,
    artifact: Artifact,
    weights: Any,
    method: str,
    args: Any,
    kwargs: Any,
    tolerance: float | None,
    compile_probe: CompileProbe,
) -> Comparison:
    args, kwargs = pytree.tree_map(lambda x: to_torch(x.copy()) if type(x).__name__ == "ndarray" else x, (args, kwargs))
    _, our_args, our_kwargs = _own_copy(None, args, kwargs)
    run = load(artifact, weights=weights)[method]
    actual = _values(run(*our_args, **our_kwargs))
    if isinstance(model, torch.nn.Module):  # Only the model itself can show a fault of the capture.
        expected, their_arguments = _eager(model, args, kwargs)
    else:
        expected, their_arguments = _eager(program.module(), *pack((args, kwargs)))
    if isinstance(expected, WithChanges):
        expected = expected.result
    results = [
        difference(f"result{name}", ours, theirs, tolerance)
        for (_, ours), (name, theirs) in zip(actual, _values(expected), strict=True)
    ]
    if run.signature.mutated_inputs:
        pairs = zip(_values((our_args, our_kwargs)), _values(their_arguments), strict=True)
        results += [difference(f"arguments{name}", ours, theirs, tolerance) for (_, ours), (name, theirs) in pairs]
    if all(result.ok for result in results):
        return Comparison(tuple(results))
    try:
        divergence = _first_divergence(
            program, compile_probe, pytree.tree_leaves(pack((args, _ordered(program, kwargs)))), tolerance
        )
    except (ExportError, UnsupportedError) as error:
        return Comparison(tuple(results), note=f"the layers could not be compared one by one: {error}")
    note = ""
    if any(entry.role == "generator" for entry in artifact.metadata.signature.state):
        note = "the model draws random numbers, and the compiled model's generator is not PyTorch's"
    elif divergence is None:
        note = (
            "every layer of the forward pass agrees with the captured graph. The model may have changed since the "
            "export, or do something that torch.export cannot see; or the fault needs dynamic shapes or gradients"
        )
    return Comparison(tuple(results), divergence, note)


def _ordered(program: ExportedProgram, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Keyword arguments in the order of the program's inputs."""
    names = program.module_call_graph[0].signature.forward_arg_names or []
    return {name: kwargs[name] for name in [*names, *kwargs] if name in kwargs}


class _Probe(torch.nn.Module):
    """Runs a captured graph as far as the named nodes, and returns their values."""

    def __init__(self, captured: torch.fx.GraphModule, names: Sequence[str]) -> None:
        super().__init__()
        self.captured = captured
        self.names = set(names)

    def forward(self, *inputs: Any) -> list[torch.Tensor]:
        interpreter = torch.fx.Interpreter(self.captured, garbage_collect_values=False)
        interpreter.args_iter = iter(inputs)
        values: list[torch.Tensor] = []
        for node in self.captured.graph.nodes:
            if len(values) == len(self.names):
                break
            interpreter.env[node] = interpreter.run_node(node)
            if node.name in self.names:
                values.append(interpreter.env[node].clone())  # a later op may change it in place
        return values


def _first_divergence(
    program: ExportedProgram, compile_probe: CompileProbe, inputs: list[Any], tolerance: float | None
) -> Divergence | None:
    captured = program.module(check_guards=False)
    nodes = [node for node in captured.graph.nodes if _is_layer(node)]

    def differences(chosen: Sequence[torch.fx.Node]) -> list[Difference]:
        probe = _Probe(captured, [node.name for node in chosen])
        with warnings.catch_warnings(action="ignore"):
            compiled = compile_probe(probe, inputs)
        actual = load(compiled)(*_own_copy(None, inputs, {})[1])
        triples = zip(chosen, actual, _eager(probe, inputs, {})[0], strict=True)
        return [difference(node.name, ours, theirs, tolerance) for node, ours, theirs in triples]

    found = (
        next(((node, each) for node, each in zip(nodes, differences(nodes)) if not each.ok), None) if nodes else None
    )
    if found is None:
        # Returning every layer prevents fusion. Prefixes of the model keep it.
        index = bisect.bisect_left(nodes, True, key=lambda node: not differences([node])[0].ok)
        if index == len(nodes):
            return None
        found = nodes[index], differences([nodes[index]])[0]
    node, first = found
    location = node_location(node, Location())
    return Divergence(str(node.target), location.module_path, str(location), first)


def _is_layer(node: torch.fx.Node) -> bool:
    is_uninitialized = "empty" in str(node.target)
    return node.op == "call_function" and isinstance(node.meta.get("val"), torch.Tensor) and not is_uninitialized
