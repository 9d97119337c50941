"""Holds torchkiln against eager on PyTorch's operator database. Fails if a sample is wrong or crashes."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import gc
import itertools
import json
import random
import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import torch

from conformance import cases, report, running
from conformance.cases import Case
from conformance.isolation import Outcome, isolated
from conformance.running import COUNTED
from torchkiln import lowering
from torchkiln.common.files import replacing


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m conformance", description=__doc__)
    add = parser.add_argument
    add("cases", nargs="*", type=Case.named, help="run just these, such as values/add/float32/3")
    add("--suites", nargs="+", choices=cases.SUITES, default=cases.SUITES)
    add("--ops", nargs="+", default=["*"], metavar="GLOB", help="such as add 'linalg.*'")
    add("--dtypes", nargs="+", choices=cases.DTYPES, default=cases.DTYPES, help="gradients are in float32 and float64")
    add("--samples", type=int, default=2, help="for each op and dtype; 0 means all")
    add("--pairs", type=int, help="keep only this many pairs of op and dtype in each suite, at random")
    add("--seed", type=int, default=0)
    add("--batch", type=int, default=32, help="samples in one compiled module")
    add("--portable", action="store_true", help="compile the portable linalg instead of the tuned kernels")
    add("--log", type=Path, help="append outcomes here, and skip the samples that it already holds")
    add("--retry", nargs="+", choices=COUNTED, help="run only the log's samples with these outcomes")
    add("--table", type=Path, help="write the support table here")
    return parser.parse_args()


def chosen_cases(options: argparse.Namespace, known: dict[str, Outcome]) -> Iterator[Case]:
    yield from options.cases
    logged = Counter(name.rpartition("/")[0] for name in known)
    for suite in () if options.cases else options.suites:
        dtypes = [dtype for dtype in options.dtypes if suite != "gradients" or dtype in ("float32", "float64")]
        pairs = list(cases.pairs(suite, options.ops, dtypes))
        if options.retry:
            failed = [Case.named(name) for name, outcome in known.items() if outcome.verdict in options.retry]
            yield from (case for case in failed if case.suite == suite and (case.op, case.dtype) in pairs)
            continue
        if options.pairs:
            pairs = random.Random(options.seed).sample(pairs, min(options.pairs, len(pairs)))
        for pair in pairs:
            if 0 < options.samples <= logged["/".join([suite, *pair])]:
                continue  # making samples takes time
            drawn = cases.choose(suite, *pair, options.samples, options.seed)
            yield from (case for case in drawn if str(case) not in known)


def outcomes_of(chosen: Iterator[Case], options: argparse.Namespace) -> Iterator[Outcome]:
    work = functools.partial(running.run, tuned=not options.portable)
    for _, suite in itertools.groupby(chosen, lambda case: case.suite):
        while batch := list(itertools.islice(suite, options.batch)):  # noqa: B031
            yield from isolated(work, batch)


def main() -> int:
    options = parse_arguments()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # a pool of threads would not survive a fork
    # Pay once, before forking, for what is loaded on first use.
    torch.export.export(torch.nn.ReLU(), (torch.ones(1),))
    lowering.supported_ops()
    gc.freeze()  # or each fork's collector would copy every page

    lines = options.log.read_text().splitlines() if options.log and options.log.exists() else []
    known = {outcome.case: outcome for outcome in (Outcome(**json.loads(line)) for line in lines)}
    for outcome in outcomes_of(chosen_cases(options, dict(known)), options):
        known[outcome.case] = outcome
        if outcome.verdict in COUNTED[1:]:
            print(outcome, flush=True)
        if options.log:
            options.log.parent.mkdir(parents=True, exist_ok=True)
            with options.log.open("a") as log:
                print(json.dumps(dataclasses.asdict(outcome)), file=log)
    counts = Counter(outcome.verdict for outcome in known.values())
    print(f"{report.share(known.values())} right: {dict(counts)}")
    if options.table:
        with replacing(options.table) as temporary:
            Path(temporary).write_text(report.page(list(known.values())))
    return int(not known or counts["wrong"] + counts["crash"] > 0)


if __name__ == "__main__":
    sys.exit(main())
