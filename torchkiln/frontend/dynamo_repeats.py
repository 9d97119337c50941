"""Has TorchDynamo trace each kind of block once. A later twin of it gets a copy of its nodes, with its own weights.

The first block's guards pin what its trace has read, and one more guard says that its twins are still like it.
A call that changes anything, or whose result could depend on which block it is, is traced as usual.
"""

from __future__ import annotations

import collections
import functools
import itertools
import logging
import operator
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch._dynamo import guards, variables
from torch._dynamo.source import is_from_source
from torch._dynamo.variables import builder
from torch._dynamo.variables.base import AttributeMutationNew, ValueMutationNew
from torch.fx import Node, Proxy

from torchkiln.frontend import torch_internals
from torchkiln.frontend.torch_internals import FakeTensor, storage_id
from torchkiln.frontend.tracing.blocks import COPY_OF
from torchkiln.frontend.tracing.graph import SYMBOLIC, fingerprint, leaves, map_leaves
from torchkiln.frontend.twins import StillAlike, Twins

_log = logging.getLogger(__name__)

_CONSTANTS = (bool, int, float, str, type(None), torch.dtype)
_MOST_TRIED = 4  # earlier calls of one kind; blocks that differ in a setting mostly take turns


class _Unique(Exception):
    """This call is to be traced by itself."""


def _example(node: Node) -> Any:
    return node.meta.get("example_value")


@dataclass
class _Call:
    """Of a block, as Dynamo has traced it."""

    block: Any  # Dynamo's variable
    arguments: list[Node]
    nodes: list[Node]
    result: Any  # with a node in place of each tensor
    layouts: dict[Node, tuple[Any, ...]]  # of those, which may be changed in place later
    reads: list[tuple[Any, Any]]  # each source with its value
    effects: tuple[Any, ...]  # on Python objects, so far


class Repeats:
    """For one run of Dynamo over a frame. `call_block` and the methods that take note wrap functions of Dynamo's."""

    def __init__(self) -> None:
        self._calls: dict[Any, list[_Call]] = collections.defaultdict(list)
        self._reads: list[tuple[Any, Any]] = []
        # Of objects that were there before the trace, and of tensors:
        self._mutated: list[Any] = []
        self._stores: list[tuple[Any, str, Any]] = []  # each variable, attribute and value
        self._loads: list[int] = []  # the store behind each load of more than a constant
        self._names: set[str] = set()  # all that the guards mention
        self._guards_seen = 0
        self._still_alike = StillAlike()

    def note_read(self, original: Any, maker: Any, value: Any) -> Any:
        self._reads.append((maker.source, value))
        return original(maker, value)

    def note_lookup(self, original: Any, tx: Any, value: Any, source: Any = None, *args: Any, **kwargs: Any) -> Any:
        """It may be answered from a cache, and so never reach `note_read`."""
        self._reads += [] if source is None else [(source, value)]
        return original(tx, value, source, *args, **kwargs)

    def note_mutation(self, original: Any, effects: Any, variable: Any) -> Any:
        self._mutated += [variable] if _outlives_a_block(variable) else []
        return original(effects, variable)

    def note_store(
        self, original: Any, effects: Any, variable: Any, name: str, value: Any, *args: Any, **kw: Any
    ) -> Any:
        self._stores += [(variable, name, value)] if _outlives_a_block(variable) else []
        return original(effects, variable, name, value, *args, **kw)

    def note_load(self, original: Any, effects: Any, variable: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        value = original(effects, variable, name, *args, **kwargs)
        if _outlives_a_block(variable) and not _is_constant(value):
            self._loads.append(max((at for at, store in enumerate(self._stores) if store[2] is value), default=-1))
        return value

    def call_block(self, original: Any, block: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        output = tx.output
        try:
            given = self._plain(args), {name: self._plain(value) for name, value in kwargs.items()}
            kind = type(block.value), self._surroundings(tx), _types(given)
        except _Unique:
            kind = None
        if kind is None or block.source is None:
            return original(block, tx, args, kwargs)
        arguments = [leaf for leaf in leaves(given) if isinstance(leaf, Node)]
        for call in self._calls[kind][-_MOST_TRIED:]:
            try:
                return self._repeated(call, block, tx, arguments)
            except _Unique:
                _log.debug("%s is traced by itself", block.source.name, exc_info=True)
        last, first_read, effects = next(reversed(output.graph.nodes), None), len(self._reads), self._effects(output)
        versions, first_store, first_load = _versions(arguments), len(self._stores), len(self._loads)
        result = original(block, tx, args, kwargs)
        nodes = list(itertools.takewhile(lambda node: node is not last, reversed(output.graph.nodes)))[::-1]
        nodes = [node for node in nodes if node.op != "placeholder"]
        try:
            after = self._effects(output), self._surroundings(tx), _versions(arguments)
            if after == (effects, kind[1], versions) and all(at >= first_store for at in self._loads[first_load:]):
                plain = self._plain(result)
                layouts = _layouts_of_new_tensors(plain, nodes)
                call = _Call(block, arguments, nodes, plain, layouts, self._reads[first_read:], effects)
                self._calls[kind].append(call)
        except _Unique:
            pass
        return result

    def _plain(self, variable: Any) -> Any:
        """Tuples and lists of constants, and of nodes for tensors and sizes."""
        if isinstance(variable, list | tuple):
            return tuple(map(self._plain, variable))
        variable = variable.realize()
        if type(variable) in (variables.TensorVariable, variables.SymNodeVariable):
            node = variable.as_proxy().node
            if type(_example(node)) in (FakeTensor, torch.SymInt) and not any(x[0] is variable for x in self._stores):
                return node
        elif type(variable) is variables.TupleVariable:
            return self._plain(variable.items)
        elif _is_constant(variable):
            return variable.value
        raise _Unique

    def _surroundings(self, tx: Any) -> tuple[Any, ...]:
        if torch.is_grad_enabled() or not tx.output.is_root_tracer() or torch_internals.is_transforming():
            raise _Unique
        autocast = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
        modes = tuple(map(id, tx.symbolic_torch_function_state.mode_stack))
        return autocast, modes, torch.get_default_dtype(), torch.is_inference_mode_enabled()

    def _effects(self, output: Any) -> tuple[Any, ...]:
        """An attribute that has been set and set back does not count."""
        latest = {(id(variable), name): (variable, value) for variable, name, value in self._stores}
        attributes = {
            (owner, name): repr(value.value) if _is_constant(value) else id(value)
            for (owner, name), (variable, value) in latest.items()
            if not _is_constant(value) or getattr(getattr(variable, "value", None), name, self) is not value.value
        }
        return attributes, len(self._mutated), len(output.root_tx.debug_locals), len(output.random_calls)

    def _repeated(self, call: _Call, block: Any, tx: Any, arguments: list[Node]) -> Any:
        output = tx.output
        for guard in itertools.islice(output.guards, self._guards_seen, None):
            self._names.update(re.findall(r"\w+", guard.name))
        self._guards_seen = len(output.guards)
        if call.effects != self._effects(output):
            raise _Unique
        twins = Twins(call.block.value, block.value, frozenset(self._names))
        if not twins.are_alike:
            raise _Unique
        outside = self._reads_outside(call, twins, block, output)
        copies = dict(zip(call.arguments, arguments, strict=True))
        for node, (source, weight) in _own_weights(call, twins, block, output).items():
            copies[node] = builder.VariableBuilder(tx, source)(weight).as_proxy().node
        for node in call.nodes:
            copies[node] = output.graph.node_copy(node, lambda operand: copies.get(operand, operand))
            copies[node].meta[COPY_OF] = len(self._still_alike.pairs), id(node)
            if torch.is_autocast_enabled("cpu"):  # It would not reach into a block that is one op.
                del copies[node].meta[COPY_OF]
        self._reads += outside
        self._guard(twins, call.block.source, block.source)
        results = {node: _new_tensor(tx, copies[node], *layout) for node, layout in call.layouts.items()}
        return _variable(call.result, results)

    def _reads_outside(self, call: _Call, twins: Twins, block: Any, output: Any) -> list[tuple[Any, Any]]:
        """What the call has read that is not its block's own. None of it may lead to either block, or have changed."""
        pairs = [(first, id(second)) for first, second in twins.counterparts.items() if first != id(second)]
        own, values, root = set(itertools.chain(*pairs)), dict(call.reads), call.block.source
        outside = [(source, value) for source, value in call.reads if id(value) not in own]
        for source, value in call.reads:
            while id(value) in own and source != root:  # It must have been reached through the block alone.
                source = getattr(source, "base", None)
                if source is None or id(value := values.get(source, value)) not in own:
                    raise _Unique
            kinds = {guard.create_fn_name() for guard in output.guards.get_guards_for_source(source)}
            if id(value) in own and "ID_MATCH" in kinds:
                raise _Unique
        changed = [*self._mutated, *(variable for variable, *_ in self._stores)]
        sources = [each.source for each in changed if each.source is not None]
        if any(is_from_source(each, root) or is_from_source(each, block.source) for each in sources):
            raise _Unique
        if any(each.source in values for each in self._mutated):
            raise _Unique
        reached = [value for _, value in outside]
        if not own.isdisjoint([*_contents(reached), *(id(getattr(each, "value", None)) for each in changed)]):
            raise _Unique
        return outside

    def _guard(self, twins: Twins, *sources: Any) -> None:
        def add(check: Callable[[Any], bool]) -> Callable[[Any, Any], None]:
            def TWIN_MATCH(guard_builder: Any, guard: Any) -> None:
                reason = [f"{guard.name} is as it was, and like the blocks that share its trace"]
                guard_builder.get_guard_manager(guard).add_lambda_guard(check, reason, guard.user_stack)

            return TWIN_MATCH

        if not self._still_alike.pairs:
            guards.install_guard(sources[0].make_guard(add(self._still_alike)))
        self._still_alike.pairs.append(twins)
        for source, module in zip(sources, (twins.first, twins.second), strict=True):
            guards.install_guard(source.make_guard(add(functools.partial(operator.is_, module))))


def value_at(source: Any, output: Any) -> Any:
    """As `resolve_source_value`, which would walk from the frame's variables again each time."""
    known = vars(output).setdefault("_torchkiln_values", {})
    return source.get_value({"G": output.root_tx.f_globals, "L": output.root_tx.f_locals}, {}, known)


def _outlives_a_block(variable: Any) -> bool:
    return variable.is_tensor() or not isinstance(variable.mutation_type, AttributeMutationNew | ValueMutationNew)


def _is_constant(variable: Any) -> bool:
    return type(variable) is variables.ConstantVariable and type(variable.value) in _CONSTANTS


def _types(given: Any) -> Any:
    """An input of the graph may have attributes of its own, so it matches only itself."""
    nodes = [leaf for leaf in leaves(given) if isinstance(leaf, Node)]

    def described(leaf: Any) -> Any:
        if not isinstance(leaf, Node):
            return leaf
        if leaf.op == "placeholder" or isinstance(value := _example(leaf), SYMBOLIC):
            return leaf.name if leaf.op == "placeholder" else value
        if value.layout is not torch.strided or value.is_conj() or value.is_neg():
            raise _Unique
        return nodes.index(leaf), _layout(value), value.requires_grad

    return fingerprint(map_leaves(described, given), id)


def _layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tuple(tensor.shape), tensor.stride(), tensor.storage_offset()


def _versions(nodes: list[Node]) -> list[int]:
    return [torch_internals.version(each) for each in map(_example, nodes) if isinstance(each, FakeTensor)]


def _layouts_of_new_tensors(result: Any, nodes: list[Node]) -> dict[Node, tuple[Any, ...]]:
    results = dict.fromkeys(leaf for leaf in leaves(result) if isinstance(leaf, Node))
    operands = {operand for node in nodes for operand in node.all_input_nodes}.difference(nodes)
    tensors = [each for each in map(_example, operands) if isinstance(each, FakeTensor)]
    taken = {storage_id(each) for each in tensors if each.layout is torch.strided}
    if any(node.op == "get_attr" or "unbacked_bindings" in node.meta for node in nodes):
        raise _Unique
    for node in results:
        value = _example(node)
        is_plain = node in nodes and isinstance(value, FakeTensor) and value.layout is torch.strided
        if not is_plain or value.requires_grad or value.is_conj() or value.is_neg() or storage_id(value) in taken:
            raise _Unique
        taken.add(storage_id(value))
    return {node: _layout(_example(node)) for node in results}


def _own_weights(call: _Call, twins: Twins, block: Any, output: Any) -> dict[Node, tuple[Any, torch.Tensor]]:
    """For each of the first block's that its nodes read: the twin's, with its source."""
    root, found = call.block.source, {}
    operands = dict.fromkeys(operand for node in call.nodes for operand in node.all_input_nodes)
    for node in operands.keys() - set(call.nodes):
        argument = node.meta.get("grapharg") if node.op == "placeholder" else None
        if argument is None:
            if node not in call.arguments and not isinstance(_example(node), SYMBOLIC):
                raise _Unique
            continue
        weight = twins.counterparts.get(id(argument.example))
        is_within = argument.source is not None and is_from_source(argument.source, root)
        if weight is argument.example or (weight is None and not is_within):
            continue
        is_fixed = isinstance(weight, torch.Tensor) and all(type(size) is int for size in _example(node).shape)
        if not is_fixed or not is_within or node in call.arguments or torch_internals.version(_example(node)):
            raise _Unique
        source = argument.source.clone(lambda each: block.source if each == root else each)
        if "dict.keys(" in source.name or value_at(source, output) is not weight:
            raise _Unique
        found[node] = source, weight
    return {node: found[node] for node in operands if node in found}


def _contents(values: list[Any]) -> Iterator[int]:
    """The ids of all that these containers and modules hold."""
    seen = set[int]()
    for value in values:
        if id(value) not in seen:
            seen.add(id(value))
            yield id(value)
            if isinstance(value, torch.nn.Module):
                values += *value.children(), *value.parameters(recurse=False), *value.buffers(recurse=False)
            elif isinstance(value, dict | list | tuple | set | frozenset):
                values += [*dict.keys(value), *dict.values(value)] if isinstance(value, dict) else value


def _new_tensor(tx: Any, node: Node, dtype: torch.dtype, shape: Any, stride: Any, offset: Any) -> Any:
    with tx.fake_mode:
        value = torch.empty_strided(shape, stride, dtype=dtype)
        value = value if type(offset) is int and not offset else value.as_strided(shape, stride, offset)
    proxy = Proxy(node, tx.output.current_tracer)
    return builder.construct_tensor_variable(variables.TensorVariable, tx, proxy, value, None, {})


def _variable(result: Any, tensors: dict[Node, Any]) -> Any:
    if isinstance(result, tuple):
        return variables.TupleVariable([_variable(each, tensors) for each in result])
    return tensors[result] if isinstance(result, Node) else variables.ConstantVariable.create(result)
