"""Replaces each op that has no pattern by ops that have one."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torchkiln.frontend import torch_internals
from torchkiln.frontend.passes.simplify import remove_dead_code
from torchkiln.frontend.torch_internals import depends_on_data
from torchkiln.frontend.tracing.generator import random_bits
from torchkiln.frontend.tracing.graph import (
    SYMBOLIC,
    Graph,
    OpCall,
    TensorValue,
    fingerprint,
    leaves,
    map_values,
    type_of,
)
from torchkiln.frontend.tracing.registry import registered_for
from torchkiln.frontend.tracing.tracer import Tracer

_log = logging.getLogger(__name__)
_MAX_DEPTH = 40


class _Failure(Exception):
    """A decomposition does not lead to ops with patterns. `refusal` is set if no other should be tried."""

    def __init__(self, reason: str, refusal: bool = False) -> None:
        super().__init__(reason)
        self.refusal = refusal


class Decomposer:
    """Traces each decomposition once for each set of argument types, so that repeated layers cost almost nothing."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._expansions: dict[Any, Graph | None] = {}
        self._active: list[Any] = []

    def run(self, graph: Graph) -> None:
        """Ops that cannot be expanded stay as the user wrote them, so that the refusal names them."""
        used = graph.used_values()
        if graph.has_doubles is None:
            graph.has_doubles = _has_doubles(graph)

        def is_needed(result: Any) -> bool:
            sizes = self._tracer.symbols.mentioned_in(result)
            return not isinstance(result, TensorValue) or result in used or any(map(depends_on_data, sizes))

        def expand(node: OpCall, nodes: list[OpCall]) -> list[Any] | None:
            for subgraph in node.subgraphs:
                self.run(subgraph)
            if isinstance(node.op, str) or node.refusal:
                return None
            try:
                expansion = self._expansion(node, tuple(map(is_needed, node.results)))
            except _Failure as failure:
                if self._active:
                    raise
                node.refusal = str(failure)
                return None
            return None if expansion is None else expansion.inline(node.operands(), node.location, nodes)

        graph.rewrite(expand)

    def _expansion(self, node: OpCall, needed: tuple[bool, ...]) -> Graph | None:
        is_kept = self._tracer.has_pattern(node.op) or node.op is random_bits
        if is_kept and not registered_for(node.op):
            return None
        key = node.op, fingerprint((node.args, node.kwargs), type_of), needed
        if key in self._expansions:
            return self._expansions[key]
        if key in self._active or len(self._active) > _MAX_DEPTH:
            if is_kept:
                return None
            raise _Failure(f"{node.op} has no pattern")
        self._active.append(key)
        try:
            expansion = self._first_that_works(node, needed, is_kept)
        finally:
            self._active.pop()
        # A size that depends on data needs a symbol of its own each time.
        results = [each.results for each in expansion.walk()] if expansion else []
        if not any(map(depends_on_data, self._tracer.symbols.mentioned_in([results, node.results]))):
            self._expansions[key] = expansion
        return expansion

    def _first_that_works(self, node: OpCall, needed: tuple[bool, ...], is_kept: bool) -> Graph | None:
        ours = registered_for(node.op)
        failures = []
        for function in [*ours, *(() if is_kept else _pytorch_decompositions(node.op))]:
            try:
                graph = self._trace(function, node, needed, is_ours=function in ours)
                if graph is not None:
                    self.run(graph)
                    self._carry_symbols_over(node, graph)
                    return graph
            except _Failure as failure:
                if failure.refusal or function in ours:
                    raise
                failures.append(failure)
        if is_kept:
            return None
        raise failures[0] if failures else _Failure(f"{node.op} has no pattern and no decomposition")

    def _trace(
        self, function: Callable[..., Any], node: OpCall, needed: tuple[bool, ...], is_ours: bool
    ) -> Graph | None:
        def call(*tensors: torch.Tensor) -> Any:
            remaining = iter(tensors)
            args, kwargs = map_values(lambda _: next(remaining), (node.args, node.kwargs))
            results = function(*args, **kwargs)
            if results is NotImplemented or not node.results:
                return [results] if results is NotImplemented else []
            triples = zip(leaves(results), node.results, needed, strict=True)
            return [_conform(result, expected) if is_needed else None for result, expected, is_needed in triples]

        try:
            graph, _ = self._tracer.trace(call, list(node.operands()), node.location)
        except Exception as error:
            _log.debug("a decomposition of %s failed", node.op, exc_info=True)
            reason = str(error).strip().split("\n")[0]
            if not (is_ours and isinstance(error, NotImplementedError)):
                reason = f"the decomposition of {node.op} failed with {type(error).__name__}: {reason}"
            raise _Failure(reason, refusal=is_ours) from error
        if graph.outputs and graph.outputs[0] is NotImplemented:
            return None
        remove_dead_code(graph, self._tracer.symbols)
        return graph

    def _carry_symbols_over(self, node: OpCall, expansion: Graph) -> None:
        symbols = self._tracer.symbols
        known = symbols.mentioned_in((node.args, node.kwargs))
        for old, new in zip(node.results, expansion.outputs, strict=True):
            if new is None or old is None:
                continue
            pairs = zip(old.shape, new.shape, strict=True) if isinstance(old, TensorValue) else [(old, new)]
            for old_size, new_size in pairs:
                if isinstance(old_size, SYMBOLIC):
                    symbol, expression = symbols.expression(old_size), symbols.expression(new_size)
                    if symbol.is_Symbol and depends_on_data(symbol) and symbol not in known | expression.free_symbols:
                        symbols.define(symbol, expression)


def is_double(value: Any) -> bool:
    return isinstance(value, TensorValue) and value.dtype in (torch.float64, torch.complex128)


def _has_doubles(graph: Graph) -> bool:
    """A Python float that is returned travels as an f64 tensor, but is none of the model's."""
    made = (node.results for node in graph.walk() if node.op is not torch.ops.aten.scalar_tensor.default)
    read = (list(node.operands()) for node in graph.walk())
    constants = (
        value for value in graph.outputs if isinstance(value, TensorValue) and (value.shape or value.dtype.is_complex)
    )
    return any(map(is_double, leaves([*made, *read, *constants])))


def _conform(result: Any, expected: Any) -> Any:
    """The result of a decomposition, with the dtype that the op has."""
    if not isinstance(expected, TensorValue):
        return None if expected is None else result
    sizes = zip(result.shape, expected.shape, strict=False)
    if result.dim() != len(expected.shape) or any(type(a) is type(b) is int and a != b for a, b in sizes):
        raise ValueError(f"it gives shape {tuple(result.shape)} where the op gives {expected.shape}")
    return result.to(expected.dtype)


def _pytorch_decompositions(op: Any) -> Iterator[Callable[..., Any]]:
    if torch_internals.is_composite(op):
        yield op.decompose
    if torch.Tag.view_copy in op.tags and torch_internals.base_name(op).endswith("_copy"):
        view = getattr(
            getattr(torch.ops.aten, torch_internals.base_name(op).removesuffix("_copy"), None),
            torch_internals.overload_name(op),
            None,
        )
        if view is not None:
            yield view
    tables = torch_internals.decomposition_tables()
    yield from dict.fromkeys(table[op] for table in tables if op in table)
