"""Compiles many samples as one module, and halves a batch that fails until the fault has one owner."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

import torchkiln
from conformance.cases import Case, Sample, copies
from conformance.isolation import Outcome, summary
from conformance.judging import fault_in
from torchkiln import aot
from torchkiln.api.checking import DIFFERS

COUNTED = ("right", "refused", "wrong", "crash")
NO_SINGLE_ANSWER, NOT_EXPORTABLE, EAGER_REJECTS = "no single answer", "torch.export rejects", "eager rejects"


class _Module(torch.nn.Module):
    def __init__(self, forward: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = forward


class _Trial:
    def __init__(self, case: Case) -> None:
        self.sample = Sample(case)
        before = torch.get_rng_state()
        self.expected = self.sample.expected(self.sample.tensors)
        self.has_one_answer = (
            torch.equal(before, torch.get_rng_state()) and not self.sample.op.has_nondeterministic_output
        )
        self.program: Any = None

    def outcome(self, verdict: str, detail: str = "") -> Outcome:
        return Outcome(str(self.sample.case), verdict, detail, "" if verdict == "right" else str(self.sample))

    def failed(self, error: Exception) -> Outcome:
        if isinstance(error, torchkiln.UnsupportedError):
            return self.outcome("refused", "; ".join(dict.fromkeys(f"{r.op}: {r.reason}" for r in error.refusals)))
        if DIFFERS in str(error):  # A user is spared the wrong number, but the fault is ours.
            return self.outcome("wrong", summary(error))
        return self.outcome("refused" if isinstance(error, torchkiln.ExportError) else "crash", summary(error))

    def program_fails(self) -> bool:
        """Whether PyTorch's own run of the exported program rejects the very sample that it was exported with."""
        try:
            self.program.module()(*copies(self.sample.tensors))
        except RuntimeError:
            return True
        return False

    def judged(self, actual: list[Any]) -> Outcome:
        fault = fault_in(self.sample, actual, self.expected, self.has_one_answer)
        return (
            self.outcome("wrong", fault)
            if fault
            else self.outcome("right" if self.has_one_answer else NO_SINGLE_ANSWER)
        )


class _Methods:
    """Each sample is a method of its own, so that its failure at run time is its own too."""

    def __init__(self, trials: Sequence[_Trial]) -> None:
        programs = aot.FxProgramsBuilder(torch.nn.Module())
        programs.programs.update({f"case{place}": trial.program for place, trial in enumerate(trials)})
        self.trials, self.exported = trials, aot.export(programs)

    def results(self, module: Any, place: int) -> list[Any]:
        tensors = copies(self.trials[place].sample.tensors)
        results = getattr(module, f"case{place}")(*tensors)
        if not tensors:  # with no argument to tell it otherwise, a module answers in NumPy
            results = [_from_numpy(result) for result in results]
        return [*results, *tensors]


def _from_numpy(result: Any) -> Any:
    if isinstance(result, torch.Tensor) or not hasattr(result, "dtype"):
        return result
    return (
        torch.from_numpy(result.view("int16")).view(torch.bfloat16)
        if result.dtype == "bfloat16"
        else torch.tensor(result)
    )


class _Losses(torch.nn.Module):
    def __init__(self, samples: Sequence[Sample]) -> None:
        super().__init__()
        self.samples = samples
        for place, sample in enumerate(samples):
            for number, (old, new) in enumerate(zip(sample.tensors, copies(sample.tensors))):
                if old.requires_grad:
                    self.register_parameter(f"x{place}_{number}", torch.nn.Parameter(new))
                else:
                    self.register_buffer(f"x{place}_{number}", new)

    def forward(self, total: torch.Tensor) -> torch.Tensor:
        for place, sample in enumerate(self.samples):
            total = total + sample.loss(*(getattr(self, f"x{place}_{n}") for n in range(len(sample.tensors))))
        return total


class _Gradients:
    """The samples' tensors are the parameters of one model, whose loss is the sum of theirs."""

    def __init__(self, trials: Sequence[_Trial]) -> None:
        model = _Losses([trial.sample for trial in trials])
        self.trials, self.start = trials, torch.zeros((), dtype=torch.float64)
        self.exported = aot.export_training(
            model, self.start, evaluate=False, optimizer=torch.optim.SGD(model.parameters(), lr=0.1)
        )

    def results(self, module: Any, place: int) -> list[Any]:
        _, gradients = module.gradients(self.start)
        tensors = enumerate(self.trials[place].sample.tensors)
        found = [(gradients.get(f"x{place}_{number}"), x) for number, x in tensors if x.requires_grad]
        return [torch.zeros_like(x) if gradient is None else gradient for gradient, x in found]


def _captured(trial: _Trial) -> Outcome | None:
    sample = trial.sample
    try:
        builder = aot.FxProgramsBuilder(torch.nn.Module())
        trial.program = builder.export_program(lambda _, *xs: sample.results(*xs), args=tuple(copies(sample.tensors)))
    except Exception as ours:
        try:
            torch.export.export(_Module(sample.results), tuple(copies(sample.tensors)))
        except Exception as theirs:
            return trial.outcome(NOT_EXPORTABLE, summary(theirs))
        return trial.failed(ours)
    return None


def _together(trials: Sequence[_Trial], tuned: bool) -> Iterator[Outcome]:
    kind = _Gradients if trials[0].sample.case.suite == "gradients" else _Methods
    batch = None
    try:
        batch = kind(trials)
        module = torchkiln.load(batch.exported.compile(tuned=tuned), threads=1)
        if kind is _Gradients:
            batch.results(module, 0)  # they share one call, so one sample's error would be everyone's
    except Exception as error:
        if len(trials) == 1:
            yield trials[0].failed(error)
            return
        sound = trials
        if batch is None:  # exporting is cheap, so try each alone
            sound = []
            for trial in trials:
                try:
                    kind([trial])
                    sound.append(trial)
                except Exception as own:
                    yield trial.failed(own)
        middle = len(trials) // 2
        for part in (trials[:middle], trials[middle:]) if len(sound) == len(trials) else [sound] * bool(sound):
            yield from _together(part, tuned)
        return
    for place, trial in enumerate(trials):
        try:
            yield trial.judged(batch.results(module, place))
        except Exception as error:
            yield trial.outcome(NOT_EXPORTABLE, summary(error)) if trial.program_fails() else trial.failed(error)


def run(cases: Sequence[Case], tuned: bool) -> Iterator[Outcome]:
    """An outcome for each case. All must be of one suite."""
    torch.set_num_threads(1)  # after a fork, autograd's threads would race to make the pool anew
    trials = []
    for case in cases:
        try:
            trial = _Trial(case)
        except Exception as error:
            yield Outcome(str(case), EAGER_REJECTS, summary(error))
            continue
        with contextlib.redirect_stderr(io.StringIO()):  # torch.export prints the graphs that it rejects
            outcome = _captured(trial)
        if outcome:
            yield outcome
        else:
            trials.append(trial)
    if trials:
        yield from _together(trials, tuned)
