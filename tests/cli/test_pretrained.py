"""The command line, from a saved model's folder to results and text."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import torch
import transformers

from conformance.tiny_models import TEXTS, save_bert
from tests.cli.test_cli import torchkiln
from torchkiln.errors import ArgumentError, ExecutionError
from torchkiln.runtime_bridge.text.pipeline import load_pipeline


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


def edit_json(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


def test_an_embedder_takes_text_as_encode_does():
    library = pytest.importorskip("sentence_transformers")
    modules = library.sentence_transformer.modules
    parts = [modules.Transformer(save_bert("bert", transformers.BertModel), max_seq_length=9)]
    settings = {"truncate_dim": 8, "prompts": {"query": "a mat ", "passage": "on "}, "default_prompt_name": "query"}
    library.SentenceTransformer(modules=[*parts, modules.Pooling(32, include_prompt=False)], **settings).save("m")
    assert "must start with the prompt 'a mat '" in torchkiln("compile m").stdout
    model, embed, texts = library.SentenceTransformer("m"), load_pipeline("m.vmfb"), [*TEXTS, "dog " * 40_000]
    np.testing.assert_allclose(embed(texts, batch_size=2), model.encode(texts), atol=1e-5)
    assert embed("cat").shape == (8,) and embed([]).shape == (0, 8)
    torchkiln("run m.vmfb --text cat --text - -o vectors.npy", stdin="a dog\r\nthe mat\r\n")
    np.testing.assert_allclose(np.load("vectors.npy"), model.encode(["cat", "a dog", "the mat"]), atol=1e-5)
    assert "line 2 of standard input is blank" in torchkiln("run m.vmfb --text -", status=1, stdin="a\n \ncat").stderr
    assert "--prompt 'on '" in torchkiln("run m.vmfb --text cat --prompt-name passage", status=1).stderr
    with pytest.raises(ExecutionError, match="must start with the prompt"):
        embed.module(**model.tokenizer(TEXTS, padding=True, return_tensors="np"))


def test_a_classifier_takes_text_and_has_named_sizes():
    save_bert("m", transformers.BertModel)
    sizes = {"vocab_size": 20, "dim": 16, "hidden_dim": 16, "n_layers": 1, "n_heads": 2, "max_position_embeddings": 24}
    config = transformers.DistilBertConfig(id2label={0: "sad", 1: "calm", 2: "glad"}, initializer_range=0.5, **sizes)
    transformers.DistilBertForSequenceClassification(config).save_pretrained("m")
    (method,) = json.loads(torchkiln("compile m --json").stdout)["methods"]
    shapes = {each["name"]: each["shape"] for each in method["inputs"]}
    assert shapes == {"input_ids": ["batch", "length"], "attention_mask": ["batch", "length"]}

    theirs, ours = transformers.pipeline("text-classification", "m"), load_pipeline("m.vmfb")
    texts = [*TEXTS, "dog cat " * 30]
    expected = theirs([*texts, {"text": "a cat", "text_pair": "ran"}], top_k=None, truncation=True, max_length=24)
    assert ours([*texts, ("a cat", "ran")], all_labels=True) == [
        [pytest.approx(label, abs=1e-5) for label in labels] for labels in expected
    ]
    script = "import sys; sys.modules.update(torch=None, transformers=None); import torchkiln.__main__ as m; m.main()"
    printed = subprocess.check_output([sys.executable, "-c", script, "run", "m.vmfb", "--text", TEXTS[0]], text=True)
    assert printed == f"{expected[0][0]['label']}\t{expected[0][0]['score']:.4f}\n"
    tokens = transformers.BertTokenizer.from_pretrained("m")(TEXTS, padding=True, return_tensors="np")
    np.savez("tokens.npz", **tokens)
    torchkiln("run m.vmfb tokens.npz -o logits.npy")
    assert "token_type_ids" in tokens and np.array_equal(ours.module(**tokens).logits, np.load("logits.npy"))
    with pytest.raises(ArgumentError, match=r"texts\[1\] must be a string"):
        ours(["cat", None])


@pytest.mark.parametrize("is_embedder", [False, True])
def test_a_checkpoint_with_other_names_is_refused(is_embedder):
    model = transformers.BertModel.from_pretrained(save_bert("m", transformers.BertModel))
    if is_embedder:
        pytest.importorskip("sentence_transformers").SentenceTransformer("m").save("m")
    Path("m/model.safetensors").unlink()
    torch.save(torch.nn.DataParallel(model).state_dict(), "m/pytorch_model.bin")  # Names start with "module.".
    assert "would be random" in torchkiln("compile m", status=1).stderr


@pytest.mark.parametrize(
    ("file", "changes"),
    [
        ("config.json", {"architectures": ["OwnBert"], "auto_map": {"AutoModel": "own.OwnBert"}}),
        ("config.json", {"auto_map": {"AutoModel": "own.BertModel"}}),
        ("tokenizer_config.json", {"auto_map": {"AutoTokenizer": ["own.OwnTokenizer", None]}}),
    ],
)
def test_a_stock_class_does_not_stand_in_for_a_models_own_code(file, changes):
    edit_json(f"{save_bert('m', transformers.BertModel)}/{file}", **changes)
    assert "--trust-remote-code" in torchkiln("compile m", status=1).stderr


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
    assert "cut off after 30 tokens, by --max-new-tokens" in plain.stderr
    assert "max_length of 128" in torchkiln(f"generate chat.vmfb {'x' * 125} --no-chat").stderr
    constrained = torchkiln("""generate chat.vmfb Hi --json-schema '{"enum": ["yes", "no"]}'""")
    assert json.loads(constrained.stdout) in ("yes", "no") and not constrained.stderr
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


def test_a_models_beams_are_followed():
    model, tokenizer = save_chat_model("chat")
    model.generation_config.num_beams = 3
    model.save_pretrained("chat")
    torchkiln("compile chat")
    prompt = tokenizer("Once", return_tensors="pt").input_ids
    texts = [tokenizer.decode(model.generate(prompt, max_new_tokens=9, num_beams=n)[0, 4:]) + "\n" for n in (3, 1)]
    line = "generate chat.vmfb Once --no-chat --max-new-tokens 9"
    assert torchkiln(line).stdout_bytes.decode() == texts[0] != texts[1]
    assert "3 beams, which are not used together with do_sample" in torchkiln(f"{line} --top-k 5").stderr
