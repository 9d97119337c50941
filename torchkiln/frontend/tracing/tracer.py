"""Runs a Python function on fake tensors and records what it does as a functional Graph.

Calls pass through PyTorch's functionalization, which removes mutation, and then reach the recorder.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from torchkiln.frontend import quick_shapes, torch_internals
from torchkiln.frontend.torch_internals import (
    FakeTensor,
    FakeTensorMode,
    FunctionalTensor,
    outside_tracing,
    schema,
    storage_id,
)
from torchkiln.frontend.tracing import strides
from torchkiln.frontend.tracing.graph import SYMBOLIC, Graph, Location, OpCall, TensorValue, leaves, map_leaves
from torchkiln.frontend.tracing.layouts import LayoutDependence
from torchkiln.frontend.tracing.registry import registered_for
from torchkiln.frontend.tracing.symbols import Symbols

aten = torch.ops.aten

# They have no result and do nothing that a compiled program should repeat.
_IGNORED = {
    "aten::_assert_tensor_metadata",
    "aten::_print",
    "aten::sym_constrain_range",
    "aten::sym_constrain_range_for_size",
}
_current: contextvars.ContextVar[Recorder] = contextvars.ContextVar("recorder")


def current_recorder() -> Recorder:
    return _current.get()


@dataclass
class Tracer:
    """What all traces of one method share."""

    fake_mode: FakeTensorMode
    supported: frozenset[str]
    symbols: Symbols = field(init=False)
    layouts: LayoutDependence = field(default_factory=LayoutDependence)

    def __post_init__(self) -> None:
        self.symbols = Symbols(self.fake_mode.shape_env)

    def has_pattern(self, op: Any) -> bool:
        return str(op) in self.supported or str(getattr(op, "overloadpacket", op)) in self.supported

    def fake(self, like: TensorValue | torch.Tensor) -> torch.Tensor:
        """A new fake tensor: contiguous for a TensorValue, and with a tensor's own strides."""
        if isinstance(like, TensorValue):
            with outside_tracing(), self.fake_mode:
                return torch.empty(like.shape, dtype=like.dtype)
        with outside_tracing():
            return torch_internals.fake_tensor(self.fake_mode, like.shape, like.stride(), like.dtype)

    def trace(
        self,
        function: Callable[..., Any],
        inputs: Sequence[TensorValue | torch.Tensor],
        location: Location,
        *,
        autograd: bool = False,
    ) -> tuple[Graph, dict[int, TensorValue]]:
        """The graph of `function`, with its results flattened, and the new values of the inputs that it changes."""
        fakes = [self.fake(like) for like in inputs]
        recorder = Recorder(self, location)
        graph = recorder.graph
        graph.inputs = [recorder.bind(fake, TensorValue.like(fake)) for fake in fakes]
        with recorder.recording(autograd):
            tensors = [recorder.wrap(fake) for fake in fakes]
            results = function(*tensors)
            graph.outputs = [recorder.value_of(result) for result in leaves(results)]
            finals = [recorder.value_of(tensor) for tensor in tensors]
        return graph, {index: final for index, final in enumerate(finals) if final is not graph.inputs[index]}


class Recorder(torch_internals.BelowFunctionalization):
    """Appends each call that reaches it to `graph`."""

    def __init__(self, tracer: Tracer, location: Location) -> None:
        super().__init__()
        self.tracer = tracer
        self.graph = Graph()
        self.location = location
        self.has_autograd = False
        self.forward_locations: dict[int | None, Location] = {}  # by autograd's sequence number
        self._functionalizer = _Functionalizer(self)
        self._values: dict[int, tuple[torch.Tensor, TensorValue]] = {}  # holding a tensor keeps its id its own
        self._owners: dict[int, torch.Tensor] = {}  # the first tensor seen on each storage

    @contextlib.contextmanager
    def recording(self, autograd: bool) -> Iterator[None]:
        self.has_autograd = autograd
        token = _current.set(self)
        try:
            with torch_internals.fake_dispatch(self.tracer.fake_mode, autograd), self, self._functionalizer:
                yield
        finally:
            _current.reset(token)

    def bind(self, fake: torch.Tensor, value: TensorValue) -> TensorValue:
        self._values[id(fake)] = fake, value
        if fake.layout == torch.strided:
            self._owners.setdefault(storage_id(fake), fake)
        return value

    def wrap(self, fake: Any) -> Any:
        return self._functionalizer.wrap(fake) if isinstance(fake, torch.Tensor) else fake

    def standing_for(self, value: TensorValue, like: TensorValue | torch.Tensor) -> torch.Tensor:
        """A new tensor of the trace, laid out as `like` is."""
        self.bind(fake := self.tracer.fake(like), value)
        return self.wrap(fake)

    def new_input(self, like: torch.Tensor) -> torch.Tensor:
        return self.standing_for(TensorValue.like(like), like)

    def value_of(self, tensor: Any) -> Any:
        if not isinstance(tensor, torch.Tensor):
            return tensor
        tensor = _unwrap(tensor)
        if id(tensor) in self._values:
            return self._values[id(tensor)][1]
        if isinstance(tensor, FakeTensor):
            raise NotImplementedError("it uses a tensor that is not among its arguments")
        if tensor.requires_grad and self.has_autograd:
            raise NotImplementedError("it uses a parameter that is not among its arguments")
        with outside_tracing():
            return self.bind(tensor, TensorValue.constant(tensor.detach()))

    def emit(self, op: Any, args: Sequence[Any], results: Sequence[Any], **fields: Any) -> list[Any]:
        """Records an op that is not run. `results` describe its tensors; new ones that stand for them are returned."""
        fakes = [self.tracer.fake(TensorValue.like(like)) if hasattr(like, "shape") else like for like in results]
        self._append(op, tuple(args), {}, fakes, **fields)
        return [self.wrap(fake) for fake in fakes]

    def _append(self, op: Any, args: Any, kwargs: Any, results: Any, **fields: Any) -> None:
        args, kwargs = map_leaves(self.value_of, (args, kwargs))
        values = [
            self.bind(item, TensorValue.like(item)) if isinstance(item, torch.Tensor) else item for item in results
        ]
        location = self.forward_locations.get(torch_internals.running_autograd_number(), self.location)
        self.graph.nodes.append(OpCall(op, args, kwargs, values, location, **fields))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.name() in _IGNORED:
            return None
        if func in (aten.lift_fresh.default, aten.lift_fresh_copy.default) and not isinstance(args[0], FakeTensor):
            fake = func(*args)
            self.bind(fake, self.value_of(args[0]))
            return fake
        if func in strides.STRIDED_OPS:
            return self._record_strided(func, args, kwargs)
        result = func(*map_leaves(self._as_fake, args), **map_leaves(self._as_fake, kwargs))
        if func in (aten.view.default, aten._unsafe_view.default) and not args[1] and result.dim():
            result = self.tracer.fake(TensorValue(result.dtype, ()))  # PyTorch keeps a size that depends on data here.
        results = list(leaves(result)) if schema(func).returns else []
        reads_data = torch.Tag.data_dependent_output in func.tags and isinstance(result, SYMBOLIC)
        if reads_data or not schema(func).returns or any(isinstance(item, torch.Tensor) for item in results):
            self._append(func, args, kwargs, results)
        return result

    def _as_fake(self, leaf: Any) -> Any:
        is_real = isinstance(leaf, torch.Tensor) and not isinstance(leaf, FakeTensor)
        return self.tracer.fake(leaf) if is_real else leaf

    def _record_strided(self, func: Any, args: Any, kwargs: Any) -> torch.Tensor:
        result = func(*args, **kwargs)
        owner = self._owners[storage_id(args[0])]
        with self:
            equal = strides.without_layout(func, owner, *args, **kwargs)
        self.bind(result, self.value_of(equal))
        return result


def _unwrap(leaf: Any) -> Any:
    return leaf.from_functional() if isinstance(leaf, FunctionalTensor) else leaf


def _may_alias_or_mutate(op: Any) -> bool:
    annotated = any(argument.alias_info is not None for argument in schema(op).arguments)
    return annotated or torch.Tag.maybe_aliasing_or_mutating in op.tags


class _Functionalizer(torch_internals.Functionalization):
    """PyTorch's functionalization, except that composite ops which we know stay whole."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder
        self._decomposing: set[Any] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_plain = all(kind in (torch.Tensor, FakeTensor, FunctionalTensor) for kind in types)
        if is_plain and func not in FunctionalTensor.metadata_fns:
            if _may_alias_or_mutate(func):
                result = self._mutate(func, args, kwargs)
                if result is not NotImplemented:
                    return result
            elif self._stays_whole(func):
                result = func(*map_leaves(_unwrap, args), **map_leaves(_unwrap, kwargs))
                return map_leaves(self._recorder.wrap, result)
        return super().__torch_dispatch__(func, types, args, kwargs)

    def _stays_whole(self, func: Any) -> bool:
        if func in (aten._unsafe_view.default, aten.lift_fresh_copy.default, aten.native_batch_norm.default):
            return False
        known = self._recorder.tracer.has_pattern(func) or registered_for(func)
        return bool(known) or not schema(func).returns

    def _mutate(self, func: Any, args: Any, kwargs: Any) -> Any:
        """A decomposition of an op that mutates must run here, while mutation still exists."""
        if (func.is_view and func.namespace == "aten") or func in self._decomposing:
            return NotImplemented
        if (new := self._new_value(func, args, kwargs)) is not None:
            return torch_internals.overwrite(args[0], new)
        self._decomposing.add(func)
        try:
            for decompose in registered_for(func):
                with self:
                    result = decompose(*args, **kwargs)
                if result is not NotImplemented:
                    return result
        finally:
            self._decomposing.remove(func)
        if func.namespace != "aten" and schema(func).is_mutable and not torch_internals.is_composite(func):
            raise NotImplementedError("a custom op that changes its arguments needs a decomposition")
        return NotImplemented

    def _new_value(self, func: Any, args: Any, kwargs: Any) -> FakeTensor | None:
        """Of a pointwise op in place. Functionalization would first run it on meta tensors, for 0.1 s."""
        plain = _without_mutation(func)
        if plain is None or type(args[0]) is not FunctionalTensor or not self._stays_whole(plain):
            return None
        operands, options = map_leaves(_unwrap, (args, kwargs))
        like = quick_shapes.result_of_op(plain, operands, options)
        return plain(*operands, **options) if getattr(like, "dtype", None) == args[0].dtype else None


@functools.cache
def _without_mutation(op: Any) -> Any:
    name = torch_internals.base_name(op)
    if not name.endswith("_") or not quick_shapes.is_pointwise(op) or registered_for(op):
        return None
    plain = getattr(getattr(aten, name[:-1], None), torch_internals.overload_name(op), None)
    names = [[each.name for each in schema(form).arguments] for form in (op, plain or op)]
    return plain if names[0] == names[1] else None
