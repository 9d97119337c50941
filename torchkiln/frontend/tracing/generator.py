"""The random generator. Its state is a seed and a counter; a draw is a hash of both and an element's position."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import torch

from torchkiln.frontend.tracing.graph import COND, SYMBOLIC, Graph, OpCall, TensorValue
from torchkiln.frontend.tracing.tracer import Tracer

_library = torch.library.Library("torchkiln", "FRAGMENT")
_library.define("random_bits(SymInt[] size) -> Tensor", tags=[torch.Tag.nondeterministic_seeded])
torch.library.register_fake("torchkiln::random_bits", lambda size: torch.empty(size, dtype=torch.int32), lib=_library)
random_bits = torch.ops.torchkiln.random_bits.default


def initial_state() -> torch.Tensor:
    return torch.tensor([torch.initial_seed() % 2**63, 0])


def draws(graph: Graph) -> bool:
    return any(node.op is random_bits for node in graph.walk())


def outputs_following(graph: Graph, sources: Iterable[TensorValue]) -> list[bool]:
    """For each output, whether it may depend on these inputs."""
    reached, has_reached_a_size = set(sources), False
    for node in graph.nodes if reached else ():
        if has_reached_a_size or not reached.isdisjoint(node.operands()):
            reached.update(result for result in node.results if isinstance(result, TensorValue))
            has_reached_a_size |= any(isinstance(result, SYMBOLIC) for result in node.results)
    return [output in reached for output in graph.outputs]


def _scramble(x: torch.Tensor, *steps: int) -> torch.Tensor:
    """Alternates between folding the high bits into the low ones, and multiplying."""
    width = 8 * x.itemsize
    for index, step in enumerate(steps):
        x = x * _signed(step, width) if index % 2 else x ^ ((x >> step) & (2 ** (width - step) - 1))
    return x


def _signed(number: int, width: int) -> int:
    return number - 2**width if number >= 2 ** (width - 1) else number


def _mix64(x: torch.Tensor) -> torch.Tensor:
    """The finalizer of SplitMix64."""
    return _scramble(x, 30, 0xBF58476D1CE4E5B9, 27, 0x94D049BB133111EB, 31)


def _mix32(x: torch.Tensor) -> torch.Tensor:
    """The finalizer of MurmurHash3. Work on each element is 32 bits wide, which every vector unit multiplies."""
    return _scramble(x, 16, 0x85EBCA6B, 13, 0xC2B2AE35, 16)


def _keys(state: torch.Tensor, count: int) -> tuple[torch.Tensor, ...]:
    """Two words for each of the next `count` draws, and the state after them."""
    keys = _mix64(_mix64(state[0]) + (state[1] + torch.arange(1, count + 1)) * _signed(0x9E3779B97F4A7C15, 64))
    return keys.int(), (keys >> 32).int(), state + torch.tensor([0, count])


def _bits(low: torch.Tensor, high: torch.Tensor, draw: int, size: Any) -> torch.Tensor:
    positions = torch.arange(math.prod(size), dtype=torch.int32).view(size)
    return _mix32(_mix32(positions + low[draw]) ^ high[draw])


def thread_generator(graph: Graph, tracer: Tracer, position: int | None = None) -> None:
    """Gives `graph` the generator's state as an input at `position` (or last), and its new value as the last output."""
    state = TensorValue(torch.int64, (2,))
    graph.inputs.insert(len(graph.inputs) if position is None else position, state)
    sites = [node for node in graph.nodes if node.op is random_bits]
    words: list[TensorValue] = []
    drawn = 0

    def apply(function: Any, operands: list[TensorValue], node: OpCall, nodes: list[OpCall]) -> list[TensorValue]:
        return tracer.trace(function, operands, node.location)[0].inline(operands, node.location, nodes)

    def visit(node: OpCall, nodes: list[OpCall]) -> list[Any] | None:
        nonlocal state, drawn
        if node.op is random_bits:
            if not words:
                *words[:], state = apply(lambda current: _keys(current, len(sites)), [state], node, nodes)
            drawn += 1
            return apply(lambda low, high: _bits(low, high, drawn - 1, node.args[0]), words, node, nodes)
        if any(map(draws, node.subgraphs)):
            # A branch takes it last. A loop carries it after its own values.
            index = len(node.args) if node.op == COND else len(node.results)
            if node.op != COND:  # The condition cannot advance the state, so the body skips what it has drawn.
                node.subgraphs[1].nodes[:0] = [
                    OpCall(random_bits, ([],), {}, [TensorValue(torch.int32, ())], node.location)
                    for each in node.subgraphs[0].walk()
                    if each.op is random_bits
                ]
            for subgraph in node.subgraphs:
                thread_generator(subgraph, tracer, None if node.op == COND else index)
            if node.op != COND:
                node.subgraphs[0].outputs.pop()
            node.args = (*node.args[:index], state, *node.args[index:])
            state = TensorValue.like(state)
            node.results = [*node.results, state]
        return None

    graph.rewrite(visit)
    graph.outputs.append(state)
