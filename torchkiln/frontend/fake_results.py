"""Works out each distinct op's result without data once. Layers that repeat it take a tenth of the time.

PyTorch has such a cache too, but rebuilds every symbolic size and stride at each hit.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch

from torchkiln.frontend import quick_shapes, quick_views, torch_internals
from torchkiln.frontend.torch_internals import FakeTensor, FakeTensorMode, OpOverload, schema, storage_id

_UNREPEATABLE = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.inplace_view}
_UNSAFE_VIEW = torch.ops.aten._unsafe_view.default
_LITERALS = (bool, int, float, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format)


class _Irregular(Exception):
    """The call is left to PyTorch each time."""


class _Result(NamedTuple):
    dtype: torch.dtype
    geometry: tuple[Any, Any, Any]  # shape, strides and offset
    is_view: bool  # of the first operand

    def made(self, mode: FakeTensorMode, first_operand: Any) -> FakeTensor:
        if self.is_view:
            return torch_internals.fake_view(first_operand, self.geometry)
        return torch_internals.fake_tensor(mode, *self.geometry[:2], self.dtype)


def result_of(mode: FakeTensorMode, op: OpOverload, args: Any, kwargs: Any, usual: Callable[[bool], Any]) -> Any:
    """The mode keeps what is known, so our trace starts with all that torch.export has worked out."""
    known: dict[Hashable, tuple[type | None, list[_Result]] | None] = vars(mode).setdefault("_torchkiln_results", {})
    try:
        key = _is_repeatable(op) and (op, _settings(mode), _described((args, tuple(kwargs.items())), mode))
    except _Irregular:
        key = False
    if key and (found := known.get(key)):
        kind, results = found
        made = [each.made(mode, args[0]) for each in results]
        return kind(made) if kind else made[0]
    is_new = bool(key) and key not in known
    result = None
    first = args[0][0] if isinstance(args[0], list) and args[0] else args[0]
    if getattr(first, "fake_mode", None) is mode:
        quick_rule = quick_views.view_of if op.is_view or op is _UNSAFE_VIEW else quick_shapes.result_of_op
        result = quick_rule(op, args, kwargs)
    result = usual(not is_new and not _is_a_step_of_a_view(op)) if result is None else result
    if is_new:
        kind, known[key] = type(result) if type(result) in (tuple, list) else None, None
        with contextlib.suppress(_Irregular):
            known[key] = kind, _results(result if kind else [result], mode, args, kwargs)
    return result


def _is_a_step_of_a_view(op: OpOverload) -> bool:
    """PyTorch takes longer to put one of these in its cache than to work it out."""
    return op.is_view and (op.namespace == "prims" or op is torch.ops.aten.as_strided.default)


@functools.cache
def _is_repeatable(op: OpOverload) -> bool:
    is_special = op.name().startswith(("aten::as_strided", "aten::lift", "aten::_efficientzero", "aten::_assert"))
    return op.namespace == "aten" and not (schema(op).is_mutable or _UNREPEATABLE.intersection(op.tags) or is_special)


def _settings(mode: FakeTensorMode) -> Hashable:
    return torch.get_default_dtype(), torch.is_inference_mode_enabled(), torch_internals.guards_are_kept(mode)


def _described(value: Any, mode: FakeTensorMode) -> Hashable:
    if type(value) is int:
        return value
    if type(value) is torch.SymInt and value.node.hint is not None:
        return (value.node.expr,)
    if isinstance(value, tuple | list):
        return tuple([_described(each, mode) for each in value])
    if type(value) in _LITERALS:
        return repr(value)
    if type(value) is not FakeTensor or value.fake_mode is not mode or not quick_shapes.is_ordinary(value):
        raise _Irregular
    return value.dtype, _described((value.shape, value.stride(), value.storage_offset()), mode)


def _results(tensors: Any, mode: FakeTensorMode, args: Any, kwargs: Any) -> list[_Result]:
    operands = [x for x in torch_internals.pytree.tree_leaves((args, kwargs)) if isinstance(x, FakeTensor)]
    taken, results = set(map(storage_id, operands)), []
    for each in tensors:
        if not isinstance(each, FakeTensor) or any(each is operand for operand in operands) or each.requires_grad:
            raise _Irregular
        _described(each, mode)
        geometry = torch_internals.geometry_of(each)
        if storage_id(each) not in taken:
            if quick_shapes.expression(each.storage_offset()) != 0:
                raise _Irregular
            taken.add(storage_id(each))
            results.append(_Result(each.dtype, geometry, is_view=False))
        elif operands[0] is args[0] and storage_id(each) == storage_id(args[0]) and each.dtype == args[0].dtype:
            if any(storage_id(each) == storage_id(other) for other in operands[1:]):
                raise _Irregular
            results.append(_Result(each.dtype, geometry, is_view=True))
        else:
            raise _Irregular
    return results
