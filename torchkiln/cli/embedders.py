"""A sentence-transformers model as a module from tokens to the vectors that its `encode` gives."""

from __future__ import annotations

import os
from typing import Any

import torch
from torch import Tensor

_TEXT_STARTS = ("", "a", "The", "1", " (")  # A prompt's last token may merge with the start of the text.


def _without_prompt(mask: Tensor, prompt_length: int) -> Tensor:
    """The library's own version of this branches on the data."""
    return mask * (mask.cumsum(1) > prompt_length)


class Embedder(torch.nn.Module):
    """`prompt` is the text that stands before each input; by default, the model's default prompt.

    If that is not empty, tokens that do not start with it are refused, since their vectors would not be `encode`'s.
    """

    def __init__(self, model: Any, prompt: str | None) -> None:
        super().__init__()
        self.model = model
        self.prompt = (model.prompts.get(model.default_prompt_name) or "") if prompt is None else prompt
        excluding = [each for each in model.modules() if getattr(each, "include_prompt", True) is False]
        for pooling in excluding:
            pooling._exclude_prompt_from_mask = _without_prompt
        self.has_fixed_prompt = bool(self.prompt or excluding)
        prompted = [model.preprocess([start], prompt=self.prompt) for start in _TEXT_STARTS] if self.prompt else []
        self.more = {name: prompted[0][name] for name in ("prompt_length",) if prompted and name in prompted[0]}
        opening = os.path.commonprefix([each["input_ids"][0].tolist() for each in prompted]) or []
        self.register_buffer("opening", torch.tensor(opening, dtype=torch.int64), persistent=False)

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, token_type_ids: Tensor | None = None
    ) -> dict[str, Tensor]:
        if len(self.opening):
            self._require_prompt(input_ids, torch.ones_like(input_ids) if attention_mask is None else attention_mask)
        given = {"input_ids": input_ids, "attention_mask": attention_mask, "token_type_ids": token_type_ids}
        features = self.model({name: tensor for name, tensor in given.items() if tensor is not None} | self.more)
        vectors = features["sentence_embedding"][..., : getattr(self.model, "truncate_dim", None)]
        if most := getattr(self.model, "max_active_dims", None):
            largest = vectors.abs().topk(min(most, vectors.shape[-1])).indices
            vectors = torch.zeros_like(vectors).scatter(-1, largest, vectors.gather(-1, largest))
        return {"sentence_embedding": vectors}

    def _require_prompt(self, tokens: Tensor, mask: Tensor) -> None:
        places = mask.argmax(1, keepdim=True) + torch.arange(len(self.opening))
        is_there = (places < tokens.shape[1]) & (
            tokens.gather(1, places.clamp(max=tokens.shape[1] - 1)) == self.opening
        )
        message = f"each text must start with the prompt {self.prompt!r}; for another, compile with --prompt"
        torch.ops.aten._assert_async.msg(is_there.all(), message)
