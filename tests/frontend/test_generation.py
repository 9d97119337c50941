"""Generators of small random models give transformers' tokens. conformance/generators.py has more families."""

import collections
import copy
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
from torchkiln.api.generation import export_steps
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
    return torchkiln.load_generator(export_steps(model, MAX_LENGTH, 3, reorders=True).compile(), threads=1)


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
        {"max_new_tokens": None, "max_length": 22, "forced_eos_token_id": 9, "forced_bos_token_id": 8},
        {"max_new_tokens": 20, "repetition_penalty": 0.3, "no_repeat_ngram_size": 2},
        {"max_new_tokens": 12, "eos_token_id": list(range(0, 96, 4))},
        {"max_new_tokens": 12, "eos_token_id": list(range(60)), "min_new_tokens": 5},
        {"suppress_tokens": list(range(40)), "begin_suppress_tokens": list(range(70)), "num_beams": 1},
        {"bad_words_ids": [[last] for last in range(3, 30)] + [[a, b] for a in range(30, 60) for b in range(60, 90)]},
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


def test_streams_may_be_interleaved_and_abandoned(model, generator):
    prompts = some_prompts(model, (4, 9, 2, 6, 3))
    expected = [expected_tokens(model, each, min_new_tokens=6) for each in prompts]
    streams = [generator.stream(each, min_new_tokens=6) for each in prompts]
    assert [next(stream) for stream in streams] == [tokens[0] for tokens in expected]
    streams.pop()
    generator.logits(PROMPT)
    assert list(map(list, zip(*zip(*streams)))) == [tokens[1:] for tokens in expected[:-1]]


def test_rows_can_be_reordered_for_beams(model, generator):
    run, tokens, order = torchkiln.load(generator.artifact), torch.randint(96, (3, 5)), torch.tensor([2, 0, 0])
    rows, positions, mask = torch.arange(3), torch.arange(5).repeat(3, 1), torch.ones(3, MAX_LENGTH, dtype=torch.bool)
    run.step(tokens[:, :4], rows, torch.tensor(0), positions[:, :4], mask, torch.tensor([0]))
    run.reorder(order, torch.arange(4))
    logits = run.step(tokens[order, 4:], rows, torch.tensor(4), positions[:, 4:], mask, torch.tensor([0]))
    torch.testing.assert_close(logits, model(tokens[order]).logits[:, 4:], rtol=1e-4, atol=1e-4)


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
        ([PROMPT], {"max_tokens": 4}, ArgumentError, "does not follow max_tokens"),
        ([PROMPT], {"top_p": 1.5}, ArgumentError, "top_p must be"),
        ([PROMPT], {"do_sample": True, "temperature": 0}, ArgumentError, "temperature must be"),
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
    assert generator.generate(prompts, num_beams=1) == [expected_tokens(model, each) for each in prompts]


def test_whisper_is_told_or_detects_its_language():
    model = small_model("whisper", encoder_layers=1, decoder_layers=1)
    generator = small_generator(model, max_batch=1)
    check(model, generator)
    (features,) = some_prompts(model, (1,))
    for settings in ({"language": "en"}, {"language": "french", "task": "translate"}, {"task": "transcribe"}):
        expected = expected_tokens(model, features, max_new_tokens=8, **settings)
        assert generator.generate([features.numpy()], max_new_tokens=8, **settings) == [expected]
    with pytest.raises(ArgumentError, match="language must be one of en, fr, de"):
        generator.generate([features], language="elvish")
    with pytest.raises(ArgumentError, match=r"shape \(8, 24\)"):
        generator.generate([features.T])


def test_what_cannot_be_a_generator_is_refused():
    with pytest.raises(ExportError, match="needs a transformers model"):
        aot.export_generator(torch.nn.Linear(2, 2))
    with pytest.raises(ExportError, match="has only 16 positions"):
        aot.export_generator(small_model("gpt2", n_positions=16), max_length=17)
    with pytest.raises(ArgumentError, match="max_batch must be"):
        aot.export_generator(small_model("gpt2"), max_batch=0)
    with pytest.raises(ExportError, match="Mamba"):
        aot.export_generator(transformers.MambaForCausalLM(transformers.MambaConfig(vocab_size=9, hidden_size=8)))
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
