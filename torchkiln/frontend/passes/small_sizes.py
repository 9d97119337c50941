"""Finds out whether a trace also holds when a dynamic size is 0 or 1.

PyTorch traces as if every dynamic size were at least 2, so that `x[1]` needs no check and `x[:2]` has two rows. Each
distinct op is tried at the smaller sizes. Where it would fail or give another shape, those sizes are refused.
"""

from __future__ import annotations

import functools
import warnings
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import optimization_hint

from torchkiln.common.size_expressions import evaluate
from torchkiln.common.timing import timed
from torchkiln.frontend.isolation import PrivateDraws
from torchkiln.frontend.quick_shapes import is_pointwise
from torchkiln.frontend.torch_internals import depends_on_data
from torchkiln.frontend.tracing.graph import (
    SYMBOLIC,
    Graph,
    OpCall,
    TensorValue,
    fingerprint,
    leaves,
    map_leaves,
    type_of,
)
from torchkiln.frontend.tracing.symbols import Symbols

aten = torch.ops.aten

# Their shapes follow one rule at every size.
_UNIFORM = {aten.view, aten._unsafe_view, aten.permute, aten.transpose, aten.unsqueeze, aten.linear, aten._to_copy}
_UNIFORM |= {aten._native_batch_norm_legit_no_training}


@timed("small sizes")
def restrict_small_sizes(graph: Graph, symbols: Symbols) -> None:
    examples = {
        symbol: optimization_hint(symbols.shape_env.create_symintnode(symbol, hint=None))
        for symbol in symbols.mentioned_in([graph.inputs, [node.results for node in graph.nodes]])
        if symbol.is_integer and not depends_on_data(symbol)
    }
    if not examples:
        return
    distinct = {(node.op, fingerprint((node.args, node.kwargs), type_of)): node for node in graph.walk()}
    for node in filter(_may_differ, distinct.values()):
        mentioned = symbols.mentioned_in((node.args, node.kwargs, node.results))
        if not mentioned <= examples.keys():
            continue
        usual = {symbols.text(symbol): examples[symbol] for symbol in mentioned}
        for symbol in mentioned:
            for size in (1, 0):
                is_allowed = size >= symbols.least.get(symbol, 0) and symbols.shape_env.var_to_range[symbol].lower <= 2
                small = usual | {symbols.text(symbol): size}
                # Meta kernels are fast, but some refuse what eager takes.
                if is_allowed and not _holds(node, symbols, small, "meta") and _holds(node, symbols, usual, "meta"):
                    if not _holds(node, symbols, small, "cpu"):
                        symbols.least[symbol] = size + 1


def _may_differ(node: OpCall) -> bool:
    if isinstance(node.op, str) or node.refusal or not node.results:
        return False
    if "backward" in node.op.name():
        return False  # its forward op decides, and some of eager's backward kernels divide by an empty size
    return node.op.overloadpacket not in _UNIFORM and not (torch.Tag.pointwise in node.op.tags or is_pointwise(node.op))


@functools.lru_cache(1024)
def _value(size: int | str, *sizes: tuple[str, int]) -> int:
    return evaluate(size, dict(sizes))


def _holds(node: OpCall, symbols: Symbols, sizes: dict[str, int], device: str) -> bool:
    def shape(value: TensorValue) -> tuple[int, ...]:
        return tuple(_value(size, *sizes.items()) for size in symbols.shape(value))

    def concrete(leaf: Any) -> Any:
        if isinstance(leaf, TensorValue):
            return torch.zeros(shape(leaf), dtype=leaf.dtype, device=device)
        if isinstance(leaf, SYMBOLIC):
            return leaf.node.pytype(evaluate(symbols.size(leaf), sizes))
        return torch.device(device) if isinstance(leaf, torch.device) else leaf

    try:
        with warnings.catch_warnings(), PrivateDraws():
            warnings.simplefilter("ignore")
            results = leaves(node.op(*map_leaves(concrete, node.args), **map_leaves(concrete, node.kwargs)))
        pairs = zip(node.results, results, strict=True)
        return all(shape(traced) == actual.shape for traced, actual in pairs if isinstance(traced, TensorValue))
    except (RuntimeError, IndexError, ValueError, TypeError, ArithmeticError, AssertionError):
        return False
