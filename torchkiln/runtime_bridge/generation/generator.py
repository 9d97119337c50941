"""`load_generator`, and the generator that it returns."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from torchkiln.errors import ArgumentError
from torchkiln.runtime_bridge.generation import prompts as checks
from torchkiln.runtime_bridge.generation.batch import Batch
from torchkiln.runtime_bridge.generation.description import Description
from torchkiln.runtime_bridge.generation.rows import Rows
from torchkiln.runtime_bridge.generation.sequence import Sequence
from torchkiln.runtime_bridge.generation.settings import Settings, settings_for
from torchkiln.runtime_bridge.module import LoadedModule, load


def load_generator(artifact: Any, *, threads: int | None = None) -> Generator:
    """Loads what `aot.export_generator` compiled, with a cache of its own. The arguments are those of `load`."""
    return Generator(load(artifact, threads=threads))


class Generator:
    """Continues prompts. Calls and streams may be mixed freely, also from several threads: they take turns."""

    def __init__(self, module: LoadedModule) -> None:
        self.artifact, self.threads = module.artifact, module.threads
        self._description = Description.of(module.artifact)
        self.max_length, self.max_batch = self._description.max_length, self._description.max_batch
        self._source = module["encode"].signature.inputs[0] if "encode" in module.methods else None
        self._rows, self._lock = Rows(module, self._description), threading.Lock()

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
        with self._lock:
            return self._rows.fill(self._rows.all[0], ids, source, 0, Settings.prefill_chunk_size, wanted=len(ids))

    def _run(self, sequences: list[Sequence]) -> Iterator[int]:
        batch = Batch(self._rows, self._description, sequences)
        try:
            while not batch.is_done:
                with self._lock:
                    tokens = batch.advance()
                yield from tokens
        finally:  # An abandoned stream gives up its row.
            for sequence in sequences:
                sequence.is_done = True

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
            sequences.append(Sequence(name, tokens, source, settings, self._description, seed))
        return sequences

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
