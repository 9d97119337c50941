"""Generators of small random models give transformers' tokens. conformance/generators.py has more families."""

import collections
import copy
import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers

import torchkiln
from conformance.generators import MAX_LENGTH, check, expected_tokens, small_generator, small_model, some_prompts
from torchkiln import aot
from torchkiln.errors import ArgumentError, ArtifactError, ExecutionError, ExportError, IndexOutOfRangeError

PROMPT = [11, 7, 52, 7, 30]


@pytest.fixture(scope="module")
def model():
    """It has grouped heads, and both sliding and full attention."""
    model = small_model("gemma3_text", tie_word_embeddings=False)
    model.generation_config.update(max_new_tokens=6, repetition_penalty=1.2)
    return model


@pytest.fixture(scope="module")
def generator(model):
    return small_generator(model)


@pytest.fixture
def calls(generator, monkeypatch):
    """The shape of the tokens in each compiled step."""
    shapes, step = [], generator._rows._step
    monkeypatch.setattr(generator._rows, "_step", lambda *args: shapes.append(args[0].shape) or step(*args))
    return shapes


def test_tokens_and_logits_are_those_of_transformers(model, generator):
    check(model, generator)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"max_new_tokens": None, "repetition_penalty": None},
        {"max_new_tokens": None, "max_length": 42, "forced_eos_token_id": 9, "forced_bos_token_id": 8},
        {"max_new_tokens": 20, "repetition_penalty": 0.3, "no_repeat_ngram_size": 2},
        {"max_new_tokens": 12, "eos_token_id": list(range(0, 96, 4))},
        {"max_new_tokens": 12, "eos_token_id": list(range(60)), "min_new_tokens": 5},
        {"suppress_tokens": list(range(40)), "begin_suppress_tokens": list(range(70)), "num_beams": 1},
        {"bad_words_ids": [[last] for last in range(3, 30)] + [[a, b] for a in range(30, 60) for b in range(60, 90)]},
        {"num_beams": 3, "max_new_tokens": 30, "no_repeat_ngram_size": 2},
        {"num_beams": 2, "forced_eos_token_id": 2, "renormalize_logits": True, "suppress_tokens": list(range(3, 40))},
        *(
            {"num_beams": 3, "max_new_tokens": 12, "eos_token_id": [*range(2, 96, 9)], "early_stopping": stops} | more
            for stops, more in (
                (True, {}),
                (False, {"length_penalty": -1.0}),
                (False, {}),
                ("never", {"length_penalty": 2}),
            )
        ),
    ],
    ids=lambda settings: ", ".join(settings),
)
def test_settings_mean_what_they_do_in_transformers(model, generator, settings):
    prompts = some_prompts(model)
    assert generator.generate(prompts, **settings) == [expected_tokens(model, each, **settings) for each in prompts]


@pytest.mark.parametrize("settings", [{"temperature": 2.0, "top_k": 5}, {"top_p": 0.7}, {"min_p": 0.3, "top_k": 0}])
def test_sampling_has_the_distribution_of_transformers(model, generator, settings):
    settings = {**settings, "do_sample": True, "max_new_tokens": 1}
    scores = model.generate(torch.tensor([PROMPT]), output_scores=True, return_dict_in_generate=True, **settings).scores
    expected = scores[0][0].softmax(0).numpy()
    drawn = generator.generate([PROMPT] * 600, seed=0, **settings)
    counts = collections.Counter(token for (token,) in drawn)
    assert set(counts) == set(np.flatnonzero(expected))
    assert max(abs(count / 600 - expected[token]) for token, count in counts.items()) < 0.07  # 3.4 deviations


def test_a_seed_repeats_a_draw_whatever_shares_the_batch(generator):
    settings = {"do_sample": True, "temperature": 3.0, "max_new_tokens": 12}
    first, twin = generator.generate([PROMPT, PROMPT], seed=5, **settings)
    assert first == list(generator.stream(PROMPT, seed=5, **settings))
    assert twin != first != list(generator.stream(PROMPT, seed=6, **settings))


def test_each_prompt_of_a_batch_may_fill_the_cache(model, generator):
    prompts, settings = some_prompts(model, (70, 4, 79, 52)), {"eos_token_id": None}
    expected = [expected_tokens(model, each, max_new_tokens=MAX_LENGTH - len(each), **settings) for each in prompts]
    with pytest.warns(UserWarning, match=r"prompts\[0\] got only 10 new tokens.*max_length=80"):
        assert generator.generate(prompts, max_new_tokens=1000, **settings) == expected


def test_prompts_share_steps_and_long_ones_go_in_chunks(model, generator, calls):
    generator.generate([[90] * 20, [91] * 2, [92] * 5], max_new_tokens=3, min_new_tokens=3, prefill_chunk_size=8)
    assert calls == [(1, 8), (1, 8), (1, 4), (1, 5), (1, 2), (3, 1), (3, 1)]


def test_a_chat_reuses_its_cache(model, generator, calls):
    (reply,) = generator.generate([PROMPT], min_new_tokens=6)
    calls.clear()
    chat = [*PROMPT, *reply, 40, 41]
    assert generator.generate([chat]) == [expected_tokens(model, chat)]
    assert calls[0] == (1, 3)


def test_a_repeated_prompt_is_not_read_again(model, generator, calls):
    prompt = [61, 62, 63, 64]
    for _ in range(2):
        assert generator.generate([prompt], min_new_tokens=6) == [expected_tokens(model, prompt, min_new_tokens=6)]
    assert calls == [(1, 4), *[(1, 1)] * 10]


def test_streams_may_be_interleaved_and_abandoned(model, generator):
    prompts = some_prompts(model, (4, 9, 2, 6, 3))
    expected = [expected_tokens(model, each, min_new_tokens=6) for each in prompts]
    streams = [generator.stream(each, min_new_tokens=6) for each in prompts]
    assert [next(stream) for stream in streams] == [tokens[0] for tokens in expected]
    streams.pop()
    generator.logits(PROMPT)
    generator.generate([PROMPT], num_beams=2)
    assert list(map(list, zip(*zip(*streams)))) == [tokens[1:] for tokens in expected[:-1]]


@pytest.mark.parametrize(
    ("prompts", "settings", "error", "message"),
    [
        ([PROMPT, []], {}, ArgumentError, r"prompts\[1\] is empty"),
        ([[5] * 81], {}, ArgumentError, "81 tokens.*max_length=80"),
        ([[5] * 80], {}, ArgumentError, "no room for 1 more"),
        ([[5] * 78], {"min_new_tokens": 4}, ArgumentError, "no room for 4 more"),
        ([[5, 96]], {}, IndexOutOfRangeError, "token 96 at position 1"),
        ([[-1]], {}, IndexOutOfRangeError, "token -1"),
        ([[1.5]], {}, ArgumentError, "list of token ids"),
        (PROMPT, {}, ArgumentError, r"prompts\[0\] must be a list of token ids"),
        (["hello"], {}, ArgumentError, "tokenizer"),
        ([PROMPT], {"num_beams": 4}, ArgumentError, "does not follow num_beams=4"),
        ([PROMPT], {"num_beams": 2, "do_sample": True}, ArgumentError, "together with do_sample"),
        ([PROMPT], {"max_tokens": 4}, ArgumentError, "does not follow max_tokens"),
        ([PROMPT], {"top_p": 1.5}, ArgumentError, "top_p must be"),
        ([PROMPT], {"do_sample": True, "temperature": 0}, ArgumentError, "temperature must be"),
        ([PROMPT], {"assistant_model": "small"}, ArgumentError, "assistant_model must be another generator"),
        ([PROMPT], {"stop_strings": ["."]}, ArtifactError, "holds no tokenizer"),
        ([PROMPT], {"language": "en"}, ArgumentError, "language is for"),
        ([PROMPT], {"suppress_tokens": list(range(96))}, ExecutionError, "forbid every token"),
    ],
)
def test_bad_input_is_named_and_leaves_the_generator_usable(model, generator, prompts, settings, error, message):
    with pytest.raises(error, match=message):
        generator.generate(prompts, **settings)
    assert generator.generate([PROMPT]) == [expected_tokens(model, PROMPT)]


def test_a_saved_generator_runs_without_torch(generator, tmp_path):
    generator.artifact.save(tmp_path / "g.vmfb")
    program = (
        "import sys; sys.modules.update(torch=None, transformers=None); import torchkiln;"
        f"print(torchkiln.load_generator(sys.argv[1]).generate([{PROMPT}]))"
    )
    printed = subprocess.check_output([sys.executable, "-c", program, tmp_path / "g.vmfb"], text=True)
    assert printed.strip() == str(pickle.loads(pickle.dumps(generator)).generate([PROMPT]))


def test_a_text_encoder_decoder_whose_config_asks_for_beams():
    model = small_model("t5", num_layers=1, num_decoder_layers=1)
    with_beams = copy.deepcopy(model).train()
    with_beams.generation_config.num_beams = 4
    generator = small_generator(with_beams)
    assert with_beams.training
    with pytest.raises(ArgumentError, match="num_beams=4 in the model's generation config"):
        generator.generate([PROMPT])
    prompts = some_prompts(model)
    for beams in (1, 3, 1):
        expected = [expected_tokens(model, each, num_beams=beams) for each in prompts]
        assert generator.generate(prompts, num_beams=beams) == expected


def test_whisper_is_told_or_detects_its_language():
    model = small_model("whisper", encoder_layers=1, decoder_layers=1)
    generator = small_generator(model, max_batch=1)
    check(model, generator)
    (features,) = some_prompts(model, (1,))
    for settings in ({"language": "en"}, {"language": "french", "task": "translate"}, {"task": "transcribe"}):
        expected = expected_tokens(model, features, max_new_tokens=8, **settings)
        assert generator.generate([features.numpy()], max_new_tokens=8, **settings) == [expected]
    greedy = generator.generate([features], max_new_tokens=8)
    assert generator.generate([features], max_new_tokens=8, do_sample=True) == greedy
    assert generator.generate([features], max_new_tokens=8, temperature=9.0, seed=0) != greedy
    with pytest.raises(ArgumentError, match="language must be one of en, fr, de"):
        generator.generate([features], language="elvish")
    with pytest.raises(ArgumentError, match=r"shape \(8, 24\)"):
        generator.generate([features.T])


def test_whisper_follows_the_forced_tokens_of_an_old_config(tmp_path):
    small_model("whisper", encoder_layers=1, decoder_layers=1).save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").unlink()
    config = json.loads((tmp_path / "config.json").read_text()) | {"forced_decoder_ids": [[1, 91], [2, 94], [3, 95]]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = transformers.WhisperForConditionalGeneration.from_pretrained(tmp_path)
    (features,) = some_prompts(model, (1,))
    expected = expected_tokens(model, features, max_new_tokens=8)
    assert small_generator(model, max_batch=1).generate([features], max_new_tokens=8) == [expected]


def test_a_sliding_layer_keeps_its_window_and_one_step(model, generator, calls):
    shapes = {entry.spec.name: entry.spec.shape for entry in generator.artifact.metadata.signature.state}
    assert (shapes["cache.0.keys"][2], shapes["cache.1.keys"][2]) == (6 - 1 + 16, MAX_LENGTH)
    (long,) = (each.tolist() for each in some_prompts(model, (60,)))
    for kept, is_reused in ((60, False), (55, True), (20, False)):  # The ring no longer has the window before 20.
        calls.clear()
        prompt = [*long[:kept], kept]
        assert generator.generate([prompt]) == [expected_tokens(model, prompt)]
        assert (calls[0] == (1, 1)) == is_reused


@pytest.mark.parametrize("settings", [{}, {"do_sample": True, "top_k": 2, "seed": 1}], ids=["greedy", "sampled"])
def test_guessed_tokens_change_only_the_number_of_steps(generator, calls, settings):
    settings = settings | {"max_new_tokens": 70, "eos_token_id": None, "repetition_penalty": 0.3}  # It soon repeats.
    expected = generator.generate([PROMPT], **settings)
    assistant = torchkiln.load_generator(generator.artifact, threads=1)
    for guessing in ({"prompt_lookup_num_tokens": 10}, {"assistant_model": assistant}):
        calls.clear()
        assert generator.generate([PROMPT], **settings, **guessing) == expected
        assert max(length for _, length in calls[1:]) > 1
    if "seed" not in settings:
        calls.clear()
        generator.generate([PROMPT], **settings, prompt_lookup_num_tokens=10)
        assert len(calls) < 35
        calls.clear()
        generator.generate([PROMPT], **settings | {"repetition_penalty": None}, assistant_model=assistant)
        assert len(calls) < 15


def test_a_lookup_that_keeps_failing_is_hardly_tried(generator, calls):
    settings = {"max_new_tokens": 70, "eos_token_id": None, "suppress_tokens": list(range(4, 96)), "seed": 0}
    generator.generate([PROMPT], do_sample=True, temperature=1e3, prompt_lookup_num_tokens=10, **settings)
    assert sum(length for _, length in calls[1:]) < 80


def test_a_window_that_is_counted_from_the_last_key():
    model = small_model("gpt_neo", window_size=256)
    generator = torchkiln.load_generator(aot.export_generator(model).compile(), threads=1)
    prompts = some_prompts(model, (4, 300))
    expected = [expected_tokens(model, each, max_new_tokens=8) for each in prompts]
    assert generator.max_length == 2048 and generator.generate(prompts, max_new_tokens=8) == expected


def test_a_nan_does_not_outlive_its_prompt():
    model = small_model("llama", num_hidden_layers=1)
    model.get_input_embeddings().weight.data[95] = torch.nan
    generator = torchkiln.load_generator(aot.export_generator(model, max_length=32).compile(), threads=1)
    for prompt in (PROMPT, [7] * 3):
        with pytest.raises(ExecutionError, match=r"not finite after 21 tokens of prompts\[0\]"):
            generator.generate([[7] * 20 + [95]])
        assert generator.generate([prompt], max_new_tokens=4) == [expected_tokens(model, prompt, max_new_tokens=4)]


def test_values_that_f16_cannot_hold_are_kept_wide_or_refused():
    model = small_model("llama", num_hidden_layers=3)
    for layer, factor in zip(model.model.layers[1:], (1e5, 1e-8)):  # the same function as before
        layer.self_attn.v_proj.weight.data *= factor
        layer.self_attn.o_proj.weight.data /= factor
    model.get_input_embeddings().weight.data[:, 0] = torch.arange(96) == 95  # Only this token's values are huge.
    model.model.layers[0].input_layernorm.weight.data[0] = 1e7
    model.model.layers[0].self_attn.v_proj.weight.data[:, 0] = 1
    model = torchkiln.quantize(model, mode="weight_int8")
    generator = torchkiln.load_generator(aot.export_generator(model, max_length=12).compile(), threads=1)
    dtypes = {entry.spec.name: entry.spec.dtype for entry in generator.artifact.metadata.signature.state}
    assert [dtypes[f"cache.{layer}.values"] for layer in range(3)] == ["float16", "float32", "float32"]
    with pytest.raises(ExecutionError, match="too large for the f16 cache"):
        generator.logits([5, 95, 6])
    expected = model(torch.tensor([PROMPT])).logits[0].detach().numpy()
    assert np.linalg.norm(generator.logits(PROMPT) - expected) < 0.1 * np.linalg.norm(expected)  # 7-bit activations


def test_a_compiled_generator_that_is_not_the_model_is_refused(tmp_path):
    """The hook changes only what is traced, so nothing but running the artifact can show it."""
    model = small_model("llama", num_hidden_layers=1)
    model.model.norm.register_forward_hook(lambda _module, _args, x: x if type(x) is torch.Tensor else x * 1.01)
    with pytest.raises(ExportError, match="compiled generator gives other logits.*verify=False"):
        aot.export_generator(model, max_length=16).compile(tmp_path / "g.vmfb")
    assert not (tmp_path / "g.vmfb").exists()
    assert aot.export_generator(model, max_length=16, verify=False).check is None


def test_what_cannot_be_a_generator_is_refused():
    with pytest.raises(ExportError, match="needs a transformers model"):
        aot.export_generator(torch.nn.Linear(2, 2))
    with pytest.raises(ExportError, match="has only 16 positions"):
        aot.export_generator(small_model("gpt2", n_positions=16), max_length=17)
    with pytest.raises(ArgumentError, match="max_batch must be"):
        aot.export_generator(small_model("gpt2"), max_batch=0)
    sizes = {"hidden_size": 8, "lru_width": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 9}
    with pytest.raises(ExportError, match="RecurrentGemma"):
        config = transformers.RecurrentGemmaConfig(num_hidden_layers=3, **sizes)
        aot.export_generator(transformers.RecurrentGemmaForCausalLM(config))
    sizes = {"src_vocab_size": 9, "tgt_vocab_size": 9, "d_model": 16, "encoder_layers": 1, "decoder_layers": 1}
    with pytest.raises(ExportError, match="FSMT"):
        aot.export_generator(transformers.FSMTForConditionalGeneration(transformers.FSMTConfig(**sizes)))
    with pytest.raises(ArtifactError, match="not a generator"):
        torchkiln.load_generator(aot.export(torch.nn.ReLU(), torch.ones(2)).compile())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x if x.isfinite().all() else -x, r"(?s)branches on.*test_generation\.py"),
        (lambda x: -x if x.shape[1] == 1 else x, "runs other code for other sizes"),
        (lambda x: x.cumsum(1), "gives other logits on a cache"),
    ],
    ids=["data", "size", "past outside the cache"],
)
def test_a_model_that_one_trace_cannot_follow_is_refused(change, message):
    model = small_model("llama", num_hidden_layers=1)
    model.model.norm.register_forward_hook(lambda _module, _args, result: change(result))
    with pytest.raises(ExportError, match=message):
        aot.export_generator(model, max_length=16)
    assert {type(each) for each in model.parameters()} == {torch.nn.Parameter}
