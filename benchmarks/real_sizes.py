"""Generation at real sizes, at 4 bits and with random weights: a dense model, a hybrid and a mixture of experts.

python -m benchmarks.real_sizes --models hybrid --prompts 32,512 --reuse
"""

from __future__ import annotations

import importlib.util
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import click
import numpy as np
import transformers

import torchkiln
from benchmarks import checkpoints, decoders, report
from benchmarks.decoders import OURS, Decoder, Job
from torchkiln.runtime_bridge.cpu import default_threads

_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"  # ONNX Runtime's builder wants one.
_NEW_TOKENS, _CACHE_LENGTH, _PROMPTS = 24, 4352, (32, 512, 4096)
_FAR_BEHIND = 1.25  # A peer that takes this many times another's time, in both prefill and decode, gets no second turn.
_LEAST_AGREEMENT = 0.5  # Random weights rounded to 4 bits in two ways still give logits that correlate far more.

_SHARED = {"num_hidden_layers": 16, "num_key_value_heads": 8, "tie_word_embeddings": True}
_LFM2 = _SHARED | {
    "hidden_size": 1024,
    "num_attention_heads": 16,
    "layer_types": ["full_attention" if layer in (2, 5, 8, 10, 12, 14) else "conv" for layer in range(16)],
}
MODELS: dict[str, Callable[[], transformers.PreTrainedConfig]] = {
    # Llama 3.2 1B, LFM2-350M, and LFM2-8B-A1B at that one's width and depth.
    "dense": partial(
        transformers.LlamaConfig,
        vocab_size=128256,
        hidden_size=2048,
        intermediate_size=8192,
        max_position_embeddings=8192,
        **_SHARED,
    ),
    "hybrid": partial(transformers.Lfm2Config, intermediate_size=4608, block_auto_adjust_ff_dim=False, **_LFM2),
    "experts": partial(transformers.Lfm2MoeConfig, intermediate_size=3584, moe_intermediate_size=896, **_LFM2),
}


def _job(model: str, folder: Path, threads: int, reuse: bool) -> Job:
    def write(path: Path) -> None:
        path.mkdir()
        checkpoints.write_checkpoint(path, MODELS[model]())
        transformers.AutoTokenizer.from_pretrained(_TOKENIZER).save_pretrained(path)

    job = Job(str(folder / model / "checkpoint"), folder / model, threads, reuse, cache_length=_CACHE_LENGTH)
    job.made("checkpoint", write)
    return job


def _ours(job: Job) -> Decoder:
    command = [sys.executable, "-m", "torchkiln", "compile", job.name, "--quantize", "weight_int4", "--no-cache"]
    command += ["--max-length", str(job.cache_length), "-o"]
    path = job.made("int4.vmfb", lambda path: subprocess.run([*command, path], check=True), again=not job.reuse)
    generator = torchkiln.load_generator(path, threads=job.threads)
    return Decoder(path, lambda prompt, count: generator.stream(prompt, **decoders.exactly(count)), generator.logits)


PEERS: dict[str, Callable[[Job], Decoder]] = {
    "onnxruntime-genai": partial(decoders.onnxruntime_genai, all_logits=False),
    "llama.cpp Q4_0": partial(decoders.llama_cpp, kind="Q4_0"),
    "openvino-genai": decoders.openvino_genai,
}


def _engines(job: Job, model: str) -> dict[str, Decoder]:
    """Those that take the model. Each that gives logits must have been given the same one."""
    has_openvino = model == "dense" and importlib.util.find_spec("openvino_genai")
    engines = {name: load(job) for name, load in PEERS.items() if name != "openvino-genai" or has_openvino}
    engines[OURS] = _ours(job)
    last = {name: each.logits(list(range(100, 108)))[-1] for name, each in engines.items() if each.logits}
    for name, logits in last.items():
        if (agreement := np.corrcoef(logits, last[OURS])[0, 1]) < _LEAST_AGREEMENT:
            raise RuntimeError(f"{name} runs another model: its logits correlate with ours by {agreement:.2f}")
    return engines


def _medians(engines: dict[str, Decoder], length: int, rounds: int) -> dict[str, np.ndarray]:
    random, turns = np.random.default_rng(), {name: list[tuple[float, float]]() for name in engines}
    racing = list(engines)
    for _ in range(rounds):
        for name in racing:
            turns[name].append(engines[name].rates(random.integers(100, 20_000, length).tolist(), _NEW_TOKENS))
        medians = {name: np.median(rates, axis=0) for name, rates in turns.items()}
        best = np.max([rates for name, rates in medians.items() if name != OURS], axis=0)
        racing = [name for name in racing if name == OURS or (best < _FAR_BEHIND * medians[name]).any()]
    return medians


def _rows(job: Job, model: str, prompts: Sequence[int], rounds: int) -> Iterator[tuple[list[str], np.ndarray]]:
    engines = _engines(job, model)
    for engine in engines.values():
        engine.rates(list(range(200, 208)), 4)
    for length in prompts:
        rates = _medians(engines, length, rounds)
        ratios = np.max([each for name, each in rates.items() if name != OURS], axis=0) / rates[OURS]
        cells = ["{:.0f} / {:.1f}".format(*rates[name]) if name in rates else "" for name in (*PEERS, OURS)]
        click.echo(row := [model, str(length), *cells, "{:.2f} / {:.2f}".format(*ratios)], err=True)
        yield row, ratios


def measure(
    threads: int,
    rounds: int,
    names: Sequence[str] = (),
    prompts: Sequence[int] = _PROMPTS,
    folder: Path = Path("build/bench"),
    reuse: bool = False,
) -> str:
    turns = max(rounds // 3, 3)
    results = [
        each for model in names or MODELS for each in _rows(_job(model, folder, threads, reuse), model, prompts, turns)
    ]
    ratios = np.concatenate([ratios for _, ratios in results])
    header = ["Tokens a second", "prompt", *PEERS, OURS, "our time over the fastest's"]
    packages = ["onnxruntime-genai", "llama-cpp-python", *["openvino-genai"] * any(row[4] for row, _ in results)]
    return (
        f"{report.table(header, [row for row, _ in results])}\n\n"
        f"Prefill / decode of {_NEW_TOKENS} greedy tokens, with a cache of {_CACHE_LENGTH:,}. Our time over "
        f"the best peer's is **{statistics.geometric_mean(ratios):.2f}** in geometric mean, "
        f"and at worst **{max(ratios):.2f}**. "
        f"Medians of {turns} turns, each with a new prompt; a peer that takes {_FAR_BEHIND} times another's time in "
        f"both gets only one. {report.machine(threads, packages)}"
    )


@click.command()
@click.option("--models", default=",".join(MODELS))
@click.option("--prompts", default=",".join(map(str, _PROMPTS)))
@click.option("--threads", type=click.IntRange(1), default=default_threads)
@click.option(
    "--folder", type=click.Path(path_type=Path), default="build/bench", help="Where converted models are kept."
)
@click.option("--reuse", is_flag=True, help="Use our artifacts from the last run, without compiling again.")
def main(models: str, prompts: str, threads: int, folder: Path, reuse: bool) -> None:
    click.echo(measure(threads, 3, models.split(","), list(map(int, prompts.split(","))), folder, reuse))


if __name__ == "__main__":
    main()
