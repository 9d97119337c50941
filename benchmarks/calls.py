"""A call of a tiny MLP beside ONNX Runtime's: `python -m benchmarks.calls`."""

from __future__ import annotations

import io
import statistics

import onnxruntime
import torch
from torch import nn

import torchkiln
from benchmarks import report
from benchmarks.race import time_calls
from torchkiln import aot

_ROUNDS, _SECONDS_A_ROUND = 20, 0.05


def measure() -> str:
    model, x = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4)).eval(), torch.randn(1, 16)
    run, array = torchkiln.load(aot.export(model, x).compile()), x.numpy().copy()
    torch.onnx.export(model, (x,), saved := io.BytesIO(), input_names=["x"], dynamo=False)
    session = onnxruntime.InferenceSession(saved.getvalue())
    calls = {
        "ONNX Runtime": lambda: session.run(None, {"x": array}),
        "torchkiln, NumPy arrays": lambda: run(array),
        "torchkiln, torch tensors": lambda: run(x),
    }
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(_ROUNDS):
        for name, call in calls.items():
            times[name] += time_calls(call, _SECONDS_A_ROUND)
    medians = {name: statistics.median(milliseconds) * 1e3 for name, milliseconds in times.items()}
    rows = [[name, f"{us:.1f} us", f"{us / medians['ONNX Runtime']:.2f}"] for name, us in medians.items()]
    return report.table(["A call of a 16-32-4 MLP", "Time", "Over ONNX Runtime's"], rows)


if __name__ == "__main__":
    print(measure())
