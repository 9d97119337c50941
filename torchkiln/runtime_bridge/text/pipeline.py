"""`load_pipeline`: texts in, and vectors or labels out."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from torchkiln.errors import ArgumentError, ArtifactError
from torchkiln.runtime_bridge.module import LoadedModule, load
from torchkiln.runtime_bridge.text.tokenizer import Text, checked_text
from torchkiln.runtime_bridge.weights import Weights

KEY = "pipeline"  # among the metadata's extras
_VERSION = 1
_FIELDS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}  # of an encoding
INPUTS = frozenset(_FIELDS)


@dataclass(frozen=True)
class Task:
    """How texts become a model's inputs, and what its result means."""

    kind: str  # "embedding", "classification" or "token classification"
    result: str  # the name of the model's result that it reads
    max_length: int | None  # tokens, to which a text is cut
    truncation_side: str
    padding_token: int | None  # None if padding would change a result, so that only equal lengths share a call
    labels: list[str] = field(default_factory=list)
    activation: str = "none"  # or "softmax" or "sigmoid"
    prompts: dict[str, str] = field(default_factory=dict)  # by name
    fixed_prompt: str | None = None  # the one that the model was compiled for, if it takes no other
    version: int = _VERSION


def load_pipeline(
    artifact: Any, *, threads: int | None = None, weights: Weights | None = None, verify: bool | None = None
) -> Pipeline:
    """Loads what `torchkiln compile` made of a text classifier or embedder. The arguments are those of `load`."""
    return Pipeline(load(artifact, threads=threads, weights=weights, verify=verify))


class Tokenization:
    """Encodes texts as `task` says."""

    def __init__(self, text: Text, task: Task) -> None:
        self._text, self._task, self._tokenizer = text, task, text.new_tokenizer()
        if task.max_length is not None:
            self._tokenizer.enable_truncation(task.max_length, direction=task.truncation_side)

    def __call__(self, name: str, item: Any, prompt: str = "") -> Any:
        """`item` is a text or a pair of texts."""
        is_pair = isinstance(item, tuple | list) and len(item) == 2
        first, *second = (checked_text(name, each) for each in (item if is_pair else [item]))
        texts, task = [prompt + first, *second], self._task
        if task.max_length is not None:  # Encoding all of a huge text would take minutes.
            texts = [self._text.part_beyond(x, task.max_length, task.truncation_side == "left") or x for x in texts]
        return self._tokenizer.encode(*texts)


class Pipeline:
    """A compiled classifier or embedder with its tokenizer."""

    def __init__(self, module: LoadedModule) -> None:
        artifact = module.artifact
        if (stored := artifact.metadata.extras.get(KEY)) is None:
            is_generator = "generator" in artifact.metadata.extras
            raise ArtifactError(
                f"{artifact.name} is a generator: use load_generator, or `torchkiln generate`"
                if is_generator
                else f"{artifact.name} takes no text. `torchkiln compile` makes one that does of a classifier from "
                "transformers, or of a sentence-transformers model without a chat template, if it has its tokenizer"
            )
        if stored["version"] > _VERSION:
            raise ArtifactError(f"{artifact.name} is a pipeline from a newer torchkiln; upgrade, or compile it again")
        self.module, self.task = module, Task(**stored)
        self._encode = Tokenization(Text(artifact), self.task)

    def __call__(
        self,
        texts: Any,
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        all_labels: bool = False,
        batch_size: int = 32,
    ) -> Any:
        """A result for one text, or for each of a list of texts or of pairs.

        An embedder gives an array of vectors. A classifier gives `{"label": ..., "score": ...}` for each text, or
        with `all_labels` a list of such, best first. A token classifier gives a list of the labelled tokens.
        """
        if not isinstance(texts, Iterable) or isinstance(texts, bytes | dict):
            raise ArgumentError(f"texts must be a string or a list of strings or pairs, not a {type(texts).__name__}")
        if type(batch_size) is not int or batch_size < 1:
            raise ArgumentError(f"batch_size must be a whole number of at least 1, not {batch_size!r}")
        lead, items = self._prompt(prompt, prompt_name), [texts] if isinstance(texts, str) else texts
        encodings = [self._encode(f"texts[{index}]", item, lead) for index, item in enumerate(items)]
        if empty := [index for index, each in enumerate(encodings) if not len(each)]:
            raise ArgumentError(f"texts[{empty[0]}] has no tokens")
        by_index = dict(itertools.chain.from_iterable(self._results(encodings, batch_size)))
        results: Any = [by_index[index] for index in range(len(encodings))]
        if self.task.kind == "embedding":
            width = self.module["main"].signature.outputs[0].shape[-1]
            results = np.array(results, np.float32).reshape(-1, int(width))
        elif self.task.kind == "classification":
            results = [self._ranked(each) if all_labels else self._ranked(each)[0] for each in results]
        else:
            results = list(map(self._labelled_tokens, encodings, results))
        return results[0] if isinstance(texts, str) else results

    def _prompt(self, prompt: str | None, name: str | None) -> str:
        task = self.task
        if name is not None and (prompt is not None or name not in task.prompts):
            raise ArgumentError(f"prompt_name must be one of {list(task.prompts)}, without a prompt; it is {name!r}")
        prompt = prompt if name is None else task.prompts[name]
        if prompt is None:
            return task.fixed_prompt or ""
        if task.fixed_prompt not in (None, checked_text("prompt", prompt)):
            raise ArgumentError(
                f"this model was compiled for the prompt {task.fixed_prompt!r}; compile it with --prompt {prompt!r}"
            )
        return prompt

    def _results(self, encodings: list[Any], batch_size: int) -> Iterator[Iterable[tuple[int, np.ndarray]]]:
        """Texts of like length share a call, so that little of it is padding."""
        order = sorted(range(len(encodings)), key=lambda index: len(encodings[index]))
        padding, names = self.task.padding_token, self.module["main"].signature.arguments
        for _, group in itertools.groupby(order, lambda index: padding is None and len(encodings[index])):
            while batch := list(itertools.islice(group, batch_size)):
                inputs = {name: np.zeros((len(batch), len(encodings[batch[-1]])), np.int64) for name in names}
                inputs["input_ids"][:] = padding or 0
                for (row, index), name in itertools.product(enumerate(batch), names):
                    inputs[name][row, : len(encodings[index])] = getattr(encodings[index], _FIELDS[name])
                yield zip(batch, self.module(**inputs)[self.task.result], strict=True)

    def _ranked(self, logits: np.ndarray) -> list[dict[str, Any]]:
        scores = logits.astype(np.float64)
        if self.task.activation == "softmax":
            scores = np.exp(scores - np.logaddexp.reduce(scores))
        elif self.task.activation == "sigmoid":
            scores = np.exp(-np.logaddexp(0, -scores))
        return [
            {"label": self.task.labels[at], "score": float(scores[at])} for at in np.argsort(-logits, kind="stable")
        ]

    def _labelled_tokens(self, encoding: Any, logits: np.ndarray) -> list[dict[str, Any]]:
        tokens = zip(encoding.tokens, encoding.offsets, encoding.special_tokens_mask, logits)
        return [
            {"token": token, "start": start, "end": end, **self._ranked(scores)[0]}
            for token, (start, end), is_special, scores in tokens
            if not is_special
        ]

    def __reduce__(self) -> tuple[Any, ...]:
        return Pipeline, (self.module,)

    def __repr__(self) -> str:
        return f"<torchkiln pipeline for {self.task.kind}>"
