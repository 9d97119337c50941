"""What torchao makes compiles and agrees with PyTorch, and so does what `torchkiln.quantize` makes."""

from __future__ import annotations

import copy
import importlib.util

import pytest
import timm
import torch
from torch import nn
from torchao import quantization as ao
from torchao.prototype.quantization.int4.inference_workflow import PrototypeInt4WeightOnlyConfig
from transformers.pytorch_utils import Conv1D

import torchkiln
from conformance.model_zoo import randomized
from conformance.quantized_cases import Together, quantized
from conformance.quantizing import converted, relative_error, x86_quantizer, xnnpack_quantizer
from tests.support import assert_matches_eager, assert_same, products_of
from torchkiln import aot

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def _seeded_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def compile_and_run(model, *args):
    artifact = aot.export(model, args=args).compile()
    return torchkiln.load(artifact)(*args), products_of(artifact)


class Network(nn.Module):
    """A stem, max pooling, a residual, a depthwise layer, and a convolution of some of the channels."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        self.block = nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.ReLU6(), nn.Conv2d(16, 16, 3, 1, 1, groups=16))
        self.part, self.head = nn.Conv2d(8, 8, 1), nn.Linear(16, 20)

    def forward(self, x):
        x = self.stem(x)
        x = (x + self.block(x)).relu()
        return self.head(torch.cat([self.part(x[:, :8]), x[:, 8:]], 1).mean((2, 3)))


@pytest.mark.parametrize(
    ("quantizer", "options"),
    [
        (lambda: xnnpack_quantizer(), {"reference": True}),
        pytest.param(
            lambda: xnnpack_quantizer(is_per_channel=True, is_qat=True), {"qat": True}, marks=pytest.mark.long
        ),
        (x86_quantizer, {}),
    ],
    ids=["per tensor, reference", "per channel, QAT", "x86"],
)
def test_networks_from_pt2e_run_in_integers(quantizer, options):
    model, x = Network().eval(), torch.randn(2, 3, 24, 20)
    model.stem[1] = nn.Identity() if "qat" in options else model.stem[1]  # torchao takes long to match its patterns
    graph = converted(model, (x,), quantizer(), **options)
    actual, products = compile_and_run(graph, x)
    assert relative_error(actual, graph(x)) < 0.5 * relative_error(graph(x), model(x))
    assert [dtype for _, dtype in products] == ["int8"] * 5


def test_single_layers_agree_within_one_step():
    layers = [nn.Linear(40, 24), nn.Conv2d(12, 10, 3, padding=1), nn.Sequential(nn.Conv1d(5, 9, 3), nn.ReLU())]
    inputs = [torch.randn(30, 40), torch.randn(2, 12, 9, 9) + 1, torch.randn(3, 5, 33)]
    graph = converted(Together(layers), (inputs,), xnnpack_quantizer(is_per_channel=True))
    steps = [node.args[1] for node in graph.graph.output_node().all_input_nodes]
    for actual, expected, step in zip(compile_and_run(graph, inputs)[0], graph(inputs), steps, strict=True):
        assert_same(actual, expected, rtol=0, atol=1.001 * step)
        assert (actual != expected).float().mean() < 0.01


@pytest.mark.parametrize(
    ("quantizer", "reference"),
    [(lambda: xnnpack_quantizer(is_dynamic=True), True), (lambda: x86_quantizer(is_dynamic=True), False)],
    ids=["xnnpack, reference", "x86"],
)
def test_dynamic_quantization_from_pt2e(quantizer, reference):
    x = torch.randn(3, 5, 40)
    graph = converted(nn.Sequential(nn.Linear(40, 24)), (x,), quantizer(), reference=reference)
    run = assert_matches_eager(graph, x, more_args=[(100 * x.abs(),), (torch.zeros_like(x),)], rtol=1e-4, atol=1e-4)
    assert products_of(run.artifact) == [("matmul", "int8")]


def test_quantized_weights_from_torchao():
    configs = [
        (ao.Int8WeightOnlyConfig(set_inductor_config=False), ("matmul, int8 weights", "float32")),
        (
            ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32), ao.MappingType.ASYMMETRIC),
            ("matmul, int4 weights", "float32"),
        ),
        (PrototypeInt4WeightOnlyConfig(group_size=32, set_inductor_config=False), ("matmul, int4 weights", "float32")),
        (ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(32)), ("matmul, int4 weights", "float32")),
        (ao.Int8DynamicActivationInt8WeightConfig(set_inductor_config=False), ("matmul", "int8")),
    ]
    model = Together([*(nn.Linear(64, 80) for _ in configs), nn.Embedding(50, 64)])
    for layer, (config, _) in zip(model, configs):
        ao.quantize_(layer, config)
    ao.quantize_(model[-1], ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)), lambda *_: True)
    inputs = [*(torch.randn(2, 3, 64) for _ in configs), torch.tensor([3, 49, 0])]
    actual, products = compile_and_run(model, inputs)
    assert_same(actual, model(inputs))
    assert products == [product for _, product in configs]


def test_each_quantization_op():
    def model(x, scales, zeros, group_scales, group_zeros):
        int8, int4 = (-128, 127, torch.int8), (-8, 7, torch.int8)
        channels = quantized.quantize_per_channel(x, scales, zeros, 1, *int8)
        groups = quantized.quantize_per_channel_group(x, group_scales, group_zeros, *int4, 4)
        for_tokens = quantized.choose_qparams_per_token_asymmetric(x, torch.int8)
        tokens = quantized.quantize_per_token(x, *for_tokens, *int8)
        return (
            [
                quantized.quantize_per_tensor(x, 0.25, 3, 0, 200, dtype)
                for dtype in (torch.uint8, torch.int16, torch.int32)
            ],
            (channels, quantized.dequantize_per_channel(channels, scales, zeros, 1, *int8)),
            (
                groups,
                quantized.dequantize_per_channel_group(groups, group_scales, group_zeros, *int4, 4, torch.float32),
            ),
            (*for_tokens, tokens, quantized.dequantize_per_token(tokens, *for_tokens, *int8, torch.float32)),
            quantized.choose_qparams_symmetric.tensor(x, 0, 255, 1e-6, torch.uint8),
            quantized.choose_qparams.tensor(x, -128, 127, 1e-6, torch.int8),
        )

    x = torch.randn(5, 8) * 20
    x[0] = torch.tensor([0.125, 0.375, 0.625, -0.125, -0.375, 1e9, -1e9, 0.0]).clamp(-90, 90)  # ties go to even
    parameters = torch.rand(8) + 0.1, torch.randint(-9, 9, (8,)), torch.rand(5, 2) * 8 + 1, torch.randint(-3, 3, (5, 2))
    assert_matches_eager(model, x, *parameters)


def small_members():
    """Each timm family's own blocks, fewer and narrower, with the size of its images."""
    config = copy.deepcopy(timm.models.byobnet.model_cfgs["resnet50_clip"])
    for blocks in config.blocks:
        blocks.d, blocks.c = 1, 64
    config.stem_chs, config.head_hidden_size = (8, 8, 16), 64
    yield timm.models.byobnet.ByobNet(config, num_classes=100, img_size=64), 64
    mixers = [timm.models.metaformer.SepConv, timm.models.metaformer.Attention]
    norms = [timm.models.metaformer.LayerNorm2dNoBias, timm.models.metaformer.LayerNormNoBias]
    options = {"depths": [1, 1], "dims": [16, 32], "norm_layers": norms, "num_classes": 100}
    yield timm.models.metaformer.MetaFormer(token_mixers=mixers, **options), 32
    for name, size in [("beit_base_patch16_224", 48), ("deit3_base_patch16_384", 48), ("vit_base_patch14_dinov2", 42)]:
        yield timm.create_model(name, num_classes=100, embed_dim=48, depth=1, num_heads=3, img_size=size), size


@pytest.mark.long
@pytest.mark.parametrize("reference", [False, True], ids=["qdq", "reference"])
def test_timm_families_are_as_accurate_as_in_pytorch(reference):
    members, sizes = zip(*small_members())
    inputs = [torch.randn(4, 3, size, size) for size in sizes]
    model = Together(randomized(member, {"x": x}) for member, x in zip(members, inputs))
    graph = converted(model, (inputs,), xnnpack_quantizer(is_per_channel=True), reference=reference)
    results, products = compile_and_run(graph, inputs)
    for member, ours, theirs, exact in zip(members, results, graph(inputs), model(inputs), strict=True):
        assert relative_error(ours, exact) <= 1.25 * relative_error(theirs, exact), type(member).__name__
    assert {dtype for kind, dtype in products if kind.startswith(("conv", "depthwise"))} == {"int8"}


def test_quantize_leaves_the_model_and_its_kept_modules_alone():
    model = Network().train()
    before = copy.deepcopy(model.state_dict())
    batches = ((torch.randn(size, 3, 24, 24),) for size in (1, 4, 3))
    result = nn.Sequential(torchkiln.quantize(model, batches, keep_float=["part", model.block[2]])).eval()
    assert model.training
    assert_same(model.state_dict(), before, rtol=0, atol=0)
    x = torch.randn(5, 3, 20, 28)
    actual, products = compile_and_run(result, x)
    assert relative_error(actual, result(x)) < 0.5 * relative_error(result(x), model.eval()(x)) < 0.01
    assert [dtype for _, dtype in products] == ["int8", "int8", "float32", "float32", "int8"]


def test_static_weights_stay_narrow_and_suit_the_byte_multiply():
    model, x = nn.Sequential(nn.Linear(512, 1024)), torch.randn(8, 512)
    artifact = aot.export(torchkiln.quantize(model, [(x,)]), x).compile(target="x86-64-v3")
    assert len(artifact.map_memory()) < 0.3 * model[0].weight.nbytes
    assert "int16" not in [kernel.dtype for kernel in artifact.metadata.kernels["main"]]


@pytest.mark.parametrize(
    ("mode", "product", "error", "size"),
    [
        ("dynamic", ("matmul", "int8"), 0.02, 0.3),
        ("weight_int8", ("matmul, int8 weights", "float32"), 0.01, 0.3),
        ("weight_int4", ("matmul, int4 weights", "float32"), 0.1, 0.2),
    ],
)
def test_modes_without_calibration(mode, product, error, size):
    model = nn.Sequential(nn.Linear(1024, 1024), nn.Linear(1024, 4)).eval()
    result = torchkiln.quantize(model, mode=mode, keep_float=["1"])
    assert type(model[0].weight) is nn.Parameter
    x, rows = torch.randn(9, 1024), ({0: torch.export.Dim.DYNAMIC},)
    run = assert_matches_eager(result, x, dynamic_shapes=rows, more_args=[(x[:1],)])
    assert relative_error(run(x), model(x)) < error
    assert products_of(run.artifact) == [product, ("matmul", "float32")]
    assert len(run.artifact.map_memory()) < size * model[0].weight.nbytes


def test_a_language_model_with_tied_and_transposed_weights():
    class LanguageModel(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.head = nn.Embedding(8192, 64), nn.Linear(64, 8192, bias=False)
            self.layer = nn.TransformerEncoderLayer(64, 4, 72, batch_first=True)
            self.transposed, self.head.weight = Conv1D(64, 64), self.table.weight

        def forward(self, tokens):
            return self.head(self.transposed(self.layer(self.table(tokens))))

    model, tokens = LanguageModel().eval(), torch.randint(8192, (1, 5))
    run = assert_matches_eager(torchkiln.quantize(model, mode="weight_int4"), tokens)
    assert relative_error(run(tokens), model(tokens)) < 0.2
    kinds = [kind for kind, _ in products_of(run.artifact)]
    assert (kinds.count("matmul, int4 weights"), kinds.count("matmul, int8 weights")) == (3, 1)
    assert len(run.artifact.map_memory()) < 0.5 * model.table.weight.nbytes


@pytest.mark.parametrize(
    ("calibration", "options", "message"),
    [
        ([], {}, "calibration data is empty"),
        (None, {}, "needs calibration data"),
        (torch.ones(2, 4), {}, "iterable of argument tuples"),
        (
            [(torch.ones(2, 4),), (torch.full((2, 4), torch.inf),)],
            {},
            "input of 0 is not finite on calibration batch 1",
        ),
        ([(torch.full((2, 4), torch.nan),)], {}, "input of 0 is not finite on calibration batch 0"),
        ([(torch.ones(2, 4),), (torch.ones(2, 5),)], {}, "calibration batch 1 does not fit"),
        ([(torch.ones(2, 4),)], {"keep_float": ["head"]}, "keep_float has 'head'"),
        (None, {"mode": "int3"}, "mode must be one of"),
        (None, {"mode": "weight_int4", "group_size": 0}, "group_size must be"),
    ],
)
def test_bad_arguments_to_quantize(calibration, options, message):
    with pytest.raises(torchkiln.ArgumentError, match=message):
        torchkiln.quantize(nn.Sequential(nn.Linear(4, 4)), calibration, **options)


def test_static_quantization_refuses_other_floats():
    with pytest.raises(torchkiln.ArgumentError, match="0 works in torch.bfloat16"):
        torchkiln.quantize(nn.Sequential(nn.Linear(4, 4)).bfloat16(), [(torch.ones(2, 4).bfloat16(),)])


def test_without_torchao_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ImportError, match="pip install torchao"):
        torchkiln.quantize(nn.Linear(4, 4), [(torch.ones(1, 4),)])
