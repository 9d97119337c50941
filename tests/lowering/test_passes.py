"""Fusion, layouts and the choice of kernels, read from the printed graph."""

import io
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchkiln
from conformance.kernel_cases import Joined
from conformance.quantized_cases import Layer, codes
from tests.support import assert_same
from torchkiln import aot
from torchkiln.lowering.passes.pipeline import PASSES

IMAGE = torch.randn(1, 32, 28, 28)


def graph_of(model, *args, target="x86-64-v4", **options):
    text = io.BytesIO()
    aot.export(model.eval() if isinstance(model, nn.Module) else model, *args).save_mlir(
        text, "graph", target=target, **options
    )
    return text.getvalue().decode()


def kernels_in(graph):
    return re.findall(r", kernel (\w+)", graph)


def steps_in(graph):
    return re.findall(r"= ([^(]+)\(", graph.partition("  steps\n")[2])


def _written_out(q, k, v):
    return (q @ k.mT / 4).softmax(-1) @ v


@pytest.mark.parametrize("target", ["x86-64-v3", "x86-64-v4", "aarch64"])
def test_each_layer_gets_its_kernel(target):
    expand, depthwise = nn.Conv2d(32, 96, 1), nn.Conv2d(96, 96, 3, padding=1, groups=96)
    alone = [nn.Conv2d(32, 32, 3, padding=1, groups=32), nn.Conv2d(32, 32, 3, padding=1)]
    graph = graph_of(nn.Sequential(*alone, expand, nn.ReLU6(), depthwise), IMAGE, target=target)
    assert kernels_in(graph) == ["Depthwise", "Winograd", "Gemm", "Bottleneck"]
    assert "inside the kernel of" in graph and "conv 1x1 + depthwise 3x3" in steps_in(graph)
    assert "winograd filters" in graph.partition("  at load\n")[2].partition("  steps\n")[0]


def test_recognisers_count_readers():
    q, k, v = (torch.randn(2, 3, 20, 16) for _ in range(3))
    assert kernels_in(graph_of(_written_out, q, k, v)) == ["FusedAttention"]
    assert kernels_in(graph_of(_written_out, q[:, :, :1], k, v)) == ["DecodeAttention"]
    with_weights = graph_of(lambda q, k, v: ((weights := (q @ k.mT).softmax(-1)) @ v, weights), q, k, v)
    assert kernels_in(with_weights) == ["Gemm", "Gemm"]
    assert kernels_in(graph_of(Layer(F.linear, codes(70, 64)), codes(13, 64))) == ["IntegerGemm"]


def test_whatever_follows_a_product_is_its_epilogue():
    graph = graph_of(
        nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64), nn.LayerNorm(64)), torch.randn(9, 64)
    )
    assert graph.count("fused into") == 2 and steps_in(graph) == ["matmul", "matmul", "native_layer_norm"]


def test_a_costly_tensor_with_two_readers_is_stored_and_a_cheap_one_is_not():
    def model(x):
        costly, cheap = x.erf(), x + 1
        return costly * cheap, costly - cheap

    decided = dict(pair[::-1] for pair in re.findall(r"\] (inlined|stored).*aten\.(\w+)", graph_of(model, IMAGE)))
    assert decided == {"erf": "stored", "add": "inlined", "mul": "stored", "sub": "stored"}


def test_images_are_channels_last_between_layers_and_row_major_as_results():
    graph = graph_of(nn.Sequential(nn.Conv2d(32, 64, 1), nn.MaxPool2d(2), nn.Conv2d(64, 8, 1)), IMAGE)
    assert re.findall(r"float32\[1, (\d+), (\d+).*layout (\(.*?\))", graph) == [
        ("64", "28", "(0, 2, 3, 1)"),
        ("64", "14", "(0, 2, 3, 1)"),
        ("8", "14", "(0, 2, 3, 1)"),
        ("8", "14", "(0, 1, 2, 3)"),
    ]


def test_products_write_straight_into_a_concatenation_or_a_padded_image():
    joined = Joined(nn.Conv2d(32, 48, 1), nn.Sequential(nn.Conv2d(32, 48, 1), nn.ReLU()))

    def steps_before(last):
        steps = steps_in(graph_of(nn.Sequential(joined, last), IMAGE))
        return [step for step in steps if step != "transpose"][:-2]

    assert steps_before(nn.Conv2d(96, 8, 1)) == ["conv 1x1"] * 2
    # One row and one column of zeros are all that is left to fill.
    assert steps_before(nn.Conv2d(96, 8, 3, 2, 1)) == ["conv 1x1"] * 2 + ["convolution"] * 2


def test_the_graph_is_kept_after_each_pass(tmp_path):
    q = torch.randn(1, 8, 4)
    aot.export(_written_out, q, q + 1, q + 2).compile(keep_ir=tmp_path)
    texts = {path.stem.split("-")[-1]: path.read_text() for path in sorted(tmp_path.glob("*-graph-*"))}
    assert list(texts) == ["patterns", *(each.__name__ for each in PASSES)]
    assert "kernel" not in texts["recognise_attention"] and "kernel FusedAttention" in texts["choose_kernels"]
    assert "stored" in texts["fuse"] and "layout" not in texts["fuse"] and "layout" in texts["plan"]
    assert f"{__file__}:{_written_out.__code__.co_firstlineno + 1}" in texts["verify"]


def test_a_weight_and_its_moments_are_updated_in_one_pass():
    class Adam(nn.Module):
        def __init__(self):
            super().__init__()
            for name in ("weight", "mean", "squares"):
                self.register_buffer(name, torch.rand(30, 70))

        def forward(self, gradient):
            self.mean.lerp_(gradient, 0.1), self.squares.lerp_(gradient.square(), 0.01)
            self.weight.sub_(self.mean / self.squares.sqrt())
            return gradient.sum()

    (update,) = re.findall(r".*in place of.*", graph_of(Adam(), torch.randn(30, 70)))
    assert update.partition("in place of")[2].count("%") == 3
    model = Adam()
    run = torchkiln.load(aot.export(model, torch.randn(30, 70)).compile())
    for gradient in torch.randn(2, 30, 70):
        run(gradient), model(gradient)
    assert_same(run.state_dict(), model.state_dict())
