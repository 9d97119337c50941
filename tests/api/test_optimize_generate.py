"""transformers' own `generate` on an optimized model."""

import pytest
import torch
import transformers

import torchkiln
from tests.support import assert_same

SMALL = {"vocab_size": 40, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
PROMPTS = {
    "input_ids": torch.tensor([[5, 6, 7, 5, 6], [0, 0, 9, 4, 8]]),
    "attention_mask": torch.tensor([[1, 1, 1, 1, 1], [0, 0, 1, 1, 1]]),
}


def assert_generates_alike(fast, model, *args, **settings):
    results = []
    for each in (fast, model):
        torch.manual_seed(1)
        results.append(each.generate(*args, **settings))
    assert_same(*results)


def compiled_names(capsys):
    return [line.split()[2] for line in capsys.readouterr().err.splitlines() if "torchkiln: compiling" in line]


@pytest.fixture(scope="module")
def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(
        num_hidden_layers=1, max_position_embeddings=64, initializer_range=0.5, **sizes, **SMALL
    )
    model = transformers.LlamaForCausalLM(config).eval()
    return torchkiln.optimize(model), model


class Collector:
    def __init__(self, during):
        self.tokens, self._during = [], during

    def put(self, tokens):
        self.tokens += tokens.flatten().tolist()
        self._during()

    def end(self):
        pass


def test_one_program_serves_the_loops(llama, capsys):
    first = PROMPTS["input_ids"][:1]
    no_threes = transformers.LogitsProcessorList([lambda _, scores: scores.index_fill(1, torch.tensor(3), -1e9)])
    assert_generates_alike(*llama, **PROMPTS, max_new_tokens=12, num_beams=2, num_return_sequences=2)
    assert_generates_alike(*llama, **PROMPTS, max_new_tokens=12, do_sample=True, logits_processor=no_threes)
    assert_generates_alike(*llama, first, max_new_tokens=12, prompt_lookup_num_tokens=2)
    # A second call, made while the first is under way, must not disturb its cache.
    streamer = Collector(during=lambda: llama[0].generate(first.flip(1), max_new_tokens=2))
    llama[0].generate(first, max_new_tokens=6, streamer=streamer)
    assert streamer.tokens == llama[1].generate(first, max_new_tokens=6)[0].tolist()
    assert compiled_names(capsys) == ["LlamaForCausalLM.generate"]


def test_a_cache_that_the_caller_gets_is_a_real_one(llama):
    settings = {"max_new_tokens": 5, "return_dict_in_generate": True, "output_logits": True}
    ours, theirs = (each.generate(**PROMPTS, **settings) for each in llama)
    assert_same((ours.sequences, ours.logits), (theirs.sequences, theirs.logits), atol=1e-4)  # logits near 10
    assert_same(ours.cache.layers[0].keys, theirs.cache.layers[0].keys)


def test_an_encoder_decoder_with_beams(capsys):
    sizes = {"d_model": 16, "d_ff": 16, "d_kv": 8, "num_heads": 2, "num_layers": 1, "initializer_factor": 3.0}
    config = transformers.T5Config(decoder_start_token_id=0, **sizes, **SMALL)
    model = transformers.T5ForConditionalGeneration(config).eval()
    fast = torchkiln.optimize(model)
    assert_generates_alike(fast, model, **PROMPTS, max_new_tokens=8, num_beams=2, no_repeat_ngram_size=2)
    assert_generates_alike(fast, model, PROMPTS["input_ids"][:1, :3], max_new_tokens=8, do_sample=True)
    assert compiled_names(capsys) == ["T5ForConditionalGeneration.generate"]
