"""Makes a graph smaller without changing its results: folds constants, merges repeats and removes dead code."""

from __future__ import annotations

import math
import re
from collections import Counter
from typing import Any

import torch

from torchkiln.common.timing import timed
from torchkiln.frontend import torch_internals
from torchkiln.frontend.torch_internals import depends_on_data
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
from torchkiln.frontend.tracing.symbols import Symbols

aten = torch.ops.aten

# A folded result may be this large even if what it is made from is smaller.
_SMALL_BYTES = 1 << 16
# Or this large, if computing it costs more than reading it, as for interpolated or gathered position tables.
_COSTLY_BYTES = 8 << 20
_CHEAP = re.compile(
    r"(new_)?(empty|full|zeros|ones).*|arange|eye|tri[lu]|repeat|constant_pad_nd|cat|fill|copy|_to_copy|where|masked_fill"
    r"|add|r?sub|mul|neg|abs|eq|ne|[lg][te]|logical_.*|bitwise_.*|__(and|or)__|.*_scatter"
)
_IDENTITIES = (aten.alias.default, aten.detach.default, aten.clone.default, aten.lift_fresh_copy.default)
_BATCH_NORM = aten._native_batch_norm_legit_no_training.default
_UNINITIALIZED = ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")


@timed("simplify")
def simplify(graph: Graph, symbols: Symbols) -> None:
    for node in graph.nodes:
        for subgraph in node.subgraphs:
            simplify(subgraph, symbols)
    remove_dead_code(graph, symbols)
    _merge_repeats(graph)
    _restore_safe_softmax(graph)
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        _Folder(graph).run()
    remove_dead_code(graph, symbols)


def remove_dead_code(graph: Graph, symbols: Symbols) -> None:
    binders: dict[Any, OpCall] = {}
    for node in graph.nodes:
        for symbol in filter(depends_on_data, symbols.mentioned_in(node.results)):
            binders.setdefault(symbol, node)

    live_values = {value for value in graph.outputs if isinstance(value, TensorValue)}
    live_binders = {binders.get(symbol) for symbol in symbols.mentioned_in(graph.outputs)}
    kept = []
    for node in reversed(graph.nodes):
        is_used = any(isinstance(result, TensorValue) and result in live_values for result in node.results)
        if is_used or node.has_effect or node in live_binders or binds_an_input(node, symbols):
            kept.append(node)
            live_values.update(node.operands())
            if binders:
                parts = [node, *(inner for subgraph in node.subgraphs for inner in subgraph.walk())]
                mentioned = symbols.mentioned_in([(part.args, part.kwargs, part.results) for part in parts])
                live_binders.update(binders.get(symbol) for symbol in mentioned)
    graph.nodes = kept[::-1]


def binds_an_input(node: OpCall, symbols: Symbols) -> bool:
    """An integer argument that varies arrives as a tensor, and is then read into its symbol."""
    is_read = node.op is aten._local_scalar_dense.default
    return is_read and not all(map(depends_on_data, symbols.mentioned_in(node.results)))


def _merge_repeats(graph: Graph) -> None:
    seen: dict[Any, OpCall] = {}

    def merge(node: OpCall, _: list[OpCall]) -> list[Any] | None:
        if node.op in _IDENTITIES:
            return [node.args[0]]
        if (
            node.op is aten.copy.default
            and isinstance(node.args[1], TensorValue)
            and type_of(node.args[0]) == type_of(node.args[1])
        ):
            return [node.args[1]]
        if node.op is aten._assert_scalar.default and node.args[0] is True:
            return []
        if node.subgraphs or node.refusal or node.is_random:
            return None
        sizes = [result.shape if isinstance(result, TensorValue) else result for result in node.results]
        earlier = seen.setdefault((node.op, fingerprint((node.args, node.kwargs, sizes), id)), node)
        return None if earlier is node else earlier.results

    graph.rewrite(merge)


def _restore_safe_softmax(graph: Graph) -> None:
    """Core ATen's form of attention's softmax reads all the scores twice, which keeps it from being fused."""
    producers: dict[TensorValue, OpCall] = {}

    def operands(value: Any, *ops: Any) -> tuple[Any, ...]:
        """Those of the last of `ops`, if `value` comes from that chain of first operands."""
        found: tuple[Any, ...] = (value,)
        for op in ops:
            node = producers.get(found[0]) if isinstance(found[0], TensorValue) else None
            if node is None or node.op is not op:
                return ()
            found = node.args
        return found

    def restore(node: OpCall, nodes: list[OpCall]) -> list[Any] | None:
        producers.update((value, node) for value in node.results if isinstance(value, TensorValue))
        if node.op is not aten.where.self or not (softmax := operands(node.args[2], aten._softmax.default)):
            return None
        (scores, axis, _), (is_empty, zeros, weights), negate = softmax, node.args, aten.logical_not.default
        if (
            operands(is_empty, negate, aten.any.dim)[1:] != (axis, True)
            or operands(is_empty, negate, aten.any.dim, negate, aten.eq.Scalar) != (scores, -math.inf)
            or operands(zeros, aten.full_like.default)[:2] != (weights, 0)
            or type_of(scores) != type_of(node.results[0])
        ):
            return None
        nodes.append(OpCall(aten._safe_softmax.default, (scores, axis), {}, [TensorValue.like(scores)], node.location))
        return nodes[-1].results

    graph.rewrite(restore)


def _bytes(value: TensorValue) -> int:
    return math.prod(value.shape) * value.dtype.itemsize


def _is_narrow_weight(value: TensorValue) -> bool:
    return value.dtype in (torch.int8, torch.uint8) and sum(size > 1 for size in value.shape) > 1


class _Folder:
    """Computes with eager PyTorch what depends on constants alone, and folds batch norms into their producers.

    Views of constants, and results larger than their sources, stay ops. They are still computed on demand, when
    something made from them is worth storing.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._deferred: dict[TensorValue, tuple[OpCall, int]] = {}  # with the stored bytes that it is made from
        self._widened: set[TensorValue] = set()  # made from 8-bit weights, which must stay narrow
        self._producers: dict[TensorValue, OpCall] = {}
        self._uses = Counter(value for node in graph.nodes for value in node.operands())
        self._uses.update(value for value in graph.outputs if isinstance(value, TensorValue))

    def run(self) -> None:
        self._graph.rewrite(self._visit)

    def _is_known(self, value: TensorValue | None) -> bool:
        return value is None or value.data is not None or value in self._deferred

    def _visit(self, node: OpCall, nodes: list[OpCall]) -> list[Any] | None:
        if node.op is aten._assert_async.msg and node.args[0].data is not None and node.args[0].data.all():
            return []
        if self._is_foldable(node):
            operands = set(node.operands())
            stored = sum(self._deferred[value][1] if value.data is None else _bytes(value) for value in operands)
            size = sum(_bytes(value) for value in node.results if value is not None)
            is_view = node.op.is_view or node.op is aten._unsafe_view.default
            is_narrow = any(value in self._widened or _is_narrow_weight(value) for value in operands)
            allowed = (
                0
                if is_narrow
                else _SMALL_BYTES
                if _CHEAP.fullmatch(torch_internals.base_name(node.op))
                else _COSTLY_BYTES
            )
            if (is_view and size > _SMALL_BYTES) or size > max(stored, allowed):
                self._widened.update(node.results if is_narrow else ())
                self._deferred.update((value, (node, stored)) for value in node.results if value is not None)
            elif (results := self._try(node)) is not None:
                return results
        elif node.op is _BATCH_NORM and all(map(self._is_known, node.args[1:5])):
            return self._batch_norm(node, nodes)
        self._producers.update((value, node) for value in node.results if isinstance(value, TensorValue))
        return None

    def _is_foldable(self, node: OpCall) -> bool:
        if isinstance(node.op, str) or node.refusal or not node.results:
            return False
        if not all(map(self._is_known, node.operands())) or node.is_random:
            return False
        has_symbols = any(isinstance(leaf, SYMBOLIC) for leaf in leaves((node.args, node.kwargs)))
        return not has_symbols and all(r is None or (isinstance(r, TensorValue) and r.is_static) for r in node.results)

    def _try(self, node: OpCall) -> list[Any] | None:
        try:
            tensors = self._compute(node, {})
        except (RuntimeError, IndexError, ValueError, TypeError):
            return None  # The op stays, and fails when it runs, if it ever does.
        pairs = list(zip(node.results, tensors, strict=True))
        if any(old and (new is None or (old.dtype, old.shape) != (new.dtype, new.shape)) for old, new in pairs):
            return None
        return [old and TensorValue.constant(new) for old, new in pairs]

    def _compute(self, node: OpCall, computed: dict[OpCall, list[Any]]) -> list[Any]:
        args, kwargs = map_values(lambda value: self._tensor(value, computed), (node.args, node.kwargs))
        results = list(leaves(node.op(*args, **kwargs)))
        return (
            [result.zero_() for result in results] if torch_internals.base_name(node.op) in _UNINITIALIZED else results
        )

    def _tensor(self, value: TensorValue, computed: dict[OpCall, list[Any]] | None = None) -> torch.Tensor:
        if value.data is not None:
            return value.data.contiguous()
        node = self._deferred[value][0]
        computed = {} if computed is None else computed
        if node not in computed:
            computed[node] = self._compute(node, computed)
        return computed[node][node.results.index(value)].contiguous()

    def _batch_norm(self, node: OpCall, nodes: list[OpCall]) -> list[Any] | None:
        source, *statistics, _, epsilon = node.args
        if any(self._uses[result] for result in node.results[1:]):
            return None
        weight, bias, mean, variance = map_values(lambda value: self._tensor(value).double(), statistics)
        scale = (variance + epsilon).rsqrt() * (1 if weight is None else weight)
        shift = (0 if bias is None else bias) - mean * scale

        def append(op: Any, args: tuple[Any, ...], dtype: torch.dtype, like: OpCall = node) -> TensorValue:
            nodes.append(OpCall(op, args, {}, [TensorValue(dtype, source.shape)], like.location))
            return nodes[-1].results[0]

        producer = self._producers.get(source)
        if producer is not None and self._absorbs(producer, source) and scale.isfinite().all():
            arguments = producer.named_arguments()
            kernel = self._tensor(arguments["weight"])
            if arguments["bias"] is not None:
                shift = shift + self._tensor(arguments["bias"]) * scale
            if arguments.get("transposed"):
                groups = arguments["groups"]
                factors = scale.view(groups, 1, -1).expand(-1, len(kernel) // groups, -1).flatten(0, 1)
            else:
                factors = scale
            factors = factors.view(*factors.shape, *[1] * (kernel.dim() - factors.dim()))
            arguments["weight"] = TensorValue.constant(kernel * factors.to(kernel.dtype))
            arguments["bias"] = TensorValue.constant(shift.to(kernel.dtype))
            return [append(producer.op, tuple(arguments.values()), source.dtype, producer), None, None]

        wide = torch.promote_types(source.dtype, torch.float32)
        scale, shift = (
            TensorValue.constant(x.to(wide).view(-1, *[1] * (len(source.shape) - 2))) for x in (scale, shift)
        )
        result = append(aten.add.Tensor, (append(aten.mul.Tensor, (source, scale), wide), shift), wide)
        if wide != source.dtype:
            result = append(aten._to_copy.default, (result,), source.dtype)
            nodes[-1].kwargs["dtype"] = source.dtype
        return [result, None, None]

    def _absorbs(self, producer: OpCall, result: TensorValue) -> bool:
        """Half-precision weights would lose accuracy by being scaled."""
        is_linear = producer.op is aten.linear.default and len(result.shape) == 2
        if not (is_linear or producer.op is aten.convolution.default) or producer.args[1] in self._widened:
            return False
        is_wide = result.dtype in (torch.float32, torch.float64)
        return is_wide and self._uses[result] == 1 and all(map(self._is_known, producer.args[1:3]))
