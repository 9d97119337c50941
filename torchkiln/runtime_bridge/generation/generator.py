"""`load_generator`, and the generator that it returns."""

from __future__ import annotations

import functools
import threading
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from torchkiln.errors import ArgumentError
from torchkiln.runtime_bridge.generation import beams
from torchkiln.runtime_bridge.generation import prompts as checks
from torchkiln.runtime_bridge.generation.batch import Batch
from torchkiln.runtime_bridge.generation.description import Description
from torchkiln.runtime_bridge.generation.drafts import Assistant, Drafter, PromptLookup
from torchkiln.runtime_bridge.generation.reply import Reply
from torchkiln.runtime_bridge.generation.rows import Rows, are_finite
from torchkiln.runtime_bridge.generation.sequence import Sequence, not_finite
from torchkiln.runtime_bridge.generation.settings import Settings, is_setting, settings_for
from torchkiln.runtime_bridge.module import LoadedModule, load
from torchkiln.runtime_bridge.text.guides import Schema, SchemaVocabulary, StopStrings
from torchkiln.runtime_bridge.text.tokenizer import Text

_VOCABULARY_PADDING = 0.01  # Models that share a tokenizer may pad their tables by up to this share.


def load_generator(artifact: Any, *, threads: int | None = None, verify: bool | None = None) -> Generator:
    """Loads what `aot.export_generator` compiled, with a cache of its own. The arguments are those of `load`."""
    return Generator(load(artifact, threads=threads, verify=verify))


class Generator:
    """Continues prompts. Calls and streams may be mixed freely, also from several threads: they take turns."""

    def __init__(self, module: LoadedModule) -> None:
        self.artifact, self.threads = module.artifact, module.threads
        self._description = Description.of(module.artifact)
        self.max_length, self.max_batch = self._description.max_length, self._description.max_batch
        self._source = module["encode"].signature.inputs[0] if "encode" in module.methods else None
        self._rows, self._lock = Rows(module, self._description), threading.Lock()
        self._schema_vocabularies: dict[tuple[int, ...], SchemaVocabulary] = {}  # by stop tokens

    @functools.cached_property
    def _text(self) -> Text:
        return Text(self.artifact)

    @property
    def has_chat_template(self) -> bool:
        return self._text.has_chat_template

    def chat(self, messages: Any, *, stream: bool = False, **keywords: Any) -> Reply:
        """Answers `messages`. The keywords are the settings of `generate`, and the template's options, such as `tools`.

        With `stream`, the reply is made as it is read.
        """
        options = dict(keywords.pop("chat_template_kwargs", None) or {})
        known = self._text.template((keywords | options).get("tools") is not None).options
        options |= {name: keywords.pop(name) for name in list(keywords) if name in known and not is_setting(name)}
        return self._reply(self._text.encode_chat(messages, self.max_length, **options), [], stream, keywords)

    def complete(self, text: Any, *, stream: bool = False, **settings: Any) -> Reply:
        """Continues `text`, or answers it if the model has an encoder. A model of sound or pictures takes features."""
        if self._source is not None and self._source.dtype != "int64":
            return self._reply(text, [], stream, settings)
        tokens = self._text.encode(text, self.max_length)
        return self._reply(tokens, tokens if self._source is None else [], stream, settings)

    def _reply(self, prompt: Any, before: list[int], stream: bool, settings: dict[str, Any]) -> Reply:
        """`before` are the tokens whose text the reply continues. Unless a length is set, it may fill the cache."""
        skips = bool(settings.pop("skip_special_tokens", True))
        given = self._description.defaults | settings
        if given.get("max_new_tokens") is None and given.get("max_length") is None:
            settings = settings | {"max_new_tokens": self.max_length}
        (sequence,) = self._sequences({"the prompt": prompt}, settings)
        if strings := sequence.settings.stop_strings:
            sequence.stops = StopStrings(self._text, strings, before, from_prompt=False)
        reply = Reply(sequence, self._text.decode(self._run([sequence], warns=False), before, skips))
        if not stream:
            str(reply)
        return reply

    def generate(self, prompts: Iterable[Any], **settings: Any) -> list[list[int]]:
        """The new token ids of each prompt. The keywords are transformers', and `seed`."""
        if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable):
            raise ArgumentError(f"generate takes a list of prompts, each of token ids, not a {type(prompts).__name__}")
        sequences = self._sequences({f"prompts[{index}]": each for index, each in enumerate(prompts)}, settings)
        for _ in self._run(sequences):
            pass
        return [sequence.new_tokens for sequence in sequences]

    def stream(self, prompt: Any, **settings: Any) -> Iterator[int]:
        """Yields the new token ids of one prompt, each as soon as it is chosen."""
        return self._run(self._sequences({"the prompt": prompt}, settings))

    def logits(self, tokens: Any, *, decoder_input_ids: Any = None) -> np.ndarray:
        """[positions, vocabulary]: the scores of the token after each of `tokens`, or of `decoder_input_ids`."""
        if (decoder_input_ids is None) != (self._source is None):
            raise ArgumentError("logits takes decoder_input_ids for an encoder-decoder, and for no other model")
        source = self._checked_source("the encoder's input", tokens)
        name, given = ("tokens", tokens) if source is None else ("decoder_input_ids", decoder_input_ids)
        ids = self._checked_tokens(name, given)
        arguments = self._rows.all[0], ids, source, 0, Settings.prefill_chunk_size, len(ids)
        with self._lock:
            if are_finite(logits := self._rows.fill(*arguments)):
                return logits
            self._rows.wipe()  # The cause may be what an earlier prompt left behind.
            if are_finite(logits := self._rows.fill(*arguments)):
                return logits
        raise not_finite(f"for these {name}", self._description.has_f16_cache)

    def _run(self, sequences: list[Sequence], warns: bool = True) -> Iterator[int]:
        try:
            has_beams = sequences and sequences[0].settings.num_beams > 1
            yield from self._search(sequences) if has_beams else self._extend(sequences)
        finally:  # An abandoned stream gives up its row.
            for sequence in sequences:
                sequence.is_done = True
        if warns and (cut := next((each for each in sequences if each.is_cut_short), None)):
            warnings.warn(
                f"{cut.name} got only {len(cut.new_tokens)} new tokens, as the generator was exported with "
                f"max_length={self.max_length}",
                stacklevel=3,
            )

    def _extend(self, sequences: list[Sequence]) -> Iterator[int]:
        batch = Batch(self._rows, self._description, sequences)
        while not batch.is_done:
            draft = batch.draft()  # An assistant takes its own lock, so ours is not held.
            with self._lock:
                tokens = batch.advance(draft)
            yield from tokens

    def _search(self, sequences: list[Sequence]) -> Iterator[int]:
        """No token is certain before a search ends."""
        for sequence in (each for each in sequences if not each.is_done):
            with self._lock:
                beams.search(self._rows, self._description, sequence)
            yield from sequence.new_tokens

    def _sequences(self, prompts: dict[str, Any], keywords: dict[str, Any]) -> list[Sequence]:
        settings = settings_for(self._description, keywords)
        languages = settings.language if isinstance(settings.language, tuple) else [settings.language] * len(prompts)
        if len(languages) != len(prompts):
            raise ArgumentError(f"language lists {len(languages)} languages, for {len(prompts)} prompts")
        seeds = np.random.SeedSequence(settings.seed).spawn(len(prompts))
        sequences = []
        for (name, prompt), language, seed in zip(prompts.items(), languages, seeds, strict=True):
            if (source := self._checked_source(name, prompt)) is None:
                tokens = self._checked_tokens(name, prompt)
            else:
                tokens = checks.first_tokens(settings, self._description.speech, language)
                self._checked_tokens("decoder_start_token_id", tokens[:1])
                name = f"the decoder's start for {name}"
            sequences.append(sequence := Sequence(name, tokens, source, settings, self._description, seed))
            sequence.drafter = self._drafter(settings, source)
            if settings.stop_strings:
                sequence.stops = StopStrings(self._text, settings.stop_strings, tokens * (source is None), True)
            if settings.json_schema is not None:
                sequence.schema = Schema(self._schema_vocabulary(settings.eos_token_id), settings.json_schema)
        return sequences

    def _schema_vocabulary(self, stops: tuple[int, ...]) -> SchemaVocabulary:
        if stops not in self._schema_vocabularies:
            self._schema_vocabularies[stops] = SchemaVocabulary(self._text, self._description.vocabulary, stops)
        return self._schema_vocabularies[stops]

    def _drafter(self, settings: Settings, source: np.ndarray | None) -> Drafter | None:
        """A recurrent state could not go back after a wrong guess, so such a model takes a token at a time."""
        description, assistant = self._description, settings.assistant_model
        if assistant is not None:
            self._check_assistant(assistant)
        if description.is_recurrent:
            return None
        if settings.prompt_lookup_num_tokens:
            shares_tokens = description.source_vocabulary == description.vocabulary
            quoted = source.tolist() if source is not None and shares_tokens else []
            return PromptLookup(settings.prompt_lookup_num_tokens, settings.max_matching_ngram_size, quoted)
        if assistant is None:
            return None
        guess = functools.partial(assistant._likeliest, source, description.vocabulary)
        return Assistant(guess, settings.num_assistant_tokens)

    def _check_assistant(self, assistant: Any) -> None:
        if not isinstance(assistant, Generator) or assistant is self:
            given = "this generator itself" if assistant is self else f"a {type(assistant).__name__}"
            raise ArgumentError(f"assistant_model must be another generator from load_generator, not {given}")
        ours, theirs = self._description, assistant._description
        if abs(theirs.vocabulary - ours.vocabulary) > _VOCABULARY_PADDING * ours.vocabulary:
            raise ArgumentError(
                f"assistant_model must share the model's tokenizer, but it has {theirs.vocabulary} tokens, "
                f"and the model {ours.vocabulary}"
            )
        if theirs.is_recurrent:
            raise ArgumentError("assistant_model has recurrent layers, which cannot go back after a wrong guess")
        inputs = [each._source and (each._source.dtype, each._source.shape[2:]) for each in (self, assistant)]
        if inputs[0] != inputs[1] or theirs.source_vocabulary < ours.source_vocabulary:
            raise ArgumentError("assistant_model must have an encoder with the model's input, or none if it has none")

    def _likeliest(self, source: np.ndarray | None, vocabulary: int, tokens: list[int], count: int) -> list[int]:
        """As an assistant: up to `count` tokens, below `vocabulary`, that follow `tokens`."""
        source_length = len(source) if source is not None and source.ndim == 1 else 0
        if max(len(tokens) + count, source_length) > self.max_length or max(tokens) >= self._description.vocabulary:
            return []
        with self._lock:
            row = max(self._rows.all, key=lambda row: (row.is_idle, row.reusable(tokens, source)))
            guesses = [
                int(self._rows.fill(row, tokens, source, 0, Settings.prefill_chunk_size)[0, :vocabulary].argmax())
            ]
            while len(guesses) < count:
                guesses.append(int(self._rows.append([row], [guesses[-1:]])[0, 0, :vocabulary].argmax()))
        return guesses

    def _checked_tokens(self, name: str, tokens: Any) -> list[int]:
        return checks.checked_tokens(name, tokens, self._description.vocabulary, self.max_length)

    def _checked_source(self, name: str, prompt: Any) -> np.ndarray | None:
        if self._source is None:
            return None
        if self._source.dtype == "int64":
            vocabulary = self._description.source_vocabulary
            return np.array(checks.checked_tokens(name, prompt, vocabulary, self.max_length), np.int64)
        return checks.checked_features(name, prompt, self._source.shape[1:])

    def __reduce__(self) -> tuple[Any, ...]:
        """The cache only saves time, so a copy starts without it."""
        return _reload, (self.artifact, self.threads)

    def __repr__(self) -> str:
        return f"<torchkiln generator, max_length={self.max_length}, max_batch={self.max_batch}>"


def _reload(artifact: Any, threads: int) -> Generator:
    return load_generator(artifact, threads=threads)
