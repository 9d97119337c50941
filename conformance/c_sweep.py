"""Holds C libraries against artifacts, bit for bit: on PyTorch's operator database, and on fuzzed programs and graphs.

Whether the artifact is right is for the other sweeps to say. A case that cannot be exported or compiled is left out.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import functools
import gc
import io
import itertools
import json
import os
import random
import sys
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from conformance import cases, graphs, programs, running
from conformance.c_binding import Twins
from conformance.isolation import Outcome, isolated, summary
from torchkiln import aot, lowering

SAME, DIFFERENT, LEFT_OUT = "same", "different", "left out"

Calls = list[tuple[str, Sequence[Any]]]  # each a method and its arguments
# From some cases to one export, and the calls that belong to each case.
Build = Callable[[Sequence[Any]], tuple[Any, list[Calls]]]


@functools.cache
def _trial(case: cases.Case) -> Any:
    trial = running._Trial(case)
    with contextlib.redirect_stderr(io.StringIO()):
        if outcome := running._captured(trial):
            raise ValueError(outcome.detail)
    return trial


def _operators(chosen: Sequence[cases.Case]) -> tuple[Any, list[Calls]]:
    trials = list(map(_trial, chosen))
    calls = [[(f"case{place}", cases.copies(trial.sample.tensors))] for place, trial in enumerate(trials)]
    return running._Methods(trials).exported, calls


def _programs(seeds: Sequence[int]) -> tuple[Any, list[Calls]]:
    """The members of a family share their calls."""
    family, arguments = programs._Family(map(programs.Program, seeds)), programs._arguments(seeds[0])
    if programs._trains(seeds[0]):
        optimizer = random.Random(seeds[0]).choice(programs._OPTIMIZERS)(family.parameters())
        exported = aot.export_training(family, *next(arguments), optimizer=optimizer, evaluate=False, verify=False)
        names = ["step"] * 3
    else:
        builder = aot.FxProgramsBuilder(family.requires_grad_(False))
        for name in programs._METHODS:
            builder.export_program(programs._method(name), args=next(arguments), name=name, verify=False)
        exported, names = aot.export(builder), [*programs._METHODS] * 2
    return exported, [[(name, next(arguments)) for name in names]]


def _graphs(seeds: Sequence[int]) -> tuple[Any, list[Calls]]:
    builder, calls = aot.FxProgramsBuilder(torch.nn.Module()), []
    for seed in seeds:
        graph = (graphs.Graph if seed % 8 else graphs.Network)(seed)

        def forward(_: Any, x0: torch.Tensor, x1: torch.Tensor, x2: torch.Tensor, graph: Any = graph) -> list[Any]:
            values = {"x0": x0, "x1": x1, "x2": x2}
            for name, step in graph.steps.items():
                values[name] = graphs._evaluate(step, values)
            return [values[name] for name in graph.outputs]

        given = [tuple(call[name].clone() for name in graph.dynamic) for call in graph.calls]
        sizes = tuple(graph.dynamic.values())
        builder.export_program(forward, args=given[0], dynamic_shapes=sizes, name=f"graph{seed}", verify=False)
        calls.append([(f"graph{seed}", arguments) for arguments in given])
    return aot.export(builder), calls


def _verdict(twins: Twins, calls: Calls) -> tuple[str, str]:
    try:
        answers = [twins.check(name, *arguments) for name, arguments in calls]
    except AssertionError as error:
        return DIFFERENT, summary(error)
    return (SAME, "") if any(answer is not None for answer in answers) else (LEFT_OUT, "both refuse every call")


def outcomes(build: Build, tuned: bool, chosen: Sequence[Any]) -> Iterator[Outcome]:
    """Many cases share a library. If it cannot be made, each half is tried."""
    torch.set_num_threads(1)
    verdict = LEFT_OUT
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ):
        os.environ.update(TORCHKILN_CACHE_DIR=folder, TORCHKILN_CACHE_MB="1024")  # Both take the same kernels.
        try:
            exported, calls = build(chosen)
            artifact = exported.compile(tuned=tuned)
            verdict = DIFFERENT
            twins = Twins(exported, Path(folder, "swept"), artifact=artifact, tuned=tuned)
        except Exception as error:
            failure = summary(error)
        else:
            with twins:
                verdicts = [_verdict(twins, each) for each in calls]
            yield from (Outcome(str(case), *found) for case, found in zip(chosen, itertools.cycle(verdicts)))
            return
    if len(chosen) == 1:
        yield Outcome(str(chosen[0]), verdict, failure)
        return
    parts = [chosen[: len(chosen) // 2], chosen[len(chosen) // 2 :]]
    if build is _operators and verdict == LEFT_OUT:  # Exporting alone is cheap, and spares most compiles.
        refused = [case for case in chosen if not _exports(case)]
        yield from (Outcome(str(case), LEFT_OUT, "it cannot be exported") for case in refused)
        parts = [[case for case in chosen if case not in refused]] if refused else parts
    for part in filter(None, parts):
        yield from outcomes(build, tuned, part)


def _exports(case: cases.Case) -> bool:
    try:
        _operators([case])
    except Exception:
        return False
    return True


def _operator_cases(done: set[str]) -> Iterator[cases.Case]:
    """One sample of each op in each dtype. Every op comes up once before any does again, in a dtype at random."""
    pairs = list(cases.pairs("values", ["*"], cases.DTYPES))
    random.Random(0).shuffle(pairs)
    turns: Counter[str] = Counter()
    ranked = [(turns.update([op]) or turns[op], place, op, dtype) for place, (op, dtype) in enumerate(pairs)]
    logged = {name.rpartition("/")[0] for name in done}
    for *_, op, dtype in sorted(ranked):
        if f"values/{op}/{dtype}" not in logged:
            yield from cases.choose("values", op, dtype, 1, 0)


def _batches(kind: str, count: int, done: set[str]) -> Iterator[list[Any]]:
    """A family of programs must not be mixed with the next, so its batch divides its size."""
    size = {"ops": 48, "programs": 16, "graphs": 10}[kind]
    if kind == "ops":
        remaining = itertools.islice(_operator_cases(done), max(count - len(done), 0))
        yield from iter(lambda: list(itertools.islice(remaining, size)), [])
        return
    stride = programs.FAMILY if kind == "programs" else size
    for first in range(0, -(-count // size) * stride, stride):
        if batch := [seed for seed in range(first, first + size) if str(seed) not in done]:
            yield batch


_KINDS: dict[str, tuple[Build, int]] = {
    "programs": (_programs, 320),
    "graphs": (_graphs, 200),
    "ops": (_operators, 10**6),
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m conformance.c_sweep", description=__doc__)
    parser.add_argument("--kinds", nargs="+", choices=list(_KINDS), default=list(_KINDS))
    parser.add_argument("--count", type=int, help="of each kind; by default 320 programs, 200 graphs and all ops")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no batch after this long")
    parser.add_argument("--portable", action="store_true", help="compile the portable linalg, not the tuned kernels")
    parser.add_argument("--logs", type=Path, default=Path("build/c-sweep"), help="what is logged here is not run again")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.export.export(torch.nn.ReLU(), (torch.ones(1),))  # Pay once, before forking, for what loads on first use.
    lowering.supported_ops()
    gc.freeze()
    options.logs.mkdir(parents=True, exist_ok=True)
    deadline, has_failed = time.monotonic() + options.seconds, False
    for kind in options.kinds:
        build, count = _KINDS[kind]
        path = options.logs / f"{kind}{'-portable' * options.portable}.jsonl"
        known = [Outcome(**json.loads(line)) for line in (path.read_text().splitlines() if path.exists() else [])]
        batches = _batches(kind, options.count or count, {outcome.case for outcome in known})
        while time.monotonic() < deadline and (batch := next(batches, None)):
            found = list(isolated(functools.partial(outcomes, build, not options.portable), batch))
            with path.open("a") as log:
                log.writelines(json.dumps(dataclasses.asdict(outcome)) + "\n" for outcome in found)
            known += found
        failures = [outcome for outcome in known if outcome.verdict not in (SAME, LEFT_OUT)]
        print(*failures, f"{kind}: {dict(Counter(outcome.verdict for outcome in known))}", sep="\n", flush=True)
        has_failed |= bool(failures)
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
