"""Mixtures of experts with narrow weights."""

import pickle

import numpy as np
import pytest
import torch
from torch.export import Dim

import torchkiln
from conformance.generators import small_generator, small_model
from tests.support import assert_matches_eager

SIZES = {"hidden_size": 64, "num_hidden_layers": 1}
MODELS = {
    "qwen3_moe": {**SIZES, "num_experts": 5, "moe_intermediate_size": 96},
    "gpt_oss": {**SIZES, "layer_types": ["full_attention"], "intermediate_size": 32},  # turned, and with biases
}


def experts_of(model):
    return model.model.layers[0].mlp.experts


def routed_rows(count, experts=4):
    return torch.randn(count, 64), torch.rand(count, experts).topk(2).indices, torch.rand(count, 2)


@pytest.mark.parametrize(("mode", "rounding"), [("weight_int8", 0.02), ("dynamic", 0.02), ("weight_int4", 0.2)])
@pytest.mark.parametrize("family", MODELS)
def test_narrow_experts_are_near_the_float_ones_also_in_their_gradient(family, mode, rounding):
    model = small_model(family, **MODELS[family])
    for name, bias in experts_of(model).named_parameters():
        if name.endswith("bias"):
            bias.data.normal_()
    narrow = pickle.loads(pickle.dumps(experts_of(torchkiln.quantize(model, mode=mode))))
    assert all(each.dim() < 3 for each in narrow.parameters())
    x, *routes = routed_rows(40)
    ours, theirs = (each(x.requires_grad_(), *routes) for each in (narrow, experts_of(model)))
    assert (ours - theirs).norm() < rounding * theirs.norm()
    ours, theirs = (torch.autograd.grad(each.sum(), x)[0] for each in (ours, theirs))
    assert (ours - theirs).norm() < 3 * rounding * theirs.norm()  # A clamp's slope jumps.


def test_experts_can_be_kept_in_float():
    model = torchkiln.quantize(small_model("qwen3_moe"), mode="weight_int8", keep_float=["model.layers.0.mlp"])
    assert [len(list(layer.mlp.experts.parameters())) for layer in model.model.layers] == [2, 0]


def test_an_export_gives_what_the_narrow_experts_give_in_pytorch():
    narrow = experts_of(torchkiln.quantize(small_model("gpt_oss", **MODELS["gpt_oss"]), mode="weight_int4"))
    shapes, more = [{0: Dim("tokens")}] * 3, [routed_rows(1), routed_rows(70)]
    assert_matches_eager(narrow, *routed_rows(5), dynamic_shapes=shapes, more_args=more, atol=1e-3, portable=True)


@pytest.mark.parametrize("mode", ["weight_int4", pytest.param("weight_int8", marks=pytest.mark.long)])
def test_a_generator_multiplies_experts_in_integers(mode):
    model = torchkiln.quantize(small_model("qwen3_moe", **MODELS["qwen3_moe"]), mode=mode)
    generator = small_generator(model, max_batch=1)
    kernels = generator.artifact.metadata.kernels["step"]
    assert [each.dtype for each in kernels if each.flops and ".experts." in each.module_path] == ["int8"] * 2
    assert not [each for each in kernels if (each.kind, each.dtype) == ("copy", "float16")]  # of the cache
    tokens = torch.randint(96, (50,))
    expected = model(tokens[None]).logits[0].detach().numpy()
    errors = np.linalg.norm(generator.logits(tokens) - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert np.quantile(errors, 0.8) < 0.1  # Rounded activations may send a token to another expert.
