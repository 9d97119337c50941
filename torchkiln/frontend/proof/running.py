"""Runs a series of calls on the model or on its graph, and compares what the two leave behind."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from torchkiln.frontend import torch_internals, torch_patches
from torchkiln.frontend.proof.differences import Difference, difference, usual_tolerance
from torchkiln.frontend.proof.sandbox import OpWatch, Sandbox, has_memory
from torchkiln.frontend.proof.snapshot import Snapshot
from torchkiln.frontend.torch_internals import pytree, storage_id
from torchkiln.frontend.tracing import markers, strides, structure
from torchkiln.frontend.tracing.graph import Location
from torchkiln.frontend.tracing.methods import users_results

_SEED = 0x70726F6F66  # one that no model sets for itself
# What an outcome calls a leaf of the results, a leaf of the arguments, and a parameter's gradient.
RESULT, ARGUMENT, GRADIENT = "result {}", "argument {}, after the call,", "the gradient of {}"
_ROUNDING_MARGIN = 16  # how many times further than jitter moves a result it may lie from eager's


@dataclass(eq=False)
class Captured:
    """A method of the model, and its graph. Both take `examples`, which are positional and keyword arguments."""

    call: Callable[[Any, Any], Any]
    program: ExportedProgram
    examples: tuple[Any, Any]
    state: dict[str, torch.Tensor]  # by place: what the graph keeps for a tensor that the model assigns
    autocast: torch.dtype | None

    def held(self) -> dict[str, Any]:
        return self.program.state_dict | self.program.constants

    def parameters(self) -> dict[str, torch.Tensor]:
        return {name: tensor for name, tensor in self.program.named_parameters() if has_memory(tensor)}


Call = tuple[Captured, tuple[Any, Any]]


@dataclass
class Outcome:
    values: list[dict[str, Any]] = field(default_factory=list)  # of each call: results, arguments and gradients
    state: dict[str, torch.Tensor] = field(default_factory=dict)  # what the calls have changed
    after: list[Snapshot] = field(default_factory=list)
    drew_from: list[Any] = field(default_factory=list)
    reseeded: Location | None = None
    error: Exception | None = None
    changes_containers: bool = False  # among the arguments


@dataclass
class Mismatch:
    call: int
    difference: Difference


@dataclass
class Runner:
    sandbox: Sandbox
    gradients: bool = False  # whether the first result is a loss
    grad_mode: bool = False
    is_exact: bool = False  # The graph has given eager's very bits, so that a small difference means something.

    def eager(self, calls: Sequence[Call], prepare: Callable[[], Any] | None = None, jitter: bool = False) -> Outcome:
        outcome = Outcome()
        with self._running(calls, outcome, lambda: OpWatch(self.sandbox, jitter)) as watch:
            if prepare:
                prepare()
            for method, arguments in self._each(calls, outcome, watch):
                with watch, torch.autocast("cpu", method.autocast, method.autocast is not None, cache_enabled=False):
                    result = method.call(*arguments)
                    if isinstance(result, structure.WithChanges):
                        result, outcome.changes_containers = result.result, True
                    self._record(method, outcome, pytree.tree_leaves(result), arguments)
                outcome.after.append(self.sandbox.now())
            now = outcome.after[-1].tensors()
            held = {storage_id(x) for method, _ in calls for x in method.held().values() if has_memory(x)}
            kept = {name for method, _ in calls for name in method.state}
            for name, old in self.sandbox.before.tensors().items():
                new = now.get(name, old)
                if has_memory(old) and (new is not old or self.sandbox.is_written(old)):
                    if (storage_id(old) in held or name in kept) and (new.shape, new.dtype) == (old.shape, old.dtype):
                        outcome.state[name] = new.detach().clone()
        return outcome

    def graph(self, calls: Sequence[Call], special_watch: OpWatch | None = None) -> Outcome:
        outcome = Outcome()
        with self._running(calls, outcome, lambda: special_watch or OpWatch(self.sandbox)) as watch:
            for method, arguments in self._each(calls, outcome, watch):
                given, held = iter(pytree.tree_leaves(arguments)), method.held()
                specs = method.program.graph_signature.input_specs
                inputs = [next(given) if spec.kind == InputKind.USER_INPUT else held.get(spec.target) for spec in specs]
                with watch, torch.autocast("cpu", enabled=False), markers.assignments_last():
                    with markers.requires_grad_kept(held.values()):
                        result = users_results(method.program, inputs, method.program.graph_module.forward(*inputs))
                    whole = method.program.call_spec.out_spec
                    in_containers = whole.num_leaves - structure.own_result(whole).num_leaves
                    self._record(method, outcome, result[: len(result) - in_containers], arguments)
            kept = {name: tensor for method, _ in calls for name, tensor in method.state.items()}
            for name, old in self.sandbox.before.tensors().items():
                new = kept.get(name, old)
                if has_memory(old) and self.sandbox.is_written(new) and new.shape == old.shape:
                    outcome.state[name] = new.detach().clone()
        return outcome

    @contextlib.contextmanager
    def _running(self, calls: Sequence[Call], outcome: Outcome, new_watch: Callable[[], OpWatch]) -> Iterator[OpWatch]:
        for method, _ in calls:
            self.sandbox.include(method.held().values())
        with self.sandbox.undone(), as_exported(self.grad_mode or self.gradients):
            torch.default_generator.manual_seed(_SEED)
            watch = new_watch()
            try:
                yield watch
            except Exception as error:
                outcome.error = error
            outcome.drew_from = [source for source in self.sandbox.sources if source.has_drawn()]
            outcome.reseeded = watch.reseeded_draw()

    def _each(self, calls: Sequence[Call], outcome: Outcome, watch: OpWatch) -> Iterator[Call]:
        for index, (method, arguments) in enumerate(calls):
            if self.gradients and index:  # as an optimizer does between two steps
                with watch, torch.no_grad():
                    for parameter in filter(lambda x: x.requires_grad, method.parameters().values()):
                        parameter.data.mul_(0.9)
            yield method, copied(arguments)

    def _record(self, method: Captured, outcome: Outcome, results: Sequence[Any], arguments: Any) -> None:
        if any(isinstance(x, torch_internals.FakeTensor) for x in results):
            raise RuntimeError("it has kept a tensor of the trace, in a cache that cannot be reached")
        values = {RESULT.format(index): x for index, x in enumerate(results)}
        values |= {ARGUMENT.format(index): x for index, x in enumerate(pytree.tree_leaves(arguments))}
        values = {name: x.detach().clone() if isinstance(x, torch.Tensor) else x for name, x in values.items()}
        loss = next(iter(results), None)
        if self.gradients and not outcome.values and isinstance(loss, torch.Tensor) and loss.numel() == 1:
            self.sandbox.clear_gradients()
            if loss.requires_grad:
                with torch.autocast("cpu", enabled=False), torch.autograd.set_multithreading_enabled(False):
                    loss.backward()
            for name, parameter in method.parameters().items():
                gradient = parameter.grad
                values[GRADIENT.format(name)] = None if gradient is None else gradient.to_dense()
        outcome.values.append(values)

    def mismatch(self, calls: Sequence[Call], eager: Outcome, other: Outcome, state: bool = True) -> Mismatch | None:
        """The first difference that rounding does not explain."""
        again = functools.cache(lambda jitter: self.eager(calls, jitter=jitter))

        def spread(jitter: bool, index: int | None, name: str) -> Difference:
            outcome = eager if again(jitter).error else again(jitter)
            return difference(name, self._value(outcome, index, name), self._value(eager, index, name))

        for index, name in self._compared(eager, other, state):
            expected, actual = (self._value(each, index, name) for each in (eager, other))
            found = difference(name, actual, expected, usual_tolerance(expected) / (100 if self.is_exact else 1))
            if found.ok:
                continue
            # A model that does not repeat its own result would excuse any difference.
            if (
                found.max_error > _ROUNDING_MARGIN * spread(True, index, name).max_error
                or not spread(False, index, name).ok
            ):
                return Mismatch(len(calls) - 1 if index is None else index, found)
        return None

    def is_identical(self, eager: Outcome, other: Outcome, state: bool = False) -> bool:
        pairs = ((self._value(eager, *key), self._value(other, *key)) for key in self._compared(eager, other, state))
        return all(difference("", *pair).max_error == 0 for pair in pairs)

    def _compared(self, eager: Outcome, other: Outcome, state: bool) -> list[tuple[int | None, str]]:
        calls = enumerate(zip(eager.values, other.values))
        keys: list[tuple[int | None, str]] = [(index, name) for index, (a, b) in calls for name in a | b]
        return keys + [(None, name) for name in eager.state | other.state if state]

    def _value(self, outcome: Outcome, index: int | None, name: str) -> Any:
        if index is None:
            return outcome.state.get(name, self.sandbox.before.places[name].value)
        return outcome.values[index].get(name)


def copied(arguments: Any) -> Any:
    def copy(tensor: torch.Tensor) -> torch.Tensor:
        return strides.copy_with_layout(tensor) if has_memory(tensor) else tensor.clone()

    return pytree.tree_map_only(torch.Tensor, copy, arguments)


@contextlib.contextmanager
def as_exported(grad_mode: bool) -> Iterator[None]:
    """Eager takes the paths that a trace takes, and compiles nothing."""
    with (
        # The fast path of attention leaves other values at padded positions.
        torch_patches.patched(torch.backends.mha, "get_fastpath_enabled", lambda: False),
        torch.set_grad_enabled(grad_mode),
        warnings.catch_warnings(action="ignore"),
        torch_internals.uncompiled_calls(),
    ):
        yield
