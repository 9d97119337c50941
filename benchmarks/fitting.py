"""Fits this CPU's row of `CPUS` to a sweep of layers from real networks, and prints the values to put there.

python -m benchmarks.fitting [--target x86-64-v3] [--rounds 40]
"""

from __future__ import annotations

import argparse
import hashlib
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from torch import nn

import torchkiln
from benchmarks import report
from torchkiln import aot, lowering
from torchkiln.common.cpus import Cpu, cpu_for
from torchkiln.runtime_bridge.compiling.targets import resolve_target

# Rows, depth and columns, from text encoders, a vision transformer and ResNet-50's 1x1 convolutions.
# Every tile's width divides the columns, so no tile does more work than another.
PRODUCTS = [(128, 384, 1536), (128, 3072, 768), (197, 768, 768), (2048, 576, 576), (3136, 64, 192), (49, 2048, 576)]
# The batch, channels and side of 3x3 convolutions, from ResNets, a UNet and a small network for CIFAR.
CONVOLUTIONS = [
    (1, 64, 56),
    (1, 128, 28),
    (1, 256, 14),
    (1, 512, 7),
    (4, 512, 7),
    (2, 320, 8),
    (1, 32, 40),
    (8, 16, 32),
]
_NOISE = 0.02  # A value replaces the row's own only if it gains more than this.


class _ChannelsLast(nn.Sequential):
    """As inside a network, whose images have that layout."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


class _Layer:
    def __init__(self, model: nn.Module, x: torch.Tensor, target: str) -> None:
        self.exported, self.x, self.target = aot.export(model.eval(), x, verify=False), x.numpy(), target
        self._calls: dict[bytes, Callable[[], object]] = {}

    def call_for(self, cpu: Cpu) -> Callable[[], object]:
        """Rows that lead to the same code get the same call."""
        with mock.patch.object(lowering, "cpu_for", lambda *_: cpu), tempfile.TemporaryDirectory() as folder:
            self.exported.save_mlir(path := Path(folder, "layer.mlir"), "tuned", target=self.target)
            if (code := hashlib.sha256(path.read_bytes()).digest()) not in self._calls:
                artifact = self.exported.compile(target=self.target, cache=False)
                self._calls[code] = partial(torchkiln.load(artifact, threads=1), self.x)
        return self._calls[code]


def _relative_times(layers: list[_Layer], rows: Mapping[Hashable, Cpu], rounds: int) -> dict[Hashable, float]:
    """Each row's time over the first's, in geometric mean. All calls take turns, so weights come from far away."""
    calls = {label: [layer.call_for(cpu) for layer in layers] for label, cpu in rows.items()}
    times: dict[Callable[[], object], list[float]] = {call: [] for own in zip(*calls.values()) for call in own}
    for _, call in itertools.product(range(rounds), times):
        start = time.perf_counter()
        call()
        times[call].append(time.perf_counter() - start)
    means = {label: statistics.geometric_mean(statistics.median(times[x]) for x in own) for label, own in calls.items()}
    return {label: mean / next(iter(means.values())) for label, mean in means.items()}


def _best(name: str, layers: list[_Layer], rows: Mapping[Hashable, Cpu], rounds: int) -> Cpu:
    times = _relative_times(layers, rows, rounds)
    print(
        report.table([name, *map(str, times)], [["time", *(f"{each:.3f}" for each in times.values())]]),
        "\n",
        flush=True,
    )
    fastest = min(times, key=times.__getitem__)
    return rows[fastest if times[fastest] < 1 - _NOISE else next(iter(rows))]


def fit(target: str, rounds: int) -> Cpu:
    """Takes one value at a time, with the best of those before."""
    resolved = resolve_target(target)
    if (cpu := cpu_for(resolved.architecture, set(resolved.features))) is None:
        raise SystemExit(f"{target} has no row of its own")
    products = [
        _Layer(nn.Linear(depth, columns), torch.randn(rows, depth), target) for rows, depth, columns in PRODUCTS
    ]
    convolutions = [
        _Layer(
            _ChannelsLast(nn.Conv2d(width, width, 3, padding=1), nn.ReLU()),
            torch.randn(batch, side, side, width),
            target,
        )
        for batch, width, side in CONVOLUTIONS
    ]
    tiles = _relative_times(products, {tile: replace(cpu, tiles=(tile,)) for tile in cpu.tiles}, rounds)
    times = (1.0 if abs(each - 1) < 2 * _NOISE else round(each, 2) for each in tiles.values())
    cpu = replace(cpu, costs=replace(cpu.costs, tiles=tuple(times)))
    sizes = cpu.cache, cpu.cache // 2, cpu.cache * 2
    cpu = _best("cache", products, {size: replace(cpu, cache=size) for size in sizes}, rounds)
    for name in ("byte_of_weights", "transformed_value"):
        values = (getattr(cpu.costs, name) * factor for factor in (1, 0.25, 0.5, 2, 4))
        cpu = _best(
            name, convolutions, {x: replace(cpu, costs=replace(cpu.costs, **{name: x})) for x in values}, rounds
        )
    return cpu


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="host", help="a level that this CPU can run")
    parser.add_argument("--rounds", type=int, default=40)
    options = parser.parse_args()
    cpu = fit(options.target, options.rounds)
    print(f"For the row {cpu.name!r}: cache={cpu.cache >> 10} << 10, costs={cpu.costs}")


if __name__ == "__main__":
    main()
