"""The artifact itself refuses sizes that the export does not allow, whoever calls it."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.export import Dim

import torchkiln
from tests.support import assert_same, compiled
from torchkiln import aot


def test_stock_iree_refuses_what_the_export_does_not_allow(tmp_path):
    def model(image, skip, pairs):
        halved = torch.nn.functional.avg_pool1d(image, 2, ceil_mode=True)
        return halved.repeat_interleave(2, -1) + skip, pairs.sum()

    rows, width = Dim("rows", max=8), Dim.AUTO
    shapes = {0: rows, 1: width}, {0: rows, 1: width}, {0: 2 * Dim("half", min=2)}
    exported = aot.export(model, torch.ones(3, 16), torch.ones(3, 16), torch.ones(8), dynamic_shapes=shapes)
    exported.compile(tmp_path / "model.vmfb")

    def run(*shapes):
        tool = Path(sys.executable).with_name("iree-run-module")
        inputs = [f"--input={shape}xf32=1" for shape in shapes]
        command = [tool, f"--module={tmp_path / 'model.vmfb'}", "--function=main", *inputs]
        return subprocess.run(command, capture_output=True, text=True)

    assert "5x12xf32=[2 2" in run("5x12", "5x12", "6").stdout
    for shapes in [("5x15", "5x15", "6"), ("5x12", "4x12", "6"), ("9x12", "9x12", "6"), ("5x12", "5x12", "7")]:
        done = run(*shapes)
        assert done.returncode and ("must have the shape" in done.stderr or "holds only if" in done.stderr), shapes


def test_sizes_whose_product_overflows_are_refused():
    def model(x, count):
        side, size = x.shape[0], count.item()
        return x.sum().expand(side, side, side).sum(), torch.ones(size, size)

    run = compiled(model, torch.ones(3, 2), torch.tensor(2), dynamic_shapes=({0: Dim("n"), 1: Dim("m")}, None))
    for arguments in [(torch.ones(1 << 22, 0), torch.tensor(2)), (torch.ones(3, 2), torch.tensor(1 << 32))]:
        with pytest.raises(torchkiln.TorchkilnError, match="2\\*\\*62 bytes"):
            run(*arguments)
    assert_same(run(torch.ones(4, 2), torch.tensor(3)), model(torch.ones(4, 2), torch.tensor(3)))
