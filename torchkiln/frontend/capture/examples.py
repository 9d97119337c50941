"""Checks the example arguments, and makes the copies that are traced."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.export import Dim, ExportedProgram, ShapesCollection

from torchkiln.errors import ExportError
from torchkiln.frontend import torch_internals
from torchkiln.frontend.capture.entry import Entry, describe
from torchkiln.frontend.proof.sandbox import has_memory
from torchkiln.frontend.torch_internals import pytree, storage_id
from torchkiln.frontend.tracing import strides
from torchkiln.frontend.tracing.methods import traced_inputs
from torchkiln.frontend.tracing.symbols import set_example


def checked(entry: Entry, args: Any, kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(args, torch.Tensor | np.ndarray):
        raise ExportError(f"args must be a tuple of arguments, but it is a bare {describe(args)}; write args=(x,)")
    if not isinstance(args, tuple | list | None):
        raise ExportError(f"args must be a tuple of arguments, got {describe(args)}")
    if not isinstance(kwargs, Mapping | None):
        raise ExportError(f"kwargs must be a dict of arguments, got {describe(kwargs)}")
    args, kwargs = tuple(args or ()), dict(kwargs or {})
    try:
        entry.signature.bind(*args, **kwargs)
    except TypeError as error:
        raise ExportError(misfit(entry, args, kwargs, str(error))) from None
    return _with_tensors_for_arrays((args, kwargs))


def _with_tensors_for_arrays(examples: Any) -> Any:
    def convert(leaf: np.ndarray | np.generic) -> Any:
        return torch.from_numpy(leaf.copy("K")) if isinstance(leaf, np.ndarray) else leaf.item()

    # Rebuilding a registered class, such as a cache, can lose some of its attributes.
    if not any(isinstance(leaf, np.ndarray | np.generic) for leaf in pytree.tree_leaves(examples)):
        return examples
    return pytree.tree_map_only((np.ndarray, np.generic), convert, examples)


def misfit(entry: Entry, args: Any, kwargs: Any, reason: str) -> str:
    given = [*map(describe, args), *(f"{name}={describe(value)}" for name, value in kwargs.items())]
    return f"the example arguments do not fit {entry.name}: {reason}\n  given: {', '.join(given) or 'no arguments'}"


def distinct(examples: Any, keep_layout: bool, keep_grad: bool) -> Any:
    """torch.export takes one tensor that is given twice for one argument, whatever later calls pass."""
    seen: set[int] = set()

    def own(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor) or leaf.layout != torch.strided:
            return leaf
        is_shared = storage_id(leaf) in seen or torch_internals.is_view(leaf) or leaf.storage_offset() != 0
        seen.add(storage_id(leaf))
        if not (is_shared or leaf.requires_grad or leaf.is_inference()):
            return leaf
        copy = strides.copy_with_layout(leaf.detach()) if keep_layout and has_memory(leaf) else leaf.detach().clone()
        return copy.requires_grad_() if keep_grad and leaf.requires_grad else copy

    return pytree.tree_map(own, examples)


def layouts(examples: Any) -> list[Any]:
    return [(x.stride(), x.storage_offset()) for x in pytree.tree_leaves(examples) if has_memory(x)]


def enlarged(entry: Entry, examples: Any, dynamic_shapes: Any, originals: Any) -> tuple[Any, Any]:
    """torch.export cannot vary a size that is 1 in the example, as a batch often is, so such a size is made 2.

    Returns the examples and their shapes. A collection knows tensors by identity, so `originals` are the user's own.
    """
    if isinstance(dynamic_shapes, ShapesCollection):
        specs = dynamic_shapes.dynamic_shapes(lambda leaves: None, (pytree.tree_leaves(originals),))["leaves"]
        (leaves, nesting), shapes = pytree.tree_flatten(examples), ShapesCollection()
        leaves = _enlarge(leaves, specs)
        for leaf, spec in zip(leaves, specs, strict=True):
            if spec is not None:
                shapes[leaf] = spec
        return pytree.tree_unflatten(leaves, nesting), shapes
    args, kwargs = examples
    if not isinstance(dynamic_shapes, dict | tuple | list):
        return examples, dynamic_shapes
    bound = entry.signature.bind(*args, **kwargs)
    specs = dynamic_shapes if isinstance(dynamic_shapes, dict) else dict(zip(bound.arguments, dynamic_shapes))
    bound.arguments.update(_enlarge(dict(bound.arguments), specs))
    given = dict(zip(entry.signature.parameters, bound.args)) | bound.kwargs
    return (bound.args[: len(args)], {name: given[name] for name in kwargs}), dynamic_shapes


def _enlarge(example: Any, spec: Any) -> Any:
    if not isinstance(spec, dict | tuple | list):
        return example
    specs = spec if isinstance(spec, dict) else dict(enumerate(spec))
    if isinstance(example, torch.Tensor):
        for axis, size in specs.items():
            must_vary = type(size) is Dim or getattr(size, "type", None) is Dim.DYNAMIC.type
            if must_vary and axis in range(-example.dim(), example.dim()) and example.shape[axis] == 1:
                example = torch.cat([example, example], axis)
    elif type(example) is dict:
        example = {key: _enlarge(item, specs.get(key)) for key, item in example.items()}
    elif type(example) in (tuple, list):
        example = type(example)(_enlarge(item, specs.get(index)) for index, item in enumerate(example))
    return example


def tune_for_given_sizes(program: ExportedProgram, examples: Any) -> None:
    for traced, given in zip(traced_inputs(program), pytree.tree_leaves(examples), strict=False):
        if isinstance(traced, torch.Tensor) and isinstance(given, torch.Tensor):
            for size, number in zip(traced.shape, given.shape, strict=False):
                set_example(size, number)
