"""A compiled training step against eager's forward, backward and update: time, memory, and the cost of a reduction."""

from __future__ import annotations

import multiprocessing
import os
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import peft
import torch
import torch.distributed as dist
import torchvision
import transformers
from torch import nn

import torchkiln
from benchmarks import report
from benchmarks.memory import resident_bytes
from benchmarks.turns import median_milliseconds
from examples.train_digits import WithLoss
from torchkiln import aot

_WORKERS = 2


@dataclass
class Task:
    model: nn.Module
    batch: dict[str, torch.Tensor]
    optimizer: torch.optim.Optimizer

    def loss(self) -> torch.Tensor:
        result = self.model(**self.batch)
        return getattr(result, "loss", result)

    def eager_step(self) -> None:
        self.optimizer.zero_grad()
        self.loss().backward()
        self.optimizer.step()


def cifar_convnet() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(3, 6, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)),
    )


def _on_images(network: Callable[[], nn.Module], count: int, size: int) -> Task:
    model = WithLoss(network())
    batch = {"images": torch.randn(count, 3, size, size), "labels": torch.randint(10, (count,))}
    return Task(model, batch, torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9))


def _on_text(model: nn.Module, labels: torch.Tensor | None = None) -> Task:
    tokens = torch.randint(1000, 30_000, (4, 128))
    batch = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    batch["labels"] = tokens.clone() if labels is None else labels
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return Task(model.train(), batch, torch.optim.AdamW(trained, lr=1e-5, fused=True))


def distilbert(layers: int = 6) -> Task:
    config = transformers.DistilBertConfig(n_layers=layers)
    return _on_text(transformers.DistilBertForSequenceClassification(config), torch.randint(2, (4,)))


def smollm2_lora(layers: int = 10) -> Task:
    """The sizes of SmolLM2-135M."""
    sizes = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": layers}
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
    config = transformers.LlamaConfig(**sizes, **heads, tie_word_embeddings=True, use_cache=False)
    adapters = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
    return _on_text(peft.get_peft_model(transformers.LlamaForCausalLM(config), adapters))


TASKS: dict[str, Callable[[], Task]] = {
    "convnet": partial(_on_images, cifar_convnet, 32, 32),
    "resnet18-cifar": partial(_on_images, partial(torchvision.models.resnet18, num_classes=10), 32, 32),
    "resnet18": partial(_on_images, torchvision.models.resnet18, 8, 224),
    "distilbert": distilbert,
    "smollm2-lora": smollm2_lora,
}


def _peak_bytes(name: str, artifact: Path | None, batch: dict[str, Any], threads: int) -> int:
    """What a fresh process needs for three steps, beyond its imports."""
    torch.set_num_threads(threads)
    before = resident_bytes()
    step = partial(torchkiln.load(artifact, threads=threads).step, **batch) if artifact else TASKS[name]().eager_step
    for _ in range(3):
        step()
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 - before


def _reduction_seconds(rendezvous: Path, count: int, rank: int) -> float:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", rendezvous.as_uri(), world_size=_WORKERS, rank=rank)
    sums, times = torch.zeros(count), []
    for _ in range(7):
        dist.barrier()
        start = time.perf_counter()
        dist.all_reduce(sums)
        times.append(time.perf_counter() - start)
    dist.destroy_process_group()
    return statistics.median(times)


def _in_fresh_processes(*calls: Callable[[], Any]) -> Any:
    """Runs them at the same time, and returns the first one's result."""
    with ProcessPoolExecutor(len(calls), multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        return [future.result() for future in [pool.submit(call) for call in calls]][0]


def _row(name: str, threads: int, rounds: int, folder: Path) -> list[str]:
    torch.manual_seed(0)
    task, path = TASKS[name](), folder / f"{name}.vmfb"
    aot.export_training(task.model, kwargs=task.batch, optimizer=task.optimizer).compile(path, cache=False)
    trainer = torchkiln.load(path, threads=threads)
    calls = {"eager": task.eager_step, "ours": partial(trainer.step, **task.batch)}
    for call in [*calls.values()] * 3:
        call()
    # Dropout draws other masks than eager's, so the two are compared without it.
    task.model.eval()
    result = trainer.evaluate(**task.batch)
    torch.testing.assert_close(getattr(result, "loss", result), task.loss().detach(), rtol=0.05, atol=0)
    task.model.train()
    theirs, ours = median_milliseconds(calls, rounds).values()
    peaks = [_in_fresh_processes(partial(_peak_bytes, name, each, task.batch, threads)) for each in (None, path)]
    reduce = partial(_reduction_seconds, folder / f"{name}.rendezvous", trainer.accumulated.size)
    reduction = _in_fresh_processes(*(partial(reduce, rank) for rank in range(_WORKERS)))
    return [
        name,
        " x ".join(map(str, next(iter(task.batch.values())).shape)),
        *(f"{each:.2f}" for each in (theirs, ours, ours / theirs)),
        *(f"{each / 1e6:.0f}" for each in peaks),
        f"{trainer.accumulated.nbytes / 1e6:.1f}",
        f"{reduction * 1e3:.1f}",
    ]


def measure(threads: int, rounds: int, names: Sequence[str] = ()) -> str:
    torch.set_num_threads(threads)
    with tempfile.TemporaryDirectory() as folder:
        rows = [_row(name, threads, rounds, Path(folder)) for name in names or TASKS]
    header = [
        "Step",
        "batch",
        "eager ms",
        "our ms",
        "ratio",
        "eager MB",
        "our MB",
        "gradients MB",
        "reduce ms",
    ]
    notes = (
        "Networks on images use SGD with momentum. DistilBERT trains all its weights, and 10 layers of SmolLM2-135M "
        "train LoRA on every linear layer, both with AdamW, which is fused in eager. Weights are random. MB is a "
        "process's peak beyond its imports. The reduction is gloo's, between two processes on this machine."
    )
    return f"{report.table(header, rows)}\n\n{notes} {report.machine(threads)}"
