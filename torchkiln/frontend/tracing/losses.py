"""Finds each cross-entropy whose logits come from a wide linear layer and go nowhere else, and makes the two one op."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torchkiln.frontend import torch_internals
from torchkiln.frontend.tracing import markers
from torchkiln.frontend.tracing.graph import Location, OpCall
from torchkiln.frontend.tracing.mutation import storages_of, written_storages

aten = torch.ops.aten

ONLY_LOSS_IS_KEPT = "torchkiln.only_loss_is_kept"  # in the meta of a training step's graph

_FEWEST_CLASSES = 2048  # Fewer logits stay in a cache anyway.
_KEEP_THE_ORDER = {"view", "reshape", "flatten", "contiguous", "alias", "to"}
_NONE, _MEAN = 0, 1


def _arguments(node: Node, values: Mapping[Node, Any] | None = None) -> dict[str, Any]:
    args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), lambda x: x if values is None else values[x])
    return OpCall(node.target, args, kwargs, [], Location()).named_arguments()


def _name(node: Node) -> str:
    return torch_internals.base_name(node.target) if isinstance(node.target, torch_internals.OpOverload) else ""


def _keeps_rows_whole(node: Node) -> bool:
    before, after = node.args[0].meta["val"], node.meta["val"]
    if _name(node) == "slice":
        return _arguments(node)["dim"] % before.dim() < before.dim() - 1
    keeps_classes = after.dim() > 0 and statically_known_true(before.shape[-1] == after.shape[-1])
    return keeps_classes and before.dtype == after.dtype


def _path_from_the_layer(loss: Node, drops_results: bool) -> list[Node] | None:
    """The linear layer, and the ops that lead from it to `loss`, without a last one that puts the classes second."""
    node, reader, path = loss.args[0], loss, list[Node]()
    is_turned = node.meta["val"].dim() == 3

    def reads_values(user: Node) -> bool:
        is_dropped = drops_results and user.op == "output"
        return not is_dropped and _name(user) not in ("_assert_tensor_metadata", "sym_size")

    while [*filter(reads_values, node.users)] == [reader] and node.all_input_nodes:
        if is_turned and reader is loss:
            swaps = _name(node) == "transpose" and {axis % 3 for axis in node.args[1:]} == {1, 2}
            if not (swaps or (_name(node) == "permute" and [axis % 3 for axis in node.args[1]] == [0, 2, 1])):
                return None
        elif node.target is aten.linear.default:
            return [node, *path]
        elif _name(node) in (*_KEEP_THE_ORDER, "slice") and _keeps_rows_whole(node):
            path.insert(0, node)
        else:
            return None
        node, reader = node.args[0], node
    return None


class VocabularyLosses:
    def __init__(self, module: GraphModule) -> None:
        self._paths: dict[Node, list[Node]] = {}
        losses = module.graph.find_nodes(op="call_function", target=aten.cross_entropy_loss.default)
        if not losses or markers.differentiates(module):  # Our op has no second derivative.
            return
        written = set[int]().union(*map(written_storages, module.graph.nodes))
        for loss in losses:
            settings, logits = _arguments(loss), loss.args[0].meta["val"]
            is_plain = settings["target"].meta["val"].dtype == torch.int64 and settings["label_smoothing"] == 0
            if is_plain and logits.dim() in (2, 3) and statically_known_true(logits.shape[1] >= _FEWEST_CLASSES):
                path = _path_from_the_layer(loss, module.meta.get(ONLY_LOSS_IS_KEPT, False))
                if path and written.isdisjoint(storages_of(path[0].all_input_nodes)):
                    self._paths[loss] = path

    def takes_part(self, node: Node) -> bool:
        return any(node is loss or node in path for loss, path in self._paths.items())

    def result(self, loss: Node, values: Mapping[Node, Any]) -> Tensor | None:
        """None for any other node."""
        if loss not in self._paths or torch.is_autocast_enabled("cpu"):
            return None
        (layer, *path), settings = self._paths[loss], _arguments(loss, values)
        hidden, weight, bias = _arguments(layer, values).values()
        operands = [hidden, weight, *([] if bias is None else [bias])]
        if any(type(x) is not torch_internals.FunctionalTensor or x.dtype != torch.float32 for x in operands):
            return None
        if weight.dim() != 2 or not weight.shape[1] or (bias is not None and bias.shape != weight.shape[:1]):
            return None
        for step in path:
            if _name(step) == "slice":
                hidden = aten.slice.Tensor(hidden, *[*_arguments(step, values).values()][1:])
            else:
                hidden = hidden.reshape(*values[step].shape[:-1], hidden.shape[-1])
        labels, ignored = settings["target"], settings["ignore_index"]
        rows = hidden.flatten(0, -2), weight, bias, labels.flatten(), ignored
        losses, counts = torch.ops.torchkiln.vocabulary_loss(*rows).view(labels.shape), labels != ignored
        shares = counts.float()
        if settings["weight"] is not None:
            shares = torch.where(counts, settings["weight"][torch.where(counts, labels, 0)], 0)
            losses = losses * shares
        reduction = settings["reduction"]
        return losses if reduction == _NONE else losses.sum() / shares.sum() if reduction == _MEAN else losses.sum()
