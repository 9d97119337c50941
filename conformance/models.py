"""Compiles real models through the public API and compares them with eager: python -m conformance.models --help"""

from __future__ import annotations

import argparse
import dataclasses
import fnmatch
import json
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

import torchkiln
from conformance import quantizing
from conformance.isolation import Outcome, isolated, summary
from conformance.model_zoo import ZOO
from torchkiln import aot
from torchkiln.errors import TorchkilnError

TOLERANCE = 1e-3

_PAGE = f"""# Real models

`make models` regenerates this page. It builds each model as its library's docs say, with no change, compiles it for the
host, and compares every tensor of the result with eager PyTorch's, key-value caches included. The inputs are random.

The error is the largest difference in any result, over the largest magnitude in that result. A model matches if it is
at most {TOLERANCE:g}. Models with random weights have noise added to the parameters that start as constants, and the
transformers among them are scaled down to two layers. all-MiniLM-L6-v2 is compiled once, with a dynamic batch and
length, and is called with four shapes. An int8 model matches if it is at most 25% further from its float model than
PyTorch's own run of it.

"""


def _tensors(result: Any, path: str = "result") -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(result, torch.Tensor):
        yield path, result
    elif isinstance(result, tuple | list):
        yield from _tensors(dict(enumerate(result)), path)
    elif isinstance(result, Mapping):
        for key, item in result.items():
            yield from _tensors(item, f"{path}.{key}")
    elif hasattr(result, "__dict__") and not isinstance(result, type):
        yield from _tensors(vars(result), path)


def _error(actual: torch.Tensor | None, expected: torch.Tensor) -> float:
    if actual is None or (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return float("inf")
    if torch.equal(actual, expected):
        return 0.0
    difference = (actual.double() - expected.double()).abs().max() / expected.double().abs().max()
    return difference.nan_to_num(float("inf")).item()


def _check(name: str) -> Outcome:
    torch.manual_seed(0)
    subject = ZOO[name].build()
    if subject.float_model is not None:
        return Outcome(name, *quantizing.judged(subject.model, subject.float_model, *subject.calls[0].values()))
    start = time.perf_counter()
    exported = aot.export(subject.model, kwargs=subject.calls[0], dynamic_shapes=subject.dynamic_shapes)
    run = torchkiln.load(exported.compile())
    seconds = time.perf_counter() - start
    errors = []
    for call in subject.calls:
        actual = dict(_tensors(run(**call)))
        with torch.no_grad():
            errors += [(_error(actual.get(path), tensor), path) for path, tensor in _tensors(subject.model(**call))]
    error, path = max(errors)
    print(f"{name}: exported and compiled in {seconds:.0f} s", flush=True)
    if error > TOLERANCE:
        return Outcome(name, "wrong", f"error {error:.0e} in {path}")
    return Outcome(name, "matches", f"error {error:.0e}")


def _check_all(names: Sequence[str]) -> Iterator[Outcome]:
    for name in names:
        try:
            yield _check(name)
        except Exception as error:
            yield Outcome(name, "refused" if isinstance(error, TorchkilnError) else "crash", summary(error))


def _page(results: Sequence[Outcome]) -> str:
    matching = sum(result.verdict == "matches" for result in results)
    lines = [f"{matching} of {len(results)} match.", "", "| Model | Weights | Outcome | Detail |", "|---|---|---|---|"]
    for result in results:
        detail = result.detail.split(" (in ")[0].replace("|", "\\|")
        lines.append(f"| {result.case} | {ZOO[result.case].weights} | {result.verdict} | {detail} |")
    return _PAGE + "\n".join(lines) + "\n"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="which models to run, such as 'timm/*'")
    parser.add_argument("--table", type=Path, help="write the results to this page")
    parser.add_argument(
        "--log", type=Path, help="keep results in this file, and skip models that match according to it"
    )
    options = parser.parse_args()
    logged = options.log.read_text().splitlines() if options.log and options.log.exists() else []
    results = {result.case: result for result in (Outcome(**json.loads(line)) for line in logged)}
    chosen = [name for name in ZOO if any(fnmatch.fnmatch(name, pattern) for pattern in options.patterns)]
    if not chosen:
        parser.error(f"no model matches; there are {', '.join(ZOO)}")
    pending = [name for name in chosen if name not in results or results[name].verdict != "matches"]
    for name in pending:
        (result,) = isolated(_check_all, [name])
        results[name] = result
        print(result, flush=True)
        if options.log:
            with options.log.open("a") as log:
                print(json.dumps(dataclasses.asdict(result)), file=log)
    if options.table:
        options.table.write_text(_page([results.get(name, Outcome(name, "not run")) for name in ZOO]))
    return int(any(results[name].verdict != "matches" for name in chosen))


if __name__ == "__main__":
    sys.exit(main())
