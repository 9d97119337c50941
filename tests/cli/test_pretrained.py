"""The command line, from a saved model's folder to results and text."""

import json
import subprocess
import sys

import numpy as np
import pytest
import tokenizers
import torch
import transformers

from conformance.tiny_models import save_bert
from tests.cli.test_cli import torchkiln


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_an_embedder_keeps_its_pooling_and_the_tokenizers_names():
    library = pytest.importorskip("sentence_transformers")
    model = library.SentenceTransformer(save_bert("bert", transformers.BertModel))
    model.save("my.model")
    report = json.loads(torchkiln("compile my.model --quantize weight_int8 --json").stdout)
    rounding = report["difference"]["sentence_embedding"]["largest"]
    assert report["output"] == "my.model.vmfb" and 0 < rounding < 0.01

    texts = ["the cat sat on a mat", "a dog"]
    np.savez("tokens.npz", **model.tokenizer(texts, padding=True, return_tensors="np"))
    torchkiln("run my.model.vmfb tokens.npz -o vectors.npy")
    np.testing.assert_allclose(np.load("vectors.npy"), model.encode(texts), atol=0.01)


def save_chat_model(folder):
    """Its tokens are bytes, so most characters that it makes up take several."""
    alphabet = ["<s>", "</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({piece: at for at, piece in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = """{% for message in messages %}
        {{- bos_token + message.role }}: {% generation %}{{ message.content | tojson }}{% endgeneration %}
        {% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"""
    config = transformers.GPT2Config(
        vocab_size=len(alphabet), n_positions=128, n_embd=16, n_layer=1, n_head=2, initializer_range=1.0, eos_token_id=1
    )
    model = transformers.GPT2LMHeadModel(config).eval()
    for each in (model, tokenizer):
        each.save_pretrained(folder)
    return model, tokenizer


def test_a_generator_streams_text_without_torch():
    model, tokenizer = save_chat_model("chat")
    assert "Largest difference from eager in logits" in torchkiln("compile chat").stdout

    def expected(ids):
        new = model.generate(torch.tensor([ids]), max_new_tokens=30)[0, len(ids) :]
        return tokenizer.decode(new, skip_special_tokens=True) + "\n"

    messages = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": 'Ça va, "世界"?'}]
    chat = expected(tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"])
    script = "import sys; sys.modules.update(torch=None, transformers=None); import torchkiln.__main__ as m; m.main()"
    arguments = ["generate", "chat.vmfb", messages[1]["content"], "--system", "Be brief", "--max-new-tokens", "30"]
    assert subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True).stdout.decode() == chat

    plain = torchkiln("generate chat.vmfb - --no-chat --max-new-tokens 30", stdin="Once upon\r\n")
    assert plain.stdout_bytes.decode() == expected(tokenizer("Once upon").input_ids)
    sampled = [torchkiln(f"generate chat.vmfb Hi --temperature 2 --seed {seed}").stdout for seed in (1, 1, 2)]
    assert sampled[0] == sampled[1] != sampled[2]
    assert "the prompt is empty" in torchkiln("generate chat.vmfb ''", status=1).stderr
    assert "max_length=128" in torchkiln(f"generate chat.vmfb {'x' * 200}", status=1).stderr


@pytest.mark.parametrize(
    "files",
    [
        {"config.json": {"model_type": "own", "auto_map": {"AutoConfig": "own.Own", "AutoModel": "own.Own"}}},
        {"modules.json": [{"idx": 0, "name": "0", "path": "", "type": "own.Own"}]},
    ],
    ids=["transformers", "sentence-transformers"],
)
def test_a_models_own_code_is_not_run_unasked(files, tmp_path):
    if "modules.json" in files:
        pytest.importorskip("sentence_transformers")
    (folder := tmp_path / "remote").mkdir()
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    assert "--trust-remote-code" in torchkiln("compile remote", status=1, stdin="y\n").stderr
    assert not (tmp_path / "ran").exists()
