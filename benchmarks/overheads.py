"""What a model costs apart from its arithmetic: memory over time, and compiling."""

from __future__ import annotations

import os
import tempfile
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import nn

import torchkiln
from benchmarks import memory, report
from torchkiln import aot


def _seconds(function: Callable[[], Any]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def _stack(layers: int) -> nn.Module:
    return nn.Sequential(*(nn.TransformerEncoderLayer(128, 4, 256, batch_first=True) for _ in range(layers))).eval()


def _memory_growth() -> list[str]:
    x = torch.randn(2, 160, 128)
    exported = aot.export(_stack(1), x, dynamic_shapes=({1: torch.export.Dim.DYNAMIC},))
    run = torchkiln.load(exported.compile())
    sizes = []
    for calls in (1000, 10_000):
        for call in range(calls):
            run(x[:, : 2 + call % 159])
        sizes.append(memory.resident_bytes() / 2**20)
    return ["Resident memory over 10,000 calls of varying length", f"{sizes[1] - sizes[0]:+.1f} MiB"]


def _compile_times() -> list[list[str]]:
    x, shallow, deep = torch.randn(1, 32, 128), _stack(4), _stack(40)
    with tempfile.TemporaryDirectory() as folder:
        with mock.patch.dict(os.environ, TORCHKILN_CACHE_DIR=folder, TORCHKILN_CACHE_MB="1024"):
            aot.export(_stack(1), x).compile(cache=False)  # It pays for the imports.
            few = _seconds(lambda: aot.export(shallow, x).compile())
            exports: list[aot.ExportOutput] = []  # both from one line, which is part of the cache's key
            exporting, _ = (_seconds(lambda: exports.append(aot.export(deep, x))) for _ in range(2))
            first, second = (_seconds(each.compile) for each in exports)
    many = exporting + first
    return [
        [
            "Export and compile of 4 and of 40 transformer layers",
            f"{few:.1f} s and {many:.1f} s: {many / few:.1f} times",
        ],
        ["Compile of those 40 layers, first and from the disk cache", f"{first:.1f} s and {second:.2f} s"],
    ]


def _first_answers() -> list[str]:
    x, seconds = torch.randn(2, 32, 128), []
    for layers in 1, 4, 40:  # The first pays for the imports.
        optimized = torchkiln.optimize(_stack(layers), cache=False)
        seconds.append(_seconds(lambda: optimized(x)))  # noqa: B023
    _, few, many = seconds
    return ["`optimize` of 4 and of 40 such layers", f"{few:.1f} s and {many:.1f} s: {many / few:.1f} times"]


def measure() -> str:
    torch.manual_seed(0)
    return report.table(["What", "Measured"], [_memory_growth(), *_compile_times(), _first_answers()])
