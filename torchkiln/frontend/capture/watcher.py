"""Sees the model's calls into torch while it is traced, and keeps those that torch.export would drop or fail on."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchkiln.frontend import torch_internals
from torchkiln.frontend.capture.known_values import KnownValues
from torchkiln.frontend.capture.raising_branches import FAILED, outcome_without_error
from torchkiln.frontend.capture.size_tests import SizeTests
from torchkiln.frontend.proof.sandbox import Sandbox
from torchkiln.frontend.torch_internals import FakeTensor
from torchkiln.frontend.tracing import markers, strides
from torchkiln.frontend.tracing.locations import is_own_file, users_location

aten = torch.ops.aten

_READS = (Tensor.item, Tensor.tolist, Tensor.__int__, Tensor.__float__, Tensor.__index__)
_LAYOUT_READS = (Tensor.stride, Tensor.storage_offset, Tensor.is_contiguous, Tensor.dim_order)


class Watcher(TorchFunctionMode):
    def __init__(self, sandbox: Sandbox, known: KnownValues, sizes: SizeTests, follows_autograd: bool) -> None:
        super().__init__()
        self._sandbox, self._known = sandbox, known
        self._follows_autograd = follows_autograd
        self.saw_gradients = False
        self.layout_read: str | None = None
        self._handlers: dict[Any, Callable[..., Any]] = {
            Tensor.data.__get__: self._get_data,
            Tensor.data.__set__: self._set_data,
            Tensor.requires_grad.__set__: self._set_requires_grad,
            Tensor.requires_grad_: self._set_requires_grad,
            torch.autograd.grad: self._gradients,
            Tensor.contiguous: self._contiguous,
            Tensor.to: self._to,
            **dict.fromkeys(torch_internals.ALL_TRUE, lambda _, tensor: tensor.all()),
            **dict.fromkeys(torch_internals.ANY_TRUE, lambda _, tensor: tensor.any()),
            Tensor.__bool__: known.read,
            torch.is_nonzero: known.read,
            **dict.fromkeys(_READS if known.reads_numbers else (), known.read),
            **dict.fromkeys(_LAYOUT_READS, self._read_layout),
            **dict.fromkeys((torch.sym_max, torch.sym_min), sizes.extreme),
        }

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():  # which torch.cond traces its branches with
            return func(*args, **kwargs)
        if func is Tensor.__bool__ and (outcome := outcome_without_error(sys._getframe(1))) is not None:
            aten._assert_async.msg(args[0].bool() if outcome else args[0].logical_not(), FAILED)
            return outcome
        if handler := self._handlers.get(func):
            return handler(func, *args, **kwargs)
        name = getattr(func, "__name__", "")
        # Tracing carries out some arithmetic in place on tensors that it has not replaced by fakes.
        if args and (name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))):
            self._sandbox.about_to_write(args[0])
        return func(*args, **kwargs)

    def _get_data(self, _: Any, tensor: Tensor) -> Tensor:
        return markers.get_data(tensor) if self._follows_autograd else tensor.detach()

    def _set_data(self, func: Any, tensor: Tensor, value: Any) -> None:
        if not isinstance(value, Tensor):
            func(tensor, value)
        elif not strides.is_same_view(tensor, value):
            markers.set_data(tensor, value)

    def _set_requires_grad(self, func: Any, tensor: Tensor, requires_grad: bool = True) -> Any:
        if self._follows_autograd and not torch_internals.is_transforming():
            markers.set_requires_grad(tensor, requires_grad)
        return func(tensor, requires_grad)

    def _gradients(self, func: Any, outputs: Any, inputs: Any, grad_outputs: Any = None, **options: Any) -> Any:
        is_plain = all(isinstance(x, Tensor) for x in (*outputs, *inputs)) and not options.get("is_grads_batched")
        if not is_plain or torch_internals.is_transforming():
            return func(outputs, inputs, grad_outputs, **options)
        self.saw_gradients = True
        if not self._follows_autograd:
            return func(outputs, inputs, grad_outputs, **options)
        weights = [grad_outputs] * len(outputs) if isinstance(grad_outputs, Tensor | None) else list(grad_outputs)
        used = [x for x in inputs if not options.get("allow_unused") or _leads_to(outputs, x)]
        found = iter(markers.gradients(outputs, used, weights, bool(options.get("create_graph"))) if used else ())
        missing = torch.zeros_like if options.get("materialize_grads") else lambda _: None
        return tuple(next(found) if any(x is each for each in used) else missing(x) for x in inputs)

    def _contiguous(self, func: Any, tensor: Tensor, memory_format: Any = torch.contiguous_format) -> Tensor:
        """The call leaves no trace if the example is contiguous. The alias keeps the result apart from `tensor`."""
        if not isinstance(tensor, FakeTensor) or isinstance(tensor, torch.nn.Parameter):
            return func(tensor, memory_format=memory_format)
        return aten.contiguous.default(aten.alias.default(tensor), memory_format=memory_format)

    def _to(self, func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        is_relaid = isinstance(tensor, FakeTensor) and kwargs.get("memory_format") not in (None, torch.preserve_format)
        return func(aten.alias.default(tensor) if is_relaid else tensor, *args, **kwargs)

    def _read_layout(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        if self.layout_read is None and is_own_file((location := users_location()).file):
            self.layout_read = f"{func.__name__} at {location}"
        return func(*args, **kwargs)


def _leads_to(outputs: Any, tensor: Tensor) -> bool:
    pending = [torch.autograd.graph.get_gradient_edge(output).node for output in outputs]
    seen = set(pending)
    while pending:
        sources = {source for source, _ in pending.pop().next_functions if source is not None} - seen
        seen |= sources
        pending += sources
    return torch.autograd.graph.get_gradient_edge(tensor).node in seen
