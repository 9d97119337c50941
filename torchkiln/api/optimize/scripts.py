"""Runs the TorchScript in an optimized model op by op from Python, where its products are caught and compiled."""

from __future__ import annotations

import functools
import itertools
import operator
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torchkiln.api.optimize import dense
from torchkiln.errors import ExportError
from torchkiln.frontend import dynamo_internals, torch_internals

Step = Callable[..., list[Any]]  # from a node and its inputs' values to its results


def _constant(node: torch.Node) -> list[Any]:
    return [None if node.output().type().kind() == "FunctionType" else node.output().toIValue()]


def _raise(_: torch.Node, message: str, *__: Any) -> list[Any]:
    raise torch.jit.Error(message)


def _of_values(function: Callable[..., Any]) -> Step:
    return lambda node, *values: [function(*values)][: node.outputsSize()]


# Nodes that are no operators, and those on Python objects, which an operator would copy.
_STEPS: dict[str, Step] = {
    "prim::Constant": _constant,
    "prim::GetAttr": lambda node, owner: [getattr(owner, node.s("name"))],
    "prim::SetAttr": lambda node, owner, value: [owner.setattr(node.s("name"), value)][:0],
    "prim::RaiseException": _raise,
    "prim::ListConstruct": lambda _, *items: [list(items)],
    "prim::TupleConstruct": lambda _, *items: [items],
    "prim::DictConstruct": lambda _, *items: [dict(zip(items[::2], items[1::2]))],
    **dict.fromkeys(("prim::ListUnpack", "prim::TupleUnpack"), lambda _, items: list(items)),
    **dict.fromkeys(("prim::TupleIndex", "aten::__getitem__"), _of_values(operator.getitem)),
    **dict.fromkeys(("prim::unchecked_cast", "prim::unchecked_unwrap_optional"), _of_values(lambda value: value)),
    "prim::Uninitialized": _of_values(lambda: None),
    "aten::append": _of_values(lambda items, item: items.append(item) or items),
    "aten::_set_item": _of_values(lambda items, key, item: operator.setitem(items, key, item) or items),
    "aten::__is__": _of_values(operator.is_),
    "aten::__isnot__": _of_values(operator.is_not),
    "aten::format": _of_values(str.format),
    "aten::warn": _of_values(lambda *_: None),
}


def _operator(node: torch.Node) -> Any:
    """None if the node is none, or changes a container."""
    if node.schema() == "(no schema)":
        return None
    declared = dynamo_internals.parse_schema(node.schema())
    if any(each.is_write and each.type.kind() != "TensorType" for each in declared.arguments):
        return None
    space, name = declared.name.split("::")
    return getattr(getattr(getattr(torch.ops, space), name), declared.overload_name or "default")


def _step(node: torch.Node) -> Step | None:
    if node.kind() in _STEPS:
        return _STEPS[node.kind()]
    if (op := _operator(node)) is None:
        return None
    declared = torch_internals.schema(op).arguments

    def call(node: torch.Node, *values: Any) -> list[Any]:
        keywords = {each.name: value for each, value in zip(declared, values) if each.kwarg_only}
        result = op(*values[: len(values) - len(keywords)], **keywords)
        return list(result) if node.outputsSize() > 1 else [result][: node.outputsSize()]

    return call


def _all_nodes(block: Any) -> Iterator[torch.Node]:
    for node in block.nodes():
        yield node
        yield from itertools.chain.from_iterable(map(_all_nodes, node.blocks()))


class _Script:
    def __init__(self, graph: torch.Graph) -> None:
        self.graph = graph
        self._steps = {node: _step(node) for node in _all_nodes(graph) if node.kind() not in ("prim::If", "prim::Loop")}
        self.has_products = any(dense.is_dense(node.kind().partition("::")[2]) for node in self._steps)
        self.unknown = sorted({node.kind() for node, step in self._steps.items() if step is None})

    def run(self, block: Any, inputs: list[Any], values: dict[int, Any]) -> list[Any]:
        values.update(zip((each.unique() for each in block.inputs()), inputs, strict=True))
        for node in block.nodes():
            given = [values[each.unique()] for each in node.inputs()]
            if node.kind() == "prim::If":
                results = self.run(list(node.blocks())[0 if given[0] else 1], [], values)
            elif node.kind() == "prim::Loop":
                turns, goes_on, *results = given
                for turn in range(turns):
                    if not goes_on:
                        break
                    goes_on, *results = self.run(next(node.blocks()), [turn, *results], values)
            else:
                results = self._steps[node](node, *given)  # type: ignore[misc]
            values.update(zip((each.unique() for each in node.outputs()), results, strict=True))
        return [values[each.unique()] for each in block.outputs()]


_scripts: weakref.WeakKeyDictionary[Any, _Script] = weakref.WeakKeyDictionary()


def _call(natively: Callable[..., Any], scripted: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if dense.thread.run_compiled is None:
        return natively(scripted, *args, **kwargs)
    script = _scripts.get(scripted) or _scripts.setdefault(scripted, _Script(scripted.inlined_graph))
    if not script.has_products:
        return natively(scripted, *args, **kwargs)
    if script.unknown:
        raise ExportError(f"optimize cannot compile TorchScript with {script.unknown[0]}; give the nn.Module instead")
    inputs = [scripted.owner, *args] if isinstance(scripted, torch.ScriptMethod) else list(args)
    declared = scripted.schema.arguments[len(inputs) :]
    if kwargs.keys() - {each.name for each in declared} or any(
        each.name not in kwargs and not each.has_default_value() for each in declared
    ):
        return natively(scripted, *args, **kwargs)  # which says what is wrong
    return script.run(script.graph, inputs + [kwargs.get(each.name, each.default_value) for each in declared], {})[0]


@functools.cache
def intercept_calls() -> None:
    """TorchScript asks no torch function mode. Outside an optimized model, its calls go on as they did."""
    for kind in (torch.ScriptMethod, torch.jit.ScriptFunction):
        kind.__call__ = _intercepting(kind.__call__)


def _intercepting(natively: Callable[..., Any]) -> Callable[..., Any]:
    @dynamo_internals.between_graphs
    def call(scripted: Any, /, *args: Any, **kwargs: Any) -> Any:
        return _call(natively, scripted, args, kwargs)

    return call
