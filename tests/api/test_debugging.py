"""Finding out why: compare, the profiler, and the IR of every stage."""

import inspect
import json

import pytest
import torch
from torch import nn

import torchkiln
from torchkiln import aot


@torch.library.custom_op("torchkiln_tests::triple", mutates_args=())
def triple(x: torch.Tensor) -> torch.Tensor:
    return x * 3


triple.register_fake(torch.empty_like)
aot.register_decomposition(triple)(lambda x: x * 3.01)  # wrong on purpose


class Faulty(nn.Module):
    def forward(self, x):
        return triple(x.relu_())


def test_compare_agrees_and_changes_nothing():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), torch.randn(5, 4)
    with pytest.warns(UserWarning, match="training mode"):
        exported = aot.export(model, x)
    comparison = exported.compare(x)
    assert comparison.ok and comparison.first_divergence is None and comparison.results[0].max_error < 1e-5
    assert model[1].num_batches_tracked == 0


def test_compare_takes_programs_and_training_steps():
    class Loss(nn.Linear):
        def forward(self, x, *, target):
            return (super().forward(x) - target).square().mean()

    model, x, target = Loss(4, 2), torch.randn(5, 4), torch.randn(5, 2)
    assert aot.export(torch.export.export(model, (x,), {"target": target})).compare(x.numpy(), target=target).ok
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    comparison = aot.export_training(model, x, kwargs={"target": target}, optimizer=optimizer).compare(x, target=target)
    assert comparison.ok and [each.name for each in comparison.results][1:] == [
        "result[1]['weight']",
        "result[1]['bias']",
    ]


def test_compare_names_the_first_layer_that_diverges():
    model, x = nn.Sequential(nn.Linear(4, 4), Faulty(), nn.Linear(4, 2)).eval(), torch.randn(5, 4)
    comparison = aot.export(model, x).compare(x)
    assert not comparison.ok and "DIFFERS" in str(comparison)
    divergence = comparison.first_divergence
    line = inspect.getsourcelines(Faulty.forward)[1] + 1
    assert "triple" in divergence.op and (divergence.module_path, divergence.source) == ("1", f"{__file__}:{line}")


def test_the_profile_and_the_kept_stages(tmp_path):
    layers = {"stem": nn.Conv2d(3, 32, 5), "relu": nn.ReLU(), "flat": nn.Flatten(), "a\n<b>": nn.Linear(32 * 144, 10)}
    model = nn.Sequential().eval()
    for name, layer in layers.items():
        model.add_module(name, layer.eval())
    exported = aot.export(model, torch.randn(2, 3, 16, 16), dynamic_shapes=({0: torch.export.Dim("n")},))
    run = torchkiln.load(exported.compile(keep_ir=tmp_path / "ir"), threads=2)
    kept = {path.name: path.read_text() for path in (tmp_path / "ir").glob("*.mlir")}
    signs = {"1-torch": "torch.aten", "2-linalg": "linalg.", "3-tuned": "vector.", "5-stream": "stream.cmd.dispatch"}
    assert len(kept) == 7 and all(sign in kept[f"{name}.mlir"] for name, sign in signs.items())

    profile = run.profile(torch.randn(6, 3, 16, 16))
    stem = max((kernel for kernel in profile.kernels if "stem" in kernel.module_path), key=lambda each: each.flops)
    assert stem.flops == pytest.approx(2 * 6 * 144 * 32 * 75, rel=0.05)
    assert stem.seconds > 0 and profile.share_of_peak(stem) > 0
    assert len(str(profile).splitlines()) == len(profile.kernels) + 3
    profile.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [event["args"]["name"] for event in events] == [kernel.name for kernel in profile.kernels]
    assert sum(event["dur"] for event in events) == pytest.approx(profile.seconds * 1e6)
    with pytest.raises(torchkiln.ArgumentError, match="input: expected"):
        run.profile(torch.randn(3))
