"""Finds out whether a model's answer depends on the order of a dict's keys, or of the keywords in its `**kwargs`."""

from __future__ import annotations

import collections
import copy
import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from torchkiln.frontend.proof import variations
from torchkiln.frontend.proof.checks import Proof
from torchkiln.frontend.proof.running import Call
from torchkiln.frontend.torch_internals import pytree

Order = Callable[[list[Any]], list[Any]]
Reorder = Callable[[Any, Any, Order], tuple[Any, Any]]  # takes and gives positional and keyword arguments

_DICTS = (dict, collections.OrderedDict, collections.defaultdict)
_OTHER_ORDERS: Sequence[Order] = (lambda keys: keys[::-1], lambda keys: keys[1:] + keys[:1])


def orders_that_matter(proof: Proof, signature: inspect.Signature) -> dict[str, Any]:
    """As `structure.ORDERED` has them."""
    args, kwargs = proof.method.examples
    named = {name for name, each in signature.parameters.items() if each.kind is not each.VAR_KEYWORD}
    loose = [name for name in kwargs if name not in named]

    def in_dicts(args: Any, kwargs: Any, order: Order) -> tuple[Any, Any]:
        return _reordered(args, order), {name: _reordered(value, order) for name, value in kwargs.items()}

    def among_keywords(args: Any, kwargs: Any, order: Order) -> tuple[Any, Any]:
        return args, {name: kwargs[name] for name in [*kwargs.keys() & named, *order(loose)]}

    return {
        "dicts": _matters(proof, in_dicts, _most_keys([args, *kwargs.values()])),
        "keywords": loose if _matters(proof, among_keywords, len(loose)) else (),
    }


def _is_dict(value: Any) -> bool:
    return type(value) in _DICTS


def _most_keys(nest: Any) -> int:
    dicts = filter(_is_dict, pytree.tree_leaves(nest, is_leaf=_is_dict))
    return max((max(len(each), _most_keys([*each.values()])) for each in dicts), default=0)


def _reordered(nest: Any, order: Order) -> Any:
    def rebuild(value: Any) -> Any:
        if not _is_dict(value):
            return value
        twin = copy.copy(value)
        twin.clear()
        twin.update((key, _reordered(value[key], order)) for key in order(list(value)))
        return twin

    return pytree.tree_map(rebuild, nest, is_leaf=_is_dict)


def _matters(proof: Proof, reorder: Reorder, most_keys: int) -> bool:
    if most_keys < 2:
        return False

    def calls(examples: Any, order: Order) -> list[Call]:
        def call(args: Any, kwargs: Any) -> Any:
            result = proof.method.call(*reorder(args, kwargs, order))
            return _reordered(result, lambda keys: sorted(keys, key=repr))  # Equal dicts may differ in order.

        return [(dataclasses.replace(proof.method, call=call), examples)]

    runner = dataclasses.replace(proof.runner, gradients=False, is_exact=False)
    for boldness in (2, 1, 0):
        examples = variations.varied(proof.method.examples, 1, boldness, tells_apart=True)
        if not (usual := runner.eager(calls(examples, list))).error:
            break
    others = (runner.eager(calls(examples, order)) for order in _OTHER_ORDERS[: most_keys - 1])
    return any(other.error or runner.mismatch(calls(examples, list), usual, other) for other in others)
