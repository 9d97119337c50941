"""`torchkiln.optimize` under `encode` and `generate`. conformance/libraries.py tries more libraries and models."""

import numpy as np
import pytest
import torch
import transformers

import torchkiln
from conformance import libraries
from conformance.eager_products import with_eager_products
from conformance.libraries import assert_generates_alike
from conformance.tiny_models import PROMPTS, TEXTS, TOKENS, save_bert, tiny_llama
from tests.support import assert_same
from torchkiln.api.jit.settings import Settings
from torchkiln.api.optimize.identity import Identity


def compiled_names(capsys):
    return [line.split()[2] for line in capsys.readouterr().err.splitlines() if "torchkiln: compiling" in line]


def test_sentence_transformer(tmp_path, capsys):
    library = pytest.importorskip("sentence_transformers")
    model = library.SentenceTransformer(save_bert(tmp_path, transformers.BertModel))
    fast = torchkiln.optimize(model)
    np.testing.assert_allclose(fast.encode(TEXTS[0]), model.encode(TEXTS[0]), atol=1e-5)
    vectors, in_eager = with_eager_products(lambda: fast.encode(TEXTS, batch_size=3))
    np.testing.assert_allclose(vectors, model.encode(TEXTS, batch_size=3), atol=1e-5)
    assert not in_eager and compiled_names(capsys) == ["BertModel.forward"]


class Collector:
    def __init__(self, during):
        self.tokens, self._during = [], during

    def put(self, tokens):
        self.tokens += tokens.flatten().tolist()
        self._during()

    def end(self):
        pass


def test_one_program_serves_the_loops_of_generate(capsys):
    model, first = tiny_llama(), PROMPTS["input_ids"][:1]
    fast = torchkiln.optimize(model)
    no_threes = transformers.LogitsProcessorList([lambda _, scores: scores.index_fill(1, torch.tensor(3), -1e9)])
    assert_generates_alike(fast, model, **PROMPTS, max_new_tokens=12, num_beams=2, num_return_sequences=2)
    assert_generates_alike(fast, model, **PROMPTS, max_new_tokens=12, do_sample=True, logits_processor=no_threes)
    assert_generates_alike(fast, model, first, max_new_tokens=12, prompt_lookup_num_tokens=2)
    # A second call, made while the first is under way, must not disturb its cache.
    streamer = Collector(during=lambda: fast.generate(first.flip(1), max_new_tokens=2))
    fast.generate(first, max_new_tokens=6, streamer=streamer)
    assert streamer.tokens == model.generate(first, max_new_tokens=6)[0].tolist()
    assert compiled_names(capsys) == ["LlamaForCausalLM.generate"]


def test_the_key_of_a_generators_steps_follows_every_block(monkeypatch):
    config = transformers.LlamaConfig(
        **TOKENS, hidden_size=8, intermediate_size=8, num_hidden_layers=3, num_attention_heads=2
    )
    model, identity = transformers.LlamaForCausalLM(config).eval(), Identity(Settings({}, 1, True))
    last, keys = model.model.layers[2], []
    for change in (
        lambda: None,
        lambda: last.mlp.up_proj.weight.data[1, 2].add_(1),
        lambda: setattr(last.self_attn, "scaling", 0.1),
        lambda: monkeypatch.setattr(type(last.mlp), "forward", lambda self, x: x),
        lambda: last.register_forward_hook(lambda _module, _args, result: keys.append(result)),
    ):
        change()
        key, again = (
            identity.now(model.forward, {"input_ids": torch.ones(1, 2).long(), "use_cache": False}) for _ in "12"
        )
        assert key == again and key not in keys
        keys.append(key)
    assert len(keys) == 5 and keys[-1] is None


@pytest.mark.long
def test_generate_follows_weights_and_hooks(capsys):
    model, first = tiny_llama(), PROMPTS["input_ids"][:1]
    fast, seen = torchkiln.optimize(model), []
    assert_generates_alike(fast, model, first, max_new_tokens=4)
    model.lm_head.weight.data[:] = model.lm_head.weight.data.roll(1, 0)
    assert_generates_alike(fast, model, first, max_new_tokens=4)
    assert compiled_names(capsys) == ["LlamaForCausalLM.generate"] * 2
    model.model.norm.register_forward_hook(lambda _module, _args, result: seen.append(result))
    assert_generates_alike(fast, model, first, max_new_tokens=3)
    assert_same(seen[:3], seen[3:], atol=1e-4)


@pytest.mark.parametrize("name", ["encoder_decoder", "cross_encoder_and_pipeline", "diffusers_pipeline"])
def test_under_a_library(name):
    libraries.CHECKS[name]()
