"""The proof: whatever torch.export has not seen shows as a difference between the model and its graph."""

from __future__ import annotations

import dataclasses
import functools
import linecache
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torchkiln.errors import ExportError
from torchkiln.frontend.proof import variations
from torchkiln.frontend.proof.generators import RandomSource
from torchkiln.frontend.proof.reference import Evidence
from torchkiln.frontend.proof.running import Call, Captured, Mismatch, Outcome, Runner
from torchkiln.frontend.proof.sandbox import Sandbox, has_memory
from torchkiln.frontend.proof.snapshot import Place, Snapshot
from torchkiln.frontend.torch_internals import FakeTensor, pytree
from torchkiln.frontend.tracing.graph import Location
from torchkiln.frontend.tracing.locations import is_users_file, node_location, users_location

_CALLS = 3  # State that a first call sets and a second one combines shows in the third.


class HiddenStateError(ExportError):
    """`after` has what one call leaves in each of the places that it assigns."""

    after: dict[str, Place]


class RejectedExamplesError(ExportError):
    """The model itself fails on its examples."""


class Proof:
    def __init__(self, sandbox: Sandbox, method: Captured, gradients: bool) -> None:
        self.runner = Runner(sandbox, gradients)
        self.method = method
        self.sandbox = sandbox
        self.evidence: Evidence | None = None
        self.changes: list[str] = []  # the Python attributes that a call assigns

    def check(self, is_guessed: bool = False) -> None:
        """`is_guessed` says that the graph starts from other state than the model, so no difference is excused."""
        tensors = pytree.tree_leaves((self.method.examples, self.method.held()))
        if any(getattr(x, "is_meta", False) for x in tensors):  # The trace refuses them by name.
            return
        if any(isinstance(x, FakeTensor) for x in tensors):
            raise _unverified("its examples or weights are fake tensors")
        eager = self._first_call()
        self.evidence = Evidence(self.method.examples, self.runner.grad_mode, dataclasses.replace(eager, after=[]))
        self.changes = self.sandbox.before.changes(eager.after[0])
        for source in eager.drew_from:
            self._check_draws(source)
        registered = {*self.method.program.graph_signature.buffers, *self.method.program.graph_signature.parameters}
        has_other_state = eager.reseeded or eager.state.keys() - registered
        if has_other_state or (self.changes and (is_guessed or not self._only_names_a_mode(eager.after[0]))):
            self._check_later_calls(is_guessed)

    def _only_names_a_mode(self, after: Snapshot) -> bool:
        """Whether the first call has set strings, after which a call sets nothing and still does what the graph does.

        Classifiers of transformers note their kind of loss so. A forward pass of each side then does for three steps.
        """
        places = [(self.sandbox.before.places.get(name), after.places.get(name)) for name in self.changes]
        settings = [(old, new.value) for old, new in places if old and old.table and new and type(new.value) is str]
        if len(settings) < len(places):
            return False

        def as_after_a_call() -> None:
            for place, value in settings:
                place.put(value)

        runner = dataclasses.replace(self.runner, gradients=False)
        calls = [(self.method, variations.varied(self.method.examples, 1, 2))]
        eager, graph = runner.eager(calls, as_after_a_call), runner.graph(calls)
        if eager.error or graph.error or after.changes(eager.after[0]):
            return False
        return runner.is_identical(eager, graph, state=True)

    def _first_call(self) -> Outcome:
        """The graph may lack a branch that only a dummy example takes, such as that for an empty selection."""
        given, failures = self.method.examples, []
        for turn in range(3):
            self.method.examples = variations.varied(given, turn, 2) if turn else given
            calls = [(self.method, self.method.examples)]
            # Without autograd a large model takes far less memory, but some models need it.
            for grad_mode in dict.fromkeys([self.runner.gradients, torch.is_grad_enabled()]):
                self.runner.grad_mode = grad_mode
                eager, graph = self.runner.eager(calls), self.runner.graph(calls)
                mismatch = None if eager.error or graph.error else self.runner.mismatch(calls, eager, graph)
                if not (eager.error or graph.error or mismatch):
                    self.runner.is_exact = self.runner.is_identical(eager, graph)
                    return eager
            if mismatch:
                raise self._explain(calls, eager, mismatch)
            if eager.error and not turn:
                raise _unverified("the model fails on the example arguments", eager.error, RejectedExamplesError)
            failures.append(graph.error)
        raise _unverified("the captured graph fails on the example arguments", failures[0])

    def _varied_run(self, count: int, is_guessed: bool = False) -> tuple[list[Call], Outcome, Mismatch | None]:
        """The boldest variation of the examples that the model takes, and on which a first call is right."""
        for boldness in (2, 1, 0):
            calls = [
                (self.method, variations.varied(self.method.examples, turn + 1, boldness)) for turn in range(count)
            ]
            eager, graph = self.runner.eager(calls), self.runner.graph(calls)
            if not boldness and eager.error and graph.error and len(eager.values) == len(graph.values):
                return self._varied_run(len(eager.values), is_guessed)  # Both stop there, as when a cache is full.
            if not boldness and (error := eager.error or graph.error):
                raise _unverified(
                    f"only the {'model' if eager.error else 'captured graph'} fails on a later call", error
                )
            if eager.error or graph.error:
                continue
            mismatch = self.runner.mismatch(calls, eager, graph)
            if not mismatch or is_guessed or not boldness or not self.differs([calls[mismatch.call]]):
                break
        return calls, eager, mismatch

    def differs(self, calls: Sequence[Call]) -> bool | None:
        """None if there is no telling."""
        eager, graph = self.runner.eager(calls), self.runner.graph(calls)
        return None if eager.error or graph.error else self.runner.mismatch(calls, eager, graph) is not None

    def results_differ(self, arguments: Any) -> bool | None:
        """Without gradients, since some of eager's backward kernels crash on an empty tensor."""
        forward = Proof(self.sandbox, self.method, gradients=False)
        forward.runner.grad_mode = self.runner.grad_mode
        return forward.differs([(self.method, arguments)])

    def changes_with(self, calls: Sequence[Call], usual: Outcome, prepare: Callable[[], Any]) -> bool:
        other = self.runner.eager(calls, prepare)
        return not other.error and self.runner.mismatch(calls, usual, other, state=False) is not None

    def _check_draws(self, source: RandomSource) -> None:
        """A draw that decides nothing, as under a layer drop of 0, does no harm."""
        calls = [(self.method, variations.varied(self.method.examples, 1, 2))]
        if (usual := self.runner.eager(calls)).error:
            usual = self.runner.eager(calls := [(self.method, self.method.examples)])
        for state in source.other_states():
            if self.changes_with(calls, usual, functools.partial(source.set, state)):
                raise self._foreign_draw(calls, source)

    def _check_later_calls(self, is_guessed: bool) -> None:
        calls, eager, mismatch = self._varied_run(_CALLS, is_guessed)
        if mismatch:
            raise self._explain(calls, eager, mismatch)
        first, second = [self.sandbox.before, *eager.after][-2:]
        for name in first.places.keys() & second.places.keys() & self.sandbox.before.places.keys():
            place = self.sandbox.before.places[name]
            for past in variations.other_pasts(first.value_then(name), second.value_then(name)) if place.table else ():
                if self.changes_with(calls[:1], eager, functools.partial(place.put, past)):
                    raise self._hidden_state(calls, eager, [name])

    def check_after(self, earlier: Captured) -> None:
        """What one method assigns may matter only to another."""
        calls = [(earlier, variations.varied(earlier.examples, 1, 2)), (self.method, self.method.examples)]
        if self.differs(calls) and self.differs(calls[:1]) is False and self.differs(calls[1:]) is False:
            eager = self.runner.eager(calls)
            raise self._hidden_state(calls, eager, self.sandbox.before.changes(eager.after[0]))

    def _explain(self, calls: Sequence[Call], eager: Outcome, mismatch: Mismatch) -> ExportError:
        if eager.reseeded:
            return ExportError(
                "the model sets PyTorch's random generator, with manual_seed, fork_rng or set_rng_state, which a "
                "compiled model's generator cannot follow. Draw fixed numbers once, into a buffer, or seed the loaded "
                f"module with its manual_seed{_at(eager.reseeded)}"
            )
        changes = self.sandbox.before.changes(eager.after[0])
        if changes and (mismatch.call or mismatch.difference.name in changes):
            return self._hidden_state(calls, eager, changes)
        name, error = mismatch.difference.name, mismatch.difference.max_error
        outputs = self.method.program.graph.output_node().args[0]
        node = (
            outputs[int(name.split()[1])]
            if name in [f"result {i}" for i in range(len(outputs))]
            else next(iter(outputs), None)
        )
        location = node_location(node, users_location()) if isinstance(node, torch.fx.Node) else users_location()
        return ExportError(
            f"the captured graph does not do what the model does: on call {mismatch.call + 1}, {name} differs from "
            f"eager's by {error:.3g}. The model does something that torch.export cannot see, such as reading the time "
            f"or a generator of its own, going round autograd, or asking whether it is being exported. "
            f"`verify=False` compiles the captured graph as it is{_at(location)}"
        )

    def _foreign_draw(self, calls: Sequence[Call], source: RandomSource) -> ExportError:
        return ExportError(
            f"the model's result depends on a draw from {source.name}, which a compiled model would repeat for ever; "
            f"draw with torch instead, or pass the outcome as an argument{self._line_that(calls, source.has_drawn)}"
        )

    def _hidden_state(self, calls: Sequence[Call], eager: Outcome, changes: list[str]) -> ExportError:
        after = eager.after[0]
        changes = [name for name in changes if name not in self.method.state] or changes
        names = [
            name for name in changes if not any(name.startswith((f"{each}[", f"{each}.")) for each in changes[:50])
        ]
        where = self._line_that(
            calls, lambda: any(self.sandbox.before.is_changed_at(name, after) for name in names[:5])
        )
        error = HiddenStateError(
            f"the model keeps state between calls by assigning to {', '.join(names[:5])}, which a compiled model "
            f"cannot do; hold that state in a tensor of a fixed shape, made before the first call{where}"
        )
        error.after = {name: after.places[name] for name in names if name in after.places}
        return error

    def _line_that(self, calls: Sequence[Call], has_happened: Callable[[], bool]) -> str:
        """Steps through the model's code."""
        found: list[Location] = []
        lines: dict[Any, int] = {}

        def step(frame: Any, event: str, _: Any) -> Any:
            if found or not is_users_file(frame.f_code.co_filename):
                return None
            if has_happened():
                frame = frame if frame in lines else next(reversed(lines), frame)
                found.append(Location("", frame.f_code.co_filename, lines.get(frame, frame.f_lineno)))
            if event == "line":
                lines[frame] = frame.f_lineno
            elif event == "return":
                lines.pop(frame, None)
            return step

        debugger = sys.gettrace()
        try:
            self.runner.eager(calls[:1], lambda: sys.settrace(step))
        finally:
            sys.settrace(debugger)
        return _at(found[0]) if found else ""

    def depends_on_layout(self, position: int) -> bool:
        """Of the argument at this position among the examples' leaves."""
        calls = [(self.method, variations.varied(self.method.examples, 1, 2))]
        given, nesting = pytree.tree_flatten(calls[0][1])
        if not has_memory(given[position]):
            return True
        given[position] = variations.relaid(given[position].detach())
        usual, other = self.runner.eager(calls), self.runner.eager([(self.method, nesting.unflatten(given))])
        return not other.error and (bool(usual.error) or self.runner.mismatch(calls, usual, other) is not None)


def _unverified(cause: str, error: BaseException | None = None, kind: type[ExportError] = ExportError) -> ExportError:
    reason = ": " + str(error).strip().partition("\n")[0] if error else ""
    refusal = kind(f"the export cannot be verified, because {cause}{reason}\n  `verify=False` compiles it unchecked")
    refusal.__cause__ = error
    return refusal


def _at(location: Location) -> str:
    return f"\n  at {location}: {linecache.getline(location.file, location.line).strip()}"
