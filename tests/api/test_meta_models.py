"""A model on the meta device exports with external weights, and runs its checkpoint."""

import pytest
import torch
import transformers
from torch import nn

import torchkiln
from tests.support import assert_same
from torchkiln import aot


def convolutions():
    return nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 3), nn.Conv2d(16, 16, 3))


@pytest.mark.filterwarnings("ignore:the model is in training mode")
@pytest.mark.parametrize("training", [False, True])
def test_weights_and_state_come_from_the_checkpoint(training, tmp_path):
    model, x = convolutions().train(training), torch.randn(2, 3, 9, 9)
    model[1].running_var.uniform_(2, 3)
    with torch.device("meta"):
        hollow = convolutions().train(training)
    exported = aot.export(hollow, x.to("meta"), external_weights=True)
    assert all(each.is_meta for each in hollow.state_dict().values())
    run = torchkiln.load(exported.compile(), weights=model.state_dict())
    for _ in range(2):
        assert_same(run(x), model(x).detach())
    assert_same(run.state_dict().get("1.running_var"), model[1].running_var if training else None)
    with pytest.raises(torchkiln.ArgumentError, match="meta device, so it has no weights"):
        exported.save_weights(tmp_path / "made-up.irpa")


def test_a_language_model_with_tied_weights_and_rotary_buffers(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=32, tie_word_embeddings=True, use_cache=False, **sizes)
    model, tokens = transformers.LlamaForCausalLM(config).eval(), torch.tensor([[3, 9, 4, 30]])
    model.save_pretrained(tmp_path)
    with torch.device("meta"):
        hollow = transformers.LlamaForCausalLM(config).eval()
    run = torchkiln.load(aot.export(hollow, tokens, external_weights=True).compile(), weights=tmp_path)
    assert_same(run(tokens).logits, model(tokens).logits.detach())


def test_values_that_no_file_can_give_are_never_made_up():
    with torch.device("meta"):
        layer = nn.Linear(2, 2)
        with pytest.raises(torchkiln.ExportError, match="weight is on the meta device.*external_weights=True"):
            aot.export(layer, torch.ones(2))
        layer.register_buffer("table", torch.ones(2), persistent=False)
    with pytest.raises(torchkiln.ExportError, match="buffer table is on the meta device, and is not persistent"):
        aot.export(layer, torch.ones(2), external_weights=True)
