"""The generation example, on small models with random weights."""

import pytest
import torch
import transformers

import torchkiln
from examples.generate import export_generator, generate
from tests.support import assert_same
from torchkiln.errors import ArgumentError

SMALL = {"vocab_size": 100, "initializer_range": 0.3, "bos_token_id": None, "eos_token_id": None}
CONFIGS = {
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4},
    "llama": {
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
    },
}


@pytest.mark.parametrize("kind", CONFIGS)
def test_greedy_generation_matches_transformers(kind):
    config = transformers.AutoConfig.for_model(kind, **SMALL, **CONFIGS[kind])
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    run = torchkiln.load(export_generator(model, max_length=16).compile())
    for prompt in (list(range(20, 36)), [7], [3, 1, 4, 1, 5]):
        count = 17 - len(prompt)
        expected = model.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)
        assert [*prompt, *generate(run, prompt, count)] == expected[0].tolist()

    full = run.state_dict()
    with pytest.raises(IndexError):
        run.decode(torch.tensor([[1]]))
    with pytest.raises(IndexError):
        run.prefill(torch.tensor([[1, 100]]))
    with pytest.raises(ArgumentError):
        run.prefill(torch.ones(1, 17, dtype=torch.int64))
    assert_same(run.state_dict(), full, rtol=0, atol=0)
