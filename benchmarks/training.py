"""A compiled training step against eager's forward, backward and update."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torchvision
from torch import nn

import torchkiln
from benchmarks import report
from benchmarks.turns import median_milliseconds
from examples.train_digits import WithLoss
from torchkiln import aot


def cifar_convnet() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(3, 6, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)),
    )


# Each with its batch and image size.
NETWORKS = {
    "convnet": (cifar_convnet, 32, 32),
    "resnet18-cifar": (lambda: torchvision.models.resnet18(num_classes=10), 32, 32),
    "resnet18": (torchvision.models.resnet18, 8, 224),
}


def _row(name: str, threads: int, rounds: int) -> list[str]:
    build, batch, size = NETWORKS[name]
    torch.manual_seed(0)
    model = WithLoss(build())
    images, labels = torch.randn(batch, 3, size, size), torch.randint(10, (batch,))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)
    artifact = aot.export_training(model, images, labels, optimizer=optimizer).compile()
    trainer = torchkiln.load(artifact, threads=threads)

    def eager() -> torch.Tensor:
        optimizer.zero_grad()
        loss = model(images, labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    for _ in range(3):
        torch.testing.assert_close(trainer.step(images, labels), eager(), rtol=1e-3, atol=0)
    theirs, ours = median_milliseconds({"eager": eager, "ours": lambda: trainer.step(images, labels)}, rounds).values()
    return [name, f"{batch} x {size} x {size}", f"{theirs:.2f}", f"{ours:.2f}", f"{ours / theirs:.2f}"]


def measure(threads: int, rounds: int, names: Sequence[str] = ()) -> str:
    torch.set_num_threads(threads)
    rows = [_row(name, threads, rounds) for name in names or NETWORKS]
    table = report.table(["Median ms a step", "batch", "eager", "torchkiln", "ratio"], rows)
    return f"{table}\n\nSGD with momentum. {report.machine(threads)}"
