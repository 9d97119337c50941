"""Seeded programs that set off the rewrites of whole graphs, compiled without checks and held against eager.

Seeds take turns: layers of which one row is read, products that are concatenated or padded, and updates of state that
can share a kernel. Shapes often coincide or broadcast, since that is where a rewrite takes one axis for another.
"""

from __future__ import annotations

import argparse
import copy
import random
import re
import sys
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

import torchkiln
from conformance.comparing import assert_same
from conformance.isolation import Outcome, family_outcomes, isolated
from torchkiln import aot

KINDS = ("rows", "assembly", "updates")
_FAMILY = 6  # programs of one kind that are compiled together

# a is the latest value and b an earlier one. w(*sizes) is a weight, like(a) a weight that broadcasts to a, n is the
# size of a's last axis, and d and e are axes.
_ROWS = """F.linear(a, w(n, n), like(a)); F.linear(a, w(n, n), bias=like(a)); F.linear(a, w(5, n), w(5)); a @ w(n, n)
a @ w(*a.shape[:-2], n, n); a @ b.mT; w(a.shape[-2], a.shape[-2]) @ a; F.linear(a, w(n)); a + like(a); a * b; a.tanh()
torch.where(like(a) > 0, a, b); torch.addcmul(like(a), a, b); F.layer_norm(a, [n], w(n)); F.layer_norm(a, a.shape[-2:])
F.rms_norm(a, [n]); a.softmax(d); a.transpose(d, e); a.movedim(d, e); a.flatten(0, 1); a.unflatten(-1, (1, n)); a[1:]
a.reshape(a.shape[::-1]); a[..., :-1]; a.contiguous(); a.double().float(); F.dropout(a, 0.5, False); a.clone().add_(b)
attend(a, b, b); attend(a, b, b, like(a @ b.mT)); attend(a, b, b, is_causal=True)
attend(a, b, b, attn_mask=like(a @ b.mT))"""
_ROW_ENDS = "a.select(d, 0); a.select(d, -1); a[:, -1]; a[:, 1]; a[:, 0] + a[:, -1]; a[:, 0] + b.sum()"
# p() is a new product of the input, with c() channels.
_ASSEMBLIES = """torch.cat([p(), p()], 1); torch.cat([p(), x, p().relu()], 1); torch.cat([a, p()], 1)
torch.cat([p(n), p(n)], d); torch.cat([p(n), a, p(n) + a], d); torch.stack([p(n), p(n)], d).flatten(d, d + 1)
F.pad(p(), (1, 2, 0, 1)); F.pad(p(), (1, 1, 1, 1, 2, 3), value=2); F.pad(p(), (2, -1, -1, 1))
F.pad(p(), (1,) * 4, 'reflect'); torch.cat([a, a], d)
F.pad(torch.cat([p(), p()], 1), (1,) * 4); torch.cat([p(), p()], 1).flip(d); torch.cat([p(), p()], 1)[:, 3:]"""
_ASSEMBLY_ENDS = "a; a.relu(); a * like(a); F.conv2d(a, w(16, a.shape[1], 3, 3), padding=1); a.movedim(1, -1)"
# s and t are buffers.
_UPDATES = """s.lerp_(x, 0.25); s.mul_(0.5).add_(x); s.addcmul_(x, t, value=0.25); s.sub_(t * 0.5); s.add_(t.T * x / 4)
s.copy_(s / (t.abs() + 1)); s.add_(x.T); s.add_(t[0] + x); s.mul_(t.tanh()); s.copy_(t - s); s.add_(t.flip(0) - x)
s.add_(t.sum() / 99); s.copy_(torch.maximum(s, x) - t); s[1:].add_(x[1:]); s.T.add_(x)"""


def _templates(text: str) -> list[str]:
    return [template.strip() for template in re.split("[;\n]", text)]


class Program(nn.Module):
    """Its lines are Python text, so that a failure prints its own reproducer. Lines that eager rejects are redrawn."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self.seed, self.kind, pick = seed, KINDS[seed // _FAMILY % len(KINDS)], random.Random(seed)
        self.weights, self.lines = nn.ParameterList(), list[str]()
        torch.manual_seed(seed)
        if self.kind == "updates":
            self.shape = [pick.choice([4, 9, 16, 33])] * 2
            for name in "uvw":
                self.register_buffer(name, torch.randn(self.shape))
            for template in pick.choices(_templates(_UPDATES), k=pick.randint(2, 5)):
                self.lines.append(re.sub(r"\b[st]\b", lambda _: f"m.{pick.choice('uvw')}", template))
            self.lines.append(pick.choice(["a = x + 1", "a = m.u * 2", "a = m.v + m.w"]))
            return
        if self.kind == "rows":
            self.shape = pick.choices([3, 4, 4], k=pick.choice([3, 3, 4]))
            steps = [_ROWS] * pick.randint(1, 3) + ["F.linear(a, w(n, n), w(n))"] * pick.randint(0, 1) + [_ROW_ENDS]
        else:
            self.shape = [pick.choice([1, 2]), 16, pick.choice([16, 19]), pick.choice([16, 21])]
            steps = ["p()", _ASSEMBLIES, _ASSEMBLY_ENDS]
        for step in steps:
            while not self._adds(pick.choice(_templates(step)), pick):
                pass

    def _adds(self, template: str, pick: random.Random) -> bool:
        axes = {
            "d": str(pick.randrange(3)),
            "e": str(pick.randrange(-3, 0)),
            "n": f"a.shape[{-1 if self.kind == 'rows' else 1}]",
        }
        line = re.sub(r"(?<![.\w])[den]\b", lambda word: axes[word[0]], template)
        self.lines.append(f"a, b = {line}, {pick.choice('ab')}")
        count = len(self.weights)
        try:
            is_last = template in _templates(_ROW_ENDS)
            if self(torch.ones(self.shape)).dim() >= 3 - 2 * is_last:
                return True
        except (RuntimeError, IndexError):
            pass
        self.lines.pop()
        self.weights = nn.ParameterList(list(self.weights)[:count])
        return False

    def forward(self, x: Tensor) -> Tensor:
        pick, used = random.Random(self.seed), iter(range(1 << 30))

        def w(*sizes: int) -> Tensor:
            if (number := next(used)) == len(self.weights):
                self.weights.append(torch.randn(sizes) / torch.Size(sizes[1:]).numel() ** 0.5)
            return self.weights[number]

        def like(a: Tensor) -> Tensor:
            return w(*(pick.choice([size, size, 1]) for size in a.shape[pick.randrange(a.dim()) :]))

        def p(channels: int = 0) -> Tensor:
            channels, taps = channels or pick.choice([16, 24, 35]), pick.choice([1, 3])
            return nn.functional.conv2d(x, w(channels, 16, taps, taps), w(channels), padding=taps // 2)

        names = {"m": self, "x": x, "a": x, "b": x, "w": w, "like": like, "p": p, "torch": torch, "F": nn.functional}
        names["attend"] = nn.functional.scaled_dot_product_attention
        exec("\n".join(self.lines), names)
        return names["a"]

    def __str__(self) -> str:
        return f"x = a = b = randn({self.shape}); {'; '.join(self.lines)}"


class _Family(nn.ModuleList):
    def forward(self, *inputs: Tensor) -> list[Tensor]:
        return [program(x) for program, x in zip(self, inputs, strict=True)]


class _Loss(nn.Module):
    def __init__(self, family: _Family) -> None:
        super().__init__()
        self.family, self.scale = family, nn.Parameter(torch.ones(()))

    def forward(self, *inputs: Tensor) -> Tensor:
        return sum(result.sin().sum() for result in self.family(*(x * self.scale for x in inputs)))


def _check(seeds: Sequence[int]) -> None:
    family = _Family(map(Program, seeds))

    def inputs() -> list[Tensor]:
        return [torch.randn(program.shape) for program in family]

    def same(actual: Any, expected: Any, at: str) -> None:
        largest = max(float(x.abs().max()) for x in torch.utils._pytree.tree_leaves(expected) if x is not None)
        assert_same(actual, expected, atol=2e-5 * max(largest, 1), at=at)

    run, eager = torchkiln.load(aot.export(family, *inputs(), verify=False).compile(cache=False)), copy.deepcopy(family)
    for number in range(3):
        given = inputs()
        with torch.no_grad():
            same(run(*given), eager(*given), f"call {number}")
        if state := run.state_dict():
            same(state, {name: eager.get_buffer(name) for name in state}, f"call {number}, state")
    if family[0].kind == "rows":  # The rewrite serves the backward pass too.
        model = _Loss(family)
        optimizer = torch.optim.SGD(model.parameters())
        exported = aot.export_training(model, *given, optimizer=optimizer, evaluate=False, verify=False)
        model(*given).backward()
        gradients = torchkiln.load(exported.compile(cache=False)).gradients(*given)[1]
        same(gradients, {name: weight.grad for name, weight in model.named_parameters()}, "call for gradients")


def outcomes(seeds: Sequence[int]) -> Iterator[Outcome]:
    return family_outcomes(seeds, _FAMILY, _check, Program)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m conformance.rewrites", description=__doc__)
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=900)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    counts: Counter[str] = Counter()
    for outcome in isolated(outcomes, range(options.start, options.start + options.count)):
        counts[outcome.verdict] += 1
        if outcome.verdict != "right":
            print(f"{outcome.verdict}: seed {outcome.case}: {outcome.detail}\n  {outcome.arguments}", flush=True)
    print(", ".join(f"{counts[verdict]} {verdict}" for verdict in ("right", "wrong", "crash", "refused")))
    return int(counts.total() > counts["right"])


if __name__ == "__main__":
    sys.exit(main())
