"""A checkpoint that stays mapped, in its own type, quantizes as the same model in f32 does."""

import copy
from tempfile import gettempdir

import psutil
import pytest
import torch
import transformers
from torch import nn

import torchkiln
from tests.cli.test_cli import torchkiln as command
from torchkiln import aot
from torchkiln.cli.hub import Pretrained
from torchkiln.quantization.borrowed import Borrowed, as_stored, borrow_matrices

SIZES = {"vocab_size": 96, "hidden_size": 48, "intermediate_size": 64, "num_hidden_layers": 1, "head_dim": 16}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1}
CONFIGS = {
    "a scaled table that is tied": transformers.GemmaConfig(**SIZES),
    "experts": transformers.Qwen3MoeConfig(**SIZES, moe_intermediate_size=32, num_experts=3, num_experts_per_tok=2),
    "transposed layers": transformers.GPT2Config(vocab_size=96, n_embd=32, n_layer=1, n_head=2, n_positions=64),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("kind", CONFIGS)
def test_a_mapped_checkpoint_gives_the_same_codes(tmp_path, kind, dtype):
    transformers.AutoModelForCausalLM.from_config(CONFIGS[kind]).to(dtype).save_pretrained(
        tmp_path, max_shard_size="20KB"
    )
    plain, mapped = (Pretrained(str(tmp_path), None, borrows=borrows).model for borrows in (False, True))
    assert {as_stored(weight).dtype for weight in mapped.parameters() if weight.dim() > 1} == {dtype}
    tokens = torch.randint(96, (2, 7))
    torch.testing.assert_close(mapped(tokens).logits, plain(tokens).logits)

    ours, expected = (torchkiln.quantize(model, mode="weight_int4") for model in (mapped, plain))
    torch.testing.assert_close(ours.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert torch.equal(ours(tokens).logits, expected(tokens).logits)
    assert not any(isinstance(weight, Borrowed) for weight in ours.parameters())


def test_matrices_of_several_types_are_not_rounded(tmp_path):
    model = transformers.AutoModelForCausalLM.from_config(CONFIGS["a scaled table that is tied"])
    model.model.layers[0].mlp.bfloat16()
    model.save_pretrained(tmp_path)
    loaded = Pretrained(str(tmp_path), None, borrows=True).model
    for weight, expected in zip(loaded.parameters(), model.parameters(), strict=True):
        assert torch.equal(as_stored(weight), expected.float())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_write_reaches_views_but_not_the_source_or_a_copy(dtype):
    layer = nn.Linear(3, 4, dtype=dtype)
    source = layer.weight.detach()
    before = source.float().clone()
    borrow_matrices(layer)
    twin, column = copy.deepcopy(layer), layer.weight.t()[1]
    layer.weight.data.split(2)[1].div_(3)
    assert torch.equal(column, torch.cat([before[:2, 1], before[2:, 1] / 3]))
    assert torch.equal(source.float(), before) and torch.equal(twin.weight, before)


@pytest.mark.parametrize("mode", ["weight_int8", "weight_int4"])
def test_large_codes_are_mapped_from_a_file(mode):
    layer, x = nn.Linear(2048, 2051, bias=False).bfloat16(), torch.randn(3, 2048)
    expected = torchkiln.quantize(copy.deepcopy(layer).float(), mode=mode)
    borrow_matrices(layer)
    ours = torchkiln.quantize(layer, mode=mode)
    torch.testing.assert_close(ours.state_dict(), expected.state_dict(), rtol=0, atol=0)
    ranges = [
        each.addr.split("-") for each in psutil.Process().memory_maps(False) if each.path.startswith(gettempdir())
    ]
    assert any(int(start, 16) <= ours.codes.data_ptr() < int(end, 16) for start, end in ranges)
    torch.testing.assert_close(torchkiln.load(aot.export(ours, x).compile())(x), expected(x), atol=1e-4, rtol=1e-4)


def test_quantizing_leaves_the_number_of_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        torchkiln.quantize(nn.Linear(64, 8), [(torch.randn(9, 64),)], mode="weight_int4")
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize(
    ("kind", "dtype"), [("a scaled table that is tied", torch.bfloat16), ("transposed layers", torch.float16)]
)
def test_a_16_bit_checkpoint_keeps_its_size_and_its_results(tmp_path, kind, dtype):
    config = copy.deepcopy(CONFIGS[kind])
    config.vocab_size = 20_000
    saved = transformers.AutoModelForCausalLM.from_config(config).to(dtype)
    saved.save_pretrained(tmp_path)
    path, tokens = tmp_path / "m.vmfb", [5, 19_999, 7, 3]
    command(f"compile {tmp_path} --quantize weight_16bit -o {path}")
    assert path.stat().st_size < 1.25 * sum(weight.nbytes for weight in saved.parameters())
    expected = Pretrained(str(tmp_path), None).model(torch.tensor([tokens])).logits[0]
    torch.testing.assert_close(torch.as_tensor(torchkiln.load_generator(path).logits(tokens)), expected)


def test_weight_16bit_rounds_nothing():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8)), torch.randn(2, 8)
    with pytest.raises(torchkiln.errors.ArgumentError, match="rounds nothing"):
        torchkiln.quantize(model, mode="weight_16bit")
    model[0].half().float()
    model[1].bfloat16().float()
    narrow = torchkiln.quantize(model, mode="weight_16bit")
    held = [narrow[0].codes.dtype, narrow[1].codes.dtype, narrow[2].weight.dtype]
    assert held == [torch.float16, torch.bfloat16, torch.float32] and torch.equal(narrow(x), model(x))
