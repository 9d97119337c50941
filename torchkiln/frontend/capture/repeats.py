"""Has torch.export run each kind of layer once. A later twin of it gets a copy of its nodes, with its own weights.

Twins are alike in every attribute that any layer has read. A call is copied only if it has changed no Python object,
and read no tensor's value. The proof still runs every layer, and if it objects, the capture is made again without this.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import operator
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import Module

from torchkiln.frontend import export_internals, torch_internals, torch_patches
from torchkiln.frontend.proof.snapshot import Snapshot
from torchkiln.frontend.torch_internals import FakeTensor, OpOverload, geometry_of, pytree, storage_id
from torchkiln.frontend.tracing.graph import FIXED_BY_EXPORT, SYMBOLIC, fingerprint, leaves, map_leaves
from torchkiln.frontend.twins import Twins

_CONSTANTS = (bool, int, float, str, type(None), torch.dtype, torch.device, torch.SymInt)
_MOST_TRIED = 4  # earlier calls of one kind; layers that differ in a setting mostly take turns
_FEWEST_TWINS = 3


class _Unique(Exception):
    """This call is to be traced by itself."""


def repeated_members(root: Module) -> set[Module]:
    """Those in lists that have members of their own, with weights of the same shapes as several others'."""
    kinds: dict[Any, list[Module]] = collections.defaultdict(list)
    for owner in root.modules():
        for member in owner.children() if isinstance(owner, torch.nn.ModuleList | torch.nn.Sequential) else ():
            if next(member.children(), None) is not None:
                kinds[type(member), *(each.shape for each in member.parameters())].append(member)
    return {member for members in kinds.values() if len(members) >= _FEWEST_TWINS for member in members}


@dataclass
class _Call:
    layer: Module
    path: str
    depth: int  # of the stack of modules
    line: str | None  # that has called it
    arguments: list[Tensor]
    operands: dict[int, Node | None]  # of those and of its weights as the call began, by their ids
    nodes: list[Node]
    result: Any
    makers: dict[int, Node]  # of the result's tensors, by their ids
    surroundings: Any


def _tensors(nest: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(nest) if isinstance(leaf, Tensor)]


def _described(nest: Any) -> Hashable:
    """Equal for tuples, lists and dicts of equal constants, and of tensors that have the same types and share alike."""
    tensors = _tensors(nest)
    storages = [storage_id(each) for each in tensors if type(each) is FakeTensor and each.layout is torch.strided]
    if len(storages) < len(tensors) or any(each.is_conj() or each.is_neg() for each in tensors):
        raise _Unique

    def describe(value: Any) -> Hashable:
        if type(value) in (tuple, list, dict):
            items = value.items() if type(value) is dict else enumerate(value)
            return type(value), *((key, describe(item)) for key, item in items)
        if isinstance(value, Tensor):
            sameness = list(map(id, tensors)).index(id(value)), storages.index(storage_id(value))
            return fingerprint((sameness, value.dtype, geometry_of(value), value.requires_grad, value.constant), id)
        if type(value) not in _CONSTANTS:
            raise _Unique
        return fingerprint(value, id)

    return describe(nest)


def _reads_a_value(node: Node) -> bool:
    return torch.Tag.data_dependent_output in getattr(node.target, "tags", ()) or FIXED_BY_EXPORT in node.args


def _can_be_copied(node: Node) -> bool:
    is_aten = isinstance(node.target, OpOverload) and node.target.namespace == "aten"
    is_marked = node.meta.get("custom") or node.meta.get("unbacked_bindings")
    return (is_aten or node.target is operator.getitem) and not (_reads_a_value(node) or is_marked)


def _is_a_size(node: Node) -> bool:
    """All copies use such a node itself."""
    return isinstance(node.meta.get("val"), SYMBOLIC) and not _reads_a_value(node)


class Repeats:
    """For one trace. `find_line` gives the user's line that is running."""

    def __init__(self, layers: set[Module], objects: Snapshot, find_line: Callable[[], str | None]) -> None:
        self._layers, self._find_line = layers, find_line
        self._changes = objects.change_detector()
        self._calls: dict[Any, list[_Call]] = collections.defaultdict(list)
        self._read = set(torch_internals.MEMBER_TABLES)  # the names of attributes
        self._is_watching_reads = False

    def copying(self) -> contextlib.AbstractContextManager[Any]:
        return torch_patches.module_calls_through(self._call)

    @contextlib.contextmanager
    def _watching_reads(self) -> Iterator[None]:
        was_watching, self._is_watching_reads = self._is_watching_reads, True
        try:
            with contextlib.nullcontext() if was_watching else torch_patches.module_attributes_noted(self._read.add):
                yield
        finally:
            self._is_watching_reads = was_watching

    def _surroundings(self) -> Any:
        autocast = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
        modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.get_default_dtype()
        return autocast, modes, self._changes()

    def _call(self, original: Callable[..., Any], layer: Module, /, *args: Any, **kwargs: Any) -> Any:
        tracer = export_internals.outermost_tracer() if layer in self._layers else None
        if tracer is None or torch_internals.is_transforming():
            return original(layer, *args, **kwargs)
        arguments = _tensors((args, kwargs))
        with torch_internals.without_function_modes():
            try:
                calls = self._calls[type(layer), _described((args, kwargs))]
            except _Unique:
                calls = None
            for call in calls[-_MOST_TRIED:] if calls else ():
                with contextlib.suppress(_Unique):
                    return self._copy(call, layer, arguments, tracer)
            versions = list(map(torch_internals.version, arguments)) if calls is not None else []
        if calls is None:
            return original(layer, *args, **kwargs)
        last, surroundings = next(reversed(tracer.graph.nodes)), self._surroundings()
        given = (*arguments, *layer.parameters(), *layer.buffers())
        operands = {id(each): export_internals.node_of(tracer, each) for each in given}
        with self._watching_reads():
            result = original(layer, *args, **kwargs)
        nodes = list(itertools.takewhile(lambda node: node is not last, reversed(tracer.graph.nodes)))[::-1]
        nodes = [node for node in nodes if not _is_a_size(node)]
        with torch_internals.without_function_modes(), contextlib.suppress(_Unique):
            _described(result)
            is_pure = versions == list(map(torch_internals.version, arguments)) and surroundings == self._surroundings()
            makers = {id(each): export_internals.node_of(tracer, each) for each in _tensors(result)}
            if is_pure and all(map(_can_be_copied, nodes)) and set(makers.values()).issubset(nodes):
                stack = export_internals.module_stack(tracer)
                where = _path(stack), len(stack), self._find_line()
                calls.append(_Call(layer, *where, arguments, operands, nodes, result, makers, surroundings))
        return result

    def _operands(self, call: _Call, layer: Module, arguments: list[Tensor], tracer: Any) -> dict[Node, Node]:
        """For each node from outside that the call has read, the one that this layer reads."""
        twins = Twins(call.layer, layer, self._read, weights=(FakeTensor,))
        if not twins.are_alike or call.surroundings != self._surroundings():
            raise _Unique
        tensors = *zip(call.arguments, arguments, strict=True), *twins.weights
        pairs: Any = [(call.operands.get(id(first)), export_internals.node_of(tracer, own)) for first, own in tensors]
        operands, inside = dict(pairs), set(call.nodes)
        outside = {each for node in call.nodes for each in node.all_input_nodes} - inside - operands.keys()
        if any(None in pair or operands[pair[0]] is not pair[1] for pair in pairs) or not all(map(_is_a_size, outside)):
            raise _Unique
        return operands

    def _copy(self, call: _Call, layer: Module, arguments: list[Tensor], tracer: Any) -> Any:
        copies = self._operands(call, layer, arguments, tracer)
        homes = {storage_id(first.meta["val"]): own.meta["val"] for first, own in copies.items()}
        values = [each for node in call.nodes for each in _tensors(node.meta.get("val"))]
        with torch_internals.outside_tracing():
            # Each result gets memory of its own. Later passes tell from these values which nodes share memory.
            firsts = [node.meta["val"] for node in call.makers.values()]
            homes = {storage_id(each): torch_internals.fake_twin(each) for each in firsts} | homes
            if any(each.dtype != homes.get(storage_id(each), each).dtype for each in values):
                raise _Unique

            def own(value: Any) -> Any:
                home = homes.get(storage_id(value)) if isinstance(value, Tensor) else None
                return value if home is None else torch_internals.fake_view(home, geometry_of(value))

            stack, line = export_internals.module_stack(tracer), self._find_line()
            for node in call.nodes:
                copies[node] = copy = tracer.graph.node_copy(node, lambda each: copies.get(each, each))
                copy.meta["val"] = map_leaves(own, node.meta.get("val"))
                copy.meta["nn_module_stack"] = stack | _moved(node.meta["nn_module_stack"], call, _path(stack))
                copy.stack_trace = line if node.stack_trace == call.line else node.stack_trace
            results = {
                id(each): export_internals.standing_for(tracer, copies[call.makers[id(each)]], each.requires_grad)
                for each in _tensors(call.result)
            }
        return pytree.tree_map_only(Tensor, lambda each: results[id(each)], call.result)


def _path(stack: dict[str, tuple[str, str]]) -> str:
    return next(reversed(stack.values()))[0]


def _moved(stack: dict[str, tuple[str, str]], call: _Call, path: str) -> dict[str, tuple[str, str]]:
    """The modules within the first layer, as those within the one at `path`."""
    inner = itertools.islice(stack.values(), call.depth, None)
    renamed = ((path + own[len(call.path) :] if own.startswith(call.path) else own, kind) for own, kind in inner)
    return {own: (own, kind) for own, kind in renamed}
