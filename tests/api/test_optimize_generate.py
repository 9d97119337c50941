"""Which calls of `generate` run on a generator's cache under `torchkiln.optimize`, with eager's results."""

import pytest
import torch

import torchkiln
from conformance import vision_language
from conformance.generators import small_model
from conformance.libraries import assert_generates_alike
from conformance.tiny_models import PROMPTS
from tests.support import assert_same
from torchkiln.api.optimize.step_cache import StepCache

EIGHT = {"max_new_tokens": 8, "min_new_tokens": 8}
long = pytest.mark.long


@pytest.fixture
def steps(monkeypatch):
    """The number of tokens in each call that the steps have served."""
    lengths, append = [], StepCache.append
    monkeypatch.setattr(StepCache, "append", lambda *args: lengths.append(args[1].shape[1]) or append(*args))
    return lengths


def contents(cache):
    if hasattr(cache, "cross_attention_cache"):
        return contents(cache.self_attention_cache), contents(cache.cross_attention_cache), cache.is_updated
    names = ("keys", "values", "conv_states", "recurrent_states")
    layers = [[getattr(layer, name, None) for name in names] for layer in cache.layers]
    return type(cache).__name__, int(cache.get_seq_length()), layers


def assert_returns_alike(fast, model, tokens, **settings):
    ours, theirs = (
        each.generate(tokens, return_dict_in_generate=True, output_scores=True, **settings) for each in (fast, model)
    )
    # The f32 roundings of two layers with wide weights
    assert_same((ours.sequences, ours.scores), (theirs.sequences, theirs.scores), atol=1e-3)
    assert_same(contents(ours.cache), contents(theirs.cache), atol=1e-3)


@pytest.fixture(scope="module")
def sliding():
    model = small_model("gemma3_text", tie_word_embeddings=False)
    return torchkiln.optimize(model), model


def test_a_call_may_ask_for_its_cache(sliding, steps):
    assert_returns_alike(*sliding, torch.randint(3, 96, (2, 40)), num_beams=2, **EIGHT)
    assert steps == [40, *[1] * 7]


def test_the_steps_take_over_after_a_prompt_of_embeddings(sliding, steps):
    assert_generates_alike(*sliding, inputs_embeds=torch.randn(2, 30, 32), num_beams=2, **EIGHT)
    assert steps == [1] * 7


def test_a_hybrid_model(steps):
    model = small_model("qwen3_5_text")
    fast = torchkiln.optimize(model)
    assert_generates_alike(fast, model, **PROMPTS, num_beams=2, **EIGHT)
    assert_returns_alike(fast, model, PROMPTS["input_ids"][:1], **EIGHT)
    assert steps == [5, *[1] * 7] * 2
    guessed = torch.tensor([[5, 6, 7, 8, 9, 5, 6]])
    assert_same(fast.generate(guessed, prompt_lookup_num_tokens=3, **EIGHT), model.generate(guessed, **EIGHT))
    assert steps[16] == 7 + 3


def test_a_nan_does_not_outlive_its_call():
    model = small_model("llama", num_hidden_layers=1, max_position_embeddings=32)
    model.get_input_embeddings().weight.data[95] = torch.nan
    fast = torchkiln.optimize(model)
    fast.generate(torch.tensor([[7] * 20 + [95]]), max_new_tokens=2)
    assert_generates_alike(fast, model, **PROMPTS, **EIGHT)


@long
def test_an_encoder_decoder_may_ask_for_its_cache(steps):
    model = small_model("t5")
    assert_returns_alike(torchkiln.optimize(model), model, torch.randint(3, 96, (2, 9)), num_beams=2, **EIGHT)
    assert steps == [1] * 8


@long
def test_a_text_may_outgrow_the_cache(steps):
    model = small_model("mistral", num_hidden_layers=1)
    assert_generates_alike(torchkiln.optimize(model), model, torch.randint(3, 96, (1, 2045)), **EIGHT)
    assert steps == [2045, *[1] * 7]


@long
def test_a_model_with_adapters(steps):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(small_model("llama"), peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))
    fast = torchkiln.optimize(model.eval())
    assert_generates_alike(fast, model, **PROMPTS, **EIGHT)
    with fast.disable_adapter():
        assert_generates_alike(fast, model, **PROMPTS, **EIGHT)
    assert steps == [5, *[1] * 7] * 2


@pytest.mark.parametrize("family", [pytest.param(each, marks=long) for each in vision_language.FAMILIES])
def test_the_steps_take_over_after_a_prompt_with_pictures(family, steps):
    model, batch = vision_language.model_and_batch(family)
    fast = torchkiln.optimize(model)
    assert_generates_alike(fast, model, **batch, **EIGHT)
    assert_generates_alike(fast, model, **PROMPTS, **EIGHT)
    assert steps == [*[1] * 7, 5, *[1] * 7]
