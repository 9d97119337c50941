"""The saved linalg, under IREE's own command-line tools and with the commands that the file itself gives."""

import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

from tests.support import assert_matches_eager, assert_same
from torchkiln import aot


def assert_stock_tools_match_eager(folder, model, *args, called_with=None, atol=None, **options):
    aot.export(model, args=args, **options).save_mlir(folder / "model.mlir")
    with open(folder / "model.mlir") as file:
        compile_command, run_command = (shlex.split(file.readline().removeprefix("//")) for _ in range(2))
    args = called_with or args
    expected = torch.utils._pytree.tree_leaves(model(*args))
    for place, argument in enumerate(args):
        np.save(folder / f"input{place}.npy", argument.numpy())
    run_command = [word for word in run_command if not word.startswith("--input=")]
    run_command += [f"--input=@input{place}.npy" for place in range(len(args))]
    run_command += [f"--output=@output{place}.npy" for place in range(len(expected))]
    for tool, *words in (compile_command, run_command):
        done = subprocess.run(
            [Path(sys.executable).with_name(tool), *words], cwd=folder, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr[:2000]
    actual = [torch.from_numpy(np.load(folder / f"output{place}.npy")) for place in range(len(expected))]
    assert_same(actual, expected, atol=atol)


@pytest.mark.long
def test_resnet18(tmp_path):
    model = pytest.importorskip("torchvision.models").resnet18().eval()
    assert_stock_tools_match_eager(tmp_path, model, torch.randn(1, 3, 64, 64), atol=1e-4)


def test_transformer_of_any_length(tmp_path):
    layer = nn.TransformerEncoderLayer(16, 2, 24, activation="gelu", batch_first=True)
    model, dynamic = nn.Sequential(nn.Embedding(50, 16), layer).eval(), ({1: Dim("length", max=64)},)
    example, other = torch.randint(50, (2, 9)), torch.randint(50, (2, 21))
    assert_stock_tools_match_eager(tmp_path, model, example, called_with=(other,), dynamic_shapes=dynamic)


def test_doubles_routines_and_sizes_from_data(tmp_path):
    def mixed(x):
        return x.sort().values.tanh(), x[x > 0], torch.linalg.inv(x).sin()

    assert_stock_tools_match_eager(tmp_path, mixed, torch.randn(5, 5, dtype=torch.float64))


def test_updates_in_place_do_not_share_memory():
    def updates(x, rows):
        steps, made = torch.arange(12.0).view(3, 4), x.sin()
        added = [start.index_add(0, rows, x * k) for start in (steps, torch.zeros(3, 4)) for k in (1, 2)]
        return added, steps + x, made.index_put((rows,), made * 2), x.index_put((rows,), x + 1)

    assert_matches_eager(updates, torch.randn(3, 4), torch.tensor([2, 1, 0]), portable=True)


def test_a_reduction_that_reads_no_tensor():
    def sums(x):
        table = (torch.arange(17.0).unsqueeze(1) * 3 + torch.arange(3.0)).double()
        return x * table.square().sum(1), nn.functional.interpolate(
            x[None, None, :10], (17, 9), mode="bilinear", antialias=True
        )

    assert_matches_eager(sums, torch.randn(12, 17, dtype=torch.float64), portable=True)
