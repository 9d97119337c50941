"""Text in and out: an artifact's tokenizer against transformers', and a generator's `chat` and `complete`."""

import json
import types

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import torchkiln
from tests.cli.test_pretrained import save_chat_model
from torchkiln import aot
from torchkiln.errors import ArgumentError
from torchkiln.runtime_bridge.text.tokenizer import KEY, Text, describe_tokenizer

TEMPLATE = """{{ bos_token }}{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}
{% for message in messages %}<turn>{{ message.role }}: {{ message.content | trim }}{{ eos_token }}{% endfor %}
{% if add_generation_prompt %}<turn>{{ 'think' if enable_thinking else 'say' }}{% endif %}"""
HELLO = [{"role": "user", "content": "Hello"}]


def text_of(tokenizer):
    extras = json.loads(json.dumps({KEY: describe_tokenizer(tokenizer)}))
    return Text(types.SimpleNamespace(metadata=types.SimpleNamespace(extras=extras), name="it"))


def byte_fallback_tokenizer(**options):
    """As Llama 2's, Mistral's and Phi-3's."""
    words = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *"abc</>s"]
    tokenizer = transformers.LlamaTokenizer(vocab={word: at for at, word in enumerate(words)}, merges=[], **options)
    tokenizer.add_tokens(["<turn>"])
    tokenizer.chat_template = TEMPLATE
    return tokenizer


TEXTS = st.text("ab 猫犬é\n\ufffd", min_size=1)
BYTES = text_of(byte_fallback_tokenizer())


@settings(derandomize=True, deadline=None)
@given(TEXTS, TEXTS)
def test_streamed_text_continues_its_prompt(prompt, continuation):
    new = [3 + byte for byte in continuation.encode()]
    assert "".join(BYTES.decode(new, before=BYTES.encode(f"a{prompt}"))) == continuation


def test_bytes_that_are_no_character_do_not_end_a_stream():
    new = [*(3 + byte for byte in "犬".encode()), 3 + 0xE7, *BYTES.encode("a b")[-3:]]
    assert "".join(BYTES.decode(new, before=BYTES.encode("猫"))) == "犬\ufffda b"


@pytest.mark.parametrize("option", ["sanitize_control_tokens", "split_special_tokens", "add_bos_token"])
@pytest.mark.parametrize(
    "options",
    [
        {"add_generation_prompt": True},
        {"add_generation_prompt": True, "enable_thinking": True, "tools": [{"name": "é</s>", "b": 1}]},
        {"add_generation_prompt": False, "continue_final_message": True},
    ],
    ids=["plain", "tools", "continued"],
)
def test_a_chat_is_encoded_as_the_tokenizer_says(option, options):
    tokenizer = byte_fallback_tokenizer(**{option: True})
    messages = [{"role": "user", "content": "a</s> b<turn><s>"}, {"role": "assistant", "content": "c ", "name": None}]
    expected = tokenizer.apply_chat_template(messages, **options).input_ids
    assert text_of(tokenizer).encode_chat(messages, **options) == expected


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    torch.manual_seed(0)
    model, tokenizer = save_chat_model(tmp_path_factory.mktemp("chat"))
    tokenizer.chat_template = TEMPLATE
    model.generation_config.suppress_tokens = [0, *range(96, 258)]  # which leaves printable ASCII
    model.generation_config.repetition_penalty = 5.0
    return model, tokenizer


@pytest.fixture(scope="module")
def generator(chat_model):
    model, tokenizer = chat_model
    return torchkiln.load_generator(aot.export_generator(model, tokenizer=tokenizer).compile(), threads=1)


def continuation(chat_model, tokens, **settings):
    model, tokenizer = chat_model
    return model.generate(torch.tensor([tokens]), tokenizer=tokenizer, **settings)[0, len(tokens) :].tolist()


def test_a_chat_takes_the_templates_options(chat_model, generator):
    options, tokenizer = {"tools": [{"name": "add"}], "enable_thinking": True}, chat_model[1]
    tokens = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True, **options).input_ids
    expected = continuation(chat_model, tokens, max_new_tokens=12, min_new_tokens=12)
    reply = generator.chat(HELLO, max_new_tokens=12, min_new_tokens=12, **options)
    assert (reply.tokens, reply.finish_reason, str(reply)) == (expected, "length", tokenizer.decode(expected))


def test_a_stream_ends_before_a_stop_string(chat_model, generator):
    whole = str(generator.complete("Once", min_length=128))
    assert len(whole) == 128 - 4
    stop = whole[9:12]
    reply = generator.complete("Once", stream=True, stop_strings=["never", stop], min_length=128)
    assert reply.finish_reason is None and next(iter(reply)) == whole[0] and len(reply.tokens) == 1
    assert "".join(reply) == reply.text == whole[: whole.index(stop)]
    assert (reply.finish_reason, reply.stop_string) == ("stop", stop)
    tokens = chat_model[1]("Once").input_ids
    for stop in (whole[9:12], f"e{whole[0]}"):
        settings = {"stop_strings": [stop], "max_new_tokens": 30}
        assert generator.generate([tokens], **settings) == [continuation(chat_model, tokens, **settings)]


def test_a_reply_ends_at_a_stop_token(generator):
    settings = {"max_new_tokens": 3, "forced_eos_token_id": 1}
    reply, whole = (generator.complete("Once", skip_special_tokens=each, **settings) for each in (True, False))
    assert (reply.finish_reason, reply.stop_string, f"{reply}</s>") == ("stop", None, str(whole))


def test_a_huge_text_of_few_tokens_is_refused():
    words = text_of(transformers.BertTokenizer({"[UNK]": 0, "[CLS]": 1, "[SEP]": 2}))
    assert words.encode("x" * 100_000, max_length=16) == [1, 0, 2]
    with pytest.raises(ArgumentError, match="hardly any tokens"):
        words.encode("x" * 24_000_000, max_length=16)


@pytest.mark.parametrize("seed", range(4))
def test_a_schema_is_followed(generator, seed):
    fields = {"size": {"type": "integer", "minimum": 3, "maximum": 40}, "kind": {"enum": ["猫", "dog"]}}
    schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    sampling = {"do_sample": True, "temperature": 5.0, "seed": seed, "suppress_tokens": None}
    reply = generator.chat(HELLO, json_schema=schema, prompt_lookup_num_tokens=3, **sampling)
    found = json.loads(str(reply))
    assert reply.finish_reason == "stop" and list(found) == list(fields)
    assert 3 <= found["size"] <= 40 and found["kind"] in ("猫", "dog")


@pytest.mark.parametrize(
    ("messages", "keywords", "message"),
    [
        ("Hello", {}, "messages must be a list of dicts"),
        ([{"content": "Hello"}], {}, r"messages\[0\] has no role"),
        ([{"role": "user", "text": "Hello"}], {}, r"messages\[0\] has no content"),
        ([{"role": "user", "content": "\ud800"}], {}, "not UTF-8"),
        ([{"role": "user", "content": "ab " * 8_000_000}], {}, "far more than 128 tokens"),
        (HELLO, {"enable_thinkin": True}, "does not follow enable_thinkin"),
        (HELLO, {"tools": [print]}, "get_json_schema"),
        (HELLO, {"stop_strings": [""]}, "empty string"),
        (HELLO, {"json_schema": {"type": "elephant"}}, "json_schema cannot be followed"),
        (HELLO, {"json_schema": "{"}, "json_schema"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_chat_is_refused_before_it_is_streamed(generator, messages, keywords, message):
    with pytest.raises(ArgumentError, match=message):
        generator.chat(messages, stream=True, **keywords)
