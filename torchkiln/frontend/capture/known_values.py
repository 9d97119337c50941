"""Lets Python branch on a tensor that no argument has a part in, as in `if (std == 0).any()`."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx import Node

from torchkiln.frontend import torch_internals
from torchkiln.frontend.torch_internals import OpOverload
from torchkiln.frontend.tracing import markers
from torchkiln.frontend.tracing.graph import FIXED_BY_EXPORT
from torchkiln.frontend.tracing.mutation import storages_of, written_storages

aten = torch.ops.aten

_UNIFORM = (aten.rand.default, aten.rand_like.default)
_ORDERINGS = {"lt", "le", "gt", "ge"}


class _Unknown(Exception):
    pass


class KnownValues:
    """A number that is read stays a symbol unless `reads_numbers`, so that weights can still be exchanged."""

    def __init__(self, module: torch.nn.Module, reads_numbers: bool) -> None:
        members = (*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False))
        self._held = [tensor for _, tensor in members]  # in the order of the graph's first inputs
        self.reads_numbers = reads_numbers

    def read(self, func: Any, tensor: torch.Tensor) -> Any:
        root, node = torch_internals.traced_node(tensor)
        if node is None:
            return func(tensor)
        try:
            with torch_internals.outside_tracing(), torch_internals.without_function_modes(), torch.no_grad():
                if (outcome := _outcome_of_any_draw(node)) is not None:
                    return func(outcome)
                value = self._evaluate(root, node)
                answer = func(value)
        except _Unknown:
            return func(tensor)
        aten._assert_async.msg((tensor == value).all(), FIXED_BY_EXPORT)
        return answer

    def _evaluate(self, root: torch.nn.Module, wanted: Node) -> torch.Tensor:
        needed, storages, is_written = {wanted}, storages_of(wanted), False
        for node in reversed(wanted.graph.nodes):
            writes = bool(written_storages(node) & storages)
            if writes or node in needed:
                inputs = node.all_input_nodes[_takes_only_shape(node) :]
                needed.update([node, *inputs])
                storages |= storages_of(inputs)
                is_written |= writes
        held = dict(zip(wanted.graph.find_nodes(op="placeholder"), self._held, strict=False))
        nodes = [node for node in wanted.graph.nodes if node in needed]
        if not all(node in held or node.op == "get_attr" or _is_repeatable(node) for node in nodes):
            raise _Unknown
        values: dict[Node, Any] = {}

        def value_of(node: Node) -> Any:
            return values[node] if node in values else torch.empty(node.meta["val"].shape, dtype=node.meta["val"].dtype)

        for node in nodes:
            if node.op == "call_function":
                args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), value_of)
                values[node] = node.target(*args, **kwargs)
                continue
            source = held[node] if node in held else operator.attrgetter(node.target)(root)
            if isinstance(source, torch_internals.FakeTensor) or getattr(source, "is_meta", True):
                raise _Unknown
            values[node] = source.clone() if is_written else source
        if values[wanted].isnan().any():
            raise _Unknown
        return values[wanted]


def _takes_only_shape(node: Node) -> bool:
    name = torch_internals.base_name(node.target) if isinstance(node.target, OpOverload) else ""
    is_factory = name.startswith("new_") or name.endswith("_like")
    return is_factory and all(isinstance(size, int) for size in node.all_input_nodes[0].meta["val"].shape)


def _is_repeatable(node: Node) -> bool:
    if not isinstance(node.target, OpOverload):
        return node.target is operator.getitem
    return torch.Tag.nondeterministic_seeded not in node.target.tags and node.target not in markers.MEANINGS


def _outcome_of_any_draw(node: Node) -> torch.Tensor | None:
    """`torch.rand([]) < 0`, a layer drop that never happens."""
    if not isinstance(node.target, OpOverload) or torch_internals.base_name(node.target) not in _ORDERINGS:
        return None
    draw, limit = node.args
    if draw.target not in _UNIFORM or len(draw.users) > 1 or isinstance(limit, Node) or 0 < limit < 1:
        return None
    return node.target(torch.full(draw.meta["val"].shape, 0.5), limit)
