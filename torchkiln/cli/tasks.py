"""Describes a text classifier or embedder, so that its artifact can take text."""

from __future__ import annotations

import dataclasses
from typing import Any

from torchkiln.cli.embedders import Embedder
from torchkiln.cli.hub import SENTENCES, Pretrained
from torchkiln.common.signature import Method
from torchkiln.runtime_bridge.text import pipeline, tokenizer

_NO_LIMIT = 10**9  # A tokenizer without a limit states a far larger one.


def text_extras(source: Pretrained, method: Method) -> dict[str, Any]:
    """The entries of the metadata that `load_pipeline` reads; none if the model has no task that it knows."""
    if not hasattr(source.tokenizer, "backend_tokenizer") or not method.arguments.keys() <= pipeline.INPUTS:
        return {}
    model, theirs = source.model, source.tokenizer
    can_pad = theirs.padding_side == "right" and "attention_mask" in method.arguments
    shared = {"truncation_side": theirs.truncation_side, "padding_token": theirs.pad_token_id if can_pad else None}
    if isinstance(model, Embedder):
        prompts, fixed = dict(model.model.prompts), model.prompt if model.has_fixed_prompt else None
        length = _max_length(source, model.model.max_seq_length)
        task = pipeline.Task("embedding", "sentence_embedding", length, **shared, prompts=prompts, fixed_prompt=fixed)
        if not _tokenizes_plainly(model.model, theirs):
            return {}
    elif (name := type(model).__name__).endswith(("ForSequenceClassification", "ForTokenClassification")):
        by_token = name.endswith("ForTokenClassification")
        task = pipeline.Task(
            "token classification" if by_token else "classification",
            "logits",
            _max_length(source, theirs.model_max_length),
            **shared,
            labels=[model.config.id2label[index] for index in range(model.config.num_labels)],
            activation="softmax" if by_token else _activation(model.config),
        )
    else:
        return {}
    return {pipeline.KEY: dataclasses.asdict(task), tokenizer.KEY: tokenizer.describe_tokenizer(theirs)}


def _max_length(source: Pretrained, stated: int | None) -> int | None:
    limits = [stated, source.positions and source.positions - source.reserved_positions]
    return min((each for each in limits if each and each < _NO_LIMIT), default=None)


def _activation(config: Any) -> str:
    """What sentence-transformers applies to a cross-encoder that names it, or else transformers' pipeline."""
    named = getattr(config, "sentence_transformers", {}).get("activation_fn")
    named = str(named or getattr(config, "sbert_ce_default_activation_function", ""))
    if config.problem_type == "regression" or named.endswith("Identity"):
        return "none"
    is_each_alone = config.problem_type == "multi_label_classification" or config.num_labels == 1
    return "sigmoid" if is_each_alone or named.endswith("Sigmoid") else "softmax"


def _tokenizes_plainly(model: Any, theirs: Any) -> bool:
    """Some embedders put a text into a chat template first, or cut it at a length of their own."""
    texts = [*SENTENCES, " ".join(SENTENCES * 400)]
    plain = (theirs(text, truncation=True, max_length=model.max_seq_length).input_ids for text in texts)
    return all(model.preprocess([text])["input_ids"][0].tolist() == ids for text, ids in zip(texts, plain, strict=True))
