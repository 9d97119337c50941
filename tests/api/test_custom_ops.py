"""The examples of docs/adding-an-op.md."""

import re
from pathlib import Path

import pytest
import torch

import torchkiln
from tests.support import assert_matches_eager
from torchkiln import aot


def test_custom_ops_are_refused_until_they_are_registered():
    page = (Path(__file__).parents[2] / "docs/adding-an-op.md").read_text().replace("mylib", "testlib")
    definitions, *hooks = re.findall(r"```python\n(.*?)```", page.split("## In torchkiln itself")[0], re.DOTALL)
    names = {"__name__": __name__}
    exec(definitions, names)

    def model(x, slope):
        return names["snake"](x, slope), names["centred"](x)

    x, slope = torch.randn(3, 9), torch.rand(9) + 0.5
    with pytest.raises(torchkiln.UnsupportedError, match=r"(?s)testlib.snake.*testlib.centred"):
        aot.export(model, x, slope)
    for hook in hooks:
        exec(hook, names)
    assert_matches_eager(model, x, slope)


def test_a_pattern_needs_an_operator():
    with pytest.raises(torchkiln.ArgumentError, match="expected an operator"):
        aot.register_pattern(torch.sin)
