"""torch.compile takes what aot_eager takes."""

import copy
import os
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from tests.support import assert_same
from torchkiln import aot
from torchkiln.api.jit import programs


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()


def ours(function, **options):
    return torch.compile(function, backend="torchkiln", **options)


def test_an_integer_that_turns_negative():
    def function(x, offset):
        return x * 2 + offset // 2

    run, x = ours(function, dynamic=True), torch.randn(4)
    for offset in (3, 5, -3, -7):
        assert_same(run(x, offset), function(x, offset))


def test_a_step_of_adam():
    parameters = [nn.Parameter(torch.ones(3)) for _ in range(2)]
    optimizers = [torch.optim.Adam([parameter], lr=0.1) for parameter in parameters]
    steps = ours(optimizers[0].step), optimizers[1].step
    for gradient in torch.randn(2, 3):
        for parameter, step in zip(parameters, steps):
            parameter.grad = gradient.clone()
            step()
        assert_same(parameters[0].detach() - 1, parameters[1] - 1)


def test_dropout_under_checkpoint_uses_one_mask():
    x = torch.ones(8, 64, requires_grad=True)
    out = ours(lambda t: checkpoint(lambda u: F.dropout(u.t().contiguous() * 1.0, 0.5), t, use_reentrant=False))(x)
    out.sum().backward()
    assert_same(x.grad.t(), out.detach())
    assert 0.35 < (out == 0).float().mean() < 0.65


def test_a_custom_op_that_changes_views():
    @torch.library.custom_op("backend_tests::exchange", mutates_args=("a", "b"))
    def exchange(a: torch.Tensor, b: torch.Tensor) -> None:
        a.add_(b), b.mul_(3)

    @aot.register_decomposition(exchange)
    def _(a, b):
        a.add_(b), b.mul_(3)

    def function(x):
        exchange(x[0], x[2])
        y = x * 2
        exchange(y[:, 1], y[:, 3])
        return y.sum(0)

    run = ours(function)
    for start in (0, 1):
        mine, theirs = (base := torch.randn(4, 4)).clone(), base
        assert_same((run(mine[start : start + 3]), mine), (function(theirs[start : start + 3]), theirs))


def test_arguments_that_overlap():
    def function(a, b):
        a.add_(1)
        return a * b

    run = ours(function)
    for first, second in [(2, 4), (1, 2)]:
        bases = torch.arange(10.0), torch.arange(10.0)
        results = [each(x[first : first + 4], x[second : second + 4]) for each, x in zip((run, function), bases)]
        assert_same((results[0], bases[0]), (results[1], bases[1]))


def test_views_at_an_offset():
    def function(x, square):
        return x.as_strided((3,), (1,), 4) * 1, square.fill_diagonal_(0)

    bases = torch.ones(4, 3), torch.ones(4, 3)
    results = [each(torch.arange(20.0)[4:12], base[1:]) for each, base in zip((ours(function), function), bases)]
    assert_same((results[0], bases[0]), (results[1], bases[1]))


def test_ops_on_lists_and_the_fast_paths_of_transformer_layers():
    layer = nn.TransformerEncoderLayer(4, 2, 6, 0.0, "gelu", batch_first=True, norm_first=True).eval()
    attention = nn.MultiheadAttention(4, 2, batch_first=True).eval()

    def function(x, padding, a, b):
        torch._foreach_addcdiv_([a], [b], [b + 3], [0.5])
        torch._foreach_lerp_([b], torch._foreach_maximum([a], 0.1), 0.3)
        encoded = layer(x, src_key_padding_mask=padding)
        return encoded, attention(x, x, x, padding), torch._foreach_norm([a, b], 1), torch._foreach_pow(2.0, [a])

    given = torch.randn(2, 3, 4), torch.tensor([[False, False, True], [False] * 3]), torch.rand(3), torch.rand(3)
    mine, theirs = copy.deepcopy(given), given
    with torch.no_grad():
        assert_same((ours(function)(*mine), mine), (function(*theirs), theirs))


def test_frozen_weights_are_loaded_again_when_they_change(monkeypatch):
    exports, export = [], programs.export_form
    monkeypatch.setattr(programs, "export_form", lambda *args: exports.append(export(*args)) or exports[-1])
    model, x = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8)).eval(), torch.randn(2, 4)
    run = ours(model, options={"freeze": True})
    with torch.no_grad():
        for change in (
            lambda: None,
            lambda: model[0].weight.data[2].mul_(2),
            lambda: model[1].running_mean.add_(1),
            lambda: setattr(model[0].weight, "data", torch.randn(8, 4)),
            lambda: setattr(model[0], "bias", copy.deepcopy(model[1].weight)),
        ):
            change()
            assert_same([run(x), run(x)], [model(x)] * 2)
    assert [len(each.signature.methods[0].inputs) for each in exports] == [1]


TRAINER = """
import sys
import torch
from torch import distributed, nn

rank = int(sys.argv[1])
distributed.init_process_group("gloo", f"file://{sys.argv[2]}", rank=rank, world_size=2)
torch.manual_seed(0)
model, batches = nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 1)), torch.randn(2, 2, 5, 4)
expected = [torch.autograd.grad(model(both).square().mean(), model.parameters()) for both in batches]
run = torch.compile(nn.parallel.DistributedDataParallel(model), backend="torchkiln", options={"threads": 1})
for both, gradients in zip(batches, expected):
    model.zero_grad()
    run(both[rank]).square().mean().backward()
    torch.testing.assert_close([parameter.grad for parameter in model.parameters()], list(gradients))
assert "torchkiln.runtime_bridge.module" in sys.modules
distributed.destroy_process_group()
"""


@pytest.mark.long
def test_distributed_data_parallel(tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    commands = [[sys.executable, "-c", TRAINER, str(rank), tmp_path / "meeting"] for rank in range(2)]
    processes = [subprocess.Popen(command, env=environment) for command in commands]
    try:
        assert [process.wait(600) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
