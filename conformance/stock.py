"""Takes a seeded draw of PyTorch's operator samples through stock IREE, from torchkiln and from other frontends.

Fails if one of torchkiln's is wrong.
"""

from __future__ import annotations

import argparse
import dataclasses
import gc
import itertools
import json
import random
import sys
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from conformance import cases, stock_tools
from conformance.cases import Case
from conformance.isolation import Outcome, isolated
from conformance.stock_tools import FLAGS, FRONTENDS, Trial

_DTYPES = ("bool", "uint8", "int32", "int64", "float16", "bfloat16", "float32", "float64", "complex64")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m conformance.stock", description=__doc__)
    add = parser.add_argument
    add("cases", nargs="*", type=Case.named, help="run just these, such as values/add/float32/3")
    add("--count", type=int, default=120, help="samples, each of another op; a larger count keeps those of a smaller")
    add("--seed", type=int, default=0)
    add("--ops", nargs="+", default=["*"], metavar="GLOB", help="such as add 'linalg.*'")
    add("--dtypes", nargs="+", choices=cases.DTYPES, default=_DTYPES, help="half of the samples are float32, if listed")
    add("--frontends", nargs="+", choices=FRONTENDS, default=FRONTENDS)
    add("--modes", nargs="+", choices=list(FLAGS), default=list(FLAGS))
    add("--log", type=Path, help="append outcomes here, and skip the trials that it already holds")
    add("--retry", action="store_true", help="run torchkiln's trials again that the log does not have as right")
    return parser.parse_args()


def drawn(options: argparse.Namespace, known: set[Case]) -> Iterator[Case]:
    """One sample for each op, in a seeded order. Those that are `known` have been found countable before."""
    pairs = itertools.groupby(cases.pairs("values", options.ops, options.dtypes), lambda pair: pair[0])
    ops = [(op, [dtype for _, dtype in group]) for op, group in pairs]
    random.Random(options.seed).shuffle(ops)
    for op, dtypes in ops:
        chance = random.Random(f"{options.seed}/{op}")
        dtype = "float32" if "float32" in dtypes and chance.random() < 0.5 else chance.choice(dtypes)
        chosen = cases.choose("values", op, dtype, 1, options.seed)
        yield from (case for case in chosen if case in known or stock_tools.countable(case))


def trial_of(frontend: str, mode: str, case: Case) -> Trial:
    """iree-turbine's usual output is the torch dialect."""
    return Trial(frontend, "default" if (frontend, mode) == ("iree-turbine", "torch") else mode, case)


def table(chosen: Sequence[Case], options: argparse.Namespace, known: dict[str, Outcome]) -> str:
    def cell(frontend: str, mode: str) -> str:
        counts = Counter(known[str(trial_of(frontend, mode, case))].verdict for case in chosen)
        return f"{counts['right']}" + (f", {counts['wrong']} wrong" if counts["wrong"] else "")

    rows = [[f"Right, of {len(chosen)}", *options.frontends], ["---"] * (len(options.frontends) + 1)]
    rows += [[mode, *(cell(frontend, mode) for frontend in options.frontends)] for mode in options.modes]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main() -> int:
    options = parse_arguments()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # a pool of threads would not survive a fork
    lines = options.log.read_text().splitlines() if options.log and options.log.exists() else []
    known = {outcome.case: outcome for outcome in (Outcome(**json.loads(line)) for line in lines)}
    seen = {Case.named(name.split("/", 2)[2]) for name in known}
    chosen = options.cases or list(itertools.islice(drawn(options, seen), options.count))
    gc.freeze()  # or each fork's collector would copy every page

    def is_due(trial: Trial) -> bool:
        is_retried = options.retry and trial.frontend == "torchkiln"
        return str(trial) not in known or (is_retried and known[str(trial)].verdict != "right")

    for frontend in options.frontends:
        trials = dict.fromkeys(trial_of(frontend, mode, case) for case in chosen for mode in options.modes)
        for outcome in isolated(stock_tools.run, list(filter(is_due, trials))):
            known[outcome.case] = outcome
            if frontend == "torchkiln" and outcome.verdict != "right":
                print(outcome, flush=True)
            if options.log:
                options.log.parent.mkdir(parents=True, exist_ok=True)
                with options.log.open("a") as log:
                    print(json.dumps(dataclasses.asdict(outcome)), file=log)
    print(table(chosen, options, known))
    ours = (known.get(str(Trial("torchkiln", mode, case))) for case in chosen for mode in options.modes)
    return int(any(outcome and outcome.verdict == "wrong" for outcome in ours))


if __name__ == "__main__":
    sys.exit(main())
