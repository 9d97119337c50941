"""`torchkiln.optimize` on tiny random members of many architectures, each with two shapes, and through `generate`."""

from __future__ import annotations

import argparse
import collections
import contextlib
import copy
import dataclasses
import io
import json
import os
import random
import re
import sys
import time
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

import torchkiln
import torchkiln.api.optimize.generating  # once, before the forks
from conformance.eager_products import with_eager_products
from conformance.isolation import Outcome, isolated, summary
from conformance.tiny_architectures import Member, registries

_SHARES = {"transformers": 0.76, "timm": 0.12, "diffusers": 0.06, "torchvision": 0.06}
_NOT_DRAWN = "not drawn"
_LEAST_RIGHT = 0.95
# As a share of a result's largest magnitude. Sums in another order, through a few random layers, stay far below it.
_TOLERANCE = 1e-3


def _tensors(value: Any) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    if not isinstance(value, tuple | list | dict):
        value = getattr(value, "__dict__", ())  # such as a cache
    return [tensor for each in (value.values() if isinstance(value, dict) else value) for tensor in _tensors(each)]


def _compare(ours: Any, theirs: Any) -> None:
    assert type(ours) is type(theirs), f"it gives a {type(ours).__name__}"
    for mine, wanted in zip(_tensors(ours), _tensors(theirs), strict=True):
        finite = wanted[wanted.isfinite()].abs() if wanted.is_floating_point() else torch.zeros(0)
        allowed = _TOLERANCE * float(finite.max()) if len(finite) else 0
        torch.testing.assert_close(mine, wanted, rtol=0, atol=allowed, equal_nan=True)


def _uses(member: Member) -> Iterator[Any]:
    for args, kwargs in member.calls:
        yield lambda model, call=(args, kwargs): model(*call[0], **call[1])
    for _, kwargs in member.calls if member.generates else ():
        prompt = {name: value for name, value in kwargs.items() if not name.startswith("decoder_")}
        yield lambda model, prompt=prompt: model.generate(**prompt, max_new_tokens=4, do_sample=False)


@torch.no_grad()
def _check(name: str) -> Outcome:
    library, architecture = name.split("/")
    torch.manual_seed(0)
    try:
        member = registries()[library][architecture]()
        reference, uses = copy.deepcopy(member.model), list(_uses(member))
        expected = [use(reference) for use in uses]
        _compare([use(reference) for use in uses], expected)  # A model that draws numbers cannot be compared.
    except Exception as error:
        return Outcome(name, _NOT_DRAWN, summary(error)[:100])
    fast, counts, start = torchkiln.optimize(member.model, threads=1), [], time.monotonic()
    with contextlib.redirect_stderr(told := io.StringIO()):
        try:
            for use, wanted in zip(uses, expected):
                result = use(fast)
                counts.append(told.getvalue().count("torchkiln: compiling") - sum(counts))
                try:
                    _compare(result, wanted)
                except (AssertionError, ValueError) as error:
                    return Outcome(name, "wrong", f"call {len(counts)}: {summary(error)}")
            for use in uses:  # A trace that a later call has made may now be taken first, and lead to another.
                use(fast)
            in_eager = with_eager_products(lambda: [use(fast) for use in uses])[1]
        except Exception as error:
            return Outcome(name, "refused" if isinstance(error, torchkiln.TorchkilnError) else "crash", summary(error))
    print(told.getvalue() if os.environ.get("VERBOSE") else "", end="")
    if in_eager or "ran in eager" in told.getvalue():
        return Outcome(name, "in eager", ", ".join(sorted(in_eager)))
    causes = dict.fromkeys(re.findall(r"stays in Python \((.*?)\): ", told.getvalue()))
    return Outcome(name, "right", "; ".join(causes), f"compiles {counts}, {time.monotonic() - start:.0f} s")


def _check_all(names: Sequence[str]) -> Iterator[Outcome]:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    return map(_check, names)


def _draw(count: int, seed: int, results: dict[str, Outcome]) -> Iterator[str]:
    """The libraries take turns by their shares. An architecture without a tiny member makes way for the next."""
    pools = {library: sorted(names) for library, names in registries().items()}
    for pool in pools.values():
        random.Random(seed).shuffle(pool)
    drawn: collections.Counter[str] = collections.Counter()
    while drawn.total() < count and any(pools.values()):
        library = min((each for each in pools if pools[each]), key=lambda each: (drawn[each] + 0.5) / _SHARES[each])
        yield (name := f"{library}/{pools[library].pop()}")
        drawn[library] += results[name].verdict != _NOT_DRAWN


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="such as transformers/longformer, in place of the draw")
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--log", type=Path, help="keep results in this file, and skip what it has as right")
    options = parser.parse_args()
    known = {f"{library}/{name}" for library, names in registries().items() for name in names}
    if unknown := sorted(set(options.names) - known):
        parser.error(f"there is no architecture {unknown[0]}")
    logged = options.log.read_text().splitlines() if options.log and options.log.exists() else []
    results = {result.case: result for result in (Outcome(**json.loads(line)) for line in logged)}
    verdicts: collections.Counter[str] = collections.Counter()
    for name in options.names or _draw(options.count, options.seed, results):
        if name not in results or results[name].verdict not in ("right", _NOT_DRAWN):
            (results[name],) = isolated(_check_all, [name])
            print(results[name], flush=True)
            if options.log:
                with options.log.open("a") as log:
                    print(json.dumps(dataclasses.asdict(results[name])), file=log)
        verdicts[results[name].verdict] += 1
    print(", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common()))
    right, refused = verdicts["right"], verdicts["refused"]
    return int(right + refused + verdicts[_NOT_DRAWN] < verdicts.total() or right < _LEAST_RIGHT * (right + refused))


if __name__ == "__main__":
    sys.exit(main())
