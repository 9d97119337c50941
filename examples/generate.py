"""Compiles a Hugging Face causal language model as `prefill` and `decode` over one key-value cache, and generates text.

python examples/generate.py "Once upon a time" --model HuggingFaceTB/SmolLM2-135M-Instruct
"""

from __future__ import annotations

import argparse
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import transformers

import torchkiln
from torchkiln import aot


class WithCache(torch.nn.Module):
    """Holds the cache in buffers, which the compiled module keeps between calls and updates in place."""

    def __init__(self, model: Any, max_length: int) -> None:
        super().__init__()
        self.model, self.max_length, self.training = model, max_length, False
        if max_length > getattr(model.config, "max_position_embeddings", max_length):
            raise ValueError(f"the model has only {model.config.max_position_embeddings} positions")
        with torch.no_grad():
            layers = model(torch.zeros(1, 1, dtype=torch.int64), use_cache=True).cache.layers
        if any(layer.is_sliding for layer in layers):
            raise ValueError("this example does not handle sliding-window attention")
        self.register_buffer("length", torch.tensor(0))
        for index, layer in enumerate(layers):
            for name, sample in (("keys", layer.keys), ("values", layer.values)):
                self.register_buffer(
                    f"{name}{index}", sample.new_zeros(1, sample.shape[1], max_length, sample.shape[3])
                )

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        """Appends `tokens` to the cache, and gives the logits of the next one."""
        cache = transformers.StaticCache(self.model.config, self.max_length)
        for index, layer in enumerate(cache.layers):
            keys, values = self.get_buffer(f"keys{index}"), self.get_buffer(f"values{index}")
            layer.lazy_initialization(keys, values)
            layer.keys, layer.values, layer.cumulative_length = keys, values, self.length.clone()
        logits = self.model(tokens, cache=cache, use_cache=True, logits_to_keep=1).logits
        self.length += tokens.shape[1]
        return logits[0, -1]


def export_generator(model: Any, max_length: int) -> aot.ExportOutput:
    programs = aot.FxProgramsBuilder(WithCache(model, max_length))
    prompt = torch.zeros(1, min(16, max_length // 2), dtype=torch.int64)

    @programs.export_program(args=(prompt,), dynamic_shapes=({1: torch.export.Dim.DYNAMIC(max=max_length)},))
    def prefill(root: WithCache, tokens: torch.Tensor) -> torch.Tensor:
        root.length.zero_()
        return root(tokens)

    @programs.export_program(args=(prompt[:, :1],))
    def decode(root: WithCache, token: torch.Tensor) -> torch.Tensor:
        return root(token)

    return aot.export(programs)


def generate(run: Any, prompt: Sequence[int], count: int, stop: Collection[int] = ()) -> Iterator[int]:
    """Yields up to `count` tokens, each the likeliest. Running past the cache's end raises an IndexError."""
    method, tokens = run.prefill, list(prompt)
    for _ in range(count):
        token = int(method(np.array([tokens], dtype=np.int64)).argmax())
        yield token
        if token in stop:
            return
        method, tokens = run.decode, [token]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The best way to learn a language is")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on Hugging Face, or a folder")
    parser.add_argument("--tokens", type=int, default=40, help="how many to generate at most")
    options = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    prompt = tokenizer(options.prompt).input_ids
    if not prompt:
        parser.error("the prompt is empty")
    print("compiling...", flush=True)
    run = torchkiln.load(export_generator(model, max(len(prompt) + options.tokens, 8)).compile())
    print(tokenizer.decode([*prompt, *generate(run, prompt, options.tokens, {tokenizer.eos_token_id})]))


if __name__ == "__main__":
    main()
