"""The support table, docs/operators.md."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

import torch

from conformance.cases import DTYPES, Case, pairs
from conformance.isolation import Outcome
from conformance.running import COUNTED

_SHORT = {"bfloat": "bf", "float": "f", "uint": "u", "int": "i", "complex": "c"}
_TITLES = {"values": "Results", "extremes": "Results on NaN, infinities and integer limits", "gradients": "Gradients"}

_INTRODUCTION = """\
# Operators

`make conformance` writes this page. It draws seeded samples from the operator database (OpInfo) of PyTorch {version},
for the dtypes that eager supports on a CPU. Each is exported, compiled for the host, called, and compared
with eager in dtype, shape, values and changes to its arguments. Gradients come from `export_training` and are compared
with autograd's. The run behind this page has samples of {ops} ops, in {drawn} of the {possible} pairs of op and
dtype.
[Adding an op](adding-an-op.md) shows how to run a part of it.

- Integers and bools must be equal. Floats must be within the tolerances of `conformance/comparing.py`, or no further
  from the float64 result than 4 times eager's own largest error. For Airy's function and Bessel's J and Y, of which
  eager has about six digits, that result is mpmath's.
- Singular vectors, eigenvectors and indices among equal values are compared by what all right answers share.
- Samples that `torch.export` or eager rejects leave the count. So do random and uninitialised results, once their
  dtype and shape are found right.
"""


def share(outcomes: Iterable[Outcome]) -> str:
    counts = Counter(outcome.verdict for outcome in outcomes)
    counted = sum(counts[verdict] for verdict in COUNTED)
    return f"{counts['right'] / counted:.1%}" if counted else "-"


def _row(*cells: object) -> str:
    return "| " + " | ".join(str(cell).replace("|", "\\|").replace("<", "&lt;") for cell in cells) + " |"


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    return [_row(*header), _row(*["---"] * len(header)), *(_row(*row) for row in rows), ""]


def _totals(title: str, outcomes: Sequence[Outcome]) -> list[object]:
    counts = Counter(outcome.verdict for outcome in outcomes)
    left_out = len(outcomes) - sum(counts[verdict] for verdict in COUNTED)
    return [title, share(outcomes), *(counts[verdict] for verdict in COUNTED), left_out]


def _dtypes(outcomes: Iterable[Outcome]) -> str:
    found = {Case.named(outcome.case).dtype for outcome in outcomes}
    names = " ".join(dtype for dtype in DTYPES if dtype in found)
    for long, short in _SHORT.items():
        names = names.replace(long, short)
    return names


def _grouped(outcomes: Iterable[Outcome], field: str) -> dict[str, list[Outcome]]:
    groups = defaultdict(list)
    for outcome in outcomes:
        groups[getattr(Case.named(outcome.case), field)].append(outcome)
    return groups


def _op_row(op: str, outcomes: Sequence[Outcome]) -> list[str]:
    def tally(chosen: Sequence[Outcome]) -> str:
        verdicts = [outcome.verdict for outcome in chosen]
        counted = sum(verdict in COUNTED for verdict in verdicts)
        return f"{verdicts.count('right')}/{counted}" if counted else ", ".join(sorted(set(verdicts)))

    suites = _grouped(outcomes, "suite")
    values = suites["values"] + suites["extremes"]
    return [f"`{op}`", tally(values), _dtypes(o for o in values if o.verdict == "right"), tally(suites["gradients"])]


def _failure_rows(outcomes: Sequence[Outcome]) -> Iterable[list[str]]:
    groups = defaultdict(list)
    for outcome in outcomes:
        if outcome.verdict in COUNTED[1:]:
            case = Case.named(outcome.case)
            name = f"`{case.op}`" + (" (gradient)" if case.suite == "gradients" else "")
            groups[name, outcome.verdict, outcome.detail if outcome.verdict == "refused" else ""].append(outcome)
    for (name, verdict, reason), group in sorted(groups.items()):
        yield [name, _dtypes(group), verdict, reason or f"first in `{group[0].case}`"]


def page(outcomes: Sequence[Outcome]) -> str:
    header = ["Right", *(verdict.capitalize() for verdict in ("right samples", *COUNTED[1:])), "Not counted"]
    suites = _grouped(outcomes, "suite")
    by_dtype = _grouped(suites["values"], "dtype")
    drawn = {(case.op, case.dtype) for case in (Case.named(outcome.case) for outcome in outcomes)}
    coverage = {"ops": len(dict(drawn)), "drawn": len(drawn), "possible": len(list(pairs("values", ["*"], DTYPES)))}
    lines = [_INTRODUCTION.format(version=torch.__version__.split("+")[0], **coverage), "## Totals", ""]
    lines += _table(["Suite", *header], (_totals(title, suites[s]) for s, title in _TITLES.items() if suites[s]))
    lines += _table(["Results by dtype", *header], (_totals(d, by_dtype[d]) for d in DTYPES if by_dtype[d]))
    lines += ["## What is not supported", "", *_table(["Op", "Dtypes", "Outcome", "Reason"], _failure_rows(outcomes))]
    rows = (_op_row(op, group) for op, group in sorted(_grouped(outcomes, "op").items()))
    lines += ["## Every op", "", *_table(["Op", "Right", "Right in", "Gradients right"], rows)]
    return "\n".join(lines)
