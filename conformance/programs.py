"""Seeded models with state, several methods and training steps, compiled and held against eager over several calls.

Layers and buffers are declared in an order of their own, since that decides the order in which state is overwritten.
Seeds come in families that share a size and an optimizer. A family is compiled as one module, whose members share most
of their kernels. `--start SEED --count 1` runs one model alone.
"""

from __future__ import annotations

import argparse
import dataclasses
import itertools
import json
import multiprocessing
import random
import re
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import torchkiln
from conformance.comparing import assert_same
from conformance.isolation import Outcome, families, family_outcomes, isolated
from conformance.updates import assert_same_update
from torchkiln import aot

FAMILY = 64
_TRAINING_PERIOD = 4  # one family in four trains, which costs about three times as much
_CALLS = 5
_DIVERGED = 1e12
_METHODS = ("first", "second")

# Every value is an n by n matrix. a and b are earlier values, L is a layer, and s and t are buffers of that shape.
_LAYERS = """nn.Linear(n, n); nn.Linear(n, n); nn.Linear(n, n, False); nn.BatchNorm1d(n); nn.BatchNorm1d(n)
nn.BatchNorm1d(n).eval(); nn.LayerNorm(n); nn.RMSNorm(n); nn.PReLU(n); nn.Conv1d(n, n, 3, padding=1)
nn.Linear(n, n).requires_grad_(False)"""
_VALUES = "a + b; a * b; a.tanh(); a.T; a.softmax(1); a @ b / n; a - a.mean(0); a * s.clone(); a + s; L(a); L(a)"
_READS = "s * 2; s.T + a; s @ t / n; a + s.sum(0); s.flip(0) - t; s[1] * a; s.cumsum(0); a + t[rows]; s.clone()"
# Here a is detached.
_WRITES = """s.add_(a); s.copy_(a); s.lerp_(a, 0.5); s.mul_(-0.5); s.copy_(t.clone()); s.copy_(s.T.clone())
s.copy_(s.roll(1, 0)); s.copy_(s @ a / n); s.sub_(s.mean(0)); s[:, :2].copy_(a[:, 1:3]); s.index_add_(0, rows, a * 0.5)
s.copy_(t + 1); s.zero_(); s.copy_(s.sort(1).values); s.diagonal().add_(1); s[1].add_(a[0])"""
# Adam's usual epsilon would scale a gradient that is only rounding noise up to a whole step.
_OPTIMIZERS: list[Callable[[Any], torch.optim.Optimizer]] = [
    lambda parameters: torch.optim.SGD(parameters, lr=0.02),
    lambda parameters: torch.optim.SGD(parameters, lr=0.02, momentum=0.5, weight_decay=0.1),
    lambda parameters: torch.optim.SGD(parameters, lr=0.02, weight_decay=0.1),
    lambda parameters: torch.optim.AdamW(parameters, lr=0.02, eps=0.1),
]


def _templates(text: str) -> list[str]:
    return [template.strip() for template in re.split("[;\n]", text)]


def _trains(seed: int) -> bool:
    return seed // FAMILY % _TRAINING_PERIOD == 0


def _size(seed: int) -> int:
    return random.Random(seed // FAMILY).choice([4, 4, 4, 5, 6, 8, 8, 16, 17])


class Program(nn.Module):
    """Its methods are Python text, so that a failure prints its own reproducer."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self.size, pick = _size(seed), random.Random(seed)
        layers = {f"layer{i}": pick.choice(_templates(_LAYERS)) for i in range(1 + _trains(seed))}
        head = {"head": f"nn.Linear(n, {pick.choice('112n')})"} if _trains(seed) else {}
        buffers = [f"state{i}" for i in range(pick.randint(1, 2) + (not _trains(seed)))]
        self.declared = [*layers.items(), *head.items(), *((name, "") for name in buffers)]
        pick.shuffle(self.declared)
        torch.manual_seed(seed)
        for name, layer in self.declared:
            if layer:
                self.add_module(name, eval(layer, {"nn": nn, "n": self.size}))
            else:
                self.register_buffer(name, torch.randn(self.size, self.size))
        for parameter in self.parameters():  # A norm's ones and zeros would hide a wrong read.
            parameter.data += torch.randn_like(parameter) / 4
        methods = _METHODS[:1] if _trains(seed) else _METHODS
        self.bodies = {name: self._body(pick, list(layers), buffers, _trains(seed)) for name in methods}

    @staticmethod
    def _body(pick: random.Random, layers: list[str], buffers: list[str], trains: bool) -> list[str]:
        if trains:
            templates = [f"m.{layer}(a)" for layer in layers] + pick.choices(_templates(_VALUES), k=pick.randint(0, 2))
        else:
            templates = pick.choices(_templates(f"{_VALUES}\n{_READS}\n{_READS}"), k=pick.randint(1, 3))
        writes = pick.choices(_templates(_WRITES), k=pick.randint(0, 1) if trains else pick.randint(1, 3))
        values, lines = ["x"], []
        for template in pick.sample(templates + writes, len(templates) + len(writes)):
            is_write = template in writes
            words = {"a": pick.choice(values) + ".detach()" if is_write else values[-1], "b": pick.choice(values)}
            words |= {
                "s": f"m.{pick.choice(buffers)}",
                "t": f"m.{pick.choice(buffers)}",
                "L": f"m.{pick.choice(layers)}",
            }
            line = re.sub(r"(?<![.\w])[abstL]\b", lambda word: words[word[0]], template)  # noqa: B023
            if not is_write:
                values.append(f"v{len(values)}")
            lines.append(line if is_write else f"{values[-1]} = {line}")
        return [*lines, f"result = m.head({values[-1]}).sub(1).square().mean()" if trains else f"result = {values[-1]}"]

    def forward(self, x: Tensor, rows: Tensor, method: str = _METHODS[0]) -> Tensor:
        names = {"m": self, "x": x, "rows": rows, "n": self.size}
        exec("\n".join(self.bodies[method]), names)
        return names["result"]

    def __str__(self) -> str:
        members = [f"m.{name} = {layer or 'nn.Buffer(torch.randn(n, n))'}" for name, layer in self.declared]
        methods = [f"{name}: {'; '.join(lines)}" for name, lines in self.bodies.items()]
        return " | ".join([f"n = {self.size}; {'; '.join(members)}", *methods])


class _Family(nn.ModuleList):
    def forward(self, x: Tensor, rows: Tensor) -> Tensor:
        return sum(program(x, rows) for program in self)

    def call(self, method: str, x: Tensor, rows: Tensor) -> list[Tensor]:
        return [program(x, rows, method) for program in self]


def _arguments(seed: int) -> Iterator[tuple[Tensor, Tensor]]:
    size, generator = _size(seed), torch.Generator().manual_seed(seed // FAMILY)
    while True:
        yield torch.randn(size, size, generator=generator), torch.randint(size, [size], generator=generator)


def _check_call(run: Any, family: _Family, ours: Callable[[], Any], eager: Callable[[], Any], at: str) -> bool:
    """Both start from the compiled module's state, so that rounding does not build up. False if training diverges."""
    family.load_state_dict(run.state_dict(), strict=False)
    before = [{name: x.clone() for name, x in member.state_dict().items()} for member in family]
    actual, expected = ours(), eager()
    largest = float(torch.stack([each.detach().abs().max() for each in expected]).max())
    if not largest < _DIVERGED:
        return False
    state = run.state_dict()
    for place, (old, member) in enumerate(zip(before, family, strict=True)):
        new = {name: state.get(f"{place}.{name}", tensor) for name, tensor in old.items()}
        assert_same_update(old, new, member.state_dict(), at=f"{at}, member {place}")
    assert_same(actual, expected, atol=1e-5 * max(largest, 1), at=at)
    return True


def _method(name: str) -> Callable[..., list[Tensor]]:
    return lambda family, x, rows: family.call(name, x, rows)


def _check_methods(family: _Family, seed: int) -> None:
    arguments, builder = _arguments(seed), aot.FxProgramsBuilder(family.requires_grad_(False))
    for name in _METHODS:
        builder.export_program(_method(name), args=next(arguments), name=name, verify=False)
    run = torchkiln.load(aot.export(builder).compile(cache=False), threads=2)
    for number, name in enumerate([*_METHODS, *random.Random(seed // FAMILY).choices(_METHODS, k=_CALLS - 2)]):
        given = next(arguments)
        assert _check_call(
            run, family, partial(run[name], *given), partial(family.call, name, *given), f"call {number}"
        )


def _check_training(family: _Family, seed: int) -> None:
    arguments = _arguments(seed)
    optimizer = _OPTIMIZERS[seed // FAMILY // _TRAINING_PERIOD % len(_OPTIMIZERS)](family.parameters())
    run = torchkiln.load(
        aot.export_training(family, *next(arguments), optimizer=optimizer, evaluate=False, verify=False).compile(
            cache=False
        ),
        threads=2,
    )

    def ours(batches: list[Any]) -> list[Tensor]:
        return [*(run.accumulate(*batch) for batch in batches[:-1]), run.step(*batches[-1])]

    def eager(batches: list[Any]) -> list[Tensor]:
        optimizer.zero_grad()
        losses = []
        for batch in batches:
            losses.append(family(*batch))
            (losses[-1] / len(batches)).backward()
        optimizer.step()
        return losses

    for number in range(_CALLS):
        batches = list(itertools.islice(arguments, 1 + number % 2))
        if not _check_call(run, family, partial(ours, batches), partial(eager, batches), f"call {number}"):
            assert number > 0, "the first step diverges, so nothing was compared"
            return


def _check(seeds: Sequence[int]) -> None:
    (_check_training if _trains(seeds[0]) else _check_methods)(_Family(map(Program, seeds)), seeds[0])


def outcomes(seeds: Sequence[int]) -> Iterator[Outcome]:
    return family_outcomes(seeds, FAMILY, _check, Program)


def _isolated_outcomes(seeds: Sequence[int]) -> list[Outcome]:
    return list(isolated(outcomes, seeds))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m conformance.programs", description=__doc__)
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=5000)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument(
        "--log", type=Path, help="outcomes are appended here, and those already there are not run again"
    )
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    seeds = range(options.start, options.start + options.count)
    lines = options.log.read_text().splitlines() if options.log and options.log.exists() else []
    done = {int(each["case"]): Outcome(**each) for each in map(json.loads, lines) if int(each["case"]) in seeds}
    remaining = families([seed for seed in seeds if seed not in done], FAMILY)
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("fork")) as pool:
        for future in as_completed([pool.submit(_isolated_outcomes, family) for family in remaining]):
            done.update((int(outcome.case), outcome) for outcome in future.result())
            if options.log:
                with options.log.open("a") as log:
                    log.writelines(json.dumps(dataclasses.asdict(outcome)) + "\n" for outcome in future.result())
    others = [outcome for outcome in done.values() if outcome.verdict != "right"]
    for outcome in others:
        print(f"{outcome.verdict}: seed {outcome.case}: {outcome.detail}\n  {outcome.arguments}")
    counts = Counter(outcome.verdict for outcome in done.values())
    print(", ".join(f"{counts[verdict]} {verdict}" for verdict in ("right", "wrong", "crash", "refused")))
    return int(bool(others))


if __name__ == "__main__":
    sys.exit(main())
