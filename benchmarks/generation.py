"""Generation against ONNX Runtime GenAI, llama.cpp and CTranslate2: speed, batches, faithfulness, speech.

python -m benchmarks.generation --models smollm2-135m --bits 4 --prompts 32,512 --parts speed
"""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import click
import numpy as np
import torch
import transformers

from benchmarks import decoders, encoder_decoders, report
from benchmarks.decoders import ENGINES, OURS, Decoder, Job
from benchmarks.turns import median_milliseconds
from torchkiln.runtime_bridge.cpu import default_threads

MODELS = {"smollm2-135m": "HuggingFaceTB/SmolLM2-135M-Instruct", "smollm2-360m": "HuggingFaceTB/SmolLM2-360M-Instruct"}
PARTS = ("speed", "batch", "divergence")
_NEW_TOKENS, _BATCH, _PROSE_TOKENS = 48, 8, 1024


@dataclass
class Plan:
    threads: int
    rounds: int
    models: Sequence[str] = (*MODELS, *encoder_decoders.MODELS)
    bits: Sequence[int] = (4, 8)
    prompts: Sequence[int] = (32, 512, 1500)
    parts: Sequence[str] = PARTS
    folder: Path = Path("build/bench")
    reuse: bool = False
    random: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))

    def job(self, model: str) -> Job:
        return Job((MODELS | encoder_decoders.MODELS)[model], self.folder / model, self.threads, self.reuse)

    def prompt(self, length: int) -> list[int]:
        """New tokens each time, so that no engine reuses its cache."""
        return self.random.integers(100, 20_000, length).tolist()


def _bandwidth() -> float:
    """Bytes a second that the threads read from memory."""
    values = torch.ones(1 << 27)
    return 1e3 * values.nbytes / median_milliseconds({"sum": values.sum}, 3)["sum"]


def _speed(plan: Plan, job: Job, engines: dict[str, Decoder], bandwidth: float) -> Iterator[tuple[list[str], Any]]:
    """Rows, each with our time over the fastest peer's in prefill and in decode."""
    config = transformers.AutoConfig.from_pretrained(job.name)
    cached_bytes = 2 * 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim  # f16, a token
    for decoder in engines.values():
        decoder.rates(plan.prompt(8), _NEW_TOKENS)
    for length in plan.prompts:
        turns = [
            [decoder.rates(plan.prompt(length), _NEW_TOKENS) for decoder in engines.values()]
            for _ in range(plan.rounds)
        ]
        *peers, ours = rates = np.median(turns, axis=0)
        ratios = np.max(peers, axis=0) / ours
        share = ours[1] * (engines[OURS].size + cached_bytes * (length + _NEW_TOKENS // 2)) / bandwidth
        cells = [f"{prefill:.0f} / {decode:.0f}" for prefill, decode in rates]
        yield [str(length), *cells, f"{ratios[0]:.2f} / {ratios[1]:.2f}", f"{share:.0%}"], ratios


def _batch(plan: Plan, job: Job, bits: int, single: Decoder) -> list[str]:
    generator = decoders.our_generator(job, bits, _BATCH)[1]
    calls = {
        "one": lambda: list(single.stream(plan.prompt(32), _NEW_TOKENS)),
        "all": lambda: generator.generate([plan.prompt(32) for _ in range(_BATCH)], **decoders.exactly(_NEW_TOKENS)),
    }
    one, together = (1e3 * _NEW_TOKENS / each for each in median_milliseconds(calls, plan.rounds).values())
    return [f"{one:.0f}", f"{_BATCH * together:.0f}", f"{_BATCH * together / one:.2f}"]


def _divergence(job: Job, engines: dict[str, Decoder]) -> Iterator[list[str]]:
    prose = " ".join((topics["objects"] + topics["execmodel"]).split())
    tokens = transformers.AutoTokenizer.from_pretrained(job.name)(prose).input_ids[:_PROSE_TOKENS]
    with torch.no_grad():
        expected = job.model(torch.tensor([tokens])).logits[0].log_softmax(-1)
    for name, decoder in engines.items():
        found = torch.from_numpy(decoder.logits(tokens)).log_softmax(-1)
        yield [name, f"{decoder.size / 1e6:.0f}", f"{(expected.exp() * (expected - found)).sum(-1).mean():.4f}"]


def _tables(plan: Plan) -> Iterator[str]:
    bandwidth, ratios, batches, divergences = _bandwidth(), [], [], []
    for bits in plan.bits:
        speeds = []
        for model in (model for model in plan.models if model in MODELS):
            job = plan.job(model)
            engines = {name: load(job) for name, load in ENGINES[bits].items()}
            for row, pair in _speed(plan, job, engines, bandwidth) if "speed" in plan.parts else ():
                speeds.append([model, *row])
                ratios += list(pair)
            if "batch" in plan.parts:
                batches.append([model, bits, *_batch(plan, job, bits, engines[OURS])])
            if "divergence" in plan.parts:
                closest = {"llama.cpp IQ4_NL": decoders.llama_cpp(job, "IQ4_NL")} if bits == 4 else {}
                divergences += [[model, bits, *row] for row in _divergence(job, closest | engines)]
        if speeds:
            header = [f"{bits} bits", "prompt", *ENGINES[bits], "our time over the fastest's", "of bandwidth"]
            yield report.table(header, speeds)
    if ratios:
        yield (
            f"Tokens a second, prefill / decode, for {_NEW_TOKENS} greedy tokens with a cache of "
            f"{decoders.CACHE_LENGTH:,}. Our time over the fastest peer's is {statistics.geometric_mean(ratios):.2f} "
            f"in geometric mean, and at worst {max(ratios):.2f}. The last column is the weights and cache that our "
            f"decode reads, over the {bandwidth / 1e9:.1f} GB/s of a large sum."
        )
    if batches:
        yield report.table(["New tokens a second", "bits", "1 prompt of 32", f"{_BATCH} prompts", "gain"], batches)
    if divergences:
        yield report.table(["Model", "bits", "engine", "MB", "KL divergence"], divergences)
        yield f"The mean divergence from the f32 model, over {_PROSE_TOKENS:,} tokens of Python's language reference."
    if names := [model for model in plan.models if model in encoder_decoders.MODELS]:
        rows = [encoder_decoders.row(name, plan.job(name), plan.rounds) for name in names]
        yield report.table(encoder_decoders.HEADER, rows)
    yield report.machine(plan.threads, ["onnxruntime-genai", "llama-cpp-python", "ctranslate2"])


def measure(threads: int, rounds: int, names: Sequence[str] = ()) -> str:
    torch.set_num_threads(threads)
    return "\n\n".join(_tables(Plan(threads, max(rounds // 3, 1), names or Plan.models)))


def _listed(kind: Any) -> Any:
    return lambda _context, _parameter, text: [kind(each) for each in text.split(",")]


@click.command()
@click.option("--models", default=",".join(Plan.models), callback=_listed(click.Choice(Plan.models)))
@click.option("--bits", default="4,8", callback=_listed(click.Choice(Plan.bits)))
@click.option("--prompts", default="32,512,1500", callback=_listed(click.IntRange(1, 2000)))
@click.option("--parts", default=",".join(PARTS), callback=_listed(click.Choice(PARTS)))
@click.option("--threads", type=click.IntRange(1), default=default_threads)
@click.option("--rounds", type=click.IntRange(1), default=3)
@click.option("--folder", type=click.Path(path_type=Path), default=Plan.folder, help="Where converted models are kept.")
@click.option("--reuse", is_flag=True, help="Use our artifacts from the last run, without compiling again.")
@click.option("--publish", is_flag=True, help="Write the tables into the manual.")
def main(publish: bool, **options: Any) -> None:
    """Measures a part of the generation suite, and prints each table when it is ready."""
    torch.set_num_threads(options["threads"])
    tables = []
    for table in _tables(Plan(**options)):
        click.echo(f"{table}\n")
        tables.append(table)
    if publish:
        report.publish("generation", "\n\n".join(tables))


if __name__ == "__main__":
    main()
