"""Generators whose layers keep a state. conformance/generators.py has more families."""

import pytest

import torchkiln
from conformance.generators import check, expected_tokens, small_generator, small_model, some_prompts
from torchkiln.errors import ArgumentError

SIX = {"max_new_tokens": 6, "min_new_tokens": 6}


@pytest.fixture(scope="module")
def model():
    """It has a convolution, the delta rule, and attention."""
    return small_model("qwen3_5_text")


@pytest.fixture(scope="module")
def generator(model):
    return small_generator(model, max_batch=2)


def test_batches_and_chunked_prompts_give_the_tokens_of_transformers(model, generator):
    check(model, generator)


@pytest.mark.parametrize(
    "family",
    [
        "mamba2",
        *(pytest.param(each, marks=pytest.mark.long) for each in ("mamba", "falcon_h1", "lfm2", "granitemoehybrid")),
    ],
)
def test_other_kinds_of_state(family):
    model = small_model(family)
    check(model, small_generator(model))


def test_only_a_prompt_that_continues_the_last_reuses_its_state(model, generator, monkeypatch):
    lengths, step = [], generator._rows._step
    monkeypatch.setattr(generator._rows, "_step", lambda *args: lengths.append(args[0].shape[1]) or step(*args))
    first = [11, 7, 52, 7, 30]
    chat = [*first, *generator.generate([first], **SIX)[0], 40, 41]
    for prompt, read in ((chat, 3), (chat, 13), (chat[:7], 7)):
        lengths.clear()
        assert generator.generate([prompt], **SIX) == [expected_tokens(model, prompt, **SIX)]
        assert lengths[0] == read


def test_streams_may_be_interleaved_and_abandoned(model, generator):
    prompts = some_prompts(model, (4, 9, 2, 6))
    expected = [expected_tokens(model, each, **SIX) for each in prompts]
    streams = [generator.stream(each, prompt_lookup_num_tokens=4, **SIX) for each in prompts]
    assert [next(stream) for stream in streams] == [tokens[0] for tokens in expected]
    streams.pop()
    assert list(map(list, zip(*zip(*streams)))) == [tokens[1:] for tokens in expected[:-1]]


def test_a_step_that_is_interrupted_after_it_ran_is_not_run_twice(model, generator, monkeypatch):
    prompt, step = [9, 8, 7], generator._rows._step
    stream = generator.stream(prompt, **SIX)
    prompt += [next(stream), next(stream)]

    def interrupted(*args):
        step(*args)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(generator._rows, "_step", interrupted)
        next(stream)
    assert generator.generate([prompt], **SIX) == [expected_tokens(model, prompt, **SIX)]


def test_beams_take_their_states_along(model, generator):
    prompts = some_prompts(model)
    expected = [expected_tokens(model, each, num_beams=2, **SIX) for each in prompts]
    assert generator.generate(prompts, num_beams=2, **SIX) == expected


def test_a_recurrent_assistant_is_refused(generator):
    with pytest.raises(ArgumentError, match="cannot go back"):
        generator.generate([[5]], assistant_model=torchkiln.load_generator(generator.artifact))
