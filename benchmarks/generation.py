"""Greedy generation with `prefill` and `decode` against transformers' `generate`."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import transformers

import torchkiln
from benchmarks import report
from benchmarks.turns import median_milliseconds
from examples.generate import export_generator, generate

MODELS = {"distilgpt2": "distilbert/distilgpt2", "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct"}
PROMPT = "The best way to learn a new language, according to people who speak several, is"
TOKENS = 32
CACHE_LENGTH = 128


def _row(name: str, threads: int, rounds: int) -> list[str]:
    prompt = transformers.AutoTokenizer.from_pretrained(MODELS[name])(PROMPT).input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(MODELS[name], dtype=torch.float32)
    model.generation_config.eos_token_id = None  # so that both make all their tokens
    run = torchkiln.load(export_generator(model, CACHE_LENGTH).compile(), threads=threads)

    def eager() -> list[int]:
        tokens = torch.tensor([prompt])
        made = model.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=TOKENS, do_sample=False)
        return made[0, len(prompt) :].tolist()

    def compiled() -> list[int]:
        return list(generate(run, prompt, TOKENS))

    if compiled() != eager():
        raise RuntimeError(f"{name} generates {compiled()}, but transformers generates {eager()}")
    times = median_milliseconds({"eager": eager, "ours": compiled}, rounds)
    theirs, ours = (1e3 * TOKENS / each for each in times.values())
    return [name, f"{theirs:.1f}", f"{ours:.1f}", f"{ours / theirs:.2f}"]


def measure(threads: int, rounds: int, names: Sequence[str] = ()) -> str:
    torch.set_num_threads(threads)
    rows = [_row(name, threads, max(rounds // 4, 1)) for name in names or MODELS]
    table = report.table(["Tokens a second", "transformers", "torchkiln", "speed-up"], rows)
    method = f"The same {TOKENS} greedy tokens from both, in f32, prefill included, with a cache of {CACHE_LENGTH}."
    return f"{table}\n\n{method} {report.machine(threads, ['torch', 'transformers'])}"
