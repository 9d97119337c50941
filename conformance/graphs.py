"""Random small graphs, held against eager: `python -m conformance.graphs FIRST_SEED COUNT`.

They have odd and empty shapes, views, every real dtype and dynamic sizes, so they test fusion more than single ops.
With `--networks` they are instead made of the layers of vision models, at sizes that reach the tuned kernels.
"""

from __future__ import annotations

import argparse
import functools
import random
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

import torchkiln
from conformance.comparing import assert_same
from conformance.isolation import Outcome, isolated, summary
from torchkiln import aot

_SIZES = [1, 1, 2, 3, 3, 4, 5, 7, 8, 9, 16, 17, 33]
_DTYPES = ["float32"] * 9 + "float64 float16 bfloat16 bool uint8 uint8 int8 int16 int32 int64 uint16 uint32".split()
_LARGEST_VALUE = 500
_MOST_REJECTED = 0.2  # the share of graphs past which a run has tested too little

# In a step, a and b are earlier values, d and e are axes of a, k is a small count, and t is a dtype.
_SMOOTH = """a + b; a - b; a * b; a * 2; a + 1; -a; a.abs(); a.relu(); torch.maximum(a, b); a.clamp(-2, 3)
a.transpose(d, e); a.flip(d); a.unsqueeze(d); a.flatten(); a.flatten(d); a.squeeze(); a.select(d, -1); a.roll(k, d)
a.narrow(d, 1, k); a[..., 1:]; a[::2]; a[..., ::k]; a[:-1]; a.unflatten(d, (k, -1)); a.reshape(k, -1); a.movedim(d, e)
a.unsqueeze(0).expand(k, *a.shape); a.repeat_interleave(k, d); a.tile(k); a.unfold(d, k, 2); a.diagonal(1, d, e)
torch.cat([a, b], d); torch.cat([a, b, a], d); torch.stack([a, b], d); a.chunk(2, d)[-1]; a.tril(); F.pad(a, (k, 1))
F.pad(a, (1, 0, k, -1), value=1); F.pad(a, (1, k), 'reflect'); a.sum(d); a.sum(d, keepdim=True); a.sum(); a.sum((d, e))
a.amax(d); a.amin(d, keepdim=True); a - a.amax(d, keepdim=True); a * a.sum(d, keepdim=True); a.cumsum(d); a @ b
a @ b.mT; a.mT @ b; F.linear(a, fixed(k * 7, a.shape[-1]), fixed(k * 7)); a + fixed(a.shape[-1]); a.sort(d).values
F.conv2d(a, fixed(k * 5, a.shape[-3], 3, 3), padding=1); F.conv1d(a, fixed(3, a.shape[-2], k), stride=2)
F.conv2d(a, fixed(a.shape[-3], 1, 3, 3), None, k, 1, 1, a.shape[-3]); F.conv2d(a, fixed(9, a.shape[-3], 1, 1))
F.max_pool2d(a, 2, ceil_mode=True); F.interpolate(a, scale_factor=2); a + torch.arange(a.shape[-1])
a.index_select(d, torch.arange(a.shape[d]).flip(0) // 2); a.slice_scatter(b.narrow(d, 0, 1), d, 0, 1)"""
# These would magnify a rounding error, so they get only values that were computed without one.
_ABRUPT = """a > b; a == b; a <= 1; torch.where(a > 0, a, b); a.masked_fill(b > 1, 2); a.argmax(d); a.min(d).indices
a.any(d); a.floor(); a // 2; a % 3; a & b; a ^ b; a >> 1; a.long().to(t); a.float(); a.float(); a.double()
a.gather(d, b.long().abs() % a.shape[d]); a[b.long().flatten()[:5] % a.shape[0]]; a[a > 0]; a.sign(); a.bfloat16()"""
_ROUNDING = """a.softmax(d); a.log_softmax(d); a.tanh(); F.gelu(a); F.silu(a); a.sin(); a.mean(d)
F.layer_norm(a, a.shape[d:]); a / (b.abs() + 1); a - a.mean(d, keepdim=True); F.avg_pool2d(a, 2); a.norm(dim=d)
F.scaled_dot_product_attention(a / 8, b / 8, b); a.var(d, correction=0)"""
# Here c is a number of channels, and n is that of a.
_LAYERS = """F.conv2d(a, w(c, n, 1, 1), w(c)); F.conv2d(a, w(n, n, 1, 1)) + a; F.conv2d(a, w(c, n, 3, 3), w(c), 1, 1)
F.conv2d(a, w(n, n, 3, 3), None, 1, 1); F.conv2d(a, w(n, n, 3, 3), w(n), 2, 1); F.conv2d(a, w(c, n, 2, 2), None, 2)
F.conv2d(a, w(n, 1, 3, 3), w(n), 1, 1, 1, n); F.conv2d(a, w(n, 1, 5, 5), None, k, 2, 1, n); F.conv2d(a, w(n, n, 1, 1))
F.conv2d(a, w(n, n // 4, 3, 3), None, 1, k, k, 4); F.conv2d(a, w(n, n, 1, 3), None, 1, (0, 1)); a + b; a + b; b + a
F.conv_transpose2d(a, w(n, c, 4, 4), w(c), 2, 1); a * b.sigmoid(); a.relu(); F.gelu(a); F.hardswish(a); a * w(n, 1, 1)
F.avg_pool2d(a, 2) + F.conv2d(b, w(n, b.shape[1], 2, 2), None, 2); F.avg_pool2d(a, 3, 1, 1); F.max_pool2d(a, 3, k, 1)
a * F.conv2d(a.mean((2, 3), True), w(n, n, 1, 1)).sigmoid(); F.group_norm(a, 4); F.instance_norm(a); a.softmax(1)
F.layer_norm(a.movedim(1, 3), [n]).movedim(3, 1); F.linear(a.movedim(1, 3), w(n, n), w(n)).movedim(3, 1)
torch.cat([a, b], 1); torch.cat([a, b], 1); a.chunk(2, 1)[1]; a.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)
F.pixel_shuffle(a, 2); F.pixel_unshuffle(a, 2); F.interpolate(a, scale_factor=2); a.roll((k, 1), (2, 3)); a.mT
F.interpolate(a, b.shape[2:], mode='bilinear'); F.pad(a, (1, 1, 1, 1), 'reflect'); a[:, :, ::2, 1::2]; a.mean(1, True)
F.scaled_dot_product_attention(a.flatten(2).mT, b.flatten(2).mT, b.flatten(2).mT).mT.reshape(a.shape)
((a.flatten(2).mT @ b.flatten(2) / n).softmax(-1) @ b.flatten(2).mT).mT.reshape(a.shape); (a @ b.mT / 8).softmax(-1) @ b
F.linear(a, w(a.shape[3], a.shape[3])); F.adaptive_avg_pool2d(a, k); a / a.norm(dim=1, keepdim=True).add(1)"""


def _templates(**kinds: str) -> list[tuple[str, str]]:
    return [(step.strip(), kind) for kind, steps in kinds.items() for step in re.split("[;\n]", steps)]


def _weight(*shape: int) -> torch.Tensor:
    values = np.random.default_rng([*map(int, shape)]).standard_normal([*map(int, shape)], np.float32)
    return torch.from_numpy(values / np.float32(values[0].size) ** 0.5)


def _fixed(*shape: int) -> torch.Tensor:
    return (torch.arange(torch.Size(map(int, shape)).numel()) * 7 % 5 - 2.0).reshape([int(size) for size in shape])


def _evaluate(step: str, values: dict[str, torch.Tensor]) -> torch.Tensor:
    return eval(step, {"torch": torch, "F": torch.nn.functional, "fixed": _fixed, "w": _weight}, values)


class Graph:
    """Steps as Python text, so that a failure prints its own reproducer. It is called once for each set of values."""

    templates = _templates(smooth=_SMOOTH, abrupt=_ABRUPT, rounding=_ROUNDING)
    fewest_steps, most_elements = 4, 40_000

    def __init__(self, seed: int) -> None:
        self.seed, self._random = seed, random.Random(seed)
        self.steps: dict[str, str] = {}
        self._rounded: set[str] = set()
        self.dynamic: dict[str, dict[int, Any]] = {}
        self.calls = self._inputs()
        for _ in range(400):
            if len(self.steps) < self.fewest_steps + seed % 9:
                self._try_a_step()
        names = list(self.steps)
        read = set(re.findall(r"\bv\d+", " ".join(self.steps.values())))
        self.outputs = [name for name in names if name not in read or self._random.random() < 0.1]

    def _inputs(self) -> list[dict[str, torch.Tensor]]:
        pick, generator = self._random, torch.Generator().manual_seed(self.seed)
        shape = [
            pick.choice(_SIZES) if pick.random() > 0.03 else 0 for _ in range(pick.choice([0, 1, 2, 2, 3, 3, 4, 4]))
        ]
        varying = [axis for axis, size in enumerate(shape) if size > 1 and self.seed % 3 == 0 and pick.random() < 0.6]
        shapes = [shape]
        for sizes in (_SIZES[2:], [0, 1, 2]) if varying else ():
            shapes.append([pick.choice(sizes) if axis in varying else size for axis, size in enumerate(shape)])
        calls: list[dict[str, torch.Tensor]] = [{} for _ in shapes]
        dtype = pick.choice(_DTYPES)
        for name in ("x0", "x1", "x2"):
            kept = {a: name == "x0" or pick.random() < 0.75 for a in range(len(shape))}
            self.dynamic[name] = {axis: torch.export.Dim.AUTO for axis in varying if kept[axis]}
            own = getattr(torch, dtype if pick.random() < 0.7 else pick.choice(_DTYPES))
            for call, sizes in zip(calls, shapes):
                sizes = [size if kept[axis] else 1 for axis, size in enumerate(sizes)]
                call[name] = torch.randint(-4, 5, sizes, generator=generator).to(own)
        return calls

    def _try_a_step(self) -> None:
        pick, names = self._random, list(self.calls[0])
        template, kind = pick.choice(self.templates)
        a, b = names[-1] if pick.random() < 0.6 else pick.choice(names), pick.choice(names)
        rank = max(self.calls[0][a].dim(), 1)
        words = {"a": a, "b": b, "d": pick.randrange(rank), "e": pick.randrange(rank), "k": pick.randint(1, 3)}
        words["t"] = f"torch.{pick.choice(_DTYPES)}"
        words.update(c=[8, 16, 24, 32, 72][(self.seed + len(names)) % 5], n=f"{a}.shape[1]")
        step = re.sub(r"(?<![.\w])[abcdeknt]\b", lambda word: str(words[word[0]]), template)
        was_rounded = any(name in self._rounded for name in re.findall(r"\bv\d+", step))
        try:
            results = [_evaluate(step, dict(call)) for call in self.calls]
        except (RuntimeError, IndexError, ValueError, TypeError, AssertionError, ZeroDivisionError):
            return
        wide = [result.double() for result in results]
        if any(x.numel() > self.most_elements or not (x.abs() <= _LARGEST_VALUE).all() for x in wide):
            return
        narrow = results[0].dtype in (torch.float16, torch.bfloat16)
        if narrow and (was_rounded or kind == "rounding" or any((x.abs() > 100).any() for x in wide)):
            return
        if was_rounded and kind == "abrupt":
            return
        name = f"v{len(self.steps)}"
        self.steps[name] = step
        if was_rounded or kind == "rounding":
            self._rounded.add(name)
        for call, result in zip(self.calls, results):
            call[name] = result

    @property
    def has_dynamic_one(self) -> bool:
        return any(self.calls[0][name].shape[axis] == 1 for name, axes in self.dynamic.items() for axis in axes)

    def _needed(self, outputs: Sequence[str]) -> dict[str, str]:
        needed = set(outputs)
        for name, step in reversed(self.steps.items()):
            if name in needed:
                needed.update(re.findall(r"\bv\d+", step))
        return {name: step for name, step in self.steps.items() if name in needed}

    def describe(self, outputs: Sequence[str]) -> str:
        inputs = [
            f"{name}: {self.calls[0][name].dtype} {' then '.join(str(list(c[name].shape)) for c in self.calls)}"
            for name in self.dynamic
        ]
        steps = [f"{name} = {step}" for name, step in self._needed(outputs).items()]
        return "; ".join([*inputs, *steps, f"return {', '.join(outputs)}"])

    def check(self, outputs: Sequence[str], tuned: bool) -> None:
        def model(x0: torch.Tensor, x1: torch.Tensor, x2: torch.Tensor) -> list[torch.Tensor]:
            values = {"x0": x0, "x1": x1, "x2": x2}
            for name, step in self._needed(outputs).items():
                values[name] = _evaluate(step, values)
            return [values[name] for name in outputs]

        arguments = [tuple(call[name].clone() for name in self.dynamic) for call in self.calls]
        exported = aot.export(model, args=arguments[0], dynamic_shapes=self.dynamic)
        run = torchkiln.load(exported.compile(tuned=tuned))
        for number, (given, call) in enumerate(zip(arguments, self.calls)):
            try:
                actual = run(*given)
            except torchkiln.ArgumentError:
                if number == 0:
                    raise
                continue  # the export assumed something of the sizes, and says so
            # A rounding error may since have been multiplied by hundreds. Other values here are whole numbers.
            assert_same(actual, [call[name] for name in outputs], rtol=1e-3, atol=2e-3, at=f"call {number}")
            assert_same(given, tuple(call[name] for name in self.dynamic), at=f"call {number}: arguments")


class Network(Graph):
    templates = _templates(smooth=_LAYERS)
    fewest_steps, most_elements = 7, 200_000

    def _inputs(self) -> list[dict[str, torch.Tensor]]:
        pick, generator = self._random, torch.Generator().manual_seed(self.seed)
        shapes = [[pick.randint(1, 2), pick.choice([16, 32, 48]), *pick.choices([8, 14, 17, 28], k=2)]]
        varying = [[0], [0, 2, 3], [], []][self.seed % 4]
        if varying:
            shapes.append([size + 2 * (axis in varying) for axis, size in enumerate(shapes[0])])
        self.dynamic = {f"x{n}": {axis: torch.export.Dim.DYNAMIC for axis in varying} for n in range(3)}
        return [{name: torch.randn(shape, generator=generator) for name in self.dynamic} for shape in shapes]


def _outcome(graph: Graph, outputs: Sequence[str], tuned: bool) -> Outcome:
    try:
        graph.check(outputs, tuned)
    except Exception as error:
        verdict = "wrong" if isinstance(error, AssertionError) and "call " in str(error) else "crash"
        if isinstance(error, torchkiln.ExportError) and "torch.export cannot capture" in str(error):
            verdict = "torch.export rejects"
        if isinstance(error, torchkiln.ArgumentError) and graph.has_dynamic_one:
            verdict = "torch.export rejects"  # its trace, at a size of 2, assumed that the size is not 1
        return Outcome(str(graph.seed), verdict, summary(error), graph.describe(outputs))
    return Outcome(str(graph.seed), "right")


def outcomes(seeds: Sequence[int], tuned: bool = True, kind: type[Graph] = Graph) -> Iterator[Outcome]:
    """A failure is told by the first value that also fails alone, if there is one."""
    for seed in seeds:
        graph = kind(seed)
        whole = _outcome(graph, graph.outputs, tuned)
        parts = (_outcome(graph, [name], tuned) for name in graph.steps if whole.verdict in ("wrong", "crash"))
        yield next((part for part in parts if part.verdict == whole.verdict), whole)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m conformance.graphs", description=__doc__)
    parser.add_argument("first_seed", type=int)
    parser.add_argument("count", type=int)
    parser.add_argument("--portable", action="store_true")
    parser.add_argument("--networks", dest="kind", action="store_const", const=Network, default=Graph)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    seeds, right, failed = range(options.first_seed, options.first_seed + options.count), 0, 0
    for outcome in isolated(functools.partial(outcomes, tuned=not options.portable, kind=options.kind), seeds):
        right += outcome.verdict == "right"
        if outcome.verdict in ("wrong", "crash"):
            failed += 1
            print(outcome, flush=True)
    rejected = len(seeds) - right - failed
    print(f"{right} right, {failed} failed, {rejected} rejected by torch.export")
    return int(failed > 0 or rejected > _MOST_REJECTED * len(seeds))


if __name__ == "__main__":
    sys.exit(main())
