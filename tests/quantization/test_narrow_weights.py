"""How faithful narrow weights are, and that their layers behave as modules. Most of this needs no compile."""

import copy
import pickle

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torchao import quantization as ao

import torchkiln
from conformance.generators import small_generator, small_model
from conformance.quantizing import relative_error
from tests.support import assert_same


@pytest.fixture(autouse=True)
def _seeded_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def test_int4_is_closer_than_a_grid_over_each_groups_range_and_calibration_closer_still():
    model, mixing = nn.Linear(192, 64), torch.randn(24, 192)
    seen, unseen = (torch.randn(400, 24) @ mixing + torch.randn(400, 192) for _ in range(2))
    model.weight.normal_()
    plain = copy.deepcopy(model)
    ao.quantize_(plain, ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32), ao.MappingType.ASYMMETRIC))
    fitted, calibrated = (torchkiln.quantize(model, data, mode="weight_int4") for data in (None, [(seen,)]))
    errors = [relative_error(each(unseen), model(unseen)) for each in (plain, fitted, calibrated)]
    assert errors[1] < 0.95 * errors[0] and errors[2] < 0.5 * errors[1]


def test_a_language_model_is_fitted_to_its_large_inputs_without_data():
    model, tokens = small_model("llama", initializer_range=0.05), torch.randint(96, (2, 30))
    for layer in model.model.layers:
        layer.input_layernorm.weight[::16] *= 20
        layer.post_attention_layernorm.weight[::16] *= 20
    blind = torchkiln.quantize(nn.Sequential(model), mode="weight_int4")
    errors = [
        relative_error(each(tokens).logits, model(tokens).logits)
        for each in (blind, torchkiln.quantize(model, mode="weight_int4"))
    ]
    assert errors[1] < 0.8 * errors[0]


@pytest.mark.parametrize("calibration", [None, [(torch.zeros(3, 64),)], [(torch.ones(1, 64),)]])
def test_flat_groups_and_idle_inputs(calibration):
    model = nn.Linear(64, 3)
    model.weight[0], model.weight[1] = 0, 0.25
    weight = torchkiln.quantize(model, calibration, mode="weight_int4").weight
    assert_same(weight[:2], model.weight[:2], rtol=0, atol=0)
    assert relative_error(weight[2], model.weight[2]) < 0.2


def test_weights_past_the_range_of_float16_scales_are_refused():
    model = nn.Sequential(nn.Linear(32, 2))
    model[0].weight *= 1e7
    with pytest.raises(torchkiln.ArgumentError, match="weight of 0 is too large"):
        torchkiln.quantize(model, mode="weight_int4")


def test_int8_weights_are_those_of_torchao():
    model = nn.Linear(100, 50)
    ours = torchkiln.quantize(model, mode="weight_int8")
    ao.quantize_(model, ao.IntxWeightOnlyConfig(torch.int8, ao.PerAxis(0)))
    assert_same(ours.weight, model.weight.dequantize(), rtol=0, atol=0)


def test_a_tied_table_is_held_once_through_copies_and_a_subclass_keeps_its_forward():
    model, tokens = small_model("gemma", initializer_range=0.05).bfloat16(), torch.randint(96, (1, 9))
    narrow = torchkiln.quantize(model, mode="weight_int8")
    for twin in (narrow, copy.deepcopy(narrow), pickle.loads(pickle.dumps(narrow))):
        assert twin.lm_head.codes is twin.model.embed_tokens.codes
        assert relative_error(twin(tokens).logits.float(), model(tokens).logits.float()) < 0.05
    assert narrow.float()(tokens).logits.dtype == torch.float32


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(5000, 32), nn.Linear(32, 8)

    def forward(self, batch=None, input_ids=None):
        return self.head(self.table(input_ids if batch is None else batch["input_ids"]))


@pytest.mark.parametrize("mode", ["static", "dynamic", "weight_int8", "weight_int4"])
def test_every_mode_narrows_a_vocabulary_and_takes_a_batch_encoding(mode):
    model, batch = Encoder(), transformers.BatchEncoding({"input_ids": torch.randint(5000, (4, 20))})

    def size(module):
        return sum(each.nbytes for each in module.state_dict().values() if each.shape[:1] == (5000,))

    narrow = torchkiln.quantize(model, [(batch,)], mode=mode)
    assert size(narrow) < 0.3 * size(model)
    assert relative_error(narrow(dict(batch)), model(batch)) < 0.1
    kept = torchkiln.quantize(model, batch, mode=mode, keep_float=["table"])
    assert size(kept) == size(model)
    assert relative_error(kept(**batch), model(batch)) < 0.1


def test_a_generator_of_narrow_weights_is_close_to_its_model():
    sizes = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16, "num_hidden_layers": 1}
    model = small_model("llama", **sizes, initializer_range=0.1, tie_word_embeddings=True)
    narrow, tokens = torchkiln.quantize(model, mode="weight_int4"), torch.randint(96, (30,))
    generator, expected = small_generator(narrow), narrow(tokens[None]).logits[0]
    # Rounding activations to 8 bits must cost well below what rounding weights to 4 did.
    allowed = 0.3 * relative_error(expected, model(tokens[None]).logits[0])
    logits = generator.logits(tokens)
    assert relative_error(torch.from_numpy(logits), expected) < allowed
    prompts = [tokens[:count].tolist() for count in (20, 3, 11)]
    for prompt, new in zip(prompts, generator.generate(prompts, max_new_tokens=4, eos_token_id=None), strict=True):
        scores = narrow(torch.tensor([prompt + new])).logits[0, len(prompt) - 1 : -1]
        assert np.all((scores.amax(1) - scores[range(4), new]).numpy() < 0.1)


@pytest.mark.parametrize(("mode", "rounding"), [("weight_int8", 0.01), ("weight_int4", 0.1)])
def test_tiny_weights_keep_their_digits(mode, rounding):
    layer = torch.nn.Linear(64, 32)
    layer.weight.data *= 1e-8
    narrow = torchkiln.quantize(layer, mode=mode)
    assert (narrow.weight - layer.weight).norm() < rounding * layer.weight.norm()
