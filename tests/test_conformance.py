"""Seeded slices of the OpInfo sweep and of the random graphs, and the sweep's own ability to find a fault."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from conformance import graphs, programs, rewrites
from conformance.isolation import Outcome, isolated

ROOT = Path(__file__).parents[1]

# Breaks one op and takes away another, then runs the sweep.
SABOTAGED = """
import sys, torch
from torchkiln import aot
from conformance.__main__ import main

@aot.register_decomposition(torch.ops.aten.cosh)
def refuse(x):
    raise NotImplementedError("not today")

aot.register_pattern(torch.ops.aten.sinh)(lambda x: x)
cases = [f"values/{op}/float32/0" for op in ("cosh", "sinh", "neg")]
options = sys.argv[1:]
sys.argv[1:] = [*cases, *options]
sys.exit(main())
"""


def sweep(folder, *command):
    log, table = folder / "log.jsonl", folder / "table.md"
    done = subprocess.run(
        [sys.executable, *command, "--log", log, "--table", table], cwd=ROOT, capture_output=True, text=True
    )
    assert table.exists(), done.stderr
    return done, [json.loads(line) for line in log.read_text().splitlines()], table.read_text()


def test_a_slice_of_opinfo(tmp_path):
    done, outcomes, _ = sweep(tmp_path, "-m", "conformance", "--suites", "values", "--pairs", "48", "--samples", "1")
    assert done.returncode == 0, done.stdout
    verdicts = [outcome["verdict"] for outcome in outcomes]
    assert verdicts.count("right") >= max(36, 19 * verdicts.count("refused")), done.stdout


def test_the_sweep_tells_wrong_from_refused(tmp_path):
    done, outcomes, table = sweep(tmp_path, "-c", SABOTAGED)
    assert done.returncode == 1
    assert {o["case"].split("/")[1]: o["verdict"] for o in outcomes} == {
        "cosh": "refused",
        "sinh": "wrong",
        "neg": "right",
    }
    assert "| `cosh` | f32 | refused | aten.cosh: not today |" in table


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_process_that_dies_costs_one_outcome():
    def work(items):
        for item in items:
            if item == 2:
                os._exit(7)
            yield Outcome(str(item), "right")

    found = {outcome.case: outcome.verdict for outcome in isolated(work, range(5))}
    assert found == {"0": "right", "1": "right", "2": "crash", "3": "right", "4": "right"}


@pytest.mark.parametrize("seed", [*range(100, 104), *range(105, 113)])  # torch.export itself rejects 104
def test_random_graph(seed):
    (outcome,) = graphs.outcomes([seed], tuned=seed % 4 != 1)
    assert outcome.verdict == "right", str(outcome)


@pytest.mark.parametrize("seed", [0, 2, pytest.param(1, marks=pytest.mark.long)])
def test_random_network(seed):
    (outcome,) = graphs.outcomes([seed], kind=graphs.Network)
    assert outcome.verdict == "right", str(outcome)


def test_random_programs():
    """Some of a family that trains, and of one with several methods."""
    outcomes = programs.outcomes([*range(8), *range(programs.FAMILY, programs.FAMILY + 20)])
    assert [str(outcome) for outcome in outcomes if outcome.verdict != "right"] == []


def test_programs_that_are_rewritten():
    """A few of each kind: one row that is read, products that are assembled, and updates that are joined."""
    outcomes = rewrites.outcomes([*range(8), *range(12, 18)])
    assert [str(outcome) for outcome in outcomes if outcome.verdict != "right"] == []
