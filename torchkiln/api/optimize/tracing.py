"""Exports a method for one call, with as many of its sizes dynamic as the model allows."""

from __future__ import annotations

import contextlib
import operator
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from iree.compiler import ir
from torch.export import Dim

from torchkiln.api.exported import ExportOutput
from torchkiln.api.exporting import export
from torchkiln.api.optimize.calls import Call, contents, rebuild
from torchkiln.api.optimize.watch import exporting
from torchkiln.common.signature import Method
from torchkiln.errors import ArgumentError, ExportError, UnsupportedError
from torchkiln.runtime_bridge.shapes import bind_sizes

# The least batch and length that kernels for tokens are tuned for. A first call is often one short text.
_TYPICAL_TOKENS = (8, 64)


class FlatMethod(torch.nn.Module):
    """Takes a call's tensors. Gives the method's result, and the arguments whose containers it changed."""

    def __init__(self, model: torch.nn.Module, name: str, layout: tuple[Any, ...]) -> None:
        super().__init__()
        self.model, self.training = model, model.training
        self._call = lambda model, *args, **kwargs: getattr(model, name)(*args, **kwargs)
        self._rebuild = lambda inputs: {key: rebuild(each, inputs) for key, each in layout}

    def forward(self, inputs: dict[str, torch.Tensor]) -> Any:
        arguments = self._rebuild(inputs)
        before = {key: list(contents(value)) for key, value in arguments.items()}
        args = [value for key, value in arguments.items() if isinstance(key, int)]
        result = self._call(self.model, *args, **{k: value for k, value in arguments.items() if isinstance(k, str)})
        exporting.get().accept_side_effects()
        changed = []
        for key, value in arguments.items():
            after = list(contents(value))
            if len(after) != len(before[key]) or not all(map(operator.is_, after, before[key])):
                changed.append((key, value))
        return result, changed


def accepts(method: Method, call: Call) -> bool:
    try:
        bind_sizes(method, [tensor.shape for tensor in call.tensors.values()])
    except ArgumentError:
        return False
    return True


def export_call(model: torch.nn.Module, name: str, call: Call) -> ExportOutput:
    flat = type(type(model).__name__, (FlatMethod,), {})(model, name, call.layout)  # Errors name its class.
    with torch.inference_mode(False), torch.no_grad():
        tensors = {key: tensor.detach().clone() for key, tensor in call.tensors.items()}
        for examples, axes in _attempts(tensors):
            with contextlib.suppress(ExportError, UnsupportedError), warnings.catch_warnings(record=True) as raised:
                # Sizes that this program does not take will get another.
                warnings.filterwarnings("ignore", "the export holds only if|an op of the model needs a fixed size")
                exported = export(flat, examples, dynamic_shapes=(axes,))
                if not accepts(exported.signature.methods[0], call):
                    continue
                _tune(exported, list(tensors.values()))
                break
        else:
            return export(flat, tensors)
    for warning in raised:
        warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)
    return exported


def _attempts(tensors: dict[str, torch.Tensor]) -> Iterator[tuple[dict[str, torch.Tensor], dict[str, Any]]]:
    """Examples and their dynamic axes: all of them, and then only the first of each tensor."""
    batches = [tensor.shape[0] for tensor in tensors.values() if tensor.dim() > 1 and tensor.numel()]
    choices = [tensors]
    if set(batches) == {1}:  # PyTorch fixes a size that is 1 in the example.
        choices.insert(0, {key: torch.cat([x, x]) if x.shape[:1] == (1,) else x for key, x in tensors.items()})
    tried = []
    for count in (None, 1):
        for examples in choices:
            free = {key: [axis for axis, size in enumerate(x.shape[:count]) if size > 1] for key, x in examples.items()}
            if any(free.values()) and free not in tried:
                tried.append(free)
                yield examples, {key: dict.fromkeys(axes, Dim.AUTO) or None for key, axes in free.items()}


def _tune(exported: ExportOutput, tensors: list[torch.Tensor]) -> None:
    """States the sizes to choose tiles for, which are not those of a doubled example."""
    shapes = [list(tensor.shape) for tensor in tensors]
    if all(tensor.dim() == 2 and not tensor.is_floating_point() for tensor in tensors):
        shapes = [list(map(max, shape, _TYPICAL_TOKENS)) for shape in shapes]
    module = exported.mlir_module
    function = next(each for each in module.regions[0].blocks[0] if each.attributes["sym_name"].value == "main")
    with module.context:
        arguments = [{each.name: each.attr for each in attributes} for attributes in function.attributes["arg_attrs"]]
        for attributes, shape in zip(arguments, shapes):
            if "torchkiln.example_shape" in attributes:
                attributes["torchkiln.example_shape"] = ir.ArrayAttr.get([ir.StringAttr.get(str(n)) for n in shape])
        function.attributes["arg_attrs"] = ir.ArrayAttr.get([ir.DictAttr.get(each) for each in arguments])
