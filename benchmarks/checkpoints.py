"""A bf16 checkpoint of random weights becomes a 4-bit generator: `python -m benchmarks.checkpoints --layers 32`.

The layers are those of Llama 2 7B, which has 32.
"""

from __future__ import annotations

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
import psutil
import torch
import transformers
from safetensors.torch import save_file

import torchkiln
from benchmarks import report


def write_checkpoint(folder: Path, config: transformers.PreTrainedConfig) -> int:
    """In bf16, with a shard for each tensor, so that the model is never in memory. Gives the number of weights."""
    config.dtype = "bfloat16"
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    stored = {*model.state_dict()}.intersection(dict(model.named_buffers()))
    shards, noise = {}, (torch.randn(max(weight.numel() for weight in model.parameters()) * 2) * 0.02).bfloat16()
    for name, weight in (*model.named_parameters(), *((name, model.get_buffer(name)) for name in stored)):
        start = int(torch.randint(len(noise) // 2, ()))
        values = noise[start : start + weight.numel()].view(weight.shape)
        shards[name] = f"{name}.safetensors"
        save_file({name: values + 1 if weight.dim() == 1 else values}, folder / shards[name], {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shards}))
    return sum(weight.numel() for weight in model.parameters())


def _peak_anonymous_bytes(command: list[str]) -> int:
    """Of a command and its children. Mapped files do not count, since the system can drop their pages."""
    peak, process = 0, psutil.Popen(command)
    while process.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            sizes = [each.memory_info() for each in (process, *process.children(recursive=True))]
            peak = max(peak, sum(size.rss - size.shared for size in sizes))
        time.sleep(0.1)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return peak


@click.command()
@click.option("--layers", type=click.IntRange(1), default=32, show_default=True)
def main(layers: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        count = write_checkpoint(Path(folder), transformers.LlamaConfig(num_hidden_layers=layers))
        artifact = Path(folder, "model.vmfb")
        options = ["--quantize", "weight_int4", "--max-length", "512", "--no-cache", "-o", str(artifact)]
        start = time.perf_counter()
        peak = _peak_anonymous_bytes([sys.executable, "-m", "torchkiln", "compile", folder, *options])
        seconds = time.perf_counter() - start
        tokens = torchkiln.load_generator(artifact).generate([[1, 2, 3]], max_new_tokens=8)
        row = [f"{figure / 1e9:.1f}" for figure in (count, artifact.stat().st_size, peak)]
    click.echo(f"It generates {tokens}.\n")
    click.echo(report.table(["Billion weights", "artifact GB", "anonymous GB", "seconds"], [[*row, f"{seconds:.0f}"]]))
    click.echo(f"\n{report.machine(torch.get_num_threads())}")


if __name__ == "__main__":
    main()
