"""What eager gave for a method's examples, kept until `compile` has an artifact to hold against it."""

from __future__ import annotations

import functools
import math
import types
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import optimization_hint

from torchkiln.common.timing import timed
from torchkiln.errors import ExportError
from torchkiln.frontend.isolation import isolated
from torchkiln.frontend.proof import variations
from torchkiln.frontend.proof.differences import Difference, difference, usual_tolerance
from torchkiln.frontend.proof.rounding import RoundedOtherwise
from torchkiln.frontend.proof.running import ARGUMENT, RESULT, Captured, Outcome, Runner, copied
from torchkiln.frontend.proof.sandbox import Sandbox, has_memory
from torchkiln.frontend.torch_internals import pytree
from torchkiln.frontend.tracing import generator, markers, structure
from torchkiln.frontend.tracing.graph import SYMBOLIC
from torchkiln.frontend.tracing.methods import TracedMethod, traced_inputs, varies

EVIDENCE = "torchkiln.evidence"  # in a captured graph's metadata; None there says that it is not to be verified

# How many last places the operands are moved by, and how many times further than that moves a result ours may lie.
# A comparison or a rounding flips in one direction only, so the larger moves are made both ways.
_TRIALS = ((16, 8), (-256, 2), (256, 2), (2048, 1), (-2048, 1))
_MOST_KEPT = 1 << 16  # elements of each gradient or tensor of state, of which there are as many as weights
_BF16_TOLERANCE = 5e-2
_NOISE_AMONG_GRADIENTS = 1e-6  # of the largest one. The true gradient of a bias before a norm or a softmax is zero.
_FLUSHED = 1e-30  # Products may flush terms below 1e-38.

StateReader = Callable[[str], torch.Tensor | None]


@dataclass(frozen=True)
class Evidence:
    """What the proof leaves behind. Without an `outcome`, the captured graph is run in eager for one."""

    examples: Any
    grad_mode: bool
    outcome: Outcome | None


class Reference(Protocol):
    method: str
    changes_state: bool

    def inputs(self) -> list[Any]:
        """Flat arguments that the call may change."""

    def first_difference(
        self, outputs: Sequence[Any], inputs: Sequence[Any], state: StateReader, precision: str
    ) -> Difference | None:
        """Of a call from a fresh state: the first that rounding does not explain."""


def sampled(x: Any) -> Any:
    """Evenly spread elements of a large tensor. An odd step visits every column of the usual widths."""
    is_large = isinstance(x, torch.Tensor) and x.numel() > _MOST_KEPT
    return x.detach().flatten()[:: x.numel() // _MOST_KEPT | 1].clone() if is_large else x


@timed("references")
def reference_for(method: TracedMethod, outputs: Mapping[int, str] | None = None) -> list[Reference]:
    """None if the method is not to be verified. A training step names what eager calls its further `outputs`."""
    program, meta = method.program, method.program.graph_module.meta
    evidence = meta.get(EVIDENCE, Evidence(program.example_inputs, markers.differentiates(program.graph_module), None))
    if evidence is None:
        return []
    if evidence.outcome:  # The weights may change before the program is imported again.
        meta[EVIDENCE] = Evidence(evidence.examples, evidence.grad_mode, None)
    return [_CallReference(method, evidence, outputs)]


def _examples_of(program: ExportedProgram, examples: Any) -> list[Any]:
    """A ready program may have lost its examples, or have had fake ones."""
    traced, given = traced_inputs(program), pytree.tree_leaves(examples)
    if len(given) == len(traced) and all(has_memory(x) for x, like in zip(given, traced) if hasattr(like, "shape")):
        return given

    def made_like(like: Any) -> Any:
        if not isinstance(like, torch.Tensor):
            return optimization_hint(like) if isinstance(like, SYMBOLIC) else like
        shape, strides = ([optimization_hint(size) for size in sizes] for sizes in (like.shape, like.stride()))
        return torch.empty_strided(shape, strides, dtype=like.dtype).fill_(0)

    return variations.varied(list(map(made_like, traced)), 2, 2)


class _CallReference:
    def __init__(self, method: TracedMethod, evidence: Evidence, outputs: Mapping[int, str] | None) -> None:
        self.method, self._program = method.name, method.program
        self._gradients, self._grad_mode = outputs is not None, evidence.grad_mode
        self._outputs = {index: RESULT.format(at) for index, at in enumerate(method.result_positions)} | dict(
            outputs or {}
        )
        self._labels = {name: method.output_names[index] for index, name in self._outputs.items()}
        self._positions = [at for at, like in enumerate(traced_inputs(method.program)) if varies(like)]
        count = len(method.input_names)
        self.changes_state = any(at >= count for at in method.changed)
        changed = [
            ARGUMENT.format(self._positions[at]) if at < count else method.held[at - count].names[0]
            for at in method.changed
        ]
        self._labels |= {
            ARGUMENT.format(at): f"the argument {name}" for at, name in zip(self._positions, method.input_names)
        }
        # These follow from random numbers, and the compiled model's are not eager's.
        names = [*map(self._outputs.get, range(len(method.output_names))), *changed]
        state = {held for held in method.held if held.role == "generator"}
        seeds = [value for held, value in zip(method.held, method.graph.inputs[count:]) if held in state]
        drawn = {name for name, is_drawn in zip(names, generator.outputs_following(method.graph, seeds)) if is_drawn}
        drawn |= {alias for held in method.held if held.names[0] in drawn for alias in held.names}
        self._examples, outcome = self._runnable(evidence)
        self._expected = {name: x for name, x in self._values(outcome).items() if name not in drawn}

    def _runnable(self, evidence: Evidence) -> tuple[list[Any], Outcome]:
        given = _examples_of(self._program, evidence.examples)
        tame = variations.tamed(given)
        if evidence.outcome and all(a is b for a, b in zip(tame, given)):
            return copied(given), evidence.outcome
        for examples in (tame, given, variations.varied(given, 1, 2)):
            if not (outcome := self._run(examples)[0]).error:
                return copied(examples), outcome
        reason = str(outcome.error).strip().partition("\n")[0]
        raise ExportError(
            f"the program cannot be verified, because it fails on its example arguments in eager: {reason}\n  "
            "Export it with arguments that it takes, or pass verify=False"
        ) from outcome.error

    def _run(self, examples: list[Any], places: int = 0, precision: str = "f32") -> tuple[Outcome, bool]:
        """Runs the captured graph, which unlike the model stays as it was. Also says if an op had a free choice."""
        captured = Captured(lambda *_: None, self._program, (examples, {}), {}, None)
        held = types.SimpleNamespace(**{structure.users_name(name): x for name, x in captured.held().items()})
        runner = Runner(Sandbox(held), self._gradients, self._grad_mode)
        watch = RoundedOtherwise(runner.sandbox, places, precision == "bf16") if places else None
        return runner.graph([(captured, captured.examples)], watch), bool(watch and watch.had_a_choice)

    def _values(self, outcome: Outcome) -> dict[str, Any]:
        values = {name: x for name, x in outcome.values[0].items() if name in self._labels and x is not None}
        return {name: _kept(name, x) for name, x in (outcome.state | values).items()}

    def inputs(self) -> list[Any]:
        return [
            x.detach() if hasattr(x, "detach") else x for x in copied([self._examples[at] for at in self._positions])
        ]

    def first_difference(
        self, outputs: Sequence[Any], inputs: Sequence[Any], state: StateReader, precision: str
    ) -> Difference | None:
        ours = {name: outputs[index] for index, name in self._outputs.items()}
        ours |= {ARGUMENT.format(at): x for at, x in zip(self._positions, inputs, strict=True)}
        gradients = [x for name, x in self._expected.items() if self._gradients and name.startswith("the gradient")]
        noise = _NOISE_AMONG_GRADIENTS * max(
            (float(x.abs().nan_to_num(0, 0).max()) for x in gradients if x.numel()), default=0
        )
        found: dict[str, Difference] = {}
        for name, expected in self._expected.items():
            if (actual := ours[name] if name in ours else state(name)) is not None:
                tolerance = max(usual_tolerance(expected), _BF16_TOLERANCE * (precision == "bf16"))
                each = _difference(
                    self._labels.get(name, f"the state {name}"), _kept(name, actual), expected, tolerance
                )
                if not each.ok and each.max_error > max(_FLUSHED, noise * name.startswith("the gradient")):
                    found[name] = each
        return next(iter(self._unexplained(found, precision).values()), None) if found else None

    @timed("sensitivity to rounding")
    @isolated()
    def _unexplained(self, found: dict[str, Difference], precision: str) -> dict[str, Difference]:
        usual = functools.cache(lambda: self._run(self._examples)[0])
        for places, margin in _TRIALS:
            outcome, had_a_choice = self._run(self._examples, places, precision)
            if had_a_choice:
                return {}
            if outcome.error or usual().error:
                continue
            moved, unmoved = self._values(outcome), self._values(usual())
            spread = {name: _difference("", moved.get(name), unmoved.get(name), 0).max_error for name in found}
            if not (found := {name: each for name, each in found.items() if each.max_error > margin * spread[name]}):
                break
        return found


def _kept(name: str, value: Any) -> Any:
    return value if name.startswith("result") else sampled(value)


def _difference(name: str, actual: Any, expected: Any, tolerance: float) -> Difference:
    """Where a sum overflows, its order decides between infinity and NaN."""
    if isinstance(actual, torch.Tensor) and not isinstance(expected, torch.Tensor) and not actual.dim():
        actual = actual.item()
    found = difference(name, actual, expected, tolerance)
    is_alike = (
        isinstance(actual, torch.Tensor) and isinstance(expected, torch.Tensor) and actual.shape == expected.shape
    )
    if found.max_error == math.inf and is_alike and actual.dtype == expected.dtype and actual.dtype.itemsize > 1:
        overflows = (actual.isnan() | expected.isnan()) & ~actual.isfinite() & ~expected.isfinite()
        return difference(name, torch.where(overflows, expected, actual), expected, tolerance)
    return found
